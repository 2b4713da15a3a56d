import math
import re

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import mizzle as mz
from mizzle import dist
from mizzle.models import CloudAdvection, WindFieldAdvection

TURN = 2 * math.pi / 36_000


def plane(size=64, dt=600.0, **options):
    """A square of 128 km about the origin, with y descending; and its x and y in km."""
    axis = xr.DataArray(np.linspace(-64, 64, size), attrs={"units": "km"})
    dynamics = WindFieldAdvection(mz.Grid(y=axis[::-1], x=axis), dt=dt, **options)
    return dynamics, *np.meshgrid(axis, axis[::-1])


def blob(x, y, east=25.0, north=0.0, variance=80.0):
    return np.exp(-((x - east) ** 2 + (y - north) ** 2) / (2 * variance)) / variance


def turning(x, y):
    return {"cloud": blob(x, y), "u": -1e3 * TURN * y, "v": 1e3 * TURN * x}


def test_a_turning_blob_follows_the_closed_form(device):
    dynamics, x, y = plane(96, dt=300.0)
    params = {"diffusivity": 2000.0, "growth": -5e-5}
    cloud = mz.simulate(dynamics, [0, 9000], turning(x, y), params, device=device)["cloud"][1]
    exact = blob(x, y, 0, 25, 80 + 36) * math.exp(-0.45)
    np.testing.assert_allclose(cloud, exact, atol=0.004 * exact.max())


def quarter_turn_error(size, dt, east):
    dynamics, x, y = plane(size, dt)
    start = {**turning(x, y), "cloud": blob(x, y, east)}
    return np.abs(dynamics.advance(start, {}, 0, 9000)["cloud"].numpy() - blob(x, y, 0, east)).max()


def test_it_is_second_order_in_time_and_third_in_space():
    assert quarter_turn_error(256, 2250, 25) / quarter_turn_error(256, 1125, 25) == pytest.approx(
        4, rel=0.15
    )
    # About the centre a round blob only gains the error of each interpolation.
    assert quarter_turn_error(32, 100, 25) / quarter_turn_error(64, 100, 25) > 4
    coarse, fine = (one_step_error(size) for size in (48, 96))
    assert coarse / fine > 7


def one_step_error(size):
    dynamics, x, y = plane(size)
    u = 0.3 * 128e3 / (size - 1) / 600
    end = dynamics.advance({"cloud": blob(x, y), "u": u + 0 * x, "v": u + 0 * x}, {}, 0, 600)
    return np.abs(end["cloud"].numpy() - blob(x, y, 25 + 0.6 * u, 0.6 * u)).max()


def test_a_wind_without_divergence_conserves_the_cloud():
    dynamics, x, y = plane(128, dt=150.0)
    east, north = np.pi * x / 128, np.pi * y / 128
    winds = {"u": 15 * np.cos(east) * np.sin(north), "v": -15 * np.sin(east) * np.cos(north)}
    cloud = mz.simulate(dynamics, [0, 7200], {"cloud": blob(x, y), **winds})["cloud"]
    assert np.abs(cloud[1] - cloud[0]).max() > 0.9 * cloud.max()
    for power, tolerance in ((1, 5e-4), (2, 5e-3)):
        before, after = (cloud**power).sum(("y", "x")).values
        assert after == pytest.approx(before, rel=tolerance)


@given(st.floats(-30, 30), st.floats(-30, 30))
def test_a_uniform_wind_never_amplifies_and_agrees_with_the_uniform_model(u, v):
    dynamics, x, y = plane(48)
    winds, times = {"u": u + 0 * x, "v": v + 0 * x}, [0, 600, 1200]
    noise = np.pad(np.random.default_rng(0).normal(size=(40, 40)), 4)
    squares = dynamics.rollout({"cloud": noise, **winds}, {}, times)["cloud"].square().sum((1, 2))
    assert (squares.diff() <= 1e-9).all()
    start = {"cloud": blob(x, y, 0)}
    uniform = CloudAdvection(dynamics.grid).rollout(start, {"u": u, "v": v}, times)["cloud"]
    ours = dynamics.rollout({**start, **winds}, {}, times)["cloud"]
    np.testing.assert_allclose(ours, uniform, atol=4e-4 * uniform.max())


@pytest.mark.parametrize("speed", [0.0, 8.0])
def test_gradients_match_finite_differences(speed):
    dynamics, x, y = plane(12)
    start, weights = torch.tensor(blob(x, y, 0, 0, 300) * 300), torch.tensor(blob(x, y, 5, 9, 100))
    start[2, 3] = math.nan if speed else start[2, 3]

    def loss(u, v, diffusivity, growth):
        params = {"diffusivity": 1e3 * diffusivity, "growth": 1e-3 * growth}
        end = dynamics.advance({"cloud": start, "u": u, "v": v}, params, 0, 1200)["cloud"]
        return (end * weights)[4:-3, 3:-3].sum()

    values = (speed * np.sin(y / 40 + 1), speed * np.cos(x / 50), 2.0, 0.1)
    inputs = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]
    assert torch.autograd.gradcheck(loss, inputs, atol=1e-9, rtol=1e-4)


def test_a_batch_equals_one_at_a_time_and_gaps_spoil_nothing():
    dynamics, x, y = plane(200, inflow=math.nan)
    start = {**turning(x, y), "cloud": np.where(blob(x, y) > 0.01, np.nan, 1.0)}
    start["u"] = np.stack([start["u"], start["u"] + 5, np.where(x > 50, np.nan, 0.0)])
    together = dynamics.advance(start, {"diffusivity": 10.0}, 0, 900)["cloud"]
    for index, u in enumerate(start["u"]):
        alone = dynamics.advance({**start, "u": u}, {"diffusivity": 10.0}, 0, 900)["cloud"]
        np.testing.assert_allclose(together[index], alone, atol=1e-12)
        assert 0.7 < alone.isfinite().double().mean() < 0.99
    np.testing.assert_allclose(together[together.isfinite()], 1)


def test_it_is_calibrated_pixel_by_pixel_in_a_users_own_model(caplog):
    dynamics, x, y = plane(20)
    start = turning(x, y)
    seen = mz.simulate(dynamics, [0, 1200], start, {"growth": 1e-4})["cloud"][1]

    def model():
        rate = mz.sample("rate", dist.Normal(0.0, 2.0))
        state = {"cloud": start["cloud"], **{n: rate * mz.data(start[n]) for n in "uv"}}
        cloud = dynamics.advance(state, dynamics.sample_parameters("growth"), 0, 1200)["cloud"]
        mz.sample("seen", dist.Normal(cloud, 1e-4), obs=seen)

    table = mz.summary(mz.infer(model, "map", seed=0, progress=False))
    np.testing.assert_allclose(table["estimate"], [1, 1e-4], rtol=0.01)
    assert "one draw at a time" not in caplog.text


def test_too_long_a_step_is_refused_with_one_that_works():
    dynamics, x, y = plane(dt=9000.0)
    with pytest.raises(mz.ModelError, match=r"0.17 m/s in a kilometre.*cross") as refusal:
        mz.simulate(dynamics, [0, 9000], turning(x, y))
    works = float(re.search(r"dt = (\S+) works", str(refusal.value))[1])
    assert mz.simulate(plane(dt=works)[0], [0, 9000], turning(x, y))["cloud"].notnull().all()
    with pytest.raises(mz.ModelError, match=r"outside its bounds.*default, 0, works"):
        mz.simulate(dynamics, [0, 60], turning(x, y), {"diffusivity": -1.0})


@pytest.mark.parametrize("kind", [CloudAdvection, WindFieldAdvection])
def test_an_image_on_a_turned_map_moves_east(kind):
    _, across, along = plane()
    east, north = 0.8 * across - 0.6 * along, 0.6 * across + 0.8 * along
    places = {"lat": (("j", "i"), north / 111.195), "lon": (("j", "i"), east / 111.195)}
    fields = {"rain": blob(east, north, 0), "u": 20.0 + 0 * east, "v": 0 * east}
    data = xr.Dataset({name: (("j", "i"), field) for name, field in fields.items()}, places)
    dynamics = kind(observations=data)
    run = mz.simulate(dynamics, [0, 600], data, {"u": 20.0} if kind is CloudAdvection else {})
    np.testing.assert_allclose(run["cloud"][1], blob(east, north, 12), atol=2e-5)
    unprompted = mz.simulate(
        dynamics, [0, 600], None, {"u": 20.0} if kind is CloudAdvection else {}
    )
    np.testing.assert_array_equal(unprompted["cloud"], run["cloud"])
