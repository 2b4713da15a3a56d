import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from typer.testing import CliRunner

import mizzle as mz
from mizzle.cli.main import app
from mizzle.models import make_cloud_sequence

USER_CODE = """
import mizzle as mz
from mizzle import dist
from settings_beside_it import ERROR

def warming(start=0.0):
    rate = mz.sample("rate", dist.Normal(0, 1), units="K")
    mz.sample("tas", dist.Normal(start + rate, ERROR), units="K")

def from_dataset(observations):
    rate = mz.sample("rate", dist.Normal(0, 1))
    mz.sample("y", dist.Normal(rate, ERROR), obs=observations["tas"])

def guide():
    scale = mz.param("scale", 1.0, dist.constraints.positive)
    mz.sample("rate", dist.Normal(mz.param("loc", 0.0), scale))

def broken():
    return {}["missing key"]
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = make_cloud_sequence(10.0, -5.0, variability=0.1, frames=5, size=64, seed=0)
    for index in range(5):
        frames.isel(time=index).to_netcdf(f"frame{index}.nc")
    (0 * frames).to_netcdf("blank.nc")
    Path("study [1]").mkdir()
    Path("study [1]/models.py").write_text(USER_CODE)
    Path("study [1]/settings_beside_it.py").write_text("ERROR = 1.0")
    xr.Dataset({"tas": ("year", [2.0, np.nan, 4.0], {"units": "K"})}).to_netcdf("study [1]/tas.nc")
    return tmp_path


def calibrate(*arguments):
    return CliRunner().invoke(app, ["calibrate", *arguments])


def mean_in(path, name):
    return float(mz.load(path)["posterior"][name].mean())


@pytest.mark.parametrize(
    "files", [["frame*.nc"], [f"frame{index}.nc" for index in range(5)]], ids=["quoted", "expanded"]
)
def test_the_shipped_cloud_run(folder, files):
    result = calibrate("cloud_advection", "--obs", *files, "--out", "wind.nc", "--seed", "0")
    assert result.exit_code == 0 and "m s-1" in result.stdout
    assert (mean_in("wind.nc", "u"), mean_in("wind.nc", "v")) == pytest.approx((10, -5), abs=0.4)
    assert mz.load("wind.nc")["observed_data"].sizes["wind_time"] == 4


def test_the_installed_command(folder):
    command = [Path(sys.executable).with_name("mizzle"), "calibrate", "one_cloud", "--seed", "0"]
    subprocess.run(
        [*command, "--method", "svi", "--set", "observations.values.position=80"], check=True
    )
    assert mean_in("one_cloud_fit.nc", "speed") == pytest.approx(7.4, abs=0.05)
    failed = subprocess.run([*command, "--obs", "absent.nc"], capture_output=True, text=True)
    assert (failed.returncode, failed.stderr) == (1, "Error: There is no file absent.nc.\n")


@pytest.mark.parametrize(
    ("model", "rest", "expected"),
    [
        ("warming", "", 2.0),
        ("warming", "[model.options]\nstart = 3", 0.0),
        ("warming", "[priors.rate]\ndistribution = 'Normal'\nloc = 3\nscale = 1", 3.0),
        (
            "warming",
            "[priors.rate]\ndistribution = 'Truncated'\nlow = 3\n"
            "base = { distribution = 'Normal', loc = 3, scale = 1 }",
            3 + (2 / 3 / np.pi) ** 0.5,
        ),
        (
            "warming",
            "sites = { tas = 'tas' }\n[inference]\nmethod = 'svi'\nguide = 'models.py:guide'",
            2.0,
        ),
        ("from_dataset", "[inference]\nmethod = 'hmc'\nchains = 4", 2.0),
    ],
)
def test_a_users_own_model_with_paths_relative_to_the_run_file(folder, model, rest, expected):
    text = f"[model]\nname = 'models.py:{model}'\n[output]\npath = 'out.nc'\n"
    text += f"[observations]\nfiles = 't*.nc'\n{rest}"
    Path("study [1]/run.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    result = calibrate("study [1]/run.toml", "--seed", "0", "--quiet")
    assert (result.exit_code, result.stderr) == (0, "")
    assert mean_in("study [1]/out.nc", "rate") == pytest.approx(expected, abs=0.07)


def test_a_fit_that_did_not_converge_ends_with_a_warning(folder):
    result = calibrate("one_cloud", "--method", "hmc", "--set", "inference.draws=12", "--seed", "0")
    assert "WARNING: this fit should not be trusted" in result.stderr
    assert mz.load("one_cloud_fit.nc").attrs["converged"] == 0


CLOUD = ["cloud_advection", "--obs", "frame*.nc"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cloud_advection", "--obs", "absent*.nc"], "No file matches absent*.nc"),
        (["cloud_advection"], "needs observations. Give --obs"),
        (["cloud_advection", "--obs", "frame0.nc"], "only one frame"),
        (["cloud_advection", "--obs", "blank.nc"], "no cloud to follow"),
        (["cloud_advektion"], "Did you mean 'cloud_advection'"),
        (["frame0.nc"], "Cannot read frame0.nc as TOML"),
        (["study [1]/models.py:warming"], "`mizzle init study [1]/models.py:warming` writes one"),
        (["lorenz63"], "[simulation], which is for `mizzle simulate`"),
        ([*CLOUD, "--set", "model.paths.fit=./wind.nc"], "is also an input"),
        (
            [*CLOUD, "--set", "priors.u={distribution='Normal', loc='0', scale=1}"],
            "text '0' for loc",
        ),
        (["one_cloud", "--set", "model={name='Lorenz63'}"], "its observations are files"),
        (
            [*CLOUD, "--set", "model.options.variable=clod"],
            "no variable 'clod'. Did you mean 'cloud'",
        ),
        (
            [*CLOUD, "--set", "model.options.varible=cloud"],
            "no option 'varible'. Did you mean 'variable'",
        ),
        (
            [*CLOUD, "--set", "inferense.method=hmc"],
            "no setting 'inferense'. Did you mean 'inference'",
        ),
        ([*CLOUD, "--set", "observations.file=x"], "[observations] has no setting 'file'"),
        ([*CLOUD, "--set", "inference.metod=hmc"], "no setting 'metod'. Did you mean 'method'"),
        ([*CLOUD, "--set", "inference.seed=soon"], "[inference] cannot take seed = 'soon'"),
        ([*CLOUD, "--set", "priors.u={distribution='Normal', mean=0}"], "Normal takes loc, scale"),
        ([*CLOUD, "--set", "priors.w={distribution='Normal', loc=0, scale=1}"], "no site 'w'"),
        ([*CLOUD, "--set", "seed=1"], "seed belongs under [inference]"),
        ([*CLOUD, "--set", "nonsense"], "KEY=VALUE"),
        (["one_cloud", "--set", "observations.values.place=3"], "no site 'place'"),
        (["one_cloud", "--set", "model.name=study [1]/models.py:warmng"], "Did you mean 'warming'"),
        (["one_cloud", "--set", "model={name='study [1]/models.py:broken'}"], "models.py, line 19"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_the_old_output(folder, arguments, message):
    Path("wind.nc").write_text("earlier result")
    result = calibrate(*arguments, "--out", "wind.nc")
    assert result.exit_code == 1 and len(result.stderr.splitlines()) == 1
    assert message in result.stderr
    assert Path("wind.nc").read_text() == "earlier result"


def test_the_output_may_not_replace_an_observation(folder):
    assert "also an observation file" in calibrate(*CLOUD, "--out", "frame1.nc").stderr


def test_the_output_may_not_replace_the_users_code(folder):
    assert all("is a folder" in calibrate("one_cloud", "--out", n).stderr for n in (".", "new/"))
    assert "is netCDF" in calibrate("one_cloud", "--out", "study [1]/models.py").stderr
    assert Path("study [1]/models.py").read_text() == USER_CODE


def test_the_arguments_of_infer_are_keys_and_only_tables_in_use_are_recorded(folder):
    keys = ["--set=inference.log_likelihood=true", "--set=inference.predictions=64"]
    assert calibrate("one_cloud", *keys).exit_code == 0
    fit = mz.load("one_cloud_fit.nc")
    assert 32 < fit["posterior_predictive"]["position"].size <= 64
    assert {"prior", "posterior_predictive", "log_likelihood"} < set(fit.children)
    assert set(json.loads(fit.attrs["run_file"])) == {"model", "observations", "inference"}
