"""Choosing labels along a coordinate: one, a list, or a range."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.errors import DataError, SettingsError, listing
from mizzle.io.contents import Contents
from mizzle.io.matching import counterpart
from mizzle.io.names import require_name
from mizzle.io.options import as_list
from mizzle.io.roles import role_of
from mizzle.io.times import holds_dates

_ISO = r"\d{4}(-\d\d(-\d\d( \d\d(:\d\d){0,2})?)?)?"


def chosen(name: str, coordinate: xr.Variable, wanted: Any) -> NDArray[np.bool_]:
    """Where `coordinate` has the labels `wanted`. A range includes both its ends."""
    if isinstance(wanted, Mapping):
        if not wanted.keys() <= {"from", "to"}:
            raise SettingsError(f"A range of {name!r} has 'from' and 'to', not {listing(wanted)}.")
        wanted = slice(wanted.get("from"), wanted.get("to"))
    ranges = [(wanted.start, wanted.stop)] if isinstance(wanted, slice) else None
    ranges = ranges or [(label, label) for label in as_list(wanted)]
    values = coordinate.to_numpy()
    dated = holds_dates(coordinate)
    if dated or values.dtype.kind not in "fiu":
        values = _as_text(values)
    found = np.zeros(values.shape, bool)
    for low, high in ranges:
        if values.dtype.kind == "U":
            found |= _between_texts(values, low, high, dated=dated)
        else:
            found |= _between_numbers(name, coordinate, low, high)
    return found


def select(contents: Contents, selections: Mapping[str, Any]) -> None:
    """Keep only `selections`. One label that picks one entry drops its dimension."""
    for key, wanted in selections.items():
        known = contents.coordinates - set(contents.bounds.values())
        name = counterpart(key, {}, {own: contents.variables[own].attrs for own in known})
        name = name or require_name(key, contents.coordinates, "coordinate", contents.path)
        coordinate = contents.variables[name]
        if coordinate.ndim > 1:
            raise DataError(f"Cannot select by {name!r}, which has dimensions {coordinate.dims}.")
        found = chosen(name, coordinate, wanted)
        single = not isinstance(wanted, slice | Mapping) and np.ndim(wanted) == 0
        lacking = [] if isinstance(wanted, slice | Mapping) else as_list(wanted)
        lacking = [label for label in lacking if not chosen(name, coordinate, label).any()]
        if lacking or not found.any():
            labels = listing(np.unique(_as_text(coordinate.to_numpy())))
            raise DataError(
                f"There is no {name} = {lacking[0] if lacking else wanted!r} in the files. "
                + (f"They have {labels}." if labels else "None of its values is selected.")
            )
        if coordinate.ndim:
            positions = np.flatnonzero(found)
            drops = single and len(positions) == 1 and name != contents.time
            contents.take(str(coordinate.dims[0]), int(positions[0]) if drops else positions)


def _as_text(values: NDArray[Any]) -> NDArray[np.str_]:
    if values.dtype.kind == "M":
        values = values.astype("datetime64[s]")
    return np.asarray(
        np.char.replace(values.astype(str), "T", " ")
        if values.dtype.kind == "M" and values.size
        else values.astype(str)
    )


def _between_texts(values: NDArray[np.str_], low: Any, high: Any, *, dated: bool) -> Any:
    """Dates are compared as ISO text, in which "2001" stands for the whole year."""

    def text(label: Any) -> str:
        if not dated:
            return str(label).casefold()
        if isinstance(label, np.datetime64) and label.dtype > np.dtype("datetime64[s]"):
            label = label.astype("datetime64[s]")
        iso = f"{label:04}" if isinstance(label, int) else str(label).replace("T", " ")[:19]
        if not isinstance(label, datetime.date) and not re.fullmatch(_ISO, iso):
            raise SettingsError(f"Select dates as in '2001' or '2001-01-31 06:00', not {label!r}.")
        return iso

    values = values if dated else np.char.lower(values)
    found = np.ones(values.shape, bool)
    if low is not None:
        found &= values >= text(low)
    if high is not None:
        found &= (values.astype(f"U{len(text(high))}") if dated else values) <= text(high)
    return found


def _between_numbers(name: str, coordinate: xr.Variable, low: Any, high: Any) -> Any:
    try:
        low, high = float(-np.inf if low is None else low), float(np.inf if high is None else high)
    except (TypeError, ValueError):
        raise DataError(f"{name!r} holds numbers, so it cannot be selected by {low!r}.") from None
    values = coordinate.to_numpy()
    slack = 2e-7 * np.abs(values.astype(np.float64)) if values.dtype.kind == "f" else 0.0
    if role_of(name, coordinate.attrs) == "longitude" and abs(high - low) < 360:
        return (values - low + 1e-4) % 360 <= (high - low) % 360 + 2e-4
    return (values >= min(low, high) - slack) & (values <= max(low, high) + slack)
