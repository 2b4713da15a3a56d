import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import mizzle as mz
from mizzle.errors import DataError
from mizzle.models import BarotropicVorticity
from mizzle.models.barotropic.dynamics import RADIUS
from mizzle.models.barotropic.sphere import Sphere

DAY = 86400.0
ROTATION = 7.292e-5
SPIN = 7.848e-6


def angles(model):
    lat, lon = (np.radians(model.grid.coords[dim].to_numpy()) for dim in ("lat", "lon"))
    return lat[:, None], lon


def haurwitz_vorticity(lat, lon):
    return 2 * SPIN * np.sin(lat) - 30 * SPIN * np.sin(lat) * np.cos(lat) ** 4 * np.cos(4 * lon)


def haurwitz_winds(lat, lon):
    """The wave's winds as a file would hold them, on latitudes and longitudes in degrees."""
    phi, lam, speed = np.radians(lat)[:, None], np.radians(lon), RADIUS * SPIN
    sin, cos = np.sin(phi), np.cos(phi)
    u = speed * (cos + cos**3 * (4 * sin**2 - cos**2) * np.cos(4 * lam))
    v = -4 * speed * cos**3 * sin * np.sin(4 * lam)
    winds = {name: (("lat", "lon"), w, {"units": "m s-1"}) for name, w in (("u", u), ("v", v))}
    return xr.Dataset(winds, {"lat": lat, "lon": lon})


GLOBE = haurwitz_winds(np.arange(-90, 91, 2.5), np.arange(0, 360, 2.5))
T21 = BarotropicVorticity(21)


def winds_of(model, state):
    return mz.simulate(model, [0], state).isel(time=0)


@given(st.integers(5, 40), st.integers(0, 1000))
def test_the_transforms_undo_each_other(truncation, seed):
    sphere = Sphere.unaliased(truncation)
    noise = np.random.default_rng(seed).standard_normal((sphere.rows, 2 * sphere.rows))
    spectrum = sphere.analyse(torch.from_numpy(noise))
    torch.testing.assert_close(sphere.analyse(sphere.synthesise(spectrum)), spectrum)
    laplacian = sphere.harmonics(spectrum).laplacian
    torch.testing.assert_close(sphere.curl(*sphere.winds(spectrum)), laplacian * spectrum)


@pytest.mark.parametrize(("order", "degree"), [(0, 0), (0, 7), (1, 1), (5, 30), (63, 63), (20, 63)])
def test_the_harmonics_are_scipys(order, degree):
    sphere = Sphere.unaliased(63)
    ours = sphere.harmonics(torch.zeros((), dtype=torch.float64)).value[order, degree]
    theirs = special.lpmv(order, degree, np.sin(np.radians(sphere.latitudes)))
    ratio = special.gammaln(degree - order + 1) - special.gammaln(degree + order + 1)
    size = (-1) ** order * np.sqrt(2 * degree + 1) * np.exp(ratio / 2)
    np.testing.assert_allclose(ours, size * theirs, atol=1e-10)


@pytest.mark.parametrize("stretching", [0.0, 12.0])
def test_the_rossby_haurwitz_wave_keeps_its_shape_and_speed(stretching, device):
    lat, lon = angles(T21)
    start = {"vorticity": haurwitz_vorticity(lat, lon)}
    params = {"diffusion": 0, "stretching": stretching}
    end = mz.simulate(T21, [0, 5 * DAY], start, params, device=device)["vorticity"][1].to_numpy()
    speed = (28 * SPIN - 2 * ROTATION) / (30 + stretching)
    moved = haurwitz_vorticity(lat, lon - speed * 5 * DAY)
    np.testing.assert_allclose(end, moved, atol=1e-5 * moved.max())


def test_advection_is_the_jacobian():
    lat, lon = angles(T21)
    sin, cos = np.sin(lat), np.cos(lat)
    # Harmonics of degrees 2 and 3, so that J(psi, vorticity) = (6 - 12) J(first, second).
    first, second = sin * cos * np.cos(lon), cos**3 * np.sin(3 * lon)
    jacobian = 3 * sin**2 * cos**2 * np.sin(lon) * np.sin(3 * lon)
    jacobian = jacobian - 3 * np.cos(2 * lat) * cos**2 * np.cos(lon) * np.cos(3 * lon)
    state = {"vorticity": torch.from_numpy(-6 * first - 12 * second)}
    slope = T21.tendency(T21.analyse(state), T21.coefficients(T21.complete({"rotation": 0})))
    np.testing.assert_allclose(T21.synthesise(slope)["vorticity"], 6 * jacobian, atol=1e-10)


@pytest.mark.parametrize(("seed", "stretching"), [(0, 0.0), (1, 0.0), (2, 8.0)])
def test_energy_enstrophy_and_angular_momentum_are_conserved(seed, stretching):
    model = BarotropicVorticity(21, dt=450)
    run = mz.simulate(
        model, [0, 2 * DAY], params={"diffusion": 0, "stretching": stretching}, seed=seed
    )
    psi = run["streamfunction"]
    q = run["vorticity"] - stretching * psi / RADIUS**2
    area = xr.DataArray(np.polynomial.legendre.leggauss(run.sizes["lat"])[1], dims="lat")
    assert q.diff("time").std() > 0.5 * q.std()
    for density in (-psi * q, q**2, run["u"] * np.cos(np.radians(run["lat"]))):
        before, after = (density * area).sum(("lat", "lon"))
        assert float(after / before) == pytest.approx(1, abs=2e-5)


def test_drag_spins_up_the_jets_and_diffusion_damps_the_shortest_wave_at_its_rate():
    params = {"drag": 1 / DAY, "jet_speed": 30, "diffusion": 0}
    u = mz.simulate(T21, [0, DAY], {"vorticity": 0}, params)["u"][1, :, 0]
    assert float(u.max()) == pytest.approx(30 * (1 - np.exp(-1)), rel=0.01)
    assert abs(abs(float(u.idxmax())) - 39) < 3

    lat, lon = angles(T21)
    start = {"vorticity": 1e-5 * np.cos(lat) ** 21 * np.cos(21 * lon)}
    sizes = mz.simulate(T21, [0, DAY], start, {"diffusion": 1 / DAY})["vorticity"].std(
        ("lat", "lon")
    )
    assert float(sizes[1] / sizes[0]) == pytest.approx(np.exp(-1), rel=1e-4)


def in_knots(winds):
    return winds.assign(
        {n: (w * 3600 / 1852).assign_attrs(units="knots") for n, w in winds.items()}
    )


def under_standard_names(winds):
    winds = winds.rename(u="a", v="b", lat="row", lon="column").copy()
    winds["a"].attrs["standard_name"], winds["b"].attrs["standard_name"] = (
        "eastward_wind",
        "northward_wind",
    )
    winds["row"].attrs["units"], winds["column"].attrs["units"] = "degrees_north", "degrees_east"
    return winds


FORMS = {
    "plain": GLOBE,
    "north first": GLOBE.isel(lat=slice(None, None, -1)),
    "westward": GLOBE.isel(lon=slice(None, None, -1)),
    "from the date line": haurwitz_winds(np.arange(-90, 91, 2.5), np.arange(-180, 180, 2.5)),
    "both ends of the circle": haurwitz_winds(np.arange(-90, 91, 2.5), np.arange(-180, 181, 2.5)),
    "cell centres": haurwitz_winds(np.arange(-88.5, 90, 3), np.arange(1.5, 360, 3)),
    "float32": haurwitz_winds(*(np.arange(a, b, 0.4, "f4") for a, b in ((-89.8, 90), (0, 360)))),
    "Gaussian": haurwitz_winds(Sphere(42, 64).latitudes, Sphere(42, 64).longitudes),
    "longitude first": GLOBE.transpose("lon", "lat"),
    "reanalysis names": GLOBE.rename(u="uwnd", v="vwnd", lat="Latitude", lon="longitude"),
    "standard names": under_standard_names(GLOBE),
    "knots": in_knots(GLOBE),
    "staggered": GLOBE.assign(
        v=haurwitz_winds(np.arange(-88.75, 90, 2.5), np.arange(1.25, 360, 2.5))["v"].rename(
            lat="latitude", lon="longitude"
        )
    ),
    "with divergence": GLOBE.assign(
        v=GLOBE["v"].copy(data=GLOBE["v"] + np.cos(np.radians(GLOBE.lat)))
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_global_winds_in_any_form_give_their_vorticity(form, tmp_path):
    FORMS[form].to_netcdf(tmp_path / "winds.nc")
    state = T21.state_from(mz.open_observations(tmp_path / "winds.nc"))
    exact = haurwitz_vorticity(*angles(T21))
    np.testing.assert_allclose(state["vorticity"], exact, atol=1e-4 * exact.max())


@pytest.mark.parametrize("west", [-140, -40, 140, 320])
def test_regional_winds_with_gaps_blend_into_the_background(west):
    lon = (west + np.arange(0, 90, 2.5) + 180) % 360 - 180
    region = haurwitz_winds(np.arange(20, 61, 1.25), lon)
    region["u"][:4, :5] = region["v"][14:16, 20:22] = np.nan
    exact = haurwitz_winds(*(T21.grid.coords[dim].to_numpy() for dim in ("lat", "lon")))
    middle = (abs(exact.lat - 40) < 15) & (abs((exact.lon - west) % 360 - 45) < 30)

    found = winds_of(T21, T21.state_from(region, background={"vorticity": 0}))
    assert abs(found - exact).where(middle).to_dataarray().max() < 3
    # What flows through the region must come back round it, so the change fades only slowly.
    far = (exact.lat < 0) & (abs((exact.lon - west) % 360 - 225) < 45)
    assert abs(found["u"]).where(far).max() < 0.1 * exact["u"].max()
    # The data agree with this background, so nothing changes.
    whole = T21.state_from(GLOBE)
    same = T21.state_from(region, background=whole)["vorticity"]
    np.testing.assert_allclose(same, whole["vorticity"], atol=0.02 * same.max())


def test_the_fit_makes_no_tensor_on_the_default_device():
    with torch.device("meta"):
        state = T21.state_from(GLOBE)
    assert state["vorticity"].equals(T21.state_from(GLOBE)["vorticity"])


def test_other_axes_make_a_batch_and_a_run_can_start_another(tmp_path):
    levels = xr.concat([GLOBE, GLOBE.map(lambda w: w.copy(data=w / 2))], "level")
    run = mz.simulate(T21, [0, 3600], levels.assign_coords(level=[300, 700]))
    start = run["vorticity"].isel(time=0)
    np.testing.assert_allclose(start.sel(level=300), 2 * start.sel(level=700), atol=1e-12)

    last = run.sel(level=700, time=3600)
    mz.save(last[["vorticity"]], tmp_path / "last.nc")
    again = T21.state_from(mz.open_observations(tmp_path / "last.nc"))["vorticity"]
    np.testing.assert_array_equal(again.squeeze(), last["vorticity"])
    finer = BarotropicVorticity(31)
    assert float(winds_of(finer, last)["u"].max()) == pytest.approx(
        float(last["u"].max()), rel=0.02
    )


@pytest.mark.parametrize(
    ("winds", "message"),
    [
        (GLOBE.drop_vars("v"), "northward wind"),
        (GLOBE.rename(u="U").assign(ua=GLOBE["u"]), "which of U, ua"),
        (GLOBE.drop_attrs(), "'u' has no units"),
        (GLOBE.assign(u=GLOBE["u"].assign_attrs(units="K")), "cannot be converted"),
        (GLOBE.where(GLOBE.lat < 80, -9999), "reaches 9999"),
        (GLOBE.where(GLOBE.lat > 90), "all missing"),
        (GLOBE.rename(lat="y", lon="x"), "no latitude axis"),
        (GLOBE.assign_coords(lat=GLOBE.lat + 90), "beyond the poles"),
        (GLOBE.isel(lat=[3, 4]), "four or more"),
        (GLOBE.assign(u=GLOBE["u"].expand_dims(level=[1])), "has dimensions"),
        (haurwitz_winds(np.linspace(0, 0.3, 5), np.linspace(0.5, 0.8, 5)), "less than a cell"),
    ],
)
def test_unusable_winds_are_refused_with_the_cause(winds, message):
    with pytest.raises(DataError, match=message):
        T21.state_from(winds)


def test_a_days_forecast_of_the_1996_storm_beats_persistence(shared_data):
    units = {"u": "m s-1", "v": "m s-1"}
    storm = mz.open_observations(shared_data / "storm1996" / "*", ["u", "v"], units)
    dim, model, starts = storm["u"].dims[0], BarotropicVorticity(), np.arange(0, 60, 5)
    run = mz.simulate(model, [0, DAY], storm.isel({dim: starts}).rename({dim: "start"}))
    points = storm[["u", "v"]].sel(lat=slice(30, 52), lon=slice(-110, -70))
    land = points.to_dataarray().to_numpy()
    forecast = run[["u", "v"]].isel(time=1).interp(lat=points.lat, lon=points.lon)
    errors = [
        np.sqrt(2 * np.nanmean((guess - land[:, starts + 4]) ** 2))
        for guess in (forecast.to_dataarray().to_numpy(), land[:, starts])
    ]
    assert errors[0] < 0.75 * errors[1]
