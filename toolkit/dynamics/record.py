"""A long observed record, laid out on a model's grid and on even steps of time."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.dynamics.base import Dynamics
from mizzle.dynamics.clock import model_times
from mizzle.errors import DataError, listing
from mizzle.io.units import convert
from mizzle.program.labels import Axes

# Times may be missing, as long as the record fills this share of its span.
_LEAST_FILLED = 0.1


@dataclass(frozen=True)
class Record:
    # With the axes time, run and the field's own. NaN where missing.
    fields: dict[str, NDArray[np.float64]]
    start: float
    interval: float

    @classmethod
    def of(cls, dynamics: Dynamics, observations: xr.Dataset) -> "Record":
        """Dimensions other than time and the grid's are independent runs."""
        if not isinstance(observations, xr.Dataset):
            raise DataError(f"The record must be a Dataset, not a {type(observations).__name__}.")
        declared = {n: v for n, v in dynamics.fields.items() if n in observations.data_vars}
        if not declared:
            raise DataError(
                f"The record ({listing(observations.data_vars)}) holds none of the fields of "
                f"{type(dynamics).__name__} ({listing(dynamics.fields)})."
            )
        data = observations[list(declared)]
        extra = [str(dim) for dim in data.dims if dim not in dynamics.grid.coords]
        time = "time" if "time" in extra or len(extra) != 1 else extra[0]
        if time not in extra or time not in data.coords or data.sizes[time] < 2:
            raise DataError(
                "The record needs a dimension `time`, with the times as its coordinate. Beside the "
                f"model's grid it has: {listing(extra) or 'none'}."
            )
        data = data if data.indexes[time].is_monotonic_increasing else data.sortby(time)
        times = np.array(model_times(data[time], dynamics.time_units))
        places, interval = _even_steps(times)
        leading, axes = [time, *(dim for dim in extra if dim != time)], Axes()
        axes.declare(dynamics.grid.coords, "The grid")
        fields = {}
        for name, variable in declared.items():
            owner = f"The record's {name!r}"
            values = axes.align(data[name], variable.dims, owner, leading=leading)
            if variable.units != "1":
                stated = str(data[name].attrs.get("units") or variable.units)
                values = convert(values, stated, variable.units, owner)
            values = values.reshape(len(times), -1, *dynamics.shape(name))
            if places[-1] >= len(times):
                values, given = np.full((places[-1] + 1, *values.shape[1:]), np.nan), values
                values[places] = given
            fields[name] = values
        return cls(fields, float(times[0]), interval)


def _even_steps(times: NDArray[np.float64]) -> tuple[NDArray[np.int64], float]:
    """Which step each time falls on, and the length of a step."""
    gaps = np.diff(times)
    if not (gaps > 0).all():
        raise DataError("The record repeats a time, or has one that is missing.")
    usual = float(np.median(gaps[gaps < 1.5 * gaps.min()]))
    steps = np.rint(gaps / usual)
    # Loose enough for calendar months, and for times that were stored as float32.
    if np.abs(gaps / usual - steps).max() > 0.15 or len(gaps) < _LEAST_FILLED * steps.sum():
        raise DataError(
            f"The record's times must be evenly spaced, apart from gaps, but their steps run from "
            f"{gaps.min():g} to {gaps.max():g}. Resample it first."
        )
    return np.append(0, steps.cumsum()).astype(np.int64), float(gaps.sum() / steps.sum())
