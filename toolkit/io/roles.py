"""What a coordinate is, from its attributes or else its name."""

import functools
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

Role: TypeAlias = Literal["time", "level", "latitude", "longitude", "y", "x"]

# Starts the name of a dimension of the observations, where the model has one of that name too.
OBSERVED = "observed_"

_STANDARD_NAMES: dict[str, Role] = {
    "time": "time",
    "latitude": "latitude",
    "longitude": "longitude",
    "grid_latitude": "y",
    "grid_longitude": "x",
    "projection_y_coordinate": "y",
    "projection_x_coordinate": "x",
}
_UNITS: dict[str, Role] = {
    "deg(ree)?s?[_ ]?n(orth)?|°n": "latitude",
    "deg(ree)?s?[_ ]?e(ast)?|°e|deg(ree)?s?[_ ]?w(est)?|°w": "longitude",
}
_NAMES: dict[str, Role] = {
    "(valid_?|date_?)?times?|date|time_?(stamp(_start)?|step|counter)": "time",
    r"(nav_|x)?lat(itude)?s?(_?\d)?": "latitude",
    r"(nav_|x)?lon(g|gitude)?s?(_?\d)?": "longitude",
    "yc?|y_?coord|rlat|northing|south_north": "y",
    "xc?|x_?coord|rlon|easting|west_east": "x",
    "[pz]?lev(el)?|pressure_level|isobaric.*|depth|height|alt(itude)?|elev(ation)?|z": "level",
}
STATION_NAME = re.compile(r"(station|stn|site)[ _]?(id|name|code)?|id|wmo_?id", re.IGNORECASE)
YEAR_NAME = re.compile(rf"({OBSERVED})?(years?|yr|yyyy)", re.IGNORECASE)
_AXES: dict[str, Role] = {"T": "time", "Z": "level", "Y": "y", "X": "x"}


def role_of(name: object, attrs: Mapping[Any, Any]) -> Role | None:
    axis = attrs.get("axis", "Z" if "positive" in attrs else "")
    plain = str(name).removeprefix(OBSERVED)
    return _role(plain, str(attrs.get("standard_name")), str(attrs.get("units")), str(axis))


def is_timing(name: object, attrs: Mapping[Any, Any]) -> bool:
    """Whether this is a time, or a year that stands for one."""
    return role_of(name, attrs) == "time" or YEAR_NAME.fullmatch(str(name)) is not None


@functools.lru_cache(maxsize=4096)
def _role(name: str, standard_name: str, units: str, axis: str) -> Role | None:
    if standard_name in _STANDARD_NAMES:
        return _STANDARD_NAMES[standard_name]
    by_name = _first_match(_NAMES, name)
    # Rotated axes are often in "degrees_north" too.
    if name in ("rlat", "rlon") or by_name == "time":
        return by_name
    return _first_match(_UNITS, units) or by_name or _AXES.get(axis.upper())


def _first_match(patterns: dict[str, Role], text: str) -> Role | None:
    matches = (role for pattern, role in patterns.items() if re.fullmatch(pattern, text, re.I))
    return next(matches, None)
