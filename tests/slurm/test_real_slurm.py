"""Against the SLURM that run.sh starts, and no other."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import xarray as xr

import mizzle as mz

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("MIZZLE_SLURM_FOLDER" not in os.environ, reason="run tests/slurm/run.sh"),
]
JOBS = {"kind": "slurm", "jobs": 2, "cores": 1, "memory": "2GB", "walltime": "00:10:00"}
SLOW_MODEL = """
import os, time
import mizzle as mz

class Slow(mz.models.Lorenz63):
    def step(self, state, params, time_, dt):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        return super().step(state, params, time_, dt)
"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    wait_until(lambda: not queued())


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def queued():
    return output("squeue", "--noheader", "--format=%i").split()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def table(**settings):
    return [f"--set=cluster.{key}={value}" for key, value in settings.items()]


def test_a_shipped_run_file_gives_the_same_result_in_jobs_as_here():
    run = ["mizzle", "simulate", "lorenz96", "--seed=0", "--quiet"]
    run += ["--set=simulation.members=4000", "--set=simulation.duration=10"]
    run += ["--set=simulation.every=5"]
    output(*run, "--out=here.nc")
    # Each process that imports this notes the tasks that it runs.
    Path("spy.py").write_text(
        "import os, distributed\n"
        "class Spy(distributed.WorkerPlugin):\n"
        "    def transition(self, key, start, finish, **_):\n"
        "        if start == 'executing':\n"
        "            print(os.environ['SLURM_JOB_ID'], file=open('tasks', 'a'))\n"
        "async def dask_setup(worker):\n"
        "    await worker.plugin_add(Spy())\n"
    )
    spying = "export DASK_DISTRIBUTED__WORKER__PRELOAD=\"['spy.py']\""
    output(*run, "--out=jobs.nc", *table(**JOBS, queue="short", setup=spying))
    xr.testing.assert_equal(mz.load("jobs.nc"), mz.load("here.nc"))
    assert len(Path("tasks").read_text().split()) > 10
    assert {path.suffix for path in Path("mizzle-logs").iterdir()} == {".log"}


@pytest.mark.parametrize("logs", ["it's 100%j $(touch hit)", "back\\slash %j"])
def test_a_cancelled_job_is_replaced_and_odd_folders_stay_names(logs):
    with mz.cluster(**JOBS | {"jobs": 1}, logs=logs) as client:
        first = client.submit(os.getenv, "SLURM_JOB_ID", pure=False).result()
        listening = [c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"]
        assert set(listening) == {"127.0.0.1"}
        output("scancel", first)
        wait_until(lambda: first not in queued())
        assert client.submit(os.getenv, "SLURM_JOB_ID", pure=False).result(90) != first
    assert [*Path().iterdir()] == [Path(logs)]
    assert "CANCELLED" in min(Path(logs).glob("*.log")).read_text()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"queue": "absent"}, "(?s)sbatch refused.*invalid partition"),
        ({"walltime": "02:00:00"}, "(?s)sbatch refused.*time limit"),
        ({"device": "cuda"}, "(?s)sbatch refused.*gres"),
        ({"setup": "echo no such module; exit 1"}, "(?s)Job .* ended before.*no such module"),
    ],
)
def test_faults_are_named(change, message):
    with pytest.raises(mz.ClusterError, match=message), mz.cluster(**JOBS | change) as client:
        client.submit(abs, -1).result()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_waiting_jobs(number):
    command = ["mizzle", "simulate", "lorenz96", "--set=simulation.members=4000"]
    command += ["--set=simulation.every=50", *table(**JOBS, queue="closed")]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        assert any("PartitionDown" in line for line in run.stderr)
        assert len(queued()) == 2
        run.send_signal(number)
    assert run.returncode == 128 + number and not queued()
    assert not list(Path("mizzle-logs").iterdir())


def test_running_jobs_end_by_themselves_when_the_run_is_killed():
    script = (
        f"import time, mizzle\nwith mizzle.cluster(**{JOBS}) as client:\n"
        "    client.wait_for_workers(2); task = client.submit(time.sleep, 600)\n"
        "    time.sleep(1); print(flush=True); task.result()"
    )
    with subprocess.Popen(["python", "-c", script], stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() and len(queued()) == 2
        run.kill()
    wait_until(lambda: not queued(), 90)


def test_the_example_requeues_itself_until_the_run_is_done(monkeypatch):
    Path("slow.py").write_text(SLOW_MODEL)
    run = ["simulate", "lorenz63", "--seed=0", "--set=model.name=slow.py:Slow"]
    output("mizzle", *run, "--out=unbroken.nc")
    # About a minute of work. SLURM looks for jobs to warn every 30 s.
    monkeypatch.setenv("PAUSE", "0.01")
    limits = ["--time=2", "--signal=B:USR1@70", "--cpus-per-task=1", "--mem=2G"]
    script = Path(__file__).parents[2] / "examples" / "resume.sbatch"
    job = output("sbatch", "--parsable", *limits, script, *run, "--out=resumed.nc")
    wait_until(lambda: not queued(), 400)
    assert "Resuming from" in Path(f"slurm-{job}.out").read_text()
    assert "JobState=COMPLETED" in output("scontrol", "show", "job", job)
    xr.testing.assert_equal(mz.load("resumed.nc"), mz.load("unbroken.nc"))
