"""Emulators beside GPyTorch and scikit-learn. Times are CPU seconds on one thread.

python benchmarks/emulators.py ENSEMBLES [--peer PYTHON] [--scikit-learn] [--points N] [--large]
"""

import argparse
import json
import logging
import os
import resource
import subprocess
import tempfile
import warnings
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np
import pandas as pd
import xarray as xr
from peers.cpu_time import timed

from mizzle.emulators import GaussianProcess, HistoryMatch, validate


def skill(truth, mean, deviation):
    truth, mean, deviation = map(np.asarray, (truth, mean, deviation))
    r2 = 1 - ((truth - mean) ** 2).mean(0) / truth.var(0)
    return r2.mean(), (abs(truth - mean) <= 1.96 * deviation).mean()


def accuracy(x, y, folder):
    print("| Ensemble | R2 | Coverage |\n|---|---|---|")
    splits = []
    for split in range(5):
        held = x.index % 5 == split
        gp = GaussianProcess().fit(x[~held], y[~held])
        splits.append(skill(y[held], *gp.predict(x[held], return_std=True)))
    print("| CAM6, stated split | {:.3f} | {:.1%} |".format(*splits[4]))
    print("| CAM6, mean of five | {:.3f} | {:.1%} |".format(*np.mean(splits, 0)))
    clm = xr.load_dataset(folder / "clm5_ppe.nc")
    first, second = (clm.isel(member=clm["design"] == design) for design in (1, 2))
    for name in ("gpp", "lhf"):
        gp = GaussianProcess().fit(first["params"], first[name])
        scores = validate(gp, second["params"], second[name]).scores.loc[name]
        print(f"| CLM5 `{name}`, design 1 to 2 | {scores.r2:.4f} | {scores.coverage:.1%} |")
    x, y = (pd.read_csv(folder / f"jules_{name}.csv") for name in ("params", "outputs"))
    held = x.index % 5 == 4
    scores = validate(GaussianProcess().fit(x[~held], y[~held]), x[held], y[held]).scores.mean()
    print(f"| JULES, every fifth run held out | {scores.r2:.3f} | {scores.coverage:.1%} |\n")


def side_by_side(x, y, arguments):
    held, count = x.index % 5 == 4, arguments.points
    gp, fitting = timed(lambda: GaussianProcess().fit(x[~held], y[~held]), 3)
    points = np.random.default_rng(0).random((count, x.shape[1]))
    points *= np.ptp(x.to_numpy(), axis=0)
    points += x.min().to_numpy()
    match = HistoryMatch(y.iloc[4], error=0.1 * y.std()).wave(gp)
    scoring = timed(lambda: match.implausibility(points))[1]
    kept, screening = timed(lambda: match.plausible(points))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6

    row = "| {} | {:.2f} | {} | {:.3f} | {:.1%} |"
    print(f"| Library | Fit, s | {count:,} points, s | R2 | Coverage |\n|---|---|---|---|---|")
    scores = skill(y[held], *gp.predict(x[held], return_std=True))
    print(row.format("mizzle", fitting, f"{scoring:.1f}", *scores))
    peers = ["gpytorch", "scikit-learn"][: 1 + arguments.scikit_learn] if arguments.peer else []
    for library in peers:
        with tempfile.TemporaryDirectory() as scratch:
            arrays, script = (
                f"{scratch}/arrays.npz",
                Path(__file__).parent / "peers/emulator_peers.py",
            )
            np.savez(arrays, x=x[~held], y=y[~held], held=x[held])
            command = [arguments.peer, script, library, arrays, str(count)]
            peer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        scores = skill(y[held], peer["mean"], peer["deviation"])
        print(row.format(library, peer["fit"], f"{peer['score']:.1f}", *scores))
        ratios = peer["fit"] / fitting, peer["score"] / scoring
        print("| {} / mizzle | {:.1f} | {:.2f} | | |".format(library, *ratios))
    print(f"\n`plausible`: {screening:.1f} s, with {kept.mean():.1%} left. Peak {peak:.2f} GB.\n")


def large_designs():
    print("| Function | Noise | Fit of 20,000, s | RMSE | RMSE of an exact fit on 2,000 |")
    print("|---|---|---|---|---|")
    generator = np.random.default_rng(0)
    x = generator.random((22_000, 8))
    friedman = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3]
    waves = np.sin(x @ generator.normal(0, 2, (8, 6))).sum(1)
    for name, truth, noise in (("Friedman", friedman, 0.5), ("Six waves", waves, 0.0)):
        y = truth + generator.normal(0, noise, len(x))
        fits = [timed(lambda n=n, y=y: GaussianProcess().fit(x[:n], y[:n])) for n in (20_000, 2000)]
        errors = [np.sqrt(np.mean((gp.predict(x[-2000:]) - truth[-2000:]) ** 2)) for gp, _ in fits]
        print(f"| {name} | {noise} | {fits[0][1]:.1f} | {errors[0]:.4f} | {errors[1]:.4f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ensembles", type=Path, help="the folder with cam6_ppe_input.csv")
    parser.add_argument("--peer", help="a Python that has gpytorch and scikit-learn")
    parser.add_argument("--scikit-learn", action="store_true", help="it takes minutes")
    parser.add_argument("--points", type=int, default=50_000)
    parser.add_argument("--large", action="store_true", help="only the designs of 20,000 runs")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if arguments.large:
        return large_designs()
    x, y = (pd.read_csv(arguments.ensembles / f"cam6_ppe_{n}.csv") for n in ("input", "output"))
    side_by_side(x, y, arguments)
    accuracy(x, y, arguments.ensembles)


if __name__ == "__main__":
    main()
