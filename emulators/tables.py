"""Parameter values, in any of the forms that users keep them in, as one table."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.errors import DataError, choices, listing
from mizzle.execution.simulators import RUN
from mizzle.execution.tensors import as_floats

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """`values` by point and parameter. `frame` has the points' dimensions and labels."""

    values: NDArray[np.float64]
    names: tuple[str, ...] | None
    frame: xr.DataArray
    index: "pd.Index[Any] | None" = None
    units: Mapping[str, str] = field(default_factory=dict)


def is_labelled(data: object) -> bool:
    if isinstance(data, pd.DataFrame):
        return not isinstance(data.columns, pd.RangeIndex)
    return isinstance(data, xr.DataArray | Mapping | pd.Series)


def as_numbers(data: Any, what: str) -> NDArray[np.float64]:
    """`data` as float64, with no copy if it already is."""
    if isinstance(data, Tensor):
        data = data.detach().cpu().numpy()
    try:
        if isinstance(data, pd.DataFrame | pd.Series):
            data = data.to_numpy(np.float64, na_value=np.nan)
        # torch cannot share an array that runs backwards.
        usable = type(data) is np.ndarray and min(data.strides, default=0) >= 0
        return data if usable and data.dtype == np.float64 else as_floats(data)
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} must hold numbers. {error}") from None


def tensor_of(values: Any, device: torch.device) -> Tensor:
    """A float64 copy, whatever the dtype of the model that is running."""
    return torch.from_numpy(as_floats(values)).to(device)


def frame_of(sizes: Mapping[Any, int], coords: Any = None) -> xr.DataArray:
    """An array with labels and no memory."""
    return xr.DataArray(np.broadcast_to(np.nan, tuple(sizes.values())), coords, tuple(sizes))


def read_parameters(data: Any, wanted: Sequence[str] | None = None) -> Table:
    """With `wanted`, labelled data gives just those parameters, in that order."""
    if isinstance(data, pd.Series):
        # Either one point, labelled by parameter, or one parameter.
        is_point = wanted is not None and data.name not in wanted
        data = data.to_frame().T if is_point else data.to_frame()
    if isinstance(data, xr.DataArray):
        data = _split_by_parameter(data)
    if isinstance(data, pd.DataFrame):
        table = _from_frame(data, wanted)
    elif isinstance(data, Mapping):
        table = _from_mapping(data, wanted)
    else:
        values = as_numbers(data, "The parameters")
        if values.ndim != 2:
            raise DataError(
                "The parameters need a row for each run and a column for each parameter, not "
                f"shape {values.shape}."
            )
        table = Table(values, None, frame_of({RUN: len(values)}))
    if not table.values.shape[1]:
        raise DataError("The table has no parameters.")
    # A sum finds NaN and infinity without an array as large as the table.
    for column in np.flatnonzero(~np.isfinite(table.values.sum(0))):
        rows = np.flatnonzero(~np.isfinite(table.values[:, column]))
        raise DataError(
            f"Parameter {table.names[column] if table.names else column!r} is NaN or infinite in "
            f"rows {listing(rows, 5)} (from 0). Fill in those values, or drop those rows."
        )
    return table


def _chosen(known: Sequence[Any], wanted: Sequence[str] | None) -> list[int]:
    names = [str(name) for name in known]
    if repeated := sorted({name for name in wanted or names if names.count(name) > 1}):
        raise DataError(f"Some parameters have the same name: {listing(repeated)}.")
    for name in wanted or ():
        if name not in names:
            raise DataError(f"No value is given for parameter {name!r}. {choices(name, names)}")
    return [names.index(name) for name in wanted or names]


def _from_frame(data: pd.DataFrame, wanted: Sequence[str] | None) -> Table:
    labelled = is_labelled(data)
    if labelled and (columns := _chosen(list(data.columns), wanted)) != list(range(data.shape[1])):
        data = data.iloc[:, columns]
    for name, column in data.items():
        if column.dtype.kind not in "fiub":
            as_numbers(column.to_numpy(), f"Parameter {name!r}")
    dim = data.index.name if isinstance(data.index.name, str) else RUN
    plain = isinstance(data.index, pd.MultiIndex) or data.index.equals(pd.RangeIndex(len(data)))
    frame = frame_of({dim: len(data)}, None if plain else {dim: data.index.to_numpy()})
    names = tuple(map(str, data.columns)) if labelled else None
    values = as_numbers(data, "The parameters")
    return Table(values, names, frame, data.index, data.attrs.get("units") or {})


def _from_mapping(data: Mapping[Any, Any], wanted: Sequence[str] | None) -> Table:
    known = [*data, *(data.coords if wanted and isinstance(data, xr.Dataset | xr.DataTree) else ())]
    columns, index = {}, None
    for name in (known[i] for i in _chosen(known, wanted)):
        column = data[name]
        if isinstance(column, pd.Series):
            index = column.index if index is None else index
            if len(index) == len(column):
                rows = matching_rows(index, column.index, (len(index), len(column)))
                column = column if rows is None else column.iloc[rows]
        values = as_numbers(column, f"Parameter {name!r}")
        if isinstance(column, xr.DataArray):
            columns[str(name)] = column.copy(data=values)
        elif values.ndim > 1:
            raise DataError(f"Parameter {name!r} needs one value a run, not shape {values.shape}.")
        else:
            columns[str(name)] = xr.DataArray(values, dims=(RUN,)[: values.ndim])
    if not columns:
        raise DataError("The table has no parameters.")
    try:
        arrays = xr.broadcast(*xr.align(*columns.values(), join="exact"))
    except ValueError:
        sizes = (f"{name} has {column.size}" for name, column in columns.items())
        raise DataError(f"The parameters differ in length or labels: {listing(sizes)}.") from None
    first = arrays[0]
    frame = frame_of(first.sizes, {dim: first[dim].variable for dim in first.indexes})
    index = first.indexes.get(first.dims[0], index) if first.ndim == 1 else None
    units = {name: str(c.attrs["units"]) for name, c in columns.items() if "units" in c.attrs}
    values = np.stack([array.to_numpy().ravel() for array in arrays], 1)
    return Table(values, tuple(columns), frame, index, units)


def _split_by_parameter(array: xr.DataArray) -> Any:
    """The parameters lie along the last dimension that is labelled with text."""
    for dim in reversed(array.dims):
        is_runs = str(dim) in (RUN, "member")
        if dim in array.indexes and array[dim].dtype.kind in "OUST" and not is_runs:
            _chosen(list(array.indexes[dim]), None)
            return array.to_dataset(dim)
    if array.ndim == 1 and array.name is not None:
        return array.to_dataset()
    if array.ndim != 2:
        raise DataError(f"No dimension of {array.dims} is labelled with the parameters' names.")
    return pd.DataFrame(array.to_numpy(), array.get_index(array.dims[0]))


def matching_rows(
    ours: "pd.Index[Any] | None", theirs: "pd.Index[Any] | None", counts: tuple[int, int]
) -> NDArray[np.intp] | None:
    """Where each run of the parameters lies among the outputs; None if they are in step."""
    if counts[0] != counts[1]:
        raise DataError(
            f"The tables differ in length: the parameters have {counts[0]:,} runs and the outputs "
            f"{counts[1]:,}. Keep a row of NaN for each run that failed."
        )
    if ours is None or theirs is None or ours.equals(theirs):
        return None
    if ours.is_unique and theirs.is_unique and ((found := theirs.get_indexer(ours)) >= 0).all():
        logger.warning("Some runs are in another order, and are matched by their labels.")
        return found
    if any(index.equals(pd.RangeIndex(len(index))) for index in (ours, theirs)):
        if theirs.dtype.kind in "iu" and not theirs.is_monotonic_increasing:
            logger.warning(
                "The outputs' runs are numbered out of order (%s), but the parameters' have no "
                "labels, so they are matched by position.",
                listing(theirs, 4),
            )
        return None
    raise DataError(
        f"The runs have other labels in the parameters ({listing(ours, 3)}) than in the outputs "
        f"({listing(theirs, 3)}). Give them the same labels, or none."
    )
