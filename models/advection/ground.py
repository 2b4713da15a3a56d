"""Where an image's pixels lie on the ground."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.dynamics.grid import Grid
from mizzle.errors import DataError, listing

# How far a step in latitude and longitude may be from the median step.
UNEVEN = 0.25
EARTH_RADIUS = 6_371_000.0
# What marks a coordinate as each axis: its names, its standard name, and its units.
_SIGNS = {
    "X": ({"x", "easting", "xc"}, "projection_x_coordinate", set()),
    "Y": ({"y", "northing", "yc"}, "projection_y_coordinate", set()),
    "longitude": ({"lon", "longitude"}, "longitude", {"degrees_east", "degree_east", "degrees_e"}),
    "latitude": ({"lat", "latitude"}, "latitude", {"degrees_north", "degree_north", "degrees_n"}),
}


def axis_of(coordinate: xr.DataArray) -> str | None:
    attrs, name = coordinate.attrs, str(coordinate.name).lower()
    for axis, (_, standard_name, units) in _SIGNS.items():
        if attrs.get("standard_name") == standard_name or str(attrs.get("units")).lower() in units:
            return axis
    by_name = next((axis for axis, (names, *_) in _SIGNS.items() if name in names), None)
    return by_name or (attrs.get("axis") if attrs.get("axis") in ("X", "Y") else None)


def positions(image: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """The coordinates that place an image's pixels: longitude and latitude, or else x and y."""
    found = {axis_of(c): c for c in image.coords.values() if c.ndim}
    if "longitude" in found and "latitude" in found:
        return found["longitude"], found["latitude"]
    for axis in "XY":
        if axis not in found or found[axis].ndim != 1:
            raise DataError(
                f"Cannot tell where the pixels of {image.name!r} lie. Give {listing(image.dims)} "
                "coordinates called x and y with units of length, or a latitude and longitude."
            )
        if not found[axis].attrs.get("units"):
            name = found[axis].name
            raise DataError(
                f'Coordinate {name!r} has no units. State them: {name} = "km" under '
                "[observations.units], or in its attributes."
            )
    return found["X"], found["Y"]


def mean_steps(image: xr.DataArray) -> NDArray[np.float64]:
    """Metres east and north (rows) for one step along the image's rows and columns (columns)."""
    pair = positions(image)
    if axis_of(pair[0]) == "longitude":
        longitude, latitude = (
            np.radians(c.transpose(*image.dims).to_numpy().astype(float))
            for c in xr.broadcast(*pair)
        )
        each = [_ground_steps(longitude, latitude, axis, image.dims[axis]) for axis in (0, 1)]
        return np.stack(each, 1, dtype=np.float64)
    steps = np.zeros((2, 2))
    for row, coordinate in enumerate(pair):
        name = str(coordinate.name)
        steps[row, image.dims.index(coordinate.dims[0])] = Grid((), **{name: coordinate}).spacing(
            name
        )
    return steps


def _ground_steps(
    longitude: NDArray[Any], latitude: NDArray[Any], axis: int, dim: Hashable
) -> NDArray[Any]:
    """The mean metres east and north from one pixel to the next along `axis`."""
    turn = (np.diff(longitude, axis=axis) + np.pi) % (
        2 * np.pi
    ) - np.pi  # Across the date line too.
    rise = np.diff(latitude, axis=axis)
    steps = EARTH_RADIUS * np.stack([turn * np.cos(np.delete(latitude, -1, axis) + rise / 2), rise])
    lengths = np.nanmean(np.hypot(*steps), 1 - axis)
    if not (np.abs(lengths / np.median(lengths) - 1) < UNEVEN).all():
        raise DataError(
            f"The pixels are not evenly spaced along {dim!r}: steps run from {lengths.min():.0f} "
            f"to {lengths.max():.0f} m. Cut out a smaller region, or interpolate to an even grid."
        )
    return np.asarray(np.nanmean(steps, (1, 2)))
