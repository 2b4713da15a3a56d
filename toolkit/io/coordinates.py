"""One layout for a file's coordinates, however it stored them."""

import datetime
import functools
import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mizzle.errors import DataError
from mizzle.io.contents import Contents, new_variable
from mizzle.io.lazy import is_lazy, laid_out, mapped
from mizzle.io.options import Options
from mizzle.io.points import report_dimension, station_label
from mizzle.io.projections import is_rotated, to_geographic
from mizzle.io.report import Report
from mizzle.io.times import claims_time, holds_dates, is_time

DEGREES = {"latitude": "degrees_north", "longitude": "degrees_east"}
_RANKS = {"time": 0, "level": 2, "latitude": 3, "y": 3, "longitude": 4, "x": 4}
_FIELD_WIDTHS = {"Y": r"\d{4}", "j": r"\d{3}", "b": r"[A-Za-z]{3}"}


def standardise(contents: Contents, options: Options, report: Report) -> None:
    _merge_versions(contents)
    _settle_time(contents, options, report)
    for name in [name for name in contents.variables if name in contents.coordinates]:
        _settle_position(contents, name)
    for dim in contents.sizes:
        _label_dimension(contents, dim)
    _sort_axes(contents)


def _sort_axes(contents: Contents) -> None:
    for dim in contents.sizes:
        if contents.is_axis(dim) and contents.role(dim) in ("latitude", "longitude", "y", "x"):
            _sort_axis(contents, dim)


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
        # torch refuses the negative strides of a reversed axis.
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


def _settle_position(contents: Contents, name: str) -> None:
    variable, role = contents.variables[name], contents.role(name)
    if role in (None, "time") or variable.dtype.kind not in "fiu":
        return
    values, attrs = variable.data, variable.attrs
    if variable.ndim < 2 and values.dtype == np.float32 and values.size < 100_000:
        values = as_written(values)
    if role in DEGREES and name not in contents.bounds.values():
        units = str(attrs.get("units", "")).lower()
        values = np.degrees(values) if units.startswith("rad") else values
        values = -values if re.search(r"w(est)?$", units) else values
        if units in ("", "1") or units.startswith(("deg", "rad", "°")):
            attrs = {**attrs, "units": DEGREES[role]}
            if role == "longitude" and variable.ndim < 2 and not _is_grid_axis(contents, name):
                values = wrap_longitudes(values)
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


def _sort_axis(contents: Contents, dim: str) -> None:
    axis = contents.variables[dim]
    values = axis.data
    if values.dtype.kind not in "fiu" or not values.size:
        return
    if np.isnan(values).any():
        raise DataError(f"The axis {dim!r} of {contents.path} has missing values.")
    if axis.attrs.get("units") == DEGREES["longitude"]:
        order, labels = order_longitudes(values)
    else:
        order = np.argsort(values, kind="stable")
        labels = values[order]
    if len(order) < len(values) or (np.diff(order) != 1).any():
        contents.take(
            dim, slice(None, None, -1) if np.array_equal(order[::-1], range(len(values))) else order
        )
    if bounds := contents.bounds.get(dim):
        edges = contents.variables[bounds]
        moved = np.sort(as_written(edges.data), axis=-1) + (labels - values[order])[:, np.newaxis]
        contents.variables[bounds] = new_variable(edges.dims, moved, edges.attrs)
    contents.variables[dim] = new_variable((dim,), labels, axis.attrs)


def _settle_time(contents: Contents, options: Options, report: Report) -> None:
    """Make the time of the data an axis, called `time` if it holds dates."""
    if options.time and not options.time_variable:
        _time_from_file_name(contents, options.time)
    if contents.time is None:
        _promote_time(contents)
    time = contents.time
    if time is None:
        return
    axis = contents.variables[time]
    if (blank := pd.isna(axis.data)).any():
        report.dropped["with no time"] += int(blank.sum())
        contents.take(time, ~blank)
    if (
        holds_dates(axis)
        and time != "time"
        and "time" not in {*contents.variables, *contents.sizes}
    ):
        contents.rename(time, "time")
    # A station's file often repeats its position at every time.
    for name in [
        *contents.with_role("latitude"),
        *contents.with_role("longitude"),
        *contents.with_role("level"),
    ]:
        variable = contents.variables[name]
        if (
            variable.dims == (contents.time,)
            and variable.size
            and (variable.data == variable.data[0]).all()
        ):
            contents.variables[name] = new_variable((), variable.data[0], variable.attrs)


def _promote_time(contents: Contents) -> None:
    """Make an axis of a time that runs along another dimension, or of a file's one time."""
    variables = contents.variables
    if (dim := report_dimension(contents)) is not None:
        name = contents.with_role("time")[0]
        placed = [n for n in contents.coordinates if variables[n].dims == (dim,) and n != name]
        if not any(contents.role(n) or n == station_label(contents, (dim,)) for n in placed):
            if dim in variables:
                variables[f"{dim}_index"] = variables.pop(dim)
                contents.coordinates = contents.coordinates - {dim} | {f"{dim}_index"}
            contents.rename(dim, name)
        return
    if "time" in contents.sizes:
        return
    scalars = {n: v for n, v in variables.items() if v.ndim == 0 and is_time(n, v)}
    # Forecast files call their start "time", and mark the time of the data by its standard name.
    for candidates in (
        [name for name, v in scalars.items() if v.attrs.get("standard_name") == "time"],
        [name for name, v in scalars.items() if claims_time(name, v) and name != "t"],
        [name for name, v in scalars.items() if holds_dates(v) and not re.search("ref|base", name)],
    ):
        if len(candidates) == 1:
            stamp = candidates[0]
            bounds = [contents.bounds[stamp]] if stamp in contents.bounds else []
            contents.coordinates.add(stamp)
            contents.expand(stamp, [stamp, *bounds, *contents.data])
            return


def _time_from_file_name(contents: Contents, pattern: str) -> None:
    digits = re.sub(r"%(.)", lambda m: _FIELD_WIDTHS.get(m[1], r"\d\d"), re.escape(pattern))
    for found in re.findall(f"(?=({digits}))", contents.path.name):
        try:
            moment = np.datetime64(datetime.datetime.strptime(found, pattern), "us")
        except ValueError:
            continue
        if (old := contents.time or ("time" if "time" in contents.sizes else None)) is not None:
            if contents.sizes[old] != 1:
                raise DataError(f"{contents.path} has several times, so its name cannot give them.")
            contents.take(old, 0)
            contents.drop(old)
        contents.variables["time"] = new_variable((), moment, {"standard_name": "time"})
        contents.coordinates.add("time")
        return
    raise DataError(f"The name of {contents.path} has no time written as {pattern!r}.")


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
