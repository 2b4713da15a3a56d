"""Calibrating the energy balance: twin experiments, published values, and files as they come."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import mizzle as mz
from mizzle import dist
from mizzle.cli.main import app
from mizzle.models import EnergyBalance, abrupt_4xco2

# Cummins, Stephenson and Stott (2020).
HADGEM2_ES = {
    "forcing_decay": 1.73,
    "capacity_1": 3.62,
    "capacity_2": 9.47,
    "capacity_3": 98.66,
    "feedback": 0.54,
    "coupling_2": 2.39,
    "coupling_3": 0.63,
    "efficacy": 1.59,
    "forcing_noise": 0.43,
    "surface_noise": 0.32,
    "forcing_4xco2": 6.35,
}


def twin(seed, params=HADGEM2_ES, layers=3, first=1):
    run = mz.simulate(
        EnergyBalance(layers=layers, stochastic=True), np.arange(151), params=params, seed=seed
    )
    return (
        run[["tas", "rndt"]]
        .reset_coords(drop=True)
        .rename(time="year")
        .isel(year=slice(first, None))
    )


@pytest.fixture(scope="module")
def record():
    return twin(0)


@pytest.fixture(scope="module")
def cmip5(shared_data):
    table = pd.read_csv(shared_data / "energy_balance" / "cmip5_cummins.csv")
    runs = table[table["experiment"] == "abrupt4xCO2"]
    return runs.set_index(["model", "year"])[["tas", "rndt"]].to_xarray()


def score(data, **options):
    return mz.trace(abrupt_4xco2(data, **options), HADGEM2_ES)["response"].log_prob.item()


def test_maximum_likelihood_gives_the_published_values(cmip5):
    flat = dict.fromkeys(HADGEM2_ES, dist.Flat(low=0))
    model = mz.with_priors(abrupt_4xco2(cmip5.sel(model="MOHC")), flat)
    found = mz.summary(mz.infer(model, "map", seed=1, progress=False))["estimate"]
    assert dict(found[list(HADGEM2_ES)].round(2)) == HADGEM2_ES


def test_the_command_recovers_a_twin_from_a_csv_file_with_gaps(tmp_path):
    table = twin(1).to_dataframe().drop([40, 41, 99])
    table.set_index(table.index + 1849).to_csv(tmp_path / "run.csv")
    arguments = ["--obs", tmp_path / "run.csv", "--out", tmp_path / "fit.nc", "--seed", "0"]
    result = CliRunner().invoke(app, ["calibrate", "abrupt_4xco2", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    fit = mz.load(tmp_path / "fit.nc")
    found, truth = mz.summary(fit), pd.Series({**HADGEM2_ES, "ecs": 6.35 / 1.08})
    assert fit.attrs["converged"]
    assert (abs(found["mean"] - truth) / found["sd"]).max() < 3
    # Its prior has a deviation of 3.5 K.
    assert found.loc["ecs", "sd"] < 0.6 and found.loc["ecs", "units"] == "K"


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_two_layers_are_recovered_and_predict_their_record(dtype, device):
    truth = {"feedback": 1.3, "efficacy": 1.4, "forcing_4xco2": 7.0}
    data, options = twin(1, truth, layers=2), {"seed": 0, "dtype": dtype, "device": device}
    model = abrupt_4xco2(data, layers=2)
    fit = mz.infer(model, "svi", progress=False, **options)
    found = mz.summary(fit, list(truth))
    assert (abs(found["mean"] - pd.Series(truth)) < 3 * found["sd"]).all()
    drawn = mz.predict(model, fit, draws=400, **options)["posterior_predictive"]["response"]
    low, high = drawn.quantile([0.05, 0.95], ["chain", "draw"])
    seen = data.to_dataarray("series")
    assert 0.84 < ((low < seen) & (seen < high)).mean() < 0.96


def test_a_record_means_the_same_however_it_is_labelled(record):
    years = record["year"].to_numpy()
    noleap = xr.date_range(
        "1850-07-02", periods=150, freq="365D", calendar="noleap", use_cftime=True
    )
    versions = [
        *(record.assign_coords(year=years + shift) for shift in (-1, -0.5, 100, 1849, 1849.5)),
        record.isel(year=slice(None, None, -1)),
        record.expand_dims(member=["r1"]),
        record.rename(year="time").assign_coords(time=noleap),
        record.rename(year="time").assign_coords(
            time=xr.date_range("1850", periods=150, freq="YE")
        ),
        record.assign(tas=record["tas"].assign_attrs(units="degC")),
        record.assign(rndt=(1000 * record["rndt"]).assign_attrs(units="mW m-2")),
        record.rename(year="Year", tas="TAS"),
        twin(0, first=0),
    ]
    np.testing.assert_allclose([score(data) for data in versions], score(record), rtol=1e-10)


def test_missing_years_are_the_same_as_missing_values(record):
    gone = record["year"].isin([1, 2, 3, 70])
    late = record.sel(year=~gone)
    expected = score(record.where(~gone))
    assert score(late) == pytest.approx(expected) and expected != pytest.approx(score(record))
    calendar = late.assign_coords(year=late["year"] + 1849)
    assert score(calendar, first_year=1850) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda r: r.assign(tas=r["tas"] + 287), "Subtract the mean of the control run"),
        (lambda r: r.assign(tas=r["tas"] + 13.5), "Subtract the mean of the control run"),
        (lambda r: r.assign(rndt=-r["rndt"]), "positive downward"),
        (lambda r: r.assign(rndt=r["rndt"] + 240), "net flux"),
        (lambda r: r.assign(tas=("year", 0.03 * np.arange(150))), "abrupt quadrupling"),
        (lambda r: r.assign_coords(year=r["year"] + 1849).isel(year=slice(20, None)), "first_year"),
        (lambda r: r.assign_coords(year=r["year"] + 50), "first_year"),
        (lambda r: r.assign_coords(year=r["year"] / 12), "annual means"),
        (lambda r: r.expand_dims(model=2), "Select one run"),
        (lambda r: r.rename(rndt="rndt_anomaly"), "no variable 'rndt'"),
        (lambda r: r.isel(year=slice(5)), "10 or more"),
        (lambda r: r["tas"], "Dataset"),
    ],
)
def test_a_record_that_would_mislead_is_refused(record, spoil, message):
    with pytest.raises(mz.DataError, match=message):
        abrupt_4xco2(spoil(record))


def test_the_shipped_simulation_warms_as_its_forced_response_says(tmp_path):
    path = tmp_path / "run.nc"
    arguments = ["simulate", "energy_balance", "--out", str(path), "--seed", "0"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    run = mz.load(path)
    forced = EnergyBalance("1pct_co2").response({"feedback": 1.1}, run["time"])["tas"]
    assert 0.01 < abs(run["tas"].mean("member") - forced.numpy()).max() < 0.15


@pytest.mark.slow
def test_every_cmip5_model_converges_near_its_gregory_estimate(cmip5, shared_data):
    table = pd.read_csv(shared_data / "energy_balance" / "geoffroy2013_table.csv", index_col="key")
    for name in cmip5["model"].to_numpy():
        fit = mz.infer(abrupt_4xco2(cmip5.sel(model=name)), seed=0, progress=False)
        # A straight line misses the efficacy, and so mostly falls short.
        assert 0.92 < 2 * fit["posterior"]["ecs"].median() / table.loc[name, "T4x"] < 1.35


@pytest.mark.slow
def test_the_example_predicts_the_years_that_it_was_not_shown(shared_data):
    example = runpy.run_path(Path(__file__).parents[3] / "examples" / "observed_warming.py")
    table, scores = example["main"](shared_data / "energy_balance")
    assert 2.5 < table.loc["ecs", "50%"] < 4 and -1.6 < table.loc["aerosol_forcing", "50%"] < -0.7
    assert (scores["in 90% interval"] >= 16).all()
    assert (scores["rms error"] < scores["that of the trend"]).all()
