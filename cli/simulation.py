"""What `mizzle simulate` does with a run file."""

import datetime
import math
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, FiniteFloat, StrictInt

import mizzle as mz
from mizzle.cli.observations import ObservationsTable
from mizzle.cli.runfile import BaseRunFile, ModelTable
from mizzle.cli.user_code import build_dynamics
from mizzle.dynamics.base import Dynamics
from mizzle.dynamics.clock import times_after
from mizzle.errors import SettingsError
from mizzle.io.names import require_name
from mizzle.io.times import time_dimension
from mizzle.settings import Settings

_MOST_TIMES = 10_000_000
_Length = Annotated[FiniteFloat, Field(gt=0)]


class SimulationTable(Settings):
    model_config = ConfigDict(title="[simulation]")

    # By default 0, or where the files that give the initial state end.
    start: FiniteFloat | datetime.datetime | None = None
    duration: _Length
    every: _Length
    spin_up: float = 0.0
    members: StrictInt | None = None
    variables: list[str] | None = None
    seed: StrictInt | None = None
    device: str = "cpu"
    dtype: str = "float64"

    @property
    def times(self) -> NDArray[np.float64]:
        """The output times, from 0 unless `start` is a number."""
        count = math.floor(self.duration / self.every * (1 + 1e-9)) + 1
        if not 1 < count <= _MOST_TIMES:
            raise SettingsError(
                f"[simulation] must give from 2 to {_MOST_TIMES:,} output times, but a duration of "
                f"{self.duration:g} and one every {self.every:g} give {count:,}."
            )
        first = self.start if isinstance(self.start, float) else 0.0
        return first + self.every * np.arange(count, dtype=np.float64)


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
    times: Any = settings.times
    observations = table.open() if table.files else None
    dynamics = build_dynamics(run_file.model, observations)
    state, last = _last_state(dynamics, observations, run_file)
    if isinstance(settings.start, datetime.datetime):
        start = pd.to_datetime([settings.start], utc=True).tz_localize(None)
        times = times_after(xr.DataArray(start), times, dynamics)
    elif settings.start is None and last is not None:
        times = times_after(last, times + settings.spin_up, dynamics)
    result = mz.simulate(
        dynamics,
        times,
        {**state, **run_file.initial} or None,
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


def _last_state(
    dynamics: Dynamics, observations: xr.Dataset | None, run_file: RunFile
) -> tuple[dict[str, Any], xr.DataArray | None]:
    """The state at the last time of the files, and that time."""
    if observations is None:
        return {}, None
    sites = run_file.observations.sites
    names = {require_name(v, observations, "variable", "the files"): k for k, v in sites.items()}
    data = observations.rename(names)
    if (time := time_dimension(data.coords.variables)) is None:
        return dynamics.state_from(data.isel(time=-1, missing_dims="ignore")), None
    return dynamics.state_from(data.isel({time: -1})), data[time][-1:]
