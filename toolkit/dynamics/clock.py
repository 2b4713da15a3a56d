"""Users' times, as the numbers that a model steps through."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from mizzle.errors import DataError
from mizzle.io.times import elapsed_seconds
from mizzle.io.units import convert


def time_axis(times: xr.DataArray | ArrayLike, units: str) -> xr.DataArray:
    """`times` as a coordinate. Bare numbers are in `units`."""
    values = np.asarray(times)
    if values.ndim != 1 or not len(values):
        raise DataError(
            f"The times must be a list of one or more, as in numpy.arange(10), not {times!r}."
        )
    attrs: dict[Any, Any] = dict(getattr(times, "attrs", {}))
    if values.dtype.kind in "fiu":
        attrs.setdefault("units", units)
    return xr.DataArray(values, dims="time", name="time", attrs=attrs)


def model_times(times: xr.DataArray, units: str) -> list[float]:
    """`times` in the model's `units`. Numbers keep their zero, and dates count from the first."""
    stated = str(times.attrs.get("units") or units)
    if times.dtype.kind in "fiu" and " since " not in stated:
        values = convert(times.to_numpy().astype(np.float64), stated, units, "The time")
    elif units == "1":
        raise DataError("This model's time has no units, so its times must be plain numbers.")
    else:
        values = convert(elapsed_seconds(times), "s", units, "The time")
    return [float(value) for value in values]
