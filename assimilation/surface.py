"""Grids that have a latitude and a longitude at each point, and no axis for either."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.dynamics.grid import Grid
from mizzle.errors import DataError
from mizzle.operators.frames import Frame
from mizzle.operators.sphere import unit_vectors
from mizzle.operators.stencils import Stencil, combine, geographic, stencil, together


@dataclass(frozen=True)
class Surface:
    """Two `dims` of a grid, and a unit vector for each point along them."""

    grid: Grid
    dims: tuple[str, ...]
    vectors: NDArray[np.float64]

    @classmethod
    def of(cls, grid: Grid) -> "Surface | None":
        if not grid.labels:
            return None
        # Only now, since it brings in SciPy's trees.
        from mizzle.operators.curvilinear import surface

        try:
            found = surface(Frame.of(grid))
        except DataError:
            return None  # A single row of points has no cells.
        return None if found is None else cls(grid, *found)

    @cached_property
    def steps(self) -> dict[str, float]:
        """The usual angle between neighbours along each dimension, in degrees."""
        chords = (np.linalg.norm(np.diff(self.vectors, axis=axis), axis=-1) for axis in (0, 1))
        return {
            d: float(np.degrees(np.nanmedian(c))) for d, c in zip(self.dims, chords, strict=True)
        }

    def nearest(self, positions: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
        """The vectors of the points nearest to `positions` on the two axes; NaN for NaN."""
        rows, columns = (
            self.grid.coords[dim].to_index().get_indexer(own, "nearest")
            for dim, own in zip(self.dims, np.nan_to_num(positions), strict=True)
        )
        return np.where(np.isnan(np.add(*positions))[:, None], np.nan, self.vectors[rows, columns])

    def places(self, data: xr.DataArray, found: Mapping[str, xr.Variable]) -> list[xr.Variable]:
        """The latitude and longitude of `data`, unless the positions `found` on our axes agree.

        Another grid may have the same shape or number its points too, and yet lie elsewhere.
        """
        if (places := geographic(Frame.of(data))) is None:
            return []
        if set(self.dims) <= found.keys():
            arrays = [a.values.ravel() for a in together(*places, *(found[d] for d in self.dims))]
            chords = np.linalg.norm(self.nearest(arrays[2:]) - unit_vectors(*arrays[:2]), axis=-1)
            steps, axes = max(self.steps.values()), [self.grid.coords[d] for d in self.dims]
            apart = np.degrees(chords) > 0.01 * steps
            if all(axis.attrs.get("units") for axis in axes):
                # A position in metres may lie between the points, or beyond them.
                apart = np.degrees(chords) > steps
                for axis, own in zip(axes, arrays[2:], strict=True):
                    apart &= (axis.data.min() <= own) & (own <= axis.data.max())
            if not apart.any():
                return []
        return together(*places)

    def stencil(
        self, dims: Sequence[str], places: Sequence[NDArray[Any]], others: Mapping[str, Any]
    ) -> tuple[Stencil, dict[str, NDArray[Any]]]:
        """Interpolation over `dims`, to latitudes and longitudes and to `others` on other axes.

        Also where the nearest point lies on each of our own axes.
        """
        from mizzle.operators.curvilinear import Mesh

        across = Mesh(self.vectors).stencil(unit_vectors(*places))
        corner = np.take_along_axis(across.indices, across.weights.argmax(1)[:, None], 1)[:, 0]
        nearest = zip(self.dims, np.unravel_index(corner, self.vectors.shape[:2]), strict=True)
        parts = [self._among(dims, self.dims, across)]
        if rest := [dim for dim in dims if dim not in self.dims]:
            parts.append(self._among(dims, rest, stencil(self.grid, rest, others)))
        return combine(parts, len(corner)), {d: self.grid.coords[d].data[i] for d, i in nearest}

    def _among(self, dims: Sequence[str], own: Sequence[str], part: Stencil) -> Stencil:
        """A stencil over the dimensions `own`, with its indices counted over all `dims`."""
        along = dict(zip(own, np.unravel_index(part.indices, self.grid.shape(own)), strict=True))
        indices = np.ravel_multi_index([along.get(dim, 0) for dim in dims], self.grid.shape(dims))
        return Stencil(np.asarray(indices), part.weights, part.inside)
