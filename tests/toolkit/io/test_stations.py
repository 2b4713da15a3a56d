import numpy as np
import pytest
from numpy import nan

import mizzle as mz

HOURS = {"units": "hours since 2020-01-01"}
SERIES = {"featureType": "timeSeries"}
STATIONS = {
    "label": ("station", ["b", "a"], {"cf_role": "timeseries_id"}),
    "lat": ("station", [20.0, 10]),
    "lon": ("station", [350.0, 5]),
}


@pytest.mark.parametrize(
    "layout",
    [
        {"time": ("time", [0, 1], HOURS), "t": ("station time", [[3, nan], [1, 2]])},
        {
            "time": ("station obs", [[0, nan], [0, 1]], HOURS),
            "t": ("station obs", [[3, nan], [1, 2]]),
        },
        {
            "time": ("obs", [0, 0, 1], HOURS),
            "t": ("obs", [3, 1, 2]),
            "rows": ("station", [1, 2], {"sample_dimension": "obs"}),
        },
        {
            "time": ("obs", [1, 0, 0], HOURS),
            "t": ("obs", [2, 3, 1]),
            "owner": ("obs", [1, 0, 1], {"instance_dimension": "station"}),
        },
    ],
    ids=["orthogonal", "padded", "contiguous", "indexed"],
)
@pytest.mark.parametrize("variables", [None, "t"])
def test_each_cf_layout_of_stations_gives_the_same_array(raw_file, layout, variables):
    t = mz.open_observations(raw_file(attrs=SERIES, **STATIONS, **layout), variables)["t"]
    assert t.dims == ("time", "station")
    t = t.sel(station=["a", "b"])
    np.testing.assert_array_equal(t, [[1, 3], [2, nan]])
    assert t.lon.values.tolist() == [5, -10]


def test_a_file_for_each_station_and_day(raw_file, tmp_path):
    for index, (name, lat, hour) in enumerate([("E9", 9.0, 24), ("E13", 13.0, 0), ("E9", 9.0, 0)]):
        position = ("time", [lat]) if index else ("", lat)
        raw_file(
            f"{index}.nc",
            {"site_id": "sgp", "facility_id": name},
            time=("time", [hour], HOURS),
            t=("time", [lat + hour]),
            lat=position,
            lon=("", -97.0),
        )
    t = mz.open_observations(tmp_path / "*.nc")["t"]
    assert t.station.values.tolist() == ["E13", "E9"] and t.lat.values.tolist() == [13, 9]
    np.testing.assert_array_equal(t, [[13, 9], [nan, 33]])


def test_files_may_hold_different_stations(raw_file, tmp_path):
    raw_file("1.nc", SERIES, **STATIONS, time=("time", [0], HOURS), t=("time station", [[2.0, 1]]))
    others = STATIONS | {"label": ("station", ["b", "c"], {"cf_role": "timeseries_id"})}
    raw_file("2.nc", SERIES, **others, time=("time", [1], HOURS), t=("time station", [[3.0, 4]]))
    np.testing.assert_array_equal(
        mz.open_observations(tmp_path / "*.nc")["t"], [[1, 2, nan], [nan, 3, 4]]
    )


def test_impossible_and_repeated_reports_are_dropped_and_counted(raw_file, tmp_path, caplog):
    reports = {
        "id": ("report", ["A", "B", "C", "A", "D"]),
        "lat": ("report", [10.0, 20, -9999, 10, 30]),
        "lon": ("report", [-99.0, -790, 0, -99, -80]),
        "T": ("report", [1.0, 2, 3, 4, -9999]),
    }
    for hour in (1, 2):
        raw_file(f"{hour}.nc", time=("report", [f"1995 03 18 0{hour}:00 UTC"] * 5), **reports)
    t = mz.open_observations(tmp_path / "*.nc", "T")["T"]
    assert t.id.values.tolist() == ["A", "D"] * 2 and t.time.dt.hour.values.tolist() == [1, 1, 2, 2]
    np.testing.assert_array_equal(t, [4, nan] * 2)
    for reason in ("with no position", "with an impossible position", "that a later one"):
        assert f"2 reports {reason}" in caplog.text


def test_a_surface_pressure_that_cannot_be_is_masked(raw_file):
    pressures = np.append(np.linspace(990, 1030, 98), [2, 4000])
    path = raw_file(
        time=("n", np.zeros(100), HOURS),
        lat=("n", np.zeros(100)),
        p=("n", pressures, {"units": "mb"}),
    )
    assert mz.open_observations(path)["p"].count() == 98


@pytest.mark.parametrize("where", ["scalar", "attribute"])
def test_a_file_for_each_level_or_member(raw_file, tmp_path, where):
    for label in (850, 500):
        level = {"level": ("", label)} if where == "scalar" else {}
        attrs = {"variant_label": f"r{label}"} if where == "attribute" else {}
        raw_file(
            f"{label}.nc", attrs, time=("time", [0], HOURS), t=("time x", [[label + 0.5]]), **level
        )
    t = mz.open_observations(tmp_path / "*.nc")["t"]
    assert t.dims == ("time", "level" if where == "scalar" else "member", "x")
    assert t.values.ravel().tolist() == [500.5, 850.5]


def test_an_impossible_position_is_not_wrapped_round(raw_file):
    stations = STATIONS | {"lon": ("station", [-790.0, 5])}
    path = raw_file(**stations, time=("time", [0], HOURS), t=("time station", [[2.0, 1]]))
    np.testing.assert_array_equal(mz.open_observations(path).lon, [nan, 5])
