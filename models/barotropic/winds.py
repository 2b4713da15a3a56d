"""Finding the winds in a Dataset."""

import numpy as np
import xarray as xr

from mizzle.errors import DataError, listing
from mizzle.io.roles import role_of
from mizzle.io.units import in_units_of

# In m s-1. Anything faster is a code for missing data, or in other units.
_FASTEST = 300.0
_NAMES = {
    "eastward_wind": ("u", "ua", "uas", "uwnd", "uwind", "ugrd", "u10", "u_component_of_wind"),
    "northward_wind": ("v", "va", "vas", "vwnd", "vwind", "vgrd", "v10", "v_component_of_wind"),
}
_AXES = {"lat": "latitude", "lon": "longitude"}


def find_winds(data: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    """The eastward and northward wind in m s-1, with `lat` and `lon` as their last axes."""
    u, v = (_in_standard_form(data[_find(data, standard_name)]) for standard_name in _NAMES)
    if set(u.dims) != set(v.dims):
        raise DataError(f"{u.name!r} has dimensions {u.dims}, but {v.name!r} has {v.dims}.")
    return u, v.transpose(*u.dims)


def _find(dataset: xr.Dataset, standard_name: str) -> str:
    arrays = {str(name): array for name, array in dataset.data_vars.items()}
    short, *others = _NAMES[standard_name]
    found = (
        [name for name in arrays if name == short]
        or [name for name, a in arrays.items() if a.attrs.get("standard_name") == standard_name]
        or [name for name in arrays if name.lower() in (short, standard_name, *others)]
    )
    if len(found) != 1:
        raise DataError(
            f"Cannot tell which of {listing(found or arrays)} is the "
            f"{standard_name.replace('_', ' ')}. Rename the winds to u and v."
        )
    return found[0]


def _in_standard_form(array: xr.DataArray) -> xr.DataArray:
    if not array.attrs.get("units"):
        raise DataError(
            f"The wind {array.name!r} has no units. State them when you open it, as in "
            f"units={{{array.name!r}: 'm s-1'}}."
        )
    axes = {_axis(array, role): dim for dim, role in _AXES.items()}
    array = array.reset_coords(
        [name for name, c in array.coords.items() if set(c.dims) & set(axes) and name not in axes],
        drop=True,
    )
    array = array.rename({old: new for old, new in axes.items() if old != new})
    array = in_units_of(array.transpose(..., *_AXES), "m s-1", f"The wind {array.name!r}")
    speeds = array.to_numpy()
    if (np.abs(speeds) > _FASTEST).any():
        raise DataError(
            f"The wind {array.name!r} reaches {np.nanmax(np.abs(speeds)):g} m s-1. Check its "
            "units, and that missing values are marked as missing."
        )
    if not (np.abs(array["lat"]) <= 90.001).all() or not np.isfinite(array["lon"]).all():
        raise DataError(f"{array.name!r} has latitudes beyond the poles, or missing coordinates.")
    return array


def _axis(array: xr.DataArray, role: str) -> str:
    for name in map(str, array.dims):
        if name in array.coords and role_of(name, array[name].attrs) == role:
            return name
    raise DataError(
        f"The wind {array.name!r} has no {role} axis among {listing(array.dims)}. "
        "Interpolate it to a grid of latitudes and longitudes, and turn it to true east and north."
    )
