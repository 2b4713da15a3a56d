import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mizzle as mz
from mizzle.models import ClosedLorenz96, Lorenz63, Lorenz96, TwoScaleLorenz96


def attractor(dynamics, members, spin_up, **options):
    run = mz.simulate(dynamics, [0], members=members, spin_up=spin_up, seed=0, **options)
    return {name: torch.from_numpy(run[name].values[:, 0]) for name in dynamics.variables}


def leading_exponent(dynamics, members, duration):
    """The mean growth rate of a small difference, which is shrunk again after each unit of time."""
    state = attractor(dynamics, members, 15)
    pair = {name: torch.stack([value, value + 1e-8]) for name, value in state.items()}
    growth = []
    for _ in range(duration + 5):
        pair = dynamics.advance(pair, {}, 0, 1)
        gaps = {name: (value[1] - value[0]).reshape(members, -1) for name, value in pair.items()}
        ratio = torch.cat([*gaps.values()], 1).norm(dim=1, keepdim=True) / 1e-8
        for name, value in pair.items():
            value[1] = value[0] + (gaps[name] / ratio).view_as(value[0])
        growth.append(ratio.log().mean())
    return float(np.mean(growth[5:]))


@torch.no_grad()
def test_leading_exponents_are_the_published_ones():
    assert leading_exponent(Lorenz63(), 1000, 30) == pytest.approx(0.906, abs=0.005)
    # Lorenz and Emanuel give a doubling time of 0.42.
    assert np.log(2) / leading_exponent(Lorenz96(), 200, 20) == pytest.approx(0.42, abs=0.02)


def test_the_climate_of_lorenz96_is_the_published_one(device):
    x = mz.simulate(Lorenz96(), [0], members=1000, spin_up=10, seed=0, device=device)["x"]
    assert (float(x.mean()), float(x.std())) == pytest.approx((2.3, 3.6), abs=0.07)


@given(st.integers(0, 1000), st.integers(4, 9), st.integers(1, 5))
def test_advection_and_coupling_conserve_energy(seed, size, fast_size):
    rng = np.random.default_rng(seed)
    x, y = torch.tensor(rng.normal(size=size)), torch.tensor(rng.normal(size=(size, fast_size)))
    dynamics = TwoScaleLorenz96(size, fast_size)
    params = dynamics.complete(dict(zip(dynamics.parameters, rng.uniform(1, 9, 4), strict=True)))
    rates = dynamics.tendency({"x": x, "y": y}, params, 0.0)
    forced = params["forcing"] * x.sum() - x @ x
    power = x @ rates["x"] + (y * rates["y"]).sum()
    assert float(power) == pytest.approx(float(forced - params["speed_ratio"] * y.square().sum()))
    one_scale = Lorenz96(size).tendency({"x": x}, params, 0.0)["x"]
    assert float(x @ one_scale) == pytest.approx(float(forced))


def test_the_two_scale_tendency_is_lorenzs():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=4), rng.normal(size=12)
    dynamics = TwoScaleLorenz96(4, 3)
    params = dynamics.complete({"coupling": 2, "amplitude_ratio": 5, "speed_ratio": 3})
    rates = dynamics.tendency({"x": torch.tensor(x), "y": torch.tensor(y).view(4, 3)}, params, 0)
    for j in range(12):
        k = j // 3
        fast = -15 * y[(j + 1) % 12] * (y[(j + 2) % 12] - y[j - 1]) - 3 * y[j] + 1.2 * x[k]
        slow = (
            -x[k - 1] * (x[k - 2] - x[(k + 1) % 4]) - x[k] + 20 - 1.2 * y[3 * k : 3 * k + 3].sum()
        )
        assert (float(rates["y"][k, j % 3]), float(rates["x"][k])) == pytest.approx((fast, slow))


def test_the_default_closure_follows_the_two_scale_drag():
    run = mz.simulate(TwoScaleLorenz96(), np.arange(0, 2, 0.1), members=32, spin_up=2, seed=0)
    fitted = np.polynomial.Polynomial.fit(run["x"].values.ravel(), run["drag"].values.ravel(), 3)
    default = np.polynomial.Polynomial(
        [p.default for p in ClosedLorenz96().parameters.values()][1:]
    )
    np.testing.assert_allclose(default(np.arange(-5, 13)), fitted(np.arange(-5, 13)), atol=0.3)


@pytest.mark.parametrize(
    "dynamics", [Lorenz63(), Lorenz96(5), ClosedLorenz96(4), TwoScaleLorenz96(4, 2)], ids=type
)
def test_gradients_match_finite_differences_in_a_batch(dynamics):
    state = attractor(dynamics, 2, 0.1)
    params = {name: value.repeat(2) for name, value in dynamics.complete({}).items()}

    def end(*values):
        named = dict(zip([*state, *params], values, strict=True))
        parts = ({name: named[name] for name in group} for group in (state, params))
        return tuple(dynamics.advance(*parts, 0, 3 * dynamics.dt).values())

    inputs = [value.clone().requires_grad_() for value in (*state.values(), *params.values())]
    assert torch.autograd.gradcheck(end, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("dynamics", "truth"),
    [
        (Lorenz63(0.025), {"sigma": 11.0, "rho": 26.0, "beta": 2.3}),
        (Lorenz96(8), {"forcing": 9.0}),
    ],
    ids=["63", "96"],
)
def test_a_short_trajectory_gives_back_the_parameters(dynamics, truth):
    start = (
        {"x": 3 * np.sin(np.arange(8) ** 2)} if dynamics.grid.sizes else {"x": 1, "y": 5, "z": 9}
    )
    run = mz.simulate(dynamics, np.arange(11) * 0.05, start, truth)
    rng = np.random.default_rng(0)
    seen = run.map(lambda field: field + rng.normal(0, 0.2, field.shape))
    fit = mz.infer(mz.trajectory_model(dynamics, seen, error=0.2), seed=0, progress=False)
    table = mz.summary(fit)
    for name, value in truth.items():
        assert abs(table.loc[name, "mean"] - value) < 3 * table.loc[name, "sd"] < 0.25 * value
