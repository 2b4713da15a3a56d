"""A long observed record, laid out on a model's grid and on even steps of time."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.dynamics.base import Dynamics
from mizzle.dynamics.clock import model_times, require_time
from mizzle.dynamics.observing import own_fields
from mizzle.errors import DataError
from mizzle.io.matching import counterpart

# Times may be missing, as long as the record fills this share of its span.
_LEAST_FILLED = 0.1


@dataclass(frozen=True)
class Record:
    # With the axes time, run and the field's own. NaN where missing.
    fields: dict[str, NDArray[np.float64]]
    start: float
    interval: float

    @classmethod
    def of(cls, dynamics: Dynamics, observations: xr.Dataset | xr.DataArray) -> "Record":
        """Dimensions other than time and the grid's are independent runs."""
        data = own_fields(dynamics, observations)
        declared = {name: field for name, field in dynamics.fields.items() if name in data}
        time = require_time(data, dynamics, "The record")
        data = data if data.indexes[time].is_monotonic_increasing else data.sortby(time)
        times = np.array(model_times(data[time], dynamics))
        if len(times) < 2:
            raise DataError("The record has only one time.")
        places, interval = _even_steps(times)
        axes = {dim: axis.attrs for dim, axis in dynamics.grid.coords.items()}
        runs = [str(d) for d in data.dims if not counterpart(str(d), data[d].attrs, axes)]
        leading, fields = list(dict.fromkeys([time, *runs])), {}
        for name, variable in declared.items():
            owner = f"The record's {name!r}"
            array = variable.converted(data[name], owner)
            values = dynamics.grid.align(array, variable.dims, owner, leading)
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
