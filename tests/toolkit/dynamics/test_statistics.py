"""Calibration on time averages: the sampling covariance against closed forms, and twins."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal
from typer.testing import CliRunner

import mizzle as mz
from mizzle import dist
from mizzle.cli.main import app
from mizzle.dynamics.statistics.sampling import Averages
from mizzle.errors import GradientError
from mizzle.execution.simulators import Simulator
from mizzle.models import Lorenz96, TwoScaleLorenz96

ROOT = Path(__file__).parents[3]


class RedNoise(mz.ODE):
    """Written as a user would, for one state. Its mean is `level`, and its variance 1."""

    dt, time_units, noisy = 0.1, "1", ("x",)
    variables = {"x": mz.Variable("red noise", "1")}
    parameters = {"level": mz.Parameter("mean", "1", 0.0, dist.Normal(0, 3))}

    def tendency(self, state, params, time):
        return {"x": params["level"] - state["x"]}

    def noise_amplitude(self, state, params):
        return {"x": ((1 - np.exp(-0.2)) / 0.1) ** 0.5}


@pytest.fixture(scope="module")
def ring():
    return mz.simulate(Lorenz96(12), np.arange(0, 60, 0.1), spin_up=5, seed=0)


def model_of(record, statistics=("x", "x^2"), **options):
    return mz.statistics_model(Lorenz96(12), record, statistics, **{"spin_up": 2, **options})


@pytest.mark.parametrize(
    ("size", "unknowns", "runs", "length", "missing"),
    [(1, 1, 1, 400, 0), (8, 2, 1, 1000, 0), (3, 3, 5, 200, 0), (3, 1, 1, 1000, 0.3)],
)
def test_fitted_values_scatter_as_stated(size, unknowns, runs, length, missing):
    rng, errors = np.random.default_rng(size), []
    mixing, slopes = rng.normal(size=(size, size)), rng.normal(size=(size, unknowns))
    for _ in range(600):
        red = signal.lfilter([1], [1, -0.8], rng.normal(size=(runs, length + 50, size)), axis=1)
        series = red[:, 50:] @ mixing
        series[rng.random((runs, length)) < missing] = np.nan
        found = Averages.of(series, [*"abcdefgh"][:size], 1.0, unknowns)
        weights = np.linalg.solve(found.covariance, slopes)
        covariance = np.linalg.inv(slopes.T @ weights)
        errors.append(covariance @ weights.T @ found.mean / np.sqrt(np.diag(covariance)))
    assert 0.85 < np.std(errors) < 1.08


@pytest.mark.parametrize(("loss", "runs", "widest"), [(0, 1, 1.5), (0, 4, 1.3), (0.2, 1, 1.5)])
def test_a_budget_that_ties_the_averages_narrows_the_interval_as_it_should(loss, runs, widest):
    """What comes in, less what goes out, is the change of a store and a small `loss`."""
    rng, errors, deviations = np.random.default_rng(runs), [], []
    for _ in range(150):
        store, flow = signal.lfilter([1], [1, -0.8], rng.normal(size=(2, runs, 1051)))[..., 50:]
        gain = np.diff(store) + loss * rng.normal(size=(runs, 1000))
        found = Averages.of(np.stack([flow[:, 1:] + gain, flow[:, 1:]], -1), ["in", "out"], 1.0, 1)
        errors.append(found.mean @ [1, -1])
        deviations.append(np.sqrt([1, -1] @ found.covariance @ [1, -1]))
    exact = np.sqrt((2 / (1 - 0.8**2) / 1000 + loss**2) / (1000 * runs))
    assert np.std(errors) == pytest.approx(exact, rel=0.15)
    assert 0.9 * exact < np.median(deviations) < widest * exact
    assert np.std(np.divide(errors, deviations)) < 1.15


def test_named_statistics_are_what_they_say():
    dynamics, rng = TwoScaleLorenz96(5, 3), np.random.default_rng(0)
    x, y = rng.normal(1, 1, (300, 5)), rng.normal(0, 0.1, (300, 5, 3))
    record = xr.Dataset(
        {"x": (("time", "site"), x), "y": (("time", "site", "fast"), y)},
        {"time": 0.01 * np.arange(300)},
    )
    expected = {
        "x ** 3": x[:-2] ** 3,
        "x^2*x[site+1]": x[:-2] ** 2 * x[:-2, [1, 2, 3, 4, 0]],
        "x * y[site-1]": x[:-2, :, None] * y[:-2, [4, 0, 1, 2, 3]],
        "x[time-0.02]^2*x": x[:-2] ** 2 * x[2:],
    }
    model = mz.statistics_model(dynamics, record, list(expected), spin_up=0)
    np.testing.assert_allclose(model.observed, [value.mean() for value in expected.values()])


def test_a_function_gives_the_same_as_names(ring):
    def moments(fields):
        return {"mean": fields["x"].mean(), "power": torch.stack([fields["x"].square().mean()])}

    named, written = model_of(ring), model_of(ring, moments)
    assert list(written.observed["statistic"]) == ["mean", "power[0]"]
    np.testing.assert_allclose(written.observed_covariance, named.observed_covariance)
    design = {"forcing": [7.0, 9.0]}
    np.testing.assert_allclose(written.run(design)["averages"], named.run(design)["averages"])


@given(st.integers(0, 1000))
def test_the_order_of_a_record_does_not_matter_and_absent_times_are_gaps(ring, seed):
    rng = np.random.default_rng(seed)
    gone = xr.DataArray(np.r_[False, rng.random(598) < 0.1, False], dims="time")
    kept = rng.permutation(np.flatnonzero(~gone))
    shuffled = ring.isel(time=kept, site=rng.permutation(12)).transpose("site", "time")
    first, second = (
        model_of(r, ["x^2", "x*x[site+1]"], spin_up=0) for r in (ring.where(~gone), shuffled)
    )
    np.testing.assert_allclose(first.observed, second.observed)
    np.testing.assert_allclose(first.observed_covariance, second.observed_covariance)


def test_both_covariances_are_those_of_red_noise():
    record = mz.simulate(RedNoise(), np.arange(0, 100, 0.5), members=20, spin_up=5, seed=0)
    model = mz.statistics_model(RedNoise(), record, ["x", "x*x[time+1]"], spin_up=3, duration=500)
    # The variance of a mean over a time T is twice the time scale over T.
    assert model.observed_covariance[0, 0] == pytest.approx(2 / 2000, rel=0.5)
    assert model.simulated_covariance[0, 0] == pytest.approx(
        4 * model.observed_covariance[0, 0], rel=0.2
    )
    runs = model.run({"level": np.zeros(200)})["averages"]
    np.testing.assert_allclose(runs.mean("run"), [0, np.exp(-1)], atol=0.02)
    assert runs[:, 0].var() == pytest.approx(2 / 500, rel=0.3)


def test_measurement_noise_is_added_to_the_runs():
    record = mz.simulate(RedNoise(), np.arange(0, 100, 0.5), members=4, spin_up=5, seed=0)
    noisy = record[["x"]] + np.random.default_rng(0).normal(0, 2, record["x"].shape)
    model = mz.statistics_model(RedNoise(), noisy, "x^2", spin_up=3, error={"x": 2})
    assert model.run({"level": [0.0]})["averages"].item() == pytest.approx(5, abs=0.5)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_lorenz_96s_forcing_is_recovered(dtype, device):
    record = mz.simulate(
        Lorenz96(12), np.arange(0, 40, 0.2), None, {"forcing": 10}, spin_up=5, seed=1
    )
    options = {"runs": 4, "ess": 100, "dtype": dtype, "device": device, "progress": False}
    forcing = mz.infer(model_of(record), "eks", seed=0, **options)["posterior"]["forcing"]
    assert abs(forcing.mean() - 10) < 2.5 * forcing.std() < 0.6


def test_it_is_a_simulator_whose_failures_are_marked(ring, device):
    model = model_of(ring)
    runs = model.run({"forcing": [8.0, 300.0]}, device=device)
    assert isinstance(model, Simulator) and list(runs["failure"]) == ["", "it blew up"]
    misfit = (runs["averages"][0] - model.observed).to_numpy()
    assert (
        misfit @ np.linalg.solve(model.observed_covariance + model.simulated_covariance, misfit)
        < 10
    )
    assert runs["averages"][1].isnull().all()


@pytest.mark.slow
def test_stochastic_draws_share_their_noise_within_a_fit():
    record = mz.simulate(RedNoise(), np.arange(0, 50, 0.5), members=2, spin_up=5, seed=0)
    model = mz.statistics_model(RedNoise(), record, "x", spin_up=4, duration=50)
    level = mz.infer(model, "eks", runs=4, ess=100, seed=0, progress=False)["posterior"]["level"]
    spread = np.sqrt(model.observed_covariance + model.simulated_covariance).item()
    assert level.std() == pytest.approx(spread, rel=0.2) and abs(level.mean()) < 2.5 * spread


def test_workers_and_the_default_device_change_nothing(ring, on_each_cluster):
    model, design = model_of(ring, duration=3000), {"forcing": np.linspace(7, 9, 36)}
    with torch.device("meta"):
        alone = model_of(ring, duration=3000).run(design)
    for spread in on_each_cluster(lambda client: model.run(design, client=client)):
        xr.testing.assert_identical(spread, alone)


def test_the_memory_of_a_draw_does_not_grow_with_its_duration(ring):
    sizes = []

    class Watched(Lorenz96):
        def step(self, state, params, time, dt):
            sizes.append(state["x"].numel())
            return super().step(state, params, time, dt)

    model = mz.statistics_model(Watched(12), ring, ["x", "x^2"], spin_up=2, duration=60_000)
    assert model.run({"forcing": [8.0]})["averages"][0, 0] == pytest.approx(2.33, abs=0.03)
    assert max(sizes) <= 2**15 and sum(sizes) > 12 * 60_000 / 0.05


def test_gradients_through_chaos_are_refused(ring):
    with pytest.raises(GradientError):
        mz.infer(model_of(ring), "hmc", progress=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: model_of(r.isel(time=slice(30))), "too short.*needs at least"),
        (lambda r: model_of(r + r["time"].drop_attrs()), "If it drifts"),
        (lambda r: model_of(r, ["x^2", "x", "x*x"]), r"follows from the others: x\^2, x\*x"),
        (lambda r: model_of(r * 0 + 1), "never change"),
        (lambda r: model_of(r.where(r["site"] != 3)), "missing"),
        (lambda r: model_of(r.assign_coords(time=r["time"] ** 1.1)), "evenly spaced"),
        (lambda r: model_of(r.drop_vars("time")), "needs a dimension `time`"),
        (lambda r: model_of(r.rename(x="u")), "none of the fields"),
        (lambda r: model_of(r.isel(site=slice(8))), "no value at site"),
        (lambda r: model_of(r, ["x+1"]), "not a product"),
        (lambda r: model_of(r, ["z"]), "no variable 'z'"),
        (lambda r: model_of(r, ["x*x[k+1]"]), "periodic axis"),
        (lambda r: model_of(r, ["x*x[time+0.15]"]), "multiple of 0.1"),
        (lambda r: model_of(r, lambda fields: fields["x"]), "dictionary"),
        (lambda r: model_of(r, spin_up=-1), "spin_up"),
        (lambda r: model_of(r, duration=1e12), "limit"),
        (lambda r: model_of(r, error={"y": 1}), "No statistic uses 'y'"),
        (lambda r: model_of(r, unknown=["F"]), "no parameter 'F'"),
        (lambda r: model_of(r, params={"forcing": 8}), "not fixed"),
        (
            lambda r: mz.statistics_model(Lorenz96(12, 0.3), r.thin(time=3), "x", spin_up=2),
            r"unstable with a time step of 0.3.*works",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(ring, call, message):
    with pytest.raises(mz.MizzleError, match=message):
        call(ring)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["lorenz63", "lorenz96", "closed", "two_scale"])
def test_twins_lie_within_their_intervals(case):
    twins = runpy.run_path(ROOT / "benchmarks" / "chaotic_twins.py")
    dynamics = twins["CASES"][case].dynamics
    for seed in range(2):
        fit = twins["twin"](twins["CASES"][case], seed)
        assert (abs(fit["mean"] - fit["truth"]) < 3 * fit["sd"]).all()
        priors = [dynamics.parameters[name].prior.stddev for name in fit.index]
        assert (fit["sd"] < 0.5 * np.array(priors)).all()


@pytest.mark.slow
def test_the_shipped_run_files_learn_the_true_drag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (
        "simulate two_scale_lorenz96 --out truth.nc",
        "calibrate lorenz96_closure --obs truth.nc --out closure.nc",
    ):
        assert CliRunner().invoke(app, [*command.split(), "--seed", "0"]).exit_code == 0
    fit, example = mz.load("closure.nc"), runpy.run_path(ROOT / "examples" / "lorenz96_closure.py")
    drag = example["compare_drag"](xr.load_dataset("truth.nc"), fit)
    assert fit.attrs["converged"] and (abs(drag["closure"] - drag["true"]) < 3 * drag["sd"]).all()
