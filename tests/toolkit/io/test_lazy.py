import pickle
import tracemalloc

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import mizzle as mz
from mizzle.io.netcdf import on_disk


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two files that differ in order, direction, longitudes, packing and units."""
    folder, random = tmp_path_factory.mktemp("lazy"), np.random.default_rng(0)
    meanings = {"flag_values": [0, 1], "flag_meanings": "good bad"}
    for name, days in (("a", [4, 0, 2]), ("b", [1, 3])):
        coords = {"time": ("time", days, {"units": "days since 2000-01-01"})}
        coords |= {"lat": [30, 20, 10, 0], "lon": [0, 72, 144, 216, 288]}
        values = random.integers(10, 30, (len(days), 4, 5)).astype(float)
        values[0, 0], values[1, 1, 1] = -99.9, 45
        attrs = {"units": "degC" if name == "a" else "degF", "valid_max": 40.0}
        flags = random.random(values.shape) < 0.2
        variables = {
            "t": (list(coords), values, attrs),
            "t_qc": (list(coords), flags * 1, meanings),
        }
        dataset = xr.Dataset(variables, coords)
        (dataset if name == "a" else dataset.transpose("lon", "time", "lat")).to_netcdf(
            folder / f"{name}.nc"
        )
    return folder / "*.nc"


def indexers(size):
    return (
        st.integers(0, size - 1) | st.slices(size) | st.lists(st.integers(0, size - 1), min_size=1)
    )


@pytest.fixture(scope="module")
def both(files):
    return [mz.open_observations(files, lazy=lazy) for lazy in (False, True)]


@given(indexers(5), indexers(4), indexers(5), st.sampled_from([3, 11, 1000]))
def test_any_slice_is_cleaned_as_the_whole_is(both, time, lat, lon, block):
    eager, lazy = (dataset.isel(time=time, lat=lat, lon=lon) for dataset in both)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(on_disk, "BLOCK_VALUES", block)
        xr.testing.assert_identical(pickle.loads(pickle.dumps(lazy)).load(), eager)


def test_the_same_is_told_and_selected(files, caplog):
    select = {"lat": slice(10, 30), "lon": -72}
    eager, lazy = (mz.open_observations(files, "t", select=select, lazy=x) for x in (False, True))
    assert len(caplog.messages) == 2 and len(set(caplog.messages)) == 1
    xr.testing.assert_identical(lazy, eager)


def test_memory_stays_small_and_a_changed_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(on_disk, "BLOCK_VALUES", 2**15)
    xr.Dataset({"t": (("station", "time"), np.ones((1000, 2000)))}).to_netcdf(tmp_path / "t.nc")
    tracemalloc.start()
    t = mz.open_observations(tmp_path / "t.nc", lazy=True, memory=10**5)["t"]
    assert t.isel(time=7).sum() == 1000 and len(pickle.dumps(t)) < 5000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < t.nbytes / 5
    xr.Dataset({"t": 1}).to_netcdf(tmp_path / "t.nc")
    with pytest.raises(mz.DataError, match=r"t\.nc has changed"):
        t.load()


def test_real_files_read_the_same_lazily(shared_data):
    patterns = ["stations/arm_sgp_network/*E3[12]*", "stations/[9ac]*.*", "netcdf_quirks/[eoptn]*"]
    singles = [path for pattern in patterns[1:] for path in shared_data.glob(pattern)]
    for path in (shared_data / patterns[0], *singles):
        xr.testing.assert_identical(
            mz.open_observations(path, lazy=True), mz.open_observations(path)
        )
