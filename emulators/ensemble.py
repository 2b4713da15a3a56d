"""The outputs of an ensemble, in any of the forms that users keep them in, as one Dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from mizzle.emulators.tables import Table, as_numbers, matching_rows
from mizzle.errors import DataError, listing
from mizzle.execution.simulators import RUN

# The one variable of outputs that came without a name, and the dimension of a table's columns.
UNNAMED, OUTPUT = "y", "output"
# Wider tables are one array, which EOFs compress.
MOST_COLUMNS = 128


@dataclass(frozen=True)
class Container:
    """The kind of object that the outputs came in, and that predictions go back into."""

    kind: str
    # A pandas object's own column labels or name.
    labels: tuple[Any, ...] = ()

    def wrap(self, arrays: Mapping[str, xr.DataArray], values: NDArray[Any], table: Table) -> Any:
        """`values` holds all of `arrays`, by any draws, then by point, then by cell."""
        first = next(iter(arrays.values()))
        if self.kind == "array":
            cells = first.shape[values.ndim - 2 + table.frame.ndim :]
            return values.reshape(*values.shape[:-1], *cells)
        if self.kind == "DataArray":
            return first.rename(self.labels[0])
        if self.kind == "Dataset" or values.ndim > 2 or table.frame.ndim > 1:
            return first if self.kind == "Series" else side_by_side(arrays)
        if self.kind == "Series":
            return pd.Series(values[:, 0], table.index, name=self.labels[0])
        frame = pd.DataFrame(values, table.index, pd.Index(self.labels), copy=False)
        units = {name: a.attrs["units"] for name, a in arrays.items() if "units" in a.attrs}
        frame.attrs = {"units": units} if units else {}
        return frame


def side_by_side(arrays: Mapping[str, xr.DataArray]) -> xr.Dataset:
    """One whose places differ from an earlier one's, as stations may, gets names of its own."""
    known: dict[Any, xr.Variable] = {}
    apart = {}
    for name, array in arrays.items():
        labels = {key: array[key].variable for key in (*array.dims, *array.coords)}
        clashing = {
            key for key, own in labels.items() if not known.setdefault(key, own).equals(own)
        }
        dims = {dim for key in clashing for dim in labels[key].dims}
        clashing |= {key for key, own in labels.items() if dims.intersection(own.dims)}
        apart[name] = (
            array.rename({key: f"{name}_{key}" for key in clashing}) if clashing else array
        )
    return xr.Dataset(apart)


def read_outputs(data: Any, table: Table) -> tuple[xr.Dataset, Container]:
    """Each output as float64, with `RUN` first and in the order of `table`. NaN marks a gap."""
    if table.frame.ndim > 1:
        raise DataError(
            f"The parameters must lie along one dimension of runs, not {table.frame.dims}."
        )
    index = None
    if isinstance(data, pd.Series):
        container, index = Container("Series", (data.name,)), data.index
        runs = _from_frame(data.to_frame(UNNAMED if data.name is None else data.name))
    elif isinstance(data, pd.DataFrame):
        container, index = Container("DataFrame", tuple(data.columns)), data.index
        runs = _from_frame(data)
    elif isinstance(data, xr.DataArray):
        container = Container("DataArray", (data.name,))
        name = UNNAMED if data.name is None or data.name in data.coords else data.name
        runs, index = _from_dataset(data.to_dataset(name=name), table)
    elif isinstance(data, xr.Dataset):
        container, (runs, index) = Container("Dataset"), _from_dataset(data, table)
    elif isinstance(data, Mapping):
        arrays = {str(name): _entry(values, str(name), table) for name, values in data.items()}
        container, runs = Container("Dataset"), xr.Dataset(arrays)
    else:
        container, runs = Container("array"), xr.Dataset({UNNAMED: _unlabelled(data, UNNAMED)})
    if not runs.data_vars or not all(runs.sizes[dim] for dim in runs.dims if dim != RUN):
        raise DataError("There are no outputs to emulate.")
    rows = matching_rows(table.index, index, (len(table.values), runs.sizes[RUN]))
    runs = runs if rows is None else runs.isel({RUN: rows})
    for name, array in runs.items():
        values = array.to_numpy()
        if np.isinf(values).any():
            runs[name] = array.copy(data=np.where(np.isinf(values), np.nan, values))
    return runs, container


def units_among(data: Any, table: Table) -> dict[str, str]:
    """The units of those coordinates of the outputs that repeat a column of `table`."""
    units, coords = {}, getattr(data, "coords", {})
    for name, column in zip(table.names or (), table.values.T, strict=False):
        own = coords.get(name)
        if own is not None and "units" in own.attrs and set(own.to_numpy().flat) == set(column):
            units[name] = str(own.attrs["units"])
    return units


def _entry(data: Any, name: str, table: Table) -> xr.DataArray:
    """One output of a mapping, in the order of `table`."""
    if isinstance(data, pd.Series | xr.DataArray):
        return next(iter(read_outputs(data, table)[0].values()))
    array = _unlabelled(data, name)
    matching_rows(None, None, (len(table.values), len(array)))
    return array


def _unlabelled(data: Any, name: str) -> xr.DataArray:
    values = as_numbers(data, "The outputs").copy()
    if not values.ndim:
        raise DataError(f"The outputs need a row for each run, but {name} is {data!r}.")
    inner = [f"{name}_dim_{axis}" for axis in range(values.ndim - 1)]
    return xr.DataArray(values, dims=[RUN, *inner])


def _from_frame(frame: pd.DataFrame) -> xr.Dataset:
    names = [str(name) for name in frame.columns]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise DataError(f"Some outputs have the same name: {listing(repeated)}.")
    # Text in a column of numbers, such as "crashed", marks a run that failed.
    text = {n: pd.to_numeric(c, errors="coerce") for n, c in frame.items() if c.dtype.kind == "O"}
    dates = {name: np.nan for name, column in frame.items() if column.dtype.kind in "mM"}
    frame = frame.copy()
    for name, column in (text | dates).items():
        frame[name] = column
    values, units = as_numbers(frame, "The outputs"), frame.attrs.get("units") or {}
    if len(names) > MOST_COLUMNS:
        return xr.Dataset({UNNAMED: ((RUN, OUTPUT), values)}, {OUTPUT: names})
    return xr.Dataset(
        {
            name: (RUN, column, {"units": units[name]} if name in units else {})
            for name, column in zip(names, values.T, strict=True)
        }
    )


def _from_dataset(data: xr.Dataset, table: Table) -> tuple[xr.Dataset, "pd.Index[Any] | None"]:
    fitting = [dim for dim, size in data.sizes.items() if size == len(table.values)]
    named = [dim for dim in (*table.frame.dims, RUN, "member") if dim in data.dims]
    if not named and len(fitting) != 1:
        raise DataError(
            f"The parameters have {len(table.values):,} runs, and the outputs have the sizes "
            f"{dict(data.sizes)}. Give the runs' dimension one length and one name in both."
        )
    dim = (named or fitting)[0]
    index = data.indexes.get(dim)
    data = data.drop_vars([name for name, coord in data.coords.items() if dim in coord.dims])
    arrays = {
        str(name): array.transpose(dim, ...).astype(np.float64).compute().drop_encoding()
        for name, array in data.data_vars.items()
        if dim in array.dims and array.dtype.kind in "fiub"
    }
    runs = xr.Dataset(arrays)
    return runs if dim == RUN or not arrays else runs.rename({dim: RUN}), index
