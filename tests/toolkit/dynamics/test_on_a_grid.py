"""A user's model on a grid: what its runs keep, and the places at which it may be observed."""

import numpy as np
import pytest
import torch
import xarray as xr

import mizzle as mz
from mizzle import dist

X = xr.DataArray(np.arange(0.0, 16e3, 1e3), dims="x", attrs={"units": "m"})
TIMES = np.arange(4.0)


class Fading(mz.ODE):
    """A ramp that fades, so that linear interpolation is exact."""

    dt, time_units, grid = 0.25, "day", mz.Grid(x=X)
    variables = {"t": mz.Variable("temperature anomaly", "K", "x", X.values / 1e3)}
    parameters = {"rate": mz.Parameter("rate of fading", "day-1", 0.3, dist.Normal(0.5, 0.3))}

    def tendency(self, state, params, time):
        return {"t": -params["rate"] * state["t"]}


def seen_at(dims, kilometres, **attrs):
    coords = {"time": TIMES, "x": (dims, kilometres, {"units": "km"})}
    places = xr.Dataset(coords=coords)
    return (
        (np.exp(-0.3 * places["time"]) * places["x"])
        .rename("t")
        .drop_attrs(deep=False)
        .assign_attrs(attrs)
    )


@pytest.mark.parametrize(
    "seen",
    [
        seen_at("x", [3.0, 1.0]),
        seen_at("x", [3.0, 1.0], units="degC"),
        seen_at("x", [0.5, 7.25, 40.0]),
        seen_at("station", [7.25, 0.5, 0.5]),
        seen_at("time", [7.25, 0.5, 3.0, 11.1]),
        seen_at((), 7.25),
    ],
    ids=["on-grid", "anomalies", "between", "stations", "moving", "one-place"],
)
def test_observations_anywhere_give_the_rate(seen):
    error = xr.full_like(seen, 10.0).assign_attrs(units="mK")
    model = mz.trajectory_model(Fading(), seen, initial={"t": X.values / 1e3}, error={"t": error})
    rate = mz.infer(model, "laplace", seed=0, progress=False)["posterior"]["rate"]
    slopes = (seen * seen["time"]).where(seen["x"] < 16)
    assert rate.mean() == pytest.approx(0.3, abs=2e-4)
    assert rate.std() == pytest.approx(0.01 / float((slopes**2).sum()) ** 0.5, rel=0.1)


def test_a_start_that_stations_cannot_give_is_asked_for():
    with pytest.raises(mz.SettingsError, match="not observed on the grid"):
        mz.trajectory_model(Fading(), seen_at("station", [0.5, 2]))


@pytest.mark.parametrize(("units", "factor"), [("%", 0.01), ("g/kg", 1e-3), ("psu", 1), ("mm", 1)])
def test_a_variable_without_units_takes_a_ratio_as_a_fraction(units, factor):
    class Cover(Fading):
        variables = {"t": mz.Variable("cover", "1")}

    run = mz.simulate(Cover(), [0], {"t": xr.DataArray(40.0, attrs={"units": units})})
    assert run["t"].item() == pytest.approx(40 * factor)
    assert run["t"].units == (units if factor == 1 else "1")


@pytest.mark.parametrize("whole_grid", [True, False])
def test_a_run_keeps_the_latitude_and_longitude_of_each_point(whole_grid, tmp_path):
    lat = np.arange(6.0).reshape(2, 3)
    coords = {"y": [1.0, 0], "x": [0.0, 1, 2], "lat": (("y", "x"), lat), "lon": (("x", "y"), lat.T)}
    coords["crs"] = ((), 0, {"grid_mapping_name": "latitude_longitude"})
    start = xr.Dataset({"t": (("y", "x"), 1 + lat)}, coords)

    class Plane(Fading):
        grid = mz.Grid.of(start.expand_dims(time=[0])) if whole_grid else mz.Grid(y=[0, 1], x=3)
        variables = {"t": mz.Variable("anomaly", "K", ("y", "x"), start["t"])}

    mz.save(mz.simulate(Plane(), [0, 1], None if whole_grid else start), tmp_path / "run.nc")
    run = mz.load(tmp_path / "run.nc")
    assert (run["t"][0] == 1 + run["lat"]).all() and (run["lon"] == run["lat"]).all()
    assert run["t"].grid_mapping == "crs" and "crs" in run.coords


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dt": None, "__init__": lambda self: None}, "positive time step"),
        ({"parameters": {"rate": 0.3}}, "dictionary of mz.Parameter"),
        ({"variables": {"x": mz.Variable("x", "m")}}, "name of an axis"),
        ({"variables": {"t": mz.Variable("t", "K", "z", torch.zeros(2))}}, "no axis 'z'"),
    ],
)
def test_mistakes_on_the_class_are_named(changes, message):
    with pytest.raises(mz.MizzleError, match=message):
        mz.simulate(type("Mine", (Fading,), changes)(), TIMES)
