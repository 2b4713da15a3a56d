"""Conservative regridding: each target cell is the mean of the source over its area."""

import math
from functools import cached_property

import numpy as np
import xarray as xr
from scipy import sparse

from mizzle.errors import DataError, SettingsError
from mizzle.operators.axes import Floats, Line, cells_of, overlaps, scale_rows
from mizzle.operators.base import Operator
from mizzle.operators.curvilinear import (
    Mesh,
    cell_areas,
    cell_corners,
    surface,
)
from mizzle.operators.frames import Frame, Labelled, source_frame
from mizzle.operators.sphere import degrees, unit_vectors
from mizzle.operators.stencils import same_mapping
from mizzle.operators.steps import Average, Matrix

# A curved cell is cut into pieces, so that this many span the smaller of the two grids' cells.
PIECES_ACROSS = 8
PIECES_AT_ONCE = 50_000


def regrid(
    source: Labelled,
    target: Labelled,
    *,
    mask: xr.DataArray | None = None,
    min_coverage: float = 0.5,
) -> Operator:
    """Means by area over the cells of another grid, which conserve the integral.

    Cells end at their CF bounds, or else halfway between points.

    source: the grid that values come on: labelled data, a `Grid` or a `Frame`.
    target: the grid that they go to.
    mask: true where the source has data.
    min_coverage: the share of a cell that must have data, for it to have a value.
    """
    check_coverage(min_coverage)
    start, end = source_frame(source, mask), Frame.of(target)
    inputs = horizontal_axes(start)
    outputs = [str(end.counterpart(dim, start)) for dim in inputs]
    aligned = inputs and all(name in end.sizes for name in outputs) and same_mapping(start, end)
    # Curvilinear grids often number their rows and columns, which says nothing of where they are.
    if aligned and (start.mapping or not (surface(start) and surface(end))):
        weights = sparse.csr_array(np.ones((1, 1)))
        for dim, name in zip(inputs, outputs, strict=True):
            weights = sparse.kron(
                weights, axis_shares(start, dim, cells_of(end, name, start, dim)), "csr"
            )
    else:
        inputs, outputs, weights = _by_pieces(start, end)
    if not weights.nnz:
        raise DataError("The two grids do not overlap. Check their coordinates and units.")
    sizes = {name: end.sizes[name] for name in outputs}
    matrix = Matrix(sparse.csr_array(weights), {dim: start.sizes[dim] for dim in inputs}, sizes)
    result = start.changed(inputs, sizes, end.coords_along(outputs)).following(end)
    return Operator(start, result, [Average(matrix, min_coverage)])


def check_coverage(fraction: float) -> None:
    if not 0 <= fraction <= 1:
        raise SettingsError(f"min_coverage is a fraction from 0 to 1, not {fraction!r}.")


def horizontal_axes(frame: Frame) -> list[str]:
    """The axes that span a frame's area: both, or the only one of a line."""
    found = {frame.find(role) for role in ("latitude", "longitude", "y", "x")}
    return [dim for dim in frame.dims if dim in found]


def axis_shares(frame: Frame, dim: str, cells: Floats) -> sparse.csr_array:
    """The part of each of `cells` that each cell of the axis `dim` covers."""
    own = cells_of(frame, dim, frame, dim)
    if dim == frame.find("latitude") or (frame.is_rotated and dim == frame.find("y")):
        own, cells = (np.sin(np.radians(edges.clip(-90, 90))) for edges in (own, cells))
    return scale_rows(overlaps(cells, own, Line.of(frame, dim).period), np.ptp(cells, axis=1))


def _by_pieces(source: Frame, target: Frame) -> tuple[list[str], list[str], sparse.csr_array]:
    """Shares for grids whose edges do not line up, by where pieces of one fall in the other."""
    start, end = _Cells(source, "source"), _Cells(target, "target")
    curved = [cells for cells in (start, end) if cells.corners is not None]
    if not curved:
        raise DataError(f"Cannot regrid from {source.dims} to {target.dims}.")
    cut = min(curved, key=lambda cells: cells.width)
    other = end if cut is start else start
    across = max(math.ceil(PIECES_ACROSS * cut.width / other.width), PIECES_ACROSS // 2)
    corners = cut.corners
    assert corners is not None
    quads = np.stack([corners[:-1, :-1], corners[:-1, 1:], corners[1:, :-1], corners[1:, 1:]], 2)
    quads = quads.reshape(-1, 4, 3)
    near = np.flatnonzero(other.may_touch(quads))
    count, pairs, pieces = len(other.areas), [np.zeros(0, np.intp)], [np.zeros(0, np.intp)]
    for first in range(0, len(near) * across**2, PIECES_AT_ONCE):
        numbers = np.arange(first, min(first + PIECES_AT_ONCE, len(near) * across**2))
        cell, up, right = np.unravel_index(numbers, (len(near), across, across))
        cell, up, right = near[cell], (up + 0.5) / across, (right + 0.5) / across
        blend = np.stack(
            [(1 - up) * (1 - right), (1 - up) * right, up * (1 - right), up * right], -1
        )
        found = other.containing(np.einsum("pc,pcv->pv", blend, quads[cell]))
        distinct, counts = np.unique((cell * count + found)[found >= 0], return_counts=True)
        pairs.append(distinct)
        pieces.append(counts)
    cell, found = np.divmod(np.concatenate(pairs), count)
    areas = np.concatenate(pieces) * cut.areas[cell] / across**2
    shared = sparse.csr_array((areas, (cell, found)), (len(quads), count))
    shared = sparse.csr_array(shared.T if cut is start else shared)
    return list(start.dims), list(end.dims), scale_rows(shared, end.areas)


class _Cells:
    """A grid on the sphere. `corners` are unit vectors, for one that is not rectilinear."""

    def __init__(self, frame: Frame, what: str) -> None:
        curved, axes = surface(frame), frame.axes("latitude", "longitude")
        self.corners = cell_corners(curved[1]) if curved else None
        if curved and self.corners is not None:
            self.dims, self.areas = curved[0], cell_areas(self.corners).ravel()
        elif axes:
            self.dims, self.edges = axes, [cells_of(frame, dim, frame, dim) for dim in axes]
            heights = np.ptp(np.sin(np.radians(self.edges[0])), axis=1)
            self.areas = np.outer(heights, np.radians(np.ptp(self.edges[1], axis=1))).ravel()
        else:
            raise DataError(
                f"The {what}, on {frame.dims}, is not a grid with a latitude and a longitude or a "
                "grid mapping, nor on the other's axes. For stations, use `interpolate`."
            )
        self.width = math.sqrt(np.median(self.areas[self.areas > 0]))

    @cached_property
    def _mesh(self) -> Mesh:
        assert self.corners is not None
        return Mesh(self.corners)

    def may_touch(self, quads: Floats) -> np.ndarray:
        """Which of the cells with corners `quads` reach a ball that holds this grid."""
        outline = self.corners
        if outline is None:
            lat, lon = (np.linspace(edges.min(), edges.max(), 65) for edges in self.edges)
            outline = unit_vectors(*np.meshgrid(lat, lon))
        centre = np.nanmean(outline, axis=(0, 1))
        radius = 1.01 * np.nanmax(np.linalg.norm(outline - centre, axis=-1))
        reach = np.linalg.norm(quads - quads[:, :1], axis=-1).max(axis=1)
        return np.asarray(np.linalg.norm(quads[:, 0] - centre, axis=-1) <= radius + reach)

    def containing(self, vectors: Floats) -> np.ndarray:
        """The flat index of the cell that holds each of `vectors`, or -1."""
        if self.corners is not None:
            vectors = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
            found = self._mesh.stencil(vectors)
            rows, columns = (size - 1 for size in self.corners.shape[:2])
            row, column = np.divmod(found.indices[:, 0], columns + 1)
            return np.where(
                found.inside & (row < rows) & (column < columns), row * columns + column, -1
            )
        index, inside = 0, True
        for edges, values, wraps in zip(self.edges, degrees(vectors), (False, True), strict=True):
            order = np.argsort(edges[:, 0] + 1e-9 * edges[:, 1])
            order = order[np.ptp(edges[order], axis=1) > 0]
            west = edges[order[0], 0]
            values = (values - west) % 360 + west if wraps else values
            cell = order[(np.searchsorted(edges[order, 0], values, "right") - 1).clip(0)]
            inside = inside & (values >= edges[cell, 0]) & (values <= edges[cell, 1])
            index = index * len(edges) + cell
        return np.where(inside, index, -1)
