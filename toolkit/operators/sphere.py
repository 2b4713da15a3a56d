"""Positions on the Earth as vectors, in which no meridian or pole is special."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# In metres.
EARTH_RADIUS = 6.371e6


def unit_vectors(lat: Any, lon: Any) -> NDArray[np.float64]:
    """Degrees north and east, of one shape, as x, y and z along a new last axis."""
    lat, lon = np.radians(np.asarray(lat, np.float64)), np.radians(np.asarray(lon, np.float64))
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)


def degrees(vectors: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The inverse of `unit_vectors`, for vectors of any length."""
    x, y, z = np.moveaxis(vectors, -1, 0)
    return np.degrees(np.arctan2(z, np.hypot(x, y))), np.degrees(np.arctan2(y, x))
