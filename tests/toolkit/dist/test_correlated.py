import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, spatial, stats

import mizzle as mz
from mizzle import dist


def covariance(places, scale, length, nugget=0.0, smoothness=0.5):
    places = places.reshape(len(places), -1)
    r = np.sqrt(2 * smoothness) * spatial.distance_matrix(places, places) / length
    shape = {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[smoothness] * np.exp(-r)
    return np.outer(scale, scale) * ((1 - nugget) * shape + nugget * np.eye(len(places)))


@given(st.integers(0, 100), st.integers(1, 70))
def test_uneven_unsorted_times_with_gaps_are_exact(seed, count):
    rng = np.random.default_rng(seed)
    times, scale = rng.uniform(0, 5, count) ** 2, rng.uniform(1, 2, count)
    y = rng.normal(size=(2, count))
    y[0, 1:][rng.random(count - 1) < 0.3] = np.nan
    found = mz.trace(lambda: mz.sample("y", dist.CorrelatedNormal(0.5, scale, 3.0, times), obs=y))[
        "y"
    ].log_prob
    for row, score in zip(y, found, strict=True):
        kept = ~np.isnan(row)
        exact = stats.multivariate_normal(cov=covariance(times[kept], scale[kept], 3.0)).logpdf(
            row[kept] - 0.5
        )
        assert float(score) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("smoothness", [0.5, 1.5, 2.5])
@pytest.mark.parametrize(("count", "tolerance"), [(17, 1e-9), (500, 0.005)])
def test_stations_match_the_dense_density(smoothness, count, tolerance):
    places = np.random.default_rng(0).uniform(0, 100, (count, 2))
    dense = stats.multivariate_normal(
        cov=covariance(places, np.full(count, 2.0), 10.0, 0.1, smoothness)
    )
    y = dense.rvs(5, random_state=0)
    found = dist.CorrelatedNormal(0, 2, 10, places, 0.1, smoothness).log_prob(y)
    np.testing.assert_allclose(found.mean(), dense.logpdf(y).mean(), rtol=tolerance)


def test_draws_have_the_covariance():
    places = np.random.default_rng(0).uniform(0, 30, (40, 2))
    draws = dist.CorrelatedNormal(0, 1, 10, places).sample(
        (20_000,), torch.Generator().manual_seed(0)
    )
    np.testing.assert_allclose(np.cov(draws.T), covariance(places, np.ones(40), 10.0), atol=0.05)


def test_draws_at_uneven_unsorted_times_have_the_covariance():
    times = np.random.default_rng(0).uniform(0, 30, 21)
    draws = dist.CorrelatedNormal(0, 1, 10, times).sample(
        (20_000,), torch.Generator().manual_seed(0)
    )
    np.testing.assert_allclose(np.cov(draws.T), covariance(times, np.ones(21), 10.0), atol=0.05)


@pytest.mark.parametrize("gap", [None, 57])
def test_an_even_series_with_a_nugget_matches_the_dense_density(gap):
    times = np.delete(0.1 * np.arange(300), gap or [])
    dense = stats.multivariate_normal(cov=covariance(times, np.ones(len(times)), 0.5, 0.2, 1.5))
    y = dense.rvs(random_state=0)
    found = dist.CorrelatedNormal(0, 1, 0.5, times, 0.2, 1.5).log_prob(y)
    assert float(found) == pytest.approx(dense.logpdf(y), abs=0.3)


def test_a_long_series_needs_no_dense_matrix():
    y = np.random.default_rng(0).normal(size=200_000)
    exact = (
        stats.norm.logpdf(y[0])
        + stats.norm.logpdf(y[1:], np.exp(-0.5) * y[:-1], np.sqrt(1 - np.exp(-1))).sum()
    )
    assert float(dist.CorrelatedNormal(0, 1, 2, np.arange(200_000)).log_prob(y)) == pytest.approx(
        exact
    )


def test_the_length_is_inferred_with_coordinates_matched_by_label():
    rho = np.exp(-1 / 5)
    y = signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], np.random.default_rng(0).normal(size=600))
    y = xr.DataArray(y, {"day": np.arange(600)})
    shuffled = y["day"][np.random.default_rng(1).permutation(600)]

    def model():
        length = mz.sample("length", dist.LogNormal(1, 2))
        mz.sample("y", dist.CorrelatedNormal(0, 1, length, shuffled), obs=y)

    table = mz.summary(mz.infer(model, "laplace", seed=0, draws=500, progress=False))
    assert (
        table.loc["length", "mean"] == pytest.approx(5, abs=0.8) and table.loc["length", "sd"] < 0.5
    )
