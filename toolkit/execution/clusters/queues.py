"""Workers in SLURM or PBS jobs."""

import abc
import contextlib
import logging
import math
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dask_jobqueue.pbs import PBSJob
from dask_jobqueue.slurm import SLURMJob
from distributed import Client
from distributed.utils import get_ip_interface

from mizzle.errors import listing
from mizzle.execution.clusters.keeper import (
    NODE_PROGRAM,
    Keeper,
    Launcher,
    make_log_folder,
    write_orders,
)
from mizzle.execution.clusters.resources import check_memory
from mizzle.execution.clusters.servers import start_scheduler
from mizzle.execution.clusters.settings import ClusterError, ClusterSettings
from mizzle.execution.signals import stopping_on_sigterm

logger = logging.getLogger("mizzle")
COMMAND_LIMIT = 120.0
LONGEST_POLL = 30.0


class _Queue(Launcher):
    """dask-jobqueue writes the scripts. Its clusters would not report a refused or dead job."""

    job_class: Any
    status_command: str

    def __init__(self, settings: ClusterSettings, on_gpus: bool, private: Path) -> None:
        self.settings, self.private, self.logs = settings, private, private.parent
        self.workers = settings.workers or (1 if on_gpus else settings.cores or 1)
        self.cores = settings.cores or self.workers
        self.gpus = self.workers if on_gpus else 0
        self.mebibytes = math.ceil((settings.memory_bytes or 0) / 2**20)
        check_memory(self.mebibytes * 2**20, self.workers)
        self.orders = private / "orders.json"
        self.ids: dict[str, str] = {}
        # At a site with several SLURM clusters, an id means nothing without the cluster's name.
        self.where: list[str] = []
        self.reasons = {"None", "Priority", "Resources", "Prolog"}
        self.last_start = self.last_poll = time.monotonic()

    @abc.abstractmethod
    def job_options(self) -> dict[str, Any]:
        """The arguments of `job_class` that differ between queues."""

    @abc.abstractmethod
    def submit_options(self, log: Path) -> list[str]: ...

    @abc.abstractmethod
    def finished(self, ids: list[str]) -> set[str]:
        """A queue that does not answer has finished none."""

    def script(self, name: str) -> str:
        # dask-jobqueue quotes nothing. Paths stay out of directives, which have no sure quoting.
        prologue = [
            f"exec >>{shlex.quote(str(self.log(name)))} 2>&1",
            f"cd {shlex.quote(str(Path.cwd()))}",
            *self.settings.setup,
        ]
        job = self.job_class(
            shlex.quote(str(self.orders)),
            name=name,
            job_name="mizzle-workers",
            cores=self.cores,
            processes=self.cores,
            memory=f"{self.mebibytes}MiB",
            walltime=self.settings.walltime,
            queue=self.settings.queue,
            account=self.settings.account,
            python=f"exec {shlex.quote(sys.executable)} -u -P",
            worker_command=NODE_PROGRAM,
            job_script_prologue=prologue,
            job_directives_skip=[" -e ", " -o "],
            **self.job_options(),
        )
        return str(job.job_script())

    def start(self) -> str:
        name = f"{self.private.name.removeprefix('.')}-{len(self.ids)}"
        script, command = self.private / f"{name}.sh", self.job_class.submit_command
        script.write_text(self.script(name), encoding="utf-8")
        answer = _call(command, *self.submit_options(self.log(name)), str(script))
        # Some sites print a banner first.
        ids = re.findall(r"^(\d+(?:\.[\w.-]+)?)(?:;(\S+))?\s*$", answer.stdout, re.MULTILINE)
        if answer.returncode or not ids:
            said = (answer.stderr + answer.stdout).strip()
            raise ClusterError(f"{command} refused the workers' job: {said}")
        (self.ids[name], site), self.last_start = ids[-1], time.monotonic()
        self.where = [f"--clusters={site}"] if site else []
        return name

    def ended(self, names: list[str]) -> list[str]:
        # Everyone shares the queue's controller, so ask it less often the longer the wait.
        now = time.monotonic()
        if not names or now - self.last_poll < min(LONGEST_POLL, 0.5 + (now - self.last_start) / 5):
            return []
        self.last_poll = now
        finished = self.finished([self.ids[name] for name in names])
        return [name for name in names if self.ids[name] in finished]

    def stop(self, names: list[str]) -> None:
        ids, command = [self.ids[name] for name in names], self.job_class.cancel_command
        if ids and (answer := _call(command, *self.where, *ids)).returncode:
            left = sorted(set(ids) - self.finished(ids))
            if left:
                logger.warning("`%s %s` failed: %s", command, " ".join(left), answer.stderr.strip())

    def describe(self, name: str) -> str:
        return f"Job {self.ids[name]}"


class _Slurm(_Queue):
    job_class, status_command = SLURMJob, "squeue"

    def job_options(self) -> dict[str, Any]:
        gpus = [f"--gpus={self.gpus}"] if self.gpus else []
        return {
            "job_cpu": self.cores,
            "job_mem": f"{self.mebibytes}M",
            "job_extra_directives": ["--nodes=1", *gpus, *self.settings.directives],
        }

    def submit_options(self, log: Path) -> list[str]:
        # SLURM's own messages go here. It expands % in the name, unless that has a backslash.
        special = "\\" if "\\" in str(log) else "%"
        output = str(log).replace(special, 2 * special)
        # Variables such as SBATCH_ACCOUNT outrank a script's directives, but not these.
        chosen = {"partition": self.settings.queue, "account": self.settings.account}
        options = [f"--{option}={value}" for option, value in chosen.items() if value]
        return ["--parsable", f"--output={output}", "--open-mode=append", *options]

    def finished(self, ids: list[str]) -> set[str]:
        options = ["--all", "--noheader", "--format=%i|%t|%r", f"--jobs={','.join(ids)}"]
        answer = _call("squeue", *self.where, *options)
        if answer.returncode and "Invalid job id" not in answer.stderr:
            return set()
        rows = re.findall(r"^(\d+)\|(\w+)\|(.*)$", answer.stdout, re.MULTILINE)
        for job, state, reason in rows:
            # Some, such as PartitionTimeLimit, mean that the job will never start.
            if state == "PD" and reason not in self.reasons:
                self.reasons.add(reason)
                logger.warning("SLURM holds job %s back, for the reason %s.", job, reason)
        return set(ids) - {job for job, _, _ in rows}


class _PBS(_Queue):
    job_class, status_command = PBSJob, "qstat"

    def job_options(self) -> dict[str, Any]:
        gpus = f":ngpus={self.gpus}" if self.gpus else ""
        return {
            "resource_spec": f"select=1:ncpus={self.cores}:mem={self.mebibytes}MB{gpus}",
            "job_extra_directives": list(self.settings.directives),
        }

    def submit_options(self, log: Path) -> list[str]:
        # PBS would deliver its copy of the output only after the job. The script writes the log.
        return ["-j", "oe", "-o", "/dev/null"]

    def finished(self, ids: list[str]) -> set[str]:
        lines = _call("qstat", *ids).stderr.splitlines()
        gone = " ".join(line for line in lines if re.search("Unknown Job|has finished", line))
        return {id for id in ids if re.search(rf"\s{id.partition('.')[0]}\b", gone)}


@contextlib.contextmanager
def start_jobs(settings: ClusterSettings, on_gpus: bool) -> Iterator[Client]:
    kind = {"slurm": _Slurm, "pbs": _PBS}[settings.kind]
    job = kind.job_class
    for command in (job.submit_command, job.cancel_command, kind.status_command):
        if not shutil.which(command):
            raise ClusterError(
                f"There is no {command} on the PATH. Run this where {settings.kind.upper()} jobs "
                "are submitted, or set the cluster's kind to 'local'."
            )
    host = _own_address(settings.interface)
    with (
        stopping_on_sigterm(),
        _private_folder(settings.logs or Path("mizzle-logs").absolute()) as private,
        start_scheduler(host) as (client, roll, contact),
    ):
        queue = kind(settings, on_gpus, private)
        queue.orders.touch(0o600)
        orders = write_orders(contact, queue.workers, queue.mebibytes * 2**20, on_gpus)
        queue.orders.write_text(orders, encoding="utf-8")
        # The run reads its data, and finds any fault in them, while the jobs wait.
        with Keeper(queue, client, roll).keeping(settings.jobs, first_workers=0):
            logger.warning(
                "Submitted %s. Work waits until one starts. The workers' logs go to %s.",
                f"job{'s' * (settings.jobs > 1)} {listing([*queue.ids.values()], limit=5)}",
                queue.logs,
            )
            yield client


def _own_address(interface: str | None) -> str:
    """dask would listen on every interface, and name the one that leads to the internet."""
    try:
        if interface:
            return str(get_ip_interface(interface))
        return socket.gethostbyname(socket.gethostname())
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"Set the cluster's `interface` to the compute nodes' network. {error}"
        ) from None


@contextlib.contextmanager
def _private_folder(logs: Path) -> Iterator[Path]:
    """For the key. It is not in the job's script, which the queue keeps."""
    try:
        folder = tempfile.TemporaryDirectory(
            prefix=".workers-", dir=make_log_folder(logs), ignore_cleanup_errors=True
        )
    except OSError as error:
        raise ClusterError(f"Cannot write to the cluster's log folder: {error}") from None
    with folder as name:
        if Path(name).stat().st_mode & 0o077:
            raise ClusterError(
                f"The file system of {logs} cannot keep the workers' key from other users. Set "
                "the cluster's `logs` to a folder on another."
            )
        yield Path(name)


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    # A user's default filters would hide jobs from us.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        # In its own session, Ctrl-C cannot end it between taking a job and giving the job's id.
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=COMMAND_LIMIT,
            env=variables,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))
