"""Grids that have a latitude and a longitude at each point, and no axis for either."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from mizzle.errors import DataError
from mizzle.operators.axes import Floats
from mizzle.operators.frames import Frame
from mizzle.operators.sphere import unit_vectors
from mizzle.operators.stencils import Stencil, geographic, together

POINTS_AT_ONCE = 50_000
# How many of the nearest cells are tried. Few points need more than the first.
SEARCHES = (1, 4, 32)


def surface(frame: Frame) -> tuple[tuple[str, ...], Floats] | None:
    """The two dimensions of a curvilinear or projected grid, and a unit vector for each point."""
    places = None if frame.axes("latitude", "longitude") else geographic(frame)
    if places is None:
        return None
    lat, lon = together(*places)
    dims = tuple(dim for dim in frame.dims if dim in lat.dims)
    if len(dims) != 2:
        return None
    if min(lat.shape) < 2:
        raise DataError(f"A grid needs two or more points each way, not {dict(lat.sizes)}.")
    return dims, unit_vectors(lat.transpose(*dims).data, lon.transpose(*dims).data)


def cell_corners(points: Floats) -> Floats:
    """Corners halfway between the points, with one more row and column than they have."""
    padded = np.pad(points, ((1, 1), (1, 1), (0, 0)), "reflect", reflect_type="odd")
    corners = padded[1:, 1:] + padded[1:, :-1] + padded[:-1, 1:] + padded[:-1, :-1]
    return np.asarray(corners / np.linalg.norm(corners, axis=-1, keepdims=True))


def cell_areas(corners: Floats) -> Floats:
    """Areas on the unit sphere: half the cross product of the diagonals."""
    diagonals = corners[1:, 1:] - corners[:-1, :-1], corners[1:, :-1] - corners[:-1, 1:]
    return np.asarray(np.nan_to_num(np.linalg.norm(np.cross(*diagonals), axis=-1) / 2))


class Mesh:
    """The four-sided cells between the points of a `grid` of unit vectors."""

    def __init__(self, grid: Floats) -> None:
        self.points = flat = grid.reshape(-1, 3)
        index = np.arange(len(flat)).reshape(grid.shape[:2])
        for axis in (0, 1):
            first, second, last = (np.take(grid, at, axis) for at in (0, 1, -1))
            seam, step = (np.linalg.norm(first - other, axis=-1) for other in (last, second))
            if grid.shape[axis] > 3 and np.mean(seam < 1.5 * step) > 0.9:
                index = np.concatenate([index, np.take(index, [0], axis)], axis)
        cells = np.stack([index[:-1, :-1], index[:-1, 1:], index[1:, :-1], index[1:, 1:]], -1)
        cells = cells.reshape(-1, 4)
        centres = np.asarray(sum(flat[corner] for corner in cells.T)) / 4
        known = np.isfinite(centres).all(axis=-1)
        self.cells, centres = cells[known], centres[known]
        radii = [np.linalg.norm(flat[corner] - centres, axis=-1) for corner in self.cells.T]
        self.reach = 1.5 * np.max(radii, axis=0)
        self.furthest = self.reach.max()
        self.tree = KDTree(centres, balanced_tree=False, compact_nodes=False)

    def stencil(self, points: Floats) -> Stencil:
        """Bilinear weights in the cell that holds each of `points`."""
        count, cells = len(points), self.cells
        result = Stencil(
            np.zeros((count, 4), np.int64), np.zeros((count, 4)), np.zeros(count, bool)
        )
        for start in range(0, count, POINTS_AT_ONCE):
            known = np.isfinite(points[start : start + POINTS_AT_ONCE]).all(-1)
            left = start + np.flatnonzero(known)
            for tried in SEARCHES:
                ranks = range(1, min(tried, len(cells)) + 1)
                found = self.tree.query(points[left], ranks, distance_upper_bound=self.furthest)
                distances, nearest = map(np.asarray, found)
                for distance, cell in zip(distances.T, nearest.T, strict=True):
                    near = distance <= self.reach[cell.clip(max=len(cells) - 1)]
                    near &= ~result.inside[left]
                    _try_cells(self.points, cells[cell[near]], points, left[near], result)
                left = left[~result.inside[left] & np.isfinite(distances[:, -1])]
        return result


def _try_cells(
    flat: Floats, cells: NDArray[Any], points: Floats, which: NDArray[np.intp], result: Stencil
) -> None:
    """Solve for where the ray to each point meets its cell, and record those that lie within."""
    ray = points[which]
    origin, right, up, opposite = (flat[corner] for corner in cells.T)
    first = np.cross(ray, opposite - origin)
    second = np.cross(ray, first)
    # Seen along the ray, as complex numbers, the point is at 0.
    a, b, c, d = (
        np.einsum("pi,pi->p", side, first) + 1j * np.einsum("pi,pi->p", side, second)
        for side in (origin, right - origin, up - origin, opposite - right - up + origin)
    )
    s, t = np.full(len(ray), 0.5), np.full(len(ray), 0.5)
    with np.errstate(all="ignore"):
        for _ in range(6):
            miss, by_s, by_t = a + b * s + (c + d * s) * t, b + d * t, c + d * s
            determinant = (by_s.conj() * by_t).imag
            s = s - (miss.conj() * by_t).imag / determinant
            t = t - (by_s.conj() * miss).imag / determinant
        # The margin is for coordinates in float32.
        hit = (np.abs(s - 0.5) < 0.501) & (np.abs(t - 0.5) < 0.501)
        hit &= np.abs(miss) <= 1e-4 * (np.abs(b) + np.abs(c))
    s, t = (np.round(x[hit].clip(0, 1), 11) for x in (s, t))
    result.indices[which[hit]], result.inside[which[hit]] = cells[hit], True
    result.weights[which[hit]] = np.stack([(1 - s) * (1 - t), s * (1 - t), (1 - s) * t, s * t], -1)
