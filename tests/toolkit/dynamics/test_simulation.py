import re

import numpy as np
import pytest
import torch
import xarray as xr

import mizzle as mz
from mizzle import dist
from mizzle.models import Lorenz63, Lorenz96, TwoScaleLorenz96


class Cooling(mz.ODE):
    dt, time_units = 0.1, "day"
    variables = {"tas": mz.Variable("air temperature", "K", initial=300.0, bounds=(0, np.inf))}
    diagnostics = {"loss": mz.Variable("cooling", "K day-1")}
    parameters = {
        "timescale": mz.Parameter("time scale", "day", 2.0, dist.LogNormal(0.7, 0.5), (0, 100)),
        "ambient": mz.Parameter("ambient temperature", "K", 280.0, dist.Normal(280, 10)),
    }

    def tendency(self, state, params, time):
        return {"tas": (params["ambient"] - state["tas"]) / params["timescale"]}

    def diagnose(self, state, params, time):
        return {"loss": -self.tendency(state, params, time)["tas"]}


DAYS = np.arange(6.0)
EXACT = 280 + 20 * np.exp(-DAYS / 2)


@pytest.mark.parametrize(
    "times",
    [
        DAYS,
        xr.DataArray(24 * DAYS, attrs={"units": "h"}),
        xr.date_range("2000-02-26", periods=6),
        xr.date_range("2000-02-26", periods=6, calendar="360_day"),
    ],
    ids=["numbers", "hours", "dates", "360-day"],
)
def test_any_times_and_units_give_the_closed_form(times, tmp_path):
    celsius = xr.DataArray(26.85, attrs={"units": "degC"})
    hours = xr.DataArray(48.0, attrs={"units": "h"})
    run = mz.simulate(Cooling(), times, {"tas": celsius}, {"timescale": hours})
    np.testing.assert_allclose(run["tas"], EXACT, atol=1e-5)
    np.testing.assert_allclose(run["loss"], (EXACT - 280) / 2, atol=1e-5)
    assert run["tas"].attrs["units"] == "K" and float(run["timescale"]) == pytest.approx(2)
    mz.save(run, tmp_path / "run.nc")
    xr.testing.assert_allclose(mz.load(tmp_path / "run.nc"), run)


def test_labelled_parameters_make_a_grid_of_runs(device):
    scale = xr.DataArray([1.0, 2.0, 4.0], {"case": ["a", "b", "c"]})
    ambient = xr.DataArray([270.0, 280.0], dims="site")
    params = {"timescale": scale, "ambient": ambient}
    run = mz.simulate(Cooling(), DAYS, params=params, spin_up=1, device=device)
    exact = ambient + (300 - ambient) * np.exp(-(run["time"] + 1) / scale)
    assert run["tas"].dims == ("case", "site", "time") and not run["failed"].any()
    assert float(abs(run["tas"] - exact).max()) < 1e-4


def test_no_tensor_is_made_on_the_default_device():
    runs = [(Cooling(), [0, 1]), (Lorenz63(noise=1.0), [0, 0.1]), (TwoScaleLorenz96(), [0, 0.01])]
    expected = [mz.simulate(*run, members=2, seed=0) for run in runs]
    with torch.device("meta"):
        found = [mz.simulate(*run, members=2, seed=0) for run in runs]
    assert all(map(xr.Dataset.equals, found, expected))


def test_a_run_continues_from_its_last_state_matched_by_label():
    whole = mz.simulate(Lorenz96(8), [0, 1, 2], members=3, seed=0)
    shuffled = whole.sel(time=1).isel(site=slice(None, None, -1)).transpose()
    rest = mz.simulate(Lorenz96(8), [1, 2], shuffled)
    np.testing.assert_allclose(rest["x"][:, 1], whole["x"][:, 2])
    assert float(whole["x"].std("member").min()) > 0


def test_a_seed_repeats_a_run_and_float32_is_kept():
    first, again, other = (
        mz.simulate(Lorenz63(noise=1.0), [0, 0.5], seed=seed, dtype="float32") for seed in (1, 1, 2)
    )
    assert first["x"].equals(again["x"]) and not first["x"].equals(other["x"])
    assert first["x"].dtype == np.float32


@pytest.mark.parametrize(
    ("make", "dt", "params", "end"),
    [
        (Lorenz96, 0.3, {}, 6.0),
        (Lorenz96, 0.05, {"forcing": 100.0}, 3.0),
        (Lorenz63, 0.25, {}, 5.0),
        (lambda dt: TwoScaleLorenz96(dt=dt), 0.05, {}, 0.5),
        # It grows by a few percent a step, and never overflows.
        (Cooling, 0.25, {"timescale": 0.089}, 5.0),
    ],
)
def test_an_unstable_step_is_refused_with_one_that_works(make, dt, params, end):
    with pytest.raises(mz.ModelError, match=f"unstable with a time step of {dt}") as error:
        mz.simulate(make(dt=dt), [0, end], params=params, seed=0)
    works = float(re.search(r"dt = (\S+) works", str(error.value))[1])
    run = mz.simulate(make(dt=works), [0, end], params=params, seed=0)
    assert works > dt / 20 and all(abs(field).max() < 400 for field in run.values())


def test_runs_of_a_batch_that_blow_up_or_are_unstable_are_marked(caplog):
    run = mz.simulate(Cooling(), [0, 5], params={"timescale": [2.0, 1e-9, 3.0, 0.03, 1.0]})
    assert run["failed"].values.tolist() == [False, True, False, True, False]
    assert run["tas"][1::2].isnull().all() and "2 of 5 runs blew up" in caplog.text
    assert float(run["tas"][0, -1]) == pytest.approx(EXACT[-1])


def test_equations_that_blow_up_are_not_blamed_on_the_step():
    class Runaway(Cooling):
        def tendency(self, state, params, time):
            return {"tas": state["tas"] ** 2}

    with pytest.raises(mz.ModelError, match="check its equations"):
        mz.simulate(Runaway(), [0, 0.5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"params": {"timescale": 200}},
            "200 day is outside its bounds, 0 to 100. Its default, 2,",
        ),
        ({"params": {"timescale": [1, np.nan]}}, "nan day is outside"),
        ({"params": {"timescal": 1}}, "Did you mean 'timescale'"),
        ({"params": {"timescale": [1, 2], "ambient": [1, 2, 3]}}, "do not line up"),
        ({"params": {"ambient": xr.DataArray(1.0, attrs={"units": "m"})}}, "cannot be converted"),
        ({"initial": {"tas": -5.0}}, "outside its bounds"),
        ({"initial": {"tas": np.nan}}, "missing or infinite"),
        ({"initial": xr.Dataset({"tas": ("time", [1.0, 2.0])})}, r"isel\(time=-1\)"),
        ({"initial": xr.Dataset({"t2m": 1.0})}, "none of the variables"),
        ({"variables": ["rain"]}, "no variable 'rain'"),
        ({"times": 5}, "list of one or more"),
        ({"times": np.arange(1e5), "members": 10**5}, "the limit is 8 GiB"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(mz.MizzleError, match=message):
        mz.simulate(Cooling(), **{"times": DAYS, **arguments})


def test_stability_is_judged_at_the_runs_own_times_and_for_each_member():
    class Tabled(Cooling):
        def tendency(self, state, params, time):
            return {"tas": (280 - state["tas"]) * {185: 1.0, 186: 30.0}[int(time) // 10]}

    assert float(mz.simulate(Tabled(), [1850, 1859])["tas"][-1]) == pytest.approx(280, abs=0.01)
    with pytest.raises(mz.ModelError, match="unstable"):
        mz.simulate(Tabled(), [1850, 1864])
    run = mz.simulate(Cooling(), [0, 1], params={"timescale": [0.01] * 5 + [1]})
    assert run["failed"].values.tolist() == [True] * 5 + [False]


def test_changes_in_place_spoil_nothing_or_are_refused():
    class Halving(mz.Dynamics):
        variables = Cooling.variables

        def step(self, state, params, time, dt):
            tas = state["tas"]
            tas /= 2 if time < 1 or tas > 100 else 3
            return {"tas": tas}

    for members in (None, 2):
        run = mz.simulate(Halving(), [0, 1, 2, 3], members=members)
        assert (run["tas"] == [300, 150, 75, 25]).all()
    Halving.takes_batches = True
    with pytest.raises(mz.ModelError, match="changes 'tas' in place"):
        mz.simulate(Halving(), [0, 1])


def test_a_declared_start_is_matched_by_label_and_converted():
    class Column(Cooling):
        grid, diagnostics = mz.Grid(z=[1, 2]), {}
        start = xr.DataArray([5.0, 20.0], {"z": [2, 1]}, attrs={"units": "degC"})
        variables = {"tas": mz.Variable("temperature", "K", "z", start)}

    np.testing.assert_allclose(mz.simulate(Column(), [0])["tas"], [[293.15, 278.15]])


def test_a_prior_is_cut_off_at_its_bounds():
    class Bounded(Cooling):
        parameters = {
            "timescale": mz.Parameter("time scale", "day", 1.0, dist.Normal(0, 3), (0, 2))
        }

    draws = mz.predict(Bounded().sample_parameters, draws=500, seed=0)["prior"]["timescale"]
    assert 0 < draws.min() < 0.05 and 1.95 < draws.max() < 2
    wider = mz.with_priors(Bounded().sample_parameters, {"timescale": dist.Uniform(3, 4)})
    assert wider()["timescale"].isnan()


def test_a_fit_with_too_long_a_step_says_so():
    seen = mz.simulate(Cooling(0.01), DAYS, params={"timescale": 0.4})["tas"]
    model = mz.trajectory_model(Cooling(1.0), seen, unknown="timescale", error=0.1)
    with pytest.warns(mz.ConvergenceWarning, match="time step of 1 is too long"):
        mz.infer(model, "map", seed=0, progress=False)


def test_errors_stay_with_their_observations():
    seen = mz.simulate(Cooling(0.5), DAYS)["tas"][::-1] + 50 * np.eye(6)[0]
    model = mz.trajectory_model(Cooling(0.5), seen, error={"tas": np.array([1e4] + 5 * [0.1])})
    fit = mz.infer(model, "map", seed=0, progress=False)
    assert fit["posterior"]["timescale"].item() == pytest.approx(2, abs=0.02)


def noisy(run, error, seed=0):
    rng = np.random.default_rng(seed)
    return run.map(lambda field: field + rng.normal(0, error, field.shape), keep_attrs=True)


def test_a_trajectory_in_other_units_and_order_gives_parameters_start_and_error():
    seen = noisy(mz.simulate(Cooling(0.5), np.arange(0, 12, 0.5), variables="tas"), 0.2)
    seen["tas"] = (seen["tas"] - 273.15).assign_attrs(units="degC")
    seen["tas"][[0, 5]] = np.nan
    reversed_ = seen.isel(time=slice(None, None, -1))
    model = mz.trajectory_model(Cooling(0.5), reversed_, error=dist.LogNormal(-0.8, 2.0))
    table = mz.summary(mz.infer(model, seed=0, progress=False))
    truth = {"timescale": 2.0, "ambient": 280.0, "initial_tas": 300.0, "tas_error": 0.2}
    for name, value in truth.items():
        assert abs(table.loc[name, "mean"] - value) < 3 * table.loc[name, "sd"] < 0.6 * value


def test_a_diagnostic_may_be_what_is_observed():
    seen = mz.simulate(Cooling(0.5), DAYS, variables="loss", params={"timescale": 3.0})
    model = mz.trajectory_model(
        Cooling(0.5), seen, initial={"tas": 300.0}, params={"ambient": 280.0}, error=0.01
    )
    fit = mz.infer(model, "map", seed=0, progress=False)
    assert fit["posterior"]["timescale"].item() == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (lambda run: run.rename(tas="t", loss="l"), {}, "Rename"),
        (lambda run: run[["loss"]], {}, "'tas' is not observed"),
        (lambda run: run.expand_dims(member=2), {}, "need one dimension"),
        (lambda run: run, {"error": 0.0}, "must be positive"),
        (lambda run: run, {"unknown": "ambient", "params": {"ambient": 1}}, "both fixed"),
    ],
)
def test_bad_trajectories_are_refused(change, arguments, message):
    with pytest.raises(mz.MizzleError, match=message):
        mz.trajectory_model(Cooling(), change(mz.simulate(Cooling(), [0, 1])), **arguments)
