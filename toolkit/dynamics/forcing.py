"""Data that drive a model from outside, such as emissions or rain."""

import bisect
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.dynamics.clock import model_times, require_time
from mizzle.errors import DataError, ModelError, listing
from mizzle.execution.tensors import as_tensor
from mizzle.io.units import in_units_of

if TYPE_CHECKING:
    from mizzle.dynamics.base import Dynamics


@dataclass(frozen=True, eq=False)
class Forcing:
    """A series or a field that drives a model. It is linear in time between its values.

    List it under the model's `forcings`, and read it with `self.forcing_at(name, time)`.
    """

    # Along dates or numbers, and along any axes of the model's grid, which are matched by label.
    data: xr.DataArray
    # What the equations need. The data are converted to them.
    units: str

    def __post_init__(self) -> None:
        if not isinstance(self.data, xr.DataArray):
            raise DataError(
                "A forcing is one labelled variable, as in mz.open_observations(file)[name], not "
                f"a {type(self.data).__name__}."
            )

    def times(self, dynamics: "Dynamics") -> xr.DataArray:
        """Its own times, in order."""
        times = self.data[require_time(self.data, dynamics, f"The forcing {self.data.name!r}")]
        return times.sortby(times)


class Series:
    """A forcing on one model's clock and grid."""

    def __init__(self, name: str, forcing: Forcing, dynamics: "Dynamics") -> None:
        self.owner, self.labels = f"The forcing {name!r}", forcing.times(dynamics)
        self.forcing, time = forcing, str(self.labels.name)
        self.times = model_times(self.labels, dynamics)
        if len(self.times) < 2 or not (np.diff(self.times) > 0).all():
            raise DataError(f"{self.owner} needs two or more times, none missing or repeated.")
        data = in_units_of(forcing.data.sortby(time), forcing.units, self.owner)
        dims = dynamics.grid.dims_of(data)
        self.values: NDArray[np.float64] = dynamics.grid.align(data, dims, self.owner, [time])
        gaps = np.flatnonzero(~np.isfinite(self.values).reshape(len(self.times), -1).all(1))
        if len(gaps):
            raise DataError(
                f"{self.owner} has missing values at {time} = "
                f"{listing(self.labels.to_index()[gaps], 3)}. Fill them, as with .interpolate_na()."
            )

    def at(self, time: float) -> Tensor:
        index = min(max(bisect.bisect(self.times, time), 1), len(self.times) - 1)
        share = (time - self.times[index - 1]) / (self.times[index] - self.times[index - 1])
        if not -1e-3 < share < 1 + 1e-3:
            first, last = self.labels.to_index()[[0, -1]]
            raise ModelError(
                f"{self.owner} runs from {first} to {last}, which is {self.times[0]:g} to "
                f"{self.times[-1]:g} in the model's time, but the run needs it at {time:g}."
            )
        return as_tensor((1 - share) * self.values[index - 1] + share * self.values[index])
