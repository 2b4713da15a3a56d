"""Data assimilation: the tables of docs/benchmarks/assimilation.md.

python benchmarks/assimilation.py scores [NAME ...]
python benchmarks/assimilation.py speed | defaults | size | networks
"""

import sys
import warnings

import numpy as np
import torch
import xarray as xr
from harness import peak_megabytes, peer, print_header, print_row, timed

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
    print_header("Setting", "DAPPER records", "Median", "Ratio", "Range", "Diverged")
    for name in names or PUBLISHED:
        setting, method, recorded = PUBLISHED[name]
        errors, diverged = np.array([*scores_over_seeds(setting, method, 10)]).T
        median, ends = np.median(errors), f"{errors.min():.3f} to {errors.max():.3f}"
        ratio = f"{median / recorded:.2f}"
        print_row(name, f"{recorded:.2f}", median, ratio, ends, int(diverged.sum()))


def defaults():
    print_header("Method", "Median", "Worst", "Diverged")
    for label, method in (('"etkf", members=24', da.ETKF(members=24)), ("None given", da.LETKF())):
        errors, diverged = np.array([*scores_over_seeds(EVERY_STEP, method, 20)]).T
        print_row(label, np.median(errors), errors.max(), int(diverged.sum()))


def observed_ring(size, cycles):
    """A model, noisy observations of all its sites, and its run from one step before them."""
    model, rng = Lorenz96(size), np.random.default_rng(0)
    # Tiles of one ring, nudged apart, spare a long spin-up of a large one.
    tile = mz.simulate(Lorenz96(), [0.0], spin_up=10, seed=0)["x"][0].to_numpy()
    start = np.tile(tile, size // 40) + 0.1 * rng.normal(size=size)
    truth = mz.simulate(model, 0.05 * np.arange(cycles + 1), {"x": start})["x"]
    observed = truth[1:] + rng.normal(size=(cycles, size))
    return model, observed, truth


def cycle_seconds(method, size, members, inflation, cycles, *, twin=False, clock="cpu", **options):
    """Of the whole call, with its set-up, diagnostics and result."""
    model, observed, truth = observed_ring(size, cycles)
    options = {"half_width": 7.3} | options if method == "letkf" else options
    options |= {"members": members, "inflation": inflation, "rotate": True}
    # A seed on which the ETKF's setting does not diverge.
    options |= {"error": 1.0, "initial": truth[0].to_dataset(), "spread": 0.3, "seed": 1}
    observations = da.Twin(cycles=cycles) if twin else observed
    _, cost = timed(lambda: da.assimilate(model, observations, method, **options))
    return getattr(cost, clock) / cycles


def dapper_seconds(method, size, members, inflation, cycles, *, lean):
    cycles = min(cycles, 300 if size == 40 else 3)
    _, observed, truth = observed_ring(size, cycles)
    settings = {"members": members, "inflation": inflation, "rotate": True, "half_width": 7.3}
    inputs = {"model": "Lorenz96", "dt": 0.05, "steps": 1, "error": 1.0, "spread": 0.3}
    inputs |= {"truth": truth.values, "observed": observed.values, "guess": truth.values[0]}
    inputs |= {"method": method, "settings": settings, "lean": lean}
    return peer("dapper", "dapper_cycles:cycling", **inputs)[1].cpu / cycles


def speed():
    print_header(
        "Filter", "Size", "Members", "DAPPER", "mizzle, twin", "Ratio", "Lean", "mizzle", "Ratio"
    )
    for case in TIMED:
        rounds = [
            [
                dapper_seconds(**case, lean=False),
                cycle_seconds(**case, twin=True),
                dapper_seconds(**case, lean=True),
                cycle_seconds(**case),
            ]
            for _ in range(3 if case["size"] == 40 else 2)
        ]
        pairs = 1e3 * np.min(rounds, 0).reshape(2, 2)
        cells = (cell for a, b in pairs for cell in (a, b, f"{a / b:.1f}"))
        print_row(case["method"], case["size"], case["members"], *cells)


def size():
    counts = (4000, 40_000, 400_000)
    rounds = [[cycle_seconds("letkf", count, 20, 1.04, 5) for count in counts] for _ in range(3)]
    best = np.min(rounds, 0)
    print_header("Variables", "Members", "Seconds a cycle", "Growth", "Peak GB")
    for index, count in enumerate(counts):
        growth = f"{best[index] / best[index - 1]:.1f}" if index else ""
        print_row(count, 20, best[index], growth, "")
    seconds = cycle_seconds("letkf", 10**6, 40, "adaptive", 2)
    print_row(10**6, 40, seconds, "", peak_megabytes() / 1e3)


def networks():
    """An LETKF with as many observations as sites: at the same places, or at new ones each time."""
    model, observed, truth = observed_ring(40_000, 10)
    options = {"members": 20, "half_width": 7.3, "inflation": 1.04, "error": 1.0, "seed": 0}
    options |= {"initial": truth[0].to_dataset(), "spread": 0.3}
    places = np.random.default_rng(0).integers(40_000, size=observed.shape)
    print_header("Places", "Seconds a cycle")
    for label, sites in (("Fixed", places[0]), ("New in each cycle", places)):
        seen = observed.isel(site=xr.DataArray(sites, dims=("time", "station")[-sites.ndim :]))
        _, cost = timed(lambda seen=seen: da.assimilate(model, seen, **options), 2)
        print_row(label, cost.cpu / len(seen))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mz.ConvergenceWarning)
    tables = {table.__name__: table for table in (speed, scores, defaults, size, networks)}
    if len(sys.argv) < 2 or sys.argv[1] not in tables:
        sys.exit(__doc__)
    tables[sys.argv[1]](*sys.argv[2:])
