import pickle
import subprocess
import sys

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import example, given
from hypothesis import strategies as st

import mizzle as mz
from mizzle.io.storage import append_group
from mizzle.models import Lorenz63, one_cloud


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


CLOCKS = [("time", [0.0, 1 / 12], {"units": units}) for units in ("s", "hours", "year")]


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
    assert plain["time"].dtype.kind in "MO"


def test_a_time_without_units_stays_numbers_in_plain_xarray(tmp_path):
    run = mz.simulate(Lorenz63(), [3, 3.05, 3.1], seed=0)
    mz.save(run, tmp_path / "run.nc")
    plain = xr.load_dataset(tmp_path / "run.nc")
    assert plain["time"].values.tolist() == [3, 3.05, 3.1]
    xr.testing.assert_allclose(mz.simulate(Lorenz63(), plain["time"], plain.isel(time=0)), run)


@given(st.lists(st.text(st.characters(codec="utf-8")), min_size=4, max_size=4, unique=True))
@example(["flux W/m2", "flux_W_per_m2", "% cover ", "station name"])
@example(["é" * 200, "e\u0301", "", "a/b"])
def test_any_names_survive_saving(tmp_path_factory, names):
    one, other, dim, label = names
    dataset = xr.Dataset({one: ([dim], [1.0, 2]), other: ([dim], [3, 4])}, {label: ([dim], [5, 6])})
    mz.save(dataset, path := tmp_path_factory.mktemp("names") / "data.nc")
    xr.testing.assert_identical(mz.load(path).drop_attrs(deep=False), dataset)


def test_attributes_that_netcdf_cannot_hold_survive_saving(tmp_path):
    attrs = {"checked": True, "by": {"name": "a", "runs": [1, 2]}, "W/m2": 1.5, "tags": ["a", 1]}
    mz.save(xr.Dataset({"t": ((), 1.0, attrs)}, attrs=attrs), tmp_path / "data.nc")
    loaded = mz.load(tmp_path / "data.nc")
    assert loaded["t"].attrs == attrs and all(loaded.attrs[key] == attrs[key] for key in attrs)


def test_a_table_is_saved_as_it_was_read(text_file, tmp_path):
    path = text_file("year,site name,rain mm/day,% cover,note\n1,a,1,2,x\n2,a,3,4,\n1,b,5,6,y")
    for dataset in (mz.open_observations(path), mz.read_table(path).fillna("").to_xarray()):
        mz.save(dataset, tmp_path / "table.nc")
        xr.testing.assert_equal(mz.load(tmp_path / "table.nc"), dataset)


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


def test_every_kind_of_value_comes_back_in_every_group(tmp_path):
    values = {
        "flag": [True, False],
        "lead": np.array([1, 2], "timedelta64[h]").astype("timedelta64[ns]"),
        "text": ["é", "two words"],
        "count": np.array([1, 2], np.int16),
        "gap": np.array([np.nan, 1], np.float32),
    }
    own = xr.Dataset({name: ("site", value) for name, value in values.items()})
    root = xr.Dataset(coords={"site": ["a", "b"], "height": ("site", [1.0, 2])})
    tree = xr.DataTree.from_dict({"/": root, "a": own, "a/b": own.chunk()})
    mz.save(tree, tmp_path / "tree.nc")
    for lazily in (False, True):
        with mz.load(tmp_path / "tree.nc", lazily=lazily) as loaded:
            xr.testing.assert_equal(pickle.loads(pickle.dumps(loaded)), tree)
            assert all(loaded["a"][name].dtype == own[name].dtype for name in ("flag", "count"))
