"""Posteriors on which a method may fail, but must then say so."""

import math
import warnings

import numpy as np
import pytest
import torch
from scipy import stats

import mizzle as mz
from mizzle import dist


def fit(model, method, seed, **settings):
    with warnings.catch_warnings(action="ignore", category=mz.ConvergenceWarning):
        return mz.infer(model, method, seed=seed, progress=False, **settings)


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
    ("size", "narrow", "broad"), [(4, 0.1, 0.5), (6, 0.2, 0.4), (8, 0.1, 0.3), (13, 0.2, 0.4)]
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
    "method",
    [
        "smc",
        "svi",
        "laplace",
        *(pytest.param(m, marks=pytest.mark.slow) for m in ("auto", "hmc", "nuts", "mh")),
    ],
)
def test_a_centred_funnel_is_right_or_says_that_it_is_not(method):
    result = fit(funnel, method, 0)
    v = result["posterior"]["v"]
    assert not result.attrs["converged"] or (abs(v.mean()) < 0.45 and abs(v.std() - 3) < 0.45)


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
