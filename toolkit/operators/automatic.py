"""Choosing the operators that take a model's output to some observations."""

import numpy as np
import xarray as xr
from scipy import sparse

from mizzle.errors import DataError, listing
from mizzle.io.matching import are_means
from mizzle.operators.base import Operator
from mizzle.operators.curvilinear import surface
from mizzle.operators.frames import Frame, Labelled, source_frame
from mizzle.operators.interpolation import interpolate
from mizzle.operators.regridding import horizontal_axes, regrid
from mizzle.operators.steps import Average, Matrix
from mizzle.operators.time_means import Record, time_mean


def to_observations(
    source: Labelled, observations: xr.DataArray, *, mask: xr.DataArray | None = None
) -> Operator:
    """An operator whose output has the dimensions and labels of `observations`.

    Gridded observations are taken as means over their cells, and yearly or monthly ones, or any
    whose `cell_methods` say so, as means over their periods. All else is interpolated.
    """
    frame, target = source_frame(source, mask), Frame.of(observations)
    operator, left = Operator(frame, frame, []), list(frame.dims)
    if _is_grid(frame) and _is_grid(target):
        operator = operator.then(regrid, target)
        left = [
            d
            for d in left
            if d not in (curved[0] if (curved := surface(frame)) else horizontal_axes(frame))
        ]
    if _are_periods(frame, target, observations):
        operator = operator.then(time_mean, target)
        left.remove(str(frame.find("time")))
    if any(target.counterpart(dim, frame) for dim in left) or (
        surface(frame) and not _is_grid(target)
    ):
        operator = operator.then(interpolate, target, over=left)
    made = operator.target
    unplaced = [dim for dim in made.dims if dim not in target.dims and made.sizes[dim] > 1]
    unmodelled = [dim for dim in target.dims if dim not in made.dims and target.sizes[dim] > 1]
    if unplaced or unmodelled:
        raise DataError(
            f"The observations, on {target.dims}, cannot be matched with the model's {frame.dims} "
            f"along {listing([*unplaced, *unmodelled])}. Select or average along that first."
        )
    # Dimensions of length one come and go freely.
    extra = {dim: 1 for dim in made.dims if dim not in target.dims}
    lacking = {dim: 1 for dim in target.dims if dim not in made.dims}
    steps = [Average(Matrix(sparse.csr_array(np.ones((1, 1))), extra, lacking), 0.0)] * bool(
        extra or lacking
    )
    return Operator(frame, target, [*operator.steps, *steps], operator.notes)


def _is_grid(frame: Frame) -> bool:
    axes = frame.axes("latitude", "longitude") or frame.axes("y", "x")
    if axes:
        return all(frame.sizes[dim] > 1 for dim in axes)
    curved = surface(frame)
    return curved is not None and frame.find("time") not in curved[0]


def _are_periods(source: Frame, target: Frame, observations: xr.DataArray) -> bool:
    if not source.axes("time") or not (names := target.axes("time")) or target.sizes[names[0]] < 2:
        return False
    moving = (place := target.find("latitude")) and names[0] in target.coords[place].dims
    if moving or not target.coords[names[0]].to_index().is_unique:
        return False
    record = Record.of(
        target,
        "target",
        years=bool(
            np.issubdtype(target.coords[names[0]].dtype, np.number)
            and source.find("time") == "year"
        ),
    )
    return are_means(observations.attrs, names) or bool(
        record.times and record.times.resolution in ("year", "month")
    )
