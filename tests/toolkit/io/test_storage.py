import subprocess
import sys

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mizzle as mz
from mizzle.io.storage import append_group
from mizzle.models import one_cloud


@pytest.fixture(scope="module")
def fit():
    return mz.infer(mz.condition(one_cloud, {"position": 30.0}), "hmc", seed=0, progress=False)


def test_a_result_is_plain_netcdf_with_its_provenance(fit, tmp_path):
    mz.save(fit, tmp_path / "new folder" / "fit.nc")
    with netCDF4.Dataset(tmp_path / "new folder" / "fit.nc") as file:
        assert (file.mizzle_format, file.seed, file.mizzle_version) == (1, 0, mz.__version__)
        assert "chains" in file.settings and file["posterior/speed"].units == "m s-1"
    assert "mizzle_format" not in fit.attrs


def test_a_dataset_comes_back_as_one_without_its_packing(tmp_path):
    dataset = xr.Dataset({"t": ("x", [0.123456, 1e6])}, {"x": ["a", "b"]})
    dataset["t"].encoding = {"dtype": "int16", "scale_factor": 0.1}
    mz.save(dataset, tmp_path / "data.nc")
    xr.testing.assert_equal(mz.load(tmp_path / "data.nc"), dataset)


def test_a_failed_save_leaves_the_old_file_and_no_litter(fit, tmp_path):
    mz.save(fit, tmp_path / "fit.nc")
    with pytest.raises(mz.DataError, match="Cannot write"):
        mz.save(xr.Dataset({"bad": ("x", np.array([object(), object()]))}), tmp_path / "fit.nc")
    assert [path.name for path in tmp_path.iterdir()] == ["fit.nc"]
    assert mz.load(tmp_path / "fit.nc").identical(fit)


def test_a_file_that_another_process_has_open_is_replaced(fit, tmp_path):
    path = tmp_path / "fit.nc"
    mz.save(xr.Dataset({"old": 7}), path)
    code = "import sys, netCDF4; f = netCDF4.Dataset(sys.argv[1]); print(flush=True)"
    code += "; input(); print(f['old'][...])"
    with subprocess.Popen(
        [sys.executable, "-c", code, path], stdin=-1, stdout=-1, text=True
    ) as reader:
        reader.stdout.readline()
        mz.save(fit, path)
        assert reader.communicate("\n")[0].strip() == "7"
    assert mz.load(path).identical(fit)


def test_saving_follows_a_link_and_keeps_permissions(fit, tmp_path):
    (tmp_path / "real.nc").touch(0o600)
    (tmp_path / "link.nc").symlink_to("real.nc")
    mz.save(fit, tmp_path / "link.nc")
    assert (tmp_path / "link.nc").is_symlink() and (
        tmp_path / "real.nc"
    ).stat().st_mode & 0o777 == 0o600


def test_files_that_cannot_be_loaded_are_named(tmp_path):
    xr.Dataset(attrs={"mizzle_format": 99}).to_netcdf(tmp_path / "future.nc")
    (tmp_path / "text.nc").write_text("hello")
    for name, message in (
        ("future", "version 99"),
        ("text", "Cannot read .*text.nc"),
        ("absent", "no file"),
    ):
        with pytest.raises(mz.DataError, match=message):
            mz.load(tmp_path / f"{name}.nc")


@pytest.mark.parametrize(
    "labels",
    [
        xr.DataArray([0, 1], attrs={"units": "months since 1900-01-01", "comment": None}),
        pd.date_range("2020-01-01", periods=2, tz="Australia/Melbourne"),
        pd.period_range("2020-01", periods=2, freq="M"),
        pd.interval_range(0, 2),
        xr.date_range("2020-02-29", periods=2, calendar="360_day"),
    ],
)
def test_any_labels_and_units_survive_saving(labels, tmp_path):
    def model():
        mz.sample(
            "onset", mz.dist.Normal(0, 1), dims={"when": labels}, units="days since 2000-01-01"
        )

    result = mz.predict(model, draws=5)
    mz.save(result, tmp_path / "prior.nc")
    assert mz.load(tmp_path / "prior.nc").identical(result)


def labelled_field(time):
    coords = {"time": time, "site": ["a", "b"], "y": ("y", [0.0, 1], {"units": "km"})}
    values = np.arange(8.0).reshape(2, 2, 2)
    return xr.Dataset({"t": (list(coords), values, {"units": "C", "grid_mapping": "gone"})}, coords)


CLOCKS = [("time", [0.0, 1 / 12], {"units": units}) for units in ("s", "hours", "year", "1")]


@pytest.mark.parametrize("time", [*CLOCKS, pd.date_range("2000", periods=2)])
def test_what_cf_needs_is_on_disk_and_only_there(time, tmp_path):
    dataset = labelled_field(time)
    mz.save(dataset, path := tmp_path / "data.nc")
    assert dataset.identical(labelled_field(time))
    for lazily in (False, True):
        with mz.load(path, lazily=lazily) as loaded:
            xr.testing.assert_identical(loaded.drop_attrs(deep=False), dataset)
    xr.testing.assert_equal(mz.open_observations(path)["t"], dataset["t"])
    plain = xr.load_dataset(path)
    assert plain.Conventions == "CF-1.11" and plain["t"].units == "degC"
    assert "grid_mapping" not in plain["t"].attrs and plain["site"].values.tolist() == ["a", "b"]
    assert plain["time"].dtype.kind in "MO" or plain["time"].units == "1"


def test_a_group_can_be_added_in_place(tmp_path):
    mz.save(xr.DataTree.from_dict({"a": labelled_field(CLOCKS[0])}), path := tmp_path / "data.nc")
    append_group(path, "b", labelled_field(CLOCKS[0]))
    tree = mz.load(path)
    assert tree["a"].to_dataset().identical(tree["b"].to_dataset())


def test_a_time_and_its_bounds_count_from_one_date(tmp_path):
    edges = pd.date_range("2000", periods=3, freq="MS").values
    coords = {
        "time": ("time", edges[1:], {"bounds": "edges"}),
        "edges": (("time", "side"), [edges[:2], edges[1:]]),
    }
    mz.save(dataset := xr.Dataset(coords=coords), tmp_path / "data.nc")
    with netCDF4.Dataset(tmp_path / "data.nc") as file:
        assert (file["time"][:] == file["edges"][:, 1]).all()
    xr.testing.assert_identical(mz.load(tmp_path / "data.nc").drop_attrs(deep=False), dataset)
