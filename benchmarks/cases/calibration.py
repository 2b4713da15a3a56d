"""Calibration of the shipped models."""

import shutil
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import xarray as xr

import mizzle as mz
from cases import USER_CODE, Job, apart, case, command, near, recovers, rms, seed_from, user_code
from cases.simulation import side
from mizzle import dist, models

WIND = {"u": 6.3, "v": -3.7}
SOIL = {"depth": 0.8, "lag": 0.6}
# A day's cycle of temperature in the soil, as a program that any Unix can run.
SCRIPT = """BEGIN {
    print "level,warmth" > "soil.csv"
    for (level = 0; level < LEVELS; level++) {
        z = 2 * level / LEVELS
        printf "%d,%.12g\\n", level, exp(-z / {{depth}}) * cos(z * {{lag}}) > "soil.csv"
    }
}
"""


def calibrating(build, data, rng, check, tables, **settings):
    settings["seed"] = seed_from(rng)
    return Job(
        lambda: mz.infer(build(data), progress=False, **settings),
        check,
        command("calibrate", data, inference=settings, **tables),
    )


def radar(pixels, rng, frames=7):
    options = {"size": side(pixels), "frames": frames, "seed": seed_from(rng)}
    return models.make_cloud_sequence(**WIND, variability=0.2, **options)


@case("cloud_advection", 24649, "7 frames of {} pixels", growth=12, name="cloud_advection")
@case("wind_field", 24649, "7 frames of {} pixels", growth=12, name="wind_field")
def wind(size, rng, name):
    frames, prefix = radar(size, rng), "mean_" * (name == "wind_field")
    truth = {prefix + part: speed for part, speed in WIND.items()}
    check = partial(recovers, truth=truth, narrower_than=1.0)
    job = calibrating(getattr(models, name), frames, rng, check, {"model": {"name": name}})

    def is_near(_, shift):
        near(shift.mean((1, 2)) / 0.3, [*WIND.values()], 1.0)

    peer = apart("general", "pysteps_jobs:tracking", is_near, frames=frames["cloud"].to_numpy())
    job.peers = {"pysteps Lucas-Kanade": peer}
    return job


@case("nowcast", 12321, "7 members, 4 steps, {} pixels", growth=12)
def nowcast(size, rng):
    frames, seed = radar(size, rng, frames=9), seed_from(rng)
    seen, cloud = frames.isel(time=slice(5)), frames["cloud"].to_numpy()
    fit = mz.infer(models.cloud_advection(seen), seed=seed, progress=False)

    def beats_persistence(members):
        error = np.mean(members, 0)[-1] - cloud[-1]
        known = np.isfinite(error)
        assert known.mean() > 0.6 and rms(error[known]) < 0.8 * rms(cloud[4] - cloud[-1])

    shift = 0.3 * np.multiply.outer([*WIND.values()], np.ones(cloud.shape[1:]))
    inputs = {"frames": cloud[2:5], "shift": shift, "steps": 4, "members": 7}
    inputs |= {"threshold": np.quantile(cloud, 0.05), "minutes": 5.0, "kilometres": 1.0}
    peer = apart("general", "pysteps_jobs:evolving", lambda _, x: beats_persistence(x), **inputs)
    return Job(
        lambda: models.nowcast(fit, seen, 4, members=7, seed=seed),
        lambda result: beats_persistence(result["cloud"].to_numpy()),
        peers={"pysteps STEPS": peer},
    )


@case("abrupt_4xco2", 113, "{} years")
def energy_balance(size, rng):
    truth, dynamics = {"feedback": 1.23}, models.EnergyBalance(layers=2, stochastic=True)
    run = mz.simulate(dynamics, np.arange(size + 1), params=truth, seed=seed_from(rng))
    data = xr.Dataset(
        {name: ("year", run[name].values[1:], run[name].attrs) for name in ("tas", "rndt")},
        {"year": np.arange(1, size + 1)},
    )
    check = partial(recovers, truth=truth, narrower_than=0.2)
    named = {"name": "abrupt_4xco2", "options": {"layers": 2}}
    return calibrating(partial(models.abrupt_4xco2, layers=2), data, rng, check, {"model": named})


@case("trajectory_model", 19, "{} times, 2 steps apart")
def trajectory(size, rng):
    truth, dynamics = {"damping": 0.024, "frequency": 0.141}, user_code.Recharge()
    data = mz.simulate(dynamics, np.arange(size), params=truth)[["warmth"]].reset_coords(drop=True)
    data["warmth"].values += rng.normal(0, 0.1, size)
    options = {"initial": {"depth": 0.0}, "error": 0.1}
    tables = {"model": {"name": f"{USER_CODE}:Recharge"}, "trajectory": options}
    check = partial(recovers, truth=truth, narrower_than=0.02)
    return calibrating(partial(mz.trajectory_model, dynamics, **options), data, rng, check, tables)


@case("statistics_model", 9, "181 times of {} sites")
def statistics(size, rng):
    truth, dynamics, seed = {"forcing": 9.3}, models.Lorenz96(size), seed_from(rng)
    run = mz.simulate(dynamics, 0.25 * np.arange(181), params=truth, spin_up=5, seed=seed)
    averages, options = ["x", "x^2"], {"spin_up": 2.0}
    tables = {
        "model": {"name": "Lorenz96", "options": {"size": size}},
        "statistics": {"averages": averages, **options},
    }
    build = partial(mz.statistics_model, dynamics, statistics=averages, **options)
    check = partial(recovers, truth=truth, narrower_than=1.0)
    settings = {"method": "eks", "runs": 4, "ess": 200}
    return calibrating(build, run.reset_coords(drop=True), rng, check, tables, **settings)


def soil(depth, lag, levels):
    z = 2 * np.arange(levels) / levels
    return {"warmth": np.exp(-z / depth) * np.cos(z * lag)}


def soil_priors():
    return {name: dist.LogNormal(-0.3, 0.3) for name in SOIL}


@case("FunctionSimulator, calibrated", 31, "{} outputs")
def function(size, rng):
    seen, seed = {"warmth": rng.normal(soil(**SOIL, levels=size)["warmth"], 0.02)}, seed_from(rng)

    def fit():
        simulator = models.FunctionSimulator(partial(soil, levels=size))
        model = models.simulator_model(simulator, seen, soil_priors(), 0.02)
        return mz.infer(model, seed=seed, progress=False)

    return Job(fit, partial(recovers, truth=SOIL, narrower_than=0.15))


@case("FunctionSimulator.run", 1201, "{} runs")
def function_runs(size, rng):
    design = {name: rng.uniform(0.5, 1, size) for name in SOIL}
    expected = soil(design["depth"][:, None], design["lag"][:, None], 31)["warmth"]
    return Job(
        lambda: models.FunctionSimulator(partial(soil, levels=31)).run(design),
        lambda runs: near(runs["warmth"], expected, 1e-9),
    )


@case("ProgramSimulator, by eki", 31, "{} outputs")
def program(size, rng):
    warmth = rng.normal(soil(**SOIL, levels=size)["warmth"], 0.02)
    data = xr.Dataset({"warmth": ("level", warmth)}, {"level": np.arange(size)})
    Path("soil.awk").write_text(SCRIPT.replace("LEVELS", str(size)))
    paths = {"program": shutil.which("awk"), "template": "soil.awk"}
    options = {"output": "soil.csv", "error": 0.02, "arguments": ["-f", "soil.awk"]}
    tables = {
        "model": {"name": "outside_program", "paths": paths, "options": options},
        "priors": {n: {"distribution": "LogNormal", "loc": -0.3, "scale": 0.3} for n in SOIL},
    }

    def build(data):
        # A new folder, or a repeat would find its runs done.
        folder = mkdtemp(dir=".")
        return models.outside_program(data, soil_priors(), folder=folder, **paths, **options)

    def check(fit):
        best = {name: fit["posterior"][name].item() for name in SOIL}
        near(soil(**best, levels=size)["warmth"], soil(**SOIL, levels=size)["warmth"], 0.03)

    return calibrating(build, data, rng, check, tables, method="eki")
