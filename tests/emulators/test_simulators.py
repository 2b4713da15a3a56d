"""Making the runs of a design."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mizzle as mz
from mizzle.emulators import (
    GaussianProcess,
    Simulation,
    latin_hypercube,
    main_effects,
)
from mizzle.emulators.simulators import make_runs
from mizzle.emulators.tasks import running
from mizzle.execution.random import Key
from mizzle.models import EnergyBalance, FunctionSimulator, Lorenz63


def test_dynamics_run_on_a_design():
    model, times = Lorenz63(), [0.0, 0.1]
    name, start = next(iter(model.parameters)), {"initial": dict.fromkeys(model.variables, 1.0)}
    runs = Simulation(model, times, options=start).run({name: [9.0, 11.0]})
    alone = mz.simulate(model, times, params={name: 11.0}, **start)
    for variable in model.variables:
        np.testing.assert_allclose(runs[variable][1], alone[variable])
    assert list(runs["failure"]) == ["", ""]


def test_an_emulator_of_dynamics_knows_its_parameters_units():
    model = EnergyBalance(layers=2)
    design = latin_hypercube({"feedback": (0.6, 1.6), "efficacy": (1, 1.5)}, 12, seed=0)
    runs = Simulation(model, [0.0, 20.0], ["tas"]).run(design).isel(time=-1)
    units = [model.parameters[name].units for name in design]
    assert list(main_effects(GaussianProcess().fit(design, runs))["value_units"]) == units
    # These are no longer the values that the units were stated for.
    assert not any(main_effects(GaussianProcess().fit(np.log(design), runs))["value_units"])


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_runs_come_out_of_a_checkpoint_with_all_their_labels(tmp_path, calendar):
    dates = xr.date_range("2000", periods=3, freq="MS", calendar=calendar)
    labels = {"time": dates, "box": ["north", "south"], "lead": np.timedelta64(6, "h")}
    attrs = {"units": "K", "valid_range": np.array([0.0, 9.0])}
    field = xr.DataArray(np.ones((3, 2)), labels, ("time", "box"), attrs=attrs)
    design = pd.DataFrame({"a": np.arange(5.0)})
    simulator = FunctionSimulator(lambda a: {"t": field.copy(data=field.data * (1 / float(a - 2)))})
    expected = simulator.run(design)
    for own in (simulator, None):
        with running(dict, checkpoint=tmp_path / "checkpoint.nc") as tasks:
            xr.testing.assert_identical(make_runs(own, design, tasks, Key(0), 2), expected)
