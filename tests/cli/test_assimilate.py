import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import mizzle as mz
from mizzle import assimilation as da
from mizzle.cli.main import app
from mizzle.models import Lorenz96

USER_CODE = """
import mizzle as mz
from mizzle import dist

class Pond(mz.ODE):
    dt = 600.0
    variables = {"warmth": mz.Variable("temperature", "K", initial=290.0)}
    parameters = {"air": mz.Parameter("air temperature", "K", 290.0, dist.Normal(290, 5))}

    def tendency(self, state, params, time):
        return {"warmth": (params["air"] - state["warmth"]) / 7200}

def glow(state):
    return 5.67e-8 * state["warmth"] ** 4
"""
POND = """
[model]
name = "pond.py:Pond"
[observations]
files = "pond.csv"
sites = { warmth = "water" }
units = { water = "degC" }
[initial]
spread = 3.0
[priors.air]
distribution = "Uniform"
low = 280
high = 300
[assimilation]
error = { warmth = 0.2, flux = "flux_sd" }
operators = { flux = "pond.py:glow" }
every = 3600
seed = 1
"""


def assimilate(*words):
    result = CliRunner().invoke(app, ["assimilate", *map(str, words), "--quiet"])
    return result.exit_code, result.output


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_shipped_letkf_reaches_its_score():
    code, output = assimilate("lorenz96_letkf", "--out", "out.nc", "--seed", 3)
    assert code == 0 and "analysis_rmse" in output and "WARNING" not in output
    assert [path.name for path in Path().iterdir()] == ["out.nc"]
    with xr.open_datatree("out.nc") as result:
        analysis, truth = result["analysis"]["x"], result["truth"]["x"]
        assert analysis.sizes == result["forecast"]["x_spread"].sizes == {"time": 1400, "site": 40}
        assert result["ensemble"].sizes["member"] == 7
        errors = np.sqrt(((analysis - truth) ** 2).mean("site"))
    assert errors[400:].mean() == pytest.approx(0.22, rel=0.08)


def test_files_take_the_twins_place_and_a_result_starts_the_next_run():
    truth = mz.simulate(Lorenz96(), 0.05 * np.arange(60), spin_up=5, seed=0)[["x"]]
    observed = truth + np.random.default_rng(0).normal(size=(60, 40))
    mz.save(observed.isel(time=slice(40)), "early.nc")
    mz.save(observed, "all.nc")
    first = ("--set", "initial.from_observations=true", "--set", "initial.spread=1")
    common = ("lorenz96_letkf", "--seed", 0, "--set", "initial.spin_up=0")
    assert assimilate(*common, "--obs", "early.nc", "--out", "first.nc", *first)[0] == 0
    assert (
        assimilate(
            *common, "--obs", "all.nc", "--out", "second.nc", "--set", "initial.files=first.nc"
        )[0]
        == 0
    )
    second = mz.load("second.nc")
    assert "truth" not in second.children and second["analysis"].sizes["time"] == 20
    assert np.sqrt(((second["analysis"]["x"] - truth["x"][40:].data) ** 2).mean()) < 0.35
    code, output = assimilate(
        *common, "--obs", "all.nc", "--out", "first.nc", "--set", "initial.files=first.nc"
    )
    assert code == 1 and "also an input" in output


def test_a_users_model_operator_and_table():
    Path("pond.py").write_text(USER_CODE)
    Path("pond.toml").write_text(POND)
    minutes = np.array([0, 20, 75, 130, 170, 260, 300, 355])
    warmth = 295 - 6 * np.exp(-minutes / 120)
    table = pd.DataFrame(
        {
            "time": pd.Timestamp("2024-06-01") + pd.to_timedelta(minutes, "min"),
            "water": np.where(minutes == 75, -999, warmth - 273.15),
            "flux": 5.67e-8 * warmth**4,
            "flux_sd": 2,
        }
    )
    table.to_csv("pond.csv", index=False, float_format="%.2f")
    code, output = assimilate("pond.toml")
    assert code == 0, output
    result = mz.load("pond_analysis.nc")
    assert result["analysis"].sizes["time"] == 7
    assert result["analysis"]["air"][-1] == pytest.approx(295, abs=0.3)
    assert da.summary(result).loc["used"].dropna().to_dict() == {"flux": 8, "warmth": 7}


def test_members_of_an_outside_model_are_analysed():
    for index, value in enumerate([1.0, 2.0, 3.0]):
        xr.Dataset({"h": ("x", np.full(4, value))}, {"x": np.arange(4.0)}).to_netcdf(f"m{index}.nc")
    xr.Dataset({"h": ("x", [4.0])}, {"x": [1.5]}).to_netcdf("gauge.nc")
    Path("run.toml").write_text(
        '[members]\nfiles = "m?.nc"\nfolder = "next"\n[assimilation]\nerror = 1.0'
    )
    code, output = assimilate("run.toml", "--obs", "gauge.nc", "--method", "etkf")
    assert code == 0, output
    np.testing.assert_allclose(xr.load_dataset("next/m1.nc")["h"], 3.0)
    np.testing.assert_allclose(mz.load("run_analysis.nc")["analysis"]["h_spread"], 0.5**0.5)


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        ("assimilation.members=1", 1, "at least two members"),
        ("assimilation.error=0", 1, "error of 0"),
        ("assimilation.halfwidth=3", 1, "Did you mean 'half_width'"),
        ("twin.cycle=3", 1, "Did you mean 'cycles'"),
        ("assimilation.inflation=0.8", 0, "The filter diverged"),
    ],
)
def test_faults_are_named(change, code, message):
    found, output = assimilate(
        "lorenz96_letkf", "--seed", 0, "--set", "twin.cycles=100", "--set", change
    )
    assert found == code and message in output
    assert Path("lorenz96_letkf_analysis.nc").exists() == (code == 0)


@pytest.mark.slow
def test_cloud_images_recover_the_winds():
    def wind_error(*changes):
        assert assimilate("cloud_winds", "--seed", 1, "--out", "out.nc", *changes)[0] == 0
        return da.summary(mz.load("out.nc"), skip=40).loc["analysis_rmse", ["u", "v"]]

    assert (wind_error() < 0.25 * wind_error("--set", "assimilation.withhold=1")).all()


@pytest.mark.slow
def test_the_storms_analysis_beats_its_background(shared_data):
    files, short = shared_data / "storm1996" / "*", "observations.select.time.to='1996-01-09'"
    code, output = assimilate("storm_winds", "--obs", files, "--seed", 0, "--set", short)
    assert code == 0, output
    scores = da.summary(mz.load("storm_winds_analysis.nc"), skip=4)[["u", "v"]]
    assert (scores.loc["withheld_analysis_rms"] < 0.9 * scores.loc["withheld_forecast_rms"]).all()
    assert (scores.loc["forecast_rms at lead 4"] < scores.loc["persistence_rms at lead 4"]).all()


@pytest.mark.slow
def test_the_radars_analysis_beats_its_background(shared_data):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "radar_filter.py")
    scores = da.summary(example["main"](shared_data / "radar_melbourne"), skip=3)["cloud"]
    assert scores["withheld_analysis_rms"] < 0.8 * scores["withheld_forecast_rms"]
    assert scores["forecast_rms at lead 5"] < 0.8 * scores["persistence_rms at lead 5"]
