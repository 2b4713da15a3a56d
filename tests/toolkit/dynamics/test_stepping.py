import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import mizzle as mz
from mizzle import dist
from mizzle.dynamics.steppers import SCHEMES
from mizzle.execution.tensors import Placement
from mizzle.models import Lorenz96


class Pendulum(mz.ODE):
    dt = 0.05
    variables = {
        "angle": mz.Variable("angle", "rad", initial=1.0),
        "rate": mz.Variable("rate of turning", "rad s-1"),
    }
    parameters = {
        "length": mz.Parameter("length", "m", 2.0, dist.LogNormal(0.7, 0.3), (0.01, 100.0)),
        "push": mz.Parameter("periodic push", "rad s-2", 0.0, dist.Normal(0.0, 1.0)),
    }

    def tendency(self, state, params, time):
        pull = -9.81 / params["length"] * torch.sin(state["angle"])
        return {"angle": state["rate"], "rate": pull + params["push"] * math.cos(3 * time)}


class Chain(mz.ODE):
    """Written for one state, with habits that would mix the members of a batch."""

    dt = 0.01
    grid = mz.Grid(box=3)
    variables = {"mass": mz.Variable("mass", "kg", "box", [1.0, 0.0, 0.0])}
    parameters = {"rate": mz.Parameter("rate", "s-1", 1.0, dist.LogNormal(0.0, 0.5))}

    def tendency(self, state, params, time):
        flow = params["rate"] * state["mass"] * np.array([1.0, 2.0, 0.0])
        change = torch.zeros(3)
        change[0], change[1], change[2] = -flow[0], flow[0] - flow[1], flow[1]
        return {"mass": change}


class Wander(mz.ODE):
    dt, noisy = 0.01, ("x",)
    variables = {"x": mz.Variable("x", "1")}
    parameters = {"damping": mz.Parameter("damping", "s-1", 2.0, dist.LogNormal(0.7, 0.3))}

    def tendency(self, state, params, time):
        return {"x": -params["damping"] * state["x"]}

    def noise_amplitude(self, state, params):
        return {"x": 3.0}


START = {"angle": 1.0, "rate": 0.0}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_order_of_convergence_with_forcing_that_changes_in_time(scheme):
    exact = solve_ivp(
        lambda t, s: [s[1], -9.81 / 2 * np.sin(s[0]) + np.cos(3 * t)],
        (0, 2),
        [1, 0],
        "DOP853",
        rtol=1e-13,
        atol=1e-14,
    ).y[:, -1]
    ends = [Pendulum(dt, scheme).advance(START, {"push": 1.0}, 0, 2) for dt in (0.02, 0.01)]
    coarse, fine = (np.linalg.norm(exact - [end["angle"], end["rate"]]) for end in ends)
    assert math.log2(coarse / fine) == pytest.approx(SCHEMES[scheme].order, abs=0.2)


@given(st.lists(st.floats(0.001, 0.7), min_size=1, max_size=4))
def test_output_at_any_times_conserves_energy(gaps):
    run = Pendulum(0.02).rollout(START, {}, np.cumsum([0, *gaps]))
    energy = run["rate"] ** 2 / 2 - 9.81 / 2 * run["angle"].cos()
    np.testing.assert_allclose(energy, energy[0], rtol=1e-6)


def test_rounded_times_add_no_steps():
    times = np.arange(40) * 0.05
    exact, rounded = (Pendulum().rollout(START, {}, t) for t in (times, times.astype("f4")))
    np.testing.assert_allclose(rounded["angle"], exact["angle"], atol=1e-6)


def test_a_model_for_one_state_takes_a_batch_as_long_as_its_grid(device):
    rates = np.array([0.5, 1.0, 3.0])
    with Placement.parse("float64", device).active():
        mass = Chain().advance({"mass": [1.0, 0, 0]}, {"rate": rates}, 0, 0.5)["mass"].cpu()
    first, second = np.exp(-rates / 2), np.exp(-rates / 2) - np.exp(-rates)
    np.testing.assert_allclose(mass, np.stack([first, second, 1 - first - second], 1), atol=1e-7)


def test_noise_gives_the_variance_of_an_ornstein_uhlenbeck_process(device):
    x = mz.simulate(Wander(), [0, 0.25, 2], members=20_000, seed=0, device=device)["x"]
    exact = 9 / 4 * (1 - np.exp(-4 * x["time"]))
    np.testing.assert_allclose(x.var("member"), exact, rtol=0.05)


def test_a_seed_gives_every_draw_the_same_noise_whatever_the_output_times():
    def end(damping, times=(0, 0.2)):
        return Wander().rollout({"x": 0.0}, {"damping": damping}, times, noise=7)["x"][-1]

    both = torch.vmap(end, randomness="different")(torch.tensor([2.0, 2.0], dtype=torch.float64))
    np.testing.assert_allclose(both, end(2.0, (0, 0.05, 0.2)))
    assert both[0] != 0


def test_noise_may_be_given_step_by_step():
    noise = {"x": torch.tensor([1.0, 0.0], dtype=torch.float64)}
    end = Wander().advance({"x": 0.0}, {}, 0, 0.02, noise)["x"]
    assert float(end) == pytest.approx(0.3 * math.exp(-0.02))
    with pytest.raises(mz.ModelError, match=r"shape \(3,\)"):
        Wander().advance({"x": 0.0}, {}, 0, 0.03, noise)
    with pytest.raises(mz.ModelError, match="is stochastic"):
        Wander().advance({"x": 0.0}, {}, 0, 0.03)


def saved_bytes(function):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        return function(), sum(sizes)


@pytest.mark.parametrize("noise", [0.0, 0.1])
@pytest.mark.parametrize("mapped", [False, True])
def test_gradients_through_a_long_run_are_right_and_keep_little(mapped, noise, device):
    dynamics, steps = Lorenz96(200, dt=0.005, noise=noise), 400
    start = np.sin(np.arange(200.0))

    def loss(forcing):
        x = dynamics.rollout({"x": start}, {"forcing": forcing}, [0, 0.5, 2.0], noise=0)["x"]
        return x.square().mean((0, -1))

    loss = torch.vmap(loss) if mapped else loss
    with Placement.parse("float64", device).active():
        forcing = torch.tensor([1.0, 3.0], dtype=torch.float64, device=device, requires_grad=True)
        value, kept = saved_bytes(lambda: loss(forcing))
        with torch.no_grad():
            expected = (loss(forcing + 1e-6) - loss(forcing - 1e-6)) / 2e-6
    (gradient,) = torch.autograd.grad(value.sum(), forcing)
    torch.testing.assert_close(gradient, expected, rtol=1e-6, atol=0)
    # A plain graph keeps eight states a step. The noise has to be kept.
    assert kept < (1.2 if noise else 0.2) * steps * 2 * start.nbytes


def test_a_long_run_of_a_users_model_is_fitted_by_gradients(monkeypatch):
    monkeypatch.setattr("mizzle.dynamics.marching._KEPT_STATE_BYTES", 0)
    seen = Chain(0.05).advance({"mass": [1.0, 0, 0]}, {"rate": 1.4}, 0, 1)["mass"]
    dynamics = Chain(0.05)

    def model():
        mass = dynamics.advance({"mass": [1.0, 0, 0]}, dynamics.sample_parameters(), 0, 1)["mass"]
        mz.sample("seen", dist.Normal(mass, 1e-3), obs=seen)

    fit = mz.infer(model, "map", seed=0, progress=False)
    assert fit["posterior"]["rate"].item() == pytest.approx(1.4, abs=1e-3)


@pytest.mark.parametrize(
    ("tendency", "message"),
    [
        (lambda s: {"angle": s["rate"]}, "must return a dictionary of angle, rate"),
        (lambda s: {"angle": torch.ones(2), "rate": 0.0}, r"gave 'angle' the shape \(2,\)"),
    ],
)
def test_a_wrong_tendency_is_named(tendency, message):
    class Wrong(Pendulum):
        def tendency(self, state, params, time):
            return tendency(state)

    with pytest.raises(mz.ModelError, match=message):
        Wrong().advance(START, {}, 0, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Pendulum(-1.0), "positive time step"),
        (lambda: Pendulum(scheme="rk44"), "Did you mean 'rk4'"),
        (lambda: Pendulum().advance(START, {}, 0, 1e9), "the limit is 100,000,000"),
        (lambda: Pendulum().advance({"angle": 1.0}, {}, 0, 1), "lacks rate"),
        (lambda: Chain().advance({"mass": [1.0, 0]}, {}, 0, 1), r"the grid's \(3,\)"),
        (lambda: Chain().advance({"mass": np.ones((2, 3))}, {"rate": [1, 2, 3]}, 0, 1), "batch"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(mz.MizzleError, match=message):
        call()
