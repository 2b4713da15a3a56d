"""`mizzle emulate`, and `mizzle calibrate` through an emulator."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import mizzle as mz
from mizzle.cli.main import app
from mizzle.emulators import GaussianProcess, open_ensemble

YEARS = np.arange(2000, 2012)
DESIGN = pd.DataFrame(np.random.default_rng(0).random((24, 2)), columns=["rate", "start"])
QUICK = '[inference]\nmethod = "smc"\nparticles = 512\nruns = 8\ness = 100\nseed = 0\n'


def warming(rate, start):
    values = start + np.sqrt(1 + rate * (YEARS - 2000))
    return xr.DataArray(values, {"year": YEARS}, name="tas", attrs={"units": "K"})


RUNS = xr.concat([warming(*row) for row in DESIGN.to_numpy()], "member")


def mizzle(*arguments, code=0):
    result = CliRunner().invoke(app, [*arguments, "--quiet"])
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DESIGN.to_csv("design.csv", index=False)
    warming(0.4, 0.6).to_netcdf("observed.nc")


def check_posterior(path):
    posterior = mz.load(path)["posterior"].to_dataset().mean()
    assert [posterior["rate"], posterior["start"]] == pytest.approx([0.4, 0.6], abs=0.03)


def test_one_netcdf_file_is_emulated_saved_and_calibrated():
    parameters = {name: ("member", column) for name, column in DESIGN.items()}
    RUNS.to_dataset().assign(parameters).to_netcdf("runs.nc")
    settings = ["--set", 'ensemble.parameters=["rate","start"]', "--set", "validation.plot=v.png"]
    assert "coverage" in mizzle("emulate", "ensemble", "--obs", "runs.nc", *settings)
    assert Path("v.png").stat().st_size > 5000
    Path("run.toml").write_text(
        '[emulator]\nfile = "ensemble_emulator.nc"\n'
        f"[error]\ntas = 0.02\n[next_runs]\nruns = 5\n{QUICK}"
    )
    mizzle("calibrate", "run.toml", "--obs", "observed.nc")
    check_posterior("run_fit.nc")
    assert abs(pd.read_csv("next_runs.csv") - [0.4, 0.6]).max(axis=None) < 0.1
    assert "also an input" in mizzle(
        "calibrate", "run.toml", "--out", "ensemble_emulator.nc", code=1
    )


def test_tables_with_a_failed_run_are_calibrated_directly():
    outputs = pd.DataFrame({"early": RUNS[:, 1], "late": RUNS[:, -1]})
    outputs.loc[DESIGN["rate"].idxmax()] = np.nan
    outputs.to_csv("outputs.csv", index=False)
    truth = warming(0.4, 0.6).to_numpy()
    Path("observed.csv").write_text(f"late,early\n{truth[-1]},{truth[1]}\n")
    ensemble = '[ensemble]\nfiles = "outputs.csv"\ndesign = "design.csv"\n'
    Path("run.toml").write_text(f"{ensemble}[error]\nscale = 0.01\n{QUICK}")
    mizzle("calibrate", "run.toml", "--obs", "observed.csv")
    check_posterior("run_fit.nc")
    outputs[:20].dropna().to_csv("outputs.csv", index=False)
    assert "24" in mizzle("calibrate", "run.toml", "--obs", "observed.csv", code=1)


@pytest.mark.parametrize("suffix", ["nc", "csv"])
def test_a_file_for_each_run_is_matched_by_its_number(suffix):
    for number, run in enumerate(RUNS[:12], 1):
        run = run[:3] if number == 5 else run
        path = f"cam6_{number}.{suffix}"
        run.to_netcdf(path) if suffix == "nc" else run.to_series().to_csv(path)
    DESIGN[:12].to_csv("design.csv", index=False)
    np.testing.assert_allclose(open_ensemble("cam6_*", "design.csv")[1]["tas"][5:], RUNS[5:12])
    Path(f"cam6_2.{suffix}").unlink()
    Path(f"cam6_3.{suffix}").write_bytes(b"")
    with pytest.raises(mz.DataError, match="11 files for 12 runs"):
        open_ensemble("cam6_*", "design.csv")
    DESIGN[:12].assign(member=range(1, 13))[::-1].to_csv("design.csv", index=False)
    gp = GaussianProcess().fit(*open_ensemble("cam6_*", "design.csv"))
    assert sorted(gp.failed_) == [2, 3, 5]
    np.testing.assert_allclose(gp.predict(DESIGN[:1])["tas"][0], RUNS[0], atol=0.01)


def test_labelled_tables_are_joined_by_label():
    DESIGN.assign(run=[f"r{i}" for i in range(24)]).to_csv("design.csv", index=False)
    outputs = pd.DataFrame({"Run": [f"r{i}" for i in range(24)], "late": RUNS[:, -1]})
    outputs[:0:-1].to_csv("outputs.csv", index=False)
    design, found = open_ensemble("outputs.csv", "design.csv")
    assert list(design) == ["rate", "start"] and np.isnan(found["late"].iloc[0])
    np.testing.assert_allclose(found["late"][1:], RUNS[1:, -1])


def test_a_function_is_run_on_a_design_and_its_runs_are_kept():
    Path("model.py").write_text("def line(a, b, c):\n    return {'y': a + b * c}\n")
    prior = 'a = { distribution = "Uniform", low = 0, high = 1 }'
    Path("run.toml").write_text(
        f'[model]\nname = "model.py:line"\noptions = {{ b = 2 }}\n'
        f"[parameters]\nc = 3\n[priors]\n{prior}\n"
    )
    mizzle("emulate", "run.toml", "--set", "design.runs=8", "--seed", "0")
    mizzle("emulate", "ensemble", "--obs", "run_emulator_runs.nc")
    for path in ("run_emulator.nc", "ensemble_emulator.nc"):
        mean = GaussianProcess.load(path).predict({"a": 0.5, "c": 3})
        assert float(mean["y"]) == pytest.approx(6.5, abs=0.01)


def test_a_stopped_design_resumes_unless_its_code_has_changed():
    Path("model.py").write_text(
        "from pathlib import Path\n"
        "def line(a):\n"
        "    with open('calls', 'a') as calls:\n"
        "        calls.write('.')\n"
        "    if Path('calls').stat().st_size == 10:\n"
        "        raise KeyboardInterrupt\n"
        "    return {'y': 2 * a}\n"
        "def other(a):\n"
        "    return {'y': a}\n"
    )
    prior = 'a = { distribution = "Uniform", low = 0, high = 1 }'
    Path("run.toml").write_text(
        f'[model]\nname = "model.py:line"\n[design]\nruns = 12\n[priors]\n{prior}\n'
    )
    mizzle("emulate", "run.toml", code=130)
    assert "run with other" in mizzle(
        "emulate", "run.toml", "--set", "model.name=model.py:other", code=1
    )
    mizzle("emulate", "run.toml")
    runs = mz.load("run_emulator_runs.nc")
    np.testing.assert_array_equal(runs["y"], 2 * runs["a"])
    # Only the batch that was cut short is made again.
    assert len(Path("calls").read_text()) == 14 and not list(Path().glob("*checkpoint*"))


def test_the_shipped_run_file_works_without_scikit_learn():
    code = "import sys\nfrom mizzle.cli.main import app\napp(sys.argv[1:], standalone_mode=False)"
    code += "\nassert 'sklearn' not in sys.modules"
    arguments = ["emulate", "energy_balance_emulator", "--set", "design.runs=60", "--seed", "0"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True)
    assert GaussianProcess.load("energy_balance_emulator_emulator.nc").rank_.keys() == {
        "tas",
        "rndt",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["emulate", "ensemble"], "needs `files`"),
        (["emulate", "ensemble", "--obs", "design.csv"], "Say where the parameters are"),
        (["emulate", "ensemble", "--set", "emulator.kernel=matern"], "Did you mean 'matern"),
        (["calibrate", "emulated", "--obs", "observed.nc"], "or a saved emulator"),
        (
            ["calibrate", "emulated", "--obs", "observed.nc", "--set", "emulator.file=observed.nc"],
            "not a saved emulator",
        ),
        (["calibrate", "one_cloud", "--set", "error.scale=1"], "through an emulator"),
    ],
)
def test_mistakes_are_named(arguments, message):
    assert message in mizzle(*arguments, code=1)
