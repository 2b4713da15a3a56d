import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from mizzle import dist
from mizzle.dynamics.base import Parameter, Variable
from mizzle.dynamics.grid import Grid
from mizzle.dynamics.spectral_steppers import SpectralDynamics, longest_step


class Oscillator(SpectralDynamics):
    """dz/dt = (i (frequency + bend |z|^2) - drag - damping) z, with the damping taken exactly."""

    grid = Grid(part=2)
    variables = {"z": Variable("amplitude", "1", "part")}
    parameters = {
        name: Parameter(name, "1", 0.0, dist.Normal(0, 1))
        for name in ("frequency", "bend", "drag", "damping")
    }

    def __init__(self, dt):
        self.dt, self.calls = dt, 0

    def analyse(self, state):
        return state

    synthesise = analyse

    def coefficients(self, params):
        return {name: value[..., None] for name, value in params.items()}

    def damping(self, params):
        return {"z": params["damping"][..., None]}

    def tendency(self, spectra, coefficients):
        self.calls += 1
        z = spectra["z"]
        rate = coefficients["frequency"] + coefficients["bend"] * (z * z).sum(-1, keepdim=True)
        return {"z": rate * torch.stack([-z[..., 1], z[..., 0]], -1) - coefficients["drag"] * z}


START = {"z": [1.0, 0.0]}


@pytest.mark.parametrize("damping", [0.0, 0.7])
@pytest.mark.parametrize("restart", [False, True], ids=["Adams-Bashforth", "Runge-Kutta"])
def test_the_order_is_three(damping, restart):
    params = {"frequency": 2.0, "bend": 1.5, "drag": 0.1, "damping": damping}

    def slope(time, z):
        return (1j * (2 + 1.5 * abs(z) ** 2) - 0.1 - damping) * z

    exact = solve_ivp(slope, (0, 1), [1 + 0j], rtol=1e-12, atol=1e-14).y[0, -1]
    errors = []
    for steps in (80, 160, 320):
        model, state = Oscillator(1 / steps), START
        for _ in range(steps if restart else 1):
            state = model.advance(state, params, 0, model.dt if restart else 1)
        errors.append(abs(complex(*state["z"]) - exact))
    np.testing.assert_allclose(-np.diff(np.log2(errors)), 3, atol=0.1)


def test_damping_is_exact_and_never_limits_the_step():
    end = Oscillator(0.5).advance(START, {"damping": 3.0}, 0, 5)
    assert float(end["z"][0]) == pytest.approx(math.exp(-15), rel=1e-12)
    end = Oscillator(0.5).advance(START, {"damping": 1e9, "frequency": 1.0}, 0, 5)
    assert end["z"].abs().max() < 1e-20


def test_damping_after_each_step_is_a_filter_on_plain_adams_bashforth():
    model = Oscillator(0.1)
    model.damps_after_steps = True
    run = model.rollout(START, {"frequency": 2.0, "damping": 5.0}, 0.1 * np.arange(4))
    oldest, older, last, new = torch.view_as_complex(run["z"]).numpy()
    plain = last + 0.2j * (23 * last - 16 * older + 5 * oldest) / 12
    assert new == pytest.approx(math.exp(-0.5) * plain, rel=1e-12)


@pytest.mark.parametrize("process", ["frequency", "drag"])
def test_the_longest_step_is_where_stability_ends(process):
    rates = ({process: 2.0}, {}) if process == "frequency" else ({}, {process: 2.0})
    limit, cause = longest_step(*rates)
    inside, outside = (
        Oscillator(dt).advance(START, {process: 2.0}, 0, 600 * dt)["z"].norm()
        for dt in (0.99 * limit, 1.03 * limit)
    )
    assert cause == process and inside < 1 < outside


def test_nothing_limits_a_model_at_rest():
    assert longest_step({"wind": 0.0}, {"drag": 0.0}) is None


def test_a_step_costs_one_tendency_however_often_the_state_is_kept():
    model = Oscillator(0.1)
    every = model.rollout(START, {"frequency": 1.0}, 0.1 * np.arange(21))
    assert model.calls == 20 + 4
    end = model.advance(START, {"frequency": 1.0}, 0, 2)
    torch.testing.assert_close(every["z"][-1], end["z"], rtol=0, atol=1e-14)


def test_a_batch_in_blocks_keeps_its_shape_and_order():
    frequency = torch.linspace(0, 1, 400, dtype=torch.float64)[:, None]
    start = torch.linspace(1, 2, 600, dtype=torch.float64).view(300, 2)
    run = Oscillator(0.01).rollout({"z": start}, {"frequency": frequency}, [0, 0.05, 0.1])
    exact = torch.view_as_complex(start) * torch.exp(0.1j * frequency)
    assert run["z"].shape == (3, 400, 300, 2)
    torch.testing.assert_close(torch.view_as_complex(run["z"][-1]), exact, rtol=0, atol=1e-6)
