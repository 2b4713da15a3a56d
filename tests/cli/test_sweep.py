import numpy as np
import pytest
import xarray as xr
from typer.testing import CliRunner

import mizzle as mz
from mizzle.cli.main import app

MODEL = """
import mizzle as mz
from mizzle import dist

def climate():
    mz.sample("tas", dist.Normal(mz.sample("level", dist.Normal(0, 100)), 1.0), dims="year")
"""
DATA = xr.Dataset(
    {"tas": (("year", "station"), np.random.default_rng(0).normal([0, 5, 9], size=(25, 3)))},
    {"year": np.arange(1990, 2015), "station": ["a", "b", "c"]},
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "run.toml").write_text('model.name = "model.py:climate"\nsweep.dim = "station"')
    DATA.to_netcdf("tas.nc")
    DATA.to_dataframe().to_csv("tas.csv")


def calibrate(line):
    return CliRunner().invoke(app, f"calibrate run.toml --seed 0 --quiet {line}".split())


@pytest.mark.parametrize("line", ["tas.nc", "tas.csv", "tas.nc --set cluster.workers=1"])
def test_each_station_is_calibrated(line):
    result = calibrate(f"--obs {line}")
    assert result.exit_code == 0 and "level[b]" in result.output, result.output
    level = mz.load("run_fit.nc")["posterior"]["level"]
    np.testing.assert_allclose(level.mean(("chain", "draw")), DATA["tas"].mean("year"), atol=0.03)


def test_parameters_are_refused_for_a_model_that_has_none():
    result = CliRunner().invoke(app, ["calibrate", "one_cloud", "--set", "parameters.speed=1"])
    assert result.exit_code == 1 and "[parameters]" in result.output
