import numpy as np
import pytest
import torch
import xarray as xr

import mizzle as mz
from mizzle import dist
from mizzle.models import one_cloud

SEEN = mz.condition(one_cloud, {"position": 30.0})
POSITIVE = dist.constraints.positive


def fit(model, seed=0, **settings):
    return mz.infer(model, "svi", seed=seed, progress=False, **settings)


def normal_guide(site):
    return lambda: mz.sample(
        site, dist.Normal(mz.param("loc", 0.0), mz.param("scale", 1.0, POSITIVE))
    )


def test_keeps_the_loss_curve_and_the_learned_parameters():
    result = fit(SEEN, guide=normal_guide("speed"))
    assert (float(result["guide"]["loc"]), float(result["guide"]["scale"])) == pytest.approx(
        (3.4, 0.8**0.5), abs=0.005
    )
    loss = result["optimisation"]["loss"].values
    assert len(loss) == result.attrs["steps"] < 200 and loss[0] > loss[-1] + 1
    assert loss[-1] == pytest.approx(0.5 * np.log(2 * np.pi * 500) + 0.4, abs=0.01)


@pytest.mark.parametrize("seed", [0, 14, 17])
@pytest.mark.parametrize(("centre", "width"), [(288.0, 0.01), (1e5, 300.0), (1e-6, 1e-7)])
def test_a_written_guide_arrives_from_far_away(centre, width, seed):
    def model():
        mz.sample("y", dist.Normal(mz.sample("x", dist.Normal(centre, width)), width), obs=centre)

    learned = fit(model, seed, guide=normal_guide("x"))["guide"]
    assert float(learned["loc"]) == pytest.approx(centre, abs=0.03 * width)
    assert float(learned["scale"]) == pytest.approx(width / 2**0.5, rel=0.03)


def test_a_gamma_guide_finds_the_conjugate_posterior():
    def model():
        mz.sample("counts", dist.Poisson(mz.sample("rate", dist.Gamma(2, 1))), obs=[30, 50, 40])

    def guide():
        mz.sample(
            "rate", dist.Gamma(mz.param("shape", 1.0, POSITIVE), mz.param("inverse", 1.0, POSITIVE))
        )

    learned = fit(model, guide=guide)["guide"]
    assert (float(learned["shape"]), float(learned["inverse"])) == pytest.approx((122, 4), rel=0.03)


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e4])
def test_the_models_params_reach_the_maximum_of_the_evidence(unit):
    y = unit * np.random.default_rng(0).normal(5, 2, 12)

    def model():
        centre, spread = mz.param("centre", 0.0), mz.param("spread", unit, POSITIVE)
        x = mz.sample("x", dist.Normal(0, 1), dims={"i": 12})
        mz.sample("y", dist.Normal(centre + spread * x, unit), obs=y)

    learned = mz.infer(model, seed=0, progress=False)["parameters"]
    assert float(learned["centre"]) == pytest.approx(y.mean(), rel=0.02)
    assert float(learned["spread"]) == pytest.approx(np.sqrt(y.var() - unit**2), rel=0.03)


def correlated():
    x = mz.sample("x", dist.Normal(0, 1), dims={"i": 2})
    mz.sample("y", dist.Normal(x.sum(), 0.1), obs=1.0)


def test_mean_field_is_too_narrow_across_a_ridge_and_says_so():
    with pytest.warns(mz.ConvergenceWarning, match="Pareto k|worth only"):
        result = fit(correlated, guide="mean_field")
    np.testing.assert_allclose(result["guide"]["scale"], 101**-0.5, rtol=0.05)
    with pytest.warns(mz.ConvergenceWarning):
        mz.summary(result)
    np.testing.assert_allclose(
        fit(correlated, guide="full_rank")["guide"]["scale"], (101 / 201) ** 0.5, rtol=0.01
    )


def test_the_default_guide_is_corrected_towards_heavy_tails():
    def model():
        mz.sample("y", dist.StudentT(3, mz.sample("x", dist.Normal(0, 100)), 1.0), obs=0.0)

    assert float(abs(fit(model)["posterior"]["x"]).quantile(0.98)) == pytest.approx(4.54, rel=0.1)


def test_many_correlated_unknowns_get_a_full_rank_guide_if_they_are_gaussian():
    def model():
        steps = mz.sample("steps", dist.Normal(0, 1), dims={"i": 110})
        mz.sample("y", dist.Normal(steps.cumsum(0), 1.0), obs=np.zeros(110))

    assert "scale_tril" in fit(model, draws=500)["guide"]


def test_running_out_of_steps_is_reported():
    with pytest.warns(mz.ConvergenceWarning, match="still moving after 3 steps"):
        assert not fit(SEEN, guide=normal_guide("speed"), max_steps=3).attrs["converged"]


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (normal_guide("sped"), "samples 'sped'.*Did you mean 'speed'"),
        (lambda: mz.param("loc", 0.0), "does not sample these sites of the model: speed"),
        (lambda: mz.sample("speed", dist.Normal(0, 1)), "nothing to learn"),
        (
            lambda: mz.sample("speed", dist.Normal(mz.param("loc", torch.zeros(2)), 1)),
            r"shape \(\).*\(2,\)",
        ),
        (
            lambda: mz.sample("speed", dist.Normal(0, mz.param("scale", -1.0, POSITIVE))),
            "'scale' must start inside",
        ),
    ],
)
def test_faults_in_a_guide_are_named(guide, message):
    with pytest.raises(mz.ModelError, match=message):
        fit(SEEN, guide=guide)


def long_record(transform=lambda x: x):
    rng = np.random.default_rng(0)
    x = xr.DataArray(rng.normal(size=20_000), dims="time")
    error = 1 + x**2
    y = (2 * x + error * rng.normal(size=20_000)).where(x < 2)

    def model():
        slope = mz.sample("slope", dist.Normal(0, 10))
        trend = mz.deterministic("twice", 2 * slope) / 2 * transform(mz.data(x))
        mz.sample("y", dist.Normal(trend, error), obs=y)

    precision = 0.01 + float((x**2 / error**2).where(x < 2).sum())
    return model, float((x * y / error**2).sum()) / precision, precision**-0.5


@pytest.mark.parametrize("guide", ["auto", normal_guide("slope")])
def test_minibatches_reach_the_whole_datas_posterior(guide):
    model, mean, deviation = long_record()
    slope = fit(model, guide=guide, minibatch={"time": 200})["posterior"]["slope"]
    assert float(slope.mean()) == pytest.approx(mean, abs=0.1 * deviation)
    assert float(slope.std()) == pytest.approx(deviation, rel=0.05)


def test_a_right_guide_is_not_blamed_for_its_minibatch():
    rng = np.random.default_rng(0)
    x, y = rng.standard_t(3, (40, 4)), rng.normal(size=40)

    def model():
        slopes = mz.sample("slopes", dist.Normal(0, 1), dims={"i": 4})
        mz.sample("y", dist.Normal(mz.data(x, ("time", "i")) @ slopes, 1), obs=y, dims="time")

    result = fit(model, minibatch={"time": 10})
    exact = np.diag(np.linalg.inv(x.T @ x + np.eye(4))) ** 0.5
    np.testing.assert_allclose(result["posterior"]["slopes"].std(("chain", "draw")), exact, 0.1)
    assert result.attrs["converged"] and result.attrs["worth"] > 0.9


def test_minibatches_of_dependent_entries_are_refused():
    with pytest.raises(mz.ModelError, match="do not add up"):
        fit(long_record(lambda x: x.cumsum(0))[0], minibatch={"time": 200})
