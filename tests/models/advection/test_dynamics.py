import math

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import mizzle as mz
from mizzle import dist
from mizzle.models import CloudAdvection

X = xr.DataArray(np.arange(96.0), dims="x", attrs={"units": "km"})
Y = xr.DataArray(np.arange(158.0, -1, -2), dims="y", attrs={"units": "km"})
DYNAMICS = CloudAdvection(mz.Grid(y=Y, x=X))


def blob(x=30.0, y=60.0, variance=36.0):
    return np.exp(-((X.values - x) ** 2 + (Y.values[:, None] - y) ** 2) / (2 * variance)) / variance


def test_a_blob_follows_the_closed_form_over_uneven_steps():
    times = np.array([0.0, 100.0, 450.0, 1000.0])
    params = {"u": 21.3, "v": 33.7, "diffusivity": 4000.0, "growth": -3e-4}
    cloud = mz.simulate(DYNAMICS, times, {"cloud": blob()}, params)["cloud"]
    for frame, t in zip(cloud.values, times, strict=True):
        exact = blob(30 + 0.0213 * t, 60 + 0.0337 * t, 36 + 0.008 * t) * math.exp(-3e-4 * t)
        np.testing.assert_allclose(frame, exact, atol=0.004 * exact.max())
    assert cloud.dims == ("time", "y", "x") and cloud["y"].attrs["units"] == "km"


@given(st.floats(-25, 25), st.floats(-25, 25))
def test_any_wind_is_stable(columns, rows):
    noise = np.random.default_rng(0).normal(size=blob().shape)
    cloud = mz.simulate(
        DYNAMICS, np.arange(6) * 1000.0, {"cloud": noise}, {"u": columns, "v": 2 * rows}
    )["cloud"]
    assert (np.diff((cloud**2).sum(("y", "x"))) <= 1e-9).all()


def test_twenty_pixels_a_step_is_exact_and_edges_are_open():
    start = np.random.default_rng(0).random(blob().shape)
    moved = mz.simulate(DYNAMICS, [0, 1000], {"cloud": start}, {"u": 20.0})["cloud"][1].values
    np.testing.assert_allclose(moved[:, 20:], start[:, :-20], atol=1e-12)
    np.testing.assert_allclose(moved[:, :20], 0, atol=1e-12)
    unknown = CloudAdvection(DYNAMICS.grid, inflow=math.nan)
    assert (
        mz.simulate(unknown, [0, 1000], {"cloud": start}, {"u": 20.0})["cloud"][1].isnull().sum()
        == 20 * 80
    )


def test_missing_pixels_travel_with_the_wind_and_spoil_nothing():
    start = np.ones(blob().shape)
    start[30:40, 30:40] = np.nan
    moved = mz.simulate(
        CloudAdvection(DYNAMICS.grid, inflow=1.0),
        [0, 1000],
        {"cloud": start},
        {"u": 10.3, "diffusivity": 100.0},
    )["cloud"][1].values
    assert np.isnan(moved[31:39, 41:49]).all() and 90 <= np.isnan(moved).sum() <= 110
    np.testing.assert_allclose(moved[~np.isnan(moved)], 1)


def test_gradients_match_finite_differences_beside_missing_pixels():
    start = blob()
    start[5:8, 5:8] = np.nan

    def loss(u, v, diffusivity, growth):
        params = {"u": u, "v": v, "diffusivity": 1e3 * diffusivity, "growth": 1e-3 * growth}
        cloud = DYNAMICS.rollout({"cloud": start}, params, [0, 300, 700])["cloud"]
        return (cloud[-1, 20:] * torch.from_numpy(blob(40, 70)[20:])).sum()

    inputs = [
        torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (7.3, 10.0, 1.0, 0.2)
    ]
    assert torch.autograd.gradcheck(loss, inputs, atol=1e-9)


def test_a_batch_of_parameters_equals_one_at_a_time():
    winds = [3.3, -40.0, 1e9]
    together = DYNAMICS.rollout({"cloud": blob()}, {"u": winds, "diffusivity": 500.0}, [0, 300])[
        "cloud"
    ]
    for index, u in enumerate(winds):
        alone = DYNAMICS.rollout({"cloud": blob()}, {"u": u, "diffusivity": 500.0}, [0, 300])[
            "cloud"
        ]
        np.testing.assert_allclose(together[:, index], alone, atol=1e-14)


def test_it_calibrates_pixel_by_pixel_in_a_users_own_model(caplog):
    dynamics = CloudAdvection(mz.Grid(y=Y[40:60], x=X[20:44]))
    start = blob()[40:60, 20:44]
    seen = mz.simulate(dynamics, [0, 300], {"cloud": start}, {"u": 8.0, "v": -5.0})["cloud"][1]

    def model():
        cloud = dynamics.rollout({"cloud": start}, dynamics.sample_parameters("u", "v"), [0, 300])[
            "cloud"
        ]
        mz.sample("seen", dist.Normal(cloud[1], 1e-3), obs=seen)

    table = mz.summary(mz.infer(model, "laplace", seed=0, draws=500, progress=False))
    np.testing.assert_allclose(table["mean"], [8, -5], atol=0.05)
    assert "one draw at a time" not in caplog.text


@pytest.mark.parametrize(
    ("times", "params", "message"),
    [
        ([0, 1], {"diffusivity": -1.0}, "diffusivity = -1 m2 s-1 is outside its bounds"),
        ([0, 1], {"wind": 1.0}, "no parameter 'wind'"),
        ([1, 0], {}, "Times must increase"),
    ],
)
def test_bad_runs_are_refused(times, params, message):
    with pytest.raises(mz.ModelError, match=message):
        mz.simulate(DYNAMICS, times, {"cloud": blob()}, params)
