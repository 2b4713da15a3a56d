"""What `mizzle simulate` does with a run file."""

import math
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import xarray as xr
from pydantic import ConfigDict, Field, FiniteFloat, StrictInt

import mizzle as mz
from mizzle.cli.observations import ObservationsTable
from mizzle.cli.runfile import BaseRunFile, ModelTable
from mizzle.cli.user_code import build_dynamics
from mizzle.dynamics.base import Dynamics
from mizzle.errors import SettingsError
from mizzle.settings import Settings

_MOST_TIMES = 10_000_000
_Length = Annotated[FiniteFloat, Field(gt=0)]


class SimulationTable(Settings):
    model_config = ConfigDict(title="[simulation]")

    start: FiniteFloat = 0.0
    duration: _Length
    every: _Length
    spin_up: float = 0.0
    members: StrictInt | None = None
    variables: list[str] | None = None
    seed: StrictInt | None = None
    device: str = "cpu"
    dtype: str = "float64"


class RunFile(BaseRunFile):
    seed_key: ClassVar[str] = "simulation.seed"
    output_suffix: ClassVar[str] = "run"

    model: ModelTable
    simulation: SimulationTable
    # A list makes a run for each of its values.
    parameters: dict[str, Any] = Field(default_factory=dict)
    initial: dict[str, Any] = Field(default_factory=dict)
    observations: ObservationsTable = Field(default_factory=ObservationsTable)


def run(run_file: RunFile, output: Path, **how: Any) -> None:
    table, settings = run_file.observations, run_file.simulation
    table.check_output(output)
    count = math.floor(settings.duration / settings.every * (1 + 1e-9)) + 1
    if not 1 < count <= _MOST_TIMES:
        raise SettingsError(
            f"[simulation] must give from 2 to {_MOST_TIMES:,} output times, but a duration of "
            f"{settings.duration:g} and one every {settings.every:g} give {count:,}."
        )
    observations = table.open() if table.files else None
    dynamics = build_dynamics(run_file.model, observations)
    result = mz.simulate(
        dynamics,
        settings.start + settings.every * np.arange(count),
        _initial(dynamics, observations, run_file),
        run_file.parameters,
        **how,
        **settings.model_dump(exclude={"start", "duration", "every"}),
    )
    result.attrs["run_file"] = run_file.model_dump_json()
    mz.save(result, output)
    for name, field in result.drop_vars("failed", errors="ignore").data_vars.items():
        units = "" if field.attrs["units"] == "1" else f" {field.attrs['units']}"
        print(f"{name}{dict(field.sizes)}: {field.min():.5g} to {field.max():.5g}{units}")
    print(f"Wrote {output} (seed {result.attrs['seed']}).")


def _initial(
    dynamics: Dynamics, observations: xr.Dataset | None, run_file: RunFile
) -> dict[str, Any] | None:
    """The values under [initial], and the last time of the files for the other variables."""
    state = {}
    if observations is not None:
        observations = observations.rename({v: k for k, v in run_file.observations.sites.items()})
        last = observations.isel(time=-1) if "time" in observations.dims else observations
        state = dynamics.state_from(last)
    return {**state, **run_file.initial} or None
