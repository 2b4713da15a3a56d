"""Arrays with two dimensions as images, and as maps with the wind's arrows."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from mizzle.errors import DataError
from mizzle.io.roles import role_of
from mizzle.io.units import convert
from mizzle.plots import layout

_MOST_ARROWS = 16
_WINDS = {"eastward_wind": "u", "northward_wind": "v", "u10": "u", "v10": "v"}


def plane_of(array: xr.DataArray) -> list[str]:
    """The dimensions that make `array` a map, northward and then eastward; or none."""
    roles = {role_of(d, array[d].attrs): d for d in layout.own_dims(array) if array.sizes[d] > 1}
    plane = [roles.get("latitude", roles.get("y")), roles.get("longitude", roles.get("x"))]
    if not all(plane) and (positions := _geography(array)):
        return list(map(str, positions[0].dims))
    return list(map(str, plane)) if all(plane) else []


def moments(array: xr.DataArray, dims: list[str]) -> list[xr.DataArray]:
    """The mean and the deviation over draws or members."""
    samples, most = layout.sample_dims(array), layout.draws_to_read(array)
    few = layout.thinned(array, samples, most).compute().transpose(*samples, *dims)
    draws = np.ma.masked_invalid(layout.pooled(few, most))
    frame = few.isel(dict.fromkeys(samples, 0))
    return [frame.copy(data=x.filled(np.nan)) for x in (draws.mean(0), draws.std(0))]


def mean_winds(data: xr.Dataset, place: dict[str, int], dims: list[str]) -> list[xr.DataArray]:
    """Any u and v on a coarse grid: at the same `place`, or else at their first level."""
    found: dict[Hashable, Hashable] = {
        _WINDS.get(variable.attrs.get("standard_name", ""), _WINDS.get(str(name), name)): name
        for name, variable in data.data_vars.variables.items()
        if set(dims) <= set(variable.dims)
    }
    if not {"u", "v"} <= found.keys():
        return []
    winds = data[[found["u"], found["v"]]]
    try:
        for wind in winds.data_vars.values():
            convert(np.ones(1), str(wind.attrs.get("units", "1")), "m s-1", "A wind")
    except DataError:
        return []  # Other things than speeds are called u and v too.
    winds = layout.numbered(winds, dims)
    steps = {dim: math.ceil(winds.sizes[dim] / _MOST_ARROWS) for dim in dims}
    winds = winds.isel({dim: slice(step // 2, None, step) for dim, step in steps.items()})
    return [
        moments(w.isel({d: place.get(d, 0) for d in layout.own_dims(w) if d not in dims}), dims)[0]
        for w in winds.data_vars.values()
    ]


def image(
    axes: Axes, array: xr.DataArray, winds: list[xr.DataArray], colours: str = "viridis"
) -> None:
    """`array` has two dimensions. Values of both signs get colours that are centred on zero."""
    is_map = bool(plane_of(array))
    array = array.sortby(list(array.dims)) if is_map else array
    up, across = map(str, array.dims)
    # A grid with no distances of its own may be turned, which would turn the winds too.
    if (positions := _geography(array)) and "units" not in array[across].attrs:
        y, x = (position.to_numpy() for position in positions)
        axes.set(xlabel=layout.label(positions[1]), ylabel=layout.label(positions[0]))
        places = [
            own.reindex_like(winds[0], method="nearest").to_numpy()
            for own in positions[::-1]
            if winds
        ]
        is_geographic = True
    else:
        x, y = layout.along(axes.xaxis, array, across), layout.along(axes.yaxis, array, up)
        # The arrows' own positions could come out in other units than the whole grid's.
        ways = zip((across, up), (x, y), strict=True)
        places = [np.interp(winds[0][dim], array[dim], way) for dim, way in ways if winds]
        is_geographic = role_of(up, array[up].attrs) == "latitude"

    values, limits = array.to_numpy(), {}
    low, high = layout.quantiles(values.ravel(), [0, 1])
    if min(-low, high) > 0.25 * (reach := max(-low, high)):
        colours, limits = "RdBu_r", {"vmin": -reach, "vmax": reach}
    mesh = axes.pcolormesh(x, y, values, cmap=colours, rasterized=True, **limits)
    axes.set_facecolor("0.85")  # Missing values must not pass for zero.
    key = axes.figure.colorbar(mesh, axes.inset_axes((1.03, 0, 0.04, 1)), label=layout.label(array))
    key.ax.ticklabel_format(axis="y", scilimits=(-3, 5))
    key.ax.yaxis.set_offset_position("left")
    if is_map:
        stretch = 1 / max(math.cos(math.radians(np.mean(y))), 0.2) if is_geographic else 1.0
        if 1 / 3 < stretch * np.ptp(y) / np.ptp(x) < 3:
            axes.set_aspect(stretch)
    if winds:
        _arrows(axes, places, winds)


def _arrows(axes: Axes, places: list[NDArray[Any]], winds: list[xr.DataArray]) -> None:
    if not (fastest := layout.quantiles(np.ravel(np.hypot(winds[0], winds[1])), [1])[0]) > 0:
        return
    arrows = axes.quiver(*places, *winds, scale=fastest * 12, ec="w", lw=0.4, width=0.007)
    text = layout.plain(f"{fastest:.2g} {winds[0].attrs.get('units', '')}")
    options: dict[str, Any] = {
        "labelpos": "W",
        "labelsep": 0.04,
        "fontproperties": {"size": "x-small"},
    }
    backing = Rectangle((0.6, 0.01), 0.39, 0.08, transform=axes.transAxes, color="w", zorder=2)
    axes.add_artist(backing)
    axes.quiverkey(arrows, 0.89, 0.05, float(f"{fastest:.2g}"), text, zorder=3, **options)


def _geography(array: xr.DataArray) -> list[xr.DataArray]:
    """Its 2-D latitudes and longitudes, if they are all known and span under half the globe."""
    found = {role_of(name, c.attrs): c for name, c in array.coords.items() if c.ndim == 2}
    if not {"latitude", "longitude"} <= found.keys():
        return []
    dims = [dim for dim in array.dims if dim in found["latitude"].dims]
    # Positions that change in time are tracks.
    if set(dims) != set(found["longitude"].dims) or "time" in [role_of(d, {}) for d in dims]:
        return []
    north, east = (found[role].transpose(*dims) for role in ("latitude", "longitude"))
    east = east if np.ptp(east.to_numpy()) < 180 else east.copy(data=east.to_numpy() % 360)
    is_usable = min(north.shape) > 1 and north.notnull().all() and np.ptp(east.to_numpy()) < 180
    return [north, east] if is_usable else []
