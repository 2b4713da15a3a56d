import numpy as np
import pytest
import torch
import xarray as xr

import mizzle as mz
from mizzle import dist


class Linear(mz.ODE):
    """dx/dt = A x + drift, written for one state, in Euler steps that a matrix reproduces."""

    dt, scheme, time_units = 0.25, "euler", "s"
    grid = mz.Grid(site=5)
    variables = {"x": mz.Variable("temperature", "K", ("site",))}
    parameters = {"drift": mz.Parameter("drift", "K s-1", 0.0, dist.Normal(0.0, 1.0))}
    rates = 0.2 * np.random.default_rng(0).normal(size=(5, 5))

    def tendency(self, state, params, time):
        return {"x": torch.as_tensor(self.rates).to(state["x"]) @ state["x"] + params["drift"]}

    def matrix(self, duration):
        return np.linalg.matrix_power(np.eye(5) + self.dt * self.rates, round(duration / self.dt))


class Still(mz.Dynamics):
    """Fields on any grid, to which nothing happens."""

    takes_batches = True

    def __init__(self, grid, **variables):
        self.grid = grid
        self.variables = variables or {"t": mz.Variable("temperature", "K", tuple(grid.sizes))}

    def step(self, state, params, time, dt):
        return state


@pytest.fixture
def linear():
    return Linear()


@pytest.fixture
def still():
    return Still


@pytest.fixture
def ensemble():
    values = np.random.default_rng(1).normal(size=(8, 5))
    return xr.Dataset({"x": (("member", "site"), values)})


@pytest.fixture
def stations():
    """Three stations between the sites of `linear`, with errors of their own."""
    values = np.random.default_rng(2).normal(size=(6, 3))
    coords = {"time": np.arange(1.0, 7.0), "site": ("station", [0.0, 1.25, 3.5])}
    return xr.Dataset(
        {
            "x": (("time", "station"), values, {"units": "K"}),
            "x_error": ("station", [0.5, 1.0, 2.0], {"units": "K"}),
        },
        coords,
    )


@pytest.fixture
def kalman(linear, ensemble):
    """The Kalman filter from the ensemble's moments: means, covariances and the log likelihood."""
    from scipy.stats import multivariate_normal

    def run(observations, drift=0.0):
        mean, covariance = ensemble["x"].mean("member").data, np.cov(ensemble["x"].T)
        rows = np.array([[np.interp(s, range(5), e) for e in np.eye(5)] for s in observations.site])
        means, covariances, total, now = [], [], 0.0, 0.0
        for time, values in zip(observations.time.data, observations["x"].data, strict=True):
            for _ in range(round((time - now) / linear.dt)):
                step = linear.matrix(linear.dt)
                mean, covariance = step @ mean + linear.dt * drift, step @ covariance @ step.T
            seen, now = np.isfinite(values), time
            if seen.any():
                h, errors = rows[seen], observations["x_error"].data[seen]
                expected = h @ covariance @ h.T + np.diag(errors**2)
                total += multivariate_normal(h @ mean, expected).logpdf(values[seen])
                gain = covariance @ h.T @ np.linalg.inv(expected)
                mean = mean + gain @ (values[seen] - h @ mean)
                covariance = covariance - gain @ h @ covariance
            means.append(mean)
            covariances.append(covariance)
        return np.array(means), np.array(covariances), total

    return run
