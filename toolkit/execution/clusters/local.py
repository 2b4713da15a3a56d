"""Workers on this machine."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mizzle.execution.clusters import resources
from mizzle.execution.clusters.keeper import (
    NODE_PROGRAM,
    Keeper,
    Launcher,
    make_log_folder,
    write_orders,
)
from mizzle.execution.clusters.settings import ClusterSettings

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger("mizzle")


class _Children(Launcher):
    """Unlike dask's LocalCluster, never runs the user's script again or changes its environment."""

    def __init__(self, logs: Path) -> None:
        self.logs, self.orders = logs, ""
        self.children: dict[str, subprocess.Popen[bytes]] = {}
        # The first imports torch while this process imports dask and starts the scheduler.
        self.waiting: str | None = self._spawn()

    def _spawn(self) -> str:
        handle, log = tempfile.mkstemp(".log", "workers-", self.logs)
        name = Path(log).stem
        with os.fdopen(handle, "wb") as errors:
            # In a session of its own, Ctrl-C reaches only the run, which may want to finish a step.
            self.children[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", NODE_PROGRAM, "-", "--name", name],
                stdin=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
                env={**os.environ, "PYTHONUNBUFFERED": "1"},
            )
        return name

    def start(self) -> str:
        name, self.waiting = self.waiting or self._spawn(), None
        pipe = self.children[name].stdin
        assert pipe
        with contextlib.suppress(BrokenPipeError):
            pipe.write(f"{self.orders}\n".encode())
            pipe.flush()
        return name

    def ended(self, names: list[str]) -> list[str]:
        return [name for name in names if self.children[name].poll() is not None]

    def stop(self, names: list[str]) -> None:
        while self.children:
            _, child = self.children.popitem()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=10)
            if child.returncode != 0:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()

    def describe(self, name: str) -> str:
        return "The workers' parent process"


@contextlib.contextmanager
def start_local(settings: ClusterSettings, on_gpus: bool) -> Iterator["Client"]:
    gpus = resources.gpus_for(settings.workers) if on_gpus else []
    with contextlib.ExitStack() as stack:
        logs = settings.logs or stack.enter_context(tempfile.TemporaryDirectory(prefix="mizzle-"))
        launcher = _Children(make_log_folder(Path(logs)))
        stack.callback(launcher.stop, [])
        from mizzle.execution.clusters.servers import start_scheduler

        cores = resources.usable_cores()
        memory = settings.memory_bytes or resources.usable_memory()
        roomy = max(1, memory // (2 * resources.LEAST_MEMORY))
        workers = len(gpus) or settings.workers or min(cores, roomy)
        if workers > cores:
            logger.warning("Starting %d of %d workers: one for each usable core.", cores, workers)
            workers = cores
        resources.check_memory(memory, workers)
        client, roll, contact = stack.enter_context(start_scheduler("127.0.0.1"))
        launcher.orders = write_orders(contact, workers, memory, gpus)
        with Keeper(launcher, client, roll).keeping(1, first_workers=workers):
            yield client
