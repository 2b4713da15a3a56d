"""Keeps a cluster's nodes running for the length of a block, and ends them after it."""

import abc
import asyncio
import contextlib
import json
import logging
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mizzle
from mizzle.execution.clusters.settings import ClusterError

if TYPE_CHECKING:
    from distributed import Client

    from mizzle.execution.clusters.servers import Roll

logger = logging.getLogger("mizzle")
NODE_PROGRAM = "mizzle.execution.clusters.node"
LOG_LINES = 20


class Launcher(abc.ABC):
    """Starts and ends nodes, which are runs of `NODE_PROGRAM`."""

    logs: Path

    @abc.abstractmethod
    def start(self) -> str:
        """Start one, and return its name."""

    @abc.abstractmethod
    def ended(self, names: list[str]) -> list[str]:
        """Those of these nodes, none of which has a worker now, that are known to have ended."""

    @abc.abstractmethod
    def stop(self, names: list[str]) -> None: ...

    @abc.abstractmethod
    def describe(self, name: str) -> str: ...

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"


def write_orders(contact: dict[str, Any], workers: int, memory: int, gpus: list[str] | bool) -> str:
    """What a node reads. It finds its own GPUs if `gpus` is True."""
    orders = {"workers": workers, "memory": memory, "gpus": gpus, **contact}
    return json.dumps({"version": mizzle.__version__, "path": [*map(str, sys.path)], **orders})


def make_log_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ClusterError(f"Cannot make the cluster's log folder: {error}") from None
    return folder


class Keeper:
    """Its own thread starts and stops the nodes, so that no signal can make it lose one."""

    def __init__(self, launcher: Launcher, client: "Client", roll: "Roll") -> None:
        self.launcher, self.client, self.present = launcher, client, roll.present
        self.nodes: list[str] = []
        self.failure: Exception | None = None
        self.ready, self.stopping = threading.Event(), threading.Event()

    @contextlib.contextmanager
    def keeping(self, nodes: int, first_workers: int) -> Iterator[None]:
        """A block that begins once the nodes are started and `first_workers` have joined."""
        from distributed import KilledWorker

        thread = threading.Thread(target=self._run, args=(nodes, first_workers))
        try:
            thread.start()
            self.ready.wait()
            if self.failure:
                raise self.failure
            yield
            if self.failure:
                logger.warning("The run finished without its workers. %s", self.failure)
        except KilledWorker as error:
            node = str(error.last_worker.name).partition("/")[0]
            raise ClusterError(
                "A task ended every worker that tried it: it crashed, or needs more memory or time "
                f"than a worker has. {self._quote_log(node)}"
            ) from None
        except (Exception, asyncio.CancelledError):
            # Whatever the block raised, it was because the client had been closed under it.
            if self.failure:
                raise self.failure from None
            raise
        finally:
            self.stopping.set()
            if thread.is_alive():
                thread.join()

    def _run(self, nodes: int, first_workers: int) -> None:
        try:
            while len(self.nodes) < nodes and not self.stopping.is_set():
                self.nodes.append(self.launcher.start())
            while not self.stopping.wait(0.5 if self.ready.is_set() else 0.02):
                if not threading.main_thread().is_alive():
                    break
                if sum(len(self.present.get(name, ())) for name in self.nodes) >= first_workers:
                    self.ready.set()
                for name in self.launcher.ended([n for n in self.nodes if not self.present.get(n)]):
                    self._replace(name)
        except Exception as error:
            self.failure = error
            if self.ready.is_set():
                # Otherwise its tasks would wait for ever.
                self.client.close()
        finally:
            self.ready.set()
            self.launcher.stop(self.nodes)

    def _replace(self, name: str) -> None:
        """A node that had worked ran out of time or was killed. One that had not is broken."""
        self.nodes.remove(name)
        try:
            if name not in self.present or not self.ready.is_set():
                raise ClusterError(
                    f"{self.launcher.describe(name)} ended before its workers had started. "
                    f"{self._quote_log(name)}"
                )
            logger.warning("%s ended. Starting another.", self.launcher.describe(name))
            self.nodes.append(self.launcher.start())
        except ClusterError as error:
            # While no node has ever worked, the others are likely to fail alike.
            if not (self.nodes and self.present):
                raise
            logger.warning("Going on with fewer workers. %s", error)

    def _quote_log(self, name: str) -> str:
        log = self.launcher.log(name)
        try:
            lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
        except OSError:
            return (
                "It left no log. Either it was cancelled, or the compute nodes cannot write to "
                f"{log.parent}: set the cluster's `logs` to a folder that they share."
            )
        ending = "".join(f"\n    {line}" for line in lines[-LOG_LINES:])
        return f"The log {log.name} {'ends:' if lines else 'is empty.'}{ending}"
