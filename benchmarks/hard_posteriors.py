"""`auto` on awkward posteriors whose answers are known, as CPU seconds inside `mz.infer`.

    python benchmarks/hard_posteriors.py [--seeds 3] [--cmip5 FOLDER]

FOLDER holds cmip5_cummins.csv. Each problem gives a model that records `watched`, and that
quantity's mean and deviation.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from harness import print_header, print_row, timed
from scipy import interpolate, special, stats

import mizzle as mz
from mizzle import dist


def moments(grid, log_weights):
    weights = special.softmax(log_weights)
    return weights @ grid, np.sqrt(np.cov(grid, aweights=weights, bias=True))


def hierarchy(count, spread):
    rng = np.random.default_rng(1)
    errors = rng.uniform(0.5, 2, count)
    y = rng.normal(1, np.hypot(spread, errors))

    def model():
        mu, tau = mz.sample("mu", dist.Normal(0, 5)), mz.sample("tau", dist.HalfCauchy(5))
        theta = mz.sample("theta", dist.Normal(mu, tau), dims={"group": count})
        mz.deterministic("watched", tau.log())
        mz.sample("y", dist.Normal(theta, errors), obs=y)

    logs = np.linspace(-12, 6, 3001)
    variances = errors**2 + np.exp(2 * logs)[:, None]
    precision, pull = (1 / variances).sum(1) + 1 / 25, (y / variances).sum(1)
    misfit = (np.log(variances) + y**2 / variances).sum(1) - pull**2 / precision + np.log(precision)
    return model, *moments(logs, logs - np.log1p(np.exp(2 * logs) / 25) - misfit / 2)


def trend(count, terms):
    """Calendar years and columns of any size, under priors a million times too wide."""
    rng = np.random.default_rng(0)
    others = rng.normal(size=(count, terms - 2)) * 10.0 ** rng.integers(-3, 4, terms - 2)
    design = np.c_[np.ones(count), rng.uniform(1950, 2020, count), others]
    y = rng.normal(280 + 0.02 * design[:, 1], 0.7)

    def model():
        weights = mz.sample("weights", dist.Normal(0, 1e4), dims={"term": terms})
        noise = mz.sample("noise", dist.HalfCauchy(1))
        mz.deterministic("watched", weights[1])
        mz.sample("y", dist.Normal(mz.data(design) @ weights, noise), obs=y)

    best, (squares,), *_ = np.linalg.lstsq(design, y)
    variance = squares / (count - terms) * np.linalg.inv(design.T @ design)[1, 1]
    return model, best[1], np.sqrt(variance)


def frequency():
    """Dozens of side peaks."""
    rng = np.random.default_rng(0)
    times = rng.uniform(0, 100, 1000)
    y = rng.normal(0.5 * np.sin(2.1 * times + 1), 1)

    def model():
        phase = mz.sample("watched", dist.Uniform(0, 5)) * mz.data(times)
        odd, even = mz.sample("amplitude", dist.Normal(0, 1), dims={"part": 2})
        noise = mz.sample("noise", dist.HalfNormal(2))
        mz.sample("y", dist.Normal(odd * phase.sin() + even * phase.cos(), noise), obs=y)

    grid = np.linspace(2.08, 2.12, 401)
    fits = (np.linalg.lstsq(np.c_[np.sin(w * times), np.cos(w * times)], y) for w in grid)
    return model, *moments(grid, -499 * np.log([fit[1][0] for fit in fits]))


def ridge():
    """The data fix only a product, so the posterior is thin and curved."""
    y = np.array([1, -1, 0.5, 2, 0.1])

    def model():
        size = mz.sample("watched", dist.Normal(0, 1)).exp()
        shape = mz.sample("shape", dist.Normal(0, 1), dims={"entry": 5})
        mz.sample("y", dist.Normal(size * shape, 0.02), obs=y)

    logs = np.linspace(-4, 4, 2001)
    heights = stats.norm.logpdf(y, 0, np.hypot(np.exp(logs), 0.02)[:, None]).sum(1)
    return model, *moments(logs, heights - logs**2 / 2)


def random_walk(count):
    rng = np.random.default_rng(0)
    y = rng.normal(np.cumsum(0.2 * rng.normal(size=count)), 0.5)

    def model():
        size = mz.sample("watched", dist.Normal(-1, 1)).exp()
        steps = mz.sample("steps", dist.Normal(0, size), dims={"time": count})
        mz.sample("y", dist.Normal(torch.cumsum(steps, 0), 0.5), obs=y)

    times, logs = np.arange(1.0, count + 1), np.linspace(-3, 0, 501)
    spectrum, modes = np.linalg.eigh(np.minimum.outer(times, times))
    deviations = np.sqrt(np.exp(2 * logs)[:, None] * spectrum + 0.25)
    heights = stats.norm.logpdf(y @ modes, 0, deviations).sum(1)
    return model, *moments(logs, heights - (logs + 1) ** 2 / 2)


def deep_capacity(folder):
    """GISS-E2-R under wide priors. The reference is the evidence at each of 11 capacities."""
    table = pd.read_csv(folder / "cmip5_cummins.csv").set_index(["experiment", "model", "year"])
    record = table.sort_index().loc["abrupt4xCO2", "GISS"][["tas", "rndt"]].to_xarray()
    priors = {f"capacity_{n}": dist.LogNormal(np.log(c), 0.9) for n, c in ((2, 15), (3, 100))}
    model = mz.with_priors(mz.models.abrupt_4xco2(record), priors)
    logs, heights = np.array([2.2, 2.9, 3.4, 3.8, 4.1, 4.35, 4.55, 4.7, 4.8, 4.9, 5]), []
    for capacity in np.exp(logs):
        held = mz.condition(model, {"capacity_3": capacity})
        fit = mz.infer(held, "laplace", draws=1000, seed=0, progress=False)
        heights.append(special.logsumexp(fit["sample_stats"]["log_weight"]))
    grid = np.linspace(logs[0], logs[-1], 601)
    heights = interpolate.CubicSpline(logs, heights + logs)(grid)
    return model, *moments(np.exp(grid), heights), "capacity_3"


PROBLEMS = {
    "8 groups, centred, weak data": partial(hierarchy, 8, 0.5),
    "20 groups, centred, strong data": partial(hierarchy, 20, 30.0),
    "100 groups, centred": partial(hierarchy, 100, 1.5),
    "Trend, 20,000 readings": partial(trend, 20_000, 6),
    "Trend, 300 terms": partial(trend, 1000, 300),
    "Frequency of a wave": frequency,
    "Curved ridge": ridge,
    "Random walk, 200 steps": partial(random_walk, 200),
}


def measure(seeds, model, mean, deviation, watched="watched"):
    runs = [timed(partial(mz.infer, model, seed=seed, progress=False)) for seed in range(seeds)]
    draws = [fit["posterior"][watched].to_numpy() for fit, _ in runs]
    widths = [values.std() / deviation for values in draws]
    return (
        ", ".join(sorted({fit.attrs["method"] for fit, _ in runs})),
        f"{sum(fit.attrs['converged'] for fit, _ in runs)} of {seeds}",
        f"{np.median([cost.cpu for _, cost in runs]):.1f}",
        f"{max(abs(values.mean() - mean) for values in draws) / deviation:.2f}",
        f"{min(widths):.2f} to {max(widths):.2f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cmip5", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if options.cmip5:
        PROBLEMS["GISS, deep capacity"] = partial(deep_capacity, options.cmip5)
    warnings.simplefilter("ignore", mz.ConvergenceWarning)
    print_header("Problem", "Method", "Converged", "CPU s", "Worst mean", "Deviation over exact")
    for name, build in PROBLEMS.items():
        print_row(name, *measure(options.seeds, *build()))


if __name__ == "__main__":
    main()
