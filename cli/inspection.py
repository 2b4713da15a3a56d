"""What `mizzle inspect` prints."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from mizzle.cli.observations import ObservationsTable
from mizzle.errors import DataError, listing
from mizzle.io.memory import in_bytes
from mizzle.io.netcdf.on_disk import BLOCK_VALUES
from mizzle.io.observations import read_observations
from mizzle.io.options import Options
from mizzle.io.paths import find_files
from mizzle.io.periods import counts_years
from mizzle.io.report import Report
from mizzle.io.roles import role_of
from mizzle.io.times import holds_dates
from mizzle.io.units import parse_units

MOST_APART = 20


def run(files: list[str], changes: dict[str, Any]) -> None:
    """Describe `files` as one Dataset, or one by one if they do not make one."""
    table: dict[str, Any] = {}
    for key, value in changes.items():
        name, dotted, entry = key.removeprefix("observations.").partition(".")
        table[name] = {**table.get(name, {}), entry: value} if dotted else value
    options = Options.parse(**ObservationsTable(**table).arguments)
    paths = find_files(files)
    try:
        print(describe(listing(paths, 2), *read_observations(paths, options)))
    except DataError as error:
        for path in paths if 1 < len(paths) <= MOST_APART else ():
            try:
                print(describe(str(path), *read_observations(path, options)), end="\n\n")
            except DataError as own:
                print(f"{_printable(str(own))}\n" if str(own) != str(error) else "", end="")
        raise


def describe(title: str, dataset: xr.Dataset, report: Report) -> str:
    sizes = ", ".join(f"{dim} {size:,}" for dim, size in dataset.sizes.items())
    lines = [title, f"{sizes or 'No dimensions'}; {in_bytes(dataset.nbytes)} in memory"]
    axes = sorted(dataset.coords.values(), key=lambda array: array.name not in dataset.dims)
    lines += _table(
        ["Coordinate", "Is", "Along", "Units", "Values"], [_coordinate(a) for a in axes]
    )
    rows = [_variable(array, report) for array in dataset.data_vars.values()]
    lines += _table(["Variable", "Along", "Units", "Least", "Mean", "Most", "Missing"], rows)
    notes = [*report.remarks(), *_doubts(dataset)]
    lines += ["", *(f"Note: {note}" for note in notes)] if notes else []
    return "\n".join(map(_printable, lines))


def _coordinate(array: xr.DataArray) -> list[str]:
    kind = array.attrs.get("grid_mapping_name") or role_of(array.name, array.attrs)
    kind = kind or ("time" if holds_dates(array) or counts_years(array.name, {}) else "label")
    return [str(array.name), str(kind), _dims(array), _units(array), _extent(array)]


def _variable(array: xr.DataArray, report: Report) -> list[str]:
    present, total, least, most = 0, 0.0, np.inf, -np.inf
    for values in _pieces(array.variable):
        values = values[~pd.isna(values)]
        present += values.size
        if values.size and values.dtype.kind in "fiu":
            total += values.sum(dtype=np.float64)
            least, most = min(least, values.min()), max(most, values.max())
    figures = [f"{x:.5g}" for x in (least, total / present, most)] if least <= most else [""] * 3
    missing = f"{array.size - present:,} of {array.size:,}" if present < array.size else "none"
    reasons = report.reasons(str(array.name))
    missing += f" (in the files: {reasons})" if reasons else ""
    return [str(array.name), _dims(array), _units(array), *figures, missing]


def _pieces(variable: xr.Variable) -> Iterator[NDArray[Any]]:
    """The values, in parts that fit in memory even if the variable is lazy."""
    if variable.size <= BLOCK_VALUES:
        yield variable.to_numpy().ravel()
        return
    step = BLOCK_VALUES * len(variable) // variable.size
    for start in range(0, len(variable), step or 1):
        yield from _pieces(variable[start : start + step] if step else variable[start])


def _dims(array: xr.DataArray) -> str:
    return ", ".join(map(str, array.dims)) or "-"


def _units(array: xr.DataArray) -> str:
    if holds_dates(array):
        return f"{getattr(array.to_numpy().flat[0], 'calendar', 'standard')} calendar"
    return str(array.attrs.get("units", "-"))


def _extent(array: xr.DataArray) -> str:
    """The range of a coordinate, and the steps of an axis."""
    values = array.to_numpy().ravel()
    values = values[~pd.isna(values)]
    if "grid_mapping_name" in array.attrs or not values.size:
        return ""
    if values.dtype.kind not in "fium" and not holds_dates(array):
        return listing(pd.unique(values), 4)
    if (values == values[0]).all():
        return _label(values[0])
    text = f"{_label(values.min())} to {_label(values.max())}"
    if array.dims != (array.name,):
        return text
    steps = np.diff(values)
    low, high = _label(steps.min(), 4), _label(steps.max(), 4)
    return f"{text}, in steps of {low}" + (f" to {high}" if high != low else "")


def _label(value: Any, digits: int = 7) -> str:
    if isinstance(value, np.datetime64) or hasattr(value, "calendar"):
        return str(value)[:19].replace("T", " ").removesuffix(":00").removesuffix(" 00:00")
    if isinstance(value, np.timedelta64) or hasattr(value, "total_seconds"):
        seconds = np.timedelta64(value, "us") / np.timedelta64(1, "s")
        lengths = {"d": 86400, "h": 3600, "min": 60}
        unit = next((unit for unit, length in lengths.items() if seconds >= length), "s")
        return f"{seconds / lengths.get(unit, 1):.4g} {unit}"
    return f"{value:.{digits}g}"


def _doubts(dataset: xr.Dataset) -> list[str]:
    """What a model may need that the files do not say."""
    numeric = {n: v for n, v in dataset.data_vars.items() if v.dtype.kind == "f"}
    doubts = []
    if bare := [name for name, array in numeric.items() if "units" not in array.attrs]:
        doubts.append(
            f"No units are given for {listing(bare, 6)}, so they are taken to be in the model's. "
            f"State them with --set units.{bare[0]}=UNITS."
        )
    for name, array in numeric.items():
        if "units" in array.attrs and parse_units(str(array.attrs["units"])) is None:
            doubts.append(
                f"{array.attrs['units']!r}, the units of {name!r}, is not a known unit, so it "
                f"cannot be converted. Correct it with --set units.{name}=UNITS."
            )
    timed = (holds_dates(x) or counts_years(name, x.attrs) for name, x in dataset.coords.items())
    if not any(timed) and "units" not in getattr(dataset.coords.get("time"), "attrs", ()):
        doubts.append(
            "No dates were found. If a coordinate counts time, state its units, as in "
            "--set 'units.step=hours since 2000-01-01'."
        )
    return doubts


def _table(headings: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (headings, *rows)]
    return ["", *lines] if rows else []


def _printable(text: str) -> str:
    """A file's text must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
