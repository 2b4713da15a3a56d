"""Climate sensitivity and aerosol forcing from the observed warming and heat content.

    python examples/observed_warming.py FOLDER

FOLDER holds these files of the Indicators of Global Climate Change (github.com/ClimateIndicator,
CC BY 4.0): annual_averages.csv, earth_energy_imbalance.csv, and ERF_best_aggregates_1750-2024.csv
with its p05 and p95 companions. The fit sees the years to 2004, and predicts the twenty after them.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import mizzle as mz
from mizzle import dist
from mizzle.models import EnergyBalance

LAST_SEEN = 2004
# The forcing of doubled CO2 that goes with these series, in W m-2, and the ocean's share of heat.
DOUBLING, OCEAN_SHARE = 3.93, 0.9
RECENT = slice(2005, 2015)


def read(folder, name):
    return pd.read_csv(Path(folder) / name, index_col="time").rename_axis("year").to_xarray()


def read_forcing(folder, estimate):
    erf = read(folder, f"ERF_{estimate}_aggregates_1750-2024.csv")
    return erf[["CO2", "aerosol", "volcanic"]].assign(
        other=erf["total"] - erf["CO2"] - erf["aerosol"] - erf["volcanic"]
    )


def build(folder, last_seen=LAST_SEEN):
    """The model, and all the observations, of which it is shown those to `last_seen`."""
    forcing, low, high = (read_forcing(folder, name) for name in ("best", "p05", "p95"))
    dynamics = EnergyBalance(forcing, layers=2, stochastic=True, agents=list(forcing))
    ramp = EnergyBalance("1pct_co2", layers=2)
    # Each series is right in shape, and uncertain in size by its stated 5 to 95% range.
    spread = ((high - low) / 3.29).sel(year=RECENT).mean() / abs(forcing.sel(year=RECENT).mean())
    priors = {f"{n}_scale": dist.Normal(1.0, float(spread[n])) for n in ("CO2", "aerosol")}
    priors |= {"other_scale": dist.Normal(1.0, 0.15)}
    aerosol = float(forcing["aerosol"].sel(year=RECENT).mean())

    ocean = read(folder, "earth_energy_imbalance.csv").rename(year="ocean_year")
    observed = {
        "tas": read(folder, "annual_averages.csv")["GMST"],
        "heat": ocean["ocean_full-depth"],
    }
    shown = {n: x.where(x[x.dims[0]] < last_seen + 1) for n, x in observed.items()}
    years, ocean_years = (x[x.dims[0]].to_numpy() for x in observed.values())
    heat_error = ocean["ocean_full-depth_error"].to_numpy()

    def model():
        params = dynamics.sample_parameters()
        doubling = DOUBLING * params["CO2_scale"]
        mz.deterministic("ecs", doubling / params["feedback"], units="K")
        physics = {name: params.get(name, 2 * doubling) for name in ramp.parameters}
        mz.deterministic("tcr", ramp.response(physics, [69.66])["tas"][0], units="K")
        mz.deterministic("aerosol_forcing", aerosol * params["aerosol_scale"], units="W m-2")

        # Both records are anomalies, from base periods that have their own errors.
        tas_offset = mz.sample("tas_offset", dist.Normal(0.0, 0.3), units="K")
        heat_offset = mz.sample("heat_offset", dist.Normal(0.0, 100.0), units="ZJ")
        # The heat content's errors have the stated size, and last for decades.
        memory = mz.sample("heat_error_memory", dist.LogNormal(np.log(20.0), 0.7), units="year")

        # The warming's departures are the model's own internal variability, of unknown size.
        warming = dynamics.distribution(params, years, 1750, "tas", error=0.03, offset=tas_offset)
        mz.sample("tas", warming, shown["tas"], units="K")
        stored = dynamics.response(params, ocean_years, 1750)["heat_content"]
        expected = heat_offset + OCEAN_SHARE * (stored - stored[0])
        errors = dist.CorrelatedNormal(expected, heat_error, memory, ocean_years)
        mz.sample("heat", errors, shown["heat"], units="ZJ")

    return mz.with_priors(model, priors), observed


def score(predicted, observed, last_seen=LAST_SEEN):
    """The forecast of the unseen years, beside the last 30 years' straight line."""
    rows = {}
    for name, series in observed.items():
        (year,) = series.dims
        unseen = series[series[year] > last_seen + 1]
        recent = series.sel({year: slice(last_seen - 29, last_seen + 1)})
        line = np.polyval(np.polyfit(recent[year], recent, 1), unseen[year])
        draws = predicted[name].sel({year: unseen[year]})
        low, middle, high = draws.quantile([0.05, 0.5, 0.95], ["chain", "draw"])
        rows[name] = {
            "years": len(unseen),
            "in 90% interval": int(((low < unseen) & (unseen < high)).sum()),
            "its mean width": float((high - low).mean()),
            "rms error": float(np.sqrt(np.square(middle - unseen).mean())),
            "that of the trend": float(np.sqrt(np.square(line - unseen).mean())),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def main(folder, seed=0):
    model, observed = build(folder)
    fit = mz.predict(model, mz.infer(model, "smc", seed=seed), draws=2000, seed=seed)
    table = mz.summary(fit, ["ecs", "tcr", "aerosol_forcing"])
    scores = score(fit["posterior_predictive"], observed)
    print(table.round(2).to_string(), scores.round(3).to_string(), sep="\n\n")
    return table, scores


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
