"""Twin experiments on time averages: how often the intervals hold the truth, and what a fit costs.

python benchmarks/chaotic_twins.py [--seeds N] [CASE ...]
"""

import argparse
import warnings
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

import mizzle as mz
from mizzle.models import ClosedLorenz96, Lorenz63, Lorenz96, TwoScaleLorenz96


@dataclass
class Case:
    dynamics: mz.Dynamics
    truth: dict
    statistics: list
    length: float
    spin_up: float
    interval: float = 0.1
    fixed: dict = field(default_factory=dict)
    settings: dict = field(default_factory=lambda: {"ess": 200})


CASES = {
    "lorenz63": Case(
        Lorenz63(dt=0.02),
        {"sigma": 11.0, "rho": 32.0, "beta": 2.4},
        ["z", "x^2", "y^2", "z^2"],
        length=200,
        spin_up=5,
    ),
    "lorenz96": Case(Lorenz96(), {"forcing": 9.5}, ["x", "x^2"], length=60, spin_up=3),
    "closed": Case(
        ClosedLorenz96(36, degree=1, dt=0.025),
        {"closure_0": 1.0, "closure_1": 0.3},
        ["x", "x^2", "x*x[site+1]"],
        length=50,
        spin_up=2,
        fixed={"forcing": 20.0},
    ),
    "two_scale": Case(
        TwoScaleLorenz96(12, fast_size=4, dt=0.005),
        {"forcing": 17.0, "coupling": 1.2, "amplitude_ratio": 8.0, "speed_ratio": 7.0},
        ["x", "y", "y^2", "x*y", "y*y[time+0.05]"],
        length=20,
        spin_up=1,
        interval=0.05,
        settings={"members": 10, "ess": 100},
    ),
}


def twin(case, seed):
    """For each parameter, the posterior's summary and the truth; and whether the fit converged."""
    times = np.arange(0, case.length, case.interval)
    record = mz.simulate(case.dynamics, times, None, case.truth | case.fixed, spin_up=10, seed=seed)
    model = mz.statistics_model(
        case.dynamics, record, case.statistics, spin_up=case.spin_up, params=case.fixed, seed=seed
    )
    with warnings.catch_warnings(action="ignore", category=mz.ConvergenceWarning):
        fit = mz.infer(model, "eks", runs=4, seed=seed, progress=False, **case.settings)
        table = mz.summary(fit)
    return table.assign(truth=pd.Series(case.truth), converged=fit.attrs["converged"])


def main():
    # Here, since a test runs the rest of this file from another folder.
    from harness import print_header, print_row, timed

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    print_header(
        *("Case", "Parameter", "Truth", "Mean", "Deviation", "RMS error in deviations"),
        *("In 90% interval", "Converged", "CPU s a fit"),
    )
    seeds = arguments.seeds
    for name in arguments.cases:
        fits, cost = timed(lambda name=name: pd.concat(twin(CASES[name], s) for s in range(seeds)))
        for parameter, rows in fits.groupby(level=0, sort=False):
            errors = (rows["mean"] - rows["truth"]) / rows["sd"]
            inside = rows["truth"].between(rows["5%"], rows["95%"]).sum()
            print_row(
                *(f"`{name}`", f"`{parameter}`", f"{rows['truth'].mean():g}"),
                *(f"{rows['mean'].mean():.3f}", f"{rows['sd'].mean():.2g}"),
                *(f"{np.sqrt(np.mean(errors**2)):.2f}", f"{inside} of {seeds}"),
                *(rows["converged"].sum(), f"{cost.cpu / seeds:.0f}"),
            )


if __name__ == "__main__":
    main()
