"""Designs, sensitivity and history matching."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import mizzle as mz
from mizzle import dist
from mizzle.emulators import (
    GaussianProcess,
    HistoryMatch,
    latin_hypercube,
    main_effects,
    sobol_design,
    sobol_indices,
    validate,
)

PRIORS = {"a": dist.LogNormal(0, 1), "b": (2, 4), "c": dist.Gamma(3, 2), "d": 7.0}
CDFS = {"a": stats.lognorm(1).cdf, "b": stats.uniform(2, 2).cdf, "c": stats.gamma(3, scale=0.5).cdf}
SQUARE = {"a": (0, 1), "b": (0, 1)}


@given(st.integers(1, 2), st.integers(0, 100))
def test_a_design_has_one_run_in_each_slice_of_each_prior(power, seed):
    runs = 2**power
    design = sobol_design({"a": PRIORS["a"], "b": PRIORS["b"]}, runs, seed=seed)
    for name, column in design.items():
        assert sorted((CDFS[name](column) * runs).astype(int)) == list(range(runs))


def test_a_latin_hypercube_follows_every_kind_of_prior():
    design = latin_hypercube(PRIORS, 20, seed=0)
    for name, cdf in CDFS.items():
        assert abs(np.sort(cdf(design[name])) - (np.arange(20) + 0.5) / 20).max() < 0.028
    assert (design["d"] == 7).all() and design.equals(latin_hypercube(PRIORS, 20, seed=0))
    assert sobol_design(PRIORS, 9, seed=1)[:5].equals(sobol_design(PRIORS, 5, seed=1))


def test_sobol_indices_and_main_effects_of_the_ishigami_function(device):
    priors = dict.fromkeys("abc", (-np.pi, np.pi))
    x = sobol_design(priors, 256, seed=0)
    y = np.sin(x["a"]) * (1 + 0.1 * x["c"] ** 4) + 7 * np.sin(x["b"]) ** 2
    gp = GaussianProcess(device=device).fit(x, y)
    indices, effects = sobol_indices(gp, priors), main_effects(gp, priors)
    np.testing.assert_allclose(indices["y"], [[0.314, 0.442, 0], [0.558, 0.442, 0.244]], atol=0.02)
    along = effects["y"].sel(parameter="b")
    np.testing.assert_allclose(along, 7 * np.sin(along["value"]) ** 2, atol=0.25)


def test_a_field_has_indices_for_each_cell_and_everything_plots(of_field, tmp_path):
    indices = sobol_indices(of_field)
    assert indices["tas"].sel(order="total", parameter="rate", lat=0).max() < 0.01
    assert indices["tas"].sel(order="first", parameter="rate", lat=-75).min() > 0.5
    for plot, result in (
        (mz.plots.sobol_indices, indices),
        (mz.plots.main_effects, main_effects(of_field)),
        (mz.plots.validation, validate(of_field)),
    ):
        figure = plot(result)
        figure.savefig(tmp_path / "figure.png", dpi=30)
        assert figure.axes[0].get_title().startswith("tas") and figure.axes[0].has_data()


def test_implausibility_is_the_standardised_distance(toy, of_numbers):
    points, observed = toy.design(300, 1), pd.Series({"albedo": 1.0, "rain": 2e-8})
    error = pd.Series({"rain": 2e-9, "albedo": 0.03})
    mean, deviation = of_numbers.predict(points, return_std=True)
    distance = abs(mean - observed) / np.sqrt(
        deviation**2 + error**2 + pd.Series({"albedo": 0.04**2, "rain": 0})
    )
    for tolerate, expected in enumerate((distance.max(axis=1), distance.min(axis=1))):
        match = HistoryMatch(observed, error=error, discrepancy={"albedo": 0.04}, tolerate=tolerate)
        match = match.wave(of_numbers)
        np.testing.assert_allclose(match.implausibility(points), expected, atol=1e-4)
        np.testing.assert_array_equal(match.plausible(points), expected <= 3)


def test_waves_close_in_keep_the_truth_and_never_go_back(device):
    def simulate(x):
        return pd.DataFrame({"u": np.sin(4 * x["a"]) + x["b"], "v": np.exp(3 * x["a"] * x["b"])})

    truth, points = pd.DataFrame({"a": [0.3], "b": [0.6]}), sobol_design(SQUARE, 4096, seed=0)
    match, left = HistoryMatch(simulate(truth), SQUARE, error=0.01), np.ones(4096, dtype=bool)
    for wave in range(3):
        design = match.design(14, seed=wave)
        assert not wave or match.plausible(design).all()
        match = match.wave(GaussianProcess(device=device).fit(design, simulate(design)))
        now = match.plausible(points)
        assert not (now & ~left).any() and match.plausible(truth).all()
        left = now
    assert 0 < match.fraction(seed=0) < 0.005
    draws = match.sample(2000, seed=0)
    assert match.plausible(draws).all() and len(draws.drop_duplicates()) > 1900


def test_a_field_is_matched_as_a_whole(toy, of_field):
    points = toy.design(200, 1)
    noisy = toy.field(points)[0] + np.random.default_rng(0).normal(0, 0.5, (11, 12))
    kept = HistoryMatch(noisy, error=0.5).wave(of_field).plausible(points)
    assert kept[0] and kept.mean() < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_a_field_with_a_moving_edge_keeps_even_a_truth_unlike_any_run(edge, seed):
    rng, design = np.random.default_rng(seed), latin_hypercube(SQUARE, 30, seed=seed).to_numpy()
    gp = GaussianProcess().fit(design, edge(design))
    truths = np.r_[rng.random((20, 2)), rng.uniform(0.85, 0.95, (5, 2))]
    matches = (HistoryMatch(run + rng.normal(0, 1, run.size), error=1.0) for run in edge(truths))
    kept = np.array([match.wave(gp).plausible(truths) for match in matches])
    assert kept.diagonal().all() and kept[:20].mean() < 0.25


def test_ruling_everything_out_says_so(of_numbers, monkeypatch):
    monkeypatch.setattr("mizzle.emulators.history._MOST_TRIES", 2**14)
    match = HistoryMatch({"albedo": 50.0}, error=0.1).wave(of_numbers)
    assert match.fraction() == 0
    with pytest.raises(mz.DataError, match="ruled out"):
        match.design(10)
