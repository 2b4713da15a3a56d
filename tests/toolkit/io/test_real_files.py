"""Public files that plain xarray misreads, with their right answers."""

import numpy as np
import pytest
import xarray as xr

import mizzle as mz
from mizzle import dist


@pytest.fixture
def read(shared_data):
    return lambda pattern, **options: mz.open_observations(shared_data / pattern, **options)


def as_observed(array, units="K", dims=None):
    def model():
        mz.sample("y", dist.Normal(0.0, 1.0), obs=array, dims=dims, units=units)

    return mz.trace(model)["y"].value.numpy()


def test_every_file_opens_and_saves_without_a_change(shared_data, tmp_path):
    for path in shared_data.glob("*/*"):
        if path.suffix in (".nc", ".cdf"):
            dataset = mz.open_observations(path)
            mz.save(dataset, tmp_path / "saved.nc")
            xr.testing.assert_equal(mz.load(tmp_path / "saved.nc"), dataset)


def test_a_rain_code_is_no_rain(read):
    assert read("stations/gucmet*")["tbrg_precip_total_corr"].sum() == 0


def test_surface_reports(read):
    reports = read("stations/95031800_sao.cdf")
    assert reports.sizes["report"] == 1225 and abs(reports.lon).max() < 180
    assert reports["SST"].count() == 0 and reports["TD"].max() < 100 and reports["DIR"].max() == 360
    assert reports.time.min() > np.datetime64("1995-03-17T23:00")


def test_stations(read):
    network = read("stations/arm_sgp_network/*")
    assert network["temp_mean"].sizes == {"time": 6, "station": 13} and network.lat.size == 13
    assert read("stations/ahccd*").time.dt.calendar == "noleap"
    assert read("stations/cf_dsg*")["pr"].sizes == {"time": 20, "station": 10}


def test_valid_ranges(read, caplog):
    assert read("netcdf_quirks/twpvisst*")["ir_temperature"].mean() == pytest.approx(293, abs=0.5)
    assert read("netcdf_quirks/pre.8912*")["pre"].dims == ("time", "ycoord", "xcoord")
    assert "53 values of 'pre'" in caplog.text


def test_longitudes_from_0_to_358(read):
    sst = read("netcdf_quirks/oisst*")["sst"]
    assert sst.sel(lat=0, lon=-150, method="nearest").item() == pytest.approx(26.5, abs=0.05)
    assert as_observed(sst, "degC", {"lat": [1], "lon": [210]}) == pytest.approx(26.5, abs=0.05)


def test_era5(read, shared_data):
    old = read("netcdf_quirks/era5_1995*", units={"t2m_C": "degC"})
    np.testing.assert_allclose(as_observed(old["t2m_C"]), old["t2m"], atol=1e-3)
    assert read("netcdf_quirks/era5_new*")["u10"].dims == old["u10"].dims
    files = sorted(shared_data.glob("netcdf_quirks/2t_era5*"))
    for joined, file in zip(read("netcdf_quirks/2t_era5*")["t2m"], files, strict=True):
        np.testing.assert_array_equal(joined, xr.load_dataset(file)["t2m"][0, ::-1])


def test_two_calendars_match_year_by_year(read):
    ours, theirs = (read(f"netcdf_quirks/tas_mod{n}*")["tas"] for n in (2, 3))
    np.testing.assert_array_equal(as_observed(theirs, dims={"time": ours.time}), theirs.squeeze())


def test_months_and_units(read):
    heights = read("netcdf_quirks/hgt.nc")
    assert heights.time[-1] == np.datetime64("1977-02-01")
    assert 5 < as_observed(heights["HGT"], "km").mean() < 6
    boulder = read("netcdf_quirks/Boulder*")
    assert boulder.time[-1] == np.datetime64("2014-12-01")
    with pytest.raises(mz.DataError, match="'farenheit' is not a known unit"):
        as_observed(boulder["temp"])
    assert as_observed(read("netcdf_quirks/sgpsonde*")["tdry"])[0] == pytest.approx(269.85)


def test_a_rotated_pole_and_groups(read):
    assert read("netcdf_quirks/tas_rotated*").lat[0, 0] == pytest.approx(21.988, abs=1e-3)
    assert "U" in read("netcdf_quirks/nc4uvt.nc", group="grp1")


def test_a_storm_with_no_units_or_times(read):
    storm = read(
        "storm1996/*", units={"timestep": "hours since 1996-01-05", "u": "m/s", "v": "m/s"}
    )
    assert storm["u"].sizes == storm["v"].sizes == {"time": 64, "lat": 33, "lon": 36}
    assert storm.time[-1] == np.datetime64("1996-01-20T18") and storm["u"].min() > -100
