"""Emulators."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from cases import Job, apart, case, command, near, recovers, rms, seed_from
from cases.calibration import SOIL, soil, soil_priors
from mizzle import emulators
from mizzle.emulators import GaussianProcess
from mizzle.models import FunctionSimulator

NAMES = ["mixing", "fallout", "entrainment", "roughness", "ice", "aerosol", "idle"]
PRIORS = dict.fromkeys(NAMES, (0, 1))
TRUTH = dict(zip(NAMES, (0.62, 0.35, 0.5, 0.4, 0.7, 0.3, 0.5), strict=True))


def design(runs, rng):
    return pd.DataFrame(rng.random((runs, len(NAMES))), columns=NAMES)


def scalars(x):
    rain = np.sin(3 * x["mixing"]) + 2 * x["fallout"] * x["entrainment"] + 0.3 * x["ice"] ** 2
    return pd.DataFrame({"rain": rain, "albedo": 2 * x["roughness"] + x["aerosol"]})


def maps(x, cells):
    rows = round((cells / 2) ** 0.5)
    lat = xr.DataArray(np.linspace(-80, 80, rows), dims="lat", attrs={"units": "degrees_north"})
    lon = xr.DataArray(
        np.arange(2 * rows) * 180 / rows, dims="lon", attrs={"units": "degrees_east"}
    )
    x = {name: xr.DataArray(np.asarray(x[name]), dims="run") for name in NAMES}
    belt = np.exp(-(((lat - 30 * x["mixing"]) / 35) ** 2))
    field = belt + x["fallout"] * np.cos(np.radians(lon) + 0.5 * x["entrainment"])
    return xr.Dataset({"cloud": field.transpose("run", ...)}, {"lat": lat, "lon": lon})


def ensemble(runs, rng):
    x = design(runs, rng)
    return x, scalars(x) + rng.normal(0, 0.02, (runs, 2))


def fitted(rng, runs=89):
    return GaussianProcess().fit(*ensemble(runs, rng))


def predicts(points, mean, deviation):
    error = np.asarray(mean) - scalars(points).to_numpy()
    assert rms(error) < 0.12 and 0.05 < rms(error / np.asarray(deviation)) < 2, rms(error)


def saved(_):
    return GaussianProcess.load("out.nc")


@case("latin_hypercube", 47, "{} runs of 7", build=emulators.latin_hypercube)
@case("sobol_design", 2111, "{} runs of 7", build=emulators.sobol_design)
def designs(size, rng, build):
    seed = seed_from(rng)

    def is_even(points):
        near(np.sort(points, 0), np.linspace(0, 1, size)[:, None], 6 / size)

    return Job(lambda: build(PRIORS, size, seed=seed), is_even)


@case("fit", 53, "{} runs of 7, 2 outputs", growth=1000, memory=100)
def fit(size, rng):
    (x, y), points = ensemble(size, rng), design(200, rng)
    x.to_csv("design.csv", index=False), y.to_csv("outputs.csv", index=False)
    inputs = {"x": x.to_numpy(), "y": y.to_numpy(), "points": points.to_numpy()}
    job = "emulator_peers:fitting"
    peer = partial(apart, "general", job, lambda _, theirs: predicts(points, *theirs), **inputs)
    return Job(
        lambda: GaussianProcess().fit(x, y),
        lambda gp: predicts(points, *gp.predict(points, return_std=True)),
        command("emulate", ensemble={"design": "design.csv", "files": "outputs.csv"}),
        saved,
        {library: peer(library=library) for library in ("GPyTorch", "scikit-learn")},
    )


@case("fit, a field", 1458, "71 runs, {} cells")
def fit_field(size, rng):
    x, points = design(71, rng), design(20, rng)
    runs, expected = maps(x, size), maps(points, size)["cloud"].to_numpy()

    def check(gp):
        # The command's reader starts the longitudes at -180.
        found = gp.predict(points)["cloud"]
        near(rms(found.sortby(found["lon"] % 360).to_numpy() - expected), 0, 0.02)

    x.to_csv("design.csv", index=False), runs.to_netcdf("runs.nc")
    return Job(
        lambda: GaussianProcess().fit(x, runs),
        check,
        command("emulate", ensemble={"design": "design.csv", "files": "runs.nc"}),
        saved,
    )


@case("fit, inducing points", 1103, "{} runs at 157 points")
def fit_large(size, rng):
    (x, y), points = ensemble(size, rng), design(200, rng)
    return Job(
        lambda: GaussianProcess(inducing=157).fit(x, y),
        lambda gp: predicts(points, *gp.predict(points, return_std=True)),
    )


@case("open_ensemble", 31, "{} files of 648 cells")
def open_ensemble(size, rng):
    runs = maps(x := design(size, rng), 648)
    x.to_csv("design.csv", index=False)
    Path("runs").mkdir()
    for run in range(size):
        runs.isel(run=run).to_netcdf(f"runs/run{run}.nc")
    return Job(
        lambda: emulators.open_ensemble("runs/*.nc", design="design.csv"),
        lambda both: near(
            both[1]["cloud"].mean(["lat", "lon"]), runs["cloud"].mean(["lat", "lon"]), 1e-9
        ),
    )


@case("predict", 20011, "{} points, 89 runs")
def predict(size, rng):
    (x, y), points = ensemble(89, rng), design(size, rng)
    gp = GaussianProcess().fit(x, y)
    inputs = {"x": x.to_numpy(), "y": y.to_numpy(), "points": points.to_numpy()}
    job = "emulator_peers:predicting"
    peer = partial(apart, "general", job, lambda _, theirs: predicts(points, *theirs), **inputs)
    return Job(
        lambda: gp.predict(points, return_std=True),
        lambda result: predicts(points, *result),
        peers={library: peer(library=library) for library in ("GPyTorch", "scikit-learn")},
    )


@case("validate", 53, "{} runs", growth=1000, memory=100)
def validate(size, rng):
    gp = fitted(rng, size)
    return Job(lambda: emulators.validate(gp), lambda found: near(found.scores["r2"], 1, 0.05))


@case("save and load", 53, "{} runs", growth=1000, memory=100)
def reload(size, rng):
    gp, points = fitted(rng, size), design(9, rng)
    return Job(
        lambda: saved(gp.save("out.nc")),
        lambda loaded: near(loaded.predict(points), gp.predict(points), 1e-8),
    )


@case("sobol_indices", 2048, "{} draws")
def sensitivity(size, rng):
    gp = fitted(rng)

    def check(indices):
        total = indices["albedo"].sel(order="total", parameter=NAMES)
        near(total, [0, 0, 0, 0.8, 0, 0.2, 0], 0.03)

    return Job(lambda: emulators.sobol_indices(gp, PRIORS, draws=size), check)


@case("main_effects", 131, "{} draws")
def main_effects(size, rng):
    gp = fitted(rng)

    def check(effects):
        own = effects["albedo"].sel(parameter="roughness")
        near(own, 2 * own["value"] + 0.5, 0.04)

    return Job(lambda: emulators.main_effects(gp, PRIORS, draws=size), check)


def history_match(rng):
    observed = scalars(pd.DataFrame([TRUTH])).iloc[0]
    return emulators.HistoryMatch(observed, PRIORS, error=0.05).wave(fitted(rng)), observed


@case("HistoryMatch.implausibility", 20011, "{} points")
def implausibility(size, rng):
    (match, observed), points = history_match(rng), design(size, rng)
    distance = abs(scalars(points) - observed).max(axis=1).to_numpy()

    def check(scores):
        kept = np.asarray(scores) < 3
        assert kept[distance < 0.05].mean() > 0.99 and kept[distance > 0.5].mean() < 0.01

    return Job(lambda: match.implausibility(points), check)


@case("HistoryMatch.design", 41, "{} runs", growth=100)
def next_wave(size, rng):
    (match, observed), seed = history_match(rng), seed_from(rng)

    def check(points):
        assert len(points.drop_duplicates()) == size and rms(scalars(points) - observed) < 0.25

    return Job(lambda: match.design(size, seed=seed), check)


@case("Calibration", 288, "a map of {} cells")
def calibration(size, rng):
    x, seed = design(71, rng), seed_from(rng)
    gp = GaussianProcess().fit(x, maps(x, size))
    gp.save("emulator.nc")
    observed = maps(pd.DataFrame([TRUTH]), size).isel(run=0)
    observed["cloud"].values += rng.normal(0, 0.1, observed["cloud"].shape)
    tables = {"emulator": {"file": "emulator.nc"}, "error": {"cloud": 0.1}}
    return Job(
        lambda: emulators.Calibration(gp, observed, error=0.1).infer(seed=seed, progress=False),
        partial(recovers, truth={name: TRUTH[name] for name in NAMES[:2]}, narrower_than=0.05),
        command("calibrate", observed, inference={"seed": seed}, **tables),
    )


@case("calibrate_emulate_sample", 23, "48 runs of {} outputs")
def sequential(size, rng):
    z = {"level": np.arange(size)}
    seen = xr.DataArray(rng.normal(soil(**SOIL, levels=size)["warmth"], 0.02), z)
    options = {"error": 0.02, "runs": 48, "rounds": 3, "seed": seed_from(rng), "progress": False}

    def profile(depth, lag):
        return {"warmth": xr.DataArray(soil(depth, lag, size)["warmth"], z)}

    return Job(
        lambda: emulators.calibrate_emulate_sample(
            FunctionSimulator(profile), {"warmth": seen}, soil_priors(), **options
        ),
        lambda result: recovers(result.fit, SOIL, narrower_than=0.15),
    )
