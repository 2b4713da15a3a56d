"""A parameterisation learned from a climate, with no sight of the process that it stands for.

    python examples/lorenz96_closure.py

The two-scale Lorenz-96 model is the truth. A model of its large scales alone has a polynomial for
the small scales' drag, which is calibrated on four time averages of the large scales.
"""

import numpy as np
import pandas as pd

import mizzle as mz
from mizzle.models import ClosedLorenz96, TwoScaleLorenz96

SITES, TIMES = 36, np.arange(0, 50, 0.1)
STATISTICS = ["x", "x^2", "x^3", "x*x[site+1]"]


def calibrate(seed=0, progress=True):
    two_scale = TwoScaleLorenz96(SITES, fast_size=10, dt=0.005)
    truth = mz.simulate(two_scale, TIMES, spin_up=3, variables=["x", "drag"], seed=seed)
    closed = ClosedLorenz96(SITES, degree=2, dt=0.025)
    model = mz.statistics_model(closed, truth[["x"]], STATISTICS, spin_up=2, params={"forcing": 20})
    return truth, mz.infer(model, "eks", runs=4, ess=400, seed=seed, progress=progress)


def compare_drag(truth, fit):
    """The closure beside the mean of the true drag, where x is near each of a few values."""
    posterior, rows = fit["posterior"], {}
    for x in (-5, 0, 5, 10, 15):
        closure = sum(posterior[f"closure_{power}"] * x**power for power in range(3))
        true = truth["drag"].where(abs(truth["x"] - x) < 1).mean()
        rows[x] = {
            "true": float(true),
            "closure": float(closure.mean()),
            "sd": float(closure.std()),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("x")


def main():
    truth, fit = calibrate()
    print(mz.summary(fit).to_string(), compare_drag(truth, fit).round(2).to_string(), sep="\n\n")


if __name__ == "__main__":
    main()
