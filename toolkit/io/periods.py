"""Times of any calendar as plain numbers, and the years, months and days that they fall in."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mizzle.io.calendars import STANDARD, dates_from_parts, decode_times, is_dated
from mizzle.io.roles import YEAR_NAME

DAY = 86400.0
# A year on an axis that counts years, whose twelve months are equal.
YEARS, YEAR = "years", 360 * DAY
MONTHS_IN = {"year": 12, "season": 3, "month": 1}
_DAYS_IN = {"year": (355, 370), "month": (27.5, 31.5), "day": (0.999, 1.001)}

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


def counts_years(name: object, attrs: Mapping[Any, Any]) -> bool:
    return any(YEAR_NAME.fullmatch(str(word)) for word in (name, attrs.get("units")))


@dataclass(frozen=True)
class Times:
    """`seconds` count from 1970 in a CF `calendar`, or from year 0 if the calendar is YEARS."""

    seconds: Floats
    calendar: str

    @classmethod
    def of(cls, values: NDArray[Any], attrs: Mapping[Any, Any], *, years: bool) -> "Times | None":
        """None unless `values` are dates, or numbers that stand for dates or for `years`."""
        if values.dtype.kind in "fiu" and is_dated(attrs.get("units")):
            values = decode_times(values, attrs["units"], attrs.get("calendar", ""), "A time")
        if values.dtype.kind in "fiu":
            return cls(np.round(values * YEAR), YEARS) if years else None
        if values.dtype.kind == "M":
            elapsed = values.astype("datetime64[us]") - np.datetime64("1970")
            return cls(np.asarray(elapsed / np.timedelta64(1, "s")), STANDARD[2])
        if values.size and hasattr(values.flat[0], "calendar"):
            origin = values.flat[0].replace(year=1970, month=1, day=1)
            origin = origin.replace(hour=0, minute=0, second=0, microsecond=0)
            seconds = [(date - origin).total_seconds() for date in values.flat]
            return cls(np.reshape(seconds, values.shape), origin.calendar)
        return None

    def shares_calendar(self, other: "Times") -> bool:
        return self.calendar == other.calendar or {self.calendar, other.calendar} <= set(STANDARD)

    @cached_property
    def months(self) -> Integers:
        """The month of each time, counted from January of year 0."""
        seconds = np.nan_to_num(self.seconds)
        if self.calendar == YEARS:
            return np.floor(seconds / YEAR * 12 + 1e-2).astype(np.int64)
        years = 1970 + np.array([seconds.min(), seconds.max()])[:, None] / DAY / [360, 366]
        first = 12 * int(years.min() - 1)
        first = max(first, 12) if self.calendar in (*STANDARD, "julian") else first
        candidates = np.arange(first, 12 * int(years.max() + 2))
        found = np.searchsorted(self.month_starts(candidates), seconds, "right") - 1
        return candidates[found]

    @property
    def within_month(self) -> Floats:
        return self.seconds - self.month_starts(self.months)

    def month_starts(self, months: Integers) -> Floats:
        if self.calendar == YEARS:
            return np.asarray(months * (YEAR / 12))
        distinct, inverse = np.unique(months, return_inverse=True)
        dates = dates_from_parts(distinct // 12, distinct % 12 + 1, 1, 0, self.calendar)
        starts = Times.of(dates, {}, years=False)
        assert starts is not None
        return starts.seconds[inverse].reshape(np.shape(months))

    def periods(self, period: str) -> Integers:
        """A number for the year, season, month or day of each time. Winter starts in December."""
        if period == "day":
            return np.floor(self.seconds / DAY).astype(np.int64)
        return (self.months + (period == "season")) // MONTHS_IN[period]

    def starts(self, period: str, numbers: Integers) -> Floats:
        """When each of the periods `numbers` begins."""
        if period == "day":
            return np.asarray(numbers * DAY)
        return self.month_starts(numbers * MONTHS_IN[period] - (period == "season"))

    @cached_property
    def resolution(self) -> str | None:
        """The period of which there is one time in each: "year", "month" or "day"."""
        steps = np.diff(np.unique(self.seconds[~np.isnan(self.seconds)])) / DAY
        for period, (least, most) in _DAYS_IN.items():
            if len(steps) and least <= steps.min() <= most:
                return period
        return None

    def in_calendar_of(self, other: "Times") -> Floats:
        """Seconds in `other`'s calendar, each as far through the same month."""
        if self.shares_calendar(other):
            return self.seconds
        ours, theirs = ([t.month_starts(self.months + n) for n in (0, 1)] for t in (self, other))
        return theirs[0] + (self.seconds - ours[0]) / (ours[1] - ours[0]) * (theirs[1] - theirs[0])

    def labels(self, seconds: Floats) -> NDArray[Any]:
        """`seconds` as dates, or as years."""
        if self.calendar != YEARS:
            return decode_times(seconds, "seconds since 1970-01-01", self.calendar, "A time")
        years = seconds / YEAR
        return years.astype(np.int64) if (years % 1 == 0).all() else years
