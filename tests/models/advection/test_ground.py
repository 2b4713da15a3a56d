"""Images on a map projection, whose x and y are neither east and north nor true to scale."""

import numpy as np
import pyproj
import pytest
import xarray as xr

import mizzle as mz
from mizzle.models import CloudAdvection, cloud_advection, nowcast, wind_field, wind_maps

HEIGHT, WIND = 35786023.0, np.array([12.0, -5.0])
MAPS = {
    "mercator": ("+proj=merc", (10, 55), 1e3, "km"),
    "polar": ("+proj=stere +lat_0=90 +lat_ts=60 +lon_0=-30", (10, 55), 1.0, "m"),
    "satellite": (f"+proj=geos +h={HEIGHT} +lon_0=-75 +sweep=x", (-100, 40), HEIGHT, "rad"),
}


def on_map(name, frames=4):
    """Cells that move at WIND over the ground, on 64 by 64 pixels of 1.5 km on the map."""
    text, (lon, lat), unit, units = MAPS[name]
    system = pyproj.CRS(f"{text} +ellps=WGS84")
    projection, offsets = pyproj.Proj(system), 1500.0 * np.arange(-32, 32)
    x, y = (centre + offsets for centre in projection(lon, lat))
    local = pyproj.Proj(f"+proj=aeqd +lon_0={lon} +lat_0={lat} +ellps=WGS84")
    places = np.stack(local(*projection(*np.meshgrid(x, y), inverse=True)), -1)
    cells = np.random.default_rng(0).uniform(-9e4, 9e4, (300, 1, 1, 2))
    times = 300.0 * np.arange(frames)
    rain = [np.exp(-((places - cells - WIND * t) ** 2).sum(-1) / 3e7).sum(0) for t in times]
    coords = {n: (n, v / unit, {"units": units}) for n, v in (("x", x), ("y", y))}
    return xr.Dataset(
        {"rain": (("time", "y", "x"), rain), "crs": ((), 0, system.to_cf())},
        {"time": ("time", times, {"units": "s"}), **coords},
    )


@pytest.mark.parametrize("name", MAPS)
def test_winds_are_true_east_and_north(name):
    frames = on_map(name)
    tracked = tracked_wind(frames)
    np.testing.assert_allclose(tracked, WIND, atol=0.15)
    dynamics = CloudAdvection(observations=frames.isel(time=0), inflow=np.nan)
    carried = mz.simulate(dynamics, [0, 900], params=dict(zip("uv", WIND, strict=True)))["cloud"]
    assert np.nanmedian(np.abs(carried[1].values - frames["rain"][3].values)) < 0.02


def test_a_satellites_wind_field_is_mapped_and_carried_on():
    frames = on_map("satellite", 5)
    seen = frames.isel(time=slice(4))
    fit = mz.infer(wind_field(seen, nodes=6), seed=0, progress=False)
    maps = wind_maps(fit, seen)
    np.testing.assert_allclose([maps["u"].median(), maps["v"].median()], WIND, atol=0.15)
    ahead = nowcast(fit, seen, 1, members=1, evolve=False)["rain"]
    assert xr.corr(ahead, frames["rain"]) > 0.995 and "crs" in ahead.coords


def test_a_mapping_that_cannot_be_used_is_left_out_with_a_warning(caplog):
    frames = on_map("mercator")
    frames["crs"].attrs = {"grid_mapping_name": "lambert_conformal_conic"}
    tracked = tracked_wind(frames)
    np.testing.assert_allclose(tracked, WIND / np.cos(np.radians(55)), rtol=0.02)
    assert "taken to be east and north" in caplog.text


def tracked_wind(frames):
    return mz.trace(cloud_advection(frames))["tracked_wind"].value.mean(1)


@pytest.mark.parametrize(("stated", "kilometres"), [(3000.0, 3000), (500_000.0, 500)])
def test_a_false_easting_on_a_grid_in_kilometres(stated, kilometres):
    frames = on_map("polar")
    del frames["crs"].attrs["crs_wkt"]
    frames["crs"].attrs["false_easting"] = stated
    for name, origin in (("x", kilometres), ("y", 0)):
        frames[name] = (name, frames[name].values / 1e3 + origin, {"units": "km"})
    np.testing.assert_allclose(tracked_wind(frames), WIND, atol=0.15)


def test_of_two_mappings_the_one_that_the_variable_names_counts():
    frames = xr.Dataset({"other": on_map("mercator")["crs"], **on_map("polar").data_vars})
    frames["rain"].attrs["grid_mapping"] = "crs"
    np.testing.assert_allclose(tracked_wind(frames), WIND, atol=0.15)


def test_round_a_pole_the_motion_is_along_the_map(caplog):
    frames = on_map("polar")
    for name in "xy":
        frames[name] = frames[name].copy(data=frames[name] - frames[name].mean())
    np.testing.assert_array_equal(tracked_wind(frames), tracked_wind(frames.drop_vars("crs")))
    assert "surrounds a pole" in caplog.text
    lon, lat = pyproj.Proj(MAPS["polar"][0])(*np.meshgrid(frames["x"], frames["y"]), inverse=True)
    with pytest.raises(mz.DataError, match="surrounds a pole"):
        cloud_advection(frames.assign_coords(lon=(("y", "x"), lon), lat=(("y", "x"), lat)))


def test_a_mapping_whose_own_unit_is_the_kilometre():
    frames = on_map("polar")
    frames["crs"].attrs = pyproj.CRS(f"{MAPS['polar'][0]} +ellps=WGS84 +units=km").to_cf()
    for name in "xy":
        frames[name] = (name, frames[name].values / 1e3, {"units": "km"})
    np.testing.assert_allclose(tracked_wind(frames), WIND, atol=0.15)
