import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import mizzle as mz
from mizzle.cli.main import app
from mizzle.cli.runfile import shipped_run_files

DYNAMICS = """
import mizzle as mz

class Decay(mz.ODE):
    dt = 0.01
    variables = {"mass": mz.Variable("mass\\nleft", "kg", initial=2.0)}
    parameters = {"rate": mz.Parameter("rate", "s-1", 0.5, mz.dist.LogNormal(0, 1))}

    def tendency(self, state, params, time):
        return {"mass": -params["rate"] * state["mass"]}
"""


def mizzle(*words):
    return CliRunner().invoke(app, words)


def follow(advice, *more):
    """Runs the command with which init's output ends."""
    result = mizzle(*shlex.split(advice.stdout.splitlines()[-1])[1:], "--quiet", *more)
    assert result.exit_code == 0, result.output


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_shipped_file_is_listed_and_can_be_copied():
    listed = mizzle("init").stdout
    assert "lorenz96_closure" in listed.partition("calibrate:")[2].partition("\n\n")[0]
    for name, file in shipped_run_files().items():
        result = mizzle("init", name)
        assert f"\n  {name} " in listed and f" {name}.toml" in result.stdout.splitlines()[-1]
        assert tomllib.loads(Path(f"{name}.toml").read_text()) == tomllib.loads(file.read_text())


def test_the_advice_runs_the_copy():
    advice = mizzle("init", "lorenz63", "--out", "my runs/a.toml")
    copy = Path("my runs/a.toml")
    copy.write_text(copy.read_text().replace("dt = 0.01", "dt = 0.005"))
    follow(advice)
    assert mz.load("run.nc").attrs["dt"] == 0.005


def test_a_new_model_is_started_and_finds_a_trend():
    values = 1e5 + np.linspace(-2, 2, 40) + np.random.default_rng(0).normal(0, 0.1, 40)
    rows = (f"{1980 + i},{value}" for i, value in enumerate(values) if not 3 < i < 20)
    Path("observed.csv").write_text("\n".join(["year,tas", *rows]))
    follow(mizzle("init", "trend.py", "--out", "runs/trend.toml"))
    assert mz.load("fit.nc")["posterior"]["change"].mean() == pytest.approx(4, abs=0.15)


def test_dynamics_get_a_simulation_whose_comments_are_their_defaults():
    Path("decay.py").write_text(DYNAMICS)
    follow(mizzle("init", "decay.py:Decay"))
    assert mz.load("run.nc")["mass"][-1] == pytest.approx(2 * np.exp(-0.5))
    text = (
        Path("decay.toml").read_text().replace("# rate =", "rate =").replace("# mass =", "mass =")
    )
    tables = tomllib.loads(text)
    assert (tables["parameters"], tables["initial"]) == ({"rate": 0.5}, {"mass": 2.0})
    assert Path("decay.py").read_text() == DYNAMICS


def test_new_dynamics_are_started_for_each_command():
    follow(mizzle("init", "air.py:Air", "--for", "simulate"))
    truth = mz.load("run.nc")["tas"][::5]
    dates = np.datetime64("2020-01-01T00") + 12 * np.arange(len(truth))
    noisy = truth.to_numpy() + np.random.default_rng(0).normal(0, 0.05, len(truth))
    Path("observed.csv").write_text("\n".join(["time,tas", *map("{}:00,{}".format, dates, noisy)]))
    for command in ("calibrate", "emulate", "assimilate"):
        advice = mizzle("init", "air.py:Air", "--for", command, "--out", f"{command}.toml")
        follow(advice, *["--method", "laplace"] * (command == "calibrate"))
    assert mz.load("fit.nc")["posterior"]["memory"].mean() == pytest.approx(3, abs=0.15)
    assert mz.load("analysis.nc")["analysis"]["tas"][-1] == pytest.approx(truth[-1].item(), abs=0.1)
    found = mz.emulators.GaussianProcess.load("emulator.nc").predict({"level": [288], "memory": 3})
    assert found["tas"][0, -1] == pytest.approx(truth[-1].item(), abs=0.1)


def test_a_function_is_emulated_over_its_arguments():
    Path("f.py").write_text("def f(a, b, top=float('inf'), pair=(1, 'x')): return {'y': a + b**2}")
    follow(mizzle("init", "f.py:f", "--for", "emulate"))
    found = mz.emulators.GaussianProcess.load("emulator.nc").predict({"a": [0.2], "b": 0.5})
    assert found["y"][0] == pytest.approx(0.45, abs=0.01)
    text = Path("f.toml").read_text().replace("# top", "top").replace("# pair", "pair")
    assert tomllib.loads(text)["model"]["options"] == {"top": np.inf, "pair": [1, "x"]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lorenz63", "--out", "mine.py"], "already exists"),
        (["new.py:f", "--out", "mine.py"], "already exists"),
        (["new.py:f", "--out", "new.py"], "both"),
        (["mine.py:g"], "no function 'g'"),
        (["new.py:f", "--for", "calibration"], "Did you mean 'calibrate'"),
        (["lorenz63", "--for", "simulate"], "model of your own"),
        (["lorenz64"], "Did you mean"),
        (["new.py:no name"], "not the name"),
        (["lorenz63", "--out", "mine.py/a.toml"], "Cannot write"),
    ],
)
def test_a_mistake_changes_nothing(words, message):
    Path("mine.py").write_text("def f(): pass")
    result = mizzle("init", *words)
    assert result.exit_code == 1 and message in result.stderr
    assert {p.name: p.read_text() for p in Path().glob("*.*")} == {"mine.py": "def f(): pass"}


def test_help_imports_nothing_heavy():
    code = "from mizzle.cli.main import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", code, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "report" in done.stdout and "typer" in imported
    assert not imported & {"numpy", "torch", "pydantic", "rich", "jinja2"}
