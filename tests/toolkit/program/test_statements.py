import functools
import math

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import mizzle as mz
from mizzle import dist
from mizzle.models import one_cloud

YEARS = [2001, 2002, 2003]


def score(model, name="y", **values):
    return float(mz.trace(model, values, seed=0)[name].log_prob.sum())


def test_a_conditioned_model_returns_its_observation_and_keeps_its_prior():
    conditioned = mz.condition(one_cloud, {"position": 30.0})
    assert {float(conditioned()) for _ in range(20)} == {30.0}
    speeds = [float(mz.trace(conditioned, seed=seed)["speed"].value) for seed in range(400)]
    assert stats.kstest(speeds, stats.norm(5, 2).cdf).pvalue > 1e-3


def test_a_trace_holds_every_kind_of_site():
    def model():
        x = mz.sample("x", dist.Normal(mz.param("centre", 1.0), 2.0), units="K")
        mz.deterministic("twice", 2 * x)
        mz.factor("penalty", -x)
        mz.sample("y", dist.Normal(x, 1.0), obs=[1.0, 2.0])

    sites = mz.trace(model, {"x": 3.0})
    assert [site.kind for site in sites.values()] == [
        "param",
        "latent",
        "deterministic",
        "factor",
        "observed",
    ]
    assert (float(sites["twice"].value), float(sites["penalty"].log_prob), sites["x"].units) == (
        6,
        -3,
        "K",
    )
    np.testing.assert_allclose(sites["y"].log_prob, stats.norm.logpdf([1, 2], 3))


def test_arguments_bind_by_partial_and_priors_can_be_replaced():
    model = mz.with_priors(functools.partial(one_cloud, elapsed=2.0), {"speed": dist.Uniform(0, 4)})
    sites = mz.trace(mz.condition(model, {"position": 6.0}), {"speed": 3.0})
    assert float(sites["speed"].log_prob) == pytest.approx(math.log(0.25))
    assert float(sites["position"].log_prob) == pytest.approx(stats.norm.logpdf(0, 0, 10))


@given(st.permutations(range(3)), st.permutations(range(2)), st.booleans())
def test_observations_match_by_label(years, stations, transposed):
    expected = np.arange(6.0).reshape(3, 2)
    data = xr.DataArray(expected, {"year": YEARS, "station": ["a", "b"]})
    shuffled = data.isel(year=list(years), station=list(stations))

    def model():
        dims = {"year": YEARS, "station": ["a", "b"]}
        mz.sample(
            "y", dist.Normal(expected, 1.0), obs=shuffled.T if transposed else shuffled, dims=dims
        )

    assert score(model) == pytest.approx(6 * stats.norm.logpdf(0))


def test_inputs_and_parameters_match_observations_by_label():
    x = xr.DataArray([1.0, 2.0, 3.0], {"year": YEARS})
    error = xr.DataArray([0.1, 0.2, 0.3], {"year": YEARS})[[1, 2, 0]]

    def model():
        mz.sample("y", dist.Normal(2 * mz.data(x), error), obs=(2 * x)[::-1])

    assert score(model) == pytest.approx(stats.norm.logpdf(0, 0, [0.1, 0.2, 0.3]).sum())


def test_float32_coordinates_match_and_absent_labels_are_missing():
    data = xr.DataArray([1.0, 2.0], {"x": np.float32([0.1, 0.3])})
    model = observing([1.0, 9.0, 2.0], data, dims={"x": [0.1, 0.2, 0.3]})
    assert score(model) == pytest.approx(2 * stats.norm.logpdf(0))


def test_observations_are_converted_to_the_sites_units():
    data = xr.DataArray(15.0, attrs={"units": "degC"})
    assert score(
        lambda: mz.sample("y", dist.Normal(288.15, 1.0), obs=data, units="K")
    ) == pytest.approx(stats.norm.logpdf(0))
    with pytest.raises(mz.DataError, match=r"'degC'.*'m'"):
        score(lambda: mz.sample("y", dist.Normal(0, 1), obs=data, units="m"))


def test_dims_and_units_reach_the_results():
    def model():
        level = mz.sample("level", dist.Normal(0, 1), dims={"year": YEARS}, units="K")
        mz.deterministic("warming", level - level[0], dims="year", units="K")
        mz.sample("y", dist.Normal(level, 1), obs=[1.0, np.nan, 3.0], dims="year", units="K")

    fit = mz.infer(model, seed=0, progress=False)
    for array in (
        fit["posterior"]["level"],
        fit["posterior"]["warming"],
        fit["observed_data"]["y"],
    ):
        assert array["year"].values.tolist() == YEARS and array.attrs["units"] == "K"
    table = mz.summary(fit)
    np.testing.assert_allclose(
        table.loc[[f"level[{year}]" for year in YEARS], "mean"], [0.5, 0, 1.5], atol=0.1
    )


@pytest.mark.parametrize("method", ["hmc", "svi"])
@pytest.mark.parametrize("masked", [False, True])
def test_missing_observations_leave_finite_gradients(method, masked):
    y, error = np.array([1.0, np.nan, 3.0]), np.array([0.5, np.nan, 0.5])
    y = np.ma.masked_equal(np.nan_to_num(y, nan=-999), -999) if masked else y

    def model():
        mz.sample("y", dist.LogNormal(mz.sample("x", dist.Normal(0, 1)), error), obs=y)

    x = mz.infer(model, method, seed=0, progress=False)["posterior"]["x"]
    assert (float(x.mean()), float(x.std())) == pytest.approx(
        (4 * math.log(3) / 9, 1 / 3), abs=0.03
    )


@pytest.mark.parametrize("low_rank", [False, True])
def test_missing_entries_of_a_correlated_site_are_marginalised(low_rank):
    factor, diagonal = np.array([[1.0], [0.5], [-0.7]]), np.array([0.2, 0.5, 0.3])
    covariance = factor @ factor.T + np.diag(diagonal)
    y = np.array([[1.0, np.nan, 0.3], [np.nan, np.nan, np.nan], [0.1, 0.2, 0.4]])
    errors = (
        dist.LowRankMultivariateNormal(np.zeros(3), factor, diagonal)
        if low_rank
        else dist.MultivariateNormal(np.zeros(3), covariance)
    )
    expected = stats.multivariate_normal(cov=covariance[::2, ::2]).logpdf(y[0, ::2])
    expected += stats.multivariate_normal(cov=covariance).logpdf(y[2])
    assert score(lambda: mz.sample("y", errors, obs=y)) == pytest.approx(expected)


def test_changing_a_draw_in_place_changes_no_record():
    def model():
        state = mz.sample("x", dist.Normal(0, 1))
        mz.sample("y", dist.Normal(state, 1), obs=0.0)
        state += 100

    assert abs(float(mz.infer(model, seed=0, progress=False)["posterior"]["x"].mean())) < 0.1


@pytest.mark.parametrize("leaves_torch", [False, True])
def test_inputs_that_are_changed_in_place_are_never_stale(leaves_torch):
    x, buffer = np.array([1.0, 2.0]), np.zeros(2)

    def model():
        slope, doubled = mz.sample("slope", dist.Normal(0, 1)), mz.data(x)
        doubled *= 2
        buffer[:] = float(slope) if leaves_torch else 1
        first = mz.data(buffer)
        buffer[:] = 3
        mz.deterministic("seen", torch.stack([doubled, first, mz.data(buffer)]))

    prior = mz.predict(model, draws=5, memory=1)["prior"].isel(chain=0)
    for slope, seen in zip(prior["slope"].values, prior["seen"].values, strict=True):
        np.testing.assert_allclose(seen, [[2, 4], [slope if leaves_torch else 1] * 2, [3, 3]])


def test_two_fixed_covariances_of_one_size_are_not_mixed_up():
    near, far = (np.array([[1, rho], [rho, 1]]) for rho in (0.9, -0.5))

    def model():
        level = mz.sample("level", dist.Normal(0, 1)).expand(2)
        mz.sample("y", dist.MultivariateNormal(level, near), obs=[1.0, 2.0])
        mz.sample("z", dist.MultivariateNormal(level, precision_matrix=far), obs=[0.0, 1.0])
        mz.sample("w", dist.MultivariateNormal(level, far), obs=[3.0, 1.0])

    pulls = [np.linalg.inv(near).sum(0), far.sum(0), np.linalg.inv(far).sum(0)]
    exact = np.sum(np.multiply(pulls, [[1, 2], [0, 1], [3, 1]])) / (1 + np.sum(pulls))
    found = mz.infer(model, "map", seed=0, progress=False)["posterior"]["level"]
    assert found.item() == pytest.approx(exact)


def test_transposed_data_and_pandas_labels_are_matched():
    square = xr.DataArray([[1.0, 2.0], [3.0, 4.0]], dims=("a", "b"))
    assert score(lambda: observing(mz.data(square), square.T)()) == pytest.approx(
        4 * stats.norm.logpdf(0)
    )
    series = pd.Series({"v": 10.0, "u": 0.0})
    assert score(observing([0.0, 10.0], series, dims={"g": ["u", "v"]})) == pytest.approx(
        2 * stats.norm.logpdf(0)
    )


def test_nan_in_an_observation_computed_from_a_draw_is_a_failed_run():
    def model():
        offset = mz.sample("offset", dist.Uniform(0, 4))
        with np.errstate(invalid="ignore"):
            mz.sample("y", dist.Normal(0, 1), obs=np.log(np.array([1.0, 2.0]) - float(offset)))

    assert (
        mz.infer(model, "importance", draws=200, seed=0, progress=False)["posterior"][
            "offset"
        ].max()
        < 1
    )


def test_an_input_may_be_missing_where_its_observation_is():
    x, y = np.array([1.0, np.nan, 2.0]), np.array([2.0, np.nan, 4.0])

    def model():
        line = mz.deterministic("line", mz.sample("slope", dist.Normal(0, 1)) * mz.data(x))
        mz.sample("y", dist.Normal(line, 1.0), obs=mz.data(y))

    posterior = mz.infer(model, "hmc", seed=0, progress=False)["posterior"]
    assert float(posterior["slope"].mean()) == pytest.approx(10 / 6, abs=0.04)
    assert posterior["line"][..., 1].isnull().all()


def test_a_table_in_capitals_conditions_the_sites_that_it_can_only_mean():
    def model(*names):
        return [mz.sample(name, dist.Normal(0, 1)) for name in names]

    assert mz.condition(model, xr.Dataset({"TAS": 7.0}))("tas") == [7]
    with pytest.raises(mz.ModelError, match="differ only in case"):
        mz.condition(model, xr.Dataset({"Ts": 7.0}))("Ts", "ts")
    assert mz.condition(model, xr.Dataset({"T": 7.0}))("T", "t")[1] != 7


def test_a_dataframe_conditions_its_columns_by_label():
    table = pd.DataFrame({"y": [3.0, 1.0], "other": 0.0}, index=[2003, 2001])
    model = mz.condition(observing([1.0, 2.0, 3.0], None, dims={"year": YEARS}), table)
    assert score(model) == pytest.approx(2 * stats.norm.logpdf(0))


def test_a_site_in_one_branch_can_be_conditioned():
    def model():
        if mz.sample("on", dist.Bernoulli(0.5)):
            mz.sample("y", dist.Bernoulli(0.25))

    fit = mz.infer(mz.condition(model, {"y": 1}), seed=0, progress=False)
    np.testing.assert_allclose(fit["probabilities"]["on"], [0.8, 0.2])


def observing(loc, obs, **options):
    return lambda: mz.sample("y", dist.Normal(loc, 1.0), obs=obs, **options)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (mz.condition(one_cloud, {"positon": 30.0}), "no site 'positon'. Did you mean 'position'"),
        (
            mz.condition(one_cloud, xr.Dataset({"rain": 1.0})),
            r"None of the data's variables \(rain\)",
        ),
        (
            mz.condition(one_cloud, xr.Dataset({"position": 1.0, "speeed": 1.0})),
            "'speeed' is not a site",
        ),
        (
            observing(np.zeros(20), np.zeros((20, 1))),
            r"shape \(20,\), but its data have shape \(20, 1\)",
        ),
        (
            observing(np.zeros((20, 1)), np.zeros(20)),
            r"shape \(20, 1\), but its data have shape \(20,\)",
        ),
        (observing(np.zeros(3), 1.0), r"shape \(3,\), but its data have shape \(\)"),
        (
            observing(xr.DataArray(15.0, attrs={"units": "degC"}), 288.0, units="K"),
            "'degC', but the site",
        ),
        (observing(0.0, [1.0, math.inf]), "infinite"),
        (observing(0.0, ["a"]), "site 'y'.*Expected numbers"),
        (
            observing(0.0, xr.DataArray([1.0], {"year": [1990]}), dims={"year": YEARS}),
            "do not overlap",
        ),
        (
            observing(0.0, xr.DataArray([1.0], dims="time"), dims="year"),
            r"\('time',\).*\('year',\)",
        ),
        (lambda: mz.sample("x", dist.Normal(0, 1), dims="year"), "how long dimension 'year' is"),
        (lambda: [mz.sample("x", dist.Normal(0, 1)) for _ in "ab"], "'x' twice"),
        (lambda: mz.sample("x", torch.distributions.Normal(0, 1)), "Use mizzle.dist.Normal"),
        (lambda: mz.sample("a/b", dist.Normal(0, 1)), "has no '/'"),
        (lambda: mz.sample("x", dist.Normal(0, 1), dims={"x": 2}), "both a site and a dimension"),
        (lambda: None, "never calls mz.sample"),
        (observing(0.0, 1.0), "nothing to infer"),
        (3.0, "A model is a function, not a float"),
        (lambda x: x, "missing a required argument: 'x'.*functools.partial"),
        (mz.condition(lambda x: x, {}), "missing a required argument: 'x'"),
        (lambda: mz.data("x", np.ones(3)), "mz.data takes no name"),
        (lambda: mz.data("x", np.ones(3), dims="time"), "mz.data takes no name"),
        (lambda: mz.deterministic(torch.ones(3), "x"), "takes the site's name first"),
        (lambda: mz.sample("x", dist.Normal), r"as in dist.Normal\(...\)"),
        (lambda: mz.sample("x", dist.Normal(0, 1), dims=8), "dims without names"),
        (lambda: mz.sample("x", dist.Normal(0, 1), dims=(2, 3)), "dims without names"),
        (lambda: mz.sample("x", dist.Normal(0, 1), dims={"i": 8.0}), "as a whole number"),
        (lambda: mz.param("x", dist.Normal(0, 1)), "For a prior, use mz.sample"),
        (lambda: mz.param("x", 1.0, "positive"), "must come from dist.constraints"),
        (observing(0.0, xr.Dataset({"y": 1.0})), "site 'y'.*Dataset"),
        (lambda: dist.Truncated(dist.StudentT(3), low=0), "use HalfStudentT"),
        (
            lambda: dist.MixtureSameFamily([0.5, 0.5], [dist.Normal(0, 1)] * 2),
            "takes a Categorical",
        ),
        (lambda: mz.sample("x", dist.CorrelatedNormal(0, 1, 1, [0, 1, 1])), "same coordinates"),
    ],
)
def test_mistakes_are_named(model, message):
    with pytest.raises(mz.MizzleError, match=message):
        mz.infer(model, progress=False)
