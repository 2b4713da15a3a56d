import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from mizzle.cli.overview import overview

DRAWS = ("chain", "draw")
NOISE = np.random.default_rng(0).normal(size=(1, 200))


@given(st.integers(-12, 12), st.integers(0, 8))
def test_values_keep_the_digits_that_their_spread_deserves(power, ratio):
    spread = 10.0**power
    draws = spread * (10.0**ratio / 3 + NOISE)
    row = overview(xr.Dataset({"x": (DRAWS, draws)}), {}, 9)[0].loc["x"]
    exact = {"mean": draws.mean(), "sd": draws.std(), "5%": np.quantile(draws, 0.05)}
    for column, value in exact.items():
        assert float(row[column]) == pytest.approx(value, rel=0, abs=0.01 * spread)
    assert len(row["sd"]) <= 8


def test_scalars_come_first_and_large_arrays_are_cut():
    draws = xr.Dataset(
        {
            "field": ((*DRAWS, "site"), NOISE[..., None] * np.ones(100)),
            "fixed": (DRAWS, np.full_like(NOISE, 2.5)),
            "absent": (DRAWS, np.nan * NOISE),
        }
    )
    table, note = overview(draws, {}, 60)
    assert list(table.index[:3]) == ["fixed", "absent", "field[0]"] and "6 of 102" in note
    assert float(table.loc["fixed", "mean"]) == 2.5 and table.loc["absent", "mean"] == "-"
    assert overview(draws, {}, 102)[1] == "" and len(overview(draws[["field"]], {}, 60)[0]) == 60
