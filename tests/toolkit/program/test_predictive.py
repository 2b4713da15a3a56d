import numpy as np
import pytest
import torch

import mizzle as mz
from mizzle import dist
from mizzle.models import one_cloud
from mizzle.program.run import current_run

SEEN = mz.condition(one_cloud, {"position": 30.0})


def fit(model, method="auto", **options):
    return mz.infer(model, method, seed=0, progress=False, **options)


def moments(array):
    return float(array.mean()), float(array.std())


@pytest.mark.parametrize(("method", "spread"), [("auto", 180**0.5), ("map", 10)])
def test_a_fit_keeps_its_prior_and_predictions_and_is_otherwise_the_same(method, spread):
    result, bare = fit(SEEN, method), fit(SEEN, method, predictive=False)
    assert moments(result["prior"]["speed"]) == pytest.approx((5, 2), abs=0.2)
    assert moments(result["posterior_predictive"]["position"]) == pytest.approx((34, spread), abs=2)
    assert result["prior"]["speed"].attrs["units"] == "m s-1"
    assert result["posterior"].identical(bare["posterior"])
    assert not {"prior", "posterior_predictive"} & set(bare.children)


def test_the_prior_has_scalar_results_but_nothing_that_rests_on_a_flat_site():
    def model():
        level = mz.sample("level", dist.Flat())
        offset = mz.sample("offset", dist.Normal(level, 1))
        noise = mz.sample("noise", dist.HalfNormal(1))
        mz.deterministic("variance", noise**2)
        mz.deterministic("array", noise.expand(3))
        mz.sample("y", dist.Normal(offset, noise), obs=np.linspace(-1, 1, 9))

    assert set(fit(model)["prior"]) == {"noise", "variance"}


def test_learned_params_reach_the_predictions():
    def model():
        x = mz.sample("x", dist.Normal(mz.param("centre", 0.0), 1))
        mz.sample("y", dist.Normal(x, 1), obs=50.0)

    result = fit(model, log_likelihood=True)
    assert float(result["prior"]["x"].mean()) == pytest.approx(50, abs=0.2)
    assert float(result["posterior_predictive"]["y"].mean()) == pytest.approx(50, abs=0.3)
    assert float(result["log_likelihood"]["y"].mean()) > -2


def test_a_costly_model_is_not_run_again():
    calls = []

    def model():
        x = mz.sample("x", dist.Normal(0, 1))
        current_run().context.costly = True
        calls.append(1)
        mz.sample("y", dist.Normal(x, mz.sample("noise", dist.Uniform(1, 2))), obs=1.0)

    result, count = fit(model, ess=100), len(calls)
    fit(model, ess=100, predictive=False)
    assert len(calls) == 2 * count
    assert set(result["prior"]) == {"x", "noise"} and "posterior_predictive" not in result.children


def test_a_site_that_cannot_be_drawn_costs_only_its_predictions():
    class ScoreOnly(dist.Distribution):
        def _log_prob(self, value):
            return -torch.abs(value - self.loc)

    result = fit(lambda: mz.sample("y", ScoreOnly(loc=mz.sample("x", dist.Normal(0, 1))), obs=1.0))
    assert "prior" in result.children and "posterior_predictive" not in result.children


def test_each_prediction_has_the_labels_of_the_draw_that_made_it():
    def model():
        x = mz.sample("x", dist.Normal(0, 1))
        mz.sample("y", dist.Normal(x, 1e-3), obs=np.nan)
        mz.sample("z", dist.Normal(x, 1), obs=0.0)

    result = fit(model, "hmc", ess=100)
    noise = result["posterior_predictive"]["y"] - result["posterior"]["x"]
    assert noise.shape == (8, 32) and abs(noise).max() < 0.01
