"""El Nino as a noisy oscillator: calibrated on a century of pressure at Darwin, then forecast.

    pip install iris-sample-data
    python examples/el_nino.py

The fit sees the years to 1975. A filter then forecasts those after them, and its estimate of the
Pacific's warmth is compared with sea temperatures, which neither has seen.

Both files are in iris-sample-data (Open Government Licence). The Darwin index is NCAR's, after
Trenberth (1984, Monthly Weather Review 112, 326-332), and the sea temperatures are the Met Office's
OSTIA analysis.
"""

import math
from pathlib import Path

import iris_sample_data
import numpy as np
import pandas as pd
import xarray as xr
from scipy.signal import periodogram

import mizzle as mz
from mizzle import assimilation as da
from mizzle import dist
from mizzle.operators import anomalies, area_mean

FOLDER = Path(iris_sample_data.path)
LAST_SEEN, LEADS = 1975, 6


class Recharge(mz.ODE):
    """Stored heat warms the eastern Pacific, the warmth drains the store, and weather kicks it."""

    dt, time_units = 0.1, "year"
    variables = {
        "warmth": mz.Variable("warmth of the eastern Pacific, in the units of the index", "1"),
        "store": mz.Variable("heat below the surface", "1"),
    }
    parameters = {
        "period": mz.Parameter("period if undamped", "year", 4.0, dist.LogNormal(1.4, 0.7)),
        "memory": mz.Parameter("time in which warmth fades", "year", 1.0, dist.LogNormal(0, 1)),
        "warmth_noise": mz.Parameter("a year's kicks to it", "1", 1.0, dist.LogNormal(0, 1)),
        "store_noise": mz.Parameter("a year's kicks to the store", "1", 1.0, dist.LogNormal(0, 1)),
    }
    noisy = ("warmth", "store")

    def tendency(self, state, params, time):
        turning, warmth, store = 2 * math.pi / params["period"], state["warmth"], state["store"]
        return {"warmth": turning * store - warmth / params["memory"], "store": -turning * warmth}

    def noise_amplitude(self, state, params):
        return {name: params[f"{name}_noise"] for name in self.noisy}

    def spectrum(self, params, frequency):
        """The warmth's variance for each cycle a year."""
        turning, angular = 2 * math.pi / params["period"], 2 * math.pi * frequency
        kicks = (angular * params["warmth_noise"]) ** 2 + (turning * params["store_noise"]) ** 2
        return 2 * kicks / ((turning**2 - angular**2) ** 2 + (angular / params["memory"]) ** 2)


def calibrate(index, seed=0):
    """The model is linear, so its spectrum is known, and the record's scatters about it."""
    ocean = Recharge()
    cycles, power = (x[1:-1] for x in periodogram(index, fs=12))
    power = xr.DataArray(power, {"frequency": ("frequency", cycles, {"units": "year-1"})})

    def model():
        params = ocean.sample_parameters()
        # Darwin has weather of its own, which is new each month.
        weather = mz.sample("weather", dist.HalfNormal(1.0))
        spectrum = ocean.spectrum(params, mz.data(cycles)) + 2 * weather**2 / 12
        mz.sample("power", dist.Exponential(1 / spectrum), obs=power, units="year")

    return mz.infer(model, "hmc", seed=seed)


def forecast(fit, index, seed=0):
    """Follow the index month by month, and forecast from each month."""
    params = fit["posterior"].to_dataset().median().to_pandas().to_dict()
    observed = da.Observed(index.rename("warmth"), error=params.pop("weather"))
    method = da.ETKF(members=100, inflation=1.0)
    options = {"spread": 1.0, "params": params, "leads": LEADS, "seed": seed}
    return da.assimilate(Recharge(), observed, method, **options)


def score_forecasts(result, index):
    """Root mean square errors in the index."""
    errors = np.sqrt(np.square(result["leads"]["forecast_rms"]).mean(["time", "source"]))
    rows = {
        lead: {
            "oscillator": float(errors.sel(lead=lead)),
            "no change": float(np.sqrt(np.square(index - index.shift(time=lead)).mean())),
            "normal": float(np.sqrt(np.square(index).mean())),
        }
        for lead in (1, 2, 3, LEADS)
    }
    return pd.DataFrame(rows).T.rename_axis("months ahead")


def compare_with_sea(result, index):
    """Correlations with the Nino 3.4 temperature, less its seasons, from 2006 to 2010."""
    sea = mz.open_observations(FOLDER / "ostia_monthly.nc")["surface_temperature"]
    nino = area_mean(sea, {"latitude": (-5, 5), "longitude": (-170, -120)}).then(anomalies)(sea)
    series = {"sea": nino, "index": index, "filtered warmth": result["analysis"]["warmth"]}
    months = pd.DataFrame({name: x.to_series().to_period("M") for name, x in series.items()})
    return months.corr()["sea"].drop("sea")


def main(seed=0):
    # The index falls when the Pacific warms.
    index = -mz.open_observations(FOLDER / "SOI_Darwin.nc")["SOI_Darwin"].dropna("time")
    # As in forecasting, normal is the mean of the last 30 years.
    index = (index - index.rolling(time=360, min_periods=120).mean()).dropna("time")
    is_seen = index["time"].dt.year <= LAST_SEEN
    fit = calibrate(index[is_seen], seed)
    result = forecast(fit, index[~is_seen], seed)
    errors, sea = (check(result, index[~is_seen]) for check in (score_forecasts, compare_with_sea))
    ratio = da.summary(result).loc["chi_square", "warmth"]
    print(mz.summary(fit).round(2).to_string())
    print(f"\nErrors after {LAST_SEEN}:\n{errors.round(2)}")
    print(f"A month ahead, their variance is {ratio:.2f} times what the filter expects.")
    print(f"\nCorrelation with the sea's temperature:\n{sea.round(2).to_string()}")
    return fit, result, errors, sea


if __name__ == "__main__":
    main()
