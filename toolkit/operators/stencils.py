"""Interpolation to points, as plain indices and weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from mizzle.io.matching import in_units
from mizzle.io.projections import from_geographic, is_rotated, to_geographic
from mizzle.operators.axes import Line, as_angles, numbers_like
from mizzle.operators.frames import Frame, Labelled


class Stencil(NamedTuple):
    """A row for each point: flat C-order indices, and weights that sum to 1, or 0 outside."""

    indices: NDArray[np.int64]
    weights: NDArray[np.float64]
    inside: NDArray[np.bool_]


def stencil(
    grid: Labelled,
    dims: Sequence[str],
    positions: Mapping[str, NDArray[Any]],
    *,
    vector: bool = False,
) -> Stencil:
    """Multilinear interpolation over `dims` of `grid`, to `positions` in the grid's units.

    An axis of names is matched exactly. Between a global grid's last row and the pole, the other
    side of the pole is used: with `vector`, as for a wind's components, with its sign changed.
    """
    frame = Frame.of(grid)
    flat = {dim: np.ravel(positions[dim]) for dim in dims}
    count = len(next(iter(flat.values()))) if flat else 1
    strides = {
        dim: int(np.prod([frame.sizes[d] for d in dims[i + 1 :]])) for i, dim in enumerate(dims)
    }
    sphere = frame.axes("latitude", "longitude") or ()
    sphere = sphere if set(sphere) <= set(dims) else ()
    parts = [_on_sphere(frame, sphere, flat, strides, vector=vector)] if sphere else []
    parts += [_on_axis(frame, d, flat[d], strides[d]) for d in dims if d not in sphere]
    return combine(parts, count)


def combine(parts: Sequence[Stencil], count: int) -> Stencil:
    """The product of stencils over separate dimensions, whose indices have their strides."""
    whole = (
        parts[0]
        if parts
        else Stencil(np.zeros((count, 1), int), np.ones((count, 1)), np.ones(count, bool))
    )
    for part in parts[1:]:
        shape = (count, whole.indices.shape[1], part.indices.shape[1])
        indices, weights = np.empty(shape, np.int64), np.empty(shape)
        # A column at a time, since NumPy is slow along a short last axis.
        for i, j in np.ndindex(shape[1:]):
            np.add(whole.indices[:, i], part.indices[:, j], out=indices[:, i, j])
            np.multiply(whole.weights[:, i], part.weights[:, j], out=weights[:, i, j])
        flat = (count, shape[1] * shape[2])
        whole = Stencil(indices.reshape(flat), weights.reshape(flat), whole.inside & part.inside)
    whole.weights[~whole.inside] = 0
    return whole


def find_positions(target: Frame, source: Frame, dims: Sequence[str]) -> dict[str, xr.Variable]:
    """Where `target` lies along those of `source`'s `dims` that it has a coordinate for."""
    found = _through_projections(target, source)
    for dim in dims:
        name = target.counterpart(dim, source) if dim in source.coords else None
        if dim not in found and name is not None:
            label = target.coords[name]
            values = (
                label.data if _is_named(source, dim) else numbers_like(source, dim, label, name)
            )
            found[dim] = xr.Variable(label.dims, values)
    return {dim: found[dim] for dim in dims if dim in found}


def geographic(frame: Frame) -> tuple[xr.Variable, xr.Variable] | None:
    """The latitude and longitude of a frame's points, if it states them or a grid mapping does."""
    names = frame.find("latitude"), frame.find("longitude")
    if names[0] and names[1]:
        north, east = (frame.coords[name] for name in (names[0], names[1]))
        return _in_degrees(north), _in_degrees(east)
    names = frame.find("y"), frame.find("x")
    if frame.mapping is None or not names[0] or not names[1]:
        return None
    y, x = together(frame.coords[names[0]], frame.coords[names[1]])
    units = None if is_rotated(frame.mapping) else "m"
    y_and_x = (
        in_units(v.data, frame.coords[str(n)].attrs, units, str(n))
        for v, n in zip((y, x), names, strict=True)
    )
    lat, lon = to_geographic(frame.mapping, *y_and_x)
    return xr.Variable(y.dims, lat), xr.Variable(y.dims, lon)


def _in_degrees(label: xr.Variable) -> xr.Variable:
    return xr.Variable(label.dims, as_angles(label.to_numpy(), label.attrs))


def together(*variables: xr.Variable) -> list[xr.Variable]:
    """`variables` broadcast against each other."""
    sizes = {dim: size for variable in variables for dim, size in variable.sizes.items()}
    return [variable.set_dims(sizes) for variable in variables]


def same_mapping(one: Frame, other: Frame) -> bool:
    return str(sorted((one.mapping or {}).items())) == str(sorted((other.mapping or {}).items()))


def _through_projections(target: Frame, source: Frame) -> dict[str, xr.Variable]:
    sphere, plane = source.axes("latitude", "longitude"), source.axes("y", "x")
    if sphere and target.mapping and (places := geographic(target)):
        return dict(zip(sphere, places, strict=True))
    if not plane or not source.mapping or (same_mapping(source, target) and target.find("x")):
        return {}
    if (places := geographic(target)) is None:
        return {}
    lat, lon = together(*places)
    attrs = {} if is_rotated(source.mapping) else {"units": "m"}
    found = {}
    for dim, values in zip(plane, from_geographic(source.mapping, lat.data, lon.data), strict=True):
        if is_rotated(source.mapping) and dim == plane[1]:
            west = float(source.coords[dim].min()) - 1
            values = (values - west) % 360 + west
        found[dim] = xr.Variable(
            lat.dims,
            in_units(np.asarray(values), attrs, source.coords[dim].attrs.get("units"), dim),
        )
    return found


def _is_named(frame: Frame, dim: str) -> bool:
    """Whether there is nothing between the entries of an axis, as with stations or members."""
    values = frame.coords[dim].to_numpy()
    if values.dtype.kind in "fium":
        placed = frame.find("latitude")
        listed = placed is not None and placed != dim and frame.coords[placed].dims == (dim,)
        return dim in ("member", "station") or (listed and dim != frame.find("time"))
    return values.dtype.kind != "M" and not hasattr(values[0], "calendar")


def _on_axis(frame: Frame, dim: str, positions: NDArray[Any], stride: int) -> Stencil:
    if _is_named(frame, dim):
        found = frame.coords[dim].to_index().get_indexer(pd.Index(positions))
        return Stencil(stride * found.clip(0)[:, None], np.ones((len(found), 1)), found >= 0)
    if positions.dtype.kind not in "fiu":
        positions = numbers_like(frame, dim, xr.Variable("point", positions), dim)
    low, high, fraction, inside = Line.of(frame, dim).bracket(positions.astype(np.float64))
    return Stencil(
        stride * np.stack([low, high], -1), np.stack([1 - fraction, fraction], -1), inside
    )


def _on_sphere(
    frame: Frame,
    dims: Sequence[str],
    positions: Mapping[str, NDArray[Any]],
    strides: Mapping[str, int],
    *,
    vector: bool,
) -> Stencil:
    lat, lon = (positions[dim].astype(np.float64) for dim in dims)
    parallels, meridians = (Line.of(frame, dim) for dim in dims)
    south, north, up, within = parallels.bracket(lat)
    west, east, across, around = meridians.bracket(lon)
    south, north = south * strides[dims[0]], north * strides[dims[0]]
    west, east = west * strides[dims[1]], east * strides[dims[1]]
    indices = np.stack([south + west, south + east, north + west, north + east], -1)
    low, left = 1 - up, 1 - across
    weights = np.stack([low * left, low * across, up * left, up * across], -1)
    rows = parallels.points
    for end, inner, sign in ((0, 1, -1), (-1, -2, 1)) if meridians.closed and len(rows) > 1 else ():
        gap = 90 - sign * rows[end]
        cap = np.flatnonzero(~within & (sign * lat > sign * rows[end]) & (np.abs(lat) <= 90))
        if gap > 1.001 * abs(rows[end] - rows[inner]) or not len(cap):
            continue
        far_west, far_east, far_across, _ = meridians.bracket(lon[cap] + 180)
        far = [far_west * strides[dims[1]], far_east * strides[dims[1]]]
        indices[cap] = parallels.order[end] * strides[dims[0]] + np.stack(
            [west[cap], east[cap], *far], -1
        )
        beyond = np.abs(lat[cap] - rows[end]) / (2 * gap)
        near, beyond = 1 - beyond, -beyond if vector else beyond
        parts = [
            near * left[cap],
            near * across[cap],
            beyond * (1 - far_across),
            beyond * far_across,
        ]
        weights[cap], within[cap] = np.stack(parts, -1), True
    return Stencil(indices, weights, within & around)
