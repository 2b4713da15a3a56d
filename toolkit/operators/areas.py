"""Means over an area."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse

from mizzle.errors import DataError, SettingsError, choices
from mizzle.io.arranging.selection import chosen
from mizzle.io.options import as_list
from mizzle.io.roles import role_of
from mizzle.operators.axes import cells_of
from mizzle.operators.base import Operator
from mizzle.operators.curvilinear import cell_areas, cell_corners, surface
from mizzle.operators.frames import Frame, Labelled, source_frame
from mizzle.operators.regridding import axis_shares, check_coverage, horizontal_axes
from mizzle.operators.stencils import geographic
from mizzle.operators.steps import Average, Matrix

Range = slice | Sequence[float]


def area_mean(
    source: Labelled,
    region: Mapping[str, Range] | None = None,
    *,
    over: str | Sequence[str] | None = None,
    weights: xr.DataArray | None = None,
    mask: xr.DataArray | None = None,
    min_coverage: float = 0.0,
) -> Operator:
    """The mean over the cells that have data, weighted by their area and by `weights`.

    source: the grid that values come on: labelled data, a `Grid` or a `Frame`.
    region: a box, as in {"lat": (-5, 5), "lon": (170, -120)}, whose longitudes run eastward.
    over: the dimensions, as "lon" for a zonal mean; by default the horizontal ones.
    weights: a further weight for each cell, such as its share of land.
    mask: true where the source has data.
    min_coverage: the share of the weight that must have data, for the mean to have a value.
    """
    check_coverage(min_coverage)
    frame = source_frame(source, mask)
    limits = {name: _limits(name, extent) for name, extent in (region or {}).items()}
    curved = surface(frame)
    dims = as_list(over) if over is not None else [*curved[0]] if curved else horizontal_axes(frame)
    if not dims:
        raise DataError(
            f"None of the dimensions {frame.dims} is known to be horizontal. Name those to average "
            "over, as in over='station'."
        )
    for dim in set(dims) - set(frame.dims):
        raise DataError(f"The source has no dimension {dim!r}. {choices(dim, frame.dims)}")
    sizes = {dim: size for dim, size in frame.sizes.items() if dim in dims}
    shares = _areas(frame, sizes, limits, curved)
    if weights is not None:
        along = [d for d in sizes if d in weights.dims or Frame.of(weights).counterpart(d, frame)]
        shares = shares * frame.align(weights, "`weights`", along).variable.fillna(0)
    if not set(shares.dims) <= set(dims) or (shares < 0).any():
        raise DataError(f"Weights must lie along {tuple(sizes)} alone, and none may be negative.")
    row = shares.set_dims(sizes).to_numpy().reshape(1, -1)
    if not row.sum() > 0:
        raise DataError(f"No cell of the source lies in the region {region} with any weight.")
    step = Average(Matrix(sparse.csr_array(row / row.sum()), sizes, {}), min_coverage)
    method = "area" if over is None else ": ".join(sizes)
    return Operator(
        frame, frame.changed(dims, {}, {}), [step], [{"cell_methods": f"{method}: mean"}]
    )


def _areas(
    frame: Frame, sizes: dict[str, int], limits: dict[str, tuple[float, float]], curved: Any
) -> xr.Variable:
    """The area of each cell within `limits`, to a common factor."""
    boxes = {frame.counterpart(name, Frame({})) or name: ends for name, ends in limits.items()}
    areas = xr.Variable((), 1.0)
    if curved and set(curved[0]) <= sizes.keys():
        areas = xr.Variable(curved[0], cell_areas(cell_corners(curved[1])))
    for dim in sizes if not areas.ndim else ():
        label = frame.coords.get(dim)
        if (
            label is not None
            and sizes[dim] > 1
            and dim in (*horizontal_axes(frame), frame.find("level"))
        ):
            cells = cells_of(frame, dim, frame, dim)
            low, high = boxes.pop(dim, (cells.min(), cells.max()))
            if dim == frame.find("longitude"):
                high = low + ((high - low) % 360 or 360 if high - low < 360 else 360)
            box = np.sort([[low, high]]).astype(np.float64)
            areas = areas * xr.Variable(dim, axis_shares(frame, dim, box).toarray()[0])
    # Other cells are in or out by their centres.
    labels = (
        dict(zip(("latitude", "longitude"), geographic(frame) or (), strict=False)) if boxes else {}
    )
    for name, ends in boxes.items():
        own = name if name in frame.labels else str(role_of(name, {}))
        if (label := frame.labels.get(own, labels.get(own))) is None:
            raise DataError(f"The source has no coordinate {name!r}. {choices(name, frame.labels)}")
        if not set(label.dims) <= sizes.keys():
            raise DataError(f"The region limits {name!r}, which the mean is not over.")
        areas = areas * xr.Variable(label.dims, chosen(own, label, slice(*ends)))
    return areas


def _limits(name: str, extent: Range) -> tuple[float, float]:
    ends = (extent.start, extent.stop) if isinstance(extent, slice) else extent
    try:
        low, high = map(float, ends)
    except (TypeError, ValueError):
        raise SettingsError(f"The region's {name!r} needs two ends, not {extent!r}.") from None
    return low, high
