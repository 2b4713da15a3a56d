"""Finding the time of a file's data, and making it an axis."""

import datetime
import re

import numpy as np
import pandas as pd

from mizzle.errors import DataError
from mizzle.io.arranging.points import report_dimension, report_time, station_label
from mizzle.io.contents import Contents, new_variable
from mizzle.io.lazy import is_lazy
from mizzle.io.options import Options
from mizzle.io.report import Report
from mizzle.io.times import claims_time, holds_dates, is_time

_FIELD_WIDTHS = {"Y": r"\d{4}", "j": r"\d{3}", "b": r"[A-Za-z]{3}"}


def settle_time(contents: Contents, options: Options, report: Report) -> None:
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
    if holds_dates(axis) and time != "time" and "time" not in contents.sizes:
        if "time" in contents.variables:  # The start of a forecast, as GRIB converters name it.
            contents.rename("time", "reference_time")
        contents.rename(time, time := "time")
    # Many files repeat a position that never changes at every time.
    for name in contents.coordinates:
        variable = contents.variables[name]
        if variable.dims[:1] == (time,) and contents.role(name) in (
            "latitude",
            "longitude",
            "level",
        ):
            values = variable.data
            if values.size and (values == values[0]).all():
                contents.variables[name] = new_variable(
                    variable.dims[1:], values[0], variable.attrs
                )


def _promote_time(contents: Contents) -> None:
    """Make an axis of a time that runs along another dimension, or of a file's one time."""
    variables = contents.variables
    if (dim := report_dimension(contents)) is not None:
        name = str(report_time(contents))
        placed = [n for n in contents.coordinates if variables[n].dims == (dim,) and n != name]
        if not any(
            contents.role(n) not in (None, "time") or n == station_label(contents, (dim,))
            for n in placed
        ):
            for variable in variables.values():
                variable.dims = tuple(name if own == dim else own for own in variable.dims)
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


def sort_by_time(contents: Contents, report: Report) -> None:
    if (time := contents.time) is None:
        return
    labels = contents.variables[time].data
    index = pd.Index(labels)
    if not index.is_monotonic_increasing:
        contents.take(time, np.argsort(labels, kind="stable"))
    if not index.is_unique and not _drop_exact_repeats(contents, time, report):
        advice = f" State its start and step, as in units = {{{time} = 'months since 1989-01'}}."
        report.note(
            f"{time!r} repeats the value {index[index.duplicated()][0]}, so it cannot be matched "
            "with a model's times." + advice * (index.nunique() == 1)
        )


def _drop_exact_repeats(contents: Contents, time: str, report: Report) -> bool:
    """Files that were joined by hand often overlap. Says whether that was all."""
    labels = contents.variables[time].data
    repeats = np.flatnonzero(labels[1:] == labels[:-1])
    along = [variable for variable in contents.data.values() if time in variable.dims]
    if len(repeats) == len(labels) - 1 or any(map(is_lazy, along)):
        return False
    if not all(own.isel({time: repeats}).equals(own.isel({time: repeats + 1})) for own in along):
        return False
    report.dropped["that repeat another exactly"] += len(repeats)
    contents.take(time, np.delete(np.arange(len(labels)), repeats))
    return True
