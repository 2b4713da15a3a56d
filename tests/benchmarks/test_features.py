import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# Some of each file, which between them use its helpers.
QUICK = [
    *("map", "summary", "load, scalars", "Lorenz96", "CloudAdvection", "trajectory_model", "fit"),
    *("HistoryMatch.design", "letkf", "many files", "read_table", "regrid", "sweep", "fields"),
]
FAULTY = '''
"""Faulty."""
import os, cases, features, harness

def make(size, rng, python, peers={}):
    return cases.Job(python, lambda result: cases.near(result, 1, 0.1), peers=peers)

jobs = {
    "wrong": {"python": lambda: 2},
    "raises": {"python": lambda: 1 / 0},
    "dies": {"python": lambda: os._exit(1)},
    "alone": {"python": lambda: 1, "peers": {"Other": cases.apart("absent", "no:job", None)}},
}
cases.collect = lambda: [
    cases.Case("Faulty", name, 1, "{}", 10, 10, lambda *given, job=job: make(*given, **job))
    for name, job in jobs.items()
]
features.import_everything = lambda: None

def cost(seconds, megabytes):
    return harness.Cost(seconds, seconds, megabytes)

sizes = [
    {"python": cost(1.0, 50.0), "peers": {"Other": (cost(3.0, 0),)}, "flags": []},
    {"python": cost(40.0, 500.0), "peers": {"Other": (cost(30.0, 0),)}, "flags": []},
]
features.print_row(*features.row(cases.Case("", "slow", 7, "{}", 10, 10, None), sizes, "wall"))
features.main()
'''


def run(*words):
    done = subprocess.run([sys.executable, *words], cwd=BENCHMARKS, capture_output=True, text=True)
    rows = [line.split("|")[1:-1] for line in done.stdout.splitlines() if line.startswith("| `")]
    return done, [[cell.strip(" `") for cell in row] for row in rows]


def test_cases_of_each_area_run_and_are_right():
    pattern = f": ({'|'.join(QUICK)})$"
    done, rows = run("features.py", "--check", "--ways", "python", "--only", pattern)
    assert done.returncode == 0, done.stderr
    assert {row[0] for row in rows if row[2]} == set(QUICK)


@pytest.mark.slow
def test_every_case_and_command_runs_and_is_right():
    done, rows = run("features.py", "--check")
    assert done.returncode == 0, done.stderr
    assert len(rows) > 90 and all(row[2] or row[5] for row in rows)


def test_faults_and_slow_corners_are_flagged_and_stop_nothing():
    done, rows = run("-c", FAULTY)
    assert done.returncode == 1
    assert {row[0]: row[-1] for row in rows} == {
        "slow": "time grows, behind Other",
        "wrong": "Python wrong",
        "raises": "Python failed",
        "dies": "crashed",
        "alone": "",
    }
    assert rows[0][-2] == "3.0 / 0.75" and rows[-1][-3] == "Other is not installed"
