"""A coarse lattice over an image, on which a smooth wind is followed; and the wind's own nodes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mizzle.errors import DataError
from mizzle.execution.tensors import as_floats, as_tensor
from mizzle.io.units import convert
from mizzle.models.advection.filters import fill_gaps
from mizzle.models.advection.ground import DEGREE, map_steps, mean_steps, positions, role
from mizzle.models.advection.resampling import look_up, to_grid

# Along the image's longer side, and the fewest pixels from one to the next.
_MOST_POINTS, _CLOSEST_POINTS = 49, 3
# The turn, in radians, that a trajectory may make in one step.
_TURN = 0.15


def spline_weights(knots: ArrayLike, places: ArrayLike) -> Tensor:
    """The matrix from values at `knots` to a cubic spline's at `places`; constant past the ends."""
    from scipy.interpolate import CubicSpline

    knots = np.asarray(knots, dtype=np.float64)
    spline = CubicSpline(knots, np.eye(len(knots)))
    return as_tensor(spline(np.clip(np.asarray(places, dtype=np.float64), knots[0], knots[-1])))


@dataclass(frozen=True)
class Nodes:
    """An even grid in the image's own coordinates, whose axes point north and east."""

    north: xr.DataArray
    east: xr.DataArray

    @property
    def dims(self) -> dict[str, xr.DataArray]:
        return {str(axis.name): axis for axis in (self.north, self.east)}

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.north), len(self.east)


class Lattice:
    """Points from corner to corner of an image. Tensors are in the current placement."""

    def __init__(self, image: xr.DataArray) -> None:
        self.shape = image.shape
        apart = max(_CLOSEST_POINTS, (max(self.shape) - 1) / (_MOST_POINTS - 1))
        # The pixel rows and columns at which the points lie.
        self.axes = [np.linspace(0, n - 1, max(4, round((n - 1) / apart) + 1)) for n in self.shape]
        self.spacing = as_tensor([axis[1] for axis in self.axes])[:, None, None]
        self._labels = positions(image)
        self._geographic = role(self._labels[0]) == "longitude"
        self.east, self.north = (self._at_points(c, image) for c in self._labels)
        self._upsampling: dict[int, list[Tensor]] = {}

        sides = np.hypot(*mean_steps(image)) * (np.array(self.shape) - 1)
        self.extent = float(sides.max())
        # `_metres` are on the ground, for a unit of the coordinates that point east and north.
        if self._geographic:
            self._metres = DEGREE * np.array([math.cos(math.radians(self.north.mean())), 1])
            # Near a pole, a step in longitude is no step at all.
            narrowing = np.cos(np.radians(self.north)).clip(0.02)
            east, north = (
                np.stack([*np.gradient(c, *self.axes)], -1) for c in (self.east, self.north)
            )
            steps = DEGREE * np.stack([east * narrowing[..., None], north], -2)
        else:
            along = [image.dims.index(label.dims[0]) for label in self._labels]
            self._metres = sides[along] / [np.ptp(self.east), np.ptp(self.north)]
            steps = map_steps(image, self.east, self.north)
        # Pixels along rows and columns for a metre east and north, at each point (last two axes).
        self.per_metre = as_tensor(np.moveaxis(np.linalg.pinv(steps), (0, 1), (2, 3)))

    def _at_points(self, coordinate: xr.DataArray, image: xr.DataArray) -> NDArray[np.float64]:
        values = as_floats(coordinate.variable.set_dims(image.sizes))
        if role(coordinate) == "longitude":
            known = values[np.isfinite(values)]
            middle = values[len(values) // 2, values.shape[1] // 2]
            middle = middle if np.isfinite(middle) else known[len(known) // 2]
            values = (values - middle + 180) % 360 - 180 + middle
        if not np.isfinite(values).all():
            tensor = torch.from_numpy(values)
            values = fill_gaps(tensor, tensor.isfinite()).numpy()
        for places in self.axes:
            below = np.minimum(places.astype(int), len(values) - 2)
            share = (places - below)[:, None]
            values = ((1 - share) * values[below] + share * values[below + 1]).T
        return values

    def nodes(self, count: int) -> Nodes:
        """Nodes that cover the image, about as far apart as `count` would be along its length."""
        axes: list[xr.DataArray] = []
        for values, label, metres in zip(
            (self.east, self.north), self._labels, self._metres, strict=True
        ):
            size = max(4, round(np.ptp(values) * metres / self.extent * (count - 1)) + 1)
            attrs = {k: label.attrs[k] for k in ("standard_name", "units") if k in label.attrs}
            if self._geographic:
                attrs = {
                    "standard_name": role(label),
                    "units": "degrees_north" if axes else "degrees_east",
                }
            else:
                attrs["axis"] = "Y" if axes else "X"
            places = np.linspace(values.min(), values.max(), size)
            axes.append(xr.DataArray(places, dims=str(label.name), name=label.name, attrs=attrs))
        return Nodes(axes[1], axes[0])

    def distances(self, nodes: Nodes) -> Tensor:
        """Metres between every two nodes."""
        north, east = np.meshgrid(nodes.north, nodes.east, indexing="ij")
        places = np.stack([east.ravel(), north.ravel()], 1) * self._metres
        return as_tensor(np.linalg.norm(places[:, None] - places, axis=-1))

    def basis(self, nodes: Nodes) -> Tensor:
        """The matrix from values at the nodes to values at the points, both flattened."""
        weights = []
        for values, label, axis in (
            (self.north, self._labels[1], nodes.north),
            (self.east, self._labels[0], nodes.east),
        ):
            knots = axis.to_numpy().astype(np.float64)
            if role(axis) != role(label):
                raise DataError(
                    f"The wind lies along {axis.name!r}, but the frames along {label.name!r}. "
                    "Give both the same kind of coordinates."
                )
            if role(axis) == "longitude":
                values = values + 360 * np.round((knots.mean() - values.mean()) / 360)
            elif not self._geographic:
                owner = f"Coordinate {label.name!r}"
                values = convert(values, label.attrs["units"], axis.attrs["units"], owner)
            reach = knots[1] - knots[0]
            if values.min() < knots[0] - reach or values.max() > knots[-1] + reach:
                raise DataError(
                    f"The frames run from {values.min():g} to {values.max():g} along "
                    f"{axis.name!r}, but the wind is known only from {knots[0]:g} to "
                    f"{knots[-1]:g}. Use frames of the region that was fitted."
                )
            weights.append(spline_weights(knots, values.ravel()))
        return (weights[0][:, :, None] * weights[1][:, None]).flatten(1)

    def velocity(self, wind: Tensor) -> Tensor:
        """Pixels a second along rows and columns, from m/s east and north (third-last axis)."""
        return (self.per_metre * wind.unsqueeze(-4)).sum(-3)

    def follow(self, velocity: Tensor, seconds: float, moved: Tensor | None = None) -> Tensor:
        """How many pixels each point has moved, after `seconds` more in a steady `velocity`."""
        shift = velocity * (seconds / self.spacing)
        shear = max(float(shift.diff(dim=axis).abs().max()) for axis in (-2, -1))
        steps = min(max(1, math.ceil(shear / _TURN)), 64)
        shift = shift / steps

        def at(offset: Tensor) -> Tensor:
            return look_up(shift, to_grid(offset))

        offset = None if moved is None else moved / self.spacing
        for _ in range(steps):
            offset = at(shift / 2) if offset is None else offset + at(offset + at(offset) / 2)
        assert offset is not None
        return offset * self.spacing

    def upsampled(self, field: Tensor, factor: int = 1) -> Tensor:
        """A field on the points, at each pixel of the image coarsened by `factor`."""
        if factor not in self._upsampling:
            centres = (_centres(size, factor) for size in self.shape)
            self._upsampling[factor] = list(map(spline_weights, self.axes, centres))
        down, across = (weights.to(field) for weights in self._upsampling[factor])
        return down @ (field @ across.T)

    def pooling(self, factor: int) -> list[Tensor]:
        """For each axis, how the pixels of a coarsened image are shared out between the points."""
        shares = []
        for axis, size in zip(self.axes, self.shape, strict=True):
            centres = _centres(size, factor).clip(0, axis[-1])
            shares.append(as_tensor((1 - np.abs(axis[:, None] - centres) / axis[1]).clip(0)))
        return shares


def _centres(size: int, factor: int) -> NDArray[np.float64]:
    return factor * (np.arange(math.ceil(size / factor)) + 0.5) - 0.5
