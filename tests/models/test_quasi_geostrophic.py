from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import expm

import mizzle as mz
from mizzle.execution.tensors import Placement
from mizzle.models import QuasiGeostrophic
from mizzle.models.quasi_geostrophic.dynamics import DEPTH_OVER_CORIOLIS

DAY = 86400.0
UNFORCED = {"upper_wind": 0, "drag": 0, "filter_rate": 0}


def eddies(model, seed=0):
    return model.initial_state(model.complete({}), torch.Generator().manual_seed(seed))


def fields(model, state, params):
    return model.observe(state, model.complete(params), 0.0)


def plane_wave(model, east, north):
    """Its wavenumbers, and exp(i (k x + l y)) on the grid."""
    k, l = (  # noqa: E741
        2 * np.pi * waves / (model.grid.spacing(dim) * model.grid.sizes[dim])
        for waves, dim in ((east, "x"), (north, "y"))
    )
    y, x = (model.grid.coords[dim].to_numpy() for dim in ("y", "x"))
    return k, l, np.exp(1j * (k * x + l * y[:, None]))


@pytest.mark.parametrize(("east", "north"), [(3, 0), (4, 0), (3, 2)])
def test_the_baroclinic_growth_rate_is_that_of_phillips(east, north):
    model = QuasiGeostrophic(16)
    k, l, wave = plane_wave(model, east, north)  # noqa: E741
    beta, shear, stiffness, total = 1.6e-11, 30.0, 7e5**-2, k**2 + l**2
    # Two equal layers without friction: Phillips's closed form.
    root = (beta * stiffness / total) ** 2 - shear**2 * (stiffness**2 - total**2)
    growth = k * np.sqrt(-root) / (2 * (total + stiffness))
    speed = shear / 2 - beta * (2 * total + stiffness) / (2 * total * (total + stiffness))

    start = {"q": 1e-18 * np.stack([wave.real, 0 * wave.real])}
    times = np.array([0, 10, 10.1]) / growth
    q = model.rollout(start, {"upper_wind": shear, "drag": 0}, times)["q"][1:, 0].numpy()
    before, after = (q * wave.conj()).sum((1, 2))
    rate = np.log(after / before) / (times[2] - times[1])
    assert rate.real == pytest.approx(growth, rel=1e-3)
    assert -rate.imag / k == pytest.approx(speed, rel=1e-3)


def test_below_the_critical_shear_no_wave_grows():
    model = QuasiGeostrophic(16, 1e7)
    start = {"q": 1e-6 * eddies(model)["q"]}
    critical = 2 * 1.6e-11 * 7e5**2
    params = {"upper_wind": [0.95 * critical, 1.2 * critical], "drag": 0}
    stable, unstable = model.advance(start, params, 0, 60 * DAY)["q"].std(dim=(1, 2, 3))
    assert stable < 5 * start["q"].std() and unstable > 1000 * start["q"].std()


@given(
    size=st.sampled_from([(12, 12), (9, 15), (16, 10)]),
    east=st.integers(1, 2),
    north=st.integers(-2, 2),
    ratio=st.floats(0.2, 4),
    winds=st.tuples(st.floats(-20, 20), st.floats(-20, 20)),
    drag=st.floats(0, 1e-5),
)
def test_one_wave_follows_the_linear_equations(size, east, north, ratio, winds, drag):
    model = QuasiGeostrophic(size, (8e6, 1.1e7), dt=900)
    k, l, wave = plane_wave(model, east, north)  # noqa: E741
    upper, lower = np.array([1, ratio]) / (1 + ratio) / 7e5**2
    stretching = np.array([[-upper, upper], [lower, -lower]])
    inverse = np.linalg.inv(stretching - (k**2 + l**2) * np.eye(2))
    gradient = 1.6e-11 - stretching @ winds
    matrix = -1j * k * (np.diag(winds) + np.diag(gradient) @ inverse)
    matrix += np.diag([0, drag * (k**2 + l**2)]) @ inverse
    first = 1e-5 * np.array([1, 0.5j])
    last = expm(matrix * DAY / 4) @ first

    params = {
        "thickness_ratio": ratio,
        "upper_wind": winds[0],
        "lower_wind": winds[1],
        "drag": drag,
    }
    end = model.advance({"q": (first[:, None, None] * wave).real}, params, 0, DAY / 4)
    found, psi = fields(model, end, params), (inverse @ last)[:, None, None] * wave
    np.testing.assert_allclose(found["q"], (last[:, None, None] * wave).real, atol=1e-9)
    np.testing.assert_allclose(found["streamfunction"], psi.real, atol=1e-4 * abs(psi).max())
    np.testing.assert_allclose(found["v"], (1j * k * psi).real, atol=2e-3)
    imposed = np.reshape(winds, (2, 1, 1))
    np.testing.assert_allclose(found["u"], imposed - (1j * l * psi).real, atol=2e-3)


@pytest.mark.parametrize("seed", range(2))
def test_energy_and_enstrophy_are_conserved_without_forcing(seed):
    model = QuasiGeostrophic(48, 1e7, dt=300)
    start = {"q": torch.stack([eddies(model, seed + 10 * layer)["q"][0] for layer in range(2)])}
    params = UNFORCED | {"thickness_ratio": 0.5}
    run = model.rollout(start, params, [0, DAY], names=["q", "streamfunction"])
    q, depths = run["q"], torch.tensor([0.5, 1.0])[:, None, None]
    assert (q[1] - q[0]).std() > 0.5 * q[0].std()
    for density in (-run["streamfunction"] * q, q * q):
        before, after = (depths * density).sum(dim=(1, 2, 3))
        assert float(after / before) == pytest.approx(1, abs=1e-5)


def test_ascent_balances_the_vorticity_budget_of_each_layer():
    model, params = QuasiGeostrophic(48, 1e7, cloud=True, dt=10), {"thickness_ratio": 0.6}
    start = model.advance(eddies(model), params, 0, 10)
    run = model.rollout(start, params, [0, 10, 20], names=model.fields)
    waves = 2j * np.pi * np.fft.fftfreq(48, 1e7 / 48)

    def times(factor, field):
        return np.fft.ifft2(factor * np.fft.fft2(field)).real

    vorticity = times(waves**2 + waves[:, None] ** 2, run["streamfunction"].numpy())
    u, v, now = run["u"][1].numpy(), run["v"][1].numpy(), vorticity[1]
    change = (vorticity[2] - vorticity[0]) / 20 + u * times(waves, now)
    change += v * (times(waves[:, None], now) + 1.6e-11)
    change[1] += model.parameters["drag"].default * now[1]
    # Ascent squashes the upper layer and stretches the lower.
    depths = DEPTH_OVER_CORIOLIS * np.array([-0.6, 1])[:, None, None] / 1.6
    ascent = run["ascent"][1].numpy()
    np.testing.assert_allclose(depths * change, [ascent, ascent], atol=2e-3 * ascent.std())


def test_the_upper_wind_carries_cloud_while_it_rains_out():
    model = QuasiGeostrophic(16, 4e6, cloud=True)
    k, _, wave = plane_wave(model, 1, 2)
    start = {"q": np.zeros((2, 16, 16)), "cloud": 1 + 0.5 * wave.real}
    end = model.advance(start, {"upper_wind": 12, "lower_wind": -3, "rain_rate": 1 / DAY}, 0, DAY)
    moved = 1 + 0.5 * (wave * np.exp(-1j * k * 12 * DAY)).real
    np.testing.assert_allclose(end["cloud"], moved / np.e, atol=1e-5)


def test_a_sharp_cloud_keeps_its_mass_and_never_goes_negative(device):
    model = QuasiGeostrophic(24, 7e6, cloud=True)
    start = dict(eddies(model))
    start["cloud"][5:9, 5:9] = 1
    with Placement.parse("float64", device).active():
        run = model.rollout(start, {"condensation": 0, "rain_rate": 0}, np.arange(5) * DAY / 2)
    assert run["cloud"].min() >= 0
    np.testing.assert_allclose(run["cloud"].sum(dim=(1, 2)).cpu(), 16, rtol=1e-12)


def test_cloud_gains_what_condenses_and_loses_what_rains():
    model = QuasiGeostrophic(24, 7e6, cloud=True)
    times = np.arange(145) * model.dt
    run = model.rollout(eddies(model), {}, times, names=["cloud", "ascent", "rain"])
    source = (5e-4 * run["ascent"].relu() - run["rain"]).mean(dim=(1, 2))
    assert float(run["cloud"][-1].mean()) == pytest.approx(np.trapezoid(source, times), rel=1e-3)


def test_cloud_leaves_the_flow_alone():
    cloudy, clear = QuasiGeostrophic(16, 5e6, cloud=True), QuasiGeostrophic(16, 5e6)
    ends = [model.advance(eddies(cloudy), {}, 0, DAY / 4)["q"] for model in (cloudy, clear)]
    assert torch.equal(*ends)


def test_a_large_batch_matches_its_members():
    model = QuasiGeostrophic()
    winds = torch.linspace(10, 20, 19, dtype=torch.float64)
    batch = model.advance(eddies(model), {"upper_wind": winds}, 0, 4 * model.dt)["q"]
    for index in (0, 9, 18):
        one = model.advance(eddies(model), {"upper_wind": winds[index]}, 0, 4 * model.dt)["q"]
        torch.testing.assert_close(batch[index], one, rtol=0, atol=1e-18)


def test_a_run_follows_pyqg(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from harness import NotInstalledError, peer

    model = QuasiGeostrophic(dt=1800, setting="pyqg")
    start = 4 * eddies(model)["q"]
    inputs = {"q": start[None].numpy(), "dt": 1800.0, "steps": [1440]}
    try:
        theirs = peer("pyqg", "pyqg_runs:running", **inputs)[0][0, 0]
    except NotInstalledError as error:
        pytest.skip(str(error))
    ours = model.advance({"q": start}, {}, 0, 30 * DAY)["q"].numpy()
    assert (theirs - start.numpy()).std() > theirs.std() > 1e5 * (ours - theirs).std()


@pytest.mark.slow
def test_the_climate_is_pyqgs():
    # Means and standard errors of pyqg 0.7.2, from benchmarks/atmospheres.py --statistics 16.
    theirs, errors = np.array([[2.197e-3, 6.015e-5], [3.35e-11, 5.655e-13]]), 0.005
    model, year = QuasiGeostrophic(setting="pyqg"), 365 * DAY
    times = np.arange(5, 10, 1 / 12) * year
    run = mz.simulate(model, times, members=8, spin_up=5 * year, seed=0, dtype="float32")
    energy = (run["u"].var(("y", "x")) + run["v"].var(("y", "x"))) / 2
    enstrophy = (run["q"] ** 2).mean(("y", "x")) / 2
    ratios = np.stack([energy.mean("time"), enstrophy.mean("time")], 1) / theirs
    error = np.hypot(ratios.std(0, ddof=1) / np.sqrt(8), errors)
    assert (abs(ratios.mean(0) - 1) < 3 * error).all() and (error < 0.02).all()
