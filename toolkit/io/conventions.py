"""What a Dataset needs to follow the CF conventions on disk, and undoing that on the way back."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from mizzle.io.roles import role_of
from mizzle.io.times import holds_dates
from mizzle.io.units import is_difference, parse_units, udunits_spelling

CONVENTIONS = "CF-1.11"
_LINKS = ("bounds", "grid_mapping", "ancillary_variables", "cell_measures")

# For each variable, the attributes that were changed and what they held, if anything.
Changes: TypeAlias = dict[str, dict[str, Any]]
# The name under which `Changes` has the group's own attributes, and its demoted coordinates.
GROUP, DEMOTED = "/", "//"


def for_writing(dataset: xr.Dataset, defaults: Mapping[str, str]) -> tuple[xr.Dataset, Changes]:
    """A copy of `dataset` to write, with `defaults` for the attributes that it lacks."""
    # An input's packing would round the values that were derived from it.
    dataset = dataset.drop_encoding()
    bounds = {v.attrs.get("bounds"): name for name, v in dataset.variables.items()}
    changes: Changes = {}
    for name, variable in dataset.variables.items():
        wanted = _linked(variable.attrs, dataset)
        if name not in bounds:
            wanted |= _description(str(name), variable, is_label=name in dataset.coords)
        changes[str(name)] = _change(variable, wanted)
        if name in bounds or name in dataset.dims:
            variable.encoding["_FillValue"] = None
        if name in bounds and holds_dates(variable):
            # A time and its bounds must count from one date.
            shared = {"units": "seconds since 1970-01-01", "dtype": np.float64}
            variable.encoding |= shared
            dataset.variables[bounds[name]].encoding |= shared
    missing = {key: value for key, value in defaults.items() if not dataset.attrs.get(key)}
    changes[GROUP] = _change(dataset, {**missing, "Conventions": CONVENTIONS} if defaults else {})
    # These belong to a coordinate or a grid, and may not be listed as coordinates themselves.
    demoted = [
        n for n, v in dataset.coords.items() if n in bounds or "grid_mapping_name" in v.attrs
    ]
    changes[DEMOTED] = dict.fromkeys(map(str, demoted))
    return dataset.reset_coords(demoted), {name: own for name, own in changes.items() if own}


def restored(dataset: xr.Dataset, changes: Changes) -> xr.Dataset:
    """`dataset` as it was before `for_writing`."""
    dataset = dataset.set_coords([name for name in changes.get(DEMOTED, ()) if name in dataset])
    for name, originals in changes.items():
        if name == GROUP or name in dataset.variables:
            _change(dataset if name == GROUP else dataset.variables[name], originals)
    return dataset


def _change(owner: xr.Dataset | xr.Variable, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Set the attributes `wanted`, where None removes one, and return what they were."""
    before = {key: owner.attrs.get(key) for key, value in wanted.items()}
    attrs = {**owner.attrs, **wanted}
    owner.attrs = {k: v for k, v in attrs.items() if k not in wanted or v is not None}
    return {key: value for key, value in before.items() if str(value) != str(wanted[key])}


def _linked(attrs: Mapping[Any, Any], dataset: xr.Dataset) -> dict[str, Any]:
    """Removals of the attributes that name variables which are not there."""
    named = {key: str(attrs[key]).split() for key in _LINKS if key in attrs}
    return {
        key: None
        for key, words in named.items()
        if any(word not in dataset.variables and not word.endswith(":") for word in words)
    }


def _description(name: str, variable: xr.Variable, *, is_label: bool) -> dict[str, Any]:
    attrs, wanted = variable.attrs, {}
    role = role_of(name, attrs) if is_label else None
    units = attrs.get("units")
    if "grid_mapping_name" in attrs:
        return {}
    if "long_name" not in attrs:
        wanted["long_name"] = name.replace("_", " ")
    if holds_dates(variable):
        wanted["standard_name"] = attrs.get("standard_name", "time" if role == "time" else None)
        if getattr(
            variable.to_numpy().flat[0] if variable.size else None, "calendar", "julian"
        ) in ("julian", "standard", "proleptic_gregorian"):
            wanted["units_metadata"] = attrs.get("units_metadata", "leap_seconds: none")
    elif role in ("latitude", "longitude") and str(units or "deg").startswith("deg"):
        wanted["standard_name"] = attrs.get("standard_name", role)
        wanted["units"] = "degrees_north" if role == "latitude" else "degrees_east"
    elif isinstance(units, str) and (unit := parse_units(units)) is not None:
        wanted["units"] = udunits_spelling(units)
        if "K" in unit.definition and "units_metadata" not in attrs:
            kind = "difference" if is_difference(name, attrs) else "unknown"
            wanted["units_metadata"] = f"temperature: {kind}"
    return wanted
