"""Between a CF grid mapping's own coordinates and latitude and longitude."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mizzle.errors import DataError

Floats = NDArray[np.float64]
_WGS84 = {"semi_major_axis": 6378137.0, "inverse_flattening": 298.257223563}
_GREENWICH = {"longitude_of_prime_meridian": 0.0}


def is_rotated(mapping: Mapping[Any, Any]) -> bool:
    return mapping.get("grid_mapping_name") == "rotated_latitude_longitude"


def to_geographic(mapping: Mapping[Any, Any], y: Any, x: Any) -> tuple[Floats, Floats]:
    """The latitude and longitude of `y` and `x`, which are in metres, or degrees if rotated."""
    longitude, latitude = _transformer(mapping).transform(*np.broadcast_arrays(x, y))
    return latitude, longitude


def from_geographic(mapping: Mapping[Any, Any], lat: Any, lon: Any) -> tuple[Floats, Floats]:
    """The inverse of `to_geographic`."""
    x, y = _transformer(mapping).transform(*np.broadcast_arrays(lon, lat), direction="INVERSE")
    return y, x


def _transformer(mapping: Mapping[Any, Any]) -> Any:
    import pyproj

    # With a figure of the Earth stated, pyproj skips a slow search for a datum.
    figure = {} if {"earth_radius", "semi_major_axis"} & mapping.keys() else _WGS84
    try:
        system = pyproj.CRS.from_cf({**_GREENWICH, **figure, **mapping})
        plain = system.source_crs if is_rotated(mapping) else system.geodetic_crs
        return pyproj.Transformer.from_crs(system, plain, always_xy=True)
    except (pyproj.exceptions.ProjError, KeyError) as error:
        raise DataError(
            f"Cannot use the grid mapping {mapping.get('grid_mapping_name')!r}: {error}. Give the "
            "grid a latitude and a longitude."
        ) from None
