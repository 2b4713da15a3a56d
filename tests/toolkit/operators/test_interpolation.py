import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import RegularGridInterpolator

import mizzle as mz
from mizzle.operators import Frame, interpolate, regrid
from mizzle.operators.stencils import stencil

ROTATED = {
    "grid_mapping_name": "rotated_latitude_longitude",
    "grid_north_pole_latitude": 39.25,
    "grid_north_pole_longitude": -162.0,
}


def smooth(lat, lon):
    lat, lon = np.radians(lat), np.radians(lon)
    return np.cos(lat) * np.cos(lon - 1) + 0.5 * np.sin(lat)


def globe(lat=None, lon=None):
    lat = np.arange(-89.0, 90, 2) if lat is None else lat
    lon = np.arange(0.0, 360, 2) if lon is None else lon
    values = smooth(lat[:, None], lon)
    return xr.DataArray(values, {"lat": lat, "lon": lon}, name="t", attrs={"units": "K"})


def points(lat, lon):
    return {"latitude": ("station", np.array(lat)), "longitude": ("station", np.array(lon))}


@given(st.integers(0, 1000), st.booleans(), st.booleans())
def test_a_plane_agrees_with_scipy_whatever_the_order_and_direction(seed, flip, transpose):
    random = np.random.default_rng(seed)
    y, x = np.sort(random.uniform(0, 9, 7)), np.linspace(-3, 3, 5)
    field = xr.DataArray(random.normal(size=(7, 5)), {"y": y, "x": x})
    at = np.stack([random.uniform(y[0], y[-1], 9), random.uniform(-3, 3, 9)], -1)
    expected = RegularGridInterpolator((y, x), field.values)(at)
    field = field[::-1] if flip else field
    field = field.T if transpose else field
    operator = interpolate(field, pd.DataFrame(at, columns=["y", "x"]))
    np.testing.assert_allclose(operator(field), expected, atol=1e-8)


@pytest.mark.parametrize("lon", [np.arange(0.0, 360, 2), np.arange(180.0, -181, -2)])
def test_the_sphere_has_no_seam_and_no_hole_at_the_poles(lon):
    field = globe(np.arange(89.0, -90, -2), lon)
    lat, lon = [0, 10, -30, 89.7, 90, -90, -89.5], [359.3, -0.7, 179.5, 20, 77, -150, 540]
    result = interpolate(field, points(lat, lon))(field)
    np.testing.assert_allclose(result, smooth(np.array(lat), np.array(lon)), atol=4e-4)
    assert result.attrs == {"units": "K"} and result.latitude.values.tolist() == lat


def test_a_wind_keeps_its_speed_across_the_pole():
    field = globe()
    u = (0 * field + np.sin(np.radians(field.lon))).rename("u")
    np.testing.assert_allclose(interpolate(u, points([90, 89.5], [90, 90]))(u), 1)


def test_a_region_across_the_date_line_flags_points_outside(caplog):
    field = globe(np.arange(-10.0, 11), np.array([170.0, 175, -180, -175, -170]))
    operator = interpolate(field, points([0, 0, 0, 50, np.nan], [177.5, 187.5, 0, 180, 180]))
    assert operator.valid.values.tolist() == [True, True, False, False, False]
    expected = [*smooth(0, np.array([177.5, 187.5])), np.nan, np.nan, np.nan]
    np.testing.assert_allclose(operator(field), expected, atol=1e-3)
    assert "3 of 5 points lie outside" in caplog.text
    with pytest.raises(mz.DataError, match="None of the target's points"):
        interpolate(field, points([0], [0]))


def test_a_periodic_plane_wraps_and_converts_units():
    grid = mz.Grid(x=xr.DataArray([0.0, 1000, 2000, 3000], attrs={"units": "m"}), periodic="x")
    operator = interpolate(grid, {"x": ("point", [3.5, -0.25, 9.0], {"units": "km"})})
    np.testing.assert_allclose(operator(np.array([4.0, 1, 2, 8])), [6, 5, 1])


def test_a_moving_point_is_interpolated_in_time_as_well():
    times = pd.date_range("2000-01-01", periods=4, freq="D")
    field = globe() + xr.DataArray(np.arange(4.0), {"time": times})
    when = times[0] + pd.to_timedelta([6, 30, 60], "h")
    track = {"time": when, "lat": ("time", [1.0, 5, 9]), "lon": ("time", [-2.0, 0, 2])}
    result = interpolate(field, track)(field)
    expected = smooth(np.array([1, 5, 9]), np.array([-2, 0, 2])) + np.array([0.25, 1.25, 2.5])
    np.testing.assert_allclose(result, expected)
    assert result.dims == ("time",) and (result.time == when).all()


def test_stations_keep_the_dimensions_that_they_do_not_place():
    field = globe().expand_dims(level=[850, 500], time=xr.date_range("2000", periods=3))
    assert interpolate(field, points([1], [2]))(field).dims == ("level", "time", "station")
    one = interpolate(field, {"lat": 1.0, "lon": 2.0, "level": 500})(field)
    assert one.dims == ("time",) and one.level == 500 and one[0] == pytest.approx(smooth(1, 2))


def test_times_are_matched_across_calendars():
    days = xr.date_range("2001-01-01", periods=360, calendar="360_day")
    series = xr.DataArray(np.arange(360.0), {"time": days})
    assert interpolate(series, {"time": pd.to_datetime(["2001-07-01"])})(series) == 180


def test_masked_neighbours_are_left_out():
    field = xr.DataArray(
        [[1.0, np.nan, np.nan], [3, np.nan, np.nan]], {"y": [0, 1], "x": [0, 1, 2]}
    )
    operator = interpolate(field, {"y": ("p", [0.5, 0.5]), "x": ("p", [0.5, 1.5])})
    for values in (field, field.values, field.fillna(99).values):
        np.testing.assert_array_equal(operator(values), [2, np.nan])


@pytest.mark.parametrize(("lat0", "lon0"), [(40, -80), (0, 180), (90, 0)])
def test_a_curvilinear_source_anywhere_on_the_sphere(lat0, lon0):
    from scipy.spatial.transform import Rotation

    turn = Rotation.from_euler("xyz", [27, -lat0, lon0], degrees=True)

    def place(y, x):
        a, b, c = turn.apply(np.stack([np.ones(x.size), x.ravel(), y.ravel()], -1)).T
        angles = np.arctan2(c, np.hypot(a, b)), np.arctan2(b, a)
        return [np.degrees(angle).reshape(x.shape) for angle in angles]

    y, x = np.meshgrid(np.linspace(-0.2, 0.2, 31), np.linspace(-0.3, 0.3, 12), indexing="ij")
    lat, lon = place(y, x + 0.5 * y)
    field = xr.DataArray(smooth(lat, lon), dims=("j", "i"))
    field = field.assign_coords(lat=(field.dims, lat), lon=(field.dims, lon))
    at = np.random.default_rng(0).uniform(-0.19, 0.19, (2, 200))
    at[:, :2] = [[0, 0.5], [0, 0]]
    lat, lon = place(*at)
    expected = np.where(np.arange(200) == 1, np.nan, smooth(lat, lon))
    np.testing.assert_allclose(interpolate(field, points(lat, lon))(field), expected, atol=6e-4)
    np.testing.assert_allclose(interpolate(field, field)(field), field, atol=1e-9)


def test_a_global_curvilinear_source_closes_its_seam():
    plain = globe()
    lat, lon = xr.broadcast(plain.lat, plain.lon)
    dims = ("j", "i")
    field = xr.DataArray(plain.values, {"lat": (dims, lat.values), "lon": (dims, lon.values)}, dims)
    result = interpolate(field, points([0.3, 70], [359.0, -1]))(field)
    np.testing.assert_allclose(result, smooth(np.array([0.3, 70]), -1), atol=4e-4)


def test_a_rotated_grid_is_reached_through_its_mapping():
    pytest.importorskip("pyproj")
    axes = {"rlat": np.linspace(-5, 5, 21), "rlon": np.linspace(-6, 6, 25)}
    rotated = xr.DataArray(np.zeros((21, 25)), {**axes, "pole": ((), 0, ROTATED)}, list(axes))
    there = interpolate(globe(), rotated)(globe())
    assert there.sel(rlat=0, rlon=0) == pytest.approx(smooth(50.75, 18), abs=4e-4)
    assert interpolate(there, points([52], [20]))(there) == pytest.approx(smooth(52, 20), abs=4e-4)


def test_a_stencil_has_flat_indices_over_the_variables_own_dimensions():
    grid = mz.Grid(layer=["upper", "lower"], y=[2.0, 1, 0], x=4, unused=9, periodic="x")
    positions = {"layer": ["lower", "lower"], "y": [0.25, 7], "x": [3.5, 0]}
    found = stencil(grid, ("layer", "y", "x"), positions)
    assert found.inside.tolist() == [True, False] and not found.weights[1].any()
    weights = dict(zip(found.indices[0], found.weights[0], strict=True))
    assert weights == {23: 0.375, 20: 0.375, 19: 0.125, 16: 0.125}
    assert Frame.of(grid, ("y", "x"), time=[0, 1]).sizes == {"time": 2, "y": 3, "x": 4}


def test_the_equator_of_a_real_ocean(shared_data):
    sst = xr.load_dataset(shared_data / "netcdf_quirks" / "oisst_reduced.nc").sst
    assert interpolate(sst, {"lat": 1, "lon": -150})(sst).item() == pytest.approx(26.5, abs=0.1)


def test_the_times_of_a_track_replace_a_snapshots_own():
    field = globe().assign_coords(time=np.datetime64("1999-01-01"))
    for dim in ("time", "report"):
        track = {
            "time": (dim, pd.date_range("2000", periods=2)),
            "lat": (dim, [1, 3]),
            "lon": (dim, [0, 2]),
        }
        assert interpolate(field, track)(field).time.dt.year.values.tolist() == [2000, 2000]


def test_positions_are_read_by_their_units_and_direction():
    field = globe()
    for lon, units in ((60, "degrees_west"), (-np.pi / 3, "radians")):
        target = {"lat": 1, "lon": ("p", [lon, -999], {"units": units})}
        np.testing.assert_allclose(interpolate(field, target)(field), [smooth(1, -60), np.nan])
    column = xr.DataArray([1.0, 2, 3], {"z": ("z", [-1, 0, 1], {"positive": "up"})})
    assert interpolate(column, {"z": ((), 0.5, {"positive": "down"})})(column) == 1.5


@pytest.mark.parametrize("form", ["wkt in km", "wkt in feet", "origin in km", "origin in metres"])
def test_a_projection_in_other_units_places_its_points(form):
    import pyproj

    def system(units):
        return pyproj.CRS(f"+proj=stere +lat_0=90 +lat_ts=60 +x_0=3e6 +R=6371e3 +units={units}")

    mapping = system("ft" if "feet" in form else "km" if "wkt" in form else "m").to_cf()
    if "wkt" not in form:
        del mapping["crs_wkt"]
        mapping["false_easting"] = 3e3 if "km" in form else 3e6
    axes = {"y": np.linspace(-5e3, -3e3, 5), "x": np.linspace(2e3, 5e3, 7)}
    coords = {name: (name, axis, {"units": "km"}) for name, axis in axes.items()}
    grid = xr.Dataset(coords={**coords, "crs": ((), 0, mapping)})
    field = (grid["x"] + 10 * grid["y"]).drop_attrs(deep=False)
    x, y = pyproj.Proj(system("m"))(10, 52)
    assert interpolate(field, points([52], [10]))(field) == pytest.approx((x + 10 * y) / 1e3)
    cell = {"lat": [51.9, 52.1], "lon": [9.9, 10.1]}
    assert regrid(field, cell)(field).mean() == pytest.approx((x + 10 * y) / 1e3, rel=0.1)
