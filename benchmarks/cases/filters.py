"""Assimilation."""

from pathlib import Path

import numpy as np
import xarray as xr

import mizzle as mz
from cases import Job, apart, case, command, near, rms, seed_from
from mizzle import assimilation as da
from mizzle import models

SPREAD = 0.5


def twin(model, names, cycles, interval, rng, error=0.8):
    """The true run, noisy observations of it after its start, and a guess at that start."""
    times = interval * np.arange(cycles + 1)
    truth = mz.simulate(model, times, spin_up=4, variables=names, seed=seed_from(rng))
    truth = truth.reset_coords(drop=True)

    def noisy(data, scale):
        return data.copy(data={n: rng.normal(own, scale) for n, own in data.items()})

    return truth, noisy(truth.isel(time=slice(1, None)), error), noisy(truth.isel(time=[0]), SPREAD)


def cycling(name, options, interval, cycles, rng, method, settings):
    model, error = getattr(models, name)(**options), 0.8
    names = list(model.variables)
    truth, observed, guess = twin(model, names, cycles, interval, rng, error)
    guess.to_netcdf("guess.nc")
    how = {"method": method, "error": error, "seed": seed_from(rng), **settings}

    def flat(data):
        return np.column_stack([data[name] for name in names])

    def tracks(means):
        # Well under the observations' own error.
        near(rms(means - flat(truth)[1:]), 0, 0.65 * error)

    inputs = {
        "model": name,
        "method": method,
        "settings": settings,
        "dt": model.dt,
        "steps": round(interval / model.dt),
        "truth": flat(truth),
        "observed": flat(observed),
        "error": error,
        "guess": flat(guess)[0],
        "spread": SPREAD,
    }
    peer = apart("dapper", "dapper_cycles:cycling", lambda _, means: tracks(means), **inputs)
    start = {"initial": guess.isel(time=0), "spread": SPREAD, "progress": False}
    return Job(
        lambda: da.assimilate(model, observed, **start, **how),
        lambda result: tracks(flat(result["analysis"])[-cycles:]),
        command(
            "assimilate",
            observed,
            model={"name": name, "options": options},
            initial={"files": "guess.nc", "spread": SPREAD},
            assimilation=how,
        ),
        peers={"DAPPER": peer},
    )


CYCLES = "{} cycles of 31 sites"


@case("etkf", 131, CYCLES, method="etkf", members=23, inflation=1.03)
@case("enkf", 131, CYCLES, method="enkf", members=47, inflation=1.06)
@case("denkf", 131, CYCLES, method="denkf", members=29, inflation=1.02)
@case("ienks", 29, CYCLES, method="ienks", members=23, inflation=1.03, window=2)
@case("3dvar", 53, CYCLES, method="3dvar", scale=0.015)
@case("4dvar", 13, CYCLES, method="4dvar", scale=0.01, window=2)
def global_filter(size, rng, method, **settings):
    return cycling("Lorenz96", {"size": 31}, 0.05, size, rng, method, settings)


@case("letkf", 101, "17 cycles of {} sites", method="letkf")
@case("eakf", 101, "17 cycles of {} sites", method="eakf")
def local_filter(size, rng, method):
    settings = {"members": 13, "inflation": 1.04, "half_width": 6.1}
    return cycling("Lorenz96", {"size": size}, 0.05, 17, rng, method, settings)


@case("particle", 503, "{} particles, 41 cycles")
def particles(size, rng):
    return cycling("Lorenz63", {}, 0.08, 41, rng, "particle", {"members": size})


@case("letkf, two layers", 576, "3 cycles, 11 members, {} points", growth=13)
def plane(size, rng):
    side = 4 * round(size**0.5 / 4)
    options = {"size": side, "length": 4e5 * side}
    model, cycles = models.QuasiGeostrophic(**options), {"cycles": 3, "interval": 10800.0}
    cycles |= {"stride": 2, "uncertainty": 1.0}
    how = {"members": 11, "error": {"u": 0.3, "v": 0.3}, "seed": seed_from(rng)}

    def check(result):
        scores = result["diagnostics"].to_dataset().sel(variable="q")
        assert scores["analysis_rmse"][-1] < 0.9 * scores["forecast_rmse"][0]

    named = {"name": "QuasiGeostrophic", "options": options}
    return Job(
        lambda: da.assimilate(model, da.Twin(**cycles), progress=False, **how),
        check,
        command("assimilate", model=named, twin=cycles, assimilation=how),
    )


@case("analyse, offline", 4050, "19 files of {} points, a tenth observed")
def offline(size, rng):
    rows = round((size / 2) ** 0.5)
    lat, lon = np.linspace(-85, 85, rows), np.arange(2 * rows) * 180 / rows - 180
    coords = {"lat": ("lat", lat, {"units": "degrees_north"})}
    coords |= {"lon": ("lon", lon, {"units": "degrees_east"})}

    def weather():
        waves = np.fft.irfft2(
            rng.normal(size=(5, 9, 2)) @ [1, 1j], (rows, 2 * rows), norm="forward"
        )
        return xr.DataArray(280 + 0.1 * waves, coords, ("lat", "lon"), "t", {"units": "K"})

    Path("members").mkdir()
    for member in range(19):
        weather().to_netcdf(f"members/{member}.nc")
    places = {"lat": rng.uniform(-84, 84, size // 10), "lon": rng.uniform(-179, 170, size // 10)}
    truth = weather()
    observed = truth.interp({n: xr.DataArray(x, dims="station") for n, x in places.items()})
    observed = observed.copy(data=rng.normal(observed, 0.2)).to_dataset()
    how = {"error": 0.2, "half_width": f"{1e5 / rows:.0f} km"}
    return Job(
        lambda: da.analyse("members/*.nc", observed, folder="next", progress=False, **how),
        lambda result: near(rms(result["analysis"]["t"] - truth), 0, 0.5 * rms(truth - 280)),
        command(
            "assimilate",
            observed,
            members={"files": "members/*.nc", "folder": "other"},
            assimilation=how,
        ),
    )


@case("FilterLikelihood", 17, "{} draws, 29 cycles of 13 sites")
def likelihood(size, rng):
    model, forcings = models.Lorenz96(13), np.linspace(4, 12, size)
    _, observed, guess = twin(model, ["x"], 29, 0.1, rng)
    how = {"members": 19, "error": 0.8, "spread": SPREAD, "seed": seed_from(rng)}
    score = da.FilterLikelihood(model, observed, "etkf", initial=guess.isel(time=0), **how)
    return Job(
        lambda: score({"forcing": forcings}),
        lambda scores: near(forcings[np.argmax(np.asarray(scores))], 8, 1),
    )
