"""Interpolation to grids, stations and moving points."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from mizzle.errors import DataError, choices, listing
from mizzle.io.options import as_list
from mizzle.operators.base import Operator
from mizzle.operators.curvilinear import Mesh, surface
from mizzle.operators.frames import Frame, Labelled, source_frame
from mizzle.operators.sphere import unit_vectors
from mizzle.operators.stencils import (
    Stencil,
    combine,
    find_positions,
    geographic,
    stencil,
    together,
)
from mizzle.operators.steps import Average, Matrix, sparse_rows

logger = logging.getLogger(__name__)


def interpolate(
    source: Labelled,
    target: Labelled,
    *,
    over: str | Sequence[str] | None = None,
    mask: xr.DataArray | None = None,
    vector: bool | None = None,
) -> Operator:
    """Multilinear interpolation along each dimension of `source` that `target` has positions in.

    source: the grid that values come on: labelled data, a `Grid` or a `Frame`.
    target: a grid, stations or a track: labelled data, a DataFrame or a mapping of coordinates.
    over: interpolate along only these dimensions.
    mask: true where the source has data. Neighbours that have none are left out.
    vector: whether this is an eastward or northward component, which matters only beside a pole.
        By default the source's name tells.
    """
    start, end = source_frame(source, mask), Frame.of(target)
    dims = start.dims if over is None else as_list(over)
    for dim in set(dims) - set(start.dims):
        raise DataError(f"The source has no dimension {dim!r}. {choices(dim, start.dims)}")
    positions, curved = _positions(start, end, dims)
    if not positions:
        raise DataError(
            f"The target has no coordinate for any of the source's dimensions {tuple(dims)}. Its "
            f"coordinates are: {listing(end.labels) or 'none'}."
        )
    steps, result = [], start
    for group in _groups(positions, start):
        own = dict(zip(group, together(*(positions[dim] for dim in group)), strict=True))
        outputs = {dim: size for dim, size in end.sizes.items() if dim in own[group[0]].dims}
        flat = {dim: label.transpose(*outputs).to_numpy().ravel() for dim, label in own.items()}
        found = _stencil(start, flat, curved, vector=start.is_wind if vector is None else vector)
        _report_outside(found, group, start)
        steps.append(_step(found, {dim: start.sizes[dim] for dim in group}, outputs))
        scalars = {
            n: end.coords[n] for d in group if (n := end.counterpart(d, start)) and not outputs
        }
        result = result.changed(group, outputs, end.coords_along([*outputs]) | scalars)
    made = [dim for step in steps for dim in step.matrix.outputs]
    result = replace(result, coords=result.coords | end.coords_along(made)).following(end)
    # The step that shrinks the data most goes first.
    steps.sort(key=lambda step: step.matrix.weights.shape[0] / step.matrix.weights.shape[1])
    return Operator(start, result, steps)


def _positions(
    source: Frame, target: Frame, dims: Sequence[str]
) -> tuple[dict[str, xr.Variable], tuple[tuple[str, ...], np.ndarray] | None]:
    """The target's positions by dimension. For a curvilinear source, latitude and longitude."""
    places = geographic(target)
    curved = surface(source) if places and not (source.mapping and source.axes("y", "x")) else None
    curved = curved if curved and set(curved[0]) <= set(dims) else None
    flat = [dim for dim in dims if not curved or dim not in curved[0]]
    positions = find_positions(target, source, flat)
    if curved and places:
        positions |= dict(zip(curved[0], places, strict=True))
    for pair in (source.axes("latitude", "longitude"), source.axes("y", "x")):
        lacking = [dim for dim in pair or () if dim in dims and dim not in positions]
        if len(lacking) == 2 and (places or target.find("x")):
            raise DataError(
                f"The source lies on {pair}, and the target has no such coordinates, only "
                f"{listing(target.labels)}. Give the projected one of them its CF grid mapping."
            )
    return {dim: positions[dim] for dim in source.dims if dim in positions}, curved


def _groups(positions: Mapping[str, xr.Variable], source: Frame) -> list[list[str]]:
    """The dimensions that must be interpolated together, as their positions vary together."""
    curved = geographic(source)
    horizontal = {dim for place in curved or () for dim in place.dims} | set(
        source.axes("y", "x") or ()
    )
    groups: list[tuple[set[object], set[str]]] = []
    for dim, label in positions.items():
        links: set[object] = {*label.dims, dim, *([None] if dim in horizontal else [])}
        joined = [group for group in groups if group[0] & links]
        groups = [group for group in groups if group not in joined]
        groups.append((links.union(*(g[0] for g in joined)), {dim}.union(*(g[1] for g in joined))))
    return [[dim for dim in positions if dim in members] for _, members in groups]


def _stencil(
    source: Frame,
    positions: dict[str, np.ndarray],
    curved: tuple[tuple[str, ...], np.ndarray] | None,
    *,
    vector: bool,
) -> Stencil:
    dims = list(positions)
    if not curved or curved[0][0] not in dims:
        return stencil(source, dims, positions, vector=vector)
    others = [dim for dim in dims if dim not in curved[0]]
    points = unit_vectors(*(positions[dim] for dim in curved[0]))
    parts = [(curved[0], Mesh(curved[1]).stencil(points))]
    parts += [(tuple(others), stencil(source, others, positions))] if others else []
    strides = {d: math.prod(source.sizes[o] for o in dims[i + 1 :]) for i, d in enumerate(dims)}
    strided = []
    for own, part in parts:
        where = np.unravel_index(part.indices.ravel(), [source.sizes[dim] for dim in own])
        indices = sum(index * strides[dim] for index, dim in zip(where, own, strict=True))
        strided.append(part._replace(indices=np.reshape(indices, part.indices.shape)))
    return combine(strided, len(points))


def _step(found: Stencil, inputs: dict[str, int], outputs: dict[str, int]) -> Average:
    weights = sparse_rows(found.indices, found.weights, math.prod(inputs.values()))
    magnitudes = Matrix(abs(weights), inputs, outputs) if weights.data.min(initial=0) < 0 else None
    return Average(Matrix(weights, inputs, outputs), 0.0, magnitudes)


def _report_outside(found: Stencil, dims: list[str], source: Frame) -> None:
    outside = np.count_nonzero(~found.inside)
    if not outside:
        return
    axes = [source.coords[dim].to_numpy() if dim in source.coords else None for dim in dims]
    spans = [
        f"{d} {x[0]} to {x[-1]}" if x is not None else d for d, x in zip(dims, axes, strict=True)
    ]
    if outside == len(found.inside):
        raise DataError(
            f"None of the target's points lies within the source ({listing(spans)}). Check the "
            "coordinates and their units."
        )
    logger.warning(
        f"{outside:,} of {len(found.inside):,} points lie outside the source ({listing(spans)}). "
        "They are NaN, and false in the operator's `valid`."
    )
