"""Observations as they really come, and what goes wrong in a cycle."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import mizzle as mz
from mizzle import assimilation as da
from mizzle.assimilation import sources
from mizzle.models import Lorenz96


@pytest.fixture
def run(linear, ensemble):
    def run(observations, method="etkf", **options):
        options = {"initial": ensemble, "start": 0, "seed": 0} | options
        return da.assimilate(linear, observations, method, **options)

    return run


def totals(result):
    table = result["observations"].to_dataset()
    kinds = ("used", "rejected", "withheld", "missing", "outside", "untimely")
    return {kind: int(table[kind].sum()) for kind in kinds if table[kind].sum()}


def same_analysis(first, second, **options):
    np.testing.assert_allclose(
        first["analysis"]["x"], second["analysis"]["x"], atol=1e-10, **options
    )


@pytest.mark.parametrize("method", ["etkf", da.LETKF(half_width=2), da.EAKF(half_width=2), "ienks"])
def test_bad_values_are_counted_and_have_no_effect(run, stations, method):
    clean = stations.copy(deep=True)
    clean["x"][0, 0] = clean["x"][1, 1] = clean["x"][2] = clean["x"][4, 0] = clean["x"][5, 1] = (
        np.nan
    )
    stations["x"][0, 0], stations["x"][1, 1], stations["x"][2] = -999.0, np.inf, np.nan
    stations["x"][4, 0], stations["x"][5, 1] = 60.0, -9999.0
    far = stations.isel(station=[2, 2]).assign_coords(site=("station", [4.5, np.nan]))
    result = run(xr.concat([stations, far], "station"), method)
    assert totals(result) == {"used": 11, "rejected": 1, "missing": 8, "outside": 10}
    same_analysis(result, run(clean, method))
    np.testing.assert_allclose(result["analysis"]["x"][2], result["forecast"]["x"][2], atol=1e-10)


@pytest.mark.parametrize(
    "method", ["particle", "enkf", "3dvar", da.Var4D(window=2), da.IEnKS(window=2)]
)
def test_a_cycle_with_no_observation_passes(run, stations, ensemble, method):
    settings = {"covariance": ensemble} if "var" in str(method).lower() else {}
    result = run(stations.isel(time=[1, 4]), method, times=np.arange(1.0, 7), leads=2, **settings)
    assert result["observations"]["used"][:, 0].data.tolist() == [0, 3, 0, 0, 3, 0]
    assert result["analysis"]["x"].notnull().all()


def test_the_layout_of_the_observations_does_not_matter(run, stations):
    expected = run(stations, da.LETKF(half_width=2))
    shuffled = stations.isel(time=[3, 0, 5, 1, 4, 2], station=[2, 0, 1]).transpose()
    listed = shuffled.stack(report=["station", "time"]).reset_index("report")
    apart = [da.Observed(own["x"], own["x_error"]) for _, own in stations.groupby("station")]
    for observations in (shuffled, listed, apart):
        same_analysis(run(observations, da.LETKF(half_width=2)), expected)


def test_errors_are_matched_by_label(run, stations):
    stations = stations.assign_coords(station=["a", "b", "c"])
    same_analysis(run(stations["x"], error=stations["x_error"][::-1]), run(stations))
    with pytest.raises(mz.DataError, match="lacks some"):
        run(stations["x"], error=stations["x_error"][:2])


@pytest.mark.parametrize("calendar", ["standard", "360_day", "numbers"])
def test_dates_give_the_same_analysis_as_seconds(run, stations, calendar, tmp_path):
    if calendar == "numbers":
        dates = xr.DataArray(
            500 + np.arange(7) / 60, dims="time", attrs={"units": "minutes since 2000-01-01"}
        )
    else:
        is_odd = calendar != "standard"
        dates = xr.date_range(
            "2000-02-28", periods=7, freq="s", calendar=calendar, use_cftime=is_odd
        )
        dates = xr.DataArray(np.asarray(dates), dims="time")
    dated = stations.assign_coords(time=dates[1:])
    with run(dated, start=dates[0], leads=1, output=tmp_path / "out.nc") as result:
        np.testing.assert_allclose(
            result["analysis"]["x"], run(stations)["analysis"]["x"], atol=1e-8
        )
        assert (result["analysis"]["time"].data == dates[1:].data).all()
    with pytest.raises(mz.DataError, match="mix dates with numbers"):
        run(dated, start=pd.Timestamp("2000") if calendar == "numbers" else 0.0)


@pytest.mark.parametrize(
    ("time", "start", "times"),
    [
        (
            xr.date_range("2000-02-30", periods=7, freq="s", calendar="360_day", use_cftime=True),
            "2000-02-30",
            ["2000-02-30T00:00:03"],
        ),
        (
            pd.date_range("2000-01-01 09:00", periods=7, freq="s", tz="Asia/Tokyo"),
            "2000-01-01",
            ["2000-01-01T01:00:03+01:00"],
        ),
        (pd.to_timedelta(np.arange(7), "s"), 0, [3]),
        (xr.Variable("time", 1000 * np.arange(7), {"units": "ms"}), 0, [3000]),
    ],
    ids=["360_day", "zone", "durations", "units"],
)
def test_plain_times_are_read_like_the_observations(run, stations, time, start, times):
    result = run(stations.assign_coords(time=time[1:]), start=start, times=times)
    same_analysis(result, run(stations, times=[3]))


def test_positions_may_be_data_variables_and_codes_among_them_lie_outside(still):
    model = still(mz.Grid(lat=np.arange(-80.0, 81, 20), lon=np.arange(0.0, 360, 30)))
    columns = {"t": [1.0, 1, 1], "lat": [0.0, 0, -999], "lon": [10.0, -999, 10], "time": [0.0] * 3}
    reports = xr.Dataset({name: ("report", values) for name, values in columns.items()})
    assert totals(da.assimilate(model, reports, error=1.0, spread=1.0)) == {"used": 1, "outside": 2}


def test_observations_in_no_cycle_are_counted(run, stations):
    assert totals(run(stations, start=1.5, times=[3, 4])) == {"used": 9, "untimely": 9}


def test_an_operator_may_give_a_field_or_the_values(run, stations):
    squares = (stations["x"] ** 2).rename("power").assign_coords(site=("station", [0, 1, 3]))
    field = da.Observed(squares, 1.0, operator=lambda state: state["x"] ** 2)
    values = da.Observed(squares, 1.0, operator=lambda state: np.square(state["x"][[0, 1, 3]]))
    same_analysis(run(field, da.LETKF(half_width=2)), run(values, da.LETKF(half_width=2)))
    five = xr.concat([squares, squares[:, :2]], "station")
    with pytest.raises(mz.DataError, match="several"):
        run(da.Observed(five, 1.0, operator=field.operator))
    assert totals(run(da.Observed(five, 1.0, operator=field.operator, dims="site")))["used"] > 20
    with pytest.raises(mz.ModelError, match="Did you mean 'x'"):
        run(da.Observed(squares, 1.0, operator=lambda state: state["xx"]))


def test_an_iterative_method_fits_a_nonlinear_operator(still):
    model = still(mz.Grid(), t=mz.Variable("t", "1"))
    observed = da.Observed(
        xr.DataArray(np.exp(2.0), {"time": 1.0}), 1e-3, operator=lambda s: s["t"].exp()
    )
    options = {"initial": {"t": 1.0}, "spread": 0.5, "start": 0, "seed": 0}
    for method in (
        da.IEnKS(iterations=30),
        da.Var3D(covariance=da.Noise(deviation=0.5), tolerance=1e-5),
    ):
        assert da.assimilate(model, observed, method, **options)["analysis"]["t"][
            0
        ] == pytest.approx(2, abs=1e-3)


def test_3dvars_closed_form_is_the_minimum_that_it_would_search_for(linear, ensemble, stations):
    stations["x"][2, 1] = np.nan
    early = stations.assign_coords(time=stations["time"] - 0.25 * (stations["time"] % 2))
    options = {"initial": ensemble, "start": 0.0, "times": stations["time"], "seed": 0}
    method = da.Var3D(covariance=da.Noise(deviation=1.0, length=1.0), tolerance=1e-9)
    closed, searched = (
        da.assimilate(linear, da.Observed(early["x"], early["x_error"], **how), method, **options)
        for how in ({}, {"operator": lambda state: state["x"]})
    )
    np.testing.assert_allclose(closed["analysis"]["x"], searched["analysis"]["x"], atol=1e-7)


def test_percentages_and_anomalies_are_converted_as_the_model_means_them(still):
    model = still(
        mz.Grid(x=3),
        cover=mz.Variable("cloud cover", "1", ("x",)),
        t=mz.Variable("temperature anomaly", "K", ("x",)),
    )
    fields = {"cover": ("x", [40.0] * 3, {"units": "%"}), "t": ("x", [0.4] * 3, {"units": "degC"})}
    observed = xr.Dataset(fields, {"x": range(3), "time": 0.0})
    start = {"initial": {"cover": 0.5, "t": 0.5}, "spread": {"cover": 0.2, "t": 0.2}, "seed": 0}
    result = da.assimilate(model, observed, error={"cover": 0.1, "t": 0.001}, **start)
    np.testing.assert_allclose([result["analysis"][name] for name in fields], 0.4, 0.01)


def test_a_model_with_an_epoch_steps_from_the_observations_date():
    class Dated(mz.Dynamics):
        epoch, time_units = "2000-01-01", "day"
        variables = {"day": mz.Variable("day", "1")}

        def step(self, state, params, time, dt):
            return {"day": 0 * state["day"] + time + dt}

    observed = xr.DataArray([10.0, 11, 12], {"time": xr.date_range("2000-01-11", periods=3)})
    result = da.assimilate(Dated(), observed, error=9.0, spread=1.0, seed=0)
    np.testing.assert_allclose(result["forecast"]["day"][1:], [11, 12])
    np.testing.assert_array_equal(result["analysis"]["time"], observed["time"])
    assert da.forecast(Dated(), result, ["2000-01-20"])["day"].mean() == pytest.approx(19)


def test_what_a_member_cannot_predict_is_rejected(run, stations):
    logs = da.Observed(
        stations["x"][:, 0].rename("log"), 1.0, operator=lambda s: (s["x"][0] - 9).log()
    )
    with pytest.warns(mz.ConvergenceWarning, match="observations of log were used: 6 rejected"):
        result = run([logs, da.Observed(stations["x"], stations["x_error"])], background_check=None)
    same_analysis(result, run(stations))


def test_withheld_observations_are_scored_and_not_used(run, stations):
    mask = xr.DataArray([False, True, False], dims="station")
    result = run(da.Observed(stations["x"], stations["x_error"], withhold=mask))
    same_analysis(result, run(stations.isel(station=[0, 2])))
    for stage in ("forecast", "analysis"):
        expected = abs(result[stage]["x"].interp(site=1.25) - stations["x"][:, 1])
        np.testing.assert_allclose(result["observations"][f"withheld_{stage}_rms"][:, 0], expected)
    assert totals(run(da.Observed(stations["x"], 1.0, withhold=1 / 3))) == {
        "used": 12,
        "withheld": 6,
    }


def test_observations_in_a_file_are_read_in_slabs(run, stations, tmp_path, monkeypatch):
    stations["x"][2, 1] = -999.0
    expected = run(stations, times=[1, 6])
    stations.isel(time=slice(None, None, -1)).to_netcdf(tmp_path / "stations.nc")
    monkeypatch.setattr(sources, "_SLAB", 7)
    with xr.open_dataset(tmp_path / "stations.nc") as lazy:
        result = run(lazy, times=[1, 6])
        assert not lazy["x"].variable._in_memory
    same_analysis(result, expected)
    assert totals(result) == {"used": 17, "missing": 1}


def test_the_check_gives_way_to_a_real_jump(still):
    model = still(mz.Grid(), t=mz.Variable("t", "K"))
    observed = xr.DataArray(np.repeat([0.0, 12.0], [10, 40]), {"time": np.arange(50.0)}, name="t")
    with pytest.warns(mz.ConvergenceWarning, match="diverged"):
        result = da.assimilate(model, observed, error=1.0, spread=1.0, seed=0)
    assert totals(result)["rejected"] < 12
    assert result["analysis"]["t"][-1] == pytest.approx(12, abs=0.5)


@pytest.mark.parametrize("method", ["letkf", "enkf", "eakf", "particle", "ienks", "3dvar"])
def test_bounded_variables_stay_in_bounds(still, method):
    model = still(mz.Grid(x=8), t=mz.Variable("cloud", "1", "x", bounds=(0.0, 1.0)))
    observed = xr.DataArray(np.tile([-0.2, 1.2], (3, 4)), {"time": [0.0, 1, 2]}, ("time", "x"), "t")
    settings = {"covariance": da.Noise(deviation=0.5)} if method == "3dvar" else {}
    result = da.assimilate(
        model, observed, method, error=0.3, initial={"t": 0.5}, spread=0.4, model_error=0.2,
        keep_members=True, seed=0, **settings,
    )  # fmt: skip
    for stage in ("forecast", "analysis"):
        members = result[stage]["t_members"]
        assert members.min() == 0 and members.max() == 1


class Fragile(Lorenz96):
    def __init__(self, ruin, members):
        super().__init__()
        self.ruin, self.members = ruin, members

    def step(self, state, params, time, dt):
        x = super().step(state, params, time, dt)["x"].clone()
        if len(x) > 2 and abs(time - 1.0) < 1e-6:
            x[self.members, 7] = self.ruin
        return {"x": x}


@pytest.mark.parametrize("ruin", [torch.nan, torch.inf, 1e9])
@pytest.mark.parametrize("method", [da.LETKF(members=10), da.IEnKS(members=25, iterations=2)])
def test_a_member_that_blows_up_is_replaced_and_counted(ruin, method):
    class Once(Fragile):
        def step(self, state, params, time, dt):
            after = super().step(state, params, time, dt)
            self.members = [] if len(state["x"]) > 2 and abs(time - 1.0) < 1e-6 else self.members
            return after

    result = da.assimilate(
        Once(ruin, [3]), da.Twin(cycles=40), method, error=1.0, spin_up=2, start=0, seed=0
    )
    assert result["diagnostics"]["replaced"].sum() == result["diagnostics"]["replaced"][20] == 1
    assert result["diagnostics"]["analysis_rmse"][20:].max() < 0.5


def test_a_run_whose_members_all_blow_up_keeps_what_came_before():
    with pytest.warns(mz.ConvergenceWarning, match="stopped at time 1.05, where 40 of the 40"):
        result = da.assimilate(
            Fragile(torch.nan, slice(None)), da.Twin(cycles=40), error=1.0, seed=0
        )
    assert result.attrs["cycles"] == 20 and result.attrs["diverged"]
    assert result["analysis"]["x"].notnull().all("site").data.tolist() == [True] * 20 + [False] * 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"members": 1}, "at least two members"),
        ({"initial": {"x": np.zeros(5)}}, "needs a spread"),
        ({"members": 9}, "has 8 members"),
        ({"error": 0.0}, "error of 0"),
        ({"error": -1.0}, "must be positive"),
        ({"error": xr.DataArray([1.0, 0.0, 1.0], dims="station")}, "error of 0"),
        ({"error": {"y": 1.0}}, "not observed"),
        ({"start": 7}, "after the last analysis"),
        ({"half_width": -1.0}, "positive number"),
        ({"inflation": "adaptiv"}, "Did you mean 'adaptive'"),
        ({"inflation": da.FiniteSize()}, "belongs to the smoother"),
        ({"halfwidth": 2}, "Did you mean 'half_width'"),
        ({"estimate": "drif"}, "Did you mean 'drift'"),
        ({"method": "lektf"}, "Did you mean 'letkf'"),
    ],
)
def test_refusals_name_the_cause(run, stations, options, message):
    with pytest.raises(mz.MizzleError, match=message):
        run(stations, **options)


def test_observations_that_cannot_be_placed_are_refused(run, stations):
    for observations, message in (
        (stations.drop_vars("time"), "no time"),
        (stations.drop_vars("site"), "where they are along site"),
        (stations.drop_vars("x_error"), "need an error"),
        (stations.expand_dims(lev=[850, 500]), "run along 'lev'"),
        (stations.rename(x="tas"), "is a field of"),
        (stations.assign(x=stations["x"].assign_attrs(units="m")), "cannot be converted"),
    ):
        with pytest.raises(mz.MizzleError, match=message):
            run(observations)
