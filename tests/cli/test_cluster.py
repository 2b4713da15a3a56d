import os
import signal
import subprocess
import sys

import pytest
import xarray as xr
from typer.testing import CliRunner

import mizzle as mz
from mizzle.cli.main import app
from mizzle.cli.runfile import BaseRunFile, read_run_file

MAIN = "from mizzle.cli.main import main; main()"
WITHOUT_A_TABLE = """
import sys
from mizzle.cli.cluster import ClusterTable
with ClusterTable().open("cuda") as client:
    print(client, {"dask", "distributed", "torch"} & set(sys.modules))
"""


def test_without_a_table_nothing_is_started_or_imported():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_A_TABLE], text=True)
    assert printed == "None set()\n"


def test_the_table_is_read_as_people_write_it(tmp_path):
    (tmp_path / "run.toml").write_text(
        '[cluster]\nkind = "SLURM"\nmemory = "8G"\nwalltime = 02:00:00\naccount = 4711\n'
        'logs = "logs"\nsetup = """\nmodule load netcdf\nulimit -s unlimited\n"""\n',
        newline="\r\n",
    )
    table = read_run_file(str(tmp_path / "run.toml"), {}, BaseRunFile).cluster
    assert (table.walltime, table.account, table.logs) == ("02:00:00", "4711", tmp_path / "logs")
    assert table.setup == ("module load netcdf", "ulimit -s unlimited")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_jobs_and_only_our_notes_are_shown(tmp_path, number):
    commands = {"sbatch": "echo 7", "squeue": "echo '7|PD|Held'", "scancel": "echo $@ >cancelled"}
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    table = ["kind=slurm", "memory=2GB", f"interface={'lo0' if sys.platform == 'darwin' else 'lo'}"]
    large = ["--quiet", "--set=simulation.members=4000", "--set=simulation.every=50"]
    with subprocess.Popen(
        [
            sys.executable,
            "-c",
            MAIN,
            "simulate",
            "lorenz96",
            *large,
            *(f"--set=cluster.{s}" for s in table),
        ],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        notes = [run.stderr.readline(), run.stderr.readline()]
        run.send_signal(number)
        assert not run.stderr.read().partition("Note: Saved")[0].strip()
    assert "Submitted job 7" in notes[0] and "job 7 back, for the reason Held" in notes[1]
    assert run.returncode == 128 + number and (tmp_path / "cancelled").read_text() == "7\n"
    assert not list((tmp_path / "mizzle-logs").iterdir())


def test_workers_change_no_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = ["simulate", "lorenz96", "--seed=0", "--set=simulation.members=2000"]
    run += ["--set=simulation.duration=0.1", "--set=simulation.spin_up=0"]
    for more in (["--out=here.nc"], ["--out=spread.nc", "--set=cluster.workers=2"]):
        result = CliRunner().invoke(app, run + more)
        assert result.exit_code == 0, result.output
    xr.testing.assert_equal(mz.load("spread.nc"), mz.load("here.nc"))
