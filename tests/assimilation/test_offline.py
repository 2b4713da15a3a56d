import numpy as np
import pytest
import xarray as xr

import mizzle as mz
from mizzle import assimilation as da

NOON = np.datetime64("2020-06-01T12:00", "ns")


@pytest.fixture
def members():
    """A sea with an island, stored as (lon, lat) with the latitude descending."""
    rng = np.random.default_rng(0)
    sst = 290 + rng.normal(size=(6, 1, 1, 1)) + 0.3 * rng.normal(size=(6, 1, 8, 5))
    sst[:, :, 6, 1] = np.nan
    dims = ("member", "time", "lon", "lat")
    return xr.Dataset(
        {
            "sst": (dims, sst, {"units": "K"}),
            "ice": (dims, np.clip(290.5 - sst, 0, 1)),
            "depth": (dims[2:], rng.uniform(size=(8, 5))),
        },
        {"time": [NOON], "lon": np.arange(170.0, 210, 5), "lat": np.arange(20.0, -1, -5)},
    )


@pytest.fixture
def files(members, tmp_path):
    for index in range(6):
        (folder := tmp_path / f"member{index}").mkdir()
        members.isel(member=index).assign_attrs(history="model").to_netcdf(folder / "restart.nc")
    return str(tmp_path / "member*" / "restart.nc")


@pytest.fixture
def buoys():
    """One across the date line, one beside the island, one outside, and one a day late."""
    coords = {
        "lon": ("n", [-175.0, -161.0, 0.0, 180.0]),
        "lat": ("n", [10.0, 14.0, 10.0, 5.0]),
        "time": ("n", NOON + np.array([600, 0, 0, 86400], "timedelta64[s]")),
    }
    return xr.DataArray([18.5, 17.0, 17.0, 17.0], coords, "n", "sst", {"units": "degC"})


def test_member_files_get_the_kalman_update(members, files, buoys, tmp_path):
    options = {"error": 0.5, "window": 3600, "bounds": {"ice": (0, 1)}, "folder": tmp_path / "out"}
    result = da.analyse(files, buoys, "etkf", **options)
    counts = da.summary(result)["sst"][["used", "missing", "outside", "untimely"]]
    assert counts.tolist() == [1, 1, 1, 1]
    paths = sorted((tmp_path / "out").glob("member*/restart.nc"))
    written = xr.concat(map(xr.load_dataset, paths), "member", data_vars="all")
    prior, seen = members["sst"], members["sst"].sel(lon=185, lat=10, drop=True)
    gain = xr.cov(prior, seen, "member") / (seen.var(ddof=1) + 0.25)
    expected = prior.mean("member") + gain * (291.65 - seen.mean())
    np.testing.assert_allclose(written["sst"].mean("member"), expected)
    np.testing.assert_allclose(result["analysis"]["sst"], expected[0])
    assert written["ice"].min() == 0 and written["ice"].mean() < members["ice"].mean()
    assert (written["depth"] == members["depth"]).all() and written.attrs["history"] == "model"
    assert result["analysis"]["time"] == NOON
    assert mz.plots.innovations(result).axes[0].has_data()


def test_a_dataset_and_timeless_observations_will_do(members, files, buoys):
    timeless = buoys[:1].drop_vars("time")
    options = {"error": 0.5, "half_width": "600 km"}
    first = da.analyse(members.isel(time=0, drop=True).rename(member="number"), timeless, **options)
    second = da.analyse(files, timeless, **options)
    np.testing.assert_allclose(first["ensemble"]["sst"], second["ensemble"]["sst"])
    again = da.analyse(second["ensemble"].to_dataset(), timeless, **options)
    np.testing.assert_allclose(again["forecast"]["sst"], second["analysis"]["sst"])
    change = first["analysis"]["sst"] - first["forecast"]["sst"]
    assert change.sel(lon=185, lat=10) > 0.5 and change.sel(lon=205, lat=0) == 0


def test_what_would_lose_data_is_refused(members, files, buoys, tmp_path):
    with pytest.raises(mz.SettingsError, match="replace the members"):
        da.analyse(files, buoys, error=0.5, folder=tmp_path)
    with pytest.raises(mz.SettingsError, match="at least two members"):
        da.analyse(tmp_path / "member0" / "restart.nc", buoys, error=0.5)
    with pytest.raises(mz.DataError, match="in member 2"):
        da.analyse(members.where(members["member"] != 2), buoys, error=0.5)
    top = float(members["sst"].max())
    packing = {
        "dtype": "int16",
        "scale_factor": 1e-4,
        "add_offset": top - 3.27,
        "_FillValue": -32768,
    }
    members.to_netcdf(tmp_path / "all.nc", encoding={"sst": packing})
    with pytest.raises(mz.DataError, match="does not fit the packing"):
        da.analyse(
            tmp_path / "all.nc",
            (0 * buoys[:1] + top - 272.9).assign_attrs(units="degC"),
            error=0.1,
            window=600,
            folder=tmp_path / "out",
        )
    assert not list((tmp_path / "out").iterdir())


def test_odd_member_files_are_refused_by_name(members, files, buoys, tmp_path):
    own = members.isel(member=3)
    for odd, message in (
        (own.assign(sst=(own["sst"] - 273.15).assign_attrs(units="degC")), "units of 'sst'"),
        (own.assign_coords(lat=own["lat"] + 1), "grid or time"),
        (own.assign(sst=own["sst"].copy(data=own["sst"].data * 1e6)), "blew up"),
    ):
        odd.to_netcdf(tmp_path / "member3" / "restart.nc")
        with pytest.raises(mz.DataError, match=f"member3.*{message}"):
            da.analyse(files, buoys, error=0.5)


def test_an_undeclared_code_for_land_is_no_temperature(members, buoys):
    options = {"error": 0.5, "window": 600, "background_check": None, "bounds": {"ice": (None, 1)}}
    coded = da.analyse(members.fillna(-9999.0), buoys, **options)["ensemble"]["sst"]
    expected = da.analyse(members, buoys, **options)["ensemble"]["sst"]
    np.testing.assert_allclose(coded, expected.fillna(-9999.0))


def turned_grid(members=8):
    """Members on levels of a grid that is turned 30 degrees and spans the date line."""
    rng, (j, i) = np.random.default_rng(0), np.mgrid[:9, :12]
    lat, east = 40 + 0.87 * j + 0.5 * i, 0.87 * i - 0.5 * j
    coords = {"nav_lat": (("j", "i"), lat), "nav_lon": (("j", "i"), (358 + east) % 360 - 180)}
    values = rng.normal(size=(members, 1, 1, 1)) + 0.1 * lat + np.array([0, 5])[:, None, None]
    return xr.Dataset({"t": (("member", "depth", "j", "i"), values)}, {**coords, "depth": [0, 10]})


def test_a_grid_with_a_latitude_at_each_point_is_interpolated_and_localised(tmp_path):
    members = turned_grid()
    for index in range(8):
        members.isel(member=index).reset_coords().to_netcdf(tmp_path / f"member_{index}.nc")
    where = {"lat": [45.2, 10.0], "lon": [-179.3, 0.0], "depth": [4.0, 4.0]}
    observed = xr.DataArray(
        [8.0, 8.0], {k: ("station", v) for k, v in where.items()}, "station", "t"
    )
    result = da.analyse(tmp_path / "member_*.nc", observed, error=0.3, half_width="150 km")
    counts = result["observations"].to_dataset().squeeze()
    assert (counts["used"], counts["outside"]) == (1, 1)
    expected = members["t"][:, 0, 0, 0].mean() + 0.1 * (45.2 - 40) + 2
    assert float(counts["innovation_mean"]) == pytest.approx(float(8 - expected), abs=2e-3)
    moved = abs(result["analysis"]["t"] - members["t"].mean("member")).max("depth") > 1e-9
    east = ((members["nav_lon"] + 179.3 + 180) % 360 - 180) * np.cos(np.radians(45.2))
    distance = 111.2 * np.hypot(members["nav_lat"] - 45.2, east)
    assert moved.data[distance < 220].all() and not moved.data[distance > 380].any()


@pytest.mark.parametrize("numbered", [False, True])
def test_a_swath_of_the_grids_own_shape_is_placed_by_its_latitudes(numbered):
    members, (j, i) = turned_grid().isel(depth=0, drop=True), np.mgrid[:9, :12]
    lat, lon = 45 + 0.1 * j, 179.5 + 0.1 * i
    truth = float(members["t"][:, 0, 0].mean()) + 0.1 * (lat - 40)
    swath = xr.DataArray(
        truth, {"lat": (("j", "i"), lat), "lon": (("j", "i"), lon)}, ("j", "i"), "t"
    )
    swath = swath.assign_coords(j=range(9), i=range(12)) if numbered else swath
    counts = da.analyse(members, swath, error=0.3, half_width="150 km")["observations"]
    assert counts["used"].item() == swath.size and abs(counts["innovation_mean"].item()) < 2e-3


def test_a_length_in_km_is_refused_where_points_are_only_counted():
    members = turned_grid().reset_coords(drop=True)
    with pytest.raises(mz.SettingsError, match="no units"):
        da.analyse(
            members,
            members["t"][0].drop_vars("member", errors="ignore"),
            error=1.0,
            half_width="150 km",
        )
