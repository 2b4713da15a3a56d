import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mizzle as mz
from mizzle import dist

DATES = pd.date_range("2001-03-01", periods=11)
# It rises by 24 mm a day each day, so 12 t^2 mm have fallen after t days.
RAIN = xr.DataArray(np.arange(11.0), {"date": DATES}, name="rain", attrs={"units": "mm h-1"})


class Bucket(mz.ODE):
    dt, time_units = 0.5, "day"
    variables = {"depth": mz.Variable("depth of water", "mm")}
    parameters = {"catch": mz.Parameter("share that is caught", "1", 1.0, dist.Normal(1, 0.5))}

    def __init__(self, rain=RAIN):
        self.forcings = {"rain": mz.Forcing(rain, "mm day-1")}

    def tendency(self, state, params, time):
        return {"depth": params["catch"] * self.forcing_at("rain", time)}


@pytest.mark.parametrize(
    "rain", [RAIN, RAIN[::-1], RAIN.convert_calendar("noleap", "date"), RAIN[[0, 1, 7, 10]]]
)
@pytest.mark.parametrize(
    "times", [DATES[3:], np.arange(3.0, 11), DATES[3:].to_period(), DATES[3:].tz_localize("UTC")]
)
def test_a_run_that_starts_later_than_its_forcing_meets_the_right_dates(rain, times):
    run = mz.simulate(Bucket(rain), times, params={"catch": [1, 0.5]})
    np.testing.assert_allclose(run["depth"], np.outer([12, 6], np.arange(3, 11) ** 2 - 9))


def test_a_fit_to_part_of_a_run_is_driven_at_its_dates():
    seen = mz.simulate(Bucket(), DATES, params={"catch": 0.7})["depth"][6:].rename("DEPTH")
    fit = mz.infer(mz.trajectory_model(Bucket(), seen, error=0.1), "map", seed=0, progress=False)
    assert fit["posterior"]["catch"].item() == pytest.approx(0.7, abs=1e-4)


def test_an_epoch_fixes_the_time_of_each_date():
    class Clock(Bucket):
        epoch = "2001-01-01"

        def tendency(self, state, params, time):
            return {"depth": time + self.forcing_at("rain", time)}

    assert mz.simulate(Clock(), DATES[:2])["depth"][1] == pytest.approx(59.5 + 12)


def test_a_field_in_years_is_matched_to_the_grid_and_the_clock():
    class Row(Bucket):
        dt, grid = 200.0, mz.Grid(lat=[0.0, 10])
        variables = {"depth": mz.Variable("depth of water", "mm", "lat")}

    rain = xr.DataArray([[2.0, 2], [1, 1]], {"latitude": [10, 0], "year": [1990, 1992]})
    run = mz.simulate(Row(rain), rain["year"])
    np.testing.assert_allclose(run["depth"][-1], [730.48, 1460.97], rtol=1e-5)
    dated = mz.simulate(Row(rain), ["1990-01-01", "1992-01-01"])
    np.testing.assert_allclose(dated["depth"], run["depth"])


def test_a_forcing_that_is_replaced_is_used():
    bucket = Bucket()
    assert bucket.forcing_at("rain", 1.0) == pytest.approx(24)
    bucket.forcings["rain"] = mz.Forcing(RAIN, "mm h-1")
    assert bucket.forcing_at("rain", 1.0) == pytest.approx(1)


@pytest.mark.parametrize(
    ("rain", "message"),
    [
        (RAIN[:5], "runs from 2001-03-01.* to 2001-03-05.*needs it at 4.25"),
        (RAIN.where(RAIN != 2), "missing values at date = 2001-03-03"),
        (RAIN[[0, 1, 1, 10]], "repeated"),
        (RAIN.assign_attrs(units="K"), "cannot be converted"),
        (RAIN.drop_vars("date"), "needs a dimension `time`"),
        (RAIN.expand_dims(site=2), "has dimensions"),
        (RAIN.values, "one labelled variable"),
    ],
)
def test_a_forcing_that_cannot_drive_the_run_is_refused(rain, message):
    with pytest.raises(mz.MizzleError, match=message):
        mz.simulate(Bucket(rain), DATES)
