"""Sweeps, workers and checkpoints."""

from functools import partial
from tempfile import mkdtemp

import numpy as np
import xarray as xr

import mizzle as mz
from cases import USER_CODE, Job, case, command, near, seed_from, user_code
from cases.inference import ERROR, canopy_data, is_exact


@case("sweep", 7, "{} stations", workers=0)
@case("sweep, starting two workers", 7, "{} stations", workers=2)
def sweep(size, rng, workers):
    heights = rng.normal(rng.uniform(-5, 5, (size, 1)), 1, (size, 25))
    data = xr.Dataset({"height": (("station", "reading"), heights)}, {"station": np.arange(size)})
    seed, job = seed_from(rng), partial(mz.condition, user_code.gauge)
    run = partial(mz.sweep, job, data, "station", seed=seed, progress=False)

    def on_workers():
        with mz.cluster(workers=workers) as client:
            return run(client=client)

    def check(fits):
        level = fits["posterior"]["level"]
        near(level.mean(("chain", "draw")), heights.sum(1) / 25.01, 0.05)
        near(level.std(("chain", "draw")), 0.2, 0.04)

    tables = {"model": {"name": f"{USER_CODE}:gauge"}, "sweep": {"dim": "station"}}
    tables |= {"cluster": {"workers": workers}} if workers else {}
    line = command("calibrate", data, inference={"seed": seed}, **tables)
    return Job(on_workers if workers else run, check, line)


@case("checkpoints, at every chance", 173, "smc, {} readings")
def checkpointed(size, rng):
    (data, exact), seed = canopy_data(size, rng), seed_from(rng)
    model = partial(user_code.canopy, data, ERROR)

    def fit():
        # A new file, or a repeat would find its fit done.
        checkpoint = mz.Checkpoint(path=f"{mkdtemp(dir='.')}/state.nc", every=1e-3)
        return mz.infer(model, "smc", seed=seed, progress=False, checkpoint=checkpoint)

    tables = {
        "model": {"name": f"{USER_CODE}:canopy", "options": {"error": ERROR}},
        "inference": {"method": "smc", "seed": seed},
        "checkpoint": {"every": 1e-3},
    }
    return Job(fit, is_exact(exact), command("calibrate", data, **tables))


@case("checkpoints, resuming", 211, "{} members of 47 sites, 51 times")
def resumed(size, rng):
    options = {"members": size, "seed": seed_from(rng), "checkpoint": "state.nc"}
    run = partial(mz.simulate, mz.models.Lorenz96(47), 0.1 * np.arange(51), **options)
    return Job(run, partial(xr.testing.assert_equal, run()))
