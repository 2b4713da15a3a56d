"""The program that runs one machine's workers, as a child process or in a batch job.

Its orders are a line of JSON, in a file or on standard input. In the second case it ends when the
input does, so that it never outlives its parent.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import mizzle
from mizzle.errors import MizzleError

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "NUMEXPR_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    # dask's shuffles need every worker to hash alike.
    "PYTHONHASHSEED": "6640",
}
# Workers are forked from one process that has imported these, where that is safe.
FORKS = sys.platform == "linux"
PRELOADED = ["mizzle.execution.clusters.preloaded"]
DASK_CONFIG = {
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


async def _serve(orders: dict[str, Any], name: str, scratch: str, piped: bool) -> None:
    import dask.config
    from distributed import Nanny, Security
    from distributed.comm import get_address_host
    from distributed.utils import get_ip

    from mizzle.execution.clusters.resources import gpus_for
    from mizzle.execution.clusters.servers import Worker

    dask.config.set(DASK_CONFIG)
    count, gpus = orders["workers"], orders["gpus"]
    if gpus is True:
        gpus = gpus_for(count)
    # The address by which this machine reaches the scheduler. Given none, workers listen on all.
    host = get_ip(get_address_host(orders["address"]))
    nannies = [
        Nanny(
            orders["address"],
            host=host,
            name=f"{name}/{number}",
            security=Security(require_encryption=True, **orders["tls"]),
            worker_class=Worker,
            nthreads=1,
            memory_limit=orders["memory"] // count,
            local_directory=scratch,
            death_timeout=START_LIMIT,
            env={"CUDA_VISIBLE_DEVICES": gpus[number]} if gpus else {},
        )
        for number in range(count)
    ]

    async def run(nanny: Nanny) -> None:
        await nanny
        await nanny.finished()

    loop, running = asyncio.get_running_loop(), asyncio.gather(*map(run, nannies))
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, running.cancel)
    if piped:
        loop.add_reader(sys.stdin, lambda: (loop.remove_reader(sys.stdin), running.cancel()))
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await running
    except OSError as error:
        raise MizzleError(
            f"The workers cannot reach the run at {orders['address']}: {error}. Set the cluster's "
            "`interface` to a network that the compute nodes share with the run's machine."
        ) from None
    finally:
        for nanny in nannies:
            nanny.close_gracefully()
            if nanny.pid:
                kill_tree(nanny.pid)
        await asyncio.wait([asyncio.create_task(nanny.close()) for nanny in nannies], timeout=5)


def kill_tree(pid: int) -> None:
    """A task cannot be interrupted, and the programs that it started would run on."""
    import psutil

    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


if __name__ == "__main__":
    main()
