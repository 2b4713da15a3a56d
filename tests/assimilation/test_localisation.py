"""Local analyses against the textbook's, written with dense distances."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

import mizzle as mz
from mizzle import assimilation as da
from mizzle.assimilation import domains

GLOBE = mz.Grid(
    lat=xr.DataArray(np.arange(80.0, -81, -20), attrs={"units": "degrees_north"}),
    lon=xr.DataArray(np.arange(0.0, 360, 30), attrs={"units": "degrees_east"}),
)
KM = {"units": "km"}


def chord(lat, lon, lats, lons):
    lat, lon, lats, lons = map(np.radians, (lat, lon, lats, lons))
    haversine = (
        np.sin((lat - lats) / 2) ** 2 + np.cos(lat) * np.cos(lats) * np.sin((lon - lons) / 2) ** 2
    )
    return 2 * 6371 * np.sqrt(haversine)


def ring(difference, period):
    return np.minimum(difference % period, -difference % period)


# The grid, the settings, and the taper between two sets of positions.
CASES = {
    "line": (
        mz.Grid(x=np.cumsum(np.arange(1.0, 12))),
        {"half_width": 9},
        lambda a, b: da.gaspari_cohn((a[0] - b[0]) / 9),
    ),
    "ring": (
        mz.Grid(x=30, periodic="x"),
        {"half_width": 1.5},
        lambda a, b: da.gaspari_cohn(ring(a[0] - b[0], 30) / 1.5),
    ),
    "channel": (
        mz.Grid(
            y=xr.DataArray(np.arange(50.0, 0, -10), attrs=KM),
            x=xr.DataArray(np.arange(-40.0, 40, 5), attrs=KM),
            periodic="x",
        ),
        {"half_width": "12000 m"},
        lambda a, b: da.gaspari_cohn(np.hypot(a[0] - b[0], ring(a[1] - b[1], 80)) / 12),
    ),
    "sphere": (
        GLOBE,
        {"half_width": "2500 km"},
        lambda a, b: da.gaspari_cohn(chord(*a, *b) / 2500),
    ),
    "levels": (
        mz.Grid(lev=xr.DataArray([1000.0, 850, 500, 200], attrs={"units": "hPa"}), x=9),
        {"half_width": 2, "vertical": "20000 Pa"},
        lambda a, b: da.gaspari_cohn((a[0] - b[0]) / 200) * da.gaspari_cohn((a[1] - b[1]) / 2),
    ),
}


def problem(grid, count=12, members=6):
    """Random members, and observations at some of the grid's points."""
    rng, dims = np.random.default_rng(0), tuple(grid.sizes)
    points = [p.ravel() for p in np.meshgrid(*(grid.coords[d] for d in dims), indexing="ij")]
    prior, at = rng.normal(size=(members, len(points[0]))), rng.integers(len(points[0]), size=count)
    coords = {d: ("n", p[at], grid.coords[d].attrs) for d, p in zip(dims, points, strict=True)}
    observed = xr.DataArray(rng.normal(size=count), {**coords, "time": 0.0}, "n", "t")
    return prior, observed, at, points


def analysed(model, prior, observed, method, **settings):
    initial = {"t": prior.reshape(len(prior), *model.shape("t"))}
    result = da.assimilate(
        model, observed, method, error=0.7, initial=initial, inflation=None, **settings
    )
    return result["ensemble"]["t"].data.reshape(prior.shape)


def test_the_taper_has_its_published_values():
    np.testing.assert_allclose(
        da.gaspari_cohn([0, 0.5, 1, 1.5, 2, 9]), [1, 263 / 384, 5 / 24, 19 / 1152, 0, 0], atol=1e-15
    )


@pytest.mark.parametrize("case", CASES)
def test_the_letkf_is_an_etkf_at_each_point(still, case, device, monkeypatch):
    monkeypatch.setitem(domains._REGION_PAIRS, "cpu", 50)
    grid, settings, taper = CASES[case]
    prior, observed, at, points = problem(grid)
    anomalies, innovations = prior - prior.mean(0), observed.data - prior.mean(0)[at]
    expected = prior.copy()
    for index in range(prior.shape[1]):
        weighted = (
            anomalies[:, at] * taper([p[index] for p in points], [p[at] for p in points]) / 0.49
        )
        covariance = np.linalg.inv(5 * np.eye(6) + weighted @ anomalies[:, at].T)
        mixing = linalg.sqrtm(5 * covariance) + covariance @ weighted @ innovations
        expected[:, index] = prior[:, index].mean() + mixing @ anomalies[:, index]
    found = analysed(still(grid), prior, observed, "letkf", device=device, **settings)
    np.testing.assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize("case", CASES)
def test_the_eakf_tapers_one_observations_regression(still, case, device):
    grid, settings, taper = CASES[case]
    prior, observed, at, points = problem(grid, count=1)
    seen, variance = prior[:, at[0]], prior[:, at[0]].var(ddof=1)
    after = 1 / (1 / variance + 1 / 0.49)
    moved = after * (seen.mean() / variance + observed.item() / 0.49)
    change = moved + np.sqrt(after / variance) * (seen - seen.mean()) - seen
    slopes = np.cov(seen, prior.T)[0, 1:] / variance * taper(points, [p[at] for p in points])
    found = analysed(still(grid), prior, observed, "eakf", device=device, **settings)
    np.testing.assert_allclose(found, prior + np.outer(change, slopes), atol=1e-10)


def test_the_eakfs_rounds_equal_one_observation_after_another(still):
    from mizzle.assimilation.serial import _turns

    model = still(mz.Grid(x=90, periodic="x"))
    prior, observed, _, _ = problem(model.grid, count=25)
    turns = _turns(observed["x"].data[:, None] / 2.0, [45.0])
    expected = prior
    for index in np.argsort(turns, kind="stable"):
        expected = analysed(model, expected, observed[[index]], "eakf", half_width=2)
    assert turns.max() < 15
    np.testing.assert_allclose(
        analysed(model, prior, observed, "eakf", half_width=2), expected, atol=1e-10
    )


@given(st.integers(2, 40), st.integers(1, 9), st.booleans())
def test_the_shares_of_spaced_analyses_sum_to_one(size, step, periodic):
    _, served, shares = domains._tents(size, step, periodic)
    np.testing.assert_allclose(np.bincount(served.ravel(), shares.ravel()), np.ones(size))


def test_a_stride_changes_the_increments_little(still):
    model = still(mz.Grid(y=21, x=32, periodic="x"))
    prior, observed, _, _ = problem(model.grid, count=40)
    exact, spaced = (
        analysed(model, prior, observed, "letkf", half_width=8, stride=s) for s in (1, 2)
    )
    assert 0 < np.std(spaced - exact) < 0.04 * np.std(exact - prior)


@pytest.mark.parametrize("method", ["letkf", "eakf"])
@pytest.mark.parametrize(("lat", "lon"), [(0.0, -179.0), (0.0, 359.0), (90.0, 0.0), (-90.0, 123.0)])
def test_stations_at_the_date_line_and_the_poles_reach_all_round(still, method, lat, lon):
    prior = np.linspace(-1, 1, 6)[:, None] * np.ones(9 * 12)
    observed = xr.DataArray(3.0, {"latitude": lat, "longitude": lon, "time": 0.0}, name="t")
    mean = analysed(still(GLOBE), prior, observed, method, half_width="2000 km").mean(0)
    distance = chord(*np.meshgrid(*GLOBE.coords.values(), indexing="ij"), lat, lon).ravel()
    assert (mean[distance < 3500] > 1e-3).all() and (distance < 3500).sum() >= 5
    np.testing.assert_allclose(mean[distance > 4000], 0, atol=1e-14)


def test_staggered_and_scalar_variables_are_analysed_too(still):
    edges = xr.DataArray(np.arange(0.5, 20), attrs={"axis": "X"})
    model = still(
        mz.Grid(x=20, x_edge=edges),
        t=mz.Variable("temperature", "K", "x"),
        u=mz.Variable("wind", "m s-1", "x_edge"),
        mean=mz.Variable("mean", "K"),
    )
    members = np.linspace(-1, 1, 4)
    initial = {
        "t": np.outer(members, np.ones(20)),
        "u": np.outer(members, np.ones(20)),
        "mean": members,
    }
    observed = xr.DataArray(2.0, {"x": 5.0, "time": 0.0}, name="t")
    after = da.assimilate(model, observed, error=1.0, initial=initial, half_width=2)["analysis"]
    np.testing.assert_array_equal(np.flatnonzero(after["u"][0] > 1e-9), np.arange(1, 9))
    assert 0.5 * after["t"][0, 5] < after["mean"][0] < after["t"][0, 5]


def test_the_same_places_are_searched_once_whenever_they_are_seen(
    linear, ensemble, stations, monkeypatch
):
    searches, regions = [], domains.Domains.regions
    monkeypatch.setattr(domains.Domains, "regions", lambda *a: searches.append(1) or regions(*a))
    stations["x"][2, 1] = np.nan
    early = stations.assign_coords(time=stations["time"] - np.linspace(0, 0.5, 6))
    options = {"initial": ensemble, "start": 0.0, "times": stations["time"], "half_width": 2}
    result = da.assimilate(linear, early, "letkf", **options)
    assert len(searches) == 1 and result["observations"]["used"].sum() == 17


def test_a_length_in_the_wrong_units_is_refused(still):
    prior, observed, _, _ = problem(GLOBE)
    with pytest.raises(mz.SettingsError, match="far below the spacing"):
        analysed(still(GLOBE), prior, observed, "letkf", half_width=1000)
    with pytest.raises(mz.SettingsError, match="vertical axis"):
        analysed(still(GLOBE), prior, observed, "letkf", vertical=100)
