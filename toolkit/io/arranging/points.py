"""Reports at points: their layouts in CF, and dropping those that are impossible."""

import math

import numpy as np
import pandas as pd
import xarray as xr

from mizzle.errors import DataError
from mizzle.io.arranging.rows import STATION, Rows, arrange, drop_rows
from mizzle.io.contents import Contents, new_variable
from mizzle.io.report import Report
from mizzle.io.roles import STATION_NAME, Role
from mizzle.io.units import convert, parse_units

ROW = "obs"
LIMITS: dict[Role, float | None] = {"time": None, "latitude": 90, "longitude": 360}


def station_label(contents: Contents, dims: tuple[str, ...]) -> str | None:
    """The coordinate along `dims` that names the station or platform."""
    along = [
        n for n, v in contents.variables.items() if n in contents.coordinates and v.dims == dims
    ]
    marked = [name for name in along if "cf_role" in contents.variables[name].attrs]
    return next(iter(marked or filter(STATION_NAME.fullmatch, along)), None)


def report_dimension(contents: Contents) -> str | None:
    """The dimension of a list of reports, each with its own time."""
    if contents.time is not None:
        return None
    time = report_time(contents)
    return None if time is None else str(contents.variables[time].dims[0])


def report_time(contents: Contents) -> str | None:
    return next((n for n in contents.with_role("time") if contents.variables[n].ndim == 1), None)


def tidy_points(contents: Contents, report: Report) -> None:
    """Give CF's ragged and padded layouts, and plain lists of reports, their simplest form."""
    _flatten_ragged(contents)
    _flatten_padded(contents)
    if (dim := report_dimension(contents)) is None:
        return
    along = [
        n for n, v in contents.variables.items() if v.dims == (dim,) and n in contents.coordinates
    ]
    located = any(contents.role(name) in ("latitude", "longitude", "x", "y") for name in along)
    label = station_label(contents, (dim,))
    if not located and label is None:
        return
    drop_impossible(contents, dim, report)
    time = str(report_time(contents))
    levelled = any(contents.role(n) == "level" and not n.startswith("elev") for n in along)
    series = str(contents.attrs.get("featureType", "")).lower() == "timeseries"
    if label is not None and (series or not levelled):
        repeated = Rows(contents).repeats([label, time], keep="last")
        repeated = repeated & (contents.variables[label].data != "")
        drop_rows(
            contents, dim, repeated, "that a later one from that station and time replaces", report
        )
    if label is not None and series:
        arrange(contents, dim, [time, label], [], report)
        if label in contents.sizes and STATION not in contents.variables:
            contents.rename(label, STATION)


def drop_impossible(contents: Contents, dim: str, report: Report) -> None:
    """Drop the reports along `dim` that cannot be placed, and mask impossible pressures."""
    for role, limit in LIMITS.items():
        for name in contents.with_role(role)[:1]:
            variable = contents.variables[name]
            if variable.dims != (dim,):
                continue
            if limit and (label := station_label(contents, (dim,))):
                variable = contents.variables[name] = _filled(variable, contents.variables[label])
            kind = "position" if limit else "time"
            drop_rows(contents, dim, pd.isna(variable.data), f"with no {kind}", report)
            if limit and variable.dtype.kind in "fiu":
                beyond = np.abs(contents.variables[name].data) > limit
                drop_rows(contents, dim, beyond, "with an impossible position", report)
    for name, variable in contents.data.items():
        units = str(variable.attrs.get("units"))
        unit = parse_units(units) if variable.dtype.kind == "f" else None
        if unit is not None and unit.is_convertible("Pa") and np.isfinite(variable.data).sum() > 20:
            pressure = convert(variable.data, units, "hPa", name)
            low, high = np.nanpercentile(pressure, [5, 95])
            wrong = ((pressure < 300) | (pressure > 1200)) & (low > 850) & (high < 1100)
            report.masked[name]["impossible as a surface pressure"] += int(wrong.sum())
            variable.data[wrong] = np.nan


def _filled(position: xr.Variable, stations: xr.Variable) -> xr.Variable:
    """A station that never moves is where its other reports say."""
    if position.dtype.kind != "f" or not np.isnan(position.data).any():
        return position
    by_station = pd.Series(position.data).groupby(stations.data)
    fixed = (by_station.transform("nunique") == 1) & (stations.data != "")
    values = np.where(fixed, by_station.transform("first"), position.data)
    return new_variable(position.dims, values.astype(position.dtype), position.attrs)


def _flatten_ragged(contents: Contents) -> None:
    """Repeat what a ragged file says of each station for each of that station's reports."""
    for name in list(contents.variables):
        variable = contents.variables[name]
        if "sample_dimension" in variable.attrs:
            instance, dim = str(variable.dims[0]), str(variable.attrs["sample_dimension"])
            owners = np.repeat(np.arange(variable.size), np.nan_to_num(variable.data).astype(int))
        elif "instance_dimension" in variable.attrs:
            instance, dim = str(variable.attrs["instance_dimension"]), str(variable.dims[0])
            owners = np.nan_to_num(variable.data).astype(int)
        else:
            continue
        sizes = contents.sizes
        if len(owners) > sizes.get(dim, 0) or owners.max(initial=0) >= sizes.get(
            instance, math.inf
        ):
            raise DataError(f"{name!r} in {contents.path} does not fit the reports that it counts.")
        contents.drop(name)
        contents.take(dim, slice(len(owners)))
        contents.take(instance, owners)
        for other in contents.variables.values():
            other.dims = tuple(dim if own == instance else own for own in other.dims)


def _flatten_padded(contents: Contents) -> None:
    """A time for each station and step becomes one list of reports."""
    times = [contents.variables[name] for name in contents.with_role("time")]
    if "featureType" not in contents.attrs or len(times) != 1 or times[0].ndim != 2:
        return
    sizes, used = dict(times[0].sizes), ~pd.isna(times[0].data)
    for name, variable in contents.variables.items():
        if sizes.keys() & set(variable.dims):
            rest = {dim: size for dim, size in variable.sizes.items() if dim not in sizes}
            values = variable.set_dims(sizes | rest).data[used]
            contents.variables[name] = new_variable([ROW, *rest], values, variable.attrs)
    contents.drop(ROW)
