"""On a linear model every method has a closed form."""

import numpy as np
import pytest
import xarray as xr

import mizzle as mz
from mizzle import assimilation as da

EXACT = {
    "etkf": da.ETKF(inflation=None),
    "rotated": da.ETKF(inflation=1, rotate=True),
    "eakf": da.EAKF(inflation=None),
    "letkf": da.LETKF(inflation=None, half_width=None),
    "wide letkf": da.LETKF(inflation=None, half_width=1e7),
    "wide eakf": da.EAKF(inflation=None, half_width=1e7),
    "ienks": da.IEnKS(inflation=None, window=3),
}
EVERY = ("letkf", "etkf", "enkf", "denkf", "eakf", "particle", "ienks", "3dvar", "4dvar")


def covariances(members):
    return np.array([np.cov(own.T) for own in members.data])


@pytest.mark.parametrize("method", EXACT.values(), ids=EXACT)
def test_square_root_methods_equal_the_kalman_filter(
    linear, ensemble, stations, kalman, method, device
):
    stations["x"][1, 0] = stations["x"][3] = np.nan
    result = da.assimilate(
        linear, stations, method, initial=ensemble, start=0, keep_members=True, device=device
    )
    means, expected, _ = kalman(stations)
    np.testing.assert_allclose(result["analysis"]["x"], means, atol=1e-10)
    np.testing.assert_allclose(covariances(result["analysis"]["x_members"]), expected, atol=1e-10)
    np.testing.assert_allclose(result["analysis"]["x_spread"] ** 2, expected.diagonal(0, 1, 2))


@pytest.mark.parametrize("method", ["etkf", "eakf", "ienks"])
def test_observations_between_analyses_count_at_their_own_times(
    linear, ensemble, stations, kalman, method
):
    stations = stations.assign_coords(time=[0.0, 0.75, 2.0, 3.0, 4.25, 5.5])
    result = da.assimilate(
        linear, stations, method, inflation=None, initial=ensemble, start=0, times=[3.0, 5.5]
    )
    np.testing.assert_allclose(result["analysis"]["x"], kalman(stations)[0][[3, 5]], atol=1e-10)


def test_crowded_times_are_interpolated_between_steps(linear, ensemble):
    times = np.random.default_rng(0).uniform(0, 1, 200)
    truth = np.array([linear.matrix(t) @ ensemble["x"][0].data for t in np.arange(0, 1.1, 0.25)])
    sites = np.arange(200) % 5
    values = [
        np.interp(t, np.linspace(0, 1, 5), truth[:, s]) for t, s in zip(times, sites, strict=True)
    ]
    track = xr.DataArray(values, {"time": ("n", times), "site": ("n", sites)}, "n", "x")
    result = da.assimilate(linear, track, "etkf", error=1e-5, initial=ensemble, start=0, times=[1])
    np.testing.assert_allclose(result["analysis"]["x"][0], truth[-1], atol=1e-7)


def test_the_smoother_takes_later_observations_back(linear, ensemble, stations, kalman):
    result = da.assimilate(linear, stations, EXACT["ienks"], initial=ensemble, start=0)
    means = kalman(stations)[0]
    for cycle in range(6):
        last = min(cycle + 3, 5)
        expected = np.linalg.solve(linear.matrix(last - cycle), means[last])
        np.testing.assert_allclose(result["smoothed"]["x"][cycle], expected, atol=1e-9)


@pytest.mark.parametrize("method", ["enkf", "denkf"])
def test_first_order_filters_get_the_first_mean_right(linear, ensemble, stations, kalman, method):
    result = da.assimilate(linear, stations, method, inflation=None, initial=ensemble, start=0)
    np.testing.assert_allclose(result["analysis"]["x"][0], kalman(stations)[0][0], atol=1e-10)


@pytest.mark.parametrize("method", [da.EnKF(inflation=None), da.ParticleFilter(jitter=0.3)])
def test_sampling_filters_approach_the_kalman_filter(linear, ensemble, stations, kalman, method):
    count = 8000 if method.name == "enkf" else 40_000
    moments = ensemble["x"].mean("member"), np.cov(ensemble["x"].T)
    many = np.random.default_rng(0).multivariate_normal(*moments, count)
    result = da.assimilate(
        linear, stations.isel(time=[0, 1]), method, initial={"x": many}, start=0, seed=0
    )
    means, expected, _ = kalman(stations)
    np.testing.assert_allclose(result["analysis"]["x"][1], means[1], atol=0.06)
    np.testing.assert_allclose(
        result["analysis"]["x_spread"][1] ** 2, expected[1].diagonal(), rtol=0.1
    )


@pytest.mark.parametrize("as_matrix", [False, True])
def test_variational_methods_solve_for_a_static_covariance(
    linear, ensemble, stations, kalman, as_matrix, device
):
    covariance = np.cov(ensemble["x"].T) if as_matrix else ensemble
    first, options = stations.isel(time=[0]), {"initial": ensemble.mean("member"), "start": 0}
    late = da.assimilate(linear, first, da.Var4D(covariance=covariance), device=device, **options)
    np.testing.assert_allclose(late["analysis"]["x"], kalman(first)[0], atol=1e-9)
    first = first.assign_coords(time=[0.0])
    now = da.assimilate(linear, first, da.Var3D(covariance=covariance), device=device, **options)
    np.testing.assert_allclose(now["analysis"]["x"], kalman(first)[0], atol=1e-9)


def test_3dvar_on_a_large_grid_equals_optimal_interpolation(still):
    model, rng = still(mz.Grid(y=30, x=40, periodic="x")), np.random.default_rng(0)
    y, x, values = rng.integers(30, size=60), rng.integers(40, size=60), rng.normal(size=60)
    observed = xr.DataArray(values, {"y": ("n", y), "x": ("n", x), "time": 0.0}, "n", "t")
    method = da.Var3D(covariance=da.Noise(deviation=2.0, length=3.0), tolerance=1e-6, members=2)
    result = da.assimilate(model, observed, method, error=1.0, seed=0)

    def covariance(ys, xs):
        across = np.abs(xs[..., None] - x)
        return 4 * np.exp(-((ys[..., None] - y) ** 2 + np.minimum(across, 40 - across) ** 2) / 18)

    weights = np.linalg.solve(covariance(y, x) + np.eye(60), values)
    expected = covariance(*np.mgrid[:30, :40]) @ weights
    np.testing.assert_allclose(result["analysis"]["t"][0], expected, atol=2e-3)


@pytest.mark.parametrize("method", EVERY)
def test_results_do_not_depend_on_the_units_of_an_observation(linear, ensemble, stations, method):
    def run(scale, offset, units, factor):
        data = (stations["x"] * scale + offset).assign_attrs(units=units)
        total = (factor * stations["x"][:, 0].drop_vars("site")).rename("total")
        observed = [
            da.Observed(data, (stations["x_error"] * scale).assign_attrs(units=units)),
            da.Observed(total, factor, operator=lambda state: factor * state["x"].sum()),
        ]
        settings = {"half_width": 2.0} if method in ("letkf", "eakf") else {}
        settings |= {"covariance": ensemble} if "var" in method else {}
        result = da.assimilate(
            linear, observed, method, initial=ensemble, start=0, seed=0, **settings
        )
        return result["analysis"].to_dataset()

    usual = run(1.0, 0.0, "K", 1.0)
    xr.testing.assert_allclose(run(1.8, -459.67, "degF", 1e-12), usual, atol=1e-8)
    xr.testing.assert_allclose(run(1e3, 0.0, "mK", 1e12), usual, atol=1e-8)


def test_a_nearly_exact_observation_spoils_no_other(linear, ensemble, stations, kalman):
    stations["x_error"][0] = 1e-9
    first = stations.isel(time=[0])
    result = da.assimilate(linear, first, "etkf", initial=ensemble.isel(member=slice(8)), start=0)
    np.testing.assert_allclose(result["analysis"]["x"], kalman(first)[0], atol=1e-6)


@pytest.mark.parametrize("method", ["etkf", "eakf", "wide letkf"])
def test_the_likelihood_is_the_kalman_filters(linear, ensemble, stations, kalman, method):
    stations["x"][1, 0] = stations["x"][3] = np.nan
    likelihood = da.FilterLikelihood(linear, stations, EXACT[method], initial=ensemble, start=0)
    expected = [kalman(stations, drift)[2] for drift in (-0.3, 0.0, 0.5)]
    np.testing.assert_allclose(likelihood({"drift": [-0.3, 0.0, 0.5]}), expected, atol=1e-8)
    assert float(likelihood({"drift": 0.5})) == pytest.approx(expected[2])


def test_infer_finds_the_exact_posterior_without_gradients(linear, ensemble, stations, kalman):
    model = da.filter_model(linear, stations, EXACT["etkf"], initial=ensemble, start=0)
    fit = mz.infer(model, seed=0)
    log_posterior = [kalman(stations, drift)[2] - drift**2 / 2 for drift in (-1.0, 0.0, 1.0)]
    curvature, slope, _ = np.polyfit([-1.0, 0.0, 1.0], log_posterior, 2)
    deviation, draws = (-2 * curvature) ** -0.5, fit["posterior"]["drift"]
    assert fit.attrs["method"] == "smc"
    assert abs(draws.mean() + slope / (2 * curvature)) < 0.15 * deviation
    assert draws.std() == pytest.approx(deviation, rel=0.1)
    with pytest.raises(mz.ModelError, match="gradient"):
        mz.infer(model, "hmc")


def test_an_estimated_parameter_has_its_exact_posterior(linear, ensemble, stations):
    drifts = np.random.default_rng(3).normal(size=8)
    initial = ensemble.assign(drift=("member", drifts))
    result = da.assimilate(
        linear, stations, EXACT["etkf"], initial=initial, estimate="drift", start=0
    )
    runs = mz.simulate(linear, np.arange(7.0), ensemble, {"drift": drifts})["x"][:, 1:]
    seen = runs.interp(site=stations["site"]).data.reshape(8, -1)
    joint = np.cov(drifts, seen.T)
    gain = np.linalg.solve(
        joint[1:, 1:] + np.diag(np.tile(stations["x_error"] ** 2, 6)), joint[0, 1:]
    )
    expected = drifts.mean() + gain @ (stations["x"].data.ravel() - seen.mean(0))
    assert result["analysis"]["drift"][-1] == pytest.approx(expected)


def test_inflation_scales_the_anomalies_after_the_analysis(linear, ensemble, stations):
    def first_spreads(inflation):
        result = da.assimilate(
            linear, stations, "etkf", inflation=inflation, initial=ensemble, start=0
        )
        return result["forecast"]["x_spread"][0], result["analysis"]["x_spread"][0]

    before, after = first_spreads(None)
    np.testing.assert_allclose(first_spreads(1.1)[1], 1.1 * after)
    np.testing.assert_allclose(
        first_spreads(da.Relaxation(share=0.7))[1], 0.7 * before + 0.3 * after
    )
    np.testing.assert_allclose(first_spreads("adaptive")[1], after)
