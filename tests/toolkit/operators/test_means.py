import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import mizzle as mz
from mizzle.operators import anomalies, area_mean, regrid, time_mean, to_observations


def globe(rows, columns, west=0.0):
    lat = (np.arange(rows) + 0.5) * 180 / rows - 90
    lon = west + (np.arange(columns) + 0.5) * 360 / columns
    return xr.DataArray(np.zeros((rows, columns)), {"lat": lat, "lon": lon}, attrs={"units": "K"})


def mean(field):
    return float(field.weighted(np.cos(np.radians(field.lat))).mean())


def series(start, periods, freq, calendar="standard"):
    times = xr.date_range(start, periods=periods, freq=freq, calendar=calendar)
    return xr.DataArray(np.random.default_rng(0).normal(size=periods), {"time": times})


def turned(field):
    """A patch of a grid that is turned by 30 degrees, with `field` of its position."""
    y, x = np.meshgrid(np.linspace(-10, 10, 41), np.linspace(-10, 10, 41), indexing="ij")
    lat, lon = 0.866 * y + 0.5 * x, 180 + 0.866 * x - 0.5 * y
    coords = {"lat": (("j", "i"), lat), "lon": (("j", "i"), (lon + 180) % 360 - 180)}
    return xr.DataArray(field(lat, lon), coords, ("j", "i"))


@given(*[st.integers(3, 20)] * 4, st.floats(-180, 180), st.booleans())
def test_regridding_conserves_the_global_mean(rows, columns, new_rows, new_columns, west, flip):
    field = globe(rows, columns) + np.random.default_rng(rows).normal(size=(rows, columns))
    field = field[::-1] if flip else field
    result = regrid(field, globe(new_rows, new_columns, west))(field)
    assert mean(result) == pytest.approx(mean(field), abs=1e-8)
    assert float(area_mean(field)(field)) == pytest.approx(mean(field), abs=1e-8)


def test_regridding_a_plane_is_a_block_mean_of_the_cells_with_data():
    values = np.arange(16.0).reshape(4, 4)
    values[0, 0] = values[2:, 2] = values[2, 3] = np.nan
    axis = np.arange(4.0)
    field = xr.DataArray(values, {n: (n, 1000 * axis, {"units": "m"}) for n in "yx"}, ("y", "x"))
    coarse = {name: (name, [0.5, 2.5], {"units": "km"}) for name in "yx"}
    expected = [[10 / 3, 4.5], [10.5, np.nan]]
    np.testing.assert_allclose(regrid(field, coarse)(field), expected)
    np.testing.assert_allclose(regrid(field, coarse)(values), expected)
    assert regrid(field, coarse, min_coverage=0)(field)[1, 1] == 15


def test_cell_bounds_are_used_where_a_dataset_has_them():
    source = xr.Dataset({"t": ("x", [1.0, 4.0])}, {"x": ("x", [0, 1], {"bounds": "edges"})})
    source["edges"] = ("x", "side"), [[0, 2], [2, 3]]
    assert float(area_mean(source)(source.t)) == pytest.approx(2)


def test_regridding_to_and_from_a_curvilinear_grid():
    def wave(lat, lon):
        return 0.1 * lat + np.sin(np.radians(3 * lon))

    source, coarse = turned(wave), globe(90, 180)
    result = regrid(source, coarse, min_coverage=0.97)(source)
    assert 60 < result.count() < 100
    assert abs(result - wave(coarse.lat, coarse.lon)).max() < 0.01
    fine = globe(360, 720)
    fine = fine + wave(fine.lat, fine.lon)
    assert abs(regrid(fine, source)(fine) - source).max() < 0.01
    assert abs(regrid(source, source[::4, ::4])(source) - source[::4, ::4])[1:-1, 1:-1].max() < 0.01
    assert float(area_mean(source)(source)) == pytest.approx(0, abs=1e-6)
    assert area_mean(source, {"lat": (0, 90)})(source) > 0.3


def test_a_box_takes_parts_of_cells_across_the_date_line():
    field = globe(18, 36)
    field = field + (field.lon > 180) + 10 * (field.lat > 0)
    expected = 1 / 3 + 10 * np.sin(np.radians(15)) / np.sin(np.radians([15, 5])).sum()
    for box in ((170, -175), (170, 185), (-190, -175)):
        result = area_mean(field, {"latitude": (-5, 15), "lon": box})(field)
        assert float(result) == pytest.approx(expected)
    zonal = area_mean(field, over="lon")(field)
    assert zonal.dims == ("lat",) and zonal[0] == pytest.approx(0.5)
    assert area_mean(field, weights=1.0 * (field.lat < 0))(field) == pytest.approx(0.5)


def test_a_mask_may_change_with_time_as_coverage_does():
    field = globe(4, 4).expand_dims(time=[0, 1]) + xr.DataArray([1.0, 2, 3, 4], dims="lon")
    seen = xr.DataArray(
        [[True, False, False, False], [False, True, False, True]], dims=("time", "lon")
    )
    np.testing.assert_allclose(area_mean(field, mask=seen)(field.values), [1, 3])


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "julian"])
def test_yearly_means_of_months_weigh_each_by_its_length(calendar):
    days = series("1999-01-01", 1195, "D", calendar)
    months = time_mean(days, "month")(days)
    expected = days.resample(time="MS").mean()[:39]
    np.testing.assert_allclose(months, expected)
    assert (months.time == expected.time).all()
    years = time_mean(months, "year")(months)
    np.testing.assert_allclose(years, days.groupby("time.year").mean()[:3])
    seasons = time_mean(days, "season")(days)
    np.testing.assert_allclose(seasons, days.resample(time="QS-DEC").mean()[1:-1])


def test_means_take_the_periods_of_observations_in_another_calendar():
    model = series("2000-01-01", 720, "D", "360_day")
    expected = [*model.groupby("time.year").mean().values, np.nan]
    for observed in (
        {"time": pd.date_range("2000", periods=3, freq="YE")},
        {"year": [2000, 2001, 2002]},
    ):
        result = time_mean(model, observed)(model)
        np.testing.assert_allclose(result, expected)
        assert result.dims == tuple(observed)


def test_a_time_stamped_at_the_end_of_its_bounds_belongs_to_the_month_before():
    edges = pd.date_range("2000", periods=13, freq="MS").values
    source = xr.Dataset(
        {"t": ("time", np.arange(12.0))}, {"time": ("time", edges[1:], {"bounds": "b"})}
    )
    source["b"] = ("time", "side"), np.stack([edges[:-1], edges[1:]], -1)
    result = time_mean(source, "year")(source.t)
    assert result.time.dt.year == 2000
    assert result == pytest.approx(np.average(np.arange(12), weights=np.diff(edges).astype(float)))


def test_a_period_with_too_many_gaps_is_missing():
    hours = series("2000-01-01", 72, "h")
    hours[[0, 30, 31, 32, 33]] = np.nan
    expected = [hours[:24].mean(), np.nan, hours[48:].mean()]
    np.testing.assert_allclose(time_mean(hours.fillna(0), "day")(hours), expected)
    np.testing.assert_allclose(time_mean(hours.dropna("time"), "day")(hours), expected)


def test_plain_numbers_take_a_length():
    steps = xr.DataArray(np.arange(7.0), {"time": 0.05 * np.arange(7)})
    np.testing.assert_allclose(time_mean(steps, 0.15)(steps), [1, 4])
    assert time_mean(steps)(steps) == pytest.approx(3)


def test_anomalies_of_months_lose_the_seasonal_cycle():
    months = series("1990", 120, "MS", "noleap").assign_attrs(units="degC")
    normal = months.sel(time=slice("1992", "1995")).groupby("time.month").mean()
    result = anomalies(months, (1992, 1995))(months)
    np.testing.assert_allclose(result, months.groupby("time.month") - normal)
    assert result.attrs == {"units": "degC", "units_metadata": "temperature: difference"}


@pytest.mark.parametrize("offset", [0, 0.5])
def test_anomalies_on_an_axis_of_years(offset):
    years = xr.DataArray(np.arange(100.0), {"year": np.arange(1850, 1950) + offset})
    np.testing.assert_allclose(anomalies(years, (1850, 1900))(years), years - 25, atol=1e-12)
    with pytest.raises(mz.DataError, match="not within the source's 1850 to 1950"):
        anomalies(years, (1800, 1900))


def test_observations_choose_their_own_operators():
    model = (globe(18, 36) + series("2000", 24, "MS", "360_day")).transpose("time", ...)
    yearly = model.mean(["lat", "lon"]).groupby("time.year").mean()
    gridded = globe(6, 9, -180).rename(lat="latitude").expand_dims(year=[2000, 2001], height=[2])
    stations = xr.DataArray(
        np.zeros((1, 2)),
        {"lat": ("site", [3]), "lon": ("site", [-1]), "year": [2000, 2001]},
        ("site", "year"),
    )
    for observed in (gridded, stations):
        operator = to_observations(model, observed)
        np.testing.assert_allclose(operator(model.values), observed + yearly)
        assert operator(model).dims == observed.dims
    with pytest.raises(mz.DataError, match="along time"):
        to_observations(model, globe(6, 9))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: time_mean(globe(3, 3), "year"), "no time axis"),
        (lambda: time_mean(series("2000", 5, "D"), "yaer"), "Did you mean 'year'"),
        (lambda: time_mean(series("2000", 5, "D"), "year"), "covers no period"),
        (lambda: area_mean(series("2000", 5, "D")), "over="),
        (lambda: area_mean(globe(3, 3), {"depth": (0, 1)}), "no coordinate 'depth'"),
        (lambda: regrid(globe(3, 3), {"lat": ("s", [1]), "lon": ("s", [1])}), "use `interpolate`"),
        (lambda: area_mean(globe(3, 3))(np.zeros((3, 4))), r"not of shape \(3, 4\)"),
        (lambda: area_mean(globe(3, 3))(globe(4, 3)), "no value at lat"),
    ],
)
def test_what_cannot_be_done_is_named(build, message):
    with pytest.raises(mz.errors.MizzleError, match=message):
        build()


def test_a_small_fine_grid_inside_a_large_coarse_one():
    source = turned(lambda lat, lon: 7 + 0 * lat)
    fine = {"lat": np.linspace(0, 0.1, 11), "lon": np.linspace(180, 180.1, 11)}
    np.testing.assert_allclose(regrid(source, fine)(source), 7)


def test_cell_methods_decide_between_a_mean_and_a_point():
    days = series("2000", 731, "D")
    yearly = days[[182, 547]]
    operator = to_observations(days, yearly.assign_attrs(cell_methods="time: point"))
    np.testing.assert_allclose(operator(days), yearly)
    with pytest.raises(mz.DataError, match="each a maximum over time"):
        to_observations(days, yearly.assign_attrs(cell_methods="time: maximum"))
