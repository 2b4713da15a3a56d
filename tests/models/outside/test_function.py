import functools
import os
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import mizzle as mz
from mizzle import dist
from mizzle.errors import GradientError
from mizzle.models.outside.calibration import simulator_model
from mizzle.models.outside.function import FunctionSimulator
from mizzle.models.outside.function_digest import function_digest

X = np.linspace(0, 1, 8)
SEEN = 1.0 + 2.0 * X + 0.1 * np.random.default_rng(0).normal(size=8)
PRIORS = {"a": dist.Normal(0.0, 2.0), "b": dist.Normal(0.0, 2.0)}


def line(a, b):
    if b < -2:
        raise RuntimeError("too steep")
    return a + b * X


def exact_posterior():
    design = np.stack([np.ones(8), X], 1)
    covariance = np.linalg.inv(design.T @ design / 0.01 + np.eye(2) / 4)
    return covariance @ design.T @ SEEN / 0.01, np.sqrt(np.diag(covariance))


def fit(model, method, **options):
    return mz.infer(model, method, seed=0, progress=False, **options)


def test_a_design_gives_outputs_along_runs_and_repeats_nothing():
    calls = []
    simulator = FunctionSimulator(lambda a, b: calls.append(a) or line(a, b))
    design = pd.DataFrame({"a": [1.0, 2, 1, 3], "b": [0.0, -5, 0, 1]}, index=[10, 11, 12, 13])
    runs = simulator.run(design)
    np.testing.assert_array_equal(runs["output"].sel(run=13), 3 + X)
    assert runs["output"].sel(run=11).isnull().all() and list(runs["b"]) == list(design["b"])
    assert [bool(reason) for reason in runs["failure"].values] == [False, True, False, False]
    assert "too steep" in simulator.failures[0].reason
    xr.testing.assert_identical(simulator.run(design[["b", "a"]]), runs)
    assert calls == [1, 2, 3]


@pytest.mark.parametrize(
    "method", ["auto", "smc", pytest.param("mh", marks=pytest.mark.slow), "eks", "eki"]
)
def test_gradient_free_methods_find_the_exact_posterior(method):
    simulator = FunctionSimulator(line)
    result = fit(simulator_model(simulator, {"y": SEEN}, PRIORS, 0.1), method)
    mean, deviation = exact_posterior()
    draws = result.posterior.to_dataset()[["a", "b"]].to_array().values.reshape(2, -1)
    np.testing.assert_allclose((draws.mean(1) - mean) / deviation, 0, atol=0.15)
    if method != "eki":
        np.testing.assert_allclose(draws.std(1), deviation, rtol=0.12)
    assert result.attrs["failed_evaluations"] > 0 and simulator.failures


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_it_is_called_inside_a_users_model_a_batch_at_a_time(device, dtype, caplog):
    simulator = FunctionSimulator(lambda pair: {"y": line(*pair), "mean": pair.mean()})

    def model():
        outputs = simulator(pair=mz.sample("pair", dist.Normal(0.0, 2.0), dims={"term": 2}))
        mz.deterministic("mean", outputs["mean"])
        mz.sample("y", dist.Normal(outputs["y"], 0.1), obs=SEEN)

    result = fit(model, "smc", particles=512, runs=16, ess=400, device=device, dtype=dtype)
    pair = result.posterior["pair"]
    np.testing.assert_allclose(pair.mean(("chain", "draw")), exact_posterior()[0], atol=0.02)
    np.testing.assert_allclose(result.posterior["mean"], pair.mean("term"), rtol=1e-5)
    assert "one draw at a time" not in caplog.text
    assert mz.predict(model, result, seed=0).posterior_predictive["y"].notnull().all()


@pytest.mark.parametrize("method", ["nuts", "svi", "map"])
def test_gradient_methods_are_refused(method):
    with pytest.raises(GradientError, match=r"outside simulator.*'smc'"):
        fit(simulator_model(FunctionSimulator(line), {"y": SEEN}, PRIORS, 0.1), method)


def test_crashes_and_hangs_are_recorded_with_logs_and_kept_across_restarts(tmp_path):
    def fragile(a):
        print("starting", a)
        if a == 1:
            os._exit(3)
        if a == 2:
            time.sleep(60)
        return xr.DataArray(1 / int(a - 3) * X, {"x": X}, name="y", attrs={"units": "K"})

    design = {"a": np.arange(6.0)}
    first = FunctionSimulator(fragile, folder=tmp_path, time_limit=1.5, workers=2)
    runs = first.run(design)
    reasons = ["", "exited with status 3", "passed the time limit", "raised ZeroDivision", "", ""]
    for found, expected in zip(runs["failure"].values, reasons, strict=True):
        assert found.startswith(expected) and bool(found) == bool(expected)
    assert (first.failures[1].folder / "stdout.log").read_text() == "starting 2.0\n"
    assert (
        "Traceback" in first.failures[2].with_log() or "int(a - 3)" in first.failures[2].with_log()
    )
    second = FunctionSimulator(fragile, folder=tmp_path, time_limit=1.5)
    xr.testing.assert_identical(second.run(design), runs)
    assert (first.runs_made, second.runs_made, runs["y"].attrs["units"]) == (6, 0, "K")


def test_a_changed_value_that_the_function_refers_to_is_noticed():
    settings = {"gain": 1.0}

    def inner(a):
        return settings["gain"] * a

    simulator = FunctionSimulator(lambda a: inner(a))
    assert float(simulator(a=2.0)) == 2
    settings["gain"] = 3.0
    assert float(simulator(a=2.0)) == 6
    one, two = (function_digest(functools.partial(line, b=np.ones(2) * b))[0] for b in (1, 2))
    assert one != two


def test_a_new_process_reuses_runs_until_a_module_changes(tmp_path):
    (tmp_path / "main.py").write_text(
        "import numpy as np, physics, sys\n"
        "def run(a): return physics.Box(np.arange(3.0)).flux(a) + ('x' in {'x', 'y', 'z'})\n"
        "from mizzle.models.outside.function_digest import function_digest\n"
        "print(function_digest(run)[0])\n"
    )
    physics = (
        "import dataclasses\n@dataclasses.dataclass\nclass Box:\n    depth: object\n"
        "    def flux(self, a): return {} * a * self.depth\n"
    )
    digests = []
    for gain in (1, 1, 2):
        (tmp_path / "physics.py").write_text(physics.format(gain))
        command = [sys.executable, "-B", tmp_path / "main.py"]
        digests.append(subprocess.run(command, capture_output=True, check=True).stdout)
    assert digests[0] == digests[1] != digests[2]


def test_outputs_are_matched_to_observations_by_label_and_units():
    def warming(a):
        hours = xr.DataArray(np.arange(0.0, 97, 12), dims="time", attrs={"units": "hours"})
        return xr.Dataset(
            {"tas": ("time", 273.15 + a * hours.values / 24, {"units": "K"})}, {"time": hours}
        )

    days = xr.DataArray([4.0, 1.0, 2.0], dims="time", attrs={"units": "days"})
    seen = xr.Dataset({"tas": ("time", [2.0, 0.5, np.nan], {"units": "degC"})}, {"time": days})
    model = simulator_model(FunctionSimulator(warming), seen, {"a": dist.Normal(0.0, 5.0)}, 0.01)
    assert float(fit(model, "eki").posterior["a"].mean()) == pytest.approx(0.5, abs=1e-3)
    late = seen.assign_coords(time=days.copy(data=[4.0, 1.0, 9.0]))
    with pytest.raises(mz.DataError, match="no value at time = 9"):
        fit(simulator_model(FunctionSimulator(warming), late, {"a": PRIORS["a"]}, 0.01), "eki")


def test_an_anomaly_in_kelvin_is_the_same_in_celsius():
    simulator = FunctionSimulator(lambda a: xr.DataArray(a, name="tas", attrs={"units": "K"}))
    seen = {"tas": xr.DataArray(0.5, attrs={"units": "degC", "long_name": "temperature anomaly"})}
    model = simulator_model(simulator, seen, {"a": PRIORS["a"]}, 1.0)
    assert float(mz.trace(model, {"a": 0.5})["tas"].log_prob) == pytest.approx(stats.norm.logpdf(0))


def test_a_run_that_stops_early_fails_even_if_it_is_the_first():
    runs = FunctionSimulator(lambda n: np.ones(n)).run({"n": [2, 5, 5]})
    assert runs["output"].shape == (3, 5) and "shape (2,)" in runs["failure"].values[0]


@pytest.mark.parametrize(
    ("design", "error", "message"),
    [
        ({"a": [1.0], "c": [1.0]}, mz.SettingsError, "does not fit its parameters"),
        ({"a": [1.0], "b": [-3.0]}, mz.ModelError, "All 1 runs failed.*too steep"),
        ({"a": [1.0], "b": [np.nan]}, mz.DataError, "finite"),
        ({"a": [1.0], "b": ["1; echo"]}, mz.DataError, "must hold numbers"),
        ({"a": [1.0], "b": [1.0, 2.0]}, mz.DataError, "one value a run"),
    ],
)
def test_bad_designs_are_refused(design, error, message):
    with pytest.raises(error, match=message):
        FunctionSimulator(line).run(design)


@pytest.mark.parametrize("kept", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_cluster_makes_the_runs_and_changes_nothing(on_each_cluster, tmp_path, kept):
    def job(client):
        folder = tmp_path / str(id(client)) if kept else None
        simulator = FunctionSimulator(line, folder=folder)
        runs = simulator.run({"a": np.arange(6.0), "b": np.arange(6.0) - 3}, client=client)
        model = simulator_model(simulator, {"y": SEEN}, PRIORS, 0.1)
        return runs, None if kept else fit(model, "eki", client=client).posterior

    runs, posterior = job(None)
    for other_runs, other in on_each_cluster(job):
        xr.testing.assert_identical(other_runs, runs)
        assert kept or other.equals(posterior)


@pytest.mark.parametrize("length", [None, 0.3])
def test_errors_may_vary_be_correlated_or_be_unknown(length):
    spread = 0.1 + 0.2 * X
    seen = xr.Dataset({"y": ("x", SEEN), "y_sd": ("x", spread)}, {"x": X})
    correlation = np.exp(-np.abs(X[:, None] - X) / length) if length else np.eye(8)
    for error, priors, scale in (
        ({"y": "y_sd"}, PRIORS, spread),
        (None, {**PRIORS, "y_error": dist.HalfNormal(1.0)}, np.full(8, 0.5)),
    ):
        model = simulator_model(
            FunctionSimulator(line), seen, priors, error, correlation_length=length
        )
        site = mz.trace(model, {n: {"y_error": 0.5}.get(n, 1.0) for n in priors})["y"]
        exact = stats.multivariate_normal(1 + X, correlation * np.outer(scale, scale))
        assert float(site.log_prob.sum()) == pytest.approx(exact.logpdf(SEEN))


def test_labels_are_kept_in_designs_and_in_dicts_of_outputs():
    def run(a, b):
        return {
            "y": pd.Series([a, b], pd.Index([2001, 2000], name="year")),
            "a": 2 * a,
            "b": b,
            "note": "ok",
        }

    runs = FunctionSimulator(run).run(
        {"a": pd.Series([1.0, 2], ["p", "q"]), "b": pd.Series([4.0, 3], ["q", "p"])}
    )
    assert runs["y"].sel(run="p").to_series().to_dict() == {2001: 1, 2000: 3}
    assert list(runs.data_vars) == ["y", "a_output"] and runs["a_output"].values.tolist() == [2, 4]


def test_a_private_constant_of_a_class_counts():
    def make(value):
        class Box:
            _GAIN = value

            @functools.cached_property
            def gain(self):
                return self._GAIN

        return Box()

    first, same, other = (function_digest(make(value))[0] for value in (1, 1, 2))
    assert first == same != other
