import functools

import numpy as np
import pytest

import mizzle as mz
from mizzle import dist
from mizzle.models import one_cloud

SEEN = mz.condition(one_cloud, {"position": 30.0})


def moments(array):
    return float(array.mean()), float(array.std())


def test_prior_prediction_redraws_observed_sites():
    result = mz.predict(SEEN, draws=40_000, seed=0)
    assert moments(result["prior"]["speed"]) == pytest.approx((5, 2), abs=0.04)
    assert moments(result["prior_predictive"]["position"]) == pytest.approx((50, 500**0.5), abs=0.4)
    assert float(result["observed_data"]["position"]) == 30


def test_posterior_prediction_at_the_data_and_at_new_inputs():
    fit = mz.infer(SEEN, seed=0, ess=20_000, progress=False)
    again = mz.predict(SEEN, fit, seed=1)
    assert moments(again["posterior_predictive"]["position"]) == pytest.approx(
        (34, 180**0.5), abs=0.3
    )
    later = mz.predict(functools.partial(one_cloud, elapsed=100.0), fit, seed=1)
    assert moments(later["posterior_predictive"]["position"]) == pytest.approx((340, 90), abs=2)
    assert fit["posterior_predictive"]["position"].size == 256


def test_posterior_draws_are_matched_to_a_new_model_by_label():
    def model(stations, obs=None):
        level = mz.sample("level", dist.Normal(0, 10), dims={"station": stations})
        mz.sample("y", dist.Normal(level, 0.1), obs=obs, dims="station")

    fit = mz.infer(functools.partial(model, ["a", "b"], [1.0, 5.0]), seed=0, progress=False)
    predicted = mz.predict(functools.partial(model, ["b", "a"]), fit, draws=500, seed=0)
    np.testing.assert_allclose(
        predicted["posterior_predictive"]["y"].mean(("chain", "draw")), [5, 1], atol=0.03
    )


def test_predictions_are_at_most_as_many_as_asked_and_a_point_estimate_is_repeated():
    fit = mz.infer(SEEN, seed=0, progress=False)
    for draws in (5, 100, 1000):
        assert (
            0.9 * draws
            < mz.predict(SEEN, fit, draws=draws)["posterior_predictive"]["position"].size
            <= draws
        )
    best = mz.infer(SEEN, "map", seed=0, progress=False)
    predicted = mz.predict(SEEN, best, draws=5000, seed=0)["posterior_predictive"]
    assert moments(predicted["position"]) == pytest.approx((34, 10), abs=0.5)
    with pytest.raises(mz.ModelError, match="model comes first"):
        mz.predict(fit, SEEN)


def test_a_result_too_large_to_hold_is_refused_at_once():
    def model():
        mz.deterministic("field", mz.sample("x", dist.Normal(0, 1)).expand(1000, 1000))

    with pytest.raises(mz.SettingsError, match=r"8 GiB.*'field'"):
        mz.predict(model, draws=5000)
    with pytest.raises(mz.SettingsError, match=r"8 GiB.*'field'"):
        mz.infer(model, "smc", progress=False)


def test_a_flat_prior_has_no_prior_prediction():
    with pytest.raises(mz.ModelError, match="'x' has a flat prior"):
        mz.predict(lambda: mz.sample("x", dist.Flat()))
