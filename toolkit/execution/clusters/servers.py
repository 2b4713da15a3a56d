"""dask's scheduler and worker, without the HTTP servers that take no credentials."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import dask.config
import distributed
from distributed.diagnostics.plugin import SchedulerPlugin

_SCHEDULER_CONFIG = {
    # A simulator that holds the GIL for long misses heartbeats. TCP notices a dead machine.
    "distributed.scheduler.worker-ttl": None,
    # It would drop the workers' copies of the constants between one step and the next.
    "distributed.scheduler.active-memory-manager.start": False,
}


class _WithoutHTTP:
    # dask has no setting for this: dashboard_address=None still opens a port.
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass


class Scheduler(_WithoutHTTP, distributed.Scheduler):
    def __init__(self, **options: Any) -> None:
        with dask.config.set(_SCHEDULER_CONFIG):
            super().__init__(**options)

    async def remove_worker(self, address: str, **options: Any) -> Any:
        # dask blames a death on the worker's waiting tasks too, which would fail those that had
        # merely waited through four jobs' time limits.
        worker = self.workers.get(address)
        if worker and not options.get("expected") and worker.processing & worker.executing.keys():
            for task in worker.processing - worker.executing.keys():
                task.suspicious -= 1
        return await super().remove_worker(address, **options)


class Worker(_WithoutHTTP, distributed.Worker):
    def __init__(self, **options: Any) -> None:
        import torch

        # Forked workers would all draw the same numbers from it. dask reseeds only NumPy's.
        torch.default_generator.seed()
        logging.getLogger("distributed").setLevel(logging.WARNING)
        super().__init__(**options)


class Roll(SchedulerPlugin):
    """The workers of each node, who are named `<node>/<number>`."""

    def __init__(self) -> None:
        self.present: dict[str, set[str]] = {}

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        node = str(scheduler.workers[worker].name).partition("/")[0]
        self.present.setdefault(node, set()).add(worker)

    def remove_worker(self, scheduler: distributed.Scheduler, worker: str, **kwargs: Any) -> None:
        for workers in self.present.values():
            workers.discard(worker)


@contextlib.contextmanager
def start_scheduler(host: str) -> Iterator[tuple[distributed.Client, Roll, dict[str, Any]]]:
    """Its client, its roll, and what a node needs to join it.

    Whoever can connect can run code, and other users share a login node's loopback too. So every
    connection needs the key made here.
    """
    security, roll = distributed.Security.temporary(), Roll()
    options = {"host": host, "port": 0, "protocol": "tls", "dashboard": False}
    spec = {"cls": Scheduler, "options": {**options, "security": security, "plugins": [roll]}}
    with (
        _quiet(),
        distributed.SpecCluster(scheduler=spec, security=security) as cluster,
        # Given the cluster itself, a closed client would still wait for workers for ever.
        distributed.Client(
            cluster.scheduler_address, loop=cluster.loop, security=security, set_as_default=False
        ) as client,
    ):
        keys = ("tls_ca_file", "tls_worker_cert", "tls_worker_key")
        tls = {key: getattr(security, key) for key in keys}
        yield client, roll, {"address": cluster.scheduler_address, "tls": tls}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """At dask's own level it tells of every connection. A level that the user chose stays."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL if level == logging.INFO else level)
    try:
        yield
    finally:
        logger.setLevel(level)
