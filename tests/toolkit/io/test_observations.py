import subprocess
import sys

import netCDF4
import numpy as np
import pytest
import xarray as xr

import mizzle as mz


def frame(minute, x=(0.0, 1.0), units="mm"):
    time = np.datetime64("2020-01-01") + np.timedelta64(minute, "m")
    return xr.Dataset(
        {
            "rain": ("x", np.full(len(x), minute + 0.25), {"units": units}),
            "start_time": time - np.timedelta64(5, "m"),
            "valid_time": ((), time, {"standard_name": "time"}),
        },
        {"x": list(x)},
    )


def write(folder, **datasets):
    for name, dataset in datasets.items():
        dataset.to_netcdf(folder / f"{name}.nc")
    return folder / "*.nc"


def test_files_with_a_scalar_time_are_joined_in_order_of_time(tmp_path):
    dataset = mz.open_observations(write(tmp_path, a=frame(20), b=frame(0), c=frame(5)))
    assert dataset["rain"].dims == ("time", "x")
    assert dataset["rain"][:, 0].values.tolist() == [0.25, 5.25, 20.25]
    assert mz.open_observations(
        [tmp_path / "c.nc", tmp_path / "a.nc", tmp_path / "b.nc"]
    ).identical(dataset)


def test_files_with_one_variable_each_are_merged(tmp_path):
    pattern = write(
        tmp_path,
        a=frame(0),
        b=frame(5),
        c=frame(0).rename(rain="snow"),
        d=frame(5).rename(rain="snow"),
    )
    dataset = mz.open_observations(pattern)
    assert dataset["rain"].shape == (2, 2) and (dataset["rain"] == dataset["snow"]).all()


def test_files_packed_differently_keep_their_values(tmp_path):
    for minute, scale in ((0, 0.25), (9000, 0.5)):
        encoding = {
            "dtype": "int16",
            "scale_factor": scale,
            "add_offset": minute + 0.25,
            "_FillValue": -1,
        }
        frame(minute).to_netcdf(tmp_path / f"{minute}.nc", encoding={"rain": encoding})
    dataset = mz.open_observations(tmp_path / "*.nc")
    dataset.to_netcdf(tmp_path / "joined")
    assert xr.load_dataset(tmp_path / "joined")["rain"][:, 0].values.tolist() == [0.25, 9000.25]


@pytest.mark.parametrize(
    "limits", [np.int16([0, 100]), np.float32([200, 250])], ids=["packed", "unpacked"]
)
def test_unwritten_and_invalid_values_are_masked_and_counted(tmp_path, caplog, limits):
    with netCDF4.Dataset(tmp_path / "t.nc", "w") as file:
        file.createDimension("x", 3)
        variable = file.createVariable("t", "i2", "x")
        variable[:2] = [50, 7999]
        variable.setncatts({"scale_factor": 0.5, "add_offset": 200.0, "valid_range": limits})
    np.testing.assert_array_equal(
        mz.open_observations(tmp_path / "t.nc")["t"], [225, np.nan, np.nan]
    )
    assert "2 values of 't'" in caplog.text


def test_units_can_be_stated_and_variables_chosen(tmp_path):
    dataset = mz.open_observations(write(tmp_path, a=frame(0)), "rain", units={"x": "km"})
    assert list(dataset) == ["rain"] and dataset["x"].attrs["units"] == "km"


def test_a_name_with_brackets_is_a_file_not_a_pattern(tmp_path):
    frame(0).to_netcdf(tmp_path / "rain[1].nc")
    assert "rain" in mz.open_observations(tmp_path / "rain[1].nc")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (frame(5, x=(0.0, 2.0)), "b.nc is on another grid.*'x' differs"),
        (frame(5, x=(0.0, 1.0, 2.0)), "b.nc is on another grid.*3 points"),
        (frame(0), "a.nc and .*b.nc both hold the time"),
        (frame(5, units="K"), "'mm' in .*a.nc, but in 'K' in .*b.nc"),
    ],
)
def test_files_that_do_not_belong_together_are_named(tmp_path, other, message):
    with pytest.raises(mz.DataError, match=message):
        mz.open_observations(write(tmp_path, a=frame(0), b=other))


def test_bad_paths_and_names_are_named(tmp_path):
    write(tmp_path, a=frame(0))
    (tmp_path / "cut.nc").write_bytes((tmp_path / "a.nc").read_bytes()[:2000])
    for arguments, message in (
        ((tmp_path / "absent.nc",), "no file .*absent.nc"),
        ((tmp_path / "*.cdf",), r"No file matches .*\*.cdf"),
        ((tmp_path,), "is a folder"),
        ((tmp_path / "cut.nc",), "Cannot read .*cut.nc"),
        ((tmp_path / "a.nc", "rian"), "no variable 'rian'.*Did you mean 'rain'"),
    ):
        with pytest.raises(mz.DataError, match=message):
            mz.open_observations(*arguments)


def test_one_file_for_each_forecast_step(tmp_path):
    steps = {
        f"step{minute}": frame(minute)
        .set_coords("valid_time")
        .assign_coords(time=np.datetime64("2020-01-01"), step=((), minute, {"units": "minutes"}))
        for minute in (0, 5)
    }
    assert mz.open_observations(write(tmp_path, **steps))["rain"].dims == ("time", "x")


def test_files_in_other_units_and_axis_directions_join(tmp_path):
    other = frame(5, units="m").isel(x=[1, 0])
    other["rain"][:] = [0.002, 0.001]
    rain = mz.open_observations(write(tmp_path, a=frame(0), b=other))["rain"]
    assert rain.units == "mm" and rain[1].values.tolist() == [1, 2]


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "NETCDF4"])
@pytest.mark.parametrize("records", [None, 50])
def test_a_file_that_is_cut_short_anywhere_is_named(tmp_path, kind, records):
    with netCDF4.Dataset(tmp_path / "whole.nc", "w", format=kind) as file:
        file.title = "odd"
        file.createDimension("n", records)
        for name, dtype in (("a", "i2"), ("b", "f8")):
            file.createVariable(name, dtype, "n")[:] = np.arange(50)
    whole = (tmp_path / "whole.nc").read_bytes()
    assert mz.open_observations(tmp_path / "whole.nc")["b"][-1] == 49
    for length in (5, 40, len(whole) // 2, len(whole) - 1):
        (tmp_path / "cut.nc").write_bytes(whole[:length])
        with pytest.raises(mz.DataError, match=r"cut\.nc.*truncated"):
            mz.open_observations(tmp_path / "cut.nc")


@pytest.mark.parametrize(
    ("start", "message"),
    [(b"GRIB", "It is GRIB"), (b"<html>", "web page"), (b"hello", "not netCDF"), (b"", "empty")],
)
def test_a_file_that_is_not_netcdf_is_named(tmp_path, start, message):
    (tmp_path / "file.nc").write_bytes(start * 100)
    with pytest.raises(mz.DataError, match=rf"file\.nc.*{message}"):
        mz.open_observations(tmp_path / "file.nc")


def test_too_much_is_refused_from_the_headers_alone(tmp_path):
    for name in "ab":
        with netCDF4.Dataset(tmp_path / f"{name}.nc", "w") as file:
            file.createDimension("n", 2**18)
            file.createDimension("m", 2**18)
            file.createVariable("huge", "f4", ("n", "m"), chunksizes=(64, 64))
            file.createVariable("small", "f4", "n")
    with pytest.raises(mz.DataError, match=r"a\.nc and 1 more would take 512 GiB.*`variables`"):
        mz.open_observations(tmp_path / "*.nc")
    assert mz.open_observations(tmp_path / "a.nc", "small").nbytes == 2**20


def test_reading_does_not_import_torch(tmp_path):
    code = (
        "import sys, mizzle; mizzle.open_observations(sys.argv[1]); print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, write(tmp_path, a=frame(0))]
    assert subprocess.check_output(command, text=True) == "False\n"
