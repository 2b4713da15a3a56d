"""Data assimilation: the tables of docs/benchmarks/assimilation.md.

python benchmarks/assimilation.py speed PYTHON   # PYTHON has dapper 1.7.1
python benchmarks/assimilation.py scores [NAME ...]
python benchmarks/assimilation.py defaults | size | workers
"""

import json
import os
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import xarray as xr

import mizzle as mz
from mizzle import assimilation as da
from mizzle.models import Lorenz63, Lorenz96

EVERY_STEP = Lorenz96(), da.Twin(cycles=1400), 1.0, 400
EVERY_FOURTH = Lorenz96(), da.Twin(cycles=500, interval=0.2), 1.0, 100
THREE = Lorenz63(), da.Twin(cycles=1000, interval=0.25), 2**0.5, 64
# Each setting, with the RMSE that DAPPER records for it.
PUBLISHED = {
    "enkf": (EVERY_STEP, da.EnKF(members=40, inflation=1.06), 0.22),
    "etkf": (EVERY_STEP, da.ETKF(members=24, inflation=1.013, rotate=True), 0.18),
    "denkf": (EVERY_STEP, da.DEnKF(members=40, inflation=1.01), 0.18),
    "eakf": (EVERY_STEP, da.EAKF(members=7, inflation=1.07, half_width=10.9, rotate=True), 0.23),
    "letkf": (EVERY_STEP, da.LETKF(members=7, inflation=1.04, half_width=7.3, rotate=True), 0.22),
    "3dvar": (EVERY_STEP, da.Var3D(scale=0.02), 0.41),
    "4dvar": (EVERY_FOURTH, da.Var4D(scale=0.02, window=4), 0.37),
    "ienks": (EVERY_FOURTH, da.IEnKS(members=20, window=4, inflation=da.FiniteSize()), 0.31),
    "etkf63": (THREE, da.ETKF(members=10, inflation=1.02, rotate=True), 0.60),
    "ienks63": (THREE, da.IEnKS(members=10, inflation=1.02, rotate=True), 0.31),
    "particle63": (THREE, da.ParticleFilter(members=800, jitter=0.9, resample_below=0.2), 0.28),
}
TIMED = (
    {"method": "etkf", "size": 40, "members": 24, "inflation": 1.013, "cycles": 1400},
    {"method": "letkf", "size": 40, "members": 7, "inflation": 1.04, "cycles": 1400},
    {"method": "letkf", "size": 4000, "members": 20, "inflation": 1.04, "cycles": 30},
)


def scores_over_seeds(setting, method, seeds):
    """The time-mean analysis RMSE over all variables, and whether the filter diverged."""
    model, twin, error, skip = setting
    for seed in range(seeds):
        result = da.assimilate(model, twin, method, error=error, spin_up=10, seed=seed)
        errors = result["diagnostics"]["analysis_rmse"][skip:]
        yield float(np.sqrt((errors**2).mean("variable")).mean()), result.attrs["diverged"]


def scores(*names):
    print("| Setting | DAPPER records | Median | Ratio | Range | Diverged |\n" + "|---" * 6 + "|")
    for name in names or PUBLISHED:
        setting, method, recorded = PUBLISHED[name]
        errors, diverged = np.array([*scores_over_seeds(setting, method, 10)]).T
        print(
            f"| {name} | {recorded:.2f} | {np.median(errors):.3f} | "
            f"{np.median(errors) / recorded:.2f} | {errors.min():.3f} to {errors.max():.3f} | "
            f"{diverged.sum():.0f} |",
            flush=True,
        )


def defaults():
    print("| Method | Median | Worst | Diverged |\n" + "|---" * 4 + "|")
    for label, method in (('"etkf", members=24', da.ETKF(members=24)), ("None given", da.LETKF())):
        errors, diverged = np.array([*scores_over_seeds(EVERY_STEP, method, 20)]).T
        print(f"| {label} | {np.median(errors):.3f} | {errors.max():.3f} | {diverged.sum():.0f} |")


def observed_ring(size, cycles):
    """A model, noisy observations of all its sites, and its state one step before them."""
    model, rng = Lorenz96(size), np.random.default_rng(0)
    # Tiles of one ring, nudged apart, spare a long spin-up of a large one.
    tile = mz.simulate(Lorenz96(), [0.0], spin_up=10, seed=0)["x"][0].to_numpy()
    start = np.tile(tile, size // 40) + 0.1 * rng.normal(size=size)
    truth = mz.simulate(model, 0.05 * np.arange(cycles + 1), {"x": start})["x"]
    observed = truth[1:] + rng.normal(size=(cycles, size))
    return model, observed, xr.Dataset({"x": truth[0]})


def cycle_seconds(
    method, size, members, inflation, cycles, *, twin=False, clock=time.process_time, **options
):
    """Of the whole call, with its set-up, diagnostics and result."""
    model, observed, initial = observed_ring(size, cycles)
    options = {"half_width": 7.3} | options if method == "letkf" else options
    start = clock()
    da.assimilate(
        model,
        da.Twin(cycles=cycles) if twin else observed,
        method,
        error=1.0,
        initial=initial,
        spread=0.3,
        members=members,
        inflation=inflation,
        rotate=True,
        # One on which the ETKF's setting does not diverge.
        seed=1,
        **options,
    )
    return (clock() - start) / cycles


def speed(python):
    script, pipes = Path(__file__).parent / "peers" / "dapper_cycles.py", subprocess.PIPE
    environment = os.environ | {"MPLBACKEND": "agg", "OMP_NUM_THREADS": "1"}
    peer = subprocess.Popen([python, script], stdin=pipes, stdout=pipes, text=True, env=environment)

    def theirs(case, lean):
        cycles = 300 if case["size"] == 40 else 3
        print(
            json.dumps(case | {"half_width": 7.3, "lean": lean, "cycles": cycles}),
            file=peer.stdin,
            flush=True,
        )
        return next(float(line.split()[1]) for line in peer.stdout if line.startswith("result"))

    print("| Filter | Size | Members | DAPPER | mizzle, twin | Ratio | Lean | mizzle | Ratio |")
    print("|---" * 9 + "|")
    for case in TIMED:
        rounds = [
            [
                theirs(case, False),
                cycle_seconds(**case, twin=True),
                theirs(case, True),
                cycle_seconds(**case),
            ]
            for _ in range(3 if case["size"] == 40 else 2)
        ]
        cells = [
            f"{a:.3g} | {b:.3g} | {a / b:.1f}" for a, b in 1e3 * np.min(rounds, 0).reshape(2, 2)
        ]
        print(f"| {case['method']} | {case['size']:,} | {case['members']} | {' | '.join(cells)} |")
    peer.communicate()


def size():
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

    counts = (4000, 40_000, 400_000)
    rounds = [[cycle_seconds("letkf", count, 20, 1.04, 5) for count in counts] for _ in range(3)]
    best = np.min(rounds, 0)
    print("| Variables | Members | Seconds a cycle | Growth | Peak GB |\n" + "|---" * 5 + "|")
    for index, count in enumerate(counts):
        growth = f"{best[index] / best[index - 1]:.1f}" if index else ""
        print(f"| {count:,} | 20 | {best[index]:.3g} | {growth} | |", flush=True)
    seconds = cycle_seconds("letkf", 10**6, 40, "adaptive", 2)
    print(f"| 1,000,000 | 40 | {seconds:.3g} | | {peak():.2f} |")


def workers():
    case = {
        "size": 8000,
        "members": 100,
        "inflation": 1.02,
        "half_width": 100,
        "clock": time.perf_counter,
    }
    seconds = {0: cycle_seconds("letkf", cycles=8, **case)}
    for count in (1, 2):
        with mz.cluster(workers=count) as client:
            cycle_seconds("letkf", cycles=1, client=client, **case | {"size": 2000})
            seconds[count] = cycle_seconds("letkf", cycles=8, client=client, **case)
    print("| Workers | Seconds a cycle | Against one |\n|---|---|---|")
    for count, own in seconds.items():
        print(f"| {count or 'None'} | {own:.2f} | {seconds[1] / own:.2f} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mz.ConvergenceWarning)
    tables = {table.__name__: table for table in (speed, scores, defaults, size, workers)}
    if len(sys.argv) < 2 or sys.argv[1] not in tables:
        sys.exit(__doc__)
    tables[sys.argv[1]](*sys.argv[2:])
