"""One table tests every distribution, batched, against SciPy."""

import math

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import stats

import mizzle as mz
from mizzle import dist
from mizzle.dist import standard, transforms

COVARIANCE = np.array([[2.0, 0.6, 0.1], [0.6, 1.0, -0.3], [0.1, -0.3, 0.5]])
FACTOR = np.array([[1.0], [0.5], [-0.7]])
SHARES = np.array([0.2, 0.5, 0.3])


def scaled(a, array):
    return a * mz.data(array)


# Each builds the distribution from a parameter, which is 1 for SciPy's twin and -1 to be invalid.
SCALARS = {
    "Normal": (lambda a: dist.Normal(2.0, 3 * a), stats.norm(2, 3)),
    "LogNormal": (lambda a: dist.LogNormal(0.5, 0.7 * a), stats.lognorm(0.7, 0, math.exp(0.5))),
    "HalfNormal": (lambda a: dist.HalfNormal(2 * a), stats.halfnorm(0, 2)),
    "Cauchy": (lambda a: dist.Cauchy(1.0, 2 * a), stats.cauchy(1, 2)),
    "HalfCauchy": (lambda a: dist.HalfCauchy(2 * a), stats.halfcauchy(0, 2)),
    "StudentT": (lambda a: dist.StudentT(4 * a, 1.0, 2.0), stats.t(4, 1, 2)),
    "HalfStudentT": (lambda a: dist.HalfStudentT(a, 2.0), stats.halfcauchy(0, 2)),
    "GeneralizedPareto bounded": (
        lambda a: dist.GeneralizedPareto(1.0, 2 * a, -0.3),
        stats.genpareto(-0.3, 1, 2),
    ),
    "Laplace": (lambda a: dist.Laplace(1.0, 2 * a), stats.laplace(1, 2)),
    "Gumbel": (lambda a: dist.Gumbel(1.0, 2 * a), stats.gumbel_r(1, 2)),
    "Uniform": (lambda a: dist.Uniform(-1.0, 3 * a), stats.uniform(-1, 4)),
    "Exponential": (lambda a: dist.Exponential(2 * a), stats.expon(0, 0.5)),
    "Gamma": (lambda a: dist.Gamma(3 * a, 2.0), stats.gamma(3, 0, 0.5)),
    "Chi2": (lambda a: dist.Chi2(3 * a), stats.chi2(3)),
    "InverseGamma": (lambda a: dist.InverseGamma(3 * a, 2.0), stats.invgamma(3, 0, 2)),
    "Beta": (lambda a: dist.Beta(2 * a, 5.0), stats.beta(2, 5)),
    "Kumaraswamy": (lambda a: dist.Kumaraswamy(1.0, 3 * a), stats.beta(1, 3)),
    "FisherSnedecor": (lambda a: dist.FisherSnedecor(5 * a, 8.0), stats.f(5, 8)),
    "Weibull": (lambda a: dist.Weibull(2.0, 1.5 * a), stats.weibull_min(1.5, 0, 2)),
    "Pareto": (lambda a: dist.Pareto(2.0, 3 * a), stats.pareto(3, 0, 2)),
    "GeneralizedPareto": (
        lambda a: dist.GeneralizedPareto(1.0, 2 * a, 0.3),
        stats.genpareto(0.3, 1, 2),
    ),
    "VonMises": (lambda a: dist.VonMises(0.0, 2 * a), stats.vonmises_line(2)),
    "TruncatedNormal": (
        lambda a: dist.TruncatedNormal(1.0, 2 * a, 0.0, 4.0),
        stats.truncnorm(-0.5, 1.5, 1, 2),
    ),
    "TruncatedNormal far out": (
        lambda a: dist.TruncatedNormal(0.0, a, low=45.0),
        stats.truncnorm(45, np.inf),
    ),
    "TruncatedNormal above": (
        lambda a: dist.TruncatedNormal(0.0, a, high=-9.0),
        stats.truncnorm(-np.inf, -9),
    ),
    "Truncated": (lambda a: dist.Truncated(dist.Exponential(a), high=2.0), stats.truncexpon(2)),
    "Bernoulli": (lambda a: dist.Bernoulli(0.3 * a), stats.bernoulli(0.3)),
    "Binomial": (lambda a: dist.Binomial(12 * a, logits=math.log(3 / 7)), stats.binom(12, 0.3)),
    "Geometric": (lambda a: dist.Geometric(0.3 * a), stats.geom(0.3, -1)),
    "NegativeBinomial": (lambda a: dist.NegativeBinomial(4.0, 0.3 * a), stats.nbinom(4, 0.7)),
    "Poisson": (lambda a: dist.Poisson(4 * a), stats.poisson(4)),
    "Categorical": (
        lambda a: dist.Categorical(torch.stack([2 * a, 5 + 0 * a, 3 + 0 * a])),
        stats.rv_discrete(values=([0, 1, 2], SHARES))(),
    ),
}
VECTORS = {
    "MultivariateNormal": (
        lambda a: dist.MultivariateNormal(SHARES, scaled(a, COVARIANCE)),
        stats.multivariate_normal(SHARES, COVARIANCE),
    ),
    "MultivariateNormal precision": (
        lambda a: dist.MultivariateNormal(
            SHARES, precision_matrix=scaled(a, np.linalg.inv(COVARIANCE))
        ),
        stats.multivariate_normal(SHARES, COVARIANCE),
    ),
    "LowRankMultivariateNormal": (
        lambda a: dist.LowRankMultivariateNormal(SHARES, FACTOR, scaled(a, SHARES)),
        stats.multivariate_normal(SHARES, FACTOR @ FACTOR.T + np.diag(SHARES)),
    ),
    "Dirichlet": (lambda a: dist.Dirichlet(scaled(a, 6 * SHARES)), stats.dirichlet(6 * SHARES)),
    "Multinomial": (
        lambda a: dist.Multinomial(9, torch.stack([2 * a, 5 + 0 * a, 3 + 0 * a])),
        stats.multinomial(9, SHARES),
    ),
    "OneHotCategorical": (
        lambda a: dist.OneHotCategorical(torch.stack([2 * a, 5 + 0 * a, 3 + 0 * a])),
        stats.multinomial(1, SHARES),
    ),
}
ALL = SCALARS | VECTORS


def draw_batched(build, count=4000, seed=0):
    generator = torch.Generator().manual_seed(seed)
    draw = torch.vmap(lambda a: build(a).sample(generator=generator), randomness="different")
    return draw(torch.ones(count, dtype=torch.float64))


def test_the_table_covers_every_distribution():
    elsewhere = {
        "Distribution",
        "constraints",
        "MixtureSameFamily",
        "LKJCholesky",
        "Flat",
        "Censored",
        "Ordered",
        "CorrelatedNormal",
    }
    assert set(dist.__all__) - elsewhere <= set(ALL)


@pytest.mark.parametrize("name", ALL)
def test_density_matches_scipy(name):
    build, twin = ALL[name]
    values = draw_batched(build, 50).double()
    found = torch.vmap(lambda a, x: build(a).log_prob(x))(torch.ones(50).double(), values)
    expected = [
        getattr(
            twin,
            "logpdf"
            if hasattr(twin, "pdf") and not build(torch.tensor(1.0)).is_discrete
            else "logpmf",
        )(x)
        for x in values.numpy()
    ]
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", SCALARS)
def test_draws_match_scipy(name, seed):
    build, twin = SCALARS[name]
    draws = np.sort(draw_batched(build, seed=seed).numpy())
    empirical = np.searchsorted(draws, draws, side="right") / len(draws)
    assert np.abs(empirical - twin.cdf(draws)).max() < 2 / math.sqrt(len(draws))


@pytest.mark.parametrize("name", VECTORS)
def test_vector_draws_have_scipys_moments(name):
    build, twin = VECTORS[name]
    draws, expected = draw_batched(build, 40_000).numpy(), twin.rvs(40_000, random_state=0)
    scale = expected.std(0)
    np.testing.assert_allclose(draws.mean(0) / scale, expected.mean(0) / scale, atol=0.03)
    np.testing.assert_allclose(np.cov((draws / scale).T), np.cov((expected / scale).T), atol=0.04)


@pytest.mark.parametrize("name", ALL)
def test_a_bad_parameter_rejects_its_own_row_only(name):
    build, _ = ALL[name]
    value = draw_batched(build, 1)[0]
    parameters = torch.tensor([1.0, -1.0, math.nan]).double()
    scores = torch.vmap(lambda a: build(a).log_prob(value))(parameters)
    assert scores[0].isfinite() and (scores[1:] == -math.inf).all()
    draws = torch.vmap(lambda a: build(a).sample(), randomness="different")(parameters)
    assert draws[0].isfinite().all()


@pytest.mark.parametrize("name", [name for name in SCALARS if name != "VonMises"])
def test_values_outside_the_support_are_impossible(name):
    build, twin = SCALARS[name]
    distribution = build(torch.tensor(1.0))
    outside = [
        edge + side for edge, side in zip(twin.support(), (-1, 1), strict=True) if np.isfinite(edge)
    ]
    outside += [math.nan] + [0.5] * distribution.is_discrete
    assert (distribution.log_prob(outside) == -math.inf).all()


@pytest.mark.parametrize(
    "name", ["Normal", "Gamma", "Beta", "StudentT", "TruncatedNormal", "Truncated", "Weibull"]
)
def test_draws_carry_the_gradient_of_their_mean(name):
    build, _ = SCALARS[name]

    def mean_at(a):
        generator = torch.Generator().manual_seed(0)
        return build(a).sample((200_000 if name != "Truncated" else 5000,), generator).atan().mean()

    a = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(mean_at(a), a)
    assert float(slope) == pytest.approx(
        float(mean_at(a.detach() + 0.1) - mean_at(a.detach() - 0.1)) / 0.2, abs=0.015
    )


@pytest.mark.parametrize(
    "name", ["Normal", "LogNormal", "StudentT", "Cauchy", "Laplace", "MultivariateNormal"]
)
def test_the_standard_form_has_the_same_density(name):
    distribution = ALL[name][0](torch.tensor(1.0))
    value = distribution.sample(generator=torch.Generator().manual_seed(0))
    free = standard.to_standard(distribution, value)
    again, log_prob = standard.from_standard(distribution, free)
    stretch = torch.func.jacrev(lambda z: standard.from_standard(distribution, z)[0])(free)
    np.testing.assert_allclose(again, value)
    np.testing.assert_allclose(
        log_prob - torch.atleast_2d(stretch).logdet(), distribution.log_prob(value)
    )


def test_a_subclass_needs_only_draws_and_a_density():
    class Logistic(dist.Distribution):
        def _draw(self, noise):
            return self.loc + noise.uniform().logit()

        def _log_prob(self, value):
            return -2 * torch.log(2 * torch.cosh((value - self.loc) / 2))

    class Renamed(dist.Normal):
        pass

    def model():
        mz.sample("y", Renamed(mz.sample("x", Logistic(loc=1.0)), 1e3), obs=0.0)

    x = mz.infer(model, seed=0, progress=False)["posterior"]["x"]
    assert (float(x.mean()), float(x.std())) == pytest.approx((1, math.pi / 3**0.5), abs=0.12)


def test_impossible_trials_score_minus_infinity():
    assert dist.Bernoulli([0.0, 1.0]).log_prob(1.0).tolist() == [-math.inf, 0.0]
    assert dist.Categorical([0.0, 1.0]).log_prob([0, 1]).tolist() == [-math.inf, 0.0]


def test_mixture_matches_its_parts():
    mixture = dist.MixtureSameFamily(
        dist.Categorical([0.3, 0.7]), dist.Normal([-2.0, 3.0], [1.0, 0.5])
    )
    x = np.linspace(-4, 4, 9)
    expected = np.log(0.3 * stats.norm.pdf(x, -2, 1) + 0.7 * stats.norm.pdf(x, 3, 0.5))
    np.testing.assert_allclose(mixture.log_prob(x), expected)
    assert float(draw_batched(lambda _: mixture, 20_000).mean()) == pytest.approx(1.5, abs=0.06)


def test_lkj_correlations_are_beta_distributed():
    factors = draw_batched(lambda a: dist.LKJCholesky(3, 2 * a))
    for row, column in ((1, 0), (2, 0), (2, 1)):
        correlation = (factors @ factors.mT)[:, row, column]
        assert stats.kstest(correlation, stats.beta(2.5, 2.5, -1, 2).cdf).pvalue > 1e-3
    expected = torch.distributions.LKJCholesky(3, torch.tensor(2.0).double()).log_prob(factors[:5])
    np.testing.assert_allclose(dist.LKJCholesky(3, 2.0).log_prob(factors[:5]), expected, rtol=1e-6)


def test_censored_scores_the_tail_at_its_limits():
    gauge = dist.Censored(dist.Normal(1.0, 2.0), low=0.0, high=4.0)
    twin = stats.norm(1, 2)
    np.testing.assert_allclose(
        gauge.log_prob([0.0, 2.0, 4.0]), [twin.logcdf(0), twin.logpdf(2), twin.logsf(4)]
    )
    assert float((draw_batched(lambda _: gauge, 20_000) == 0).double().mean()) == pytest.approx(
        twin.cdf(0), abs=0.012
    )


@pytest.mark.parametrize(
    "base",
    [dist.Normal(0, 1), dist.Gamma(2, 1), dist.Beta(2, 2), dist.TruncatedNormal(0, 1, high=0.5)],
)
def test_ordered_draws_and_density_agree(base):
    def model():
        mz.sample("x", dist.Ordered(base, 3))
        mz.factor("nothing", 0.0)

    fit = mz.infer(model, "smc", seed=0, particles=16_384, ess=5000, progress=False)
    expected = base.sample((40_000, 3), torch.Generator().manual_seed(0)).sort().values.mean(0)
    np.testing.assert_allclose(fit["posterior"]["x"].mean(("chain", "draw")), expected, atol=0.06)
    assert fit.attrs["log_evidence"] == pytest.approx(0, abs=0.03)


def test_a_distribution_made_outside_a_run_keeps_nothing_of_it():
    base = dist.Normal(0.1, 1.0)

    def model():
        mz.factor("near", base.log_prob(mz.sample("x", dist.Ordered(base, 2))))

    mz.predict(model, draws=2, dtype="float32")
    assert float(base.log_prob(0.1)) == -0.5 * np.log(2 * np.pi) and float(base.mean) == 0.1


def test_parameters_may_be_numbers_arrays_tensors_or_dataarrays():
    for loc in ([1, 2], np.array([1, 2]), torch.tensor([1.0, 2.0]), xr.DataArray([1, 2])):
        scores = dist.Normal(loc, 2).log_prob(0)
        assert scores.dtype == torch.float64
        np.testing.assert_allclose(scores, stats.norm.logpdf(0, [1, 2], 2))


@pytest.mark.parametrize("name", ALL)
def test_unconstraining_round_trips(name):
    build, _ = ALL[name]
    distribution = build(torch.tensor(1.0))
    if distribution.is_discrete and distribution.event_dim:
        return
    value = distribution.sample((20,), torch.Generator().manual_seed(0))
    free = transforms.unconstrain(value, distribution.support)
    np.testing.assert_allclose(
        transforms.constrain(free, distribution.support)[0], value, atol=1e-9
    )
