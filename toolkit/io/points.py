"""Reports at points: dropping the impossible ones, and arranging the rest by their labels."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mizzle.errors import DataError
from mizzle.io.contents import Contents, new_variable
from mizzle.io.report import Report
from mizzle.io.roles import STATION_NAME
from mizzle.io.times import holds_dates
from mizzle.io.units import convert, parse_units

ROW = "obs"
STATION = "station"
# Rows become an array only if it is small, or at least this part of it is filled.
LEAST_FILLED = 0.05
SMALL_ARRAY = 10_000

_REMARK = re.compile(r"remark|comment|note|flag|source|status", re.IGNORECASE)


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
    times = [contents.variables[name] for name in contents.with_role("time")]
    return next((str(time.dims[0]) for time in times if time.ndim == 1), None)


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
    time = contents.with_role("time")[0]
    levelled = any(contents.role(n) == "level" and not n.startswith("elev") for n in along)
    series = str(contents.attrs.get("featureType", "")).lower() == "timeseries"
    if label is not None and (series or not levelled):
        repeated = _frame(contents, [label, time]).duplicated(keep="last").to_numpy()
        repeated = repeated & (contents.variables[label].data != "")
        _drop(
            contents, dim, repeated, "that a later one from that station and time replaces", report
        )
    if label is not None and series:
        arrange(contents, dim, [time, label], [], report)
        if label in contents.sizes and STATION not in contents.variables:
            contents.rename(label, STATION)


def drop_impossible(contents: Contents, dim: str, report: Report) -> None:
    """Drop the reports along `dim` that cannot be placed, and mask impossible pressures."""
    for role, limit in (("time", None), ("latitude", 90), ("longitude", 360)):
        for name in contents.with_role(role)[:1]:  # type: ignore[arg-type]
            variable = contents.variables[name]
            if variable.dims != (dim,):
                continue
            kind = "position" if limit else "time"
            _drop(contents, dim, pd.isna(variable.data), f"with no {kind}", report)
            if limit and variable.dtype.kind in "fiu":
                beyond = np.abs(contents.variables[name].data) > limit
                _drop(contents, dim, beyond, "with an impossible position", report)
    for name, variable in contents.data.items():
        units = str(variable.attrs.get("units"))
        unit = parse_units(units) if variable.dtype.kind == "f" else None
        if unit is not None and unit.is_convertible("Pa") and np.isfinite(variable.data).sum() > 20:
            pressure = convert(variable.data, units, "hPa", name)
            low, high = np.nanpercentile(pressure, [5, 95])
            wrong = ((pressure < 300) | (pressure > 1200)) & (low > 850) & (high < 1100)
            report.masked[name]["impossible as a surface pressure"] += int(wrong.sum())
            variable.data[wrong] = np.nan


def arrange(
    contents: Contents,
    dim: str,
    keys: Sequence[str],
    spare: Sequence[str],
    report: Report,
    ignored: Sequence[str] = (),
) -> None:
    """Replace `dim` with a dimension for each of `keys`, or for the labels that tell rows apart.

    `spare` are data that may turn out to be labels. Rows that fill no array keep `dim`.
    """
    labels = [
        n for n, v in contents.variables.items() if v.dims == (dim,) and n in contents.coordinates
    ]
    keys = list(keys) or _find_keys(contents, [n for n in labels if n not in ignored], spare)
    if not keys:
        return
    contents.coordinates |= set(keys)
    frame = _frame(contents, keys)
    if (repeated := frame.duplicated()).any() or frame.isna().any(axis=None):
        example = ", ".join(f"{k} = {v}" for k, v in frame.iloc[repeated.argmax()].items())
        cause = (
            f"more than one row for {example}"
            if repeated.any()
            else f"rows with no {' or '.join(keys)}"
        )
        if not contents.with_role("latitude"):
            report.note(
                f"{contents.path} has {cause}, so its rows stay a list along {dim!r}. State the "
                "columns that tell them apart in `coordinates`."
            )
        return
    axes = {key: pd.factorize(frame[key], sort=True) for key in keys}
    spatial = [key for key in keys if contents.role(key) in ("latitude", "longitude", "x", "y")]
    if len(spatial) == 2:
        places = pd.factorize(axes[spatial[0]][0] * len(frame) + axes[spatial[1]][0], sort=True)
        if len(places[1]) <= 0.5 * math.prod(len(axes[key][1]) for key in spatial):
            axes = {key: axis for key, axis in axes.items() if key not in spatial}
            axes[STATION] = places
    size = math.prod(len(values) for _, values in axes.values())
    sparse = len(frame) < LEAST_FILLED * size and size > SMALL_ARRAY
    # Reports that share no time and no place come from a moving platform.
    moving = (
        len(axes) > 1 and len(frame) > 2 and sum(len(v) == len(frame) for _, v in axes.values()) > 1
    )
    if not sparse and not moving:
        _scatter(
            contents, dim, {key: (codes, len(values)) for key, (codes, values) in axes.items()}
        )


def _find_keys(contents: Contents, labels: list[str], spare: Sequence[str]) -> list[str]:
    times = [
        n for n in labels if contents.role(n) == "time" or re.fullmatch("year|yr|yyyy", n, re.I)
    ]
    times.sort(key=lambda name: not holds_dates(contents.variables[name]))
    places = [name for name in labels if contents.role(name) in ("latitude", "longitude")]
    others = [name for name in labels if name not in (*times, *places) and not _REMARK.search(name)]
    others.sort(key=lambda name: not STATION_NAME.fullmatch(name))
    # Columns x, y and z are a state, unless they are needed to tell the rows of one time apart.
    spare = spare if len(spare) < len(contents.data) and (times or places or others) else ()
    groups = [[name] for name in (*times[:1], *others)] + [places]
    groups += [[name] for name in spare if contents.role(name) not in ("x", "y")]
    groups += [[name for name in spare if contents.role(name) in ("x", "y")]]
    frame = _frame(contents, [name for group in groups for name in group])

    def distinct(names: list[str]) -> int:
        return len(frame[names].drop_duplicates()) if names else 0

    keys: list[list[str]] = []
    for group in groups:
        flat = [name for key in keys for name in key]
        if distinct(flat) < len(frame) and distinct(flat + group) > distinct(flat):
            keys.append(group)
    for group in keys[len(times[:1]) :]:
        rest = [name for key in keys if key is not group for name in key]
        if distinct(rest) == len(frame):
            keys.remove(group)
    return [name for key in keys for name in key]


def _scatter(contents: Contents, dim: str, axes: dict[str, tuple[NDArray[np.intp], int]]) -> None:
    for name, variable in contents.variables.items():
        if dim not in variable.dims:
            continue
        values = np.moveaxis(variable.data, variable.dims.index(dim), 0)
        rest = [other for other in variable.dims if other != dim]
        # A label that follows one key, as a station's height does, lies along that key alone.
        options = (
            [[name]]
            if name in axes
            else [[], *([key] for key in axes)] * (name in contents.coordinates)
        )
        for keys in (*options, list(axes)):
            where = tuple(axes[key][0] for key in keys)
            shape = [axes[key][1] for key in keys]
            result = blank((*shape, *values.shape[1:]), values, gaps=math.prod(shape) > len(values))
            result[where or ...] = values if keys else values[0]
            back = result[where] if keys else result
            if (
                len(keys) == len(axes)
                or ((back == values) | (pd.isna(back) & pd.isna(values))).all()
            ):
                break
        contents.variables[name] = new_variable([*keys, *rest], result, variable.attrs)


def blank(shape: Sequence[int], like: NDArray[Any], *, gaps: bool) -> NDArray[Any]:
    """An array for values `like` these. With `gaps` it starts as missing."""
    if not gaps:
        return np.empty(shape, like.dtype)
    if like.dtype.kind in "iub":
        return np.full(shape, np.nan)
    return np.full(
        shape, {"U": "", "M": "NaT", "m": "NaT"}.get(like.dtype.kind, np.nan), like.dtype
    )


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


def _frame(contents: Contents, names: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame({name: contents.variables[name].data for name in names})


def _drop(contents: Contents, dim: str, unwanted: Any, reason: str, report: Report) -> None:
    if unwanted.all():
        raise DataError(f"{contents.path} has only reports {reason}. Check its coordinates' units.")
    if unwanted.any():
        report.dropped[reason] += int(unwanted.sum())
        contents.take(dim, ~unwanted)
