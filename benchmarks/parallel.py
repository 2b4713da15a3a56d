"""What workers buy and cost: one against two, a task's overhead, and sweeps in bounded memory.

It needs two idle cores, and `--large` about 5 GB of disk.
"""

import argparse
import multiprocessing
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import netCDF4
import numpy as np
import psutil
import torch
import xarray as xr
from harness import print_header, print_row, timed

import mizzle as mz
from assimilation import cycle_seconds
from mizzle import dist
from mizzle.execution.workers import Workers
from mizzle.models import FunctionSimulator, Lorenz96

# For two workers.
MEMORY = "900MB"


def trend():
    level, slope = (mz.sample(name, dist.Normal(0, 5)) for name in ("level", "slope"))
    mz.sample("tas", dist.Normal(level + slope * mz.data(np.linspace(-1, 1, 30)), 1.0), dims="year")


def calibration(station):
    return mz.condition(trend, station)


def stations(count):
    return xr.Dataset(
        {"tas": (("station", "year"), np.random.default_rng(0).normal(size=(count, 30)))}
    )


def busy(rate):
    x = np.full(1000, 0.3)
    for _ in range(300_000):
        x = rate * x * (1 - x)
    return x.mean()


def jobs(client):
    rates = {"rate": np.random.default_rng().uniform(3, 4, 24)}
    filtering = partial(cycle_seconds, "letkf", 8000, 100, 1.02, half_width=100, client=client)
    return {
        "24 simulator runs": lambda: FunctionSimulator(busy).run(rates, client=client),
        "A sweep of 200 calibrations": lambda: mz.sweep(
            calibration, stations(200), "station", seed=0, client=client, progress=False
        ),
        "256 members of a Lorenz-96 of 1,000 sites": lambda: mz.simulate(
            Lorenz96(1000), [0, 100], members=256, seed=0, client=client
        ),
        "An LETKF of 8,000 variables and 100 members: 8 cycles": lambda: filtering(8),
        "The same: 30 cycles": lambda: filtering(30),
    }


def task_costs(client):
    """The milliseconds of an empty task in a stream, and there and back."""
    workers = Workers(client)
    stream = timed(lambda: list(workers.map(abs, range(2000))))[1].wall / 2000
    alone = np.median([timed(lambda: list(workers.map(abs, [0])))[1].wall for _ in range(50)])
    return 1e3 * stream, 1e3 * alone


def item_cost(client):
    """The milliseconds of this process's CPU time for each item of a sweep."""
    began = time.process_time()
    mz.sweep(calibration, stations(500), "station", seed=0, client=client, progress=False)
    return 1e3 * (time.process_time() - began) / 500


def scaling():
    torch.set_num_threads(1)
    times = {}
    for workers in (1, 2):
        with mz.cluster(workers=workers) as client:
            # The workers import what the jobs need.
            mz.sweep(calibration, stations(8), "station", client=client, progress=False)
            cycle_seconds("letkf", 2000, 100, 1.02, 1, half_width=100, client=client)
            for name, job in jobs(client).items():
                times.setdefault(name, []).append(timed(job)[1].wall)
            if workers == 2:
                costs = *task_costs(client), item_cost(client)
        # What the machine itself gains from its second core.
        with multiprocessing.get_context("fork").Pool(workers) as pool:
            plain = timed(lambda: pool.map(busy, [3.5] * 12, 1))[1].wall
        times.setdefault("Plain processes, without dask", []).append(plain)
    print_header("Job", "One worker, s", "Two, s", "Ratio")
    for name, (alone, together) in times.items():
        print_row(name, alone, together, alone / together)
    print()
    print_header("An empty task in a stream, ms", "There and back, ms", "An item of a sweep, ms")
    print_row(*costs)


def watched(job):
    """Its result, its seconds, and the most memory in MB of this process and of any child."""
    ours, peaks, finished = psutil.Process(), [0, 0], threading.Event()

    def watch():
        while not finished.wait(0.5):
            children = [child.memory_info().rss for child in ours.children(recursive=True)]
            peaks[:] = max(peaks[0], ours.memory_info().rss), max(peaks[1], *children)

    threading.Thread(target=watch, daemon=True).start()
    began, result = time.perf_counter(), job()
    finished.set()
    return (
        result,
        f"{time.perf_counter() - began:.0f} | {peaks[0] / 1e6:.0f} | {peaks[1] / 1e6:.0f}",
    )


def mean_level(cell):
    mean, count = float(cell["tas"].mean()), cell["tas"].size

    def model():
        level = mz.sample("level", dist.Normal(0, 1000))
        mz.sample("mean", dist.Normal(level, count**-0.5), obs=mean)

    return model


def large(folder):
    path, noise = folder / "large.nc", np.random.default_rng(0).normal(size=2_000_000)
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("station", 600), file.createDimension("sample", len(noise))
        tas = file.createVariable("tas", "f4", ("station", "sample"), fill_value=False)
        tas.units = "K"
        for station in range(600):
            tas[station] = noise + station
    print("| Sweep | Seconds | Client, MB | Worker, MB | Largest error |\n|---|---|---|---|---|")
    with mz.cluster(workers=2, memory=MEMORY) as client:
        options = {"seed": 0, "client": client, "progress": False}
        data = stations(10_000)
        fit, cost = watched(lambda: mz.sweep(calibration, data, "station", **options))
        error = abs(
            fit["posterior"]["level"].mean(("chain", "draw")) - data["tas"].sum("year") / 30.04
        )
        print(f"| 10,000 calibrations | {cost} | {error.max():.3f} |", flush=True)
        data = mz.open_observations(path, lazy=True)
        fit, cost = watched(lambda: mz.sweep(mean_level, data, "station", **options))
        error = abs(
            fit["posterior"]["level"].mean(("chain", "draw")) - np.arange(600) - noise.mean()
        )
        print(
            f"| {path.stat().st_size / 1e9:.1f} GB of observations | {cost} | {error.max():.0e} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="the two large sweeps instead")
    if parser.parse_args().large:
        with tempfile.TemporaryDirectory() as scratch:
            large(Path(scratch))
    else:
        scaling()
