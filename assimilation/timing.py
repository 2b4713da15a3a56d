"""The times of observations and analyses, as the numbers that the model steps through."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from mizzle.assimilation.geometry import Floats
from mizzle.errors import DataError, listing
from mizzle.io.times import claims_time, holds_dates
from mizzle.io.units import convert


def time_of(data: xr.DataArray | xr.Dataset) -> xr.DataArray | None:
    """The coordinate that says when `data` hold."""
    claimed = [name for name, axis in data.coords.items() if claims_time(name, axis)]
    dated = [name for name, axis in data.coords.items() if holds_dates(axis)]
    # Beside valid_time, `time` is when a forecast was issued.
    for names in (
        [n for n in claimed if n == "valid_time"],
        claimed,
        dated,
        [n for n in data.coords if n == "year"],
    ):
        if names:
            return _in_utc(data["time" if "time" in names else names[0]])
    return None


def required_time(data: xr.DataArray, name: str) -> xr.DataArray:
    if (time := time_of(data)) is None:
        raise DataError(
            f"The observations of {name!r} have no time among their coordinates "
            f"({listing(data.coords) or 'none'}). Add one, as in .assign_coords(time=...)."
        )
    return time


class Clock:
    """Numbers keep their zero, as in `mz.simulate`. Dates count from `origin`, at `offset`."""

    def __init__(self, origin: xr.DataArray, units: str, offset: float = 0.0) -> None:
        """`origin` is one time, whose kind and units the labels of results take."""
        self.units, self.origin = units, origin.to_numpy().ravel()[0]
        self.dated = holds_dates(origin) or origin.dtype.kind == "m"
        self.stated = str(origin.attrs.get("units") or units)
        self.attrs = dict(origin.attrs) | ({} if self.dated else {"units": self.stated})
        counted = self.dated or " since " in self.stated
        self.offset = offset if counted else 0.0
        if units == "1" and counted:
            raise DataError("This model's time has no units, so its times must be plain numbers.")

    def numbers(self, times: xr.DataArray) -> Floats:
        """`times` in the model's units; NaN where they are missing."""
        values, what = times.to_numpy(), "The time"
        if self.dated != (values.dtype.kind not in "fiu"):
            raise DataError(
                f"The times mix dates with numbers: {listing([self.origin, *values.flat[:1]])}."
            )
        if self.dated:
            try:
                elapsed = np.asarray(values - self.origin, "timedelta64[us]")
            except TypeError:
                raise DataError(
                    f"{what} holds {values.flat[0]!r}, which cannot be compared with "
                    f"{self.origin!r}. Give all times as dates of one calendar."
                ) from None
            counted, units = np.asarray(elapsed / np.timedelta64(1, "s"), np.float64), "s"
        else:
            stated = str(times.attrs.get("units") or self.stated)
            counted = convert(values.astype(np.float64), stated, self.stated, what)
            units, since, _ = self.stated.partition(" since ")
            counted = counted - float(self.origin) if since else counted
        return np.asarray(convert(counted, units, self.units, what) + self.offset)

    def labels(self, numbers: Floats) -> xr.Variable:
        """The inverse of `numbers`."""
        values: NDArray[Any]
        numbers = numbers - self.offset
        if self.dated:
            seconds = convert(numbers, self.units, "s", "The time")
            elapsed = np.round(seconds * 1e6).astype("timedelta64[us]")
            is_cftime = hasattr(self.origin, "calendar")
            values = self.origin + (elapsed.astype(object) if is_cftime else elapsed)
        else:
            values = convert(numbers, self.units, self.stated.partition(" since ")[0], "The time")
            values = values + (float(self.origin) if " since " in self.stated else 0.0)
        return xr.Variable("time", values, self.attrs)


def as_times(times: Any, like: xr.DataArray | None, units: str) -> xr.DataArray:
    """One time or several. Text is a date in the calendar of `like`, and numbers are in its units.

    `units` are the model's.
    """
    if isinstance(times, xr.DataArray) and (
        times.dtype.kind not in "fiu" or "units" in times.attrs
    ):
        return _in_utc(times)
    values = np.asarray(times)
    if values.dtype.kind in "fiu" and like is not None and like.dtype.kind == "m":
        values = np.round(1e6 * convert(values, units, "s", "The time")).astype("timedelta64[us]")
    if values.dtype.kind in "fium" or (values.size and hasattr(values.flat[0], "calendar")):
        stated = None if like is None or values.dtype.kind == "m" else like.attrs.get("units")
        return xr.DataArray(values, name="time", attrs={"units": stated} if stated else {})
    calendar = (
        None if like is None or not like.size else getattr(like.data.flat[0], "calendar", None)
    )
    try:
        if calendar is None:
            dates = pd.to_datetime(values.ravel(), utc=True, format="mixed").tz_localize(None)
        else:
            texts = [str(value).partition(".")[0] for value in values.flat]
            dates = [
                xr.date_range(t, periods=1, calendar=calendar, use_cftime=True)[0] for t in texts
            ]  # type: ignore[assignment]
    except (TypeError, ValueError) as error:
        raise DataError(f"Cannot read {times!r} as a time: {error}") from None
    return xr.DataArray(np.reshape(np.asarray(dates), values.shape), name="time")


def _in_utc(times: xr.DataArray) -> xr.DataArray:
    if not isinstance(times.dtype, pd.DatetimeTZDtype):
        return times
    dates = pd.DatetimeIndex(times.data).tz_convert(None).to_numpy()
    return xr.DataArray(dates, dims=times.dims, name=times.name, attrs=times.attrs)


def distinct(stamps: Sequence[Floats], precision: float) -> Floats:
    """The sorted times of all `stamps`. Those that differ only by rounding count as one."""
    times = np.unique(np.concatenate(stamps))
    times = times[np.isfinite(times)]
    return times[np.diff(times, prepend=-np.inf) > precision * np.abs(times)]
