"""Recognising a time coordinate, and turning it into seconds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.errors import DataError
from mizzle.io.roles import is_timing
from mizzle.io.units import convert


def holds_dates(variable: xr.Variable | xr.DataArray) -> bool:
    if variable.dtype.kind == "O" and variable.size:
        return hasattr(variable.to_numpy().flat[0], "calendar")
    return variable.dtype.kind == "M"


def is_time(name: object, variable: xr.Variable | xr.DataArray) -> bool:
    lead = str(name) == "step" or variable.attrs.get("standard_name") == "forecast_period"
    return (
        holds_dates(variable) or variable.dtype.kind == "m" or lead or claims_time(name, variable)
    )


def claims_time(name: object, variable: xr.Variable | xr.DataArray) -> bool:
    """Whether its name or attributes say that this is the time of the data themselves."""
    attrs = variable.attrs
    named = str(name).lower() in ("time", "valid_time", "t")
    return named or attrs.get("standard_name") == "time" or attrs.get("axis") == "T"


def time_dimension(variables: Mapping[Any, xr.Variable]) -> str | None:
    """The axis among `variables` along which the data follow each other."""
    axes = {name: axis for name, axis in variables.items() if axis.dims == (name,)}
    dated = [name for name, axis in axes.items() if holds_dates(axis)]
    timed = [name for name, axis in axes.items() if is_timing(name, axis.attrs)]
    return next(iter([*(name for name in dated if name in timed), *dated, *timed]), None)


def elapsed_seconds(times: xr.DataArray) -> NDArray[np.float64]:
    """Seconds since the first of `times`: dates, durations, or numbers with units."""
    values: NDArray[Any] = times.to_numpy()
    if holds_dates(times) or values.dtype.kind == "m":
        elapsed = (values - values[0]).astype("timedelta64[us]")
        return np.asarray(elapsed / np.timedelta64(1, "s"), dtype=np.float64)
    if values.dtype.kind not in "fiu" or not times.attrs.get("units"):
        raise DataError(
            f"Coordinate {times.name!r} holds neither dates nor numbers with units. State its "
            f'units: {times.name} = "s" under [observations.units], or in its attributes.'
        )
    numbers = values.astype(np.float64)
    units = str(times.attrs["units"]).partition(" since ")[0]
    return convert(numbers - numbers[0], units, "s", f"Coordinate {times.name!r}")
