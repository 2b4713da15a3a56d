"""Users' times, as the numbers that a model steps through."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from mizzle.errors import DataError, listing
from mizzle.io.calendars import decode_times
from mizzle.io.decoding.cells import parse_dates
from mizzle.io.matching import plain_labels
from mizzle.io.periods import YEAR, YEARS, Times, counts_years
from mizzle.io.times import elapsed_seconds, holds_dates, time_dimension
from mizzle.io.units import convert

if TYPE_CHECKING:
    from mizzle.dynamics.base import Dynamics


def time_axis(times: xr.DataArray | ArrayLike, units: str) -> xr.DataArray:
    """`times` as a coordinate. Bare numbers are in `units`."""
    values = plain_labels(times)
    if values.ndim != 1 or not len(values):
        raise DataError(
            f"The times must be a list of one or more, as in numpy.arange(10), not {times!r}."
        )
    if values.dtype.kind == "U":
        texts = pd.Series(values)
        values = parse_dates(texts, lambda index: f"Time number {index + 1}").to_numpy()
    attrs: dict[Any, Any] = dict(getattr(times, "attrs", {}))
    if values.dtype.kind in "fiu":
        attrs["units"] = _units_of(times, units)
    return xr.DataArray(values, dims="time", name="time", attrs=attrs)


def require_time(data: xr.DataArray | xr.Dataset, dynamics: "Dynamics", owner: str) -> str:
    """The dimension of `data` that is time: by its labels, or as the only one beside the grid's."""
    others = [str(dim) for dim in data.dims if dim not in dynamics.grid.coords]
    time = time_dimension({dim: data[dim].variable for dim in others if dim in data.coords})
    if time is None and (len(others) != 1 or others[0] not in data.coords):
        raise DataError(
            f"{owner} needs a dimension `time`, with the times as its coordinate. Beside the "
            f"model's grid it has: {listing(others) or 'none'}."
        )
    return time or others[0]


def model_times(times: xr.DataArray, dynamics: "Dynamics") -> list[float]:
    """`times` in the model's units. Numbers keep their zero, and dates count from the epoch."""
    units = dynamics.time_units
    dates = _dates(times)
    if dates is None and times.dtype.kind in "fiu":
        values, stated = times.to_numpy().astype(np.float64), _units_of(times, units)
    elif units == "1":
        raise DataError("This model's time has no units, so its times must be plain numbers.")
    elif dates and (epoch := _epoch(dynamics, dates.calendar)):
        values, stated = dates.in_calendar_of(epoch) - epoch.seconds, "s"
        values, stated = (values / YEAR, "year") if epoch.calendar == YEARS else (values, stated)
    elif dates and times.dtype.kind in "fiu":
        values, stated = dates.seconds - dates.seconds[0], "s"
    else:
        values, stated = elapsed_seconds(times), "s"
    numbers: list[float] = convert(values, stated, units, "The time").tolist()
    return numbers


def times_after(start: xr.DataArray, elapsed: NDArray[np.float64], dynamics: "Dynamics") -> Any:
    """The times that are `elapsed`, in the model's units, after the one time in `start`."""
    if start.dtype.kind in "fiu":
        return model_times(start, dynamics)[0] + elapsed
    if dynamics.time_units == "1" or not holds_dates(start):
        return elapsed
    seconds = convert(elapsed, dynamics.time_units, "s", "The time")
    offsets = np.round(1e6 * seconds).astype("timedelta64[us]")
    if start.dtype.kind == "M":
        return start.to_numpy().astype("datetime64[us]") + offsets
    return start.to_numpy() + offsets.astype(object)


def _units_of(times: Any, default: str) -> str:
    in_years = default != "1" and counts_years(getattr(times, "name", ""), {})
    return str(getattr(times, "attrs", {}).get("units") or ("year" if in_years else default))


def _dates(times: xr.DataArray) -> Times | None:
    return Times.of(times.to_numpy(), times.attrs, years=False)


def _epoch(dynamics: "Dynamics", calendar: str) -> Times | None:
    """The date at which the model's time is 0, if it states one or has a forcing that does."""
    units = dynamics.time_units
    if dynamics.epoch is not None:
        owner = f"{type(dynamics).__name__}.epoch"
        date = decode_times(np.zeros(1), f"days since {dynamics.epoch}", calendar, owner)
        return Times.of(date, {}, years=False)
    for times in (forcing.times(dynamics) for forcing in dynamics.forcings.values()):
        if start := _dates(times[:1]):
            return start
        if times.dtype.kind in "fiu" and counts_years("", {"units": _units_of(times, units)}):
            return Times(np.zeros(1), YEARS)
    return None
