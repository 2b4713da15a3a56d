"""One time from a table's columns: year, month and day, or a date and a time of day."""

import re
from typing import Any

import numpy as np
import pandas as pd

from mizzle.errors import DataError
from mizzle.io.arranging.points import ROW
from mizzle.io.calendars import dates_from_parts
from mizzle.io.contents import Contents, new_variable
from mizzle.io.times import holds_dates

YEAR = re.compile("year|yr|yyyy|yy", re.IGNORECASE)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# Each part's name in full, its short names, and its largest value. "mm" may be rain, too.
_PARTS = {
    "year": ("yr|yyyy|yy", np.inf),
    "month": ("mon?|mm", 12),
    "day": ("dy|dd", 31),
    "doy": ("day.?of.?year", 366),
    "hour": ("hr|hh", 24),
    "minute": ("mm|mn", 59),
}


def with_month_numbers(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """`table` with months as numbers. A column for each month becomes one series, `name`."""
    months = [column for column in table.columns if column[:3].lower() in _MONTHS]
    years = list(filter(YEAR.fullmatch, table.columns))
    if years and tuple(column[:3].lower() for column in months) == _MONTHS:
        labels = [*years, *table.drop(columns=months).select_dtypes(exclude="number")]
        table = table.melt(labels, months, var_name="month", value_name=name)
    numbers = {month: index for index, month in enumerate(_MONTHS, 1)}
    for column in table.select_dtypes(exclude=["number", "bool", "datetime"]).columns:
        if re.fullmatch(f"month|{_PARTS['month'][0]}", column, re.IGNORECASE):
            named = table[column].astype(str).str[:3].str.lower().map(numbers)
            table = table.assign(**{column: named}) if named.notna().all() else table
    return table


def find_parts(table: pd.DataFrame) -> dict[str, str]:
    """The column that holds each part of a date."""
    parts: dict[str, str] = {}
    for name in table.select_dtypes("number").columns:
        for part, (short, largest) in _PARTS.items():
            if part in parts or (part == "minute" and "hour" not in parts):
                continue
            abbreviated = re.fullmatch(short, name, re.IGNORECASE)
            if name.lower() == part or (abbreviated and _counts_up_to(table[name], largest)):
                parts[part] = name
                break
    return parts


def assemble_time(contents: Contents, parts: dict[str, str], calendar: str) -> None:
    variables = contents.variables
    dated = [name for name, variable in variables.items() if holds_dates(variable)]
    if dated:
        stated = [name for name in dated if variables[name].attrs.get("standard_name") == "time"]
        name = next(iter([*stated, *(n for n in dated if contents.role(n) == "time"), *dated]))
        dates, used = _with_time_of_day(contents, name, parts)
    elif "year" in parts and parts.keys() & {"month", "doy"}:
        dates, used = _from_parts(contents, parts, calendar), list(parts.values())
    else:
        for name in variables:
            if name.lower() in ("date", "datetime") or _may_be_serial(name, contents):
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


def _may_be_serial(name: str, contents: Contents) -> bool:
    """Whether a time with no units has only a spreadsheet's numbers for the years 1950 to 2050."""
    variable = contents.variables[name]
    if (
        contents.role(name) != "time"
        or "units" in variable.attrs
        or variable.dtype.kind not in "fi"
    ):
        return False
    return not ((variable.data < 18264) | (variable.data > 55153)).any()


def _counts_up_to(column: "pd.Series[Any]", largest: float) -> bool:
    known = column.dropna()
    return bool(((known % 1 == 0) & (known >= 0) & (known <= largest)).all())


def _with_time_of_day(
    contents: Contents, name: str, parts: dict[str, str]
) -> tuple[Any, list[str]]:
    """The dates in column `name` plus any clock in other columns, and the columns used."""
    variables, dates = contents.variables, contents.variables[name].data
    if dates.dtype.kind != "M" or (dates > dates.astype("datetime64[D]")).any():
        return dates, [name]
    numeric = [n for n, v in variables.items() if n.lower() == "time" and v.dtype.kind in "fiu"]
    if "hour" in parts or (numeric and "units" not in variables[numeric[0]].attrs):
        clock = {"hour": parts.get("hour") or numeric[0]} | parts
        offsets = pd.to_timedelta(_seconds_of_day(contents, clock), "s").to_numpy()
        return dates + offsets, [name, *(clock[p] for p in ("hour", "minute") if p in clock)]
    for other, variable in variables.items():
        if variable.dtype.kind == "U" and re.match("time|hour", other, re.IGNORECASE):
            pattern = r"(?i)^(\d\d?):(\d\d)(?::(\d\d(?:\.\d*)?))?\s*(?:([ap])m|Z|UTC)?$"
            fields = pd.Series(variable.data).str.extract(pattern)
            hours, minutes, seconds = (fields[i].astype(float) for i in range(3))
            hours = hours.mask(fields[3].notna(), hours % 12 + 12 * fields[3].isin(["p", "P"]))
            if hours.notna().any():
                offsets = pd.to_timedelta(3600 * hours + 60 * minutes + seconds.fillna(0), "s")
                return dates + offsets.to_numpy(), [name, other]
    return dates, [name]


def _seconds_of_day(contents: Contents, parts: dict[str, str]) -> Any:
    hours = contents.variables[parts["hour"]].data
    minutes = contents.variables[parts["minute"]].data if "minute" in parts else 0
    # Loggers write half past one as 130.
    if (
        "minute" not in parts
        and np.nanmax(hours) > 24
        and (np.nanmax(hours) >= 100 or not (hours % 5).any())
    ):
        hours, minutes = np.divmod(hours, 100)
    wrong = (hours < 0) | (minutes < 0) | (minutes >= 60) | (60 * hours + minutes > 24 * 60)
    if wrong.any():
        raise DataError(
            f"Column {parts['hour']!r} of {contents.path} gives no time of day where it holds "
            f"{contents.variables[parts['hour']].data[wrong][0]}. Write it as 13.5 or 1330."
        )
    return 3600.0 * hours + 60.0 * minutes


def _from_parts(contents: Contents, parts: dict[str, str], calendar: str) -> Any:
    values = {part: contents.variables[name].data for part, name in parts.items()}
    try:
        for part, column in values.items():
            if np.isnan(column).any():
                raise ValueError(f"some rows have no {part}")
        if parts["year"].lower() == "yy" and values["year"].max() < 100:
            raise ValueError("the years are not written in full")
        seconds = _seconds_of_day(contents, parts) if "hour" in parts else 0.0
        if "doy" in values and not {"month", "day"} <= values.keys():
            starts, ends = (dates_from_parts(values["year"] + n, 1, 1, 0, calendar) for n in (0, 1))
            dates = dates_from_parts(
                values["year"], 1, 1, seconds + 86400.0 * (values["doy"] - 1), calendar
            )
            lengths = (ends - starts).astype("timedelta64[D]").astype(int)
            if (wrong := (values["doy"] < 1) | (values["doy"] >= lengths + 1)).any():
                raise ValueError(f"{values['year'][wrong][0]} has no day {values['doy'][wrong][0]}")
            return dates
        day = values.get("day", 1)
        return dates_from_parts(values["year"], values["month"], day, seconds, calendar)
    except DataError:
        raise
    except ValueError as error:
        raise DataError(
            f"The columns {', '.join(parts.values())} of {contents.path} give no dates: {error}. "
            "Correct them, or state the calendar."
        ) from None
