"""Laying other arrays, such as observations and weights, over an output's cells by label."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from mizzle.emulators.tables import as_numbers
from mizzle.errors import DataError
from mizzle.io.roles import role_of
from mizzle.io.units import in_units_of
from mizzle.program.labels import Axes


def is_latitude(coordinate: xr.DataArray) -> bool:
    return role_of(coordinate.name, coordinate.attrs) == "latitude"


def is_longitude(coordinate: xr.DataArray) -> bool:
    return role_of(coordinate.name, coordinate.attrs) == "longitude"


def in_units_like(given: Any, frame: xr.DataArray, what: str, *, difference: bool = False) -> Any:
    """`given` converted to the units of `frame`, where both have some."""
    ours, theirs = frame.attrs.get("units"), getattr(given, "attrs", {}).get("units")
    if not isinstance(given, xr.DataArray) or not ours or not theirs or ours == theirs:
        return given
    like = {"units_metadata": "difference"} if difference else frame.attrs
    return in_units_of(given, str(ours), what, like)


def _same_turn(given: xr.DataArray, frame: xr.DataArray) -> xr.DataArray:
    """`given` with its longitudes in the 360 degrees that start at the frame's first."""
    for dim in frame.indexes.keys() & given.indexes.keys():
        if is_longitude(frame[dim]):
            turns = np.floor((given[dim].to_numpy() - float(frame[dim].min()) + 1e-3) / 360)
            given = given.assign_coords({dim: given[dim].to_numpy() - 360 * turns})
    return given


def on_another_grid(given: xr.DataArray, frame: xr.DataArray) -> bool:
    """Whether both have coordinates, and picking cells by label cannot make one into the other."""
    numbered = [d for d, labels in frame.indexes.items() if labels.inferred_type != "string"]
    if not numbered or not given.coords or not given.ndim:
        return False
    if {d for d, size in given.sizes.items() if size > 1 or d in frame.dims} != set(frame.dims):
        return True
    given = _same_turn(given, frame)
    for dim in (dim for dim in numbered if dim in given.indexes):
        ours, theirs = frame.indexes[dim], given.indexes[dim]
        if ours.dtype.kind in "fiu" and theirs.dtype.kind in "fiu":
            ours, theirs = (pd.Index(np.asarray(x, np.float32)) for x in (ours, theirs))
        # Every second cell or every twelfth month is a coarser grid, of means over more.
        places = (
            np.flatnonzero(ours.sort_values().isin(theirs)),
            np.flatnonzero(theirs.sort_values().isin(ours)),
        )
        gaps = max(int((np.diff(shared) > 1).sum()) for shared in places)
        if len(places[1]) < min(len(theirs), 2) or gaps > is_longitude(frame[dim]):
            return True
    return False


def spread_over(
    given: Any, frame: xr.DataArray, what: str, *, repeat: bool = True
) -> NDArray[np.float64]:
    """`given` in the shape of `frame`, with NaN at labels that it lacks.

    With `repeat`, it may lack whole dimensions, and is the same along those.
    """
    if isinstance(given, pd.Series) and frame.ndim == 1:
        labelled = not isinstance(given.index, pd.RangeIndex)
        given = xr.DataArray(given.to_numpy(), [given.index] if labelled else None, frame.dims)
    if not isinstance(given, xr.DataArray):
        values = as_numbers(given, what)
        if values.shape != frame.shape and not (values.size == 1 and (repeat or frame.size == 1)):
            raise DataError(f"{what} has shape {values.shape}, and the output has {frame.shape}.")
        return np.broadcast_to(
            values.reshape(() if values.size == 1 else frame.shape), frame.shape
        ).copy()

    given = given.squeeze(
        [d for d, size in given.sizes.items() if size == 1 and d not in frame.dims]
    )
    dims = [str(dim) for dim in frame.dims if dim in given.dims]
    if len(dims) < given.ndim or (not repeat and len(dims) < frame.ndim):
        raise DataError(
            f"{what} has the dimensions {given.dims}, and the output has {frame.dims}. Rename "
            "them, or relate the two with an observation operator."
        )
    axes = Axes()
    axes.declare({d: frame[d] if d in frame.indexes else frame.sizes[d] for d in dims}, what)
    values = axes.align(given, dims, what, gaps=True)
    values = values.reshape([frame.sizes[dim] if dim in dims else 1 for dim in frame.dims])
    return np.broadcast_to(values, frame.shape).copy()
