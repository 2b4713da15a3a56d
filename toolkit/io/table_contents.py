"""A table of observations as labelled arrays."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mizzle.errors import DataError
from mizzle.io.calendars import dates_from_parts
from mizzle.io.contents import Contents, new_variable
from mizzle.io.decoding import Decoder
from mizzle.io.flags import apply_flags, find_flags
from mizzle.io.options import Options
from mizzle.io.points import ROW, arrange, drop_impossible
from mizzle.io.report import Report
from mizzle.io.roles import STATION_NAME, role_of
from mizzle.io.tables import parse_table
from mizzle.io.times import holds_dates

_PARTS = {
    "year": "year|yr|yyyy",
    "month": "month|mon?|mm",
    "day": "day|dy|dd",
    "doy": "doy|day.?of.?year",
    "hour": "hour|hr|hh",
    "minute": "minute",
}
_MONTH_NAMES = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_COUNTERS = re.compile("member|realization|ensemble|run|layer|step|k|index", re.IGNORECASE)


def read_table_contents(path: Path, options: Options, report: Report) -> Contents:
    """The table at `path`, with a dimension for each column that is needed to tell rows apart."""
    words = [code for codes in options.missing.values() for code in codes if isinstance(code, str)]
    table, units = parse_table(path, options, words)
    table = _stack_months(
        table[[name for name in table if table[name].notna().any() or options.variables]], options
    )
    report.names |= dict.fromkeys(table)
    options = options.spelt_as(list(table))
    decoder = Decoder(path, options, report)
    attributes = {name: {"units": units[name]} if name in units else {} for name in table}
    flags = find_flags(attributes, options.good_flags)
    contents = Contents(path, {}, set(), {})
    for name, attrs in attributes.items():
        decoder.state(name, attrs)
        values = _as_array(table[name])
        is_label = values.dtype.kind not in "fiub" or _part(name) is not None
        is_label = is_label or role_of(name, attrs) in ("time", "latitude", "longitude")
        is_label = is_label or name in options.coordinates
        is_data = not is_label and name not in flags
        contents.variables[name] = decoder.decode(name, (ROW,), values, attrs, is_data=is_data)
        contents.coordinates |= (
            {name} if is_label or holds_dates(contents.variables[name]) else set()
        )
    apply_flags(contents, flags, options, report)
    _assemble_time(contents, options)
    stated = [name for name in contents.variables if name in options.coordinates]
    wanted = [name for name in contents.data if name in (options.variables or ())]
    spare = [
        n for n in contents.data if n not in wanted and (contents.role(n) or _COUNTERS.fullmatch(n))
    ]
    drop_impossible(contents, ROW, report)
    arrange(contents, ROW, stated, spare, report, ignored=list(flags))
    for name in contents.data.keys() - wanted if options.variables else ():
        contents.drop(name)
    for name in list(contents.coordinates):
        if (
            contents.role(name) or _part(name) or STATION_NAME.fullmatch(name)
        ) and name.lower() not in contents.variables:
            contents.rename(name, name.lower())
    return contents


def _as_array(column: "pd.Series[Any]") -> Any:
    if isinstance(column.dtype, pd.StringDtype) or pd.api.types.infer_dtype(column) == "string":
        return column.fillna("").to_numpy(dtype=str)
    return column.to_numpy(copy=True)


def _part(name: str) -> str | None:
    return next((part for part, names in _PARTS.items() if re.fullmatch(names, name, re.I)), None)


def _stack_months(table: pd.DataFrame, options: Options) -> pd.DataFrame:
    """A table with a row for each year and a column for each month, as one series."""
    months = [name for name in table if name[:3].lower() in _MONTH_NAMES]
    years = [name for name in table if _part(name) == "year"]
    if [name[:3].lower() for name in months] != _MONTH_NAMES or not years:
        return table
    labels = [*years, *table.drop(columns=months).select_dtypes(exclude="number")]
    name = options.variables[0] if options.variables else "value"
    return table.melt(labels, months, var_name="month", value_name=name)


def _assemble_time(contents: Contents, options: Options) -> None:
    """One `time` from the columns that hold its parts: year, month and day, or date and hour."""
    variables = contents.variables
    parts = {part: name for name in variables if (part := _part(name))}
    dated = [name for name, variable in variables.items() if holds_dates(variable)]
    if dated:
        dated.sort(
            key=lambda name: (
                variables[name].attrs.get("standard_name") != "time",
                contents.role(name) != "time",
            )
        )
        dates, used = variables[dated[0]].data, [dated[0]]
        clocks = [n for n in variables if contents.role(n) == "time" or n == parts.get("hour")]
        for name in [name for name in clocks if name not in dated][:1]:
            offsets = _time_of_day(name, contents)
            if (
                offsets is not None
                and dates.dtype.kind == "M"
                and (dates == dates.astype("datetime64[D]")).all()
            ):
                dates, used = dates + offsets, [*used, name]
    elif "year" in parts and parts.keys() & {"month", "doy"}:
        dates, used = _from_parts(contents, parts, options), list(parts.values())
    else:
        for name in variables:
            if name.lower() in ("date", "datetime"):
                raise DataError(
                    f"Column {name!r} of {contents.path} holds {variables[name].data[0]}, which is "
                    "not a date. State its date_format or units. A spreadsheet counts dates in "
                    f"units = {{{name} = 'days since 1899-12-30'}}."
                )
        return
    for name in used:
        contents.drop(name)
    if "time" in variables:
        contents.rename("time", "time_column")
    contents.variables = {"time": new_variable((ROW,), dates), **contents.variables}
    contents.coordinates.add("time")


def _time_of_day(name: str, contents: Contents) -> Any:
    values = contents.variables[name].data
    if values.dtype.kind in "fiu":
        return pd.to_timedelta(values, "h").to_numpy() if _part(name) == "hour" else None
    clock = pd.to_datetime(pd.Series(values), format="mixed", errors="coerce")
    return (clock - clock.dt.normalize()).to_numpy() if clock.notna().any() else None


def _from_parts(contents: Contents, parts: dict[str, str], options: Options) -> Any:
    values = {part: contents.variables[name].data for part, name in parts.items()}
    if "month" in values and values["month"].dtype.kind == "U":
        numbers = {name: index for index, name in enumerate(_MONTH_NAMES, 1)}
        values["month"] = np.array([numbers.get(x[:3].lower(), np.nan) for x in values["month"]])
    try:
        for part, column in values.items():
            if column.dtype.kind not in "fiu" or np.isnan(column).any():
                raise ValueError(f"some rows have no {part}")
        seconds = 3600.0 * values.get("hour", 0) + 60.0 * values.get("minute", 0)
        if "month" not in values or ("doy" in values and "day" not in values):
            seconds, values["month"] = seconds + 86400.0 * (values["doy"] - 1), 1
        calendar = options.calendar or "standard"
        return dates_from_parts(
            values["year"], values["month"], values.get("day", 1), seconds, calendar
        )
    except ValueError as error:
        raise DataError(
            f"The columns {', '.join(parts.values())} of {contents.path} give no dates: {error}. "
            "Correct them, or state the calendar."
        ) from None
