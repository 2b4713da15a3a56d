"""One interface, and closed forms, for every method."""

import json
import math

import numpy as np
import pytest
import torch
from scipy import stats

import mizzle as mz
from mizzle import dist
from mizzle.inference.choice import METHODS
from mizzle.models import one_cloud

SEEN = mz.condition(one_cloud, {"position": 30.0})
POINT_ESTIMATES = ["map", "eki"]
SAMPLERS = [name for name in METHODS if name not in POINT_ESTIMATES]


def fit(model, method, seed=0, **settings):
    return mz.infer(model, method, seed=seed, progress=False, **settings)


def pooled(array):
    return array.stack(sample=("chain", "draw")).transpose("sample", ...).values


def written_guide():
    scale = mz.param("scale", 1.0, dist.constraints.positive)
    mz.sample("speed", dist.Normal(mz.param("loc", 0.0), scale))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "method",
    [
        mz.HMC(ess=20_000),
        mz.NUTS(ess=20_000),
        mz.MH(ess=20_000),
        mz.SMC(ess=20_000),
        mz.EKS(ess=20_000),
        mz.Auto(ess=20_000),
        mz.Enumerate(),
        mz.Rejection(draws=20_000),
        mz.Importance(draws=40_000),
        mz.Laplace(draws=20_000),
        *(
            mz.SVI(guide=guide, draws=20_000)
            for guide in ("auto", "mean_field", "full_rank", written_guide)
        ),
    ],
    ids=lambda method: method.name,
)
def test_one_cloud_has_the_exact_posterior(method, seed):
    result = fit(SEEN, method, seed)
    speed = result["posterior"]["speed"]
    assert (float(speed.mean()), float(speed.std())) == pytest.approx((3.4, 0.8**0.5), abs=0.03)
    if "log_evidence" in result.attrs:
        assert result.attrs["log_evidence"] == pytest.approx(
            stats.norm.logpdf(30, 50, 500**0.5), abs=0.03
        )


@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_the_same_layout_and_repeats_by_seed(method, tmp_path, capsys):
    result = mz.infer(SEEN, method, seed=3)
    assert "finished" in capsys.readouterr().err
    speed = result["posterior"]["speed"]
    assert speed.dims == ("chain", "draw") and speed.attrs["units"] == "m s-1"
    assert {"sample_stats", "observed_data"} <= set(result.children)
    assert result.attrs["converged"] == 1 and result.attrs["seed"] == 3
    assert result.attrs["point_estimate"] == (method in POINT_ESTIMATES)
    assert fit(SEEN, result.attrs["method"], 3, **json.loads(result.attrs["settings"])).attrs[
        "converged"
    ]
    assert fit(SEEN, method, 3)["posterior"]["speed"].equals(speed)
    assert ("r_hat" in mz.summary(result)) == (method in ("hmc", "nuts", "mh"))
    mz.save(result, tmp_path / "fit.nc")
    assert mz.load(tmp_path / "fit.nc").identical(result)


def regression(degree, unit=1.0):
    """A polynomial fit, with its exact posterior mean, covariance and evidence."""
    rng = np.random.default_rng(degree)
    design = np.vander(rng.uniform(0, 2, 25), degree + 1)
    y = rng.normal(design @ rng.normal(size=degree + 1), 0.5)

    def model():
        weights = mz.sample("w", dist.Normal(0, 2 * unit), dims={"power": degree + 1})
        mz.sample("y", dist.Normal(mz.data(design) @ weights, 0.5 * unit), obs=y * unit)

    covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(degree + 1) / 4)
    evidence = stats.multivariate_normal(cov=4 * design @ design.T + 0.25 * np.eye(25)).logpdf(y)
    return model, covariance @ design.T @ y / 0.25, covariance, evidence


@pytest.mark.parametrize(
    ("degree", "method"), [(d, m) for d in (1, 3) for m in METHODS if (d, m) != (3, "rejection")]
)
def test_regression_has_the_closed_form(degree, method):
    model, mean, covariance, evidence = regression(degree)
    result = fit(model, method)
    standard = np.linalg.solve(
        np.linalg.cholesky(covariance), (pooled(result["posterior"]["w"]) - mean).T
    )
    np.testing.assert_allclose(
        standard.mean(1), 0, atol=0.03 if method in POINT_ESTIMATES else 0.11
    )
    if method in SAMPLERS:
        np.testing.assert_allclose(np.cov(standard), np.eye(degree + 1), atol=0.16)
    if method in ("enumerate", "importance", "smc", "laplace"):
        assert result.attrs["log_evidence"] == pytest.approx(evidence, abs=0.06)


@pytest.mark.parametrize("method", ["hmc", "nuts", "mh", "smc", "svi", "laplace", "map", "eks"])
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_change_nothing(method, unit):
    ours, theirs = (
        pooled(fit(regression(1, u)[0], method)["posterior"]["w"]) / u for u in (unit, 1.0)
    )
    np.testing.assert_allclose(ours.mean(0), theirs.mean(0), atol=0.01)
    np.testing.assert_allclose(ours.std(0), theirs.std(0), atol=0.01)


@pytest.mark.parametrize("method", ["hmc", "nuts", "mh", "smc", "svi", "enumerate"])
def test_constrained_sites_have_their_conjugate_posteriors(method):
    def model():
        mz.sample("count", dist.Poisson(mz.sample("rate", dist.Gamma(2, 1))), obs=[3, 5])
        mz.sample("wet", dist.Binomial(10, mz.sample("chance", dist.Beta(2, 2))), obs=2)
        mz.sample(
            "kinds",
            dist.Multinomial(9, mz.sample("shares", dist.Dirichlet([1, 2, 3]))),
            obs=[5, 3, 1],
        )

    posterior = fit(model, method)["posterior"]
    exact = {
        "rate": stats.gamma(10, scale=1 / 3),
        "chance": stats.beta(4, 10),
        "shares": stats.dirichlet([6, 5, 4]),
    }
    for name, twin in exact.items():
        draws = pooled(posterior[name])
        np.testing.assert_allclose((draws.mean(0) - twin.mean()) / twin.var() ** 0.5, 0, atol=0.11)
        np.testing.assert_allclose(draws.var(0) / twin.var(), 1, atol=0.17)


@pytest.mark.parametrize("method", ["hmc", "smc", "svi"])
def test_a_support_that_depends_on_another_site(method):
    def model():
        top = mz.sample("top", dist.Uniform(1, 2))
        mz.sample("y", dist.Normal(mz.sample("x", dist.Uniform(0, top)), 100.0), obs=0.0)

    assert float(fit(model, method)["posterior"]["x"].mean()) == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize(
    "method", ["hmc", "nuts", "mh", "smc", "svi", "laplace", "map", "eki", "eks"]
)
def test_the_start_respects_the_priors_scale(method):
    def model():
        temperature = mz.sample("temperature", dist.Normal(288.0, 1.0))
        mz.sample("y", dist.Normal(torch.sqrt(temperature - 270.0), 0.1), obs=math.sqrt(18))

    assert float(fit(model, method)["posterior"]["temperature"].mean()) == pytest.approx(
        288, abs=0.1
    )


@pytest.mark.parametrize("method", ["hmc", "nuts", "smc", "svi", "mh", "laplace"])
def test_float32_on_request(method):
    speed = fit(SEEN, method, dtype="float32")["posterior"]["speed"]
    assert speed.dtype == np.float32 and float(speed.mean()) == pytest.approx(3.4, abs=0.1)


@pytest.mark.parametrize("method", METHODS)
def test_no_tensor_is_made_on_the_default_device(method):
    with torch.device("meta"):
        speed = fit(SEEN, method)["posterior"]["speed"]
    assert float(speed.mean()) == pytest.approx(3.4, abs=0.1)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("method", METHODS)
def test_cuda(method, device):
    assert float(fit(SEEN, method, device=device)["posterior"]["speed"].mean()) == pytest.approx(
        3.4, abs=0.1
    )


@pytest.mark.parametrize(
    "method", ["auto", "hmc", "nuts", "mh", "smc", "importance", "rejection", "enumerate"]
)
def test_a_model_that_fails_over_part_of_its_prior_still_fits(method):
    def model():
        x = mz.sample("x", dist.Normal(0, 1))
        mz.sample("y", dist.Normal(0 * torch.log(x + 1), 1.0), obs=0.0)

    result = fit(model, method)
    assert float(result["posterior"]["x"].mean()) == pytest.approx(
        stats.truncnorm(-1, np.inf).mean(), abs=0.08
    )
    assert 0 < result.attrs["failed_evaluations"] < result.attrs["evaluations"]


@pytest.mark.parametrize("method", METHODS)
def test_a_model_that_fails_everywhere_names_the_site(method):
    def model():
        x = mz.sample("x", dist.Normal(0, 1))
        mz.sample("flux", dist.Normal(torch.sqrt(-1 - x**2), 1.0), obs=0.0)

    with pytest.raises(mz.ModelError, match="Site 'flux' is given NaN as the loc"):
        fit(model, method)


def test_data_outside_the_support_are_named():
    def model():
        mz.sample("rain", dist.LogNormal(mz.sample("x", dist.Normal(0, 1)), 1.0), obs=[1.0, -999.0])

    with pytest.raises(mz.ModelError, match="Site 'rain' has a value outside the support"):
        fit(model, "auto")


def test_map_has_no_jacobian_and_with_flat_priors_is_maximum_likelihood():
    y = np.random.default_rng(0).normal(300, 0.01, 10)

    def model():
        mz.sample(
            "y",
            dist.Normal(mz.sample("mean", dist.Flat()), mz.sample("sd", dist.Flat(low=0))),
            obs=y,
        )

    table = mz.summary(fit(model, "map"))
    assert list(table) == ["estimate", "units"]
    np.testing.assert_allclose(table["estimate"], [y.mean(), y.std()], rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "metric"),
    [("hmc", "low_rank"), ("nuts", "low_rank"), ("nuts", "dense"), ("nuts", "diagonal")],
)
def test_each_metric(method, metric):
    def model():
        x = mz.sample("x", dist.Normal(0, 1), dims={"i": 20})
        mz.sample("y", dist.Normal(x.sum(), 1.0), obs=21.0)

    draws = pooled(fit(model, method, metric=metric)["posterior"]["x"])
    np.testing.assert_allclose(draws.mean(0), 1, atol=0.12)
    assert draws.sum(1).std() == pytest.approx((20 / 21) ** 0.5, rel=0.1)


def test_the_summary_lines_up_labels_units_and_values():
    def model():
        mz.sample("a", dist.Normal(1, 0.01), units="K")
        mz.sample("b", dist.Normal([2, 3], 0.01), dims={"site": ["x", "y"]}, units="m")
        mz.sample("c", dist.Normal(4, 0.01))

    table = mz.summary(fit(model, "laplace"), ["c", "b", "a"])
    assert table["mean"].round().to_dict() == {"c": 4, "b[x]": 2, "b[y]": 3, "a": 1}
    assert list(table["units"]) == ["", "m", "m", "K"]


def test_chains_and_draws_are_as_asked():
    assert dict(fit(SEEN, mz.NUTS(chains=4, draws=501))["posterior"].sizes) == {
        "chain": 4,
        "draw": 501,
    }


def test_pointwise_log_likelihood_serves_arviz_loo():
    import arviz_stats

    model, *_ = regression(1)
    result = fit(model, "hmc", log_likelihood=True)
    assert result["log_likelihood"]["y"].shape == (*result["posterior"]["w"].shape[:2], 25)
    assert 1 < arviz_stats.loo(result).p < 3.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "hcm"}, "no method 'hcm'. Did you mean 'hmc'"),
        ({"method": "hmc", "chians": 4}, "no setting 'chians'. Did you mean 'chains'"),
        ({"chains": 4}, "'auto' has no setting 'chains'. These have: mh, hmc, nuts"),
        ({"method": "smc", "particles": -1}, "cannot take particles = -1"),
        ({"method": {"position": 30.0}}, "not a dict.*mz.condition"),
        ({"elapsed": 5.0}, "no setting 'elapsed'.*functools.partial"),
        ({"memory": "1 GB"}, "memory is a number of bytes"),
        ({"seed": -1}, "seed must be"),
        ({"dtype": "float16"}, "dtype must be"),
        ({"device": "cuda:99"}, "'cuda:99' is not available"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(mz.SettingsError, match=message):
        mz.infer(SEEN, **arguments)


def test_smc_takes_more_stages_to_keep_a_larger_share():
    bold, careful = (fit(SEEN, "smc", kept_share=share) for share in (0.2, 0.95))
    assert careful.attrs["stages"] > 2 * bold.attrs["stages"]
    for result in (bold, careful):
        assert float(result["posterior"]["speed"].mean()) == pytest.approx(3.4, abs=0.1)
