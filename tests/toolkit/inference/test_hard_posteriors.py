"""Posteriors on which a method may fail, but must then say so."""

import math
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import special, stats

import mizzle as mz
from mizzle import dist
from mizzle.execution.random import Key
from mizzle.inference.approximation import probed
from mizzle.inference.engine import Outcome
from mizzle.inference.population import Population
from mizzle.program.density import Density
from mizzle.program.run import Context
from mizzle.program.tracing import Program

SCHOOLS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def fit(model, method, seed, **settings):
    with warnings.catch_warnings(action="ignore", category=mz.ConvergenceWarning):
        return mz.infer(model, method, seed=seed, progress=False, **settings)


def moments(grid, log_weights):
    weights = special.softmax(log_weights)
    return weights @ grid, np.sqrt(np.cov(grid, aweights=weights, bias=True))


def hierarchy(y, errors):
    """A centred model, with the exact mean and deviation of the log of its spread."""

    def model():
        mu, tau = mz.sample("mu", dist.Normal(0, 5)), mz.sample("tau", dist.HalfCauchy(5))
        theta = mz.sample("theta", dist.Normal(mu, tau), dims={"group": len(y)})
        mz.sample("y", dist.Normal(theta, errors), obs=y)

    logs = np.linspace(-12, 6, 2001)
    variances = errors**2 + np.exp(2 * logs)[:, None]
    precision, pull = (1 / variances).sum(1) + 1 / 25, (y / variances).sum(1)
    misfit = (np.log(variances) + y**2 / variances).sum(1) - pull**2 / precision + np.log(precision)
    return model, *moments(logs, logs - np.log1p(np.exp(2 * logs) / 25) - misfit / 2)


def two_modes():
    x = mz.sample("x", dist.Normal(0, 10), dims={"i": 4})
    near, far = (dist.Normal(centre, 0.3).log_prob(x).sum() for centre in (5.0, -5.0))
    mz.factor("modes", torch.logaddexp(near + math.log(0.3), far + math.log(0.7)))


def funnel():
    width = torch.exp(mz.sample("v", dist.Normal(0, 3)) / 2)
    mz.sample(
        "y", dist.Normal(mz.sample("x", dist.Normal(0, width), dims={"i": 9}), 1e6), obs=np.zeros(9)
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", ["auto", "smc"])
def test_far_apart_modes_get_their_weights(method, seed):
    result = fit(two_modes, method, seed)
    assert result.attrs["converged"]
    assert float((result["posterior"]["x"] > 0).mean()) == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("size", "narrow", "broad"),
    [
        (4, 0.1, 0.5),
        (6, 0.2, 0.4),
        (8, 0.1, 0.3),
        pytest.param(13, 0.2, 0.4, marks=pytest.mark.slow),
    ],
)
def test_a_narrow_mode_beside_a_broad_one_is_found(size, narrow, broad, seed):
    def model():
        x = mz.sample("x", dist.Normal(0, 1), dims={"i": size})
        parts = (dist.Normal(*mode).log_prob(x).sum() for mode in ((1.5, narrow), (-1.5, broad)))
        mz.factor("modes", torch.logaddexp(*parts))

    masses = stats.norm.pdf(1.5, 0, np.hypot(1, [narrow, broad])) ** size
    result = fit(model, "auto", seed)
    assert result.attrs["converged"]
    assert float((result["posterior"]["x"][..., 0] > 0).mean()) == pytest.approx(
        masses[0] / masses.sum(), abs=0.05
    )


@pytest.mark.parametrize("method", ["hmc", "nuts", "mh", "svi", "laplace"])
def test_local_methods_own_up_to_far_apart_modes(method):
    settings = {"max_warmup": 60, "max_transitions": 60} if method in ("hmc", "nuts", "mh") else {}
    result = fit(two_modes, method, 0, **settings)
    assert not result.attrs["converged"] and "smc" in result.attrs["problems"]


@pytest.mark.parametrize(
    "method", ["auto", "smc", "svi", "laplace", pytest.param("mh", marks=pytest.mark.slow)]
)
def test_a_centred_funnel_is_right_or_says_that_it_is_not(method):
    result = fit(funnel, method, 0)
    v = result["posterior"]["v"]
    assert not result.attrs["converged"] or (abs(v.mean()) < 0.45 and abs(v.std() - 3) < 0.45)


def test_a_peak_in_the_neck_of_a_funnel_draws_no_particles():
    model, mean, deviation = hierarchy(SCHOOLS, ERRORS)
    found = np.log(fit(model, "smc", 0, max_moves=30)["posterior"]["tau"])
    assert float(found.mean()) == pytest.approx(mean, abs=0.3 * deviation)


@pytest.mark.parametrize(
    ("count", "spread", "method"),
    [
        (8, 0.5, "auto"),
        (20, 30.0, "auto"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(30, 0.4, "nuts"), (8, 5.0, "hmc"), (100, 1.5, "auto")]
        ),
    ],
)
def test_a_centred_hierarchy_is_right_whether_its_data_are_weak_or_strong(count, spread, method):
    rng = np.random.default_rng(1)
    errors = rng.uniform(0.5, 2, count)
    model, mean, deviation = hierarchy(rng.normal(1, np.hypot(spread, errors)), errors)
    result = fit(model, method, 0)
    found = np.log(result["posterior"]["tau"])
    assert result.attrs["converged"]
    assert float(found.mean()) == pytest.approx(mean, abs=0.15 * deviation)
    assert float(found.std()) == pytest.approx(deviation, rel=0.15)


@pytest.mark.parametrize("seed", range(2))
def test_svi_owns_up_to_a_funnel_that_pareto_k_misses(seed):
    result = fit(hierarchy(SCHOOLS, 0.6 * ERRORS)[0], "svi", seed)
    assert result.attrs["pareto_k"] < 0.7 and "times as wide" in result.attrs["problems"]


def test_chains_find_a_neck_that_the_weights_cannot_see():
    model, *_ = hierarchy(SCHOOLS, ERRORS)
    posterior = fit(model, "svi", 0, guide="full_rank")["posterior"]
    density = Density(Program.inspect(model, Context(), Key(0), None), Key(0))
    values = {name: torch.tensor(array.values[0]) for name, array in posterior.items()}
    passed = Outcome(values, (1, 4000), {}, {"worth": 0.5})
    assert "steps of HMC, the draws of 'tau'" in probed(density, passed, Key(1))[0]


@pytest.mark.parametrize("method", ["auto", "hmc", "svi", "laplace"])
def test_a_trend_in_calendar_years_under_vague_priors(method):
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(1200), rng.uniform(1950, 2020, 1200), 1e3 * rng.normal(size=1200)]
    y = rng.normal(design @ [280, 0.02, 0], 0.7)

    def model():
        weights = mz.sample("w", dist.Normal(0, 1e4), dims={"term": 3})
        noise = mz.sample("sigma", dist.HalfCauchy(1))
        mz.sample("y", dist.Normal(mz.data(design) @ weights, noise), obs=y)

    best, (squares,), *_ = np.linalg.lstsq(design, y)
    errors = np.sqrt(squares / 1197 * np.linalg.inv(design.T @ design).diagonal())
    result = fit(model, method, 0)
    draws = (result["posterior"]["w"] - best) / errors
    assert result.attrs["converged"] and result.attrs.get("stages", 0) == 0
    np.testing.assert_allclose(draws.mean(("chain", "draw")), 0, atol=0.12)
    np.testing.assert_allclose(draws.std(("chain", "draw")), 1, atol=0.1)


def test_smc_keeps_the_thin_end_of_a_curved_ridge():
    y = np.array([1, -1, 0.5, 2, 0.1])

    def model():
        size = mz.sample("size", dist.LogNormal(0, 1))
        shape = mz.sample("shape", dist.Normal(0, 1), dims={"i": 5})
        mz.sample("y", dist.Normal(size * shape, 0.02), obs=y)

    logs = np.linspace(-4, 4, 2001)
    heights = stats.norm.logpdf(y, 0, np.hypot(np.exp(logs), 0.02)[:, None]).sum(1) - logs**2 / 2
    found = [np.log(fit(model, "auto", seed)["posterior"]["size"]).std() for seed in range(3)]
    assert np.mean(found) == pytest.approx(moments(logs, heights)[1], rel=0.12)


def test_a_run_that_missed_the_peak_is_refilled_from_the_others():
    points = torch.arange(32.0).view(4, 8, 1)
    log_weights = torch.where(points[..., 0] < 8, -50.0, 0.0)
    before = Population(points, log_weights, log_weights)
    after = before.resampled(log_weights, torch.Generator().manual_seed(0))
    assert (after.points[0] >= 8).all() and after.points[1:].sort(1).values.equal(points[1:])


def test_auto_takes_the_chains_where_particles_lag_far_behind():
    def model():
        mz.sample("y", dist.Normal(mz.sample("x", dist.Normal(0, 1)), 0.01), obs=0.0)

    def lagging(self, density, key, progress):
        points = density.draw_prior(100, key) + 10
        stats = {"lp": density.log_density(points)}
        return Outcome(density.values(points, key), (1, 100), stats, problems=["Not settled."])

    with mock.patch.object(mz.SMC, "run", lagging):
        result = fit(model, "auto", 0)
    assert result.attrs["method"] == "hmc" and result.attrs["converged"]


@pytest.mark.parametrize("errors", [np.geomspace(0.1, 10, 600), np.r_[1e-9, 1e-8, np.ones(598)]])
def test_many_unknowns_reach_their_peak_without_hessians(errors):
    y = np.random.default_rng(0).normal(size=600)

    def model():
        mz.sample("y", dist.Normal(mz.sample("x", dist.Normal(0, 1), dims={"i": 600}), errors), y)

    result = fit(model, "map", 0)
    assert result.attrs["converged"]
    np.testing.assert_allclose(result["posterior"]["x"][0, 0], y / (1 + errors**2), atol=1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_smc_does_not_lag_behind_unknown_scales(seed):
    y = np.random.default_rng(0).normal(size=(11, 4)) * [0.6, 0.3, 0.05, 2] + [10, -5, 0, 3]

    def model():
        centre = mz.sample("centre", dist.Normal(0, 300), dims={"j": 4})
        scale = mz.sample("scale", dist.LogNormal(0, 1.5), dims="j")
        mz.sample("y", dist.Normal(centre, scale), obs=y, dims=("i", "j"))

    logs = np.linspace(-6, 4, 2001)[:, None]
    weights = stats.norm.pdf(logs, 0, 1.5) * np.exp(-10 * logs - 5.5 * y.var(0) * np.exp(-2 * logs))
    result = fit(model, "smc", seed)
    found = np.log(result["posterior"]["scale"]).mean(("chain", "draw"))
    assert result.attrs["converged"]
    np.testing.assert_allclose(found, (weights * logs).sum(0) / weights.sum(0), atol=0.035)


def test_weighing_the_prior_owns_up_to_precise_data():
    def model():
        mz.sample(
            "y",
            dist.Normal(mz.sample("x", dist.Normal(0, 1), dims={"i": 6}), 0.01),
            obs=np.zeros(6),
        )

    for method in ("importance", "rejection"):
        assert "worth only" in fit(model, method, 0, max_proposals=50_000).attrs["problems"]


def test_kalman_methods_refuse_errors_of_unknown_size():
    def model():
        mz.sample("y", dist.Normal(0, mz.sample("sigma", dist.HalfNormal(1))), obs=1.0)

    with pytest.raises(mz.ModelError, match="site 'y' depends on an unknown"):
        fit(model, "eks", 0)


def test_map_owns_up_to_a_density_with_no_peak():
    def model():
        scale = mz.sample("scale", dist.HalfNormal(1))
        mz.sample(
            "y",
            dist.Normal(mz.sample("x", dist.Normal(0, scale), dims={"i": 5}), 1.0),
            obs=np.full(5, 0.1),
        )

    assert "no highest point" in fit(model, "map", 0).attrs["problems"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["hmc", "nuts", "mh", "smc", "importance", "rejection", "enumerate", "svi", "eks"]
)
def test_simulation_based_calibration(method):
    """The truth's rank among the posterior draws is uniform (Talts et al., 2018)."""
    x = np.linspace(-1, 1, 6)

    def model():
        slope = mz.sample("slope", dist.Normal(0, 1))
        if method == "eks":
            return mz.sample(
                "y", dist.Normal(slope * x + mz.sample("scale", dist.Normal(0, 1)), 0.5)
            )
        return mz.sample(
            "y", dist.StudentT(5, torch.sinh(slope * x), mz.sample("scale", dist.Gamma(4, 6)))
        )

    ranks = []
    for seed in range(100):
        truth = mz.trace(model, seed=10_000 + seed)
        settings = {"draws": 500} if method in ("importance", "rejection", "enumerate") else {}
        posterior = fit(mz.condition(model, {"y": truth["y"].value}), method, seed, **settings)[
            "posterior"
        ]
        ranks.append(
            [float((posterior[n] < float(truth[n].value)).mean()) for n in ("slope", "scale")]
        )
    assert stats.kstest(ranks, "uniform").pvalue.min() > 0.002


def test_an_uncentred_site_rules_out_a_centre_that_is_not_a_number():
    def model():
        x, scale = mz.sample("x", dist.Normal(1, 1)), mz.sample("scale", dist.HalfNormal(1))
        mz.sample("z", dist.Normal(x.sqrt(), scale))
        mz.sample("y", dist.Normal(x, 0.5), obs=1.0)

    with warnings.catch_warnings(action="ignore"):
        posterior = mz.infer(model, "hmc", draws=100, seed=0, progress=False)["posterior"]
    assert posterior["x"].min() > 0 and posterior["z"].notnull().all()


def test_a_checkpoint_of_an_uncentred_run_sees_a_change_near_the_posterior(tmp_path):
    def model(bump):
        x, scale = mz.sample("x", dist.Normal(0, 1)), mz.sample("scale", dist.HalfNormal(1))
        z = mz.sample("z", dist.Normal(0, scale))
        mz.sample("y", dist.Normal(x + 0.01 * z + bump * (x > 5), 0.1), obs=6.0)

    options = {"ess": 100, "seed": 0, "progress": False, "checkpoint": tmp_path / "run.nc"}
    with warnings.catch_warnings(action="ignore"):
        mz.infer(lambda: model(0.0), "hmc", **options)
    with pytest.raises(mz.SettingsError, match="other equations"):
        mz.infer(lambda: model(0.3), "hmc", **options)
