import tomllib
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import mizzle as mz
from mizzle.cli.main import app
from mizzle.cli.runfile import shipped_run_files

SHIPPED = {name: tomllib.loads(file.read_text()) for name, file in shipped_run_files().items()}
USER_CODE = """
import mizzle as mz
from mizzle import dist

class Decay(mz.ODE):
    dt = 0.1
    variables = {"mass": mz.Variable("mass", "kg", initial=1.0)}
    parameters = {"rate": mz.Parameter("rate", "s-1", 1.0, dist.LogNormal(0, 1), (0, 50))}

    def tendency(self, state, params, time):
        return {"mass": -params["rate"] * state["mass"]}
"""
RUN = """
[model]
name = "decay.py:Decay"
[parameters]
rate = 0.5
[initial]
mass = 2.0
[simulation]
duration = 1.0
every = 0.1
"""


def mizzle(line):
    return CliRunner().invoke(app, [*line.split(), "--quiet"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "decay.py").write_text(USER_CODE)
    (tmp_path / "decay.toml").write_text(RUN)
    return tmp_path


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, run in SHIPPED.items()
        if "duration" in run.get("simulation", {}) and "design" not in run
    ],
)
def test_each_shipped_run_file_runs(name):
    every = SHIPPED[name]["simulation"]["every"]
    result = mizzle(
        f"simulate {name} --seed 0 --set simulation.duration={every} --set simulation.spin_up=0"
    )
    assert result.exit_code == 0, result.output
    run = mz.load(f"{name}_run.nc")
    assert run.sizes["time"] == 2 and all(field.notnull().all() for field in run.values())


def test_a_users_model_is_simulated_continued_and_calibrated(folder):
    assert mizzle("simulate decay.toml --out first.nc").exit_code == 0
    first = mz.load("first.nc")
    np.testing.assert_allclose(first["mass"], 2 * np.exp(-0.05 * np.arange(11)), rtol=1e-6)

    (folder / "more.toml").write_text(RUN.replace("[initial]\nmass = 2.0\n", ""))
    assert mizzle("simulate more.toml --obs first.nc --set parameters.rate=[0.5,1]").exit_code == 0
    ends = mz.load("more_run.nc")["mass"][:, -1]
    np.testing.assert_allclose(ends, 2 * np.exp([-1, -1.5]), rtol=1e-5)
    assert ends["time"] == 2

    (folder / "fit.toml").write_text('[model]\nname = "decay.py:Decay"\n[trajectory]\nerror = 0.01')
    assert mizzle("calibrate fit.toml --obs first.nc --seed 0").exit_code == 0
    table = mz.summary(mz.load("fit_fit.nc"))
    np.testing.assert_allclose(table.loc[["rate", "initial_mass"], "mean"], [0.5, 2], atol=0.002)


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ("--obs mass.csv", "2001-01-02"),
        ("--obs mass.csv --set simulation.spin_up=1", "2001-01-02T00:00:01"),
        ("--obs mass.csv --set simulation.start=1999-05-01", "1999-05-01"),
        ("--set simulation.start=1999-05-01T02:00:00+01:00", "1999-05-01T01"),
    ],
)
def test_a_run_starts_at_a_date_or_where_its_file_ends(folder, options, first):
    (folder / "mass.csv").write_text("date,mass\n2001-01-01,3\n2001-01-02,2\n")
    assert mizzle(f"simulate decay.toml {options}").exit_code == 0
    expected = np.datetime64(first) + np.arange(11) * np.timedelta64(100, "ms")
    assert (mz.load("decay_run.nc")["time"] == expected).all()


def test_a_file_that_is_no_checkpoint_is_never_removed_as_one(folder):
    assert mizzle("simulate decay.toml --out first.nc").exit_code == 0
    result = mizzle("simulate decay.toml --set checkpoint.path=first.nc")
    assert "is not a checkpoint" in result.output and (folder / "first.nc").exists()


def test_a_users_own_run_file_comes_before_a_shipped_one(folder):
    (folder / "decay.toml").rename("lorenz63.toml")
    assert mizzle("simulate lorenz63").exit_code == 0 and "mass" in mz.load("lorenz63_run.nc")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "decay.toml --set parameters.rate=60",
            "outside its bounds, 0 to 50. Its default, 1, works",
        ),
        ("decay.toml --set parameters.rate=40", "under 0.07. dt = 0.04 works"),
        ("decay.toml --set parameters.rate=fast", "Parameter 'rate'"),
        ("decay.toml --set simulation.every=5", "from 2 to"),
        ("decay.toml --set model.options.step=1", "no option 'step'"),
        ("decay.toml --set model.name=one_cloud", "does not step in time"),
        ("one_cloud", "is for `mizzle calibrate`"),
    ],
)
def test_a_mistake_gives_one_line_and_no_file(line, message, folder):
    result = mizzle(f"simulate {line}")
    assert result.exit_code == 1 and message in result.output and not list(folder.glob("*.nc"))


@pytest.mark.parametrize("name", ["Lorenz63", "TwoScaleLorenz96"])
def test_variables_with_the_names_of_coordinates_start_a_run(name, folder):
    start = mz.simulate(getattr(mz.models, name)(), [0.0], seed=0).isel(time=0, drop=True)
    mz.save(start, "start.nc")
    Path("run.toml").write_text(f"model.name = '{name}'\nsimulation = {{duration=0.1, every=0.1}}")
    result = mizzle("simulate run.toml --obs start.nc --out run.nc")
    assert result.exit_code == 0, result.output
    for variable, values in start.items():
        np.testing.assert_allclose(mz.load("run.nc")[variable][0], values)
