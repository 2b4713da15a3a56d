"""Readers."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import mizzle as mz
from cases import Job, beside, case, near

PACKED = {"dtype": "int16", "scale_factor": 0.002, "add_offset": 281.0, "_FillValue": -32767}


def globe(rng, times, freq="6h", rows=37):
    """Temperatures as an archive holds them: from the north, and east from Greenwich."""
    coords = {
        "time": xr.date_range("1973", periods=times, freq=freq),
        "lat": ("lat", 90 - (np.arange(rows) + 0.5) * 180 / rows, {"units": "degrees_north"}),
        "lon": ("lon", np.arange(2 * rows) * 180 / rows, {"units": "degrees_east"}),
    }
    values = rng.uniform(240, 320, (times, rows, 2 * rows))
    return xr.DataArray(values, coords, ("time", "lat", "lon"), "t", {"units": "K"})


def opening(files, expected, peer, function, **options):
    """The job of opening temperatures whose mean at each time is `expected`."""

    def check(data):
        if isinstance(data, str):
            assert f"{len(expected):,}" in data or str(len(expected)) in data, data
        else:
            near(data["t"].mean(set(data["t"].dims) - {"time"}), expected, 0.01)

    return Job(
        lambda: mz.open_observations(files, **options),
        check,
        None if options else f"inspect {shlex.quote(files)}",
        str,
        {peer: beside(function, lambda _, theirs: check(theirs))},
    )


@case("one netCDF file", 733, "{} times of 37 by 74", encoding={"dtype": "float32"})
@case("one packed file", 919, "{} times of 37 by 74", encoding=PACKED)
@case("one compressed file", 211, "{} times of 37 by 74", encoding=PACKED | {"zlib": True})
def one_file(size, rng, encoding):
    field = globe(rng, size)
    field.to_netcdf("t.nc", encoding={"t": encoding})
    return opening("t.nc", field.mean(["lat", "lon"]), "xarray", lambda: xr.load_dataset("t.nc"))


@case("one place of a file", 733, "{} times of 37 by 74")
def one_place(size, rng):
    field = globe(rng, size)
    field.to_netcdf("t.nc", encoding={"t": PACKED})
    place = {"lat": float(field["lat"][9]), "lon": float(field["lon"][11])}

    def plain():
        with xr.open_dataset("t.nc") as data:
            return data.sel(place).load()

    return opening("t.nc", field.sel(place), "xarray", plain, select=place)


@case("many files", 29, "{} files of 37 by 74")
def many_files(size, rng):
    field = globe(rng, size)
    for index in range(size):
        field[index : index + 1].to_netcdf(f"t{index:04}.nc", encoding={"t": PACKED})

    def quickest():
        options = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}
        options |= {"combine": "nested", "concat_dim": "time", "join": "override"}
        with xr.open_mfdataset(sorted(Path().glob("t*.nc")), **options) as data:
            return data.load(scheduler="synchronous")

    return opening("t*.nc", field.mean(["lat", "lon"]), "xarray", quickest)


def station_table(rows, rng):
    days, names = rows // 43, [f"gauge {index}" for index in range(43)]
    index = pd.MultiIndex.from_product(
        [pd.date_range("1957", periods=days), names], names=["time", "station"]
    )
    columns = {"t": rng.normal(11, 7, len(index)), "rain": rng.exponential(2, len(index))}
    table = pd.DataFrame(columns, index).round(2)
    table.to_csv("stations.csv")
    return table


@case("read_table", 30100, "{} rows")
def table(size, rng):
    expected = station_table(size, rng).reset_index()

    def check(found):
        near(found[["t", "rain"]], expected[["t", "rain"]], 1e-9)
        assert (found["time"] == expected["time"]).all()

    peer = beside(lambda: pd.read_csv("stations.csv", parse_dates=["time"]), lambda _, x: check(x))
    return Job(lambda: mz.read_table("stations.csv"), check, peers={"pandas": peer})


@case("a table of stations", 30100, "{} rows")
def stations(size, rng):
    def plain():
        options = {"parse_dates": ["time"], "index_col": ["time", "station"]}
        return pd.read_csv("stations.csv", **options).to_xarray()

    expected = station_table(size, rng)["t"].groupby("time").mean()
    return opening("stations.csv", expected, "pandas", plain)
