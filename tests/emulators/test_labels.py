"""Nothing that has labels or units is taken by position, or at face value."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mizzle as mz
from mizzle.emulators import Calibration, GaussianProcess, HistoryMatch, open_ensemble

X = pd.DataFrame(np.random.default_rng(0).random((30, 2)), columns=["a", "b"])
Y = pd.DataFrame({"t": X["a"] + X["b"], "q": X["a"] ** 2})
SHUFFLED = np.random.default_rng(1).permutation(30)


def test_the_entries_of_mappings_are_matched_by_label(toy):
    gp = GaussianProcess().fit({"a": X["a"], "b": X["b"][SHUFFLED]}, {"t": Y["t"][::-1]})
    np.testing.assert_allclose(gp.predict(X)["t"], Y["t"], atol=1e-3)
    design = toy.design(20)
    mean = GaussianProcess().fit(design, {"tas": toy.field(design)}).predict(design)["tas"]
    assert mean.dims == ("run", "lat", "lon") and mean.attrs["units"] == "K"


def test_noise_follows_its_runs():
    noise = pd.Series(np.tile([0.01, 3.0], 15))
    y = Y["t"] + noise * np.random.default_rng(0).normal(size=30)
    expected = GaussianProcess(noise=noise).fit(X, y).predict(X)
    for given, outputs in ((noise[::-1], y), (noise.to_numpy()[::-1], y[::-1])):
        np.testing.assert_allclose(
            GaussianProcess(noise=given).fit(X, outputs).predict(X), expected
        )


def test_runs_out_of_step_are_pointed_out():
    assert "same order" in GaussianProcess().fit(X, Y.to_numpy()[SHUFFLED]).notes_[0]


def test_tables_in_another_order_are_joined_or_refused(tmp_path):
    def joined(design, outputs, **options):
        design.to_csv(tmp_path / "x.csv", index=False)
        outputs.iloc[SHUFFLED].to_csv(tmp_path / "y.csv", index=False)
        return np.hstack(open_ensemble(tmp_path / "y.csv", tmp_path / "x.csv", **options))

    np.testing.assert_allclose(joined(X, X.join(Y)), X.join(Y))
    for name, label in (("Run #", None), ("job", None), ("Trial", "trial")):
        tables = (table.assign(**{name: range(1, 31)}) for table in (X, Y))
        np.testing.assert_allclose(joined(*tables, label=label), X.join(Y))
    with pytest.raises(mz.DataError, match="not in order"):
        joined(X, Y.assign(run=range(1, 31)))
    with pytest.raises(mz.DataError, match="different values of a"):
        joined(X, Y.assign(a=X["b"]))


def test_errors_are_in_the_units_of_the_observations_unless_they_say():
    runs = xr.DataArray(Y.to_numpy(), {"site": [1, 2]}, ("run", "site"), attrs={"units": "m"})
    gp, observed = GaussianProcess().fit(X, runs), (1000 * runs[0]).assign_attrs(units="mm")
    matrix = xr.DataArray(np.eye(2), attrs={"units": "cm2"})
    for error in (10.0, 100 * np.eye(2), xr.DataArray(0.01, attrs={"units": "m"}), matrix):
        (spread,) = Calibration(gp, observed, error=error).likelihood.parts[0].spreads
        np.testing.assert_allclose(spread.scale, 0.01)


def test_errors_that_are_ambiguous_or_absent_are_named(caplog):
    gp = GaussianProcess().fit(X, Y)
    with pytest.raises(mz.DataError, match="emulator's order"):
        Calibration(gp, {"q": 0.2, "t": 1.0}, error=[0.01, 5.0])
    Calibration(gp, {"q": 0.2, "t": 1.0}, error={"t": 0.1})
    assert "count as exact: q" in caplog.text


def test_a_wave_does_not_judge_what_its_runs_held_fixed():
    match = HistoryMatch({"t": 1.0}, error=0.01).wave(GaussianProcess().fit(X, Y))
    match = match.wave(GaussianProcess().fit(X.assign(b=0.1), {"t": X["a"] + 0.1}))
    points = {"a": [0.5, 0.9, 0.5], "b": [0.5, 0.1, 0.1]}
    assert list(match.plausible(points)) == [True, True, False]
    assert list(match.implausibility(points) < 3) == [True, True, False]


def test_a_table_of_runs_takes_its_options_or_refuses_them(tmp_path):
    X.to_csv(design := tmp_path / "x.csv", index=False)
    Y.assign(t=Y["t"].mask(Y.index == 3, -7), q=-7).to_csv(runs := tmp_path / "y.csv", index=False)
    x, y = open_ensemble(runs, design, units={"a": "km", "T": "K"}, missing={"t": -7})
    assert (x.attrs["units"], y.attrs["units"]) == ({"a": "km"}, {"t": "K"})
    assert list(y.isna().sum()) == [1, 0]
    with pytest.raises(mz.DataError, match="no column 'tas'"):
        open_ensemble(runs, design, units={"tas": "K"})
    with pytest.raises(mz.SettingsError, match="not valid_range"):
        open_ensemble(runs, design, valid_range={"t": [0, 1]})
