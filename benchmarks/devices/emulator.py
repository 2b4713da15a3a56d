"""An emulator of 64 outputs from 1,000 runs of 20 parameters, and its error on 2,000 more."""

import sys
from pathlib import Path

import numpy as np

from mizzle.emulators import GaussianProcess

RUNS, PARAMETERS, OUTPUTS = 1000, 20, 64


def ensemble():
    generator = np.random.default_rng(0)
    x = generator.random((RUNS + 2000, PARAMETERS))
    slopes = generator.normal(size=(2, PARAMETERS, OUTPUTS)) * 0.8 ** np.arange(PARAMETERS)[:, None]
    y = np.sin(2 * x @ slopes[0]) + np.tanh(x @ slopes[1])
    y = (y - y.mean(0)) / y.std(0) + generator.normal(0, 0.05, y.shape)
    return x[:RUNS], y[:RUNS], x[RUNS:], y[RUNS:]


def prepare(device: str):
    x, y, new, truth = ensemble()

    def run():
        predicted = GaussianProcess(device=device).fit(x, y).predict(new)
        return np.sqrt(((predicted - truth) ** 2).mean(0))[::8]

    return run


def prepare_peer(device: str):
    sys.path.append(str(Path(__file__).parents[1] / "peers"))
    from emulator_peers import fit_gpytorch

    x, y, new, truth = ensemble()

    def run():
        # One batch is the quicker way on a GPU, and one output at a time on a CPU.
        groups = y.T.copy()[:, None] if device == "cpu" else [y.T.copy()]
        predicted = np.vstack([fit_gpytorch(x, group, device)(new)[0] for group in groups]).T
        return np.sqrt(((predicted - truth) ** 2).mean(0))[::8]

    return run
