"""Starting local workers, beside dask's LocalCluster. See docs/benchmarks/clusters.md."""

import argparse
import contextlib
import json
import logging
import sys
import time

import psutil
from harness import print_header, print_row, process

WAYS = ("mz.cluster", "LocalCluster", "LocalCluster with TLS")
TASKS, TRIPS, MEGABYTES = 200, 20, 4


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def clocks():
    """The wall clock, and the CPU time of workers too, which `timed` sees only once they end."""
    return time.perf_counter(), sum(sum(member.cpu_times()[:2]) for member in family())


def since(start, divisor=1.0):
    return [(now - then) / divisor for now, then in zip(clocks(), start, strict=True)]


def open_client(way, workers, stack):
    if way == "mz.cluster":
        import mizzle as mz
        from mizzle.execution.clusters import resources

        resources.usable_cores = lambda: workers  # So that eight can be timed on a smaller machine.
        return stack.enter_context(mz.cluster(workers=workers))
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        security=way.endswith("TLS") or None,
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    )
    return stack.enter_context(Client(stack.enter_context(cluster)))


def measure(way, workers):
    import numpy as np

    from mizzle.execution.tensors import as_floats  # A run has torch before it has workers.

    with contextlib.ExitStack() as stack:
        start = clocks()
        client = open_client(way, workers, stack)
        client.run(as_floats, 1.0)
        figures = since(start)
        figures.append(sum(member.memory_full_info().pss for member in family()[1:]) / 2**20)
        start = clocks()
        for number in range(TASKS):
            client.submit(abs, number).result()
        figures.append(since(start, TASKS / 1e3)[1])
        start, array = clocks(), np.random.default_rng(0).random(MEGABYTES * 2**17)
        for _ in range(TRIPS):
            client.submit(np.negative, array, pure=False).result()
        figures.append(since(start, TRIPS * MEGABYTES / 1e3)[1])
        ending = time.perf_counter()
    return [*figures, time.perf_counter() - ending]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure[0], int(arguments.measure[1]))))
        return
    runs = {(way, 2): [] for way in WAYS} | {(way, 8): [] for way in WAYS[:2]}
    for _ in range(arguments.repeats):
        for (way, workers), found in runs.items():
            printed, _ = process(sys.executable, __file__, "--measure", way, workers)
            found.append(json.loads(printed))
    print_header(
        *("Started by", "Workers", "Start, s", "Start, CPU s", "Memory, MiB", "A task, CPU ms"),
        *("A MiB there and back, CPU ms", "End, s"),
    )
    for (way, workers), found in runs.items():
        best = zip(map(min, zip(*found, strict=True)), (1, 1, 0, 1, 1, 2), strict=True)
        print_row(way, workers, *(f"{x:.{digits}f}" for x, digits in best))


if __name__ == "__main__":
    main()
