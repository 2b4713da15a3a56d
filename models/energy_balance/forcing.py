"""The prescribed forcing: a sum of series, each scaled by a parameter and linear between years."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle import dist
from mizzle.dynamics.declarations import Parameter, State
from mizzle.errors import DataError, ModelError, SettingsError, listing
from mizzle.execution.tensors import as_floats
from mizzle.io.names import find_name, require_name
from mizzle.io.times import holds_dates
from mizzle.io.units import in_units_of
from mizzle.models.declaring import log_normal
from mizzle.models.energy_balance.modes import exactly

Years = NDArray[np.float64]

_QUADRUPLING = log_normal("forcing of four times the CO2", "W m-2", 7.4, 0.3)
_RAMP_YEARS = 1000.0
# Each experiment's years, and its forcing then as a share of that of four times the CO2.
EXPERIMENTS = {
    "abrupt_4xco2": ([0.0], [1.0]),
    "1pct_co2": ([0.0, _RAMP_YEARS], [0.0, _RAMP_YEARS * math.log(1.01, 4)]),
}


@dataclass(frozen=True)
class Prescribed:
    years: Years
    # Under the name of the parameter that scales each.
    series: Mapping[str, NDArray[np.float64]]
    parameters: Mapping[str, Parameter]
    # The first and last times at which it may be used.
    limits: tuple[float, float]

    @classmethod
    def parse(
        cls, source: str | Path | xr.DataArray | xr.Dataset, agents: Sequence[str] | None
    ) -> "Prescribed":
        agents = [agents] if isinstance(agents, str) else agents
        if isinstance(source, str) and source in EXPERIMENTS:
            years, shares = map(np.array, EXPERIMENTS[source])
            limits = (-math.inf, math.inf) if len(years) == 1 else (0.0, _RAMP_YEARS)
            return cls(years, {"forcing_4xco2": shares}, {"forcing_4xco2": _QUADRUPLING}, limits)
        if isinstance(source, str | Path) and Path(source).expanduser().is_file():
            from mizzle.io.observations import open_observations

            source = open_observations(source, agents)
        if isinstance(source, xr.DataArray):
            source = source.to_dataset(name=source.name or "forcing")
        if not isinstance(source, xr.Dataset):
            raise SettingsError(
                f"forcing must be {' or '.join(map(repr, EXPERIMENTS))}, a file that exists, or a "
                f"DataArray or Dataset along years. It is {str(source)[:80]!r}."
            )
        if not agents and len(source.data_vars) != 1:
            raise SettingsError(
                f"Name the `agents` whose forcing is to be added up, from: {listing(source)}."
            )
        table = annual_table(source, agents or [str(name) for name in source], "The forcing")
        years = table["year"].to_numpy()
        series = {f"{name}_scale": _in_watts(array) for name, array in table.items()}
        if len(years) < 2:
            raise DataError("The forcing needs two or more years.")
        parameters = {
            f"{name}_scale": Parameter(
                f"factor on the {name} series", "1", 1.0, dist.Normal(1, 0.3)
            )
            for name in table
        }
        # A mean that is labelled with the middle of its year holds to the year's ends.
        limits = (1.5 * years[0] - 0.5 * years[1], 1.5 * years[-1] - 0.5 * years[-2])
        return cls(years, series, parameters, limits)

    def at(self, params: State, times: Years) -> Tensor:
        """The forcing in float64, with `times` along its last axis."""
        low, high = self.limits
        for time in (times[0], times[-1]):
            if not low - 1e-6 <= time <= high + 1e-6:
                raise ModelError(f"The forcing covers the years {low:g} to {high:g}, not {time:g}.")
        terms = [
            params[name].double()[..., None]
            * exactly(np.interp(times, self.years, values), params[name])
            for name, values in self.series.items()
        ]
        return sum(terms[1:], terms[0])

    def turns(self, start: float, end: float) -> Years:
        """The times strictly between `start` and `end` at which the slope may change."""
        if len(self.years) == 1:
            return self.years[:0]
        first, last = np.searchsorted(self.years, [start + 1e-9, end - 1e-9])
        return self.years[first:last]


def annual_table(data: xr.Dataset, names: Sequence[str], owner: str) -> xr.Dataset:
    """The variables `names` along one increasing dimension, `year`. Dates become decimal years."""
    found = {name: require_name(name, data.data_vars, "variable", owner.lower()) for name in names}
    table = xr.Dataset({name: data[own] for name, own in found.items()}).squeeze()
    if len(table.dims) != 1 or any(array.ndim != 1 for array in table.values()):
        raise DataError(
            f"{owner} must be one series along years, but has the dimensions {dict(table.sizes)}. "
            "Select one run (`select` under [observations]), and average it over the globe."
        )
    (dim,) = table.dims
    labels = (find_name(str(name), data.variables) for name in ("year", dim, "time"))
    label = next(filter(None, labels), None)
    axis = None if label is None else data[label].squeeze()
    if axis is None or axis.dims != (dim,) or not (holds_dates(axis) or axis.dtype.kind in "fiu"):
        raise DataError(f"{owner} needs a coordinate `year`, of numbers or dates, along {dim!r}.")
    years = as_floats(axis.dt.decimal_year if holds_dates(axis) else axis)
    if not np.isfinite(years).all() or len(np.unique(years)) < len(years):
        raise DataError(f"{owner} has years that are missing or repeated. Select one run.")
    arrays = {name: ("year", as_floats(array), array.attrs) for name, array in table.items()}
    return xr.Dataset(arrays, {"year": years}).sortby("year")


def _in_watts(array: xr.DataArray) -> NDArray[np.float64]:
    owner, lacking = f"The forcing {array.name!r}", array["year"][~np.isfinite(array)]
    if len(lacking):
        raise DataError(f"{owner} has no value in {listing(lacking.to_numpy(), 5)}.")
    return in_units_of(array, "W m-2", owner).to_numpy()
