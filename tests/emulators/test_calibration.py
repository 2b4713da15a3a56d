"""Emulators inside models, against dense Gaussians and direct calibration."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy import stats

import mizzle as mz
from mizzle import dist
from mizzle.emulators import (
    Calibration,
    Error,
    GaussianProcess,
    latin_hypercube,
)

TRUTH = {"mixing": 0.4, "height": 260.0, "rate": 3e-6}
SLOPES = np.array([[1.0, 0.5], [0.0, 2.0], [1.0, -1.0]])
QUIET = {"seed": 0, "progress": False}
QUICK = mz.SMC(particles=512, runs=8, ess=100)


@pytest.fixture(scope="module")
def of_line():
    design = pd.DataFrame(np.random.default_rng(0).uniform(-4, 4, (40, 2)), columns=["a", "b"])
    return GaussianProcess().fit(
        design, pd.DataFrame(design.to_numpy() @ SLOPES.T, columns=[*"xyz"])
    )


@pytest.fixture(scope="module")
def observed(toy):
    return toy.field(pd.DataFrame([TRUTH]))[0]


@pytest.fixture(scope="module")
def truncated(toy):
    design = toy.design(30)
    return GaussianProcess(rank=2).fit(design, toy.field(design))


def dense_covariance(gp, prediction):
    output = gp.emulator_.outputs[0]
    wobble = (output.basis * prediction.deviations) @ prediction.likelihood.root
    factor, diagonal = output.truncation
    return (wobble @ wobble.T + factor @ factor.T + diagonal.diag()).numpy()


@pytest.mark.parametrize(
    "error",
    [0.2, torch.tensor(0.2, dtype=torch.float64, requires_grad=True), Error(0.2, length=3000)],
)
def test_the_density_is_the_dense_gaussians(truncated, observed, error):
    prediction = truncated.distribution(TRUTH, error=error)
    value = observed.where(observed["lon"] != 90).to_numpy()
    kept = np.isfinite(value.ravel())
    north, east = (
        np.deg2rad(c.to_numpy().ravel()) for c in xr.broadcast(observed.lat, observed.lon)
    )
    places = np.c_[np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
    distance = 6371 * np.linalg.norm(places[:, None] - places, axis=-1)
    correlation = np.exp(-distance / 3000) if isinstance(error, Error) else np.eye(len(places))
    covariance = (dense_covariance(truncated, prediction) + 0.04 * correlation)[kept][:, kept]
    exact = stats.multivariate_normal(prediction.mean.numpy().ravel()[kept], covariance)
    assert prediction.log_prob(value).item() == pytest.approx(
        exact.logpdf(value.ravel()[kept]), abs=1e-4
    )
    draws = (
        prediction.sample((4000,), torch.Generator().manual_seed(0)).detach().flatten(1)[:, kept]
    )
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.1 * covariance.max())
    np.testing.assert_allclose(prediction.variance.detach().flatten()[kept], covariance.diagonal())


def test_a_learned_factor_scores_as_the_error_that_it_makes(truncated, observed):
    learned = Error(0.2, length=2000, factor=dist.LogNormal(0, 1))
    models = (
        Calibration(truncated, observed, error=0.1, discrepancy=d)
        for d in (learned, Error(0.6, length=2000))
    )
    scores = [
        mz.trace(model, {**TRUTH, **dict.fromkeys(model.factors, 3.0)})["observations"].log_prob
        for model in models
    ]
    assert float(scores[0]) == pytest.approx(float(scores[1]), abs=1e-4)


def test_it_batches_and_has_the_right_gradient(truncated, observed):
    def score(mixing):
        return truncated.distribution({**TRUTH, "mixing": mixing}).log_prob(observed.to_numpy())

    points = torch.tensor([0.2, 0.4, 0.7], dtype=torch.float64, requires_grad=True)
    batched = torch.vmap(score)(points)
    torch.testing.assert_close(batched, torch.stack([score(point) for point in points]))
    torch.testing.assert_close(batched, score(points))
    slopes = (score(points + 1e-4) - score(points - 1e-4)) / 2e-4
    torch.testing.assert_close(
        torch.autograd.grad(batched.sum(), points)[0], slopes, rtol=1e-3, atol=1e-3
    )


def test_a_site_matches_observations_by_label_and_units(of_numbers, truncated, observed):
    def score(gp, obs, **options):
        site = mz.trace(lambda: mz.sample("y", gp.distribution(TRUTH, **options), obs=obs))["y"]
        return float(site.log_prob)

    awkward = (observed - 273.15).assign_attrs(units="degC").T.sortby("lat", ascending=False)
    assert score(truncated, awkward) == pytest.approx(score(truncated, observed))
    values = of_numbers.predict(TRUTH).iloc[0]
    assert score(of_numbers, values[::-1]) == pytest.approx(score(of_numbers, values.to_numpy()))
    deviation = of_numbers.predict(TRUTH, True)[1]["albedo"].item()
    exact = stats.norm.logpdf(0.1, scale=np.hypot(deviation, 0.5))
    assert score(of_numbers, values["albedo"] + 0.1, output="albedo", error=0.5) == pytest.approx(
        exact
    )


@pytest.mark.parametrize(
    "method", ["smc", "hmc", "laplace", "svi", "eks", "eki", "map", "enumerate"]
)
def test_every_kind_of_method_finds_the_exact_posterior(of_line, method, device):
    error, value = np.array([[0.2, 0.1, 0], [0.1, 0.3, 0], [0, 0, 0.1]]), np.array([0.5, 1.0, -0.4])
    labelled = pd.DataFrame(error, [*"xyz"], [*"xyz"]).iloc[::-1]
    priors = {"a": dist.Normal(0, 1), "b": dist.Normal(0, 1)}
    model = Calibration(
        of_line,
        dict(zip("xyz", value, strict=True)),
        priors,
        error=labelled,
        discrepancy={"z": 0.3},
    )
    total = error + np.diag([0, 0, 0.09])
    covariance = np.linalg.inv(np.eye(2) + SLOPES.T @ np.linalg.solve(total, SLOPES))
    mean, spread = (
        covariance @ SLOPES.T @ np.linalg.solve(total, value),
        covariance.diagonal() ** 0.5,
    )
    fit = model.infer(method, device=device, **QUIET)
    draws = fit["posterior"].to_dataset().to_dataarray().to_numpy().reshape(2, -1)
    np.testing.assert_allclose(draws.mean(1), mean, atol=0.15 * spread.min())
    if not fit.attrs["point_estimate"]:
        np.testing.assert_allclose(draws.std(1), spread, rtol=0.1)


def test_a_users_model_may_learn_its_error_in_float32(of_line):
    values = SLOPES @ [0.5, -1] + np.random.default_rng(0).normal(0, 0.3, (40, 3))

    def model():
        params = {name: mz.sample(name, dist.Normal(0, 1)) for name in "ab"}
        error = mz.sample("error", dist.LogNormal(0, 1))
        prediction = of_line.distribution(params, error=error)
        mz.sample("y", prediction, obs=values, dims=("year", "output"))

    table = mz.summary(mz.infer(model, QUICK, dtype="float32", **QUIET))
    assert (abs(table["mean"] - [0.5, -1, 0.3]) < 3 * table["sd"]).all() and table[
        "sd"
    ].max() < 0.05


@pytest.mark.parametrize("grid", ["same", "coarser", "stations"])
def test_observations_on_any_grid_give_the_truth(of_field, observed, grid, device):
    from mizzle.operators import to_observations

    if grid == "coarser":
        target = xr.DataArray(
            0.0, {"lat": [-45.0, -15, 15, 45], "lon": np.arange(-150.0, 180, 60)}, ("lat", "lon")
        )
    elif grid == "stations":
        places = {
            "lat": ("station", np.linspace(-60, 50, 9)),
            "lon": ("station", np.arange(9) * 77.0 % 360),
        }
        target = xr.DataArray(np.zeros(9), places, "station")
    if grid == "same":
        observed = observed.assign_coords(lon=(observed["lon"] + 180) % 360 - 180).sortby("lon")
    else:
        observed = to_observations(observed, target)(observed)
    fit = Calibration(of_field, observed, error=0.05).infer(QUICK, device=device, **QUIET)
    for name, value in TRUTH.items():
        assert float(fit["posterior"][name].mean()) == pytest.approx(value, rel=0.03)


def test_yearly_observations_of_a_monthly_series_are_means():
    design = pd.DataFrame({"trend": np.linspace(0, 2, 12)})
    months = {
        "time": xr.date_range("2000", periods=36, freq="MS", calendar="360_day", use_cftime=True)
    }
    runs = xr.DataArray(np.outer(design, np.arange(36)), months, ("run", "time"))
    yearly = runs[6].resample(time="YS").mean()
    fit = Calibration(GaussianProcess().fit(design, runs), yearly, error=0.1).infer("map", **QUIET)
    assert fit["posterior"]["trend"].item() == pytest.approx(design["trend"][6], abs=0.01)


def test_a_fit_that_cannot_match_or_leaves_the_design_is_flagged(of_line):
    with pytest.warns(mz.ConvergenceWarning, match="miss the observations"):
        fit = Calibration(of_line, {"x": 0, "y": 0, "z": 2}, error=0.05).infer("laplace", **QUIET)
    assert not fit.attrs["converged"] and fit["observed_data"]["z"] == 2
    with pytest.warns(mz.ConvergenceWarning, match="outside the design, in b"):
        Calibration(of_line, {"y": 14}, {"a": 0.0, "b": (6, 9)}, error=1).infer("laplace", **QUIET)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observations": {"albido": 1}}, "Did you mean 'albedo'"),
        ({"observations": {"albedo": np.nan}}, "None of the observations"),
        ({"observations": {"albedo": [1, 2]}}, "has shape"),
        ({"priors": {"mixin": (0, 1)}}, "Did you mean 'mixing'"),
        ({"priors": {"mixing": (1, 0)}}, "low below high"),
        ({"priors": {"mixing": ("0", "1")}}, "low below high"),
        ({"priors": {"mixing": np.nan}}, "or a number, not nan"),
        ({"priors": [(0, 1)] * 3}, "cannot be a list"),
        ({"error": -1.0}, "not negative"),
        ({"error": {"rian": 1}}, "Did you mean 'rain'"),
        ({"error": np.array([[1, 2], [2, 1]])}, "not a covariance"),
    ],
)
def test_mistakes_are_named(of_numbers, arguments, message):
    with pytest.raises(mz.MizzleError, match=message):
        Calibration(of_numbers, **{"observations": {"albedo": 1, "rain": 1e-8}, **arguments})


@pytest.mark.parametrize("seed", range(2))
def test_calibration_keeps_out_of_where_runs_fail(seed):
    design = pd.DataFrame(np.random.default_rng(seed).random((90, 3)), columns=[*"abc"])
    outputs = (design["a"] - design["b"]).where(design["a"] + design["b"] < 1.3)
    gp = GaussianProcess().fit(design, outputs)
    draws = Calibration(gp, 0.0, error=0.05).infer(QUICK, **QUIET)["posterior"]
    total = draws["a"] + draws["b"]
    assert (total > 1.35).mean() < 0.01 and (total > 1.0).mean() > 0.05


def test_failures_by_chance_rule_out_little():
    rng = np.random.default_rng(0)
    x = rng.random((1100, 5))
    gp = GaussianProcess().fit(x[:100], np.where(rng.random(100) < 0.1, np.nan, x[:100, 0]))
    assert "do not predict" in gp.notes_[0] and (gp.failure_probability(x[100:]) > 0.5).mean() < 0.1


def test_next_runs_shrink_the_error_where_the_posterior_is():
    def simulate(x):
        u, v = np.sin(2 * x["a"] + x["b"]) + 2 * x["a"], np.cos(3 * x["a"] * x["b"]) - 2 * x["b"]
        return pd.DataFrame({"u": u, "v": v})

    square, errors = {"a": (0, 1), "b": (0, 1)}, []
    for seed in range(4):
        design = latin_hypercube(square, 10, seed=seed)
        gp = GaussianProcess().fit(design, simulate(design))
        model = Calibration(gp, simulate(pd.DataFrame({"a": [0.4], "b": 0.6})), error=0.01)
        fit = model.infer(QUICK, **QUIET)
        draws = fit["posterior"].to_dataset().to_dataframe()
        for more in (model.next_runs(fit, 6), latin_hypercube(square, 6, seed=10 + seed)):
            both = pd.concat([design, more], ignore_index=True)
            predicted = GaussianProcess().fit(both, simulate(both)).predict(draws)
            errors.append(((predicted - simulate(draws)) ** 2).mean(axis=None) ** 0.5)
    assert stats.gmean(errors[::2]) < 0.5 * stats.gmean(errors[1::2])


def test_posteriors_hold_the_truth_where_an_edge_moves(edge):
    """Each cell's error bar is right, but the emulator errs just as the parameters act."""
    held, offsets = [], torch.cartesian_prod(*[torch.linspace(-0.04, 0.04, 30).double()] * 2)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        design = latin_hypercube({"a": (0, 1), "b": (0, 1)}, 30, seed=seed)
        gp = GaussianProcess().fit(design, edge(design.to_numpy()))
        truths = rng.random((30, 2))
        for truth, run in zip(truths, edge(truths), strict=True):
            near = dict(zip("ab", (torch.tensor(truth) + offsets).T, strict=True))
            observed = run.to_numpy() + rng.normal(0, 0.5, run.size)
            weights = gp.distribution(near, error=0.5).log_prob(observed).softmax(0)
            held += ((weights @ (offsets < 0).double() - 0.5).abs() < 0.45).tolist()
    assert 0.82 < np.mean(held) < 0.97


def test_a_fit_keeps_its_predictions_and_the_designs_order(toy, of_numbers, of_field, observed):
    values = toy.numbers(pd.DataFrame([TRUTH])).iloc[0]
    for gp, given, error in ((of_numbers, values, Error(relative=0.05)), (of_field, observed, 0.5)):
        fit = Calibration(gp, given, error=error).infer(QUICK, **QUIET)
        assert list(fit["posterior"]) == list(TRUTH)
        for name, seen in fit["observed_data"].items():
            draws = fit["posterior_predictive"][name]
            spread = draws.std(("chain", "draw"))
            assert draws.dims[2:] == seen.dims and draws.attrs == seen.attrs
            assert (abs(draws.mean(("chain", "draw")) - seen) / spread).max() < 0.5
            assert 0.9 < spread.mean() / (0.5 if seen.ndim else 0.05 * seen) < 1.6


def test_two_outputs_may_be_observed_at_different_stations(toy, observed):
    design = toy.design(25)
    gp = GaussianProcess().fit(design, {"tas": toy.field(design), "ts": 2 * toy.field(design)})

    def at(*lats):
        return observed.sel(lat=xr.DataArray([*lats], dims="station"), lon=60).rename(None)

    stations = {"tas": at(0.0, 15.0), "ts": 2 * at(-30.0, 30.0, 45.0)}
    fit = Calibration(gp, stations, error=0.1).infer("map", **QUIET)
    for name, given in stations.items():
        np.testing.assert_allclose(fit["observed_data"][name], given)
        assert fit["posterior_predictive"][name].shape[2:] == given.shape


def test_many_next_runs_are_all_different(of_line):
    model = Calibration(of_line, {"x": 0.5, "y": 1.0}, error=0.3)
    design = model.next_runs(model.infer("laplace", **QUIET), 301)
    assert len(design.drop_duplicates()) == 301
