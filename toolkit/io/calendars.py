"""Dates from the numbers and text that files hold, in every CF calendar."""

import datetime
import functools
import re
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from mizzle.errors import DataError

STANDARD = ("standard", "gregorian", "proleptic_gregorian")
GREGORIAN_START = 1583

_SINCE = re.compile(r"\s*(\w+)\s+(?:since|after)\s+(\S.*?)\s*", re.IGNORECASE)
_ORIGIN = re.compile(
    r"(-?\d{1,4})(?:[-/ ](\d\d?)(?:[-/ ](\d\d?))?)?"
    r"(?:[T _]+(\d\d?)(?::(\d\d?)(?::(\d\d?(?:\.\d*)?))?)?)?"
    r"\s*(?:Z|UTC|GMT)?\s*(?:([-+]?)(\d\d?):?(\d\d)?)?",
    re.IGNORECASE,
)
_MICROSECONDS = {
    **dict.fromkeys(("nanosecond", "ns"), 1e-3),
    **dict.fromkeys(("microsecond", "us"), 1),
    **dict.fromkeys(("millisecond", "msec", "ms"), 10**3),
    **dict.fromkeys(("second", "sec", "s"), 10**6),
    **dict.fromkeys(("minute", "min"), 60 * 10**6),
    **dict.fromkeys(("hour", "hr", "h"), 3600 * 10**6),
    **dict.fromkeys(("day", "d"), 86400 * 10**6),
    "week": 7 * 86400 * 10**6,
    "common_year": 365 * 86400 * 10**6,
}
_CALENDARS = {"360": "360_day", "365": "noleap", "366": "all_leap", "no_leap": "noleap"}
_MONTHS = {"month": 1, "mon": 1, "year": 12, "yr": 12}
_DIGITS = {"yyyymm": 6, "yyyymmdd": 8, "day as %y%m%d.%f": 8, "yyyymmddhh": 10, "yyyymmddhhmm": 12}
_DIGITS |= {"yyyymmddhhmmss": 14, "month as %y%m.%f": 6}


def is_dated(units: object) -> bool:
    """Whether numbers in `units` stand for dates."""
    text = str(units)
    return text.lower() in _DIGITS or _SINCE.fullmatch(text) is not None


def digit_units(values: NDArray[Any]) -> str | None:
    """The units of numbers that all read as dates, such as 202401 or 20240131."""
    known = values[values == values]
    if not known.size or (known % 1 != 0).any():
        return None
    for units in ("yyyymm", "yyyymmdd", "yyyymmddhh", "yyyymmddhhmm", "yyyymmddhhmmss"):
        year, month, day, hour, *_ = _split_digits(known, _DIGITS[units])
        plausible = (year >= 1600) & (year <= 2400) & (month >= 1) & (month <= 12)
        if (plausible & (day >= 1) & (day <= 31) & (hour <= 24)).all():
            return units
    return None


def decode_times(values: NDArray[Any], units: str, calendar: str, what: str) -> NDArray[Any]:
    """`values` as datetime64 where the calendar allows, and otherwise as cftime's dates."""
    calendar = calendar.strip().lower() or "standard"
    calendar = _CALENDARS.get(calendar.removesuffix("s"), calendar.removesuffix("s"))
    # xarray writes a missing date as the least integer.
    known = np.asarray((values == values) & (values != np.iinfo(np.int64).min))
    numbers = values[known]
    try:
        if units.lower() in _DIGITS:
            year, month, day, hour, minute, second = _split_digits(numbers, _DIGITS[units.lower()])
            fraction = numbers % 1 * (_DIGITS[units.lower()] == 8)
            seconds = np.round(3600 * hour + 60 * minute + second + 86400 * fraction)
            dates = dates_from_parts(year, month, day, seconds, calendar)
        else:
            dates = _count_from_origin(numbers, units, calendar)
    except (ValueError, OverflowError) as error:
        raise DataError(
            f"{what} has units {units!r} and calendar {calendar!r}, which give no dates: {error}. "
            "State the right units, as in 'days since 2000-01-01', or the calendar."
        ) from None
    result = np.full(values.shape, np.nan if dates.dtype.kind == "O" else "NaT", dates.dtype)
    result[known] = dates
    return result


def dates_from_parts(year: Any, month: Any, day: Any, seconds: Any, calendar: str) -> NDArray[Any]:
    """Dates from arrays of whole years, months and days. ValueError if there is no such day."""
    year, month, day = (np.asarray(part).astype(np.int64) for part in (year, month, day))
    offsets = np.round(np.asarray(seconds) * 1e6).astype("timedelta64[us]")
    if not _fits_numpy(calendar, year.min(initial=GREGORIAN_START)):
        parts = zip(
            *(x.tolist() for x in np.broadcast_arrays(year, month, day, offsets)), strict=True
        )
        return np.array([_date(*ymd, calendar=calendar) + offset for *ymd, offset in parts], object)
    months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    if (wrong := (days.astype("datetime64[M]") != months) | (month < 1) | (month > 12)).any():
        first = (int(np.broadcast_to(x, wrong.shape)[wrong][0]) for x in (year, month, day))
        raise ValueError("there is no day {}-{:02}-{:02}".format(*first))
    return np.asarray(days + offsets)


def as_cftime(dates: NDArray[Any], calendar: str) -> NDArray[Any]:
    """datetime64 as cftime's dates."""
    moments = dates.astype("datetime64[us]").ravel().tolist()
    converted = [_date(*x.timetuple()[:6], x.microsecond, calendar=calendar) for x in moments]
    return np.array(converted, object).reshape(dates.shape)


def _count_from_origin(numbers: NDArray[Any], units: str, calendar: str) -> NDArray[Any]:
    since = _SINCE.fullmatch(units)
    origin = since and _ORIGIN.fullmatch(since[2])
    if not since or not origin:
        raise ValueError("the date after 'since' is not written as year-month-day")
    step = since[1].lower()
    step = step if step in _MICROSECONDS else step.removesuffix("s")
    year, month, day = (int(part or 1) for part in origin.groups()[:3])
    # Climatologies count from a year 0 that the standard calendar lacks.
    calendar = STANDARD[2] if year == 0 and calendar in STANDARD else calendar
    hour, minute, second = (float(part or 0) for part in origin.groups()[3:6])
    zone = (3600 * int(origin[8] or 0) + 60 * int(origin[9] or 0)) * (-1 if origin[7] == "-" else 1)
    seconds = 3600 * hour + 60 * minute + second - zone
    if step in _MONTHS:
        months = numbers.astype(np.float64) * _MONTHS[step]
        return _add_months(months, 12 * year + month - 1, day, seconds, calendar)
    if step not in _MICROSECONDS:
        raise ValueError(f"{since[1]!r} is not a unit of time")
    start = _date(year, month, day, calendar=calendar) + datetime.timedelta(seconds=seconds)
    offsets = _microseconds(numbers, _MICROSECONDS[step]).astype("timedelta64[us]")
    if offsets.size and calendar in STANDARD:
        # The origin may lie before the Gregorian calendar, as in "hours since 1-1-1".
        first = start + offsets.min().item()
        if _fits_numpy(calendar, first.year):
            return np.asarray(np.datetime64(first.isoformat(), "us") + (offsets - offsets.min()))
    if calendar in STANDARD and not offsets.size:
        return np.array([], "datetime64[us]")
    return np.array([start + offset for offset in offsets.tolist()], object)


def _add_months(
    months: NDArray[np.float64], origin: int, day: int, seconds: float, calendar: str
) -> NDArray[Any]:
    """Calendar months, as such files mean, where UDUNITS would count 30.44 days for each."""
    months = np.where(np.abs(months - months.round()) < 2e-3, months.round(), months)
    whole = np.floor(months).astype(np.int64) + origin
    starts, ends = np.split(
        dates_from_parts(
            (both := np.append(whole, whole + 1)) // 12, both % 12 + 1, 1, 0, calendar
        ),
        2,
    )
    lengths = (ends - starts).astype("timedelta64[s]").astype(np.float64)
    within = np.minimum(86400 * (day - 1), lengths - 86400) + seconds + months % 1 * lengths
    offsets = within.round().astype("timedelta64[s]")
    return np.asarray(starts + (offsets.astype(object) if starts.dtype.kind == "O" else offsets))


def _microseconds(numbers: NDArray[Any], step: float) -> NDArray[np.int64]:
    largest = float(np.abs(numbers).max(initial=0)) * step
    if largest > 2.0**62:
        raise ValueError(f"{np.abs(numbers).max():g} is too large")
    if numbers.dtype.kind != "f":
        whole = numbers.astype(np.int64)
        return whole * int(step) if step >= 1 else whole // round(1 / step)
    exact = numbers.astype(np.float64) * step
    # Floats cannot hold a 24th of a day. Take the roundest times that they could stand for.
    error = max(float(np.finfo(numbers.dtype).eps) * largest, 1e-9 * step)
    for tick in (3600e6, 600e6, 60e6, 1e6, 1e3):
        rounded = np.round(exact / tick) * tick
        if (np.abs(rounded - exact) <= min(error, tick / 4)).all():
            return rounded.astype(np.int64)
    return np.round(exact).astype(np.int64)


def _split_digits(numbers: NDArray[Any], digits: int) -> list[NDArray[np.int64]]:
    full = numbers.astype(np.int64) * 10 ** (14 - digits) + (10**6 if digits == 6 else 0)
    return [full // 10**10, *(full // 10**power % 100 for power in (8, 6, 4, 2, 0))]


def _fits_numpy(calendar: str, year: int) -> bool:
    return calendar in STANDARD and year >= (1 if calendar == STANDARD[2] else GREGORIAN_START)


def _date(*parts: int, calendar: str) -> Any:
    return _date_type(calendar)(*parts)


@functools.cache
def _date_type(calendar: str) -> Any:
    """xarray knows cftime's dates only by their subclasses."""
    import cftime

    return type(cftime.num2date(0, "days since 2000-01-01", cast(Any, calendar)))
