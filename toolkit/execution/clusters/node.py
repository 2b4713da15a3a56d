"""The program that runs one machine's workers, as a child process or in a batch job.

Its orders are a line of JSON, in a file or on standard input. In the second case it ends when the
input does, so that it never outlives its parent.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mizzle
from mizzle.errors import MizzleError

if TYPE_CHECKING:
    from distributed import Nanny

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "NUMEXPR_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    # dask's shuffles need every worker to hash alike.
    "PYTHONHASHSEED": "6640",
    # dask would poll the GPUs for its dashboard, from the moment that it is imported.
    "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False",
}
# Workers are forked from one process that has imported these, where that is safe.
FORKS = sys.platform == "linux"
PRELOADED = ["mizzle.execution.clusters.preloaded"]
DASK_CONFIG: dict[str, Any] = {
    "distributed.worker.multiprocessing-method": "forkserver" if FORKS else "spawn",
    # dask's own sets MALLOC_TRIM_THRESHOLD_, which has every large array paged in afresh.
    "distributed.nanny.pre-spawn-environ": {},
    # A daemon could not start processes for a simulator.
    "distributed.worker.daemon": False,
    # With one thread there is no other task to wait for, so a pause could last for ever.
    "distributed.worker.memory.pause": False,
    # Only the dashboard reads the profile, which costs a hundred samples a second.
    "distributed.worker.profile.enabled": False,
}
START_LIMIT = 600.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("orders", help="a file, or - for standard input")
    parser.add_argument("--name", required=True)
    # dask-jobqueue adds options of dask's own worker program, which the orders replace.
    arguments, _ = parser.parse_known_args()
    os.environ.update(ENVIRONMENT)
    if FORKS:
        multiprocessing.set_forkserver_preload(PRELOADED)
        multiprocessing.forkserver.ensure_running()
    piped = arguments.orders == "-"
    try:
        text = sys.stdin.readline() if piped else Path(arguments.orders).read_text("utf-8")
    except OSError as error:
        sys.exit(f"The run has ended, or this node does not share its log folder: {error}")
    if not text:
        return
    orders = json.loads(text)
    if orders["version"] != mizzle.__version__:
        sys.exit(
            f"The workers have mizzle {mizzle.__version__} in {Path(mizzle.__file__).parent}, "
            f"and the run has {orders['version']}."
        )
    sys.path += [folder for folder in orders["path"] if folder not in sys.path]
    try:
        with tempfile.TemporaryDirectory(prefix="mizzle-", ignore_cleanup_errors=True) as scratch:
            asyncio.run(_serve(orders, arguments.name, scratch, piped))
    except MizzleError as error:
        sys.exit(str(error))
    if piped and os.getpgrp() == os.getpid():
        # Programs that tasks started would run on. In a job, the queue ends them.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGTERM)


async def _serve(orders: dict[str, Any], name: str, scratch: str, piped: bool) -> None:
    nannies = await _make_nannies(orders, name, scratch)

    async def run(nanny: "Nanny") -> None:
        await nanny
        await nanny.finished()

    def orphaned() -> None:
        loop.remove_reader(sys.stdin)
        running.cancel()

    loop, running = asyncio.get_running_loop(), asyncio.gather(*map(run, nannies))
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, running.cancel)
    if piped:
        loop.add_reader(sys.stdin, orphaned)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await running
    except RuntimeError as error:
        raise MizzleError(f"A worker could not start: {error.__cause__ or error!r}") from None
    finally:
        for nanny in nannies:
            nanny.close_gracefully()
            # A task cannot be interrupted, and its result is no longer wanted.
            if pid := nanny.pid:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        await asyncio.wait([asyncio.create_task(nanny.close()) for nanny in nannies], timeout=5)


async def _make_nannies(orders: dict[str, Any], name: str, scratch: str) -> list["Nanny"]:
    """Each starts a worker, and another if that dies or passes its share of the memory."""
    import dask.config
    from distributed import Nanny, Security
    from distributed.comm.addressing import get_address_host
    from distributed.comm.core import connect

    from mizzle.execution.clusters.resources import gpus_for
    from mizzle.execution.clusters.servers import Worker

    dask.config.set(DASK_CONFIG)
    logging.getLogger("distributed").setLevel(logging.WARNING)
    address, count, gpus = orders["address"], orders["workers"], orders["gpus"]
    if gpus is True:
        gpus = gpus_for(count)
    security = Security(require_encryption=True, **orders["tls"])
    try:
        trial = await connect(address, **security.get_connection_args("worker"))
    except OSError as error:
        raise MizzleError(
            f"The workers cannot reach the run: {error}. If it has not ended, set the cluster's "
            "`interface` to a network that its machine shares with this one."
        ) from None
    # The address by which this machine reaches the scheduler. Given none, workers listen on all.
    host = get_address_host(trial.local_address)
    await trial.close()
    return [
        Nanny(
            address,
            host=host,
            name=f"{name}/{number}",
            security=security,
            worker_class=Worker,
            nthreads=1,
            memory_limit=orders["memory"] // count,
            local_directory=scratch,
            death_timeout=START_LIMIT,
            env={"CUDA_VISIBLE_DEVICES": gpus[number]} if gpus else {},
        )
        for number in range(count)
    ]


if __name__ == "__main__":
    main()
