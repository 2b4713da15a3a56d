"""Where an image's pixels lie on the ground.

Steps are matrices: metres east and north (rows) for one pixel along the image's rows and columns.
"""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.dynamics.grid import Grid
from mizzle.errors import DataError, listing
from mizzle.io.projections import is_rotated, to_geographic, with_origin_in_metres
from mizzle.io.roles import role_of
from mizzle.io.units import convert
from mizzle.operators.sphere import EARTH_RADIUS

Floats: TypeAlias = NDArray[np.float64]

# How far a step in latitude and longitude may be from the median step.
UNEVEN = 0.25
DEGREE = EARTH_RADIUS * np.pi / 180
# The metres on a map over which its scale and direction are found.
_NUDGE = 100.0

_warn_once = cache(logging.getLogger(__name__).warning)


def role(coordinate: xr.DataArray) -> str | None:
    return role_of(coordinate.name, coordinate.attrs)


def positions(image: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """The coordinates that place an image's pixels: longitude and latitude, or else x and y."""
    found = {role(c): c for c in image.coords.values() if c.ndim}
    if "longitude" in found and "latitude" in found:
        return found["longitude"], found["latitude"]
    for axis in "xy":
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
    return found["x"], found["y"]


def mean_steps(image: xr.DataArray) -> Floats:
    pair = positions(image)
    if role(pair[0]) == "longitude":
        longitude, latitude = (
            c.variable.set_dims(image.sizes).to_numpy().astype(np.float64) for c in pair
        )
        return np.stack([_mean_step(longitude, latitude, image, axis) for axis in (0, 1)], 1)
    return np.asarray(map_steps(image, *_sample(image)).mean((0, 1)))


def _sample(image: xr.DataArray) -> list[Floats]:
    return list(np.meshgrid(*(np.linspace(float(c[0]), float(c[-1]), 9) for c in positions(image))))


def map_steps(image: xr.DataArray, x: Floats, y: Floats) -> Floats:
    """The steps (last two axes) at these values of an image's x and y, under any grid mapping."""
    mapping = _mapping(image)
    steps, units = np.zeros((2, 2)), []
    for row, coordinate in enumerate(positions(image)):
        name = str(coordinate.name)
        units.append(_metres_a_unit(coordinate, mapping))
        grid = Grid((), **{name: units[row] * coordinate.to_numpy().astype(np.float64)})
        steps[row, image.dims.index(coordinate.dims[0])] = grid.spacing(name)
    if mapping:
        mapping = with_origin_in_metres(mapping, units)
        try:
            everywhere = (unit * c for unit, c in zip(units, _sample(image), strict=True))
            if not _turns_about(_distortion(mapping, *everywhere)[..., 0].transpose(2, 0, 1)):
                return _distortion(mapping, units[0] * x, units[1] * y) @ steps
            _warn_once("The image surrounds a pole, so u and v are along the map's x and y.")
        except DataError as error:
            _warn_once(f"{error} Without those, x and y are taken to be east and north.")
    return np.broadcast_to(steps, (*x.shape, 2, 2))


def _mapping(image: xr.DataArray) -> Mapping[Any, Any]:
    """The grid mapping that the image names, or else any projection among its coordinates."""
    named = str(image.attrs.get("grid_mapping") or image.encoding.get("grid_mapping"))
    labels = sorted(image.coords.values(), key=lambda c: c.name != named)
    mappings = (c.attrs for c in labels if "grid_mapping_name" in c.attrs)
    return next((m for m in mappings if m["grid_mapping_name"] != "latitude_longitude"), {})


def _turns_about(steps: Floats) -> bool:
    """Whether these steps east and north (first axis) mostly cancel, as they do round a pole."""
    return bool(np.hypot(*steps.mean((1, 2))) < 0.5 * np.hypot(*steps).mean())


def _metres_a_unit(coordinate: xr.DataArray, mapping: Mapping[Any, Any]) -> float:
    units = str(coordinate.attrs["units"])
    if "perspective_point_height" in mapping and units.lower().startswith("rad"):
        return float(mapping["perspective_point_height"])  # A geostationary satellite's angles.
    if is_rotated(mapping):
        raise DataError(
            "A rotated grid needs its true latitude and longitude, which mz.open_observations adds."
        )
    if units.lower().startswith("deg"):
        raise DataError(
            f"Coordinate {coordinate.name!r} is in {units!r}. If x and y are longitude and "
            'latitude, state their units as "degrees_east" and "degrees_north".'
        )
    return float(convert(np.ones(1), units, "m", f"Coordinate {coordinate.name!r}")[0])


def _distortion(mapping: Mapping[Any, Any], x: Floats, y: Floats) -> Floats:
    """Metres east and north for a metre along the map's x and y."""
    places = to_geographic(mapping, np.stack([y, y, y + _NUDGE]), np.stack([x, x + _NUDGE, x]))
    latitude, longitude = (np.where(np.isfinite(angles), angles, np.nan) for angles in places)
    metres = _metres(longitude[1:] - longitude[0], latitude[1:] - latitude[0], latitude[0])
    distortion = np.moveaxis(metres, (0, 1), (-2, -1)) / _NUDGE
    on_earth = np.isfinite(distortion.sum((-2, -1)))
    if not on_earth.any():
        raise DataError(
            "The grid mapping puts the image off the Earth. Give it a latitude and a longitude."
        )
    return np.where(on_earth[..., None, None], distortion, distortion[on_earth].mean(0))


def _metres(turn: Floats, rise: Floats, latitude: Floats) -> Floats:
    """East and north (first axis), for small changes of longitude and latitude."""
    turn = (turn + 180) % 360 - 180  # Across the date line too.
    return np.stack([DEGREE * turn * np.cos(np.radians(latitude + rise / 2)), DEGREE * rise])


def _mean_step(longitude: Floats, latitude: Floats, image: xr.DataArray, axis: int) -> Floats:
    turn, rise = (np.diff(angles, axis=axis) for angles in (longitude, latitude))
    steps = np.ma.masked_invalid(_metres(turn, rise, np.delete(latitude, -1, axis)))
    lengths = np.ma.hypot(*steps).mean(1 - axis).compressed()
    if (
        not len(lengths)
        or not (np.abs(lengths - np.median(lengths)) < UNEVEN * np.median(lengths)).all()
    ):
        raise DataError(
            f"The pixels are not evenly spaced along {image.dims[axis]!r}: steps run from "
            f"{min(lengths, default=0):.0f} to {max(lengths, default=0):.0f} m. Cut out a smaller "
            "region, or interpolate to an even grid."
        )
    if _turns_about(steps):
        raise DataError(
            "The image surrounds a pole, where east and north point every way. Drop its latitude "
            "and longitude to get the motion along x and y, or cut out a region to one side."
        )
    return np.asarray(steps.mean((1, 2)))
