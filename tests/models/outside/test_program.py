import shutil
import signal
import subprocess
import sys
import time
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import mizzle as mz
from mizzle import dist
from mizzle.models.outside.calibration import simulator_model
from mizzle.models.outside.program import ProgramSimulator

EXAMPLES = Path(__file__).parents[3] / "examples"
SCRIPT = """#!/bin/sh
read a < input.txt
echo "a is $a"
case $a in
  1) echo "bad luck" >&2; exit 4 ;;
  2) sleep 60 & echo $! > child; wait ;;
  3) exit 0 ;;
  4) printf 'time,y (K)\\n0,4\\n' > out.csv; exit 0 ;;
  5) printf 'time,y (K)\\n0,NaN\\n1,NaN\\n' > out.csv; exit 0 ;;
esac
printf 'time,y (K)\\n0,%s\\n1,7\\n' $a > out.csv
"""


@pytest.fixture
def make(tmp_path, monkeypatch):
    folder = tmp_path / "a folder; with $odd (name)"
    folder.mkdir()
    monkeypatch.chdir(folder)
    Path("input.txt").write_text("{{a}}\n")

    def make(script=None, command="./model", output="out.csv", **options):
        if script or not Path("model").exists():
            Path("model").write_text(script or SCRIPT)
            Path("model").chmod(0o755)
        return ProgramSimulator(command, "input.txt", output, **options)

    return make


def ends_soon(pid):
    for _ in range(200):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
        if state.strip()[:1] in (b"", b"Z"):
            return True
        time.sleep(0.05)
    return False


def test_the_user_may_read_the_output(make):
    simulator = make(read=lambda path: {"total": np.loadtxt(path, delimiter=",", skiprows=1).sum()})
    assert simulator.run({"a": [0.5, 10]})["total"].values.tolist() == [8.5, 18]


def test_each_kind_of_failure_is_recorded_and_a_hang_leaves_no_process(make):
    simulator = make(time_limit=1, workers=3)
    runs = simulator.run({"a": [0.5, 1, 2, 3, 4, 5]})
    expected = ["", "status 4", "time limit of 1 s", "wrote no out.csv", "shape", "no finite"]
    assert all(part in found for part, found in zip(expected, runs["failure"].values, strict=True))
    assert runs["y"].dims == ("run", "time") and runs["y"].attrs["units"] == "K"
    assert runs["y"][0].values.tolist() == [0.5, 7] and runs["y"][1:].isnull().all()
    assert "bad luck" in simulator.failures[0].with_log()
    assert ends_soon(int((simulator.failures[1].folder / "child").read_text()))
    assert len(next(Path("runs").glob("*/failures.log")).read_text().splitlines()) == 5

    again = make(time_limit=1)
    xr.testing.assert_identical(again.run({"a": [0.5, 1, 2, 3, 4, 5]}), runs)
    assert again.runs_made == 0
    for options, retried in (
        ({"time_limit": 1.1}, 1),
        ({"time_limit": 0.5, "retry_failed": True}, 2),
    ):
        other = make(**options)
        other.run({"a": [0.5, 1, 2]})
        assert other.runs_made == retried


def test_stale_runs_are_never_reused(make):
    Path("inner").write_text("#!/bin/sh\necho 1")
    Path("inner").chmod(0o755)
    Path("data").write_text("10")
    script = (
        '#!/bin/sh\nread a < input.txt\nb=$("$(dirname "$0")/inner")\n'
        "printf 'y\\n%s\\n' $((a + b + $(cat data) + 100)) > out.csv\n"
    )
    simulator = make(script, inputs="data")
    assert float(simulator(a=0)["y"]) == 111
    for file, text, expected in (
        ("input.txt", "1{{a}}\n", 121),
        ("data", "20", 131),
        ("inner", "#!/bin/sh\necho 2", 132),
        ("model", script.replace("100", "200"), 232),
    ):
        Path(file).write_text(text)
        assert float(simulator(a=0)["y"]) == float(make(inputs="data")(a=0)["y"]) == expected
    assert simulator.runs_made == 5 and not list(Path("runs").rglob("data"))


def test_a_mended_set_up_and_deleted_outputs_are_run_again(make, monkeypatch):
    script = '#!/bin/sh\n[ "$LICENCE" ] || { echo no licence >&2; exit 1; }\necho y > out.csv\n'
    with pytest.raises(mz.ModelError, match=r"(?s)All 2 runs failed.*no licence"):
        make(script + "cat >> out.csv", stdin="input.txt").run({"a": [1, 2]})
    monkeypatch.setenv("LICENCE", "yes")
    for expected in (2, 1, 1):
        simulator = make(stdin="input.txt")
        assert simulator.run({"a": [1, 2]})["y"].values.tolist() == [1, 2]
        assert simulator.runs_made == expected
        next(Path("runs").rglob("out.csv")).unlink()


def test_an_old_output_among_the_inputs_is_not_taken_for_a_runs(make):
    Path("case").mkdir()
    Path("case/out.csv").write_text("y\n1\n")
    with pytest.raises(mz.ModelError, match="wrote no"):
        make("#!/bin/sh\n", output="case/out.csv", inputs="case").run({"a": [1]})
    assert Path("case/out.csv").exists()


def test_runs_go_side_by_side_inside_a_model(make, tmp_path):
    # Each run waits for a second to have begun, but for the one that traces the model.
    script = (
        f"#!/bin/sh\ntouch {tmp_path}/began.$$\n"
        f"while [ $(ls {tmp_path} | grep -c began) = 2 ]; do sleep 0.02; done\n"
        "echo y > out.csv; cat input.txt >> out.csv\n"
    )
    simulator = make(script, workers=2, time_limit=10)
    model = simulator_model(simulator, {"y": 1.0}, {"a": dist.Normal(0.0, 1.0)}, 1.0)
    assert mz.predict(model, draws=6, seed=0).prior_predictive["y"].notnull().all()


def test_netcdf_from_a_script_with_an_interpreter(make):
    xr.Dataset({"tas": ("lat", [1.0, 2.0], {"units": "K"})}, {"lat": [0, 30]}).to_netcdf("made.nc")
    Path("copy.sh").write_text("cp made.nc result")
    runs = make(command=["sh", "copy.sh"], output="result", inputs=["made.nc"]).run({"a": [1, 2]})
    assert runs["tas"].sel(lat=30).values.tolist() == [2, 2]


@pytest.mark.parametrize(
    "stop", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_runs_end_with_python_and_do_not_pass_for_finished(make, stop):
    make()
    code = (
        "from mizzle.models.outside.program import ProgramSimulator as P; import signal\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "P('./model', 'input.txt', 'out.csv', workers=2).run({'a': [0, 2]})"
    )
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as python:
        while not any(file.read_text() for file in Path("runs").glob("*/running*/child")):
            assert python.poll() is None
            time.sleep(0.05)
        child = int(next(Path("runs").glob("*/running*/child")).read_text())
        time.sleep(0.2)
        python.send_signal(stop)
    assert ends_soon(child)
    again = make(time_limit=0.3)
    assert "time limit" in again.run({"a": [0, 2]})["failure"].values[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "./model --fast"}, "as a list"),
        ({"command": "input.txt"}, "not executable"),
        ({"command": ["./model", "{{a}}"]}, "never into the command"),
        ({"output": "../out.csv"}, "all runs would share"),
        ({"inputs": "."}, "holds the folder for runs"),
        ({"inputs": "absent"}, "no file"),
        ({"time_limit": 0}, "time_limit"),
    ],
)
def test_bad_set_ups_are_refused(make, options, message):
    with pytest.raises(mz.SettingsError, match=message):
        make(**options)


@pytest.fixture
def slab(tmp_path, monkeypatch):
    """The compiled example, and noisy observations of a feedback of 0.9 and a capacity of 7."""
    if not shutil.which("gfortran"):
        pytest.skip("no gfortran")
    monkeypatch.chdir(tmp_path)
    subprocess.run(["gfortran", EXAMPLES / "slab_ocean.f90", "-o", "slab_ocean"], check=True)
    shutil.copy(EXAMPLES / "slab_ocean.nml", tmp_path)
    years = np.arange(2, 31, 2)
    tas = slab_ocean(0.9, 7.0, years) + 0.1 * np.random.default_rng(0).normal(size=len(years))
    return xr.Dataset({"tas": ("year", tas)}, {"year": years})


def slab_ocean(feedback, capacity, years):
    return 3.7 / feedback * (1 - (1 - feedback / capacity) ** years)


def exact_moments(seen):
    grids = np.meshgrid(np.linspace(0.7, 1.1, 200), np.linspace(5, 9, 200))
    misfit = (
        slab_ocean(*(grid[..., None] for grid in grids), seen["year"].values) - seen["tas"].values
    )
    logs = np.log(grids)
    prior = -(logs[0] ** 2 + (logs[1] - 2) ** 2) / 0.5 - logs.sum(0)
    weights = np.exp(prior - (misfit**2).sum(-1) / 0.02)
    means = np.array([np.average(grid, weights=weights) for grid in grids])
    return means, np.sqrt([np.average(grid**2, weights=weights) for grid in grids] - means**2)


def test_a_fortran_program_is_calibrated_while_runs_crash_and_hang(slab):
    simulator = ProgramSimulator(
        "./slab_ocean", "slab_ocean.nml", "slab_ocean.csv", time_limit=1, workers=4
    )
    priors = {"feedback": dist.LogNormal(0.0, 0.5), "capacity": dist.LogNormal(2.0, 0.5)}
    model = simulator_model(simulator, slab, priors, 0.1, fixed={"weakest": 0.5})
    fit = mz.infer(model, "eki", members=24, seed=1, progress=False)
    mean, deviation = exact_moments(slab)
    found = np.array([fit.posterior[name].item() for name in priors])
    np.testing.assert_allclose((found - mean) / deviation, 0, atol=0.3)
    reasons = {failure.reason for failure in simulator.failures}
    assert reasons == {"exited with status 1", "passed the time limit of 1 s"}
    assert fit.attrs["failed_evaluations"] > 0


@pytest.mark.slow
def test_the_shipped_run_file_gives_the_posterior_and_resumes(slab):
    slab.to_dataframe().to_csv("observed.csv")
    Path("run.toml").write_text(
        (resources.files("mizzle.configs") / "outside_program.toml").read_text()
    )
    command = [
        Path(sys.executable).with_name("mizzle"),
        "calibrate",
        "run.toml",
        "--obs",
        "observed.csv",
    ]
    command += ["--set", "model.options.time_limit=1", "--set", "model.options.workers=4"]
    counts = []
    for name in ("first.nc", "second.nc"):
        subprocess.run([*command, "--out", name], check=True)
        counts.append({path: path.stat().st_mtime for path in Path("runs").rglob("*.json")})
    first, second = mz.load("first.nc"), mz.load("second.nc")
    xr.testing.assert_equal(first.posterior, second.posterior)
    assert counts[0] == counts[1] and first.attrs["converged"] and first.attrs["failed_evaluations"]
    table, (mean, deviation) = mz.summary(first), exact_moments(slab)
    np.testing.assert_allclose((table["mean"] - mean) / deviation, 0, atol=0.15)
    np.testing.assert_allclose(table["sd"], deviation, rtol=0.1)
    log = next(Path("runs").glob("*/failures.log")).read_text()
    assert "time limit" in log and "status 1" in log


def test_a_file_that_runs_read_is_watched_and_one_that_they_append_to_is_not(make, tmp_path):
    data, log = tmp_path / "data", tmp_path / "log"
    script = '#!/bin/sh\necho ran >> "$2"\necho y > out.csv\ncat "$1" >> out.csv\n'
    for value in (1, 1, 2, 2):
        data.write_text(str(value))
        assert float(make(script, ["./model", data, log])(a=0)["y"]) == value
    assert log.read_text() == 2 * "ran\n"


def test_a_scripts_packages_and_the_files_in_its_options_are_watched(make):
    Path("pkg").mkdir()
    Path("m.py").write_text(
        "import sys\nfrom pkg.physics import K\n"
        "print('y', K * int(open(sys.argv[1].split('=', 1)[1]).read()), sep='\\n')\n"
    )
    for k, data in ((2, 1), (30, 1), (30, 2)):
        Path("pkg/physics.py").write_text(f"K = {k}")
        Path("data").write_text(str(data))
        command = [sys.executable, "-B", "m.py", "--forcing=data"]
        assert float(make(command=command, output="stdout.log")(a=0)["y"]) == k * data
