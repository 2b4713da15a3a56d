"""Everyday Python in a model either works or names its line. It never gives a wrong gradient."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import mizzle as mz
from mizzle import dist
from mizzle.execution.random import Key
from mizzle.models import one_cloud
from mizzle.program.density import Density
from mizzle.program.run import Context
from mizzle.program.tracing import Program

TIMES = np.array([1.0, 2.0])
TIMES_32 = torch.tensor([1.0, 2.0])


def observed_through(predict):
    def model():
        x = mz.sample("x", dist.Normal(0.0, 1.0))
        mz.sample("y", dist.Normal(predict(x), 0.5), obs=[1.0, 2.5])

    return model


def density_of(model, memory=2**28):
    return Density(Program.inspect(model, Context(), Key(0), memory), Key(0))


def assigned(x):
    out = torch.zeros(2)
    out[0] = x
    out[1] += 2 * x
    return out


def accumulated(x):
    out = torch.zeros(2)
    out += x * TIMES
    return out


# Each is x * [1, 2].
BATCHED = {
    "draw times array": lambda x: x * TIMES,
    "array times draw": lambda x: TIMES * x,
    "array plus draw": lambda x: (np.zeros(2) + x) / (1 / TIMES),
    "numpy function": lambda x: np.log(np.exp(x)) * TIMES,
    "float32 constant": lambda x: x * TIMES_32,
    "linspace": lambda x: x * (torch.linspace(0.1, 0.2, 2) * 10),
    "whole numbers": lambda x: x * (torch.arange(1, 3) / 3 * 3),
    "tensor of draws": lambda x: torch.tensor([x, 2 * x]),
    "list of draws": lambda x: [x, 2 * x],
    "assignment": assigned,
    "in place": accumulated,
    "numpy sum": lambda x: np.sum(x * TIMES) / 3 * TIMES,
    "Series": lambda x: pd.Series(TIMES) * x,
    "index from data": lambda x: torch.stack([2 * x, x])[mz.data([1, 0])],
    "where on numbers": lambda x: torch.where(mz.data([1, 0]), x, 2 * x),
}
LEAVES_TORCH = {
    "math": lambda x: math.log(math.exp(x)) * TIMES,
    "float": lambda x: float(x) * TIMES,
    "item": lambda x: x.item() * TIMES,
    "array of draws": lambda x: np.array([x, 2 * x]),
    "DataArray": lambda x: x * xr.DataArray(TIMES),
}


def check_against_closed_form(density):
    points = torch.linspace(-1, 1, 5, dtype=torch.float64)[:, None]
    x = density.free(points).numpy()
    gradient = density.gradient(points)[1] / density.spread
    np.testing.assert_allclose(gradient, -x + 4 * ((1 - x) + 2 * (2.5 - 2 * x)), rtol=1e-13)


@pytest.mark.parametrize("name", BATCHED)
def test_idiom_runs_batched_with_the_exact_gradient(name):
    density = density_of(observed_through(BATCHED[name]))
    assert density.batched
    check_against_closed_form(density)


def test_a_clean_model_runs_without_the_guard():
    assert density_of(one_cloud).executor.mode == "plain"


@pytest.mark.parametrize("name", LEAVES_TORCH)
@pytest.mark.parametrize("method", ["hmc", "svi"])
def test_leaving_torch_names_the_line_under_gradient_methods(name, method):
    line = LEAVES_TORCH[name].__code__.co_firstlineno
    with pytest.raises(mz.ModelError, match=rf"test_idioms.py, line {line} .*torch"):
        mz.infer(observed_through(LEAVES_TORCH[name]), method, seed=0, progress=False)


def test_leaving_torch_works_without_gradients_and_the_log_says_so(caplog):
    fit = mz.infer(observed_through(LEAVES_TORCH["math"]), seed=0, progress=False)
    assert float(fit["posterior"]["x"].mean()) == pytest.approx(24 / 21, abs=0.03)
    assert "one draw at a time" in caplog.text and "math.exp" in caplog.text


def test_a_branch_runs_one_draw_at_a_time_with_the_exact_gradient(caplog):
    density = density_of(observed_through(lambda x: x * TIMES if x > 0 else -(-x * TIMES)))
    assert not density.batched and "torch.where" in density.executor.obstacle
    check_against_closed_form(density)


@pytest.mark.parametrize(
    "predict",
    [
        lambda x: x.detach() * TIMES,
        lambda x: x.detach().numpy() * TIMES,
        lambda x: (0.9 * x + 0.1 * x.data) * TIMES,
    ],
)
def test_a_cut_gradient_is_caught(predict):
    with pytest.raises(mz.ModelError, match="site 'x' disagrees with finite differences"):
        mz.infer(observed_through(predict), "svi", seed=0, progress=False)


@pytest.mark.parametrize(
    "noise", [lambda: torch.randn(2), lambda: np.random.default_rng().normal(size=2)]
)
def test_random_numbers_outside_sites_are_caught(noise):
    with pytest.raises(mz.ModelError, match="random numbers of its own"):
        mz.infer(observed_through(lambda x: x + noise()), seed=0, progress=False)


def test_a_bad_matrix_rejects_its_draw_only():
    def model():
        rho = mz.sample("rho", dist.Uniform(-2, 2))
        factor = torch.linalg.cholesky(torch.tensor([[1.0, rho], [rho, 1.0]]))
        mz.factor("nothing", 0 * factor.sum())

    fit = mz.infer(model, "smc", seed=0, progress=False)
    assert abs(fit["posterior"]["rho"]).max() < 1 and fit.attrs["failed_evaluations"] > 0
    assert fit.attrs["log_evidence"] == pytest.approx(math.log(0.5), abs=0.03)


def test_blocks_follow_the_memory_budget_and_change_no_value():
    model = observed_through(lambda x: (x * torch.ones(1000, 2)).mean(0))
    small, large = density_of(model, 2**20), density_of(model)
    assert 16_000 * small.executor.block <= 2**20 and small.executor.block < large.executor.block
    points = small.draw_prior(300, Key(1))
    for ours, theirs in zip(small.gradient(points), large.gradient(points), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_fits_on_two_threads_equal_fits_in_turn():
    jobs = [
        (model, method, seed)
        for seed, model in enumerate(
            [mz.condition(one_cloud, {"position": 30.0}), observed_through(assigned)]
        )
        for method in ("hmc", "smc", "svi")
    ]

    def fit(job):
        return mz.infer(job[0], job[1], seed=job[2], progress=False)["posterior"].to_dataset()

    in_turn = list(map(fit, jobs))
    with ThreadPoolExecutor(2) as pool:
        for ours, theirs in zip(pool.map(fit, jobs), in_turn, strict=True):
            xr.testing.assert_identical(ours, theirs)


def test_a_fit_leaves_torchs_global_state_alone():
    before = torch.get_rng_state(), torch.get_default_dtype()
    mz.infer(observed_through(assigned), "hmc", progress=False)
    assert torch.equal(before[0], torch.get_rng_state()) and torch.get_default_dtype() == before[1]


def test_seeds_that_share_their_low_bits_differ():
    first, second = (Key(seed).generator(torch.device("cpu")) for seed in (1, 1 + 2**32))
    assert torch.rand(1, generator=first) != torch.rand(1, generator=second)
