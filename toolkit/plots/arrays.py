"""Arrays of any shape: as maps with winds, as images in time, or as lines with intervals."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from numpy.typing import NDArray

from mizzle.errors import DataError, choices
from mizzle.io.roles import role_of
from mizzle.plots import layout, maps
from mizzle.plots.layout import Names

MOST_VARIABLES, _MOST_LINES = 9, 8
# How much of an array is read: points on a line, on one with a band, and on an image's side.
_MOST_POINTS, _MOST_IN_A_BAND, _MOST_PIXELS = 50_000, 2000, 400


def fields(
    data: xr.DataTree | xr.Dataset | xr.DataArray,
    variables: Names = None,
    at: Mapping[str, Any] | None = None,
    figure: FigureBase | None = None,
) -> FigureBase:
    """A run, a nowcast, a group of a result or a posterior's arrays, each as suits its shape.

    Draws and members give a median and a 90% interval, or on a map a mean and a deviation. Maps
    carry arrows where the data have winds. `at` picks a label along some dimensions; any others
    that do not fit are shown at the last time, or at their first label. `variables` are by default
    the first 9, with maps before the rest.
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
    has_map = any(maps.plane_of(data[name]) for name in names)
    figure, all_axes = layout.panels(
        len(painters), figure, (4.8, 3.7 if has_map else 3.0), columns=2
    )
    for axes, (paint, title) in zip(all_axes, painters, strict=True):
        paint(axes)
        axes.set_title(title, fontsize="small")
    return figure


def drawable(data: xr.Dataset) -> list[str]:
    """The variables that hold numbers along a dimension other than draws and members."""
    names = [
        str(name)
        for name, variable in data.data_vars.variables.items()
        if variable.dtype.kind in "fiub"
        and variable.size
        and any(size > 1 for dim, size in variable.sizes.items() if dim not in layout.SAMPLE_DIMS)
    ]
    shapes = {data.variables[name].dims: name for name in names}
    is_map = {dims: bool(maps.plane_of(data[name])) for dims, name in shapes.items()}
    return sorted(names, key=lambda name: not is_map[data.variables[name].dims])


def interval(axes: Axes, array: xr.DataArray) -> NDArray[Any]:
    """The median and 90% interval along the one dimension of its own. Returns the positions."""
    (dim,), draws = layout.own_dims(array), layout.pooled(array, layout.draws_to_read(array))
    low, middle, high = layout.quantiles(draws, layout.LEVELS)
    x, is_line = layout.along(axes.xaxis, array, dim), layout.is_ordered(array, dim)
    # Whole numbers from 0 or 1 count things, which no line should join unless they are many.
    is_line = is_line and len(x) > (40 if x.dtype.kind in "iu" and x[0] <= 1 else 2)
    (line,) = axes.plot(x, middle, "-" if is_line else "o", lw=1.2, ms=4, label="median")
    if len(draws) > 1 and is_line:
        axes.fill_between(
            x, low, high, color=line.get_color(), alpha=0.25, lw=0, label="90% interval"
        )
    elif len(draws) > 1:
        axes.vlines(x, low, high, color=line.get_color(), label="90% interval")
    axes.set_ylabel(layout.label(array))
    axes.ticklabel_format(axis="y", scilimits=(-3, 5))
    return x


def _painters(data: xr.Dataset, name: str) -> Iterator[tuple[Callable[[Axes], Any], str]]:
    """What draws each panel of a variable, and its title."""
    array = layout.numbered(data[name], layout.own_dims(data[name]))
    dims = [dim for dim in layout.own_dims(array) if array.sizes[dim] > 1]
    time = next((dim for dim in dims if role_of(dim, array[dim].attrs) == "time"), None)
    plane = maps.plane_of(array)
    others = [dim for dim in dims if dim != time]
    shown = plane or ([*others[-1:], time] if time else others[-2:])
    place = {dim: -(dim == time) for dim in layout.own_dims(array) if dim not in shown}
    where = ", ".join(_position(array[dim][index]) for dim, index in place.items())
    array = array.isel(place)
    is_sample = any(array.sizes[dim] > 1 for dim in layout.sample_dims(array))
    if not plane and (len(shown) == 1 or min(array.sizes[dim] for dim in shown) <= _MOST_LINES):
        title = [where, "median and 90% interval" * is_sample]
        yield partial(_lines, array=array, time=time), "\n".join(filter(None, title))
        return
    array = array.thin({dim: math.ceil(array.sizes[dim] / _MOST_PIXELS) for dim in shown})
    mean, deviation = maps.moments(array, shown)
    winds = maps.mean_winds(data, place, plane) if plane else []
    title = [where, "mean" * is_sample]
    yield partial(maps.image, array=mean, winds=winds), ", ".join(filter(None, title))
    if is_sample:
        paint = partial(maps.image, array=deviation, winds=[], colours="magma")
        yield paint, ", ".join(filter(None, [where, "standard deviation"]))


def _position(point: xr.DataArray) -> str:
    value, units = point.to_numpy()[()], point.attrs.get("units", "1")
    if point.dtype.kind == "M":
        return str(value.astype("datetime64[s]")).replace("T", " ")
    if point.dtype.kind == "m":
        value, units = value / np.timedelta64(1, "s"), "s"
    value, units = layout.in_larger_units(value, units, abs)
    text = f"{value:.7g}" if isinstance(value, float | np.floating) else value
    return layout.plain(f"{point.name} = {text} {'' if units == '1' else units}")


def _lines(axes: Axes, array: xr.DataArray, time: str | None) -> None:
    *across, dim = sorted(layout.own_dims(array), key=array.sizes.__getitem__)
    if across == [time] and array.sizes[dim] <= _MOST_LINES:
        across, dim = [dim], across[0]
    most = _MOST_IN_A_BAND if layout.sample_dims(array) else _MOST_POINTS
    array = layout.thinned(array, [dim], most)
    rows = [array.isel({d: index}) for d in across for index in range(array.sizes[d])]
    for row in rows or [array]:
        interval(axes, row)
    if rows:
        axes.legend(axes.lines, list(map(_position, array[across[0]])), fontsize="x-small")
