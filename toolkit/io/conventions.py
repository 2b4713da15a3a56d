"""What a Dataset needs to follow the CF conventions on disk, and undoing that on the way back."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from mizzle.io.calendars import STANDARD
from mizzle.io.roles import role_of
from mizzle.io.storable import storable_attributes, storable_names
from mizzle.io.times import holds_dates
from mizzle.io.units import is_difference, parse_units, udunits_spelling

CONVENTIONS = "CF-1.11"
_LINKS = ("bounds", "grid_mapping", "ancillary_variables", "cell_measures")
_AXES = {"time": "T", "level": "Z", "latitude": "Y", "y": "Y", "longitude": "X", "x": "X"}
_OWN_STANDARD_NAME = ("height", "depth", "altitude")
# CF's time counts from a date, so a model's own clock is given one.
_EPOCHS = {
    **{
        unit: (f"{unit}s since 1970-01-01", STANDARD[2])
        for unit in ("second", "minute", "hour", "day")
    },
    "year": ("common_years since 0000-01-01", "noleap"),
}

# What `for_writing` changed, as JSON can hold it. "attrs" has the old attributes of each variable
# and of the group, with None for those that were added; "dims" the old order of dimensions;
# "coords" what is no longer listed as a coordinate; "numbers" what only looks like dates;
# "in_days" whether a time in years was written in days; "names" the old name of what was renamed.
# The other entries use the new names.
Changes: TypeAlias = dict[str, Any]
GROUP = "/"
# The root's attribute that holds the `Changes` of each group.
CHANGES = "mizzle_changes"


def recorded_changes(attrs: Mapping[str, Any]) -> dict[str, Changes]:
    changes: dict[str, Changes] = json.loads(attrs.get(CHANGES, "{}"))
    return changes


def for_writing(
    dataset: xr.Dataset, defaults: Mapping[str, str], *, gridded: bool = True
) -> tuple[xr.Dataset, Changes]:
    """A copy of `dataset` to write, with `defaults` for the attributes that it lacks.

    Unless it is `gridded`, as ArviZ's groups are not, its times and axis order stay as they are.
    """
    # An input's packing would round the values that were derived from it.
    renamed = storable_names(dataset)
    dataset = (dataset.rename(renamed) if renamed else dataset).drop_encoding()
    old_names = {new: old for old, new in renamed.items()}
    bounds = {v.attrs.get("bounds"): name for name, v in dataset.variables.items()}
    attrs = {}
    for name, variable in dataset.variables.items():
        wanted = storable_attributes(variable.attrs) | _dangling(variable.attrs, dataset)
        if name not in bounds and "grid_mapping_name" not in variable.attrs:
            wanted |= _description(str(old_names.get(str(name), name)), variable)
            wanted |= _place(str(name), variable, gridded=gridded) if name in dataset.coords else {}
        attrs[name] = _change(variable, wanted)
        if name in bounds or name in dataset.dims:
            variable.encoding["_FillValue"] = None
        if name in dataset.dims and variable.size and isinstance(variable.values[0], str):
            variable.encoding["dtype"] = "S1"  # Only numbers may be a coordinate variable.
        if name in bounds and holds_dates(variable):
            for each in (variable, dataset.variables[bounds[name]]):
                each.encoding |= {"units": "seconds since 1970-01-01", "dtype": np.float64}
    in_days = _years_as_days(dataset)
    missing = {key: value for key, value in defaults.items() if not dataset.attrs.get(key)}
    added = {**missing, "Conventions": CONVENTIONS} if defaults else {}
    attrs[GROUP] = _change(dataset, storable_attributes(dataset.attrs) | added)
    dims = _reorder(dataset) if gridded else {}
    # These belong to a coordinate or a grid, and may not be listed as coordinates themselves.
    demoted = [
        n for n, v in dataset.coords.items() if n in bounds or "grid_mapping_name" in v.attrs
    ]
    numbers = [
        name
        for name, variable in dataset.variables.items()
        if variable.dtype.kind in "fiu" and "since" in str(variable.attrs.get("units"))
    ]
    numbers += [name for name, owner in bounds.items() if owner in numbers and name in dataset]
    attrs = {name: old for name, old in attrs.items() if old}
    changes: Changes = {"attrs": attrs, "dims": dims, "coords": demoted, "numbers": numbers}
    changes |= {"in_days": in_days, "names": old_names}
    return dataset.reset_coords(demoted), {key: value for key, value in changes.items() if value}


def restored(dataset: xr.Dataset, changes: Changes) -> xr.Dataset:
    """Undo `for_writing`, partly in place. Another program may have cut `dataset` down."""
    if demoted := [name for name in changes.get("coords", ()) if name in dataset]:
        dataset = dataset.set_coords(demoted)
    if changes.get("in_days") and "time" in dataset.dims:
        dataset["time"] = dataset["time"].variable.copy(data=dataset["time"].values / 365)
    for name, old in changes.get("attrs", {}).items():
        if name == GROUP or name in dataset.variables:
            _change(dataset if name == GROUP else dataset.variables[name], old)
    for name, dims in changes.get("dims", {}).items():
        if name in dataset and set(dataset[name].dims) == set(dims):
            dataset[name] = dataset.variables[name].transpose(*dims)
    present = {*dataset.variables, *dataset.dims}
    names = {name: old for name, old in changes.get("names", {}).items() if name in present}
    return dataset.rename(names) if names else dataset


def _change(owner: xr.Dataset | xr.Variable, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Set the attributes `wanted`, where None removes one, and return what they were."""
    before = {key: owner.attrs.get(key) for key in wanted}
    attrs = {**owner.attrs, **wanted}
    owner.attrs = {k: v for k, v in attrs.items() if k not in wanted or v is not None}
    return {key: value for key, value in before.items() if repr(value) != repr(wanted[key])}


def _dangling(attrs: Mapping[Any, Any], dataset: xr.Dataset) -> dict[str, Any]:
    """Removals of the attributes that name variables which are not there."""
    named = {key: str(attrs[key]).split() for key in _LINKS if key in attrs}
    return {
        key: None
        for key, words in named.items()
        if any(word not in dataset.variables and not word.endswith(":") for word in words)
    }


def _description(name: str, variable: xr.Variable) -> dict[str, Any]:
    attrs = variable.attrs
    wanted = {"long_name": name.replace("_", " ")}
    if holds_dates(variable):
        first = variable.values.flat[0] if variable.size else None
        if getattr(first, "calendar", "julian") in ("julian", *STANDARD):
            wanted["units_metadata"] = "leap_seconds: none"
    units = attrs.get("units")
    unit = parse_units(units) if isinstance(units, str) else None
    if unit is not None and "K" in unit.definition:
        kind = "difference" if is_difference(name, attrs) else "unknown"
        wanted["units_metadata"] = f"temperature: {kind}"
    wanted = {key: value for key, value in wanted.items() if key not in attrs}
    return wanted if unit is None else wanted | {"units": udunits_spelling(str(units))}


def _place(name: str, variable: xr.Variable, *, gridded: bool) -> dict[str, Any]:
    """The attributes that say what kind of coordinate this is."""
    attrs, role = variable.attrs, role_of(name, variable.attrs)
    units, is_axis = str(attrs.get("units", "")), variable.dims == (name,)
    unit = parse_units(units)
    stated: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    if role == "time" and (holds_dates(variable) or "since" in units):
        defaults["standard_name"] = "time"
    elif name == "time" and is_axis and gridded and unit is not None:
        for step, (since, calendar) in _EPOCHS.items():
            if unit == parse_units(step):
                stated = {"standard_name": "time", "units": since, "calendar": calendar}
                stated |= {"units_metadata": "leap_seconds: none"} if calendar in STANDARD else {}
                defaults["comment"] = "The model's own clock. The date of its start is nominal."
    elif variable.dtype.kind not in "fiu":
        pass
    elif role in ("latitude", "longitude") and (units or "deg").startswith("deg"):
        defaults["standard_name"] = role
        stated["units"] = "degrees_north" if role == "latitude" else "degrees_east"
    elif role == "level" and unit is not None and unit.is_convertible("m"):
        if re.match("height|alt|elev|depth", name):
            defaults["positive"] = "down" if name.startswith("depth") else "up"
        defaults |= {"standard_name": name} if name in _OWN_STANDARD_NAME else {}
    elif role in ("y", "x") and is_axis and unit is not None and unit.is_convertible("m"):
        defaults = {"axis": _AXES[role], "standard_name": f"projection_{role}_coordinate"}
    return {key: value for key, value in defaults.items() if key not in attrs} | stated


def _years_as_days(dataset: xr.Dataset) -> bool:
    """CF advises against counting in years, so count in days if the years can be had back."""
    time = dataset.variables.get("time")
    if time is None or time.attrs.get("units") != _EPOCHS["year"][0] or "bounds" in time.attrs:
        return False
    days = 365.0 * time.values
    if not np.array_equal(days / 365, time.values):
        return False
    attrs = time.attrs | {"units": "days since 0000-01-01"}
    dataset["time"] = xr.Variable("time", days, attrs, time.encoding)
    return True


def _reorder(dataset: xr.Dataset) -> dict[Any, Any]:
    """Put dimensions that are not time or space first, and return the old orders."""

    def rank(dim: Any) -> int:
        attrs = dataset.variables[dim].attrs if dim in dataset.variables else {}
        role = role_of(dim, attrs)
        is_known = role is not None and (role != "time" or attrs.get("standard_name") == "time")
        return "TZYX".index(_AXES[str(role)]) if is_known else -1

    old = {}
    for name, array in list(dataset.data_vars.items()):
        if (dims := tuple(sorted(array.dims, key=rank))) != array.dims:
            old[name], dataset[name] = array.dims, array.variable.transpose(*dims)
    return old
