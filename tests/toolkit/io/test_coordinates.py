import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import mizzle as mz

CALENDARS = ["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"]


def stamps(dataset):
    return [str(time)[:16].replace("T", " ") for time in dataset["time"].values]


@given(
    st.sampled_from(CALENDARS),
    st.sampled_from(["days", "hours", "minutes", "seconds"]),
    st.sampled_from(
        ["1-1-1 00:00:0.0", "1850-01-01", "1970-01-01T06:30:00Z", "2000-1-1 0:00:00 -06:00"]
    ),
    st.lists(st.integers(0, 700_000), min_size=1, max_size=4, unique=True),
)
def test_times_agree_with_cftime(tmp_path_factory, calendar, step, origin, numbers):
    attrs = {"units": f"{step} since {origin}", "calendar": calendar}
    path = tmp_path_factory.mktemp("times") / "file.nc"
    xr.Dataset({"v": ("time", numbers)}, {"time": ("time", numbers, attrs)}).to_netcdf(path)
    expected = [str(date)[:16] for date in cftime.num2date(sorted(numbers), **attrs)]
    assert stamps(mz.open_observations(path)) == expected


@pytest.mark.parametrize(
    ("values", "attrs", "expected"),
    [
        ([0, 13], {"units": "months since 1958-1-1 00:00:00"}, ["1958-01-01", "1959-02-01"]),
        (
            [0.5, 1.5],
            {"units": "months since 1960-01-01", "calendar": "360"},
            ["1960-01-16", "1960-02-16"],
        ),
        ([0, 1], {"units": "Months since 2001-01-31"}, ["2001-01-31", "2001-02-28"]),
        ([0, 3], {"units": "years since 1850"}, ["1850-01-01", "1853-01-01"]),
        ([0, 11], {"units": "months since 0000-01-01"}, ["0000-01-01", "0000-12-01"]),
        ([189712, 189801], {"units": "YYYYMM"}, ["1897-12-01", "1898-01-01"]),
        ([20240131, 20240201], {}, ["2024-01-31", "2024-02-01"]),
        (
            [20240131.25, 20240201],
            {"units": "day as %Y%m%d.%f"},
            ["2024-01-31 06:00", "2024-02-01"],
        ),
        (
            np.float32([8000 + 1 / 24, 8000 + 2 / 24]),
            {"units": "days since 1980-01-01"},
            ["2001-11-26 01:00", "2001-11-26 02:00"],
        ),
        (
            ["1995 03 17 23:45 UTC", "1995 03 18 00:05 UTC"],
            {},
            ["1995-03-17 23:45", "1995-03-18 00:05"],
        ),
        (
            ["2000-01-24_12:00:00", "2000-01-24_18:00:00"],
            {},
            ["2000-01-24 12:00", "2000-01-24 18:00"],
        ),
    ],
)
def test_other_ways_to_write_a_time(raw_file, values, attrs, expected):
    dataset = mz.open_observations(raw_file(time=("record", values, attrs), v=("record", [1.0, 2])))
    assert [stamp.removesuffix(" 00:00") for stamp in stamps(dataset)] == expected
    assert dataset["v"].dims == ("time",)


@pytest.mark.parametrize("steps", [{"step": ("step", [0, 1])}, {"step": ("step", [0, 0])}, {}])
def test_the_user_dates_steps_that_have_no_units_or_no_values(raw_file, steps):
    path = raw_file(v=("step", [1.0, 2]), **steps)
    dataset = mz.open_observations(
        path, units={"step": "days since 2001-02-29"}, calendar="360_day"
    )
    assert stamps(dataset) == ["2001-02-29 00:00", "2001-02-30 00:00"]


def test_a_time_may_be_in_each_files_name(raw_file, tmp_path):
    for name, value in (("r2_20200102_0600.nc", 2.0), ("r2_20200101_1800.nc", 1.0)):
        raw_file(name, v=("x", [value]))
    dataset = mz.open_observations(tmp_path / "*.nc", time="%Y%m%d_%H%M")
    assert stamps(dataset) == ["2020-01-01 18:00", "2020-01-02 06:00"]
    assert dataset["v"].values.tolist() == [[1], [2]]
    with pytest.raises(mz.DataError, match=r"no time to join them along. State `time`"):
        mz.open_observations(tmp_path / "*.nc")


def test_units_that_give_no_dates_are_named(raw_file):
    path = raw_file(time=("time", [0], {"units": "days since the start"}), v=("time", [1.0]))
    with pytest.raises(mz.DataError, match=r"'time' in .*file.nc has units 'days since the start'"):
        mz.open_observations(path)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ([0, 90, 180, 270], [-180, -90, 0, 90]),
        ([0, 90, 180, 270, 360], [-180, -90, 0, 90]),
        ([170, -180, -170], [170, 180, 190]),
        ([0, 10, 350], [-10, 0, 10]),
        ([220, 210, 200], [-160, -150, -140]),
        (np.float32([359.8, 359.9]), [-0.2, -0.1]),
    ],
)
def test_longitudes_ascend_without_a_break(raw_file, stored, expected):
    values = np.round(np.float64(stored), 3) % 360
    dataset = mz.open_observations(raw_file(lon=("lon", stored), v=("lon", values)))
    assert dataset["lon"].values.tolist() == expected
    np.testing.assert_allclose(dataset["v"], np.mod(expected, 360))


def test_axes_take_one_order_and_direction_with_their_bounds(raw_file):
    path = raw_file(
        v=("a b", [[1.0, 2], [3, 4]]),
        longitude=("a", [350.0, 10], {"units": "deg", "bounds": "edges"}),
        edges=("a side", [[340.0, 360], [0, 20]]),
        latitude=("b", np.int16([950, 850]), {"scale_factor": np.float32(0.01)}),
    )
    dataset = mz.open_observations(path)
    assert dataset["v"].dims == ("latitude", "longitude")
    assert dataset["v"].values.tolist() == [[2, 4], [1, 3]]
    assert dataset["latitude"].values.tolist() == [8.5, 9.5]
    assert dataset["edges"].values.tolist() == [[-20, 0], [0, 20]]


def test_a_rotated_grid_gains_true_positions(raw_file):
    pytest.importorskip("pyproj")
    pole = {"grid_north_pole_latitude": 39.25, "grid_north_pole_longitude": -162.0}
    path = raw_file(
        v=("rlat rlon", np.ones((2, 2)), {"grid_mapping": "pole"}),
        rlat=("rlat", [0.0, 1]),
        rlon=("rlon", [0.0, 1]),
        pole=("", 0, {"grid_mapping_name": "rotated_latitude_longitude", **pole}),
    )
    v = mz.open_observations(path, "v")["v"]
    np.testing.assert_allclose([v.lat[:, 0], v.lon[:, 0]], [[50.75, 51.75], [18, 18]])


def test_the_latitude_of_a_jet_is_data(raw_file):
    path = raw_file(jet=("year", [45.0, 47], {"units": "degrees_north"}), year=("year", [1, 2]))
    assert list(mz.open_observations(path)) == ["jet"]


def test_old_and_new_era5_files_join(raw_file, tmp_path):
    raw_file(
        "old.nc",
        time=("time", np.int32([1051896, 1051897]), {"units": "hours since 1900-01-01 00:00:00.0"}),
        expver=("expver", [1, 5]),
        level=("level", [500], {"units": "millibars"}),
        latitude=("latitude", np.float32([50.1, 50])),
        t=(
            "time expver level latitude",
            np.int16([1, 2, -1, -1, -1, -1, 3, 4]).reshape(2, 2, 1, 2),
            {"_FillValue": -1, "add_offset": 270.0, "units": "K"},
        ),
    )
    coords = {
        "valid_time": pd.to_datetime(["2020-01-01 02:00"]),
        "pressure_level": ("pressure_level", [500.0], {"units": "hPa"}),
    }
    coords |= {"latitude": [50.1, 50], "number": 0, "expver": ("valid_time", ["0001"])}
    new = xr.Dataset({"t": (list(coords)[:3], [[[275.0, 276]]], {"units": "K"})}, coords)
    new.to_netcdf(tmp_path / "new.nc")
    dataset = mz.open_observations(tmp_path / "*.nc")
    assert stamps(dataset) == [f"2020-01-01 0{hour}:00" for hour in range(3)]
    assert dataset["t"][:, 0].values.tolist() == [[272, 271], [274, 273], [276, 275]]


def test_groups_are_named_and_inherit_coordinates(tmp_path):
    groups = {name: xr.Dataset({name: ("lat", [1.0, 2])}) for name in ("t", "u")}
    tree = xr.DataTree.from_dict(
        {"/": xr.Dataset(coords={"lat": [5, 0]}), "a": groups["t"], "b/c": groups["u"]}
    )
    tree.to_netcdf(tmp_path / "file.nc")
    with pytest.raises(
        mz.DataError, match=r"groups: a, b/c. State which to read, as in group = 'a'"
    ):
        mz.open_observations(tmp_path / "file.nc")
    assert mz.open_observations(tmp_path / "file.nc", group="b/c")["u"].sel(lat=5) == 1


def test_a_selection_is_all_that_is_read(tmp_path):
    coords = {"time": pd.date_range("2000", periods=36, freq="MS"), "lev": [850, 500]}
    coords |= {"latitude": np.arange(80.0, -81, -10), "longitude": np.arange(0.0, 360, 10)}
    field = xr.DataArray(np.random.default_rng(0).normal(size=(36, 2, 17, 36)), coords, name="v")
    field.to_netcdf(path := tmp_path / "file.nc")
    select = {
        "time": {"from": "2001", "to": "2001-03"},
        "lev": 500,
        "lat": slice(0, 10),
        "lon": slice(170, -170),
    }
    expected = field.sel(lev=500, latitude=[0, 10], longitude=[170, 180, 190])[12:15]
    xr.testing.assert_equal(mz.open_observations(path, select=select, memory=300)["v"], expected)
    with pytest.raises(mz.DataError, match=r"no lev = 700 in the files. They have 500, 850"):
        mz.open_observations(path, select={"lev": 700})
    with pytest.raises(mz.DataError, match=r"no data within .*1990"):
        mz.open_observations(path, select={"time": 1990})


def test_missing_and_repeated_times_are_dropped(tmp_path):
    times = pd.to_datetime(["2000-01-02", None, "2000-01-01", "2000-01-02"])
    xr.DataArray([2.0, 9, 1, 2], {"time": times}, name="v").to_netcdf(tmp_path / "file.nc")
    assert mz.open_observations(tmp_path / "file.nc")["v"].values.tolist() == [1, 2]


def test_a_forecast_runs_along_the_time_for_which_it_is_valid(raw_file):
    hours = {"units": "hours since 2000-01-01"}
    path = raw_file(
        v=("step x", [[1.0], [2]]),
        time=("", 0, hours),
        valid_time=("step", [6, 12], hours),
        XLAT=("step x", [[5.0], [5]]),
        XLONG=("step x", [[7.0], [7]]),
    )
    dataset = mz.open_observations(path)
    assert stamps(dataset) == ["2000-01-01 06:00", "2000-01-01 12:00"]
    assert dataset["v"].dims == ("time", "x") and "time" not in dataset["XLAT"].dims


@pytest.mark.parametrize("west", [0, -180, 140])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("dims", [("time", "lat", "lon"), ("lon", "lat", "time")])
def test_a_large_field_is_flipped_and_rolled_like_a_small_one(tmp_path, west, step, dims):
    lon = (west + np.arange(0, 360 if west <= 0 else 90, 2.0))[::step]
    coords = {"time": np.arange(25), "lat": np.arange(89.0, -90, -2), "lon": lon}
    axes = xr.Dataset(coords=coords)
    field = 1e6 * axes["time"] + 1e3 * axes["lat"] + axes["lon"] % 360
    field.transpose(*dims).to_dataset(name="v").to_netcdf(tmp_path / "large.nc")
    v = mz.open_observations(tmp_path / "large.nc")["v"]
    assert (v == 1e6 * v["time"] + 1e3 * v["lat"] + v["lon"] % 360).all() and v.size == field.size
    assert (v["lat"].diff("lat") == 2).all() and (v["lon"].diff("lon") == 2).all()
