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


def follow(advice):
    """Runs the command with which init's output ends."""
    result = mizzle(*shlex.split(advice.stdout.splitlines()[-1])[1:], "--quiet")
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
    values = 280 + np.linspace(-2, 2, 40) + np.random.default_rng(0).normal(0, 0.1, 40)
    rows = (f"{1980 + i},{value}" for i, value in enumerate(values))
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


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lorenz63", "--out", "mine.py"], "already exists"),
        (["new.py:f", "--out", "mine.py"], "already exists"),
        (["new.py:f", "--out", "new.py"], "both"),
        (["mine.py:g"], "no function 'g'"),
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
