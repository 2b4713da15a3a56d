"""The regression itself, against scikit-learn and closed forms."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.utils.estimator_checks import check_estimator

from mizzle.emulators import GaussianProcess, Matern, SquaredExponential, validate, warping
from mizzle.emulators.marginal import Marginal

LENGTHS = [0.7, 30.0, 2e-3]
KERNELS = [
    *(
        (Matern(LENGTHS, 2.5, smoothness=nu), 2.5 * kernels.Matern(LENGTHS, nu=nu))
        for nu in (0.5, 1.5, 2.5)
    ),
    (SquaredExponential(LENGTHS, 0.8), 0.8 * kernels.RBF(LENGTHS)),
    (
        (Matern(LENGTHS, 2.0) + SquaredExponential(50.0, 0.5)) * SquaredExponential(90.0),
        (2.0 * kernels.Matern(LENGTHS, nu=2.5) + 0.5 * kernels.RBF(50.0)) * kernels.RBF(90.0),
    ),
]


def friedman(x):
    return 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3]


@pytest.mark.filterwarnings("ignore")
def test_it_is_a_scikit_learn_estimator():
    results = check_estimator(GaussianProcess())
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize(("ours", "theirs"), KERNELS)
def test_fixed_hyperparameters_give_scikit_learns_answers(ours, theirs, device):
    rng = np.random.default_rng(0)
    x, y = rng.random((50, 3)) * [1, 40, 1e-3] + 5, 3 + rng.normal(size=(40, 2))
    gp = GaussianProcess(ours, mean="zero", noise=0.2, optimize=False, device=device).fit(x[:40], y)
    peer = GaussianProcessRegressor(theirs + kernels.WhiteKernel(0.04), alpha=0, optimizer=None)
    peer.fit(x[:40], y)
    np.testing.assert_allclose(gp.predict(x, True), peer.predict(x, True), rtol=0, atol=1e-8)
    assert gp.log_marginal_likelihood_value_ == pytest.approx(
        peer.log_marginal_likelihood_value_, abs=1e-8
    )


def test_joint_samples_have_the_exact_covariance():
    x, new = np.linspace(0, 1, 6)[:, None], np.array([[0.05], [0.1], [0.5]])
    gp = GaussianProcess(Matern(0.2), mean="zero", noise=0.05, optimize=False).fit(x, x[:, 0])
    kernel = kernels.Matern(0.2, nu=2.5) + kernels.WhiteKernel(0.0025)
    peer = GaussianProcessRegressor(kernel, optimizer=None).fit(x, x[:, 0])
    mean, covariance = peer.predict(new, return_cov=True)
    draws = gp.sample(new, 40_000, seed=0)
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.006)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.003)
    np.testing.assert_array_equal(gp.sample(new, 3, seed=1), gp.sample(new, 3, seed=1))


def test_leaving_one_out_in_closed_form_equals_refitting():
    x = np.random.default_rng(0).random((12, 2))
    gp = GaussianProcess(Matern(0.5), mean="zero", noise=0.1, optimize=False).fit(x, x.sum(1))
    quick, slow = validate(gp), validate(gp, folds=12)
    np.testing.assert_allclose(quick.mean["y"], slow.mean["y"], atol=1e-9)
    np.testing.assert_allclose(quick.deviation["y"], slow.deviation["y"], atol=1e-9)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("mean", ["constant", "linear"])
def test_the_gradient_matches_finite_differences(shared, mean):
    generator = torch.Generator().manual_seed(0)
    options = {"generator": generator, "dtype": torch.float64}
    points, targets = (
        torch.rand(15, 2, **options),
        torch.randn(1, 15, 4 if shared else 1, **options),
    )
    kernel = (Matern() + Matern(smoothness=0.5)) * SquaredExponential() + Matern(smoothness=1.5)
    seen, silent = torch.ones(4, 2, dtype=torch.float64), torch.zeros(1, 15, dtype=torch.float64)
    marginal = Marginal(kernel, mean, seen, points, targets, silent, shared=shared)
    theta = torch.randn(1, 12 + 2 * shared, **options) / 2
    steps = 1e-6 * torch.eye(theta.shape[1], dtype=torch.float64)
    slopes = [(marginal(theta + h).loss - marginal(theta - h).loss).item() / 2e-6 for h in steps]
    np.testing.assert_allclose(marginal(theta).gradient[0], slopes, atol=1e-5)


@given(st.floats(-25, 25), st.floats(-3, 4), st.floats(1e-3, 1))
def test_warps_rise_everywhere_and_can_be_undone(bend, start, step):
    bend, unit = (torch.tensor(x, dtype=torch.float64) for x in (bend, [start, start + step]))
    assert warping.warp(unit, bend).diff() > 0
    inside = unit.clamp(0, 1)
    np.testing.assert_allclose(warping.unwarp(warping.warp(inside, bend), bend), inside, atol=1e-5)


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_units_and_the_order_of_columns_do_not_matter(toy, of_numbers, factor):
    design, new = toy.design(60), toy.design(20, 1)
    scales = [factor, 1, 1 / factor]
    gp = GaussianProcess().fit((design * scales).iloc[:, ::-1], toy.numbers(design) * factor)
    (mean, deviation), found = of_numbers.predict(new, True), gp.predict(new * scales, True)
    assert (abs(found[0] / factor - mean) < 1e-4 * mean.std()).all(axis=None)
    np.testing.assert_allclose(found[1] / factor, deviation, rtol=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_noise_is_learned_and_intervals_cover(seed, device):
    rng = np.random.default_rng(seed)
    x = rng.random((1150, 10))
    y = friedman(x) + rng.normal(size=len(x))
    gp = GaussianProcess(device=device).fit(x[:150], y[:150])
    scores = validate(gp, x[150:], y[150:]).scores.iloc[0]
    assert scores["rmse"] < 1.35 and 0.91 < scores["coverage"] < 0.99


def test_log_scales_are_found():
    x = 10 ** np.random.default_rng(0).uniform(-6, 0, (240, 2))
    y = x[:, 0] ** 0.3 / x[:, 1] ** 0.2
    assert GaussianProcess().fit(x[:40], y[:40]).score(x[40:], y[40:]) > 0.99
    assert GaussianProcess(warp=False).fit(x[:40], y[:40]).score(x[40:], y[40:]) < 0.9


def test_a_skewed_output_is_honest_at_its_own_largest_runs():
    x = np.random.default_rng(0).random((50, 6))
    y = np.exp(2 * np.sin(5 * x[:, :3]).sum(1))
    mean, deviation = GaussianProcess().fit(x, y).predict(x, return_std=True)
    assert (abs(mean - y) < 2 * deviation).all()


def test_unrelated_outputs_each_keep_their_own_parameters():
    x = np.random.default_rng(0).random((300, 6))
    y = np.c_[np.sin(8 * x[:, 0]), x[:, 1] * x[:, 2], np.abs(x[:, 5] - 0.5)]
    gp = GaussianProcess().fit(x[:80], y[:80])
    assert (validate(gp, x[80:], y[80:]).scores["r2"] > 0.99).all()


def test_an_additive_kernel_and_a_linear_mean_help_where_they_are_true():
    x = pd.DataFrame(np.random.default_rng(0).random((240, 4)), columns=[*"abcd"])
    y, line = np.sin(6 * x).sum(axis=1), x @ [1, 2, 3, 4]
    additive = (
        Matern(inputs=["a"]) + Matern(inputs=["b"]) + Matern(inputs=[2]) + Matern(inputs=["d"])
    )
    plain, summed = (
        GaussianProcess(k).fit(x[:40], y[:40]).score(x, y) for k in (Matern(), additive)
    )
    assert summed > 0.99 > plain
    assert GaussianProcess(mean="linear", warp=False).fit(x[:10], line[:10]).score(x, line) > 0.999


def test_given_noise_weighs_each_run():
    rng = np.random.default_rng(0)
    x, noise = rng.random((60, 1)), np.tile([0.01, 3.0], 30)
    y = np.sin(4 * x[:, 0]) + noise * rng.normal(size=60)
    predicted = GaussianProcess(noise=noise).fit(x, y).predict(x)
    assert abs(predicted - np.sin(4 * x[:, 0])).max() < 0.05


@pytest.mark.parametrize("noise", [0.0, 0.5])
def test_inducing_points_beat_an_exact_fit_on_as_many_runs(noise, device):
    rng = np.random.default_rng(0)
    x = rng.random((1100, 4))
    y = friedman(x) + noise * rng.normal(size=len(x))
    sparse = GaussianProcess(inducing=80, device=device).fit(x[:500], y[:500])
    exact = GaussianProcess().fit(x[:80], y[:80])
    ours, theirs = (validate(gp, x[500:], y[500:]).scores.iloc[0] for gp in (sparse, exact))
    assert ours["rmse"] < theirs["rmse"] and ours["coverage"] > 0.91


def test_cam6_and_clm5(shared_data):
    import xarray as xr

    folder = shared_data / "ensembles"
    x, y = (pd.read_csv(folder / f"cam6_ppe_{name}.csv") for name in ("input", "output"))
    held = x.index % 5 == 4
    scores = validate(GaussianProcess().fit(x[~held], y[~held]), x[held], y[held]).scores.mean()
    assert scores["r2"] > 0.52 and 0.92 < scores["coverage"] < 0.98
    clm = xr.load_dataset(folder / "clm5_ppe.nc")
    first, second = (clm.isel(member=clm["design"] == design) for design in (1, 2))
    gp = GaussianProcess().fit(first["params"], first["gpp"])
    scores = validate(gp, second["params"], second["gpp"]).scores.mean()
    assert scores["r2"] > 0.99 and 0.92 < scores["coverage"] < 0.98
