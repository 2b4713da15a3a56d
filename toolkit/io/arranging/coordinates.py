"""One layout for a file's coordinates, however it stored them."""

import functools
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mizzle.errors import DataError
from mizzle.io.arranging.points import report_dimension, station_label
from mizzle.io.arranging.time_axes import settle_time
from mizzle.io.contents import Contents, new_variable
from mizzle.io.lazy import is_lazy, laid_out, mapped
from mizzle.io.options import Options
from mizzle.io.projections import is_rotated, to_geographic
from mizzle.io.report import Report
from mizzle.io.units import in_degrees

DEGREES = {"latitude": "degrees_north", "longitude": "degrees_east"}
_RANKS = {"time": 0, "level": 2, "latitude": 3, "y": 3, "longitude": 4, "x": 4}


def standardise(contents: Contents, options: Options, report: Report) -> None:
    _merge_versions(contents)
    settle_time(contents, options, report)
    for name in [name for name in contents.variables if name in contents.coordinates]:
        _settle_position(contents, name, report)
    for dim in contents.sizes:
        _label_dimension(contents, dim)
    _sort_axes(contents)


def _sort_axes(contents: Contents) -> None:
    roles = ("latitude", "longitude", "y", "x")
    dims = [dim for dim in contents.sizes if contents.is_axis(dim) and contents.role(dim) in roles]
    found = {dim: own for dim in dims if (own := _sorted_axis(contents, dim))}
    contents.reorder(
        {
            dim: order
            for dim, (order, _) in found.items()
            if len(order) < contents.variables[dim].size or (np.diff(order) != 1).any()
        }
    )
    for dim, (_, labels) in found.items():
        axis = contents.variables[dim]
        if bounds := contents.bounds.get(dim):
            edges = contents.variables[bounds]
            moved = np.sort(as_written(edges.data), axis=-1) + (labels - axis.data)[:, np.newaxis]
            contents.variables[bounds] = new_variable(edges.dims, moved, edges.attrs)
        contents.variables[dim] = new_variable((dim,), labels, axis.attrs)


def finish(contents: Contents) -> None:
    """The steps that need doing only once, on all the files together."""
    _sort_axes(contents)  # A selection may cross the date line.
    _add_geographic(contents)
    bounds, time = contents.bounds.values(), contents.time or report_dimension(contents)

    def rank(dim: Any) -> int:
        return 0 if dim == time else _RANKS.get(contents.role(dim) or "", 1)

    for name, variable in contents.variables.items():
        if name not in bounds and variable.ndim > 1:
            variable = laid_out(variable, sorted(variable.dims, key=rank))
        if is_lazy(variable):
            contents.variables[name] = variable
            variable.encoding = {}
            continue
        values = variable.data
        if values.dtype.kind == "M" and _fits_nanoseconds(values):
            values = values.astype("datetime64[ns]")
        contents.variables[name] = new_variable(
            variable.dims, np.asarray(values, order="C"), variable.attrs
        )


def as_written(values: NDArray[Any]) -> NDArray[np.float64]:
    """An axis in float64, with float32's 0.1 as 0.1 and not 0.10000000149."""
    if values.dtype != np.float32:
        return values.astype(np.float64)
    return _widen(values.tobytes()).reshape(values.shape).copy()


@functools.lru_cache(maxsize=8)
def _widen(raw: bytes) -> NDArray[np.float64]:
    return np.frombuffer(raw, np.float32).astype(str).astype(np.float64)


def wrap_longitudes(values: NDArray[Any]) -> NDArray[np.float64]:
    """Longitudes in [-180, 180). Those already there are untouched."""
    turns = np.floor((values + 180) / 360)
    return np.where(turns == 0, values, np.round(values - 360 * turns, 10))


def order_longitudes(values: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The order that makes longitudes ascend without a gap or a repeat, and their new values."""
    wrapped = wrap_longitudes(values)
    order = np.argsort(wrapped, kind="stable")
    gaps = np.diff(wrapped[order], append=wrapped[order[0]] + 360)
    order, gaps = order[gaps > 1e-6], gaps[gaps > 1e-6]
    start = int(gaps.argmax()) + 1
    if len(order) < 2 or gaps.max() < 1.5 * gaps[-1]:
        return order, wrapped[order]
    east = np.round(wrapped[order[:start]] + 360, 10)
    return np.roll(order, -start), np.concatenate([wrapped[order[start:]], east])


def _settle_position(contents: Contents, name: str, report: Report) -> None:
    variable, role = contents.variables[name], contents.role(name)
    if role in (None, "time") or variable.dtype.kind not in "fiu":
        return
    values, attrs = variable.data, variable.attrs
    if variable.ndim < 2 and values.dtype == np.float32 and values.size < 100_000:
        values = as_written(values)
    if role in DEGREES and name not in contents.bounds.values():
        units = str(attrs.get("units", "")).lower()
        values = in_degrees(values, units)
        beyond = np.abs(values) > (90.001 if role == "latitude" else 720)
        if _is_grid_axis(contents, name):
            is_angle = units.startswith(("deg", "rad", "°")) or (
                units in ("", "1") and not beyond.any()
            )
        elif is_angle := units in ("", "1") or units.startswith(("deg", "rad", "°")):
            if beyond.any():
                report.note(f"{beyond.sum():,} impossible values of {name!r} are left out.")
                values = np.where(beyond, np.nan, values)
            values = (
                wrap_longitudes(values) if role == "longitude" and variable.ndim < 2 else values
            )
        attrs = {**attrs, "units": DEGREES[role]} if is_angle else attrs
    contents.variables[name] = new_variable(variable.dims, values, attrs)


def _is_grid_axis(contents: Contents, name: str) -> bool:
    """Whether `name` is alone on its dimension, and not one of a station's two coordinates."""
    dims = contents.variables[name].dims
    if len(dims) != 1 or dims[0] == contents.time:
        return False
    roles = ("latitude", "longitude", "y", "x")
    sharing = {contents.role(n) for n in contents.coordinates if contents.variables[n].dims == dims}
    return dims == (name,) or len(sharing.intersection(roles)) == 1


def _label_dimension(contents: Contents, dim: str) -> None:
    """Give a dimension with no labels those of its latitude, longitude or station names."""
    if dim in contents.variables or dim == report_dimension(contents):
        return
    along = [n for n in contents.coordinates if contents.variables[n].dims == (dim,)]
    axes = [n for n in along if contents.role(n) in ("latitude", "longitude", "y", "x")]
    name = axes[0] if len(axes) == 1 else station_label(contents, (dim,))
    if name is None or not pd.Index(contents.variables[name].data).is_unique:
        return
    if name in axes:
        contents.rename(dim, name)
    else:
        attrs = {k: v for k, v in contents.variables[name].attrs.items() if k != "cf_role"}
        contents.variables[dim] = new_variable((dim,), contents.variables[name].data, attrs)
        contents.coordinates.add(dim)


def _sorted_axis(contents: Contents, dim: str) -> tuple[NDArray[np.intp], NDArray[Any]] | None:
    """The order that makes an axis ascend, and its new labels. None if it repeats one."""
    axis = contents.variables[dim]
    values = axis.data
    if values.dtype.kind not in "fiu" or not values.size:
        return None
    if np.isnan(values).any():
        raise DataError(f"The axis {dim!r} of {contents.path} has missing values.")
    if len(np.unique(values)) < len(values):
        return None
    if axis.attrs.get("units") == DEGREES["longitude"]:
        return order_longitudes(values)
    order = np.argsort(values, kind="stable")
    return order, values[order]


def _merge_versions(contents: Contents) -> None:
    """ERA5's old layout holds final and preliminary data side by side, each with gaps."""
    if not contents.is_axis("expver"):
        return
    order = np.argsort(contents.variables["expver"].data)
    contents.drop("expver")
    for name, variable in contents.variables.items():
        if "expver" in variable.dims:
            versions = [variable.isel(expver=version) for version in order]
            contents.variables[name] = mapped(_first_present, variable.dtype, *versions)


def _first_present(*versions: NDArray[Any]) -> NDArray[Any]:
    return functools.reduce(lambda ours, other: np.where(pd.isna(ours), other, ours), versions)


def _add_geographic(contents: Contents) -> None:
    """A rotated grid's degrees pass for true ones, so give it the true ones too."""
    mappings = [v.attrs for v in contents.variables.values() if is_rotated(v.attrs)]
    axes = [
        name for role in ("y", "x") for name in contents.with_role(role) if contents.is_axis(name)
    ]
    if not mappings or len(axes) != 2 or contents.with_role("latitude"):
        return
    y, x = (contents.variables[name].data for name in axes)
    places = to_geographic(mappings[0], y[:, np.newaxis], x)
    for name, role, values in zip(("lat", "lon"), DEGREES, places, strict=True):
        attrs = {"standard_name": role, "units": DEGREES[role]}
        contents.variables[name] = new_variable(axes, values, attrs)
        contents.coordinates.add(name)


def _fits_nanoseconds(dates: NDArray[np.datetime64]) -> bool:
    return not ((dates < np.datetime64("1678")) | (dates >= np.datetime64("2262"))).any()
