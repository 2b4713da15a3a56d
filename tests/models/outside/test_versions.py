"""Runs are reused for as long as they hold, whichever way a simulator finds its own files."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr

import mizzle as mz
from mizzle.models import FunctionSimulator, ProgramSimulator
from mizzle.models.outside import surroundings, versions

DESIGN = {"a": [0.0, 1.0, 2.0]}


@pytest.fixture
def far(tmp_path, monkeypatch):
    """A folder of data outside the project, which is the working folder."""
    for name in ("project", "far away"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("MODEL_DATA", str(tmp_path / "far away"))
    Path("input.txt").write_text("{{a}}\n")
    return tmp_path / "far away"


def script(text):
    Path("model").write_text(f"#!/bin/sh\nread a < input.txt\n{text}\necho y; echo $((a * b))\n")
    Path("model").chmod(0o755)
    return program


def program(command="./model"):
    return ProgramSimulator(command, "input.txt", "stdout.log")


def made(make, gain):
    """How many runs a new simulator makes, once its answer has been checked."""
    simulator = make()
    (output,) = simulator.run(DESIGN).values()
    np.testing.assert_array_equal(output, gain * np.array(DESIGN["a"]))
    return simulator.runs_made


def follows(make, write):
    write(2)
    assert (made(make, 2), made(make, 2)) == (3, 0)
    write(3)
    assert made(make, 3) >= 3 and made(make, 3) == 0


@pytest.mark.parametrize(
    ("text", "file"),
    [
        ('b=$(cat "{far}/gain.dat")', "{far}/gain.dat"),
        ('b=$(cat "$(dirname "$0")/gain.dat")', "gain.dat"),
        ('b=$(cat "$(dirname "$0")/../far away/gain.dat")', "{far}/gain.dat"),
        ("b=$(cat ../../../gain.dat)", "gain.dat"),
        ('b=$(cat "$MODEL_DATA/gain.dat")', "{far}/gain.dat"),
        ('b=$(cat "$(cat "$(dirname "$0")/paths.txt")")', "{far}/gain.dat"),
        ('b=$(cat "$MODEL_DATA/$((1900 + 50))")', "{far}/1950"),
        ('b=$(cat "$(dirname "$0")"/*.dat)', "gain.dat"),
    ],
)
def test_a_file_that_a_script_opens(far, text, file):
    Path("paths.txt").write_text(f"{far}/gain.dat")
    follows(script(text.format(far=far)), lambda b: Path(file.format(far=far)).write_text(f"{b}\n"))


def test_a_project_in_the_temporary_folder_itself(far, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    make = script('b=$(cat "$(dirname "$0")/gain.dat")')
    follows(make, lambda b: Path("gain.dat").write_text(f"{b}\n"))


def test_an_environment_variable_that_a_script_reads(far, monkeypatch):
    follows(script("b=$GAIN"), lambda b: monkeypatch.setenv("GAIN", str(b)))


def test_a_file_whose_path_is_compiled_in(far):
    if not shutil.which("gfortran"):
        pytest.skip("no gfortran")
    Path("m.f90").write_text(
        f"open(8, file='{far}/gain.dat', status='old')\nopen(9, file='input.txt')\n"
        "read(8, *) b\nread(9, *) a\nprint '(a)', 'y'\nprint *, a * b\nend\n"
    )
    subprocess.run(["gfortran", "-ffree-line-length-none", "m.f90", "-o", "model"], check=True)
    follows(program, lambda b: (far / "gain.dat").write_text(f"{b}\n"))


def test_a_package_that_is_run_as_a_module(far, monkeypatch):
    (far / "own").mkdir()
    (far / "own/__init__.py").touch()
    (far / "own/__main__.py").write_text(
        "from .physics import B\nprint('y', B * int(open('input.txt').read()), sep='\\n')"
    )
    monkeypatch.syspath_prepend(far)
    monkeypatch.setenv("PYTHONPATH", str(far))
    command = [sys.executable, "-B", "-S", "-m", "own"]
    follows(lambda: program(command), lambda b: (far / "own/physics.py").write_text(f"B = {b}"))


def read(path):
    with netCDF4.Dataset(path) as file:
        return float(file["gain"][...])


@pytest.mark.parametrize("folder", [None, "runs"])
@pytest.mark.parametrize("way", ["relative", "path", "environment", "computed"])
def test_a_file_that_a_function_opens(far, way, folder):
    target = far / "gain.nc"
    function, file = {
        "relative": (lambda a: a * read("gain.nc"), "gain.nc"),
        "path": (lambda a: a * read(target), target),
        "environment": (lambda a: a * read(os.environ["MODEL_DATA"] + "/gain.nc"), target),
        "computed": (lambda a: a * read(f"{round(1949.9)}.nc"), "1950.nc"),
    }[way]
    same = FunctionSimulator(function)

    def make():
        same.runs_made = 0
        return FunctionSimulator(function, folder=folder) if folder else same

    follows(make, lambda b: xr.Dataset({"gain": b}).to_netcdf(file))


def test_a_module_that_is_imported_inside_the_function(far, monkeypatch):
    def run(a):
        import late_physics

        return late_physics.GAIN * a

    monkeypatch.syspath_prepend(far)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write = (far / "late_physics.py").write_text
    follows(lambda: FunctionSimulator(run, folder="runs"), lambda b: write(f"GAIN = {b}"))


def test_a_change_that_does_not_matter_costs_one_run_and_a_new_file_none(far):
    make = script("b=2")
    Path("notes").write_text("first")
    assert made(make, 2) == 3
    Path("fit.nc").write_text("new")
    assert made(make, 2) == 0
    Path("notes").write_text("second")
    assert (made(make, 2), made(make, 2)) == (1, 0)
    assert [path.name for path in Path("runs").iterdir() if "checking" in path.name] == []


def test_a_noisy_simulator_keeps_its_runs_until_a_file_that_it_names_changes(far):
    def noisy(a):
        return a * np.loadtxt("gain.dat") + np.random.default_rng().normal()

    def run():
        return FunctionSimulator(noisy, folder="runs").run(DESIGN)

    Path("notes").write_text("first")
    Path("gain.dat").write_text("1")
    first = run()
    Path("notes").write_text("second")
    xr.testing.assert_identical(run(), first)
    Path("gain.dat").write_text("100")
    assert run()["output"][2] > 190
    Path("gain.dat").write_text("1")
    xr.testing.assert_identical(run(), first)


@pytest.mark.parametrize("exists", [False, True])
def test_a_log_that_runs_write_makes_no_new_version(far, exists):
    if exists:
        (far / "log").write_text("earlier\n")
    make = script('b=2; echo ran >> "$MODEL_DATA/log"')
    assert [made(make, 2) for _ in range(3)] == [3, 0, 0]


def test_a_set_up_that_is_broken_for_a_day_loses_no_runs(far, monkeypatch):
    make = script('b=2; [ "$LICENCE" ] || exit 1')
    monkeypatch.setenv("LICENCE", "yes")
    assert made(make, 2) == 3
    with monkeypatch.context() as today, pytest.raises(mz.ModelError, match="All 3 runs failed"):
        today.delenv("LICENCE")
        make().run(DESIGN)
    assert made(make, 2) == 0


def test_a_copy_of_a_project_keeps_its_runs_and_follows_its_own_files(far, monkeypatch):
    make = script('b=$(cat "$(dirname "$0")/gain.dat")')
    Path("gain.dat").write_text("2")
    assert made(make, 2) == 3
    monkeypatch.chdir(shutil.copytree(".", far / "copy"))
    assert made(make, 2) == 0
    Path("gain.dat").write_text("3")
    assert made(make, 3) == 3


@pytest.mark.parametrize("shape", [(), (40,)])
def test_counts_that_agree_by_chance_lose_no_runs(far, shape):
    # The stored runs draw 0, and the next two draw one and the same other count.
    counts = np.random.default_rng(0).poisson(1.0, (9, *shape))
    counts[:3], counts[3:5] = 0, counts[3] + 1
    np.save(far / "counts.npy", counts)
    counter = far / "calls.log"

    def storms(a):
        with counter.open("a") as calls:
            print(end=".", file=calls)
        return np.load(far / "counts.npy")[counter.stat().st_size - 1]

    Path("notes").write_text("first")
    first = FunctionSimulator(storms, folder="runs").run(DESIGN)
    Path("notes").write_text("second")
    xr.testing.assert_identical(FunctionSimulator(storms, folder="runs").run(DESIGN), first)


def test_a_noisy_simulator_follows_an_unnamed_file_that_moves_it_far(far):
    def noisy(a):
        return np.loadtxt(f"{round(1949.9)}.dat") + np.random.default_rng().normal(size=20)

    for level in (0, 100):
        Path("1950.dat").write_text(str(level))
        runs = FunctionSimulator(noisy, folder="runs").run(DESIGN)
        assert abs(runs["output"].mean() - level) < 2


def test_a_new_file_in_a_folder_that_is_read_whole(far):
    make = script('b=$(cat "$MODEL_DATA"/*.dat | wc -l)')
    (far / "1.dat").write_text("\n")
    follows(make, lambda b: (far / f"{b}.dat").write_text("\n"))


def test_what_a_study_writes_beside_its_simulator_costs_no_run(far, monkeypatch):
    make = script("b=2  # See README.md and study.py.")
    monkeypatch.setitem(vars(sys.modules["__main__"]), "__file__", str(Path("study.py").absolute()))

    def study(text):
        for name in ("README.md", "study.py", "study.ipynb", "fit.png", "job.log", "slurm-1.out"):
            Path(name).write_text(text)
        other = ProgramSimulator("./model", "input.txt", "stdout.log", folder="other")
        other.run({"a": [len(text)]})

    study("first")
    assert made(make, 2) == 3
    study("second")
    assert made(make, 2) == 0


def test_a_docstring_names_nothing(far):
    def double(a):
        """The results are in fit.csv and nowhere else."""
        return 2 * a

    for text, expected in (("first", 3), ("second", 1)):
        Path("fit.csv").write_text(text)
        assert made(lambda: FunctionSimulator(double, folder="runs"), 2) == expected


def test_a_home_folder_is_not_looked_through(far, monkeypatch):
    monkeypatch.setenv("HOME", str(far))
    (far / "diary").write_text("first")
    follows(script('b=$(cat "$HOME/gain.dat")'), lambda b: (far / "gain.dat").write_text(f"{b}"))
    assert not any("diary" in path.read_text() for path in Path("runs").glob("*/*.json"))


def test_a_crowded_folder_hides_no_other(far, monkeypatch):
    monkeypatch.setattr(surroundings, "_MOST_NEARBY", 10)
    for number in range(30):
        (far / f"{number}.nc").touch()
    make = script('ls "$MODEL_DATA" > list; b=$(cat "$(dirname "$0")"/*.dat)')
    follows(make, lambda b: Path("gain.dat").write_text(f"{b}\n"))


def test_a_long_list_of_files_is_followed_without_reading_them_all(far, monkeypatch):
    monkeypatch.setattr(versions, "_MOST_TO_READ", 1000)
    for number in range(30):
        (far / f"{number}.dat").write_text(" " * 500)
    Path("list.txt").write_text("\n".join(str(far / f"{n}.dat") for n in range(30)))
    read, read_bytes = set(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.add(path) or read_bytes(path))
    make = script('b=$(cat "$(tail -n 1 "$(dirname "$0")/list.txt")")')
    follows(make, lambda b: (far / "29.dat").write_text(f"{b}".rjust(600)))
    assert sum(path.parent == far for path in read) <= 3


def test_a_restart_file_that_runs_rewrite_costs_one_run_in_all(far):
    Path("restart").write_text("earlier")
    make = script('b=2; echo $$ > "$(dirname "$0")/restart"')
    assert (made(make, 2), made(make, 2)) == (3, 1)
    make().run({"a": [5.0]})
    assert made(make, 2) == 0
