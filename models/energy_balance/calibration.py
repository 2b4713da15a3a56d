"""Calibrating the energy balance on a climate model's response to four times the CO2."""

import logging
import math
from collections.abc import Callable

import numpy as np
import xarray as xr

from mizzle.errors import DataError, SettingsError
from mizzle.io.units import convert
from mizzle.models.energy_balance.dynamics import EnergyBalance
from mizzle.models.energy_balance.forcing import Years, annual_table
from mizzle.models.energy_balance.variability import SERIES
from mizzle.program.primitives import deterministic, sample

MAX_YEARS = 20_000
_FEWEST_YEARS = 10
# In climate models the first year warms by 0.8 to 1.3 K, which is 16 to 34% of the most in 150
# years, and the fifth year has reached 38% or more. These limits lie outside those ranges.
_LEAST_WARMING, _MOST_WARMING = 0.25, 10.0
_MOST_SHARE_AT_FIRST, _LEAST_SHARE_AT_FIFTH = 0.5, 0.3
# Years below this count from the quadrupling, and others are those of a calendar.
_CALENDAR_YEARS = 100
_DOUBLING_YEARS = math.log(2, 1.01)

logger = logging.getLogger(__name__)


def abrupt_4xco2(
    observations: xr.Dataset, layers: int = 3, first_year: float | None = None
) -> Callable[[], None]:
    """The model of a stochastic `EnergyBalance`'s parameters, given `tas` and `rndt` by year.

    Both are annual, global means less those of the control run, and may have gaps. `first_year`
    labels the first year with four times the CO2. By default it is the record's first, or 1 if the
    record starts between 1 and 100. There are 2 or 3 `layers`. The posterior also has `ecs` and
    `tcr`.
    """
    dynamics = EnergyBalance(layers=layers, stochastic=True)
    ramp = EnergyBalance("1pct_co2", layers)
    if not isinstance(first_year, int | float | None) or not math.isfinite(first_year or 0):
        raise SettingsError(f"first_year must be a number, not {first_year!r}.")
    table = _anomalies(observations)
    elapsed = _elapsed_years(table["tas"], first_year)
    if (elapsed < 1).any():
        last = table["year"].to_numpy()[elapsed < 1][-1]
        logger.warning("Left out the record up to year %d, before the CO2 was quadrupled.", last)
    table, elapsed = table.isel(year=elapsed >= 1), elapsed[elapsed >= 1]
    _check_response(table)
    record = table.to_dataarray("series", "response").transpose("year", "series")

    def model() -> None:
        params = dynamics.sample_parameters()
        deterministic("ecs", params["forcing_4xco2"] / (2 * params["feedback"]), units="K")
        forced = {name: params[name] for name in ramp.parameters}
        deterministic("tcr", ramp.response(forced, [_DOUBLING_YEARS])["tas"][0], units="K")
        sample("response", dynamics.distribution(params, elapsed), obs=record)

    return model


def _anomalies(observations: xr.Dataset) -> xr.Dataset:
    if not isinstance(observations, xr.Dataset):
        raise DataError(f"Give a Dataset of tas and rndt, not a {type(observations).__name__}.")
    table = annual_table(observations, SERIES, "The record")
    for name, units in zip(SERIES, ("K", "W m-2"), strict=True):
        if np.isinf(table[name]).any() or table[name].count() < _FEWEST_YEARS:
            raise DataError(
                f"{name} needs {_FEWEST_YEARS} or more values, all finite or NaN, and has "
                f"{int(table[name].count())}."
            )
        stated = str(table[name].attrs.get("units") or units)
        table[name] = "year", convert(table[name].data, stated, units, name, difference=True)
    years = table["year"].to_numpy()
    whole = np.round(years - years[0])
    if np.abs(years - years[0] - whole).max() > 0.02 or len(years) > MAX_YEARS:
        raise DataError(
            f"The record must be at most {MAX_YEARS:,} annual means, but has {len(years):,} "
            f"values, from {years[0]:g} to {years[-1]:g}. Average it over each year."
        )
    if table["tas"].min() > _MOST_WARMING:
        raise DataError(
            f"tas is never below {float(table['tas'].min()):.1f}, so it is a temperature and not "
            "the warming. Subtract the mean of the control run from tas, and from rndt."
        )
    return table.assign_coords(year=(np.floor(years[0] + 1e-3) + whole).astype(np.int64))


def _elapsed_years(tas: xr.DataArray, first_year: float | None) -> Years:
    """For each year, the time from the quadrupling to its end."""
    years = tas["year"].to_numpy().astype(np.float64)
    if first_year is not None:
        return years - math.floor(first_year) + 1
    seen = tas.dropna("year")
    first, warming = int(seen["year"][0]), float(seen[0])
    second = float(seen[1])
    if warming < (second / 3 if first == 0 else _LEAST_WARMING) and second > 2 * _LEAST_WARMING:
        # As in a simulation's output, the first row is the state at the start, and only noise.
        return years - first
    origin = 0 if 1 <= years[0] < _CALENDAR_YEARS else years[0] - 1
    elapsed, share = first - origin, warming / float(seen.max())
    if (
        warming < _LEAST_WARMING
        or (elapsed == 1 and share > _MOST_SHARE_AT_FIRST)
        or (elapsed >= 5 and share < _LEAST_SHARE_AT_FIFTH)
    ):
        raise DataError(
            f"tas is {warming:.2f} K in {first} and at most {float(seen.max()):.2f} K, which is "
            f"unlike year {elapsed:g} after an abrupt quadrupling. If it is that experiment, less "
            "its control run, give `first_year`: the first year with four times the CO2."
        )
    return years - origin


def _check_response(table: xr.Dataset) -> None:
    if min(int(array.count()) for array in table.values()) < _FEWEST_YEARS:
        raise DataError(f"The record has under {_FEWEST_YEARS} years from `first_year` on.")
    flux = table["rndt"].dropna("year")
    early = float(flux[:_FEWEST_YEARS].mean())
    if not 0 < early < 50:
        raise DataError(
            f"rndt starts near {early:.3g} W m-2. It must be the net flux, positive downward "
            "(rsdt - rsut - rlut), less that of the control run: a few W m-2 at first."
        )
