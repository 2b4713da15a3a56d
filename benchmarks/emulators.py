"""Emulators beside GPyTorch and scikit-learn. Times are CPU seconds on one thread.

python benchmarks/emulators.py ENSEMBLES [--peers GPyTorch scikit-learn] [--points N] [--large]
"""

import argparse
import logging
import os
import warnings
from functools import partial
from pathlib import Path

from harness import ONE_THREAD, peak_megabytes, peer, print_header, print_row, timed

os.environ.update(ONE_THREAD)

import numpy as np
import pandas as pd
import xarray as xr

from mizzle.emulators import GaussianProcess, HistoryMatch, validate


def skill(truth, mean, deviation):
    truth, mean, deviation = map(np.asarray, (truth, mean, deviation))
    r2 = 1 - ((truth - mean) ** 2).mean(0) / truth.var(0)
    return r2.mean(), (abs(truth - mean) <= 1.96 * deviation).mean()


def shown(r2, coverage, digits=3):
    return f"{r2:.{digits}f}", f"{coverage:.1%}"


def accuracy(x, y, folder):
    print_header("Ensemble", "R2", "Coverage")
    splits = []
    for split in range(5):
        held = x.index % 5 == split
        gp = GaussianProcess().fit(x[~held], y[~held])
        splits.append(skill(y[held], *gp.predict(x[held], return_std=True)))
    print_row("CAM6, stated split", *shown(*splits[4]))
    print_row("CAM6, mean of five", *shown(*np.mean(splits, 0)))
    clm = xr.load_dataset(folder / "clm5_ppe.nc")
    first, second = (clm.isel(member=clm["design"] == design) for design in (1, 2))
    for name in ("gpp", "lhf"):
        gp = GaussianProcess().fit(first["params"], first[name])
        scores = validate(gp, second["params"], second[name]).scores.loc[name]
        print_row(f"CLM5 `{name}`, design 1 to 2", *shown(scores.r2, scores.coverage, 4))
    x, y = (pd.read_csv(folder / f"jules_{name}.csv") for name in ("params", "outputs"))
    held = x.index % 5 == 4
    scores = validate(GaussianProcess().fit(x[~held], y[~held]), x[held], y[held]).scores.mean()
    print_row("JULES, every fifth run held out", *shown(scores.r2, scores.coverage))


def side_by_side(x, y, arguments):
    held, count = x.index % 5 == 4, arguments.points
    gp, fitting = timed(lambda: GaussianProcess().fit(x[~held], y[~held]), 3)
    points = np.random.default_rng(0).random((count, x.shape[1]))
    points *= np.ptp(x.to_numpy(), axis=0)
    points += x.min().to_numpy()
    match = HistoryMatch(y.iloc[4], error=0.1 * y.std()).wave(gp)
    scoring = timed(lambda: match.implausibility(points))[1]
    kept, screening = timed(lambda: match.plausible(points))
    peak = peak_megabytes() / 1e3

    print_header("Library", "Fit, s", f"{count:,} points, s", "R2", "Coverage")
    scores = skill(y[held], *gp.predict(x[held], return_std=True))
    print_row("mizzle", fitting.cpu, scoring.cpu, *shown(*scores))
    for library in arguments.peers:
        ask = partial(peer, "general", library=library, x=x[~held].values, y=y[~held].values)
        predictions, fit, _ = ask("emulator_peers:fitting", points=x[held].values)
        score = ask("emulator_peers:predicting", points=points)[1]
        print_row(library, fit.cpu, score.cpu, *shown(*skill(y[held], *predictions)))
        print_row(f"{library} / mizzle", fit.cpu / fitting.cpu, score.cpu / scoring.cpu, "", "")
    left = f"{screening.cpu:.1f} s, with {kept.mean():.1%} left"
    print(f"\n`plausible`: {left}. Peak {peak:.2f} GB.\n")


def large_designs():
    print_header("Function", "Noise", "Fit of 20,000, s", "RMSE", "RMSE of an exact fit on 2,000")
    generator = np.random.default_rng(0)
    x = generator.random((22_000, 8))
    friedman = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3]
    waves = np.sin(x @ generator.normal(0, 2, (8, 6))).sum(1)
    for name, truth, noise in (("Friedman", friedman, 0.5), ("Six waves", waves, 0.0)):
        y = truth + generator.normal(0, noise, len(x))
        fits = [timed(lambda n=n, y=y: GaussianProcess().fit(x[:n], y[:n])) for n in (20_000, 2000)]
        errors = [np.sqrt(np.mean((gp.predict(x[-2000:]) - truth[-2000:]) ** 2)) for gp, _ in fits]
        print_row(name, str(noise), fits[0][1].cpu, *errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ensembles", type=Path, help="the folder with cam6_ppe_input.csv")
    parser.add_argument("--peers", nargs="+", choices=["GPyTorch", "scikit-learn"], default=[])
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
