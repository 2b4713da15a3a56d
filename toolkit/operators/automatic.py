"""Choosing the operators that take a model's output to some observations."""

import re

import numpy as np
import xarray as xr
from scipy import sparse

from mizzle.errors import DataError, listing
from mizzle.io.matching import are_means
from mizzle.io.periods import counts_years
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

    source: the grid and times that values come on: labelled data, a `Grid` or a `Frame`.
    observations: only their labels and attributes are used.
    mask: true where the source has data.
    """
    frame, target = source_frame(source, mask), Frame.of(observations)
    operator, left = Operator(frame, frame, []), list(frame.dims)
    curved, gridded = surface(frame), _is_grid(target)
    if gridded and _is_grid(frame):
        operator = operator.then(regrid, target)
        left = [dim for dim in left if dim not in (curved[0] if curved else horizontal_axes(frame))]
    if _are_periods(frame, target, observations):
        operator = operator.then(time_mean, target)
        left.remove(str(frame.find("time")))
    placed = [dim for dim in left if dim in frame.coords and target.counterpart(dim, frame)]
    if placed or (curved and not gridded):
        operator = operator.then(interpolate, target, over=left)
    made = operator.target
    dims = dict.fromkeys([*made.dims, *target.dims])
    if unmatched := [dim for dim in dims if made.sizes.get(dim, 1) != target.sizes.get(dim, 1)]:
        raise DataError(
            f"The observations, on {target.dims}, cannot be matched with the model's {frame.dims} "
            f"along {listing(unmatched)}. Select or average along that first."
        )
    # Dimensions of length one come and go freely.
    extra = {dim: 1 for dim in made.dims if dim not in target.dims}
    lacking = {dim: 1 for dim in target.dims if dim not in made.dims}
    steps = list(operator.steps)
    if extra or lacking:
        steps.append(Average(Matrix(sparse.csr_array(np.ones((1, 1))), extra, lacking), 0.0))
    return Operator(frame, target, steps, operator.notes)


def _is_grid(frame: Frame) -> bool:
    axes = frame.axes("latitude", "longitude") or frame.axes("y", "x")
    if axes:
        return all(frame.sizes[dim] > 1 for dim in axes)
    curved = surface(frame)
    return curved is not None and frame.find("time") not in curved[0]


def _are_periods(source: Frame, target: Frame, observations: xr.DataArray) -> bool:
    if not source.axes("time") or not (names := target.axes("time")) or target.sizes[names[0]] < 2:
        return False
    stated = re.findall(
        rf"(?:time|{re.escape(names[0])}): (\w+)", str(observations.attrs.get("cell_methods"))
    )
    ours, theirs = (f.coords[str(f.find("time"))] for f in (source, target))
    if ours.equals(theirs):
        return False
    for method in set(stated) - {"mean", "point"}:
        raise DataError(
            f"The observations are each a {method} over time, and only means and points can be "
            f"matched. Have the model give that {method}, and choose its operators yourself."
        )
    if stated == ["point"]:
        return False
    moving = (place := target.find("latitude")) and names[0] in target.coords[place].dims
    if moving or not target.coords[names[0]].to_index().is_unique:
        return False
    time = str(source.find("time"))
    times = Record.of(target, "target", years=counts_years(time, source.coords[time].attrs)).times
    is_coarse = times is not None and times.resolution in ("year", "month")
    return is_coarse or are_means(observations.attrs, names)
