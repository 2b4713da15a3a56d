"""What `mizzle assimilate` does with a run file."""

import datetime
import math
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import xarray as xr
from pydantic import ConfigDict, Field, FiniteFloat, StrictInt

from mizzle import assimilation as da
from mizzle.assimilation.choice import parse_method
from mizzle.assimilation.member_files import at_one_time, read_members
from mizzle.assimilation.observed import described, with_errors
from mizzle.assimilation.storing import discard_unless_saved
from mizzle.assimilation.timing import Clock, time_of
from mizzle.cli.ensembles import require_unused
from mizzle.cli.observations import ObservationsTable
from mizzle.cli.priors import read_priors
from mizzle.cli.runfile import BaseRunFile, ModelTable
from mizzle.cli.user_code import build_dynamics, find_function
from mizzle.dynamics.base import Dynamics
from mizzle.dynamics.inputs import checked_fields
from mizzle.errors import ConvergenceWarning, DataError, SettingsError, choices
from mizzle.execution.checkpoints import Checkpoint
from mizzle.io.observations import open_observations
from mizzle.io.paths import check_writable, find_files
from mizzle.io.storage import load, reading, save
from mizzle.settings import Settings

_MOST_CYCLES = 10_000_000
Deviations = float | dict[str, float]
Lengths = float | str | dict[str, float | str] | None


class FilterTable(Settings):
    """Keys other than these are settings of the method."""

    model_config = ConfigDict(title="[assimilation]", extra="allow")

    method: str = "letkf"
    error: float | dict[str, float | str] | None = None
    operators: dict[str, str] = Field(default_factory=dict)
    withhold: float = 0.0
    background_check: float = 5.0
    every: Annotated[FiniteFloat, Field(gt=0)] | None = None
    estimate: list[str] = Field(default_factory=list)
    model_error: Deviations | None = None
    model_error_length: Lengths = None
    leads: StrictInt = 0
    keep_members: bool = False
    # Cycles that the printed summary leaves out.
    skip: Annotated[StrictInt, Field(ge=0)] = 0
    seed: StrictInt | None = None
    device: str = "cpu"
    dtype: str = "float64"


class InitialTable(Settings):
    model_config = ConfigDict(title="[initial]")

    files: str | list[str] | None = None
    from_observations: bool = False
    values: dict[str, Any] = Field(default_factory=dict)
    spread: Deviations | None = None
    spread_length: Lengths = None
    spin_up: float = 0.0
    start: float | datetime.datetime | str | None = None


class MembersTable(Settings):
    """The arguments of `analyse`."""

    model_config = ConfigDict(title="[members]")

    files: str | list[str]
    variables: list[str] | None = None
    bounds: dict[str, tuple[float, float]] | None = None
    periodic: str | list[str] = Field(default_factory=list)
    window: float = 0.0
    folder: str | None = None


class RunFile(BaseRunFile):
    path_keys: ClassVar[tuple[str, ...]] = (
        *BaseRunFile.path_keys,
        *("initial.files", "members.files", "members.folder"),
    )
    code_keys: ClassVar[tuple[str, ...]] = ("model.name", "assimilation.operators")
    seed_key: ClassVar[str] = "assimilation.seed"
    method_key: ClassVar[str] = "assimilation.method"
    output_suffix: ClassVar[str] = "analysis"

    model: ModelTable | None = None
    members: MembersTable | None = None
    assimilation: FilterTable = Field(default_factory=FilterTable)
    observations: ObservationsTable = Field(default_factory=ObservationsTable)
    initial: InitialTable = Field(default_factory=InitialTable)
    parameters: dict[str, float] = Field(default_factory=dict)
    priors: dict[str, dict[str, Any]] = Field(default_factory=dict)
    # The settings of `Twin`. Observation files take its place.
    twin: dict[str, Any] | None = None


def run(
    run_file: RunFile,
    output: Path,
    *,
    progress: bool,
    client: Any = None,
    checkpoint: Checkpoint | None = None,
) -> None:
    table = run_file.assimilation
    if (run_file.model is None) == (run_file.members is None):
        raise SettingsError("The run file needs either a [model] to cycle or [members] to analyse.")
    run_file.observations.check_output(output)
    for inputs in (run_file.initial.files, run_file.members and run_file.members.files):
        require_unused(output, find_files(inputs) if inputs else [])
    options = {
        "method": parse_method(table.method, table.model_extra or {}),
        "attrs": {"run_file": run_file.model_dump_json()},
        "progress": progress,
        "client": client,
        **table.model_dump(include={"background_check", "keep_members", "seed", "device", "dtype"}),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        if run_file.members is not None:
            observed = _observed(_open(run_file.observations), table, None)
            members = run_file.members.model_dump()
            result = da.analyse(members.pop("files"), observed, **members, **options)
            save(result, output)
        else:
            result = _cycle(run_file, output=output, checkpoint=checkpoint, **options)
    if checkpoint is not None:
        (path := check_writable(checkpoint.path)).unlink(missing_ok=True)
        discard_unless_saved(path)
    with result:
        _report(result, table.skip, output)


def _cycle(run_file: RunFile, **options: Any) -> xr.DataTree:
    assert run_file.model is not None
    table, initial = run_file.assimilation, run_file.initial
    is_twin = run_file.twin is not None and not run_file.observations.files
    data = None if is_twin else _open(run_file.observations)
    dynamics = build_dynamics(run_file.model, data)
    if data is None:
        settings: dict[str, Any] = {"withhold": table.withhold, **(run_file.twin or {})}
        options |= {"observations": da.Twin(**settings), "error": table.error}
        if table.operators or table.every:
            raise SettingsError("operators and every need observation files.")
    else:
        options["observations"] = _observed(data, table, dynamics)
        options["times"] = None if table.every is None else _every(data, table.every, dynamics)
    return da.assimilate(
        dynamics,
        initial=_initial(initial, data, dynamics),
        spread=_noise(initial.spread, initial.spread_length),
        spin_up=initial.spin_up,
        start=initial.start,
        params=run_file.parameters,
        estimate=dict.fromkeys(table.estimate) | read_priors(run_file.priors),
        model_error=_noise(table.model_error, table.model_error_length),
        leads=table.leads,
        **options,
    )


def _open(table: ObservationsTable) -> xr.Dataset:
    data = table.open()
    for name in set(table.sites.values()) - set(data):
        raise DataError(f"The observations have no variable {name!r}. {choices(name, data)}")
    return data.rename({theirs: ours for ours, theirs in table.sites.items()})


def _observed(data: xr.Dataset, table: FilterTable, dynamics: Dynamics | None) -> list[da.Observed]:
    """The variables that `error` or `operators` name; or else those that the model has."""
    named = table.error if isinstance(table.error, dict) else {}
    columns = [own for own in named.values() if isinstance(own, str)]
    for name in {*named, *columns, *table.operators} - set(data):
        raise DataError(f"The observations have no variable {name!r}. {choices(name, data)}")
    errors = {name: data[own] if isinstance(own, str) else own for name, own in named.items()}
    error: Any = errors or table.error
    fields = (
        [n for n in map(str, data) if not n.endswith("_error")]
        if dynamics is None
        else dynamics.fields
    )
    names = list(dict.fromkeys([*(named or (n for n in fields if n in data)), *table.operators]))
    if not names and dynamics is not None:
        return described(data, error, dynamics)
    operators = {name: find_function(code) for name, code in table.operators.items()}
    return [
        replace(own, operator=operators.get(own.name), withhold=table.withhold)
        for own in with_errors(data, names, error)
    ]


def _every(data: xr.Dataset, every: float, dynamics: Dynamics) -> xr.DataArray:
    """Times `every` apart, from the first observation until the last has passed."""
    if (time := time_of(data)) is None:
        raise DataError("The observations have no time.")
    clock = Clock(time.min(keep_attrs=True), dynamics.time_units)
    numbers = clock.numbers(time)
    first, last = np.nanmin(numbers), np.nanmax(numbers)
    if (count := math.ceil((last - first) / every - 1e-6) + 1) > _MOST_CYCLES:
        raise SettingsError(
            f"every = {every:g} gives {count:,} cycles; the limit is {_MOST_CYCLES:,}."
        )
    return xr.DataArray(clock.labels(first + every * np.arange(count)))


def _initial(table: InitialTable, data: xr.Dataset | None, dynamics: Dynamics) -> Any:
    """The state in the files or the first observations, with `values` for other variables."""
    if table.files and table.from_observations:
        raise SettingsError("[initial] takes either files or from_observations.")
    if table.from_observations:
        if data is None or (time := time_of(data)) is None or time.ndim != 1:
            raise SettingsError("from_observations needs observation files with a time axis.")
        # That time's values are in the state, and must not count twice.
        state = data.isel({time.dims[0]: 0}).assign_attrs(analysed=1)
    elif table.files:
        files = find_files(table.files)
        state = at_one_time(read_members(files, None)) if len(files) > 1 else _one_file(files[0])
    else:
        return table.values or None
    return state.assign(checked_fields(dynamics, table.values, whole=False))


def _one_file(path: Path) -> xr.Dataset:
    with reading(path) as file, xr.open_datatree(file, decode_times=False) as tree:
        is_result = "ensemble" in tree.children
    if not is_result:
        return open_observations(path)
    with load(path, lazily=True) as result:
        return result["ensemble"].to_dataset().load()  # type: ignore[no-any-return]


def _noise(deviation: Deviations | None, length: Lengths) -> da.Noise | None:
    return None if deviation is None else da.Noise(deviation=deviation, length=length)


def _report(result: xr.DataTree, skip: int, output: Path) -> None:
    cycles, replaced = result.attrs["cycles"], int(result["diagnostics"]["replaced"].sum())
    skip = skip if skip < cycles else 0
    print(
        f"{result.attrs['method']}, {cycles:,} cycles" + f", after the first {skip:,}:" * bool(skip)
    )
    table = da.summary(result, skip)
    first_count = list(table.index).index("used")
    for part in (table[:first_count], table[first_count:]):
        print(part.dropna(axis=1, how="all").to_string(float_format=_number, na_rep=""))
    if replaced:
        print(f"Members blew up, and were replaced, {replaced:,} times.")
    print(f"Wrote {output} (seed {result.attrs['seed']}).")
    if problems := result.attrs["problems"]:
        print(f"\nWARNING: this analysis should not be trusted.\n{problems}", file=sys.stderr)


def _number(value: float) -> str:
    return f"{value:,.0f}" if float(value).is_integer() else f"{value:.4g}"
