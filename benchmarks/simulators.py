"""What mizzle adds to each run of an outside simulator, and what more workers gain.

python benchmarks/simulators.py      (needs gfortran, and two idle cores)
"""

import shutil
import subprocess
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
from distributed import Client
from harness import print_header, print_row, timed

import mizzle as mz
from mizzle import dist
from mizzle.models import FunctionSimulator, ProgramSimulator, simulator_model

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
YEARS = np.arange(1, 31)


def slab(feedback, capacity=7.0):
    return 3.7 / feedback * (1 - (1 - feedback / capacity) ** YEARS)


def busy(feedback):
    start = time.thread_time()
    while time.thread_time() - start < 0.1:
        pass
    return feedback


def program(**options):
    return ProgramSimulator("./slab_ocean", "slab_ocean.nml", "slab_ocean.csv", **options)


def milliseconds(simulator, runs, low=0.5, **options):
    design = {"feedback": np.linspace(low, 2, runs, endpoint=False)}
    return 1e3 * timed(lambda: simulator.run(design, **options))[1].wall / runs


def main():
    subprocess.run(["gfortran", "-O2", EXAMPLES / "slab_ocean.f90", "-o", "slab_ocean"], check=True)
    shutil.copy(EXAMPLES / "slab_ocean.nml", ".")
    _, cost = timed(lambda: [subprocess.run("./slab_ocean", check=True) for _ in range(200)])
    print_header("Simulator", "Wall time a run, ms")
    print_row("The Fortran program alone", f"{5 * cost.wall:.2f}")
    for name, simulator, runs in (
        ("`ProgramSimulator` of it, with a time limit", program(time_limit=10), 400),
        ("The same runs, read back after a restart", program(time_limit=10), 400),
        ("`FunctionSimulator` of a 3-microsecond function", FunctionSimulator(slab), 20_000),
        ("With a time limit", FunctionSimulator(slab, time_limit=10), 4000),
        ("With a folder", FunctionSimulator(slab, folder="function"), 200),
    ):
        print_row(name, f"{milliseconds(simulator, runs):.2f}")

    one, two = (milliseconds(FunctionSimulator(busy, workers=n), 48) for n in (1, 2))
    print(f"\nRuns of 0.1 s: workers=2 is {one / two:.2f} times as fast as workers=1")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, **options) as client:
        milliseconds(FunctionSimulator(busy), 8, client=client)
        two = milliseconds(FunctionSimulator(busy), 48, client=client)
    print(f"Two dask workers are {one / two:.2f} times as fast as one process\n")

    print_header("Method", "Runs")
    seen = slab(0.9) + 0.1 * np.random.default_rng(0).normal(size=len(YEARS))
    priors = {"feedback": dist.LogNormal(0.0, 0.5), "capacity": dist.LogNormal(2.0, 0.5)}
    for method in ("eki", "auto", "eks", "smc", "mh"):
        simulator = FunctionSimulator(slab)
        model = simulator_model(simulator, {"tas": seen}, priors, 0.1)
        mz.infer(model, method, seed=0, progress=False)
        print_row(f"`{method}`", simulator.runs_made)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()
