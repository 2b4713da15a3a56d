"""Names and attributes that netCDF cannot hold, and what stands for them on disk."""

import re
import unicodedata
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

# Of netCDF's 256, with room for a number that tells two apart.
_MOST_BYTES = 240


def storable_names(dataset: xr.Dataset) -> dict[Hashable, str]:
    """A new name for each variable or dimension whose own cannot be stored, such as "W/m2"."""
    taken = {*dataset.variables, *dataset.dims}
    renamed: dict[Hashable, str] = {}
    for name in dict.fromkeys([*dataset.variables, *dataset.dims]):
        # An attribute lists these with spaces between.
        is_listed = name in dataset.coords and name not in dataset.dims
        if _is_storable(name) and not (is_listed and " " in str(name)):
            continue
        stem = new = _plain(name)
        for number in range(2, len(taken) + 2):
            new = f"{stem}_{number}" if new in taken else new
        taken.add(new)
        renamed[name] = new
    return renamed


def storable_attributes(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    """The changes that let `attrs` be stored, where None removes one."""
    changes: dict[Any, Any] = {}
    for key, value in attrs.items():
        stored = _storable_value(value)
        if not _is_storable(key):
            changes |= {key: None, _plain(key): stored}
        elif stored is not value or value is None:
            changes[key] = stored
    return changes


def _storable_value(value: Any) -> Any:
    if value is None or isinstance(value, str | bytes):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    if all(isinstance(item, int | float | np.number) for item in items) or isinstance(
        value, np.ndarray
    ):
        is_plain = np.ndim(value) < 2 and np.asarray(value).dtype.kind in "fiuSU"
    else:
        is_plain = all(isinstance(item, str) for item in items)
    return value if is_plain else str(value)


def _is_storable(name: Hashable) -> bool:
    """By the netCDF User Guide's "Permitted Characters in NetCDF Names"."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"[\w\x80-\U0010ffff][^/\x00-\x1f\x7f]*(?<! )", name) is not None
        and unicodedata.is_normalized("NFC", name)
        and len(name.encode()) <= _MOST_BYTES
    )


def _plain(name: Hashable) -> str:
    words = re.findall(r"[A-Za-z0-9]+", str(name).replace("/", " per ").replace("%", " percent "))
    text = "_".join(words)[:_MOST_BYTES]
    return text if text[:1].isalpha() else f"v_{text}".rstrip("_")
