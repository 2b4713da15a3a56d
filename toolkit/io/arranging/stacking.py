"""Scalars that differ between files, which become dimensions: stations, levels and members."""

from typing import Any

import numpy as np

from mizzle.io.arranging.points import station_label
from mizzle.io.arranging.rows import STATION
from mizzle.io.contents import Contents, new_variable
from mizzle.io.times import is_time

_NAMING_ATTRIBUTES = ("station_id", "station_name", "station", "facility_id", "site_id", "id")
_MEMBER_ATTRIBUTES = ("variant_label", "realization", "member")


def stack_scalars(files: list[Contents]) -> list[str]:
    """Give `files` a dimension of length one for each such scalar, and return those dimensions."""
    stacked = [STATION] if _stack_stations(files) else []
    scalars = {n: None for c in files for n, v in c.variables.items() if not v.ndim}
    for name in scalars:
        holders = [c for c in files if name in c.variables and not c.variables[name].ndim]
        labels = [str(contents.variables[name].data) for contents in holders]
        if not _differs(holders, labels):
            continue
        first = holders[0]
        if (
            name in first.coordinates
            and not is_time(name, first.variables[name])
            and _overlap(holders)
        ):
            stacked.append(name)
            for contents in holders:
                contents.expand(name, [name, *contents.data])
        elif all(contents.time for contents in holders):
            for contents in holders:
                _repeat_along_time(contents, name)
    for key in _MEMBER_ATTRIBUTES if not stacked else ():
        if all(key in contents.attrs and "member" not in contents.sizes for contents in files):
            labels = [contents.attrs[key] for contents in files]
            if _differs(files, labels):
                for contents, label in zip(files, labels, strict=True):
                    _add_dimension(contents, "member", label, [*contents.data])
                return ["member"]
    return stacked


def _differs(files: list[Contents], labels: list[Any]) -> bool:
    """Whether one variable has two labels. Two variables at two heights do not count."""
    seen: dict[str, Any] = {}
    pairs = zip(files, labels, strict=True)
    return any(
        seen.setdefault(n, label) != label for contents, label in pairs for n in contents.data
    )


def _overlap(files: list[Contents]) -> bool:
    """Whether two files hold one variable at one time, and so need another dimension."""
    seen: set[Any] = set()
    for contents in files:
        times = contents.variables[contents.time].data if contents.time else np.array([0])
        own = {(name, moment) for name in contents.data for moment in times[[0, -1]].tolist()}
        if seen & own:
            return True
        seen |= own
    return False


def _stack_stations(files: list[Contents]) -> bool:
    if any(STATION in contents.sizes for contents in files):
        return False
    places = [_place(contents) for contents in files]
    names = [_own_name(contents) for contents in files]
    if None in names:
        if None in places or not _differs(files, places):
            return False
        # A station that is surveyed again moves a little.
        if np.ptp(np.array(places), axis=0).max() < 0.01 and not _overlap(files):
            return False
        names = _invent_names(files, places)
    elif not _differs(files, names):
        return False
    for contents, name in zip(files, names, strict=True):
        own = [n for n, v in contents.variables.items() if not v.ndim and not is_time(n, v)]
        own = [
            n
            for n in own
            if n != STATION and "grid_mapping_name" not in contents.variables[n].attrs
        ]
        _add_dimension(contents, STATION, name, list(dict.fromkeys([*contents.data, *own])))
    return True


def _place(contents: Contents) -> tuple[float, ...] | None:
    found = [contents.with_role("latitude"), contents.with_role("longitude")]
    if not all(found) or any(contents.variables[names[0]].ndim for names in found):
        return None
    return tuple(round(float(contents.variables[names[0]].data), 4) for names in found)


def _own_name(contents: Contents) -> str | None:
    label = station_label(contents, ())
    return None if label is None else str(contents.variables[label].data)


def _invent_names(files: list[Contents], places: list[Any]) -> list[Any]:
    """Names from an attribute that tells the stations apart, or else from their first files."""
    for key in _NAMING_ATTRIBUTES:
        names = [str(contents.attrs.get(key, "")).split(":")[0] for contents in files]
        if all(names) and len(set(names)) == len(set(zip(names, places, strict=True))) == len(
            set(places)
        ):
            return names
    stems: dict[Any, str] = {}
    for contents, place in zip(files, places, strict=True):
        stems.setdefault(place, contents.path.stem)
    if len(set(stems.values())) < len(stems):
        stems = {place: f"{place[0]:g}N {place[1]:g}E" for place in stems}
    return [stems[place] for place in places]


def _add_dimension(contents: Contents, dim: str, label: Any, names: list[str]) -> None:
    contents.variables[dim] = new_variable((), label)
    contents.coordinates.add(dim)
    contents.expand(dim, [dim, *names])


def _repeat_along_time(contents: Contents, name: str) -> None:
    variable, time = contents.variables[name], str(contents.time)
    values = np.repeat(variable.data, contents.sizes[time])
    contents.variables[name] = new_variable((time,), values, variable.attrs)
