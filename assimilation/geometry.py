"""Distances on a model's grid, in half-widths, and the search for what lies within two of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from mizzle.assimilation.surface import Surface
from mizzle.dynamics.base import Dynamics
from mizzle.errors import SettingsError, listing
from mizzle.io.roles import role_of
from mizzle.io.units import convert
from mizzle.operators.sphere import EARTH_RADIUS, unit_vectors

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.intp]
# A number, or text with units such as "500 km".
Length: TypeAlias = float | str

_LAYER_NAMES = ("layer", "pressure", "sigma", "bottom_top")
_FEWEST_CENTRES, _MOST_CENTRES = 64, 2**16


def gaspari_cohn(distance: ArrayLike) -> Floats:
    """Gaspari and Cohn's taper: 1 at no `distance`, 5/24 at one half-width and 0 from two."""
    r = np.minimum(np.abs(np.asarray(distance, dtype=np.float64)), 2.0)
    near = 1 + r * r * (-5 / 3 + r * (5 / 8 + r * (1 / 2 - r / 4)))
    # Factored, so that rounding cannot make it negative.
    far = np.square(np.square(2 - r)) * (r * (2 * r + 4) - 1) / (24 * np.maximum(r, 1.0))
    return np.asarray(np.where(r <= 1, near, far))


class Neighbours(NamedTuple):
    """For each of some centres, the targets near it and their tapers, padded with zeros."""

    centres: Indices
    targets: Indices
    tapers: Floats


class Space:
    """The directions in which a model's variables spread out.

    The horizontal ones are those that all its fields share. `half_width` is in their own units, or
    in metres on the sphere; "auto" makes room for about `points` points within it.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        half_width: Length | None,
        vertical: Length | None = None,
        points: int = 1,
    ) -> None:
        self.grid = grid = dynamics.grid
        self.roles = {dim: _role(dim, axis) for dim, axis in grid.coords.items()}
        self.horizontal = self._shared_roles(dynamics)
        self.on_sphere = {"latitude", "longitude"} <= set(self.horizontal)
        axes = {role: dim for dim, role in reversed(self.roles.items())}
        self.axes = {role: grid.coords[axes[role]] for role in self.horizontal}
        self.steps = {role: _spacing(axis) for role, axis in self.axes.items()}
        # Axes that only count the points say nothing of distance, and their latitudes may.
        surface = None if any(map(_has_units, self.axes.values())) else Surface.of(grid)
        self.surface = None
        if surface and {self.roles[dim] for dim in surface.dims} == set(self.horizontal):
            self.surface, self.on_sphere = surface, True
            self.steps = {self.roles[dim]: step for dim, step in surface.steps.items()}
        # Each direction's half-width, in the units of its axis.
        self.widths = self._widths(half_width, points)
        self.periods = {
            role: self.steps[role] * axis.size / self.widths[role]
            for role, axis in self.axes.items()
            if axis.name in grid.periodic
        }
        self.depth = math.inf
        if vertical is not None:
            if "vertical" not in axes:
                raise SettingsError(
                    f"A vertical scale needs a vertical axis, which none of {listing(self.roles)} "
                    'is. Mark one with the attribute axis = "Z".'
                )
            units = str(grid.coords[axes["vertical"]].attrs.get("units", "m"))
            self.depth = _in_units(vertical, units, "The vertical scale")

    def _shared_roles(self, dynamics: Dynamics) -> list[str]:
        everywhere = [[self.roles[d] for d in v.dims] for v in dynamics.variables.values()]
        # A lone column is a line.
        for excluded in (("label", "vertical"), ("label",)):
            spans = [[role for role in roles if role not in excluded] for roles in everywhere]
            if spans := [span for span in spans if span]:
                widest = max(spans, key=len)
                if {"latitude", "longitude"} <= set(widest):
                    return ["latitude", "longitude"]
                return [role for role in widest if all(role in span for span in spans)] or widest
        return []

    def _widths(self, half_width: Length | None, points: int) -> dict[str, float]:
        if half_width is None:
            return dict.fromkeys(self.axes, math.inf)
        if half_width == "auto":
            steps = {r: self.steps[self.horizontal[0] if self.on_sphere else r] for r in self.axes}
            return {role: step * points ** (1 / len(steps)) for role, step in steps.items()}
        if not self.axes:
            raise SettingsError("The model's variables have no positions, so no length applies.")
        units = {role: str(axis.attrs.get("units") or "m") for role, axis in self.axes.items()}
        if not (is_text := isinstance(half_width, str)):
            half_width = f"{half_width} {'m' if self.on_sphere else units[self.horizontal[0]]}"
        angles = units.keys() if self.on_sphere else units.keys() & {"latitude", "longitude"}
        units |= dict.fromkeys(angles, "degrees")
        widths = {role: _in_units(half_width, units[role], "The length") for role in units}
        if all(20 * widths[role] < self.steps[role] for role in widths):
            raise SettingsError(
                f"The length {half_width} is far below the spacing of the grid. Give its units, "
                'as in "500 km".'
            )
        counted = not self.on_sphere and not any(map(_has_units, self.axes.values()))
        if is_text and counted and all(widths[r] > 100 * np.ptp(self.axes[r].data) for r in widths):
            raise SettingsError(
                f"The length {half_width} is far above the size of the grid, whose axes "
                f"({listing(self.horizontal_dims)}) have no units. Give it as a number of points."
            )
        return widths

    @property
    def horizontal_dims(self) -> list[str]:
        return [dim for dim, role in self.roles.items() if role in self.horizontal]

    def located_dims(self, dims: Sequence[str]) -> tuple[str, ...]:
        """Those of a variable's `dims` that distances depend on."""
        across = [dim for dim in dims if self.roles[dim] in self.horizontal]
        if len(across) != len(self.horizontal):
            across = []
        deep = self.depth < math.inf
        return tuple(d for d in dims if d in across or (deep and self.roles[d] == "vertical"))

    def half_width_in_steps(self, dim: str) -> float:
        role = self.roles[dim]
        return self.widths[role] / self.steps[role] if role in self.widths else 0.0

    def places(self, positions: Mapping[str, NDArray[Any]], count: int) -> Floats:
        """Coordinates in half-widths, the vertical one last. NaN means "at any distance"."""
        given = {self.roles[dim]: values for dim, values in positions.items()}
        along = {
            role: np.asarray(given[role], float) if role in given else np.full(count, np.nan)
            for role in (*self.horizontal, "vertical")
        }
        if self.on_sphere:
            vectors = (
                unit_vectors(along["latitude"], along["longitude"])
                if self.surface is None
                else self.surface.nearest([along[self.roles[dim]] for dim in self.surface.dims])
            )
            columns = list(vectors.T / math.radians(self.widths[self.horizontal[0]]))
        else:
            columns = [along[role] / self.widths[role] for role in self.horizontal]
            for index, period in enumerate(self.box):
                # Twice, as a tiny negative number wraps to the period itself.
                columns[index] = columns[index] % period % period if period else columns[index]
        return np.stack([*columns, along["vertical"] / self.depth], 1)

    def grid_places(self, indices: Mapping[str, Indices], count: int) -> Floats:
        """`places` of grid points, which are given by their index along each dimension."""
        return self.places({d: self.grid.coords[d].data[i] for d, i in indices.items()}, count)

    @property
    def box(self) -> list[float]:
        """The period of each horizontal coordinate, or 0."""
        if self.on_sphere:
            return [0.0] * 3
        return [self.periods.get(role, 0.0) for role in self.horizontal]

    def neighbours(self, centres: Floats, targets: Floats, batch: int) -> Iterator[Neighbours]:
        """The targets within two half-widths of each centre, about `batch` pairs at a time."""
        from scipy.spatial import KDTree

        def tree(places: Floats) -> "KDTree[Any, Any]":
            across = places[:, :-1] if self.box else np.zeros((len(places), 1))
            box: Any = self.box if any(self.box) else None
            return KDTree(across, boxsize=box, balanced_tree=False)

        anywhere = np.isnan(targets[:, :-1]).any(1)
        placed, unplaced = np.flatnonzero(~anywhere), np.flatnonzero(anywhere)
        searched = tree(targets[placed])
        lost = np.asarray(np.isnan(centres[:, :-1]).any(1))
        start, size = 0, min(max(batch // max(len(targets), 1), _FEWEST_CENTRES), _MOST_CENTRES)
        while start < len(centres):
            chunk = np.arange(start, min(start + size, len(centres)))
            found, everywhere = chunk[~lost[chunk]], chunk[lost[chunk]]
            own = tree(centres[found])
            # After an empty stretch the chunk is long, and may run into a crowd.
            if len(chunk) > _FEWEST_CENTRES and own.count_neighbors(searched, 2.0) > 4 * batch:
                size = len(chunk) // 4
                continue
            near = own.sparse_distance_matrix(searched, 2.0, output_type="ndarray")
            pairs: Any = (
                (found[near["i"]], placed[near["j"]], gaspari_cohn(near["v"])),
                _all_pairs(chunk, unplaced),
                _all_pairs(everywhere, placed),
            )
            rows, columns, tapers = (np.concatenate(part) for part in zip(*pairs, strict=True))
            size = min(batch * len(chunk) // (len(rows) + 1) + 1, 4 * size)
            size, start = min(size, _MOST_CENTRES), start + len(chunk)
            if self.depth < math.inf:
                tapers *= gaspari_cohn(np.nan_to_num(centres[rows, -1] - targets[columns, -1]))
            kept = tapers > 0
            if kept.any():
                yield _padded(rows[kept], columns[kept], tapers[kept])


def _all_pairs(rows: Indices, columns: Indices) -> tuple[Indices, Indices, Floats]:
    return rows.repeat(len(columns)), np.tile(columns, len(rows)), np.ones(len(rows) * len(columns))


def _padded(rows: Indices, columns: Indices, tapers: Floats) -> Neighbours:
    first = rows.min()
    # NumPy sorts 16-bit numbers in linear time.
    order = np.argsort((rows - first).astype(np.uint16), kind="stable")
    counts = np.bincount(rows - first)
    centres = np.flatnonzero(counts)
    filled = np.arange(counts.max()) < counts[centres, None]
    found = Neighbours(centres + first, np.zeros(filled.shape, np.intp), np.zeros(filled.shape))
    found.targets[filled], found.tapers[filled] = columns[order], tapers[order]
    return found


def _role(dim: str, axis: xr.DataArray) -> str:
    """What an axis measures. The axes of staggered variables share a role."""
    if axis.dtype.kind not in "fiu" or axis.size < 2:
        return "label"
    role = role_of(dim, axis.attrs)
    if role == "level" or (role is None and dim.lower() in _LAYER_NAMES):
        return "vertical"
    return role or f"along {dim}"


def _has_units(axis: xr.DataArray) -> bool:
    return str(axis.attrs.get("units") or "1") != "1"


def _spacing(axis: xr.DataArray) -> float:
    return float(np.ptp(axis.to_numpy())) / (axis.size - 1)


def _in_units(length: Length, units: str, what: str) -> float:
    number, _, stated = str(length).strip().partition(" ")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not value > 0:
        raise SettingsError(
            f'{what} must be a positive number, or text such as "500 km", not {length!r}.'
        )
    stated = stated.strip() or units
    if units == "degrees":
        if stated.startswith("deg"):
            return value
        return math.degrees(float(convert(np.array(value), stated, "m", what)) / EARTH_RADIUS)
    return float(convert(np.array(value), stated, units, what))
