"""Between a CF grid mapping's own coordinates and latitude and longitude."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mizzle.errors import DataError

Floats = NDArray[np.float64]
_WGS84 = {"semi_major_axis": 6378137.0, "inverse_flattening": 298.257223563}
_GREENWICH = {"longitude_of_prime_meridian": 0.0}
_GIRTH = 4e7


def is_rotated(mapping: Mapping[Any, Any]) -> bool:
    return mapping.get("grid_mapping_name") == "rotated_latitude_longitude"


def to_geographic(mapping: Mapping[Any, Any], y: Any, x: Any) -> tuple[Floats, Floats]:
    """The latitude and longitude of `y` and `x`, which are in metres, or degrees if rotated."""
    transformer, unit = _transformer(mapping)
    longitude, latitude = transformer.transform(*np.broadcast_arrays(x / unit, y / unit))
    return latitude, longitude


def from_geographic(mapping: Mapping[Any, Any], lat: Any, lon: Any) -> tuple[Floats, Floats]:
    """The inverse of `to_geographic`."""
    transformer, unit = _transformer(mapping)
    x, y = transformer.transform(*np.broadcast_arrays(lon, lat), direction="INVERSE")
    return y * unit, x * unit


def with_origin_in_metres(mapping: Mapping[Any, Any], units: Sequence[float]) -> Mapping[Any, Any]:
    """CF gives a false origin in the units of x and y, which are so many metres.

    One that would then pass the Earth's girth is in metres already.
    """
    origin = {
        name: float(np.ravel(mapping[name])[0]) * unit
        for name, unit in zip(("false_easting", "false_northing"), units, strict=True)
        if name in mapping
    }
    return {**mapping, **origin} if all(abs(x) < _GIRTH for x in origin.values()) else mapping


def _transformer(mapping: Mapping[Any, Any]) -> tuple[Any, float]:
    """With the metres in its own unit, which a `crs_wkt` may give as kilometres or feet."""
    import pyproj

    # With a figure of the Earth stated, pyproj skips a slow search for a datum.
    figure = {} if {"earth_radius", "semi_major_axis"} & mapping.keys() else _WGS84
    try:
        system = pyproj.CRS.from_cf({**_GREENWICH, **figure, **mapping})
        plain = system.source_crs if is_rotated(mapping) else system.geodetic_crs
        unit = system.axis_info[0].unit_conversion_factor if system.is_projected else 1.0
        return pyproj.Transformer.from_crs(system, plain, always_xy=True), unit
    except (pyproj.exceptions.ProjError, KeyError) as error:
        raise DataError(
            f"Cannot use the grid mapping {mapping.get('grid_mapping_name')!r}: {error}. Give the "
            "grid a latitude and a longitude."
        ) from None
