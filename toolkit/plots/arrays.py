"""Arrays of any shape: as maps with winds, as images in time, or as lines with intervals."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from numpy.typing import NDArray

from mizzle.errors import DataError, choices
from mizzle.io.roles import role_of
from mizzle.io.units import convert
from mizzle.plots import layout
from mizzle.plots.layout import Names

MOST_VARIABLES, _MOST_LINES, _MOST_ARROWS = 9, 8, 16
# How much of an array is read: points on a line, on one with a band, and on an image's side.
_MOST_POINTS, _MOST_IN_A_BAND, _MOST_PIXELS = 50_000, 2000, 400
# And as many of their draws as make this many values, within these limits.
_MOST_VALUES, _FEWEST_DRAWS, _MOST_DRAWS = 4_000_000, 50, 4000
_WINDS = {"eastward_wind": "u", "northward_wind": "v", "u10": "u", "v10": "v"}


def fields(
    data: xr.DataTree | xr.Dataset | xr.DataArray,
    variables: Names = None,
    at: Mapping[str, Any] | None = None,
    figure: FigureBase | None = None,
) -> FigureBase:
    """A run, a nowcast, a group of a result or a posterior's arrays, each as suits its shape.

    Draws and members give a median and a 90% interval, or on a map a mean and a deviation. Maps
    carry arrows where the data have winds. `at` picks a label along some dimensions; any others
    that do not fit are shown at the last time, or at their first label.
    """
    if isinstance(data, xr.DataTree):
        data = (data["posterior"] if "posterior" in data.children else data).to_dataset()
    elif isinstance(data, xr.DataArray):
        data = data.to_dataset(name=data.name or "value")
    for dim, wanted in (at or {}).items():
        if dim not in data.dims:
            raise DataError(f"There is no dimension {dim!r}. {choices(dim, data.dims)}")
        try:
            data = data.sel({dim: [wanted]}, "nearest" if data[dim].dtype.kind in "fM" else None)
        except KeyError:
            known = choices(str(wanted), data.get_index(dim))
            raise DataError(f"There is no {wanted!r} along {dim!r}. {known}") from None
    names = layout.chosen(variables, drawable(data), MOST_VARIABLES)
    painters = [painter for name in names for painter in _painters(data, name)]
    figure, all_axes = layout.panels(len(painters), figure, (5.0, 3.3), columns=2)
    for axes, (paint, title) in zip(all_axes, painters, strict=True):
        paint(axes)
        axes.set_title(title, fontsize="small")
    return figure


def drawable(data: xr.Dataset) -> list[str]:
    """The variables that hold numbers along some dimension other than draws and members."""
    return [
        str(name)
        for name, variable in data.data_vars.variables.items()
        if variable.dtype.kind in "fiub"
        and variable.size
        and any(size > 1 for dim, size in variable.sizes.items() if dim not in layout.SAMPLE_DIMS)
    ]


def interval(axes: Axes, array: xr.DataArray) -> NDArray[Any]:
    """The median and 90% interval along the one dimension of its own. Returns the positions."""
    (dim,), draws = layout.own_dims(array), layout.pooled(array, _draws(array))
    low, middle, high = layout.quantiles(draws, [0.05, 0.5, 0.95])
    x, is_line = layout.along(axes.xaxis, array, dim), layout.is_ordered(array, dim)
    # Whole numbers from 0 or 1 count things, which no line should join unless they are many.
    is_line = is_line and len(x) > (40 if x.dtype.kind in "iu" and x[0] <= 1 else 2)
    (line,) = axes.plot(x, middle, "-" if is_line else "o", lw=1.2, ms=4, label="median")
    if len(draws) > 1 and is_line:
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.25, lw=0, label="90%")
    elif len(draws) > 1:
        axes.vlines(x, low, high, color=line.get_color(), label="90%")
    axes.set_ylabel(layout.label(array))
    return x


def _painters(data: xr.Dataset, name: str) -> Iterator[tuple[Callable[[Axes], Any], str]]:
    """What draws each panel of a variable, and its title."""
    array = layout.numbered(data[name], layout.own_dims(data[name]))
    dims = [dim for dim in layout.own_dims(array) if array.sizes[dim] > 1]
    roles = {role_of(dim, array[dim].attrs): dim for dim in dims}
    plane = [roles.get("latitude", roles.get("y")), roles.get("longitude", roles.get("x"))]
    is_map, time = all(plane), roles.get("time")
    others = [dim for dim in dims if dim != time]
    shown = list(map(str, plane)) if is_map else [*others[-1:], time] if time else others[-2:]
    place = {dim: -(dim == time) for dim in layout.own_dims(array) if dim not in shown}
    where = ", ".join(_position(array[dim][index]) for dim, index in place.items())
    array = array.isel(place)
    is_sample = any(array.sizes[dim] > 1 for dim in layout.sample_dims(array))
    if not is_map and (len(shown) == 1 or min(array.sizes[dim] for dim in shown) <= _MOST_LINES):
        title = [where, "median and 90% interval" * is_sample]
        yield partial(_lines, array=array, time=time), "\n".join(filter(None, title))
        return
    array = array.thin({dim: math.ceil(array.sizes[dim] / _MOST_PIXELS) for dim in shown})
    mean, deviation = _moments(array, shown)
    winds = _winds(data, place, shown) if is_map else None
    title = [where, "mean" * is_sample]
    yield partial(_image, array=mean, winds=winds, is_map=is_map), ", ".join(filter(None, title))
    if is_sample:
        paint = partial(_image, array=deviation, winds=None, is_map=is_map, colours="magma")
        yield paint, ", ".join(filter(None, [where, "standard deviation"]))


def _position(point: xr.DataArray) -> str:
    value, units = point.to_numpy()[()], point.attrs.get("units", "1")
    if point.dtype.kind == "M":
        return str(value.astype("datetime64[s]")).replace("T", " ")
    text = f"{value:.7g}" if point.dtype.kind == "f" else value
    return layout.plain(f"{point.name} = {text} {'' if units == '1' else units}")


def _lines(axes: Axes, array: xr.DataArray, time: str | None) -> None:
    *across, dim = sorted(layout.own_dims(array), key=array.sizes.__getitem__)
    if across == [time] and array.sizes[dim] <= _MOST_LINES:
        across, dim = [dim], across[0]
    array = layout.thinned(
        array, [dim], _MOST_IN_A_BAND if layout.sample_dims(array) else _MOST_POINTS
    )
    rows = [array.isel({d: index}) for d in across for index in range(array.sizes[d])]
    for row in rows or [array]:
        interval(axes, row)
    if rows:
        axes.legend(axes.lines, list(map(_position, array[across[0]])), fontsize="x-small")


def _draws(array: xr.DataArray) -> int:
    each = math.prod(array.sizes[dim] for dim in layout.own_dims(array))
    return min(max(_MOST_VALUES // each, _FEWEST_DRAWS), _MOST_DRAWS)


def _moments(array: xr.DataArray, dims: list[str]) -> list[xr.DataArray]:
    samples = layout.sample_dims(array)
    few = layout.thinned(array, samples, _draws(array)).compute().transpose(*samples, *dims)
    draws = np.ma.masked_invalid(layout.pooled(few, _MOST_DRAWS))
    frame = few.isel(dict.fromkeys(samples, 0))
    return [frame.copy(data=x.filled(np.nan)) for x in (draws.mean(0), draws.std(0))]


def _winds(data: xr.Dataset, place: dict[str, int], dims: list[str]) -> list[xr.DataArray] | None:
    """The mean wind on a coarse grid, at the same place, or else at its first level."""
    found: dict[Hashable, Hashable] = {
        _WINDS.get(variable.attrs.get("standard_name", ""), _WINDS.get(str(name), name)): name
        for name, variable in data.data_vars.variables.items()
        if set(dims) <= set(variable.dims)
    }
    if not {"u", "v"} <= found.keys():
        return None
    winds = data[[found["u"], found["v"]]]
    try:
        for wind in winds.data_vars.values():
            convert(np.ones(1), str(wind.attrs.get("units", "1")), "m s-1", "A wind")
    except DataError:
        return None  # Other things than speeds are called u and v too.
    winds = layout.numbered(winds, dims)
    steps = {dim: math.ceil(winds.sizes[dim] / _MOST_ARROWS) for dim in dims}
    winds = winds.isel({dim: slice(step // 2, None, step) for dim, step in steps.items()})
    return [
        _moments(w.isel({d: place.get(d, 0) for d in layout.own_dims(w) if d not in dims}), dims)[0]
        for w in winds.data_vars.values()
    ]


def _image(
    axes: Axes,
    array: xr.DataArray,
    winds: list[xr.DataArray] | None,
    is_map: bool,
    colours: str = "viridis",
) -> None:
    def positions(grid: xr.DataArray) -> tuple[NDArray[Any], NDArray[Any]]:
        up, across = map(str, grid.dims)
        return layout.along(axes.xaxis, grid, across), layout.along(axes.yaxis, grid, up)

    array = array.sortby(list(array.dims)) if is_map else array
    (x, y), values, limits = positions(array), array.to_numpy(), {}
    low, high = layout.quantiles(values.ravel(), [0, 1])
    if min(-low, high) > 0.25 * (reach := max(-low, high)):
        colours, limits = "RdBu_r", {"vmin": -reach, "vmax": reach}
    mesh = axes.pcolormesh(x, y, values, cmap=colours, rasterized=True, **limits)
    axes.set_facecolor("0.85")  # Missing values must not pass for zero.
    axes.figure.colorbar(mesh, label=layout.label(array)).formatter.set_powerlimits((-3, 5))  # type: ignore[attr-defined]
    if is_map and 1 / 3 < np.ptp(y) / np.ptp(x) < 3:
        axes.set_aspect(1)
    if winds and (fastest := layout.quantiles(np.ravel(np.hypot(winds[0], winds[1])), [1])[0]) > 0:
        # The arrows' own positions could come out in other units than the whole grid's.
        east, north = (
            np.interp(winds[0][dim], array[dim], along)
            for dim, along in zip(array.dims[::-1], (x, y), strict=True)
        )
        arrows = axes.quiver(east, north, *winds, scale=fastest * 12, ec="w", lw=0.4, width=0.007)
        key = f"{fastest:.2g} {winds[0].attrs.get('units', '')}"
        options = {"labelpos": "W", "fontproperties": {"size": "x-small"}}
        sign = axes.quiverkey(
            arrows, 0.89, 0.05, float(f"{fastest:.2g}"), layout.plain(key), **options
        )
        sign.text.set_backgroundcolor((1, 1, 1, 0.8))
