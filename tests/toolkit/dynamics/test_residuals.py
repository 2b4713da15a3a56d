import numpy as np
import pytest
import torch
import xarray as xr
from scipy import signal, stats

import mizzle as mz
from mizzle import dist
from mizzle.dynamics.residuals import Residuals

TIMES = np.arange(120.0)


class Drift(mz.Dynamics):
    variables = {"x": mz.Variable("position", "m")}
    parameters = {"speed": mz.Parameter("speed", "m s-1", 0.0, dist.Normal(0, 1))}
    takes_batches = True

    def step(self, state, params, time, dt):
        return {"x": state["x"] + params["speed"] * dt}


def observed(correlation, seed=0):
    white = np.random.default_rng(seed).normal(0, np.sqrt(1 - correlation**2), 170)
    red = signal.lfilter([1], [1, -correlation], white)[50:]
    return xr.DataArray(0.1 * TIMES + red, {"time": TIMES}, name="x")


@pytest.mark.parametrize("seed", range(3))
def test_the_density_is_that_of_red_noise_with_gaps_and_uneven_times(seed):
    rng = np.random.default_rng(seed)
    times, values = np.cumsum(rng.uniform(1, 3, 9)), rng.normal(size=(9, 3))
    values[rng.random((9, 3)) < 0.3] = np.nan
    seen = [~np.isnan(column) for column in values.T]
    usual = np.median(np.concatenate([np.diff(times[at]) for at in seen]))
    exact = sum(
        stats.multivariate_normal(cov=4 * 0.7 ** abs((times[at] - times[at, None]) / usual)).logpdf(
            column[at] - 0.5
        )
        for column, at in zip(values.T, seen, strict=True)
    )
    given = (torch.tensor(x, dtype=torch.float64) for x in (np.full((9, 3), 0.5), 2, 0.7))
    independent = np.nansum(stats.norm(0.5, 2).logpdf(values))
    assert independent + Residuals(values, times).correction(*given) == pytest.approx(exact)


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_an_interval_allows_for_misfits_that_persist(correlation):
    model = mz.trajectory_model(Drift(), observed(correlation))
    speed = mz.infer(model, seed=0, progress=False)["posterior"]["speed"]
    design = np.column_stack([TIMES, np.ones(120)])
    weighted = np.linalg.solve(correlation ** abs(TIMES - TIMES[:, None]), design)
    exact = np.sqrt(np.linalg.inv(design.T @ weighted)[0, 0])
    assert 0.8 * exact < speed.std() < 1.4 * exact and abs(speed.mean() - 0.1) < 3 * exact


@pytest.mark.parametrize(
    ("correlation", "error", "message"), [(0.8, 1.0, "follows the last"), (0, 0.1, "misses 'x' by")]
)
def test_a_stated_error_that_the_misfits_belie_is_told(correlation, error, message):
    model = mz.trajectory_model(Drift(), observed(correlation), error=error)
    with pytest.warns(mz.ConvergenceWarning, match=message):
        mz.infer(model, "map", seed=0, progress=False)
