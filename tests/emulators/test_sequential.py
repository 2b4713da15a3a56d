"""Calibrate, emulate, sample: against direct calibration, and after a killed job."""

from functools import partial

import numpy as np
import pytest
import torch
import xarray as xr

import mizzle as mz
from mizzle import dist
from mizzle.emulators import (
    Simulation,
    calibrate_emulate_sample,
)
from mizzle.models import FunctionSimulator, Lorenz63

QUIET = {"seed": 0, "progress": False}
SQUARE = {"a": (0, 1), "b": (0, 1)}


class Noisy:
    """A simulator whose noise differs with each design, and which can be stopped in a round."""

    def __init__(self, stop_at=None, bias=0.0):
        self.made, self.stop_at, self.bias = 0, stop_at, bias

    def run(self, design):
        # A round has eight runs, and the checks on resuming have fewer.
        if len(design) == 8:
            if self.made == self.stop_at:
                raise KeyboardInterrupt
            self.made += 8
        seed = design.round(9).mul(1e9).to_numpy(int).ravel()
        noise = np.random.default_rng(seed).normal(self.bias, 0.01, len(design))
        a, b = design["a"].to_numpy(), design["b"].to_numpy()
        return xr.Dataset({"u": ("run", a + b**2 + noise), "kg/m2": ("run", a - b)})


def sampled(simulator, observed=(("u", 0.7), ("kg/m2", 0.1)), **options):
    settings = {"error": 0.05, "runs": 24, "rounds": 3, "method": "map", "progress": False}
    return calibrate_emulate_sample(simulator, dict(observed), SQUARE, **settings | options)


def test_a_stopped_run_resumes_and_makes_no_round_twice(tmp_path):
    path, whole, simulator = tmp_path / "checkpoint.nc", sampled(Noisy(), seed=3), Noisy(16)
    with pytest.raises(KeyboardInterrupt):
        sampled(simulator, seed=3, checkpoint=path)
    simulator.stop_at = None
    for changed in ({"error": 0.06}, {"runs": 27}):
        with pytest.raises(mz.SettingsError, match="run with other"):
            sampled(simulator, checkpoint=path, **changed)
    resumed = sampled(simulator, checkpoint=path)
    assert simulator.made == 24 and list(tmp_path.iterdir()) == [path]
    xr.testing.assert_identical(resumed.runs, whole.runs)
    xr.testing.assert_equal(resumed.fit["posterior"], whole.fit["posterior"])


def test_the_first_round_outlives_a_mistake_in_the_observations(tmp_path):
    simulator, checkpoint = Noisy(8), mz.Checkpoint(path=tmp_path / "checkpoint.nc", every=1e3)
    with pytest.raises(mz.DataError, match="no output 'v'"):
        sampled(simulator, {"v": 0.7}, checkpoint=checkpoint, seed=0)
    with pytest.raises(KeyboardInterrupt):
        sampled(simulator, checkpoint=checkpoint)
    assert simulator.made == 8


def exact(power):
    return FunctionSimulator(lambda a, b: {"u": a + b**power, "kg/m2": a - b})


@pytest.mark.parametrize(("make", "old", "new"), [(exact, 2, 2.1), (partial(Noisy, None), 0, 0.5)])
def test_a_changed_simulator_is_refused(make, old, new, tmp_path):
    options = {"runs": 8, "rounds": 1, "seed": 0, "checkpoint": tmp_path / "checkpoint.nc"}
    first = sampled(make(old), **options)
    with pytest.raises(mz.SettingsError, match="other outputs from its simulator"):
        sampled(make(new), **options)
    xr.testing.assert_identical(sampled(make(old), **options).runs, first.runs)


@pytest.mark.slow
def test_workers_make_the_same_runs(clusters):
    simulator = FunctionSimulator(lambda a, b: {"u": a + b**2, "v": a - b})
    alone, shared = (
        sampled(simulator, {"u": 0.7, "v": 0.1}, rounds=3, seed=0, client=client).runs
        for client in (None, clusters[2])
    )
    np.testing.assert_allclose(alone["a"], shared["a"], atol=1e-6)


def test_dynamics_with_random_starts_take_the_seed():
    simulator, options = Simulation(Lorenz63(), [0.1], ["z"]), {"runs": 8, "rounds": 1, **QUIET}
    first, second = (
        calibrate_emulate_sample(
            simulator, {"z": [24.0]}, {"rho": (20, 30)}, error=3.0, method="map", **options
        )
        for _ in range(2)
    )
    xr.testing.assert_equal(first.runs, second.runs)


def test_calibrate_emulate_sample_agrees_with_direct_calibration():
    times, priors = (
        np.linspace(0.2, 3, 12),
        {"size": dist.LogNormal(0, 0.5), "rate": dist.Gamma(4, 4)},
    )
    observed = 1.5 * np.exp(-0.7 * times) + np.random.default_rng(0).normal(0, 0.02, 12)

    def model():
        size, rate = (mz.sample(name, prior) for name, prior in priors.items())
        mz.sample("y", dist.Normal(size * torch.exp(-rate * mz.data(times)), 0.02), obs=observed)

    simulator = FunctionSimulator(
        lambda size, rate: {"y": xr.DataArray(size * np.exp(-rate * times), {"t": times})}
    )
    result = calibrate_emulate_sample(
        simulator, observed, priors, error=0.02, runs=42, rounds=4, **QUIET
    )
    ours, direct = (mz.summary(fit).sort_index() for fit in (result.fit, mz.infer(model, **QUIET)))
    assert result.runs.sizes["run"] == 42
    assert (abs(ours["mean"] - direct["mean"]) < 0.2 * direct["sd"]).all()
    np.testing.assert_allclose(ours["sd"], direct["sd"], rtol=0.15)
