"""Finding the winds in a Dataset or in files."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from mizzle.errors import DataError, SettingsError, choices, listing
from mizzle.io.observations import open_observations
from mizzle.io.storage import PathLike
from mizzle.io.units import convert

Winds: TypeAlias = xr.Dataset | PathLike | Iterable[PathLike]

# In m s-1. Anything faster is a code for missing data, or in other units.
_FASTEST = 300.0
_NAMES = {
    "eastward_wind": {"u", "ua", "uas", "uwnd", "uwind", "ugrd", "u10", "u_component_of_wind"},
    "northward_wind": {"v", "va", "vas", "vwnd", "vwind", "vgrd", "v10", "v_component_of_wind"},
}
_AXES = {"lat": ("latitude", "degrees_north"), "lon": ("longitude", "degrees_east")}


def read_winds(
    source: Winds,
    variables: Sequence[str] | None,
    select: Mapping[str, Any],
    units: Mapping[str, str],
) -> tuple[xr.DataArray, xr.DataArray]:
    """The eastward and northward wind in m s-1, with `lat` and `lon` as their last axes."""
    if variables is not None and (isinstance(variables, str) or len(variables) != 2):
        raise SettingsError(
            f"`variables` names the eastward and the northward wind, in that order: {variables!r} "
            "is not two names."
        )
    dataset = source if isinstance(source, xr.Dataset) else open_observations(source, variables)
    names = variables or [_find(dataset, standard_name) for standard_name in _NAMES]
    for name in (*names, *units):
        if name not in dataset.data_vars:
            raise DataError(f"The winds have no {name!r}. {choices(name, dataset.data_vars)}")
    dataset = dataset[list(names)]
    for dim, label in select.items():
        dataset = _selected(dataset, dim, label)
    u, v = (_in_standard_form(dataset[name], units.get(name)) for name in names)
    if set(u.dims) != set(v.dims):
        raise DataError(f"{u.name!r} has dimensions {u.dims}, but {v.name!r} has {v.dims}.")
    return u, v.transpose(*u.dims)


def _find(dataset: xr.Dataset, standard_name: str) -> str:
    arrays = {str(name): array for name, array in dataset.data_vars.items()}
    found = [name for name, a in arrays.items() if a.attrs.get("standard_name") == standard_name]
    found = found or [
        name for name in arrays if name.lower() in {standard_name, *_NAMES[standard_name]}
    ]
    if len(found) != 1:
        raise DataError(
            f"Cannot tell which of {listing(found or arrays)} is the "
            f"{standard_name.replace('_', ' ')}. Name both winds, as in variables=['u', 'v']."
        )
    return found[0]


def _selected(dataset: xr.Dataset, dim: str, label: Any) -> xr.Dataset:
    if dim not in dataset.dims and dim not in dataset.coords:
        raise DataError(
            f"The winds have no axis {dim!r} to select on. {choices(dim, dataset.dims)}"
        )
    if dim not in dataset.dims:
        dataset = dataset.expand_dims(dim)
    try:
        return dataset.sel({dim: label})
    except (KeyError, IndexError, TypeError, ValueError):
        known = listing(dataset.get_index(dim))
        raise DataError(f"The winds have nothing at {dim} = {label}. They have: {known}.") from None


def _in_standard_form(array: xr.DataArray, units: str | None) -> xr.DataArray:
    units = units or array.attrs.get("units")
    if not units:
        raise DataError(
            f"The wind {array.name!r} has no units. State them, as in "
            f"units={{{array.name!r}: 'm s-1'}}."
        )
    axes = {_axis(array, dim): dim for dim in _AXES}
    array = array.reset_coords(
        [name for name, c in array.coords.items() if set(c.dims) & set(axes) and name not in axes],
        drop=True,
    )
    array = array.rename({old: new for old, new in axes.items() if old != new})
    array = array.transpose(..., *_AXES)
    speeds = convert(
        array.to_numpy().astype(np.float64), units, "m s-1", f"The wind {array.name!r}"
    )
    if (np.abs(speeds) > _FASTEST).any():
        raise DataError(
            f"The wind {array.name!r} reaches {np.nanmax(np.abs(speeds)):g} m s-1. Check its "
            "units, and that missing values are marked as missing."
        )
    if not (np.abs(array["lat"]) <= 90.001).all() or not np.isfinite(array["lon"]).all():
        raise DataError(f"{array.name!r} has latitudes beyond the poles, or missing coordinates.")
    return array.copy(data=speeds)


def _axis(array: xr.DataArray, dim: str) -> str:
    standard_name, units = _AXES[dim]
    for name in map(str, array.dims):
        attrs = array[name].attrs
        says = (name.lower(), attrs.get("standard_name"), attrs.get("units"))
        if name in array.coords and {dim, standard_name, units} & set(says):
            return name
    raise DataError(
        f"The wind {array.name!r} has no {standard_name} axis among {listing(array.dims)}. "
        "Interpolate it to a grid of latitudes and longitudes, and turn it to true east and north."
    )
