import functools
import itertools

import numpy as np
import pytest
import torch
from scipy import special, stats

import mizzle as mz
from mizzle import dist


def fit(model, method, **settings):
    return mz.infer(model, method, seed=0, progress=False, **settings)


def mean(result, name):
    return result["posterior"][name].mean(("chain", "draw")).values


def test_monty_hall_with_a_list_indexed_by_a_draw():
    def model():
        car = mz.sample("car", dist.Categorical([1, 1, 1]))
        mz.sample("opened", dist.Categorical([[0, 1, 1], [0, 0, 1], [0, 1, 0]][car]), obs=2)

    np.testing.assert_allclose(fit(model, "auto")["probabilities"]["car"], [1 / 3, 2 / 3, 0])


def chain_of_days(y):
    """Each day's state depends on the last, so the entries cannot be summed one by one."""
    level = mz.sample("level", dist.Normal(2.0, 0.3))
    wet = mz.sample("wet", dist.Bernoulli(0.5), dims={"day": len(y)})
    mz.factor("persistence", 1.0 * (wet[1:] == wet[:-1]))
    mz.sample("y", dist.Normal(level * wet, 1.0), obs=y)


def exact_days(y):
    states = np.array(list(itertools.product([0, 1], repeat=len(y))))
    logs = [
        stats.multivariate_normal(2 * s, np.eye(len(y)) + 0.09 * np.outer(s, s)).logpdf(y)
        + (s[1:] == s[:-1]).sum()
        for s in states
    ]
    return special.softmax(logs) @ states


@pytest.mark.parametrize(
    ("days", "method"), [(4, "hmc"), (4, "enumerate"), (10, "mh"), (10, "auto")]
)
def test_dependent_entries_are_never_treated_as_independent(days, method):
    y = np.random.default_rng(0).normal(1, 1, days)
    np.testing.assert_allclose(
        mean(fit(functools.partial(chain_of_days, y), method), "wet"), exact_days(y), atol=0.05
    )


def test_entries_coupled_through_a_shifted_index_are_caught():
    def model():
        level = mz.sample("level", dist.Normal(2.0, 0.3))
        wet = mz.sample("wet", dist.Bernoulli(0.5), dims={"day": 30})
        mz.sample("y", dist.Normal(level * wet * wet.roll(1), 1.0), obs=np.ones(30))

    with pytest.raises(mz.ModelError, match=r"cannot be summed out.*wet.*'mh'"):
        fit(model, "hmc")


@pytest.mark.parametrize("method", ["mh", "smc", "importance", "auto"])
def test_a_count_with_no_upper_limit(method):
    def model():
        storms = mz.sample("storms", dist.Poisson(8.0))
        mz.sample("detected", dist.Binomial(storms, 0.25), obs=3)

    storms = fit(model, method)["posterior"]["storms"]
    assert (float(storms.mean()), float(storms.var())) == pytest.approx((9, 6), rel=0.13)
    assert float(storms.mean()) == pytest.approx(9, abs=0.25)


@pytest.mark.parametrize("method", ["hmc", "svi", "enumerate"])
def test_a_mixture_with_labels_equals_the_summed_one(method):
    rng = np.random.default_rng(0)
    y = rng.normal(np.where(rng.random(60) < 0.3, 3.0, 0.0), 1.0)

    def model():
        centres = torch.stack([mz.data(0.0), mz.sample("centre", dist.Normal(3, 1))])
        label = mz.sample("label", dist.Categorical([0.7, 0.3]), dims={"i": 60})
        mz.sample("y", dist.Normal(centres[label], 1.0), obs=y)

    grid = np.linspace(0, 6, 601)
    parts = 0.7 * stats.norm.pdf(y), 0.3 * stats.norm.pdf(y, grid[:, None])
    weights = special.softmax(np.log(parts[0] + parts[1]).sum(1) + stats.norm.logpdf(grid, 3))
    result = fit(model, method)
    assert mean(result, "centre") == pytest.approx(weights @ grid, abs=0.03)
    np.testing.assert_allclose(
        mean(result, "label"), weights @ (parts[1] / (parts[0] + parts[1])), atol=0.05
    )


@pytest.mark.parametrize("method", ["enumerate", "hmc"])
def test_sites_that_only_one_branch_reaches(method):
    def model():
        if mz.sample("stormy", dist.Bernoulli(0.3)):
            rate = mz.sample("storm_rate", dist.Gamma(10, 1))
        else:
            rate = mz.sample("calm_rate", dist.Gamma(2, 1))
        mz.sample("showers", dist.Poisson(rate), obs=5)

    weights = np.array([0.7, 0.3]) * stats.nbinom.pmf(5, [2, 10], 0.5)
    result = fit(model, method)
    assert mean(result, "stormy") == pytest.approx(weights[1] / weights.sum(), abs=0.04)
    assert mz.summary(result).loc["storm_rate", "mean"] == pytest.approx(7.5, abs=0.25)
    assert (
        result["posterior"]["storm_rate"].isnull() == (result["posterior"]["stormy"] == 0)
    ).all()
