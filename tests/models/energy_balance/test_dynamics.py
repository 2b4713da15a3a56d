"""The energy balance's physics and likelihood, against the equations as dense matrices."""

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, linalg, stats

import mizzle as mz
from mizzle.execution.tensors import Placement
from mizzle.models import EnergyBalance
from mizzle.models.energy_balance.dynamics import ZETTAJOULES

LAYERS = pytest.mark.parametrize("layers", [2, 3])
SERIES = xr.DataArray([1.0, 2.0, 3.0], {"year": [2000, 2001, 2002]}, name="co2")


def draw_parameters(dynamics, seed, spread=0.5):
    rng = np.random.default_rng(seed)
    return {n: p.default * rng.lognormal(0, spread) for n, p in dynamics.parameters.items()}


def equations(p, layers):
    """The drift of (anomaly, T1, T2, ...), and the rows that give tas and rndt less the forcing."""
    drift = np.zeros((layers + 1, layers + 1))
    drift[1, :2] = 1, -p["feedback"]
    for upper in range(1, layers):
        exchange = p[f"coupling_{upper + 1}"] * np.array([1, -1])
        drift[upper, upper : upper + 2] -= exchange * (p["efficacy"] if upper == layers - 1 else 1)
        drift[upper + 1, upper : upper + 2] += exchange
    rows = np.stack([np.eye(layers + 1)[1], drift.sum(0)])
    drift[1:] /= np.array([p[f"capacity_{i + 1}"] for i in range(layers)])[:, None]
    drift[0, 0] = -p.get("forcing_decay", 0.0)
    return drift, rows


def dense_gaussian(p, layers, years):
    """The mean and covariance of tas and rndt after a quadrupling, year by year."""
    drift, rows = equations(p, layers)
    noise = np.zeros(layers + 1)
    noise[:2] = p["forcing_noise"], p["surface_noise"] / p["capacity_1"]
    stationary = linalg.solve_continuous_lyapunov(drift, -np.diag(noise**2))
    settled = p["forcing_4xco2"] * np.array([1] + [1 / p["feedback"]] * layers)
    start = np.append(0, -settled[1:])
    mean = [rows @ (settled + linalg.expm(drift * year) @ start) for year in years]
    lags = np.subtract.outer(years, years)
    later = {
        lag: rows @ linalg.expm(drift * lag) @ stationary @ rows.T for lag in set(abs(lags).flat)
    }
    blocks = [[later[lag] if lag >= 0 else later[-lag].T for lag in row] for row in lags]
    return np.ravel(mean), np.block(blocks)


def log_likelihood(distribution, values):
    return mz.trace(lambda: mz.sample("y", distribution(), obs=values))["y"].log_prob.item()


@given(
    st.sampled_from([2, 3]),
    st.integers(1, 70),
    st.sampled_from([0.0, 0.1, 0.6]),
    st.sampled_from([None, (0.05, 0.3)]),
    st.booleans(),
    st.integers(0, 10**6),
)
def test_the_likelihood_is_that_of_the_dense_gaussian(layers, count, gaps, error, even, seed):
    dynamics, rng = EnergyBalance(layers=layers, stochastic=True), np.random.default_rng(seed)
    params = draw_parameters(dynamics, seed)
    years = np.cumsum(np.ones(count) if even else rng.choice([0.25, 1.0, 3.0], count))
    mean, covariance = dense_gaussian(params, layers, years)
    covariance += np.diag(np.tile(np.square(error or (0, 0)), count))
    values = rng.multivariate_normal(mean, covariance)
    values[1:][rng.random(2 * count - 1) < gaps] = np.nan
    seen = ~np.isnan(values)
    expected = stats.multivariate_normal(mean[seen], covariance[seen][:, seen]).logpdf(values[seen])
    found = log_likelihood(
        lambda: dynamics.distribution(params, years, error=error), values.reshape(-1, 2)
    )
    assert found == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("series", ["tas", "rndt", ["rndt"], ["rndt", "tas"]])
@pytest.mark.parametrize("error", [None, 0.1])
def test_the_likelihood_of_either_series_in_any_order(series, error):
    dynamics, years = EnergyBalance(stochastic=True), np.arange(1.0, 31)
    params = draw_parameters(dynamics, 1)
    mean, covariance = dense_gaussian(params, 3, years)
    columns = [["tas", "rndt"].index(name) for name in np.atleast_1d(series)]
    kept = np.arange(60).reshape(30, 2)[:, columns].ravel()
    exact = stats.multivariate_normal(
        mean[kept] + 0.7, covariance[kept][:, kept] + (error or 0) ** 2 * np.eye(len(kept))
    )
    values = exact.rvs(random_state=0)
    found = log_likelihood(
        lambda: dynamics.distribution(params, years, 0, series, error, offset=0.7),
        values if isinstance(series, str) else values.reshape(30, -1),
    )
    assert found == pytest.approx(exact.logpdf(values), abs=1e-8)


def test_the_likelihood_holds_where_the_forcing_decays_as_fast_as_a_mode():
    dynamics, years = EnergyBalance(stochastic=True), np.arange(1.0, 21)
    params = draw_parameters(dynamics, 2)
    params["forcing_decay"] = -np.linalg.eigvals(equations(params, 3)[0][1:, 1:]).min()
    exact = stats.multivariate_normal(*dense_gaussian(params, 3, years))
    values = exact.rvs(random_state=0)
    found = dynamics.distribution(params, years).log_prob(values.reshape(-1, 2))
    assert found.item() == pytest.approx(exact.logpdf(values), abs=1e-8)


def test_absurd_parameters_never_pass_for_a_good_fit():
    dynamics, years = EnergyBalance(stochastic=True), np.arange(1.0, 101)
    truth = dynamics.distribution({}, years)
    values = truth.sample(generator=torch.Generator().manual_seed(0))
    rng = np.random.default_rng(0)
    wild = {name: rng.lognormal(0, 6, 4000) for name in dynamics.parameters}
    assert dynamics.distribution(wild, years).log_prob(values).max() < truth.log_prob(values) + 10


@LAYERS
def test_gradients_match_finite_differences(layers, device):
    forcing = xr.DataArray(np.sin(np.arange(13.0)) + 2, {"year": np.arange(13.0)})
    dynamics, years = EnergyBalance(forcing, layers, stochastic=True), np.arange(1.0, 12)
    values = np.random.default_rng(0).normal(1, 0.3, (11, 2))
    params = draw_parameters(dynamics, 3)

    def outputs(vector):
        named = dict(zip(params, vector, strict=True))
        start = {"temperature": np.full(layers, 0.1), "forcing_anomaly": 0.2}
        stepped = dynamics.rollout(start, named, [0, 1.5, 4], noise=0, names=["rndt"])["rndt"]
        return torch.cat([dynamics.distribution(named, years).log_prob(values)[None], stepped])

    with Placement.parse("float64", device).active():
        vector = torch.tensor([*params.values()], dtype=torch.float64, device=device)
        assert torch.autograd.gradcheck(
            outputs, vector.requires_grad_(), eps=1e-5, atol=1e-4, nondet_tol=1e-9
        )
        batch = (vector.detach() * torch.tensor([[1.0], [1.1]], device=device)).requires_grad_()
        (together,) = torch.autograd.grad(torch.vmap(outputs)(batch)[:, 0].sum(), batch)
        (alone,) = torch.autograd.grad(outputs(vector)[0], vector)
    torch.testing.assert_close(together[0], alone)


@LAYERS
def test_steps_of_any_length_solve_the_equations(layers):
    rng, knots = np.random.default_rng(0), np.arange(1900.5, 1931)
    forcing = xr.Dataset({n: ("year", rng.normal(1, 1, 31)) for n in "ab"}, {"year": knots})
    dynamics = EnergyBalance(forcing, layers, agents=["a", "b"])
    params = draw_parameters(dynamics, 4)
    total = params["a_scale"] * forcing["a"] + params["b_scale"] * forcing["b"]
    drift, rows = equations(params, layers)
    times = [1900, 1900.2, 1903, 1917.75, 1931]

    def tendency(time, temperature):
        return (drift @ np.append(np.interp(time, knots, total), temperature))[1:]

    exact = integrate.solve_ivp(
        tendency, (1900, 1931), np.zeros(layers), "DOP853", times, rtol=1e-10, atol=1e-11
    ).y.T
    flux = np.column_stack([np.interp(times, knots, total), exact]) @ rows[1]
    run, response = (
        mz.simulate(dynamics, times, params=params),
        dynamics.response(params, times, 1900),
    )
    np.testing.assert_allclose(run["temperature"], exact, atol=1e-7)
    np.testing.assert_allclose(run["rndt"], flux, atol=1e-6)
    for name, values in response.items():
        np.testing.assert_allclose(values, run[name], atol=1e-10)


def test_a_smooth_forcing_converges_at_second_order_in_its_spacing():
    def warming(count):
        years = np.linspace(0, 20, count + 1)
        dynamics = EnergyBalance(xr.DataArray(np.sin(years / 3), {"year": years}))
        return dynamics.response({}, [20.0])["tas"].item()

    errors = np.array([warming(40), warming(80), warming(160)]) - warming(5120)
    np.testing.assert_allclose(np.log2(errors[:-1] / errors[1:]), 2, atol=0.05)


@LAYERS
def test_the_heat_gained_is_the_net_flux_summed(layers):
    dynamics, years = EnergyBalance("1pct_co2", layers), np.linspace(0, 100, 4001)
    fields = dynamics.response(draw_parameters(dynamics, 5), years)
    summed = ZETTAJOULES * integrate.cumulative_simpson(fields["rndt"], x=years, initial=0)
    np.testing.assert_allclose(fields["heat_content"], summed, rtol=1e-7, atol=1e-6)


@LAYERS
def test_without_forcing_or_radiation_heat_is_conserved(layers):
    dynamics = EnergyBalance(layers=layers)
    params = {"forcing_4xco2": 0.0, "feedback": 1e-12, "efficacy": 1.0}
    start = {"temperature": [3.0, -1.0, 0.5][:layers]}
    run = dynamics.rollout(start, params, [0, 1, 30, 5000], names=["heat_content", "temperature"])
    np.testing.assert_allclose(run["heat_content"], run["heat_content"][0], rtol=1e-8)
    assert run["temperature"][-1].std() < 1e-8


def test_the_warming_settles_at_the_forcing_over_the_feedback():
    run = mz.simulate(EnergyBalance(), [0, 1e5], params={"feedback": [0.8, 2.0]}).isel(time=-1)
    np.testing.assert_allclose(run["temperature"].T, [[7.4 / 0.8, 7.4 / 2]] * 3)
    np.testing.assert_allclose(run["rndt"], 0, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_simulations_and_draws_have_the_dense_covariance(dtype, device):
    dynamics, years = EnergyBalance(stochastic=True), np.array([0, 0.1, 1, 2, 12])
    params = draw_parameters(dynamics, 6, 0.3)
    mean, covariance = dense_gaussian(params, 3, years)
    options = {"seed": 0, "dtype": dtype, "device": device}
    run = mz.simulate(dynamics, years, params=params, members=1000, **options)

    def model():
        mz.sample("y", dynamics.distribution(params, years))

    drawn = mz.predict(model, draws=1000, **options)["prior"]["y"]
    for values in (np.stack([run["tas"], run["rndt"]], -1), drawn.to_numpy()):
        white = np.linalg.solve(np.linalg.cholesky(covariance), (values.reshape(-1, 10) - mean).T)
        assert abs(white.mean(1)).max() < 0.12
        assert abs(np.cov(white) - np.eye(10)).max() < 0.16


def test_the_default_device_changes_nothing():
    dynamics, years = EnergyBalance(SERIES, stochastic=True), [2000.5, 2001, 2002]
    values = [[0.1, np.nan], [np.nan, np.nan], [0.5, 2.0]]

    def results():
        run = mz.simulate(dynamics, years, members=2, seed=0)
        score = log_likelihood(lambda: dynamics.distribution({}, years, 2000), values)
        return [score, *run["rndt"].to_numpy().flat]

    with torch.device("meta"):
        found = results()
    assert found == results()


def test_a_forcing_may_come_from_a_file_with_dates_and_other_units(tmp_path):
    values, dates = np.linspace(1, 3, 11), xr.date_range("2000", periods=11, freq="YS")
    forcing = xr.DataArray(1000 * values, {"time": dates}, name="co2", attrs={"units": "mW m-2"})
    forcing.to_netcdf(tmp_path / "erf.nc")
    plain = xr.DataArray(values, {"year": np.arange(2000, 2011)}, name="co2")[::-1]
    first, second = (
        EnergyBalance(source).response({"co2_scale": 2.0}, [2010], 2000)["tas"]
        for source in (tmp_path / "erf.nc", plain)
    )
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: mz.simulate(EnergyBalance(), [0, 1], params={"feedback": -1}),
            "default, 1, works",
        ),
        (lambda: mz.simulate(EnergyBalance(), [0, 1], params={"capacity_1": 0}), "4.5, works"),
        (lambda: mz.simulate(EnergyBalance(SERIES), [0, 1]), "covers the years 1999.5 to 2002.5"),
        (lambda: EnergyBalance(SERIES).response({}, [2001]), "covers the years"),
        (lambda: EnergyBalance(layers=4), "from 2 to 3"),
        (lambda: EnergyBalance("4xco2"), "'abrupt_4xco2' or '1pct_co2'"),
        (lambda: EnergyBalance(SERIES.where(SERIES != 2)), "no value in 2001"),
        (lambda: EnergyBalance(SERIES.assign_coords(year=[1, 1, 2])), "repeated"),
        (lambda: EnergyBalance(SERIES.drop_vars("year")), "needs a coordinate"),
        (lambda: EnergyBalance(SERIES.assign_attrs(units="K")), "cannot be converted"),
        (lambda: EnergyBalance(xr.Dataset({"a": SERIES, "total": SERIES})), "Name the `agents`"),
        (lambda: EnergyBalance(SERIES, agents=["co3"]), "Did you mean 'co2'"),
        (lambda: EnergyBalance().distribution({}, [1]), "stochastic=True"),
        (lambda: EnergyBalance().response({}, [2, 1]), "increases"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(mz.MizzleError, match=message):
        call()
