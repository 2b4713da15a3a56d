"""Reading an ensemble from disk: tables, one netCDF file, or one file for each run."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mizzle.emulators.alignment import in_units_like, spread_over
from mizzle.emulators.tables import read_parameters
from mizzle.errors import DataError, SettingsError, listing
from mizzle.execution.simulators import FAILURE, RUN
from mizzle.io.formats import is_table
from mizzle.io.names import find_name, require_name
from mizzle.io.observations import open_observations
from mizzle.io.options import Options
from mizzle.io.paths import PathLike, find_files
from mizzle.io.tables import read_table

_LABEL = re.compile(
    r"((ensemble|ens|ppe)[ _.-]?)?"
    r"(run|member|case|sample|simulation|reali[sz]ation|file|exp(eriment)?|job|ensemble)"
    r"[ _.-]?(id|name|number|num|nmb|no|#)?|id|index|unnamed.*|#|",
    re.IGNORECASE,
)
_TABLE_OPTIONS = ("units", "missing", "decimal", "encoding")

logger = logging.getLogger(__name__)


def open_ensemble(
    files: PathLike | Iterable[PathLike],
    design: PathLike | None = None,
    *,
    parameters: Sequence[str] | None = None,
    variables: Sequence[str] | None = None,
    label: str | None = None,
    **options: Any,
) -> tuple[pd.DataFrame, pd.DataFrame | xr.Dataset]:
    """The parameters and the outputs of an ensemble, ready for `GaussianProcess.fit`.

    - `files`: the outputs. One table with a row a run, one netCDF file, or a file for each run.
    - `design`: a table of the parameters, if `files` does not hold them.
    - `parameters`, `variables`: the columns or variables that are parameters, and that are outputs.
    - `label`: the column that names each run. One called run, member, id or the like is found.
    - `options`: those of `mz.open_observations`. A table with a row a run takes `units`, `missing`,
      `decimal` and `encoding`.
    """
    paths = find_files(files)
    options = {name: value for name, value in options.items() if value or name == "missing"}
    table = None
    if design is not None:
        table, options = _read(design, options)
        table = _by_run(table, label, design)
        table = table[_names(parameters, table, design)] if parameters else table
        for name in (name for name, column in table.items() if column.dtype.kind not in "fiub"):
            raise DataError(
                f"Column {name!r} of {design} is not numbers. Code it as numbers, or leave it out "
                "by listing the `parameters`."
            )
    if len(paths) > 1:
        if table is None:
            raise SettingsError("With a file for each run, give the parameters' table as `design`.")
        return table, _one_file_a_run(paths, table, variables, options)
    outputs: Any
    if is_table(paths[0]):
        outputs = _table_of_runs(paths[0], table, label, options)
    else:
        outputs = open_observations(paths, **options)
    if table is None:
        names = _names(parameters, outputs, paths[0]) if parameters else _evident(outputs, paths[0])
        table = _parameters_in(outputs, names)
        outputs = outputs[[name for name in outputs if name not in names]]
    return table, outputs[_names(variables, outputs, paths[0])] if variables else outputs


def _read(
    file: PathLike, options: dict[str, Any], rows: int | None = None
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """A table; and `options` without the units and the codes that were for its columns."""
    given = Options.parse(**{name: options.get(name) for name in _TABLE_OPTIONS})
    codes = [
        c for name, own in given.missing.items() for c in own if not name or isinstance(c, str)
    ]
    table = read_table(
        file, rows=rows, missing=codes, decimal=given.decimal, encoding=given.encoding
    )
    given = given.spelt_as(list(table.columns))
    for name in given.missing.keys() & set(table):
        table[name] = table[name].mask(table[name].isin(given.missing[name]))
    table.attrs["units"] |= {name: given.units[name] for name in given.units if name in table}
    left = {
        option: {name: value for name, value in own.items() if not find_name(name, table)}
        for option in ("units", "missing")
        if isinstance(own := options.get(option), Mapping)
    }
    return table, options | left


def _names(wanted: Sequence[str], data: Any, source: PathLike) -> list[str]:
    known = list(data.variables if isinstance(data, xr.Dataset) else data)
    wanted = [wanted] if isinstance(wanted, str) else wanted
    return [require_name(name, known, "column or variable", source) for name in wanted]


def _are_labels(column: "pd.Series[Any]") -> bool:
    return column.dtype.kind != "f" or bool((column.dropna() % 1 == 0).all())


def _by_run(table: pd.DataFrame, label: str | None, source: PathLike) -> pd.DataFrame:
    """`table` with the column that names the runs, if there is one, as its index."""
    named = _names([label], table, source) if label else []
    named = named or [
        str(n) for n, c in table.items() if _LABEL.fullmatch(str(n)) and _are_labels(c)
    ]
    if not named and len(table.columns) and table.iloc[:, 0].dtype.kind == "O":
        first = table.iloc[:, 0]
        named = [table.columns[0]] * bool(pd.to_numeric(first, errors="coerce").isna().all())
    if not named:
        return table
    labels = table[named[0]]
    if labels.isna().any() or not labels.is_unique:
        raise DataError(f"Column {named[0]!r} of {source} must give each run a name of its own.")
    return table.set_index(named[0]).drop(columns=named[1:]).rename_axis(RUN)


def _table_of_runs(
    file: Path, design: pd.DataFrame | None, label: str | None, options: dict[str, Any]
) -> pd.DataFrame:
    table, left = _read(file, options, None if design is None else len(design))
    if unused := options.keys() - {*_TABLE_OPTIONS, "lazy", "memory"}:
        raise SettingsError(
            f"A table with a row for each run takes {listing(_TABLE_OPTIONS)}, but not "
            f"{listing(sorted(unused))}."
        )
    for name in (name for own in left.values() if isinstance(own, Mapping) for name in own):
        require_name(name, table, "column", file)
    lacks_label = design is not None and not find_name(label or "", table)
    table = _by_run(table, None if lacks_label else label, file)
    if design is None:
        return table
    if design.index.name == table.index.name == RUN:
        if len(strangers := table.index.difference(design.index)):
            raise DataError(f"{file} has runs that the design lacks: {listing(strangers, 5)}.")
        table = table.reindex(design.index)
    elif len(table) == len(design):
        table = _in_order_of(design, table, file).set_axis(design.index)
    return table.drop(columns=[name for name in table if name in design])


def _in_order_of(design: pd.DataFrame, table: pd.DataFrame, file: Path) -> pd.DataFrame:
    """By the parameters, where `table` repeats them, and otherwise as it stands."""
    shared = [name for name in design if name in table and table[name].dtype.kind in "fiu"]
    if not shared:
        if table.index.dtype.kind in "fiu" and not table.index.is_monotonic_increasing:
            raise DataError(
                f"The runs in {file} are not in order, and the design does not name its own. Add "
                "the same column of labels to the design."
            )
        return table
    ours, theirs = (part[shared].to_numpy(float) for part in (design, table))
    for rows in (np.arange(len(ours)), np.lexsort(theirs.T)[np.lexsort(ours.T).argsort()]):
        # One table may have been written with fewer digits.
        if not (abs(theirs[rows] - ours) > 0.01 * np.ptp(ours, axis=0) + 1e-6 * abs(ours)).any():
            return table.iloc[rows]
    raise DataError(f"{file} and the design have different values of {listing(shared, 5)}.")


def _evident(outputs: Any, file: Path) -> list[str]:
    """The parameters, in a file that mizzle wrote or that has one variable of them."""
    names = []
    if isinstance(outputs, xr.Dataset) and FAILURE in outputs.variables:
        along = [n for n, c in outputs.coords.items() if c.dims == (RUN,)]
        names = [str(name) for name in along if name not in (RUN, FAILURE)]
    elif isinstance(outputs, xr.Dataset):
        names = [str(name) for name in outputs if re.fullmatch("param(eter)?s?", str(name), re.I)]
    if not names:
        raise SettingsError(
            f"Say where the parameters are: a table as `design`, or under `parameters` some of "
            f"the names in {file}, which are {listing(outputs)}."
        )
    return names


def _parameters_in(outputs: Any, names: list[str]) -> pd.DataFrame:
    if isinstance(outputs, pd.DataFrame):
        return outputs[names]
    table = read_parameters({n: outputs[n] for n in names} if names[1:] else outputs[names[0]])
    if table.frame.ndim != 1:
        raise DataError(f"The parameters must lie along the runs alone, not {table.frame.dims}.")
    index = table.frame.get_index(table.frame.dims[0]).rename(table.frame.dims[0])
    frame = pd.DataFrame(table.values, index, table.names)
    frame.attrs["units"] = dict(table.units)
    return frame


def _one_file_a_run(
    files: list[Path],
    design: pd.DataFrame,
    variables: Sequence[str] | None,
    options: dict[str, Any],
) -> xr.Dataset:
    """A run whose file is absent or unreadable failed, and one that stopped early has gaps."""
    runs, errors = {}, []
    for row, file in _rows_of(files, design).items():
        try:
            runs[row] = open_observations(file, variables, **options)
        except DataError as error:
            errors.append(error)
    if not runs:
        raise errors[0]
    if errors:
        logger.warning("%d files count as failed runs. The first: %s", len(errors), errors[0])
    runs = {row: run[[n for n in run if run[n].dtype.kind in "fiub"]] for row, run in runs.items()}
    names = {name for run in runs.values() for name in run}
    whole = max(runs.values(), key=lambda run: run.nbytes)
    joined = whole.expand_dims({RUN: len(design)}).astype(float) * np.nan
    for name in names - set(whole):
        logger.warning("%s is only in some of the runs' files, and is left out.", name)
    for row, run in runs.items():
        for name in whole.keys() & run.keys():
            joined[name].data[row] = _like(run[name], whole[name], design.index[row])
    for name in whole:
        joined[name].attrs = whole[name].attrs
    return joined


def _like(array: xr.DataArray, whole: xr.DataArray, run: object) -> Any:
    what = f"{array.name} of run {run}"
    for dim, labels in array.indexes.items():
        if dim in whole.indexes and not labels.isin(whole.indexes[dim]).all():
            raise DataError(f"{what} has other {dim} coordinates than the other runs.")
    return spread_over(in_units_like(array, whole, what), whole, what, repeat=False)


def _rows_of(files: list[Path], design: pd.DataFrame) -> dict[int, Path]:
    """By the runs' labels if the design has some, and else in the order of the files' numbers."""
    pieces = [re.split(r"(\d+)", str(file)) for file in files]
    if design.index.name != RUN:
        if len(files) != len(design):
            raise DataError(
                f"There are {len(files)} files for {len(design)} runs. To say which failed, add a "
                "column `run` to the design, with each file's name or the number in it."
            )
        keys = [[int(p) if p.isdigit() else p for p in parts] for parts in pieces]
        return dict(enumerate(file for _, file in sorted(zip(keys, files, strict=True))))
    rows = {str(label): row for row, label in enumerate(design.index)}
    # Only what differs between the paths can name a run.
    common = set.intersection(*({*enumerate(parts)} for parts in pieces))
    found: dict[int, Path] = {}
    for file, parts in zip(files, pieces, strict=True):
        numbers = [p for place, p in enumerate(parts) if p.isdigit() and (place, p) not in common]
        words = [file.name, file.stem, *file.parts, *re.split(r"[._-]", file.stem)]
        names = [*(w for w in words if not w.isdigit()), *numbers, *(str(int(n)) for n in numbers)]
        matches = {rows[name] for name in names if name in rows}
        if len(matches) != 1 or matches & found.keys():
            raise DataError(
                f"Cannot tell which run {file} is. The design calls its runs "
                f"{listing(design.index, 4)}; give each one file, by its name or number."
            )
        found[matches.pop()] = file
    return found
