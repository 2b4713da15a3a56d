"""SLURM and PBS as mock commands. tests/slurm has the real SLURM."""

import json
import os
import shlex
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest

import mizzle as mz
from mizzle.execution.workers import Workers

# A job's id is its process's. It runs unless `hold` exists, and is refused if `refuse` does.
SUBMIT = """
[ -e refuse ] && { cat refuse >&2; exit 1; }
printf '%s\\n' "$@" >arguments
cp "${@: -1}" script
if [ -e hold ]; then sleep 60 >/dev/null 2>&1 & else bash "${@: -1}" >/dev/null 2>&1 & fi
echo $! >>submitted
echo "Welcome to cluster 7"
"""
RUNS = 'runs() { ps -o stat= -p "$1" | grep -qv Z; }\n'
COMMANDS = {
    "sbatch": SUBMIT + "echo $!",
    "qsub": SUBMIT + "echo $!.head",
    "scancel": 'echo "$@" >>cancelled; kill "$@"',
    "qdel": 'echo "$@" >>cancelled; kill "${@%.head}"',
    "squeue": RUNS
    + """[ -e down ] && { echo "Unable to contact slurm controller" >&2; exit 1; }
    for id in $(cat submitted); do runs $id && echo "$id|R|None"; done; true""",
    "qstat": RUNS + 'for id; do runs ${id%.head} || echo "qstat: $id Job has finished" >&2; done',
}
JOBS = {"memory": "3GB", "interface": "lo0" if sys.platform == "darwin" else "lo"}
ODD = "it's 100%j $(touch hit)"


@pytest.fixture
def queue(tmp_path, monkeypatch):
    """The folder of the commands, and of what they note."""
    folder, work = tmp_path / "queue", tmp_path / "work; touch hit"
    folder.mkdir()
    work.mkdir()
    for name, body in COMMANDS.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\ncd {shlex.quote(str(folder))}\n{body}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(work)
    yield folder
    assert not list(tmp_path.rglob("hit")) and not list(tmp_path.rglob(".workers-*"))


def jobs(queue):
    return [int(pid) for pid in (queue / "submitted").read_text().split()]


@pytest.mark.parametrize(
    "kind, directives",
    [
        (
            "slurm",
            "-J mizzle-workers|-p gpu|-A P-1|-n 1|--cpus-per-task=8|--mem=3072M|-t 26:00:00|"
            "--nodes=1|--gpus=2|-x 1",
        ),
        (
            "pbs",
            "-N mizzle-workers|-q gpu|-A P-1|-l select=1:ncpus=8:mem=3072MB:ngpus=2|"
            "-l walltime=26:00:00|-x 1",
        ),
    ],
)
def test_the_script_asks_for_what_was_set(queue, kind, directives):
    settings = {"cores": 8, "workers": 2, "queue": "gpu", "account": "P-1", "directives": ["-x 1"]}
    settings |= {"walltime": "1-02:00:00", "logs": ODD, "setup": ["pwd", "exit 1"]}
    with (
        pytest.raises(mz.ClusterError, match=r"(?s)Job \d+.* ended before.*work; touch hit$"),
        mz.cluster(kind, device="cuda", **JOBS, **settings) as client,
    ):
        client.submit(abs, -1).result()
    lines = (queue / "script").read_text().splitlines()
    prefix = {"slurm": "#SBATCH ", "pbs": "#PBS "}[kind]
    assert lines[2:-5] == [prefix + line for line in directives.split("|")]
    assert shlex.split(lines[-1])[:2] == ["exec", sys.executable]
    if kind == "slurm":
        assert "/it's 100%%j $(touch hit)/" in (queue / "arguments").read_text()


@pytest.mark.parametrize("kind", [pytest.param("slurm", marks=pytest.mark.slow), "pbs"])
def test_a_job_works_keeps_its_key_private_and_is_cancelled(queue, kind, wait_for_the_end_of):
    with (
        pytest.raises(ZeroDivisionError),
        mz.cluster(kind, **JOBS, logs=ODD, setup="export SITE=loaded") as client,
    ):
        assert client.submit(os.getenv, "SITE").result() == "loaded"
        (orders,) = Path(ODD).glob(".*/orders.json")
        assert not (orders.stat().st_mode | orders.parent.stat().st_mode) & 0o077
        assert json.loads(orders.read_text())["address"].startswith("tls://127.0.0.1:")
        assert "PRIVATE KEY" not in (queue / "script").read_text()
        job = psutil.Process(*jobs(queue))
        processes = [job, *job.children(recursive=True)]
        ports = [c.laddr for p in processes for c in p.net_connections() if c.status == "LISTEN"]
        assert [port.ip for port in ports] == ["127.0.0.1"] * 2
        client.submit(divmod, 1, 0).result()
    assert (queue / "cancelled").read_text().startswith(str(job.pid))
    wait_for_the_end_of(processes)


@pytest.mark.slow
def test_an_expired_job_is_replaced_and_a_run_with_none_left_stops(queue, wait_until):
    with (
        pytest.raises(mz.ClusterError, match=r"sbatch refused.*allocation is used up"),
        mz.cluster("slurm", **JOBS) as client,
    ):
        client.wait_for_workers(1)
        psutil.Process(jobs(queue)[0]).terminate()
        wait_until(lambda: len(jobs(queue)) == 2)
        assert client.submit(abs, -1).result() == 1
        (queue / "refuse").write_text("The allocation is used up")
        psutil.Process(jobs(queue)[1]).terminate()
        wait_until(lambda: not client.nthreads())
        list(Workers(client).map(abs, [-1, -2]))


def test_jobs_already_taken_are_cancelled_when_one_is_refused(queue):
    (queue / "hold").touch()
    with (queue / "sbatch").open("a") as sbatch:
        sbatch.write('[ $(wc -l <submitted) -lt 2 ] || echo "QOSMaxSubmitJobPerUserLimit" >refuse')
    with pytest.raises(mz.ClusterError, match="QOSMaxSubmit"), mz.cluster("slurm", jobs=5, **JOBS):
        pass
    assert (queue / "cancelled").read_text().split() == [str(job) for job in jobs(queue)]
    assert len(jobs(queue)) == 2


@pytest.mark.slow
def test_a_controller_that_does_not_answer_has_not_ended_the_job(queue):
    (queue / "down").touch()
    with mz.cluster("slurm", **JOBS, setup="sleep 1") as client:
        assert client.submit(abs, -1).result() == 1
    assert len(jobs(queue)) == 1


@pytest.mark.parametrize(
    "broken, message",
    [
        ("raise ModuleNotFoundError(\"No module named 'mizzle'\")", "No module named 'mizzle'"),
        (
            f"__version__, __path__ = '0.0.1', {[*mz.__path__]}",
            f"have mizzle 0.0.1 in .*other/mizzle, and the run has {mz.__version__}",
        ),
    ],
)
def test_workers_without_this_mizzle_say_so(queue, broken, message):
    Path("other/mizzle").mkdir(parents=True)
    Path("other/mizzle/__init__.py").write_text(broken)
    with (
        pytest.raises(mz.ClusterError, match=message),
        mz.cluster("pbs", **JOBS, setup="export PYTHONPATH=other") as client,
    ):
        client.wait_for_workers(1)


def test_a_job_that_starts_after_a_killed_run_ends_with_the_cause(queue):
    with socket.create_server(("127.0.0.1", 0)) as server:
        closed = server.getsockname()[1]
    setup = [
        "export DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT=0.2s",
        f"sed -i.old -E 's/127.0.0.1:[0-9]+/127.0.0.1:{closed}/' mizzle-logs/.*/orders.json",
    ]
    with (
        pytest.raises(mz.ClusterError, match=f"cannot reach the run.*:{closed}.*`interface`"),
        mz.cluster("slurm", **JOBS, setup=setup) as client,
    ):
        list(Workers(client).map(abs, range(100)))


def test_faults_before_any_job_are_named(queue, monkeypatch):
    Path("file").touch()
    for change, message in [
        ({"interface": "absent0"}, "'absent0' is not a valid network interface"),
        ({"logs": "file/logs"}, "log folder"),
    ]:
        with pytest.raises(mz.ClusterError, match=message), mz.cluster("slurm", **JOBS | change):
            pass
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(mz.ClusterError, match="no sbatch on the PATH"), mz.cluster("slurm", **JOBS):
        pass
    assert not (queue / "submitted").exists()
