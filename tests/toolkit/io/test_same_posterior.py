"""One field, however it is written, gives one posterior."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import mizzle as mz
from mizzle import dist

TIMES = pd.date_range("2000-11-01", periods=3, freq="MS")
LAT, LON = np.array([-10.1, 0.3, 10.7]), np.array([-170.3, -50.3, 69.7, 129.7])
RANDOM = np.random.default_rng(0)
PATTERN = RANDOM.normal(size=(3, 3, 4))
# In steps of 0.01 mm a day, which every encoding below holds exactly.
RAIN = np.round(8 + 2 * PATTERN + RANDOM.normal(size=PATTERN.shape), 2)
GAPS = RANDOM.random(PATTERN.shape) < 0.15
DAY = 86400
UNITS = {"mm/day": 1, "kg m-2 s-1": 1 / DAY, "m of water equivalent/day": 1e-3, "mm hr-1": 1 / 24}


def model():
    gain = mz.sample("gain", dist.Normal(0.0, 5.0))
    expected = (8 + gain * mz.data(PATTERN)) / DAY
    dims = {"time": TIMES, "lat": LAT, "lon": LON}
    mz.sample("pr", dist.Normal(expected, 1 / DAY), dims=dims, units="kg m-2 s-1")


def exact_posterior():
    precision = 1 / 25 + (PATTERN[~GAPS] ** 2).sum()
    return (PATTERN * (RAIN - 8))[~GAPS].sum() / precision, precision**-0.5


def check(observations):
    """The log density is a parabola, so three points give the whole posterior."""
    conditioned = mz.condition(model, observations[["pr"]])
    traces = [mz.trace(conditioned, {"gain": gain}) for gain in (-1.0, 0.0, 1.0)]
    low, middle, high = (sum(float(site.log_prob.sum()) for site in t.values()) for t in traces)
    precision = 2 * middle - low - high
    found = (high - low) / 2 / precision, precision**-0.5
    np.testing.assert_allclose(found, exact_posterior(), rtol=1e-6)
    return conditioned


def time_axis(kind):
    if kind in ("standard", "noleap", "360_day", "julian"):
        return [15, 45.5, 75], {"units": "days since 2000-11-01", "calendar": kind}
    return {
        "months": ([10, 11, 12], {"units": "months since 2000-1-1"}),
        "digits": ([200011, 200012, 200101], {"units": "YYYYMM"}),
        "seconds": (
            TIMES.values.astype("M8[s]").astype(int),
            {"units": "seconds since 1970-01-01"},
        ),
    }[kind]


ENCODINGS = st.fixed_dictionaries(
    {
        "units": st.sampled_from(list(UNITS)),
        "gaps": st.sampled_from(["nan", "fill", "default", "range", "flag", "sentinel"]),
        "storage": st.sampled_from(["f8", "f4", "packed"]),
        "time": st.sampled_from(
            ["standard", "noleap", "360_day", "julian", "months", "digits", "seconds"]
        ),
        "names": st.sampled_from([("time", "lat", "lon"), ("valid_time", "latitude", "longitude")]),
        "order": st.permutations([0, 1, 2]),
        "flip": st.lists(st.sampled_from([0, 1, 2]), unique=True),
        "east": st.booleans(),
        "axes": st.sampled_from(["f8", "f4"]),
        "files": st.none() | st.permutations([0, 1, 2]),
        "format": st.sampled_from(["NETCDF4", "NETCDF3_64BIT"]),
    }
)


def encode(how):
    factor, names = UNITS[how["units"]], how["names"]
    packed = how["storage"] == "packed"
    stored = np.round(100 * RAIN) if packed else RAIN * factor
    attrs = {"units": how["units"]} | ({"scale_factor": factor / 100} if packed else {})
    dtype = np.dtype("i2" if packed else how["storage"])
    extra = {}
    code = {"fill": 777, "range": 7999, "flag": 5, "sentinel": -9999}.get(how["gaps"])
    if how["gaps"] == "default" or (how["gaps"] == "nan" and packed):
        code = -32767 if packed else 9.969209968386869e36
    elif how["gaps"] == "fill":
        attrs["missing_value"] = dtype.type(code)
    elif how["gaps"] == "range":
        attrs["valid_range"] = (
            dtype.type([0, 3000]) if packed and how["east"] else [0, 30.0 * factor]
        )
    elif how["gaps"] == "flag":
        meanings = {"flag_values": np.int8([0, 1]), "flag_meanings": "good bad"}
        extra, attrs["ancillary_variables"] = {"q": (names, GAPS.astype("i1"), meanings)}, "q"
    values = np.where(GAPS, np.nan if code is None else code, stored).astype(dtype)
    axes = [
        time_axis(how["time"]),
        (LAT.astype(how["axes"]),),
        ((LON % 360 if how["east"] else LON).astype(how["axes"]),),
    ]
    coords = {name: (name, *axis) for name, axis in zip(names, axes, strict=True)}
    dataset = xr.Dataset({"pr": (names, values, attrs), **extra}, coords).sortby(names[2])
    dataset = dataset.isel({names[axis]: slice(None, None, -1) for axis in how["flip"]})
    return dataset.transpose(*(names[axis] for axis in how["order"]))


@settings(max_examples=60)
@given(ENCODINGS)
def test_every_netcdf_encoding(tmp_path_factory, how):
    dataset, folder = encode(how), tmp_path_factory.mktemp("encoded")
    parts = (
        [dataset.isel({how["names"][0]: i}) for i in how["files"]] if how["files"] else [dataset]
    )
    for index, part in enumerate(parts):
        plain = {name: {"_FillValue": None} for name in part.variables}
        part.to_netcdf(folder / f"{index}.nc", format=how["format"], encoding=plain)
    check(mz.open_observations(folder / "*.nc"))


@given(
    st.sampled_from(list(UNITS)),
    st.sampled_from([(",", "."), (";", ","), ("\t", ".")]),
    st.sampled_from(["%Y-%m", "%d.%m.%Y", "%b %Y", "%Y%m%d", "15/%m/%Y"]),
    st.sampled_from(["", "n/a", "-9999"]),
    st.sampled_from(["", "\ufeff", "Rain at some places\n\n"]),
    st.integers(0, 9),
)
def test_every_table(tmp_path_factory, units, marks, date_format, gap, top, seed):
    coords = {"Date": TIMES.strftime(date_format), "LAT": LAT, "Longitude": LON % 360}
    array = xr.DataArray(np.where(GAPS, np.nan, RAIN * UNITS[units]), coords)
    table = array.to_dataframe(f"PR ({units})").sample(frac=1, random_state=seed)
    path = tmp_path_factory.mktemp("encoded") / "rain.csv"
    path.write_text(top + table.to_csv(sep=marks[0], decimal=marks[1], na_rep=gap), "utf-8")
    check(mz.open_observations(path, "pr"))


def test_a_fit_finds_that_posterior_from_a_dataset_opened_plainly():
    coords = {"time": TIMES + pd.Timedelta("14D"), "latitude": LAT.astype("f4"), "lon": LON % 360}
    array = xr.DataArray(np.where(GAPS, np.nan, RAIN), coords, attrs={"units": "mm/day"})
    conditioned = check(array[:, ::-1].expand_dims(height=[2.0]).to_dataset(name="pr"))
    gain = mz.infer(conditioned, "laplace", seed=0, progress=False).posterior["gain"]
    np.testing.assert_allclose([gain.mean(), gain.std()], exact_posterior(), rtol=0.05)


def observed(array, dims, units=None):
    def site():
        mz.sample("y", dist.Normal(0.0, 1.0), obs=array, dims=dims, units=units)

    return mz.trace(site)["y"].value.tolist()


def test_temperatures_take_an_offset_and_their_anomalies_do_not():
    array = xr.DataArray([1.0], dims="n", attrs={"units": "degC"})
    assert observed(array, "n", "K") == [274.15]
    assert observed(array.assign_attrs(long_name="Temperature anomaly"), "n", "K") == pytest.approx(
        [1]
    )


def test_coordinates_are_converted_to_the_models_units():
    array = xr.DataArray([1.0, 2], {"x": ("x", [1.0, 0], {"units": "km"})})
    for attrs in ({"units": "m"}, {}):
        assert observed(array, {"x": xr.DataArray([0.0, 1000], attrs=attrs)}) == [2, 1]
    array = xr.DataArray([1.0, 2], {"plev": ("plev", [85000, 50000], {"units": "Pa"})})
    assert observed(array, {"level": xr.DataArray([500, 850], attrs={"units": "mb"})}) == [2, 1]


@pytest.mark.parametrize(
    "labels",
    [
        {"time": xr.date_range("2000-12-16", periods=2, freq="360D", calendar="360_day")},
        {"time": pd.to_datetime(["2000-07-01", "2001-07-01"])},
        {"time": [2000.5, 2001.5]},
    ],
)
def test_yearly_values_match_year_by_year(labels):
    array = xr.DataArray([1.0, 2], labels)
    np.testing.assert_array_equal(observed(array, {"year": [1999, 2000, 2001]}), [np.nan, 1, 2])


def test_times_that_only_seem_to_match_are_refused():
    months = xr.DataArray(np.ones(24), {"time": pd.date_range("2000", periods=24, freq="MS")})
    with pytest.raises(mz.DataError, match="one value a month, but the model has one value a year"):
        observed(months, {"year": [2000, 2001]})
    with pytest.raises(mz.DataError, match="time_mean"):
        observed(months[::12].assign_attrs(cell_methods="time: mean"), {"time": months.time})
    days = pd.date_range("2000", periods=3)
    with pytest.raises(mz.DataError, match="do not overlap"):
        observed(xr.DataArray(np.ones(3), {"time": days + pd.Timedelta("12h")}), {"time": days})
