"""What the benchmarks share: one timer, one table printer, and one way to run a command or a peer.

Peers import it in their own environments, so it needs only Python 3.10's library, on Linux.
"""

import contextlib
import ctypes
import gc
import importlib
import math
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import astuple, dataclass
from pathlib import Path

PEERS = Path(os.environ.get("MIZZLE_PEERS", Path(__file__).parents[1] / ".venv-peers")).absolute()
MIZZLE = Path(sys.executable).with_name("mizzle")
ONE_THREAD = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "OPENCV_FOR_THREADS_NUM": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}


class NotInstalledError(Exception):
    """A peer, or its environment, is absent."""


class ProcessError(Exception):
    """A process failed or ran out of time. The message ends with what it wrote as errors."""


@dataclass
class Cost:
    wall: float
    cpu: float
    megabytes: float

    def __add__(self, then):
        peak = max(self.megabytes, then.megabytes)
        return Cost(self.wall + then.wall, self.cpu + then.cpu, peak)

    def __mul__(self, share):
        return Cost(share * self.wall, share * self.cpu, self.megabytes)


def timed(function, repeats=1, within=math.inf):
    """The function's result, and its least seconds in `repeats` calls, or `within` of CPU time.

    The memory is the most that the first call added to what the process held.
    """
    # Freed memory that the process still holds would hide what the call needs.
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    # A sandbox may refuse to reset the peak, and the memory is then a lower bound.
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    held, costs = _own_peak(), []
    while len(costs) < repeats and sum(cost.cpu for cost in costs) < within:
        # A DataTree is freed only by a collection, and fresh memory is slower than memory reused.
        result = None
        gc.collect()
        wall, cpu = time.perf_counter(), _cpu_seconds()
        result = function()
        wall, cpu = time.perf_counter() - wall, _cpu_seconds() - cpu
        costs.append(Cost(wall, cpu, max(0.0, _own_peak() - held)))
    wall, cpu = min(cost.wall for cost in costs), min(cost.cpu for cost in costs)
    return result, Cost(wall, cpu, costs[0].megabytes)


def _cpu_seconds():
    return time.process_time() + sum(os.times()[2:4])


def peak_megabytes():
    """The most that this process has held since the last `timed` began."""
    return _status("VmHWM")


def _own_peak():
    # Without the pages of libraries, which come in as their code is first used.
    return peak_megabytes() - _status("RssFile")


def _status(name):
    found = re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0


def process(*command, limit=3600.0, environment=None):
    """What a command prints, and the cost of its whole process, from start to exit."""
    # A child's peak memory starts from its parent's, so a small process stands between.
    words = [str(word) for word in command]
    printed, errors, status, cost = _in_process(
        sys.executable, "harness:_watch", (words, limit, environment or {}), None, {}
    )
    if status:
        late = cost[0] >= limit
        raise ProcessError(f"over {limit:.0f} s" if late else f"status {status}\n{errors[-3000:]}")
    return printed, Cost(*cost)


def _watch(command, limit, environment):
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        child = subprocess.Popen(
            command, stdout=printed, stderr=errors, env=os.environ | environment
        )
        timer = threading.Timer(limit, child.kill)
        timer.daemon = True
        timer.start()
        _, status, usage = os.wait4(child.pid, 0)
        cost = time.perf_counter() - began, sum(usage[:2]), usage.ru_maxrss * 1024 / 1e6
        timer.cancel()
        printed.seek(0), errors.seek(0)
        return printed.read(), errors.read(), os.waitstatus_to_exitcode(status), cost


def peer_python(name):
    """The interpreter of one of the environments that benchmarks/environments.py makes."""
    if not (python := PEERS / name / "bin/python").exists():
        raise NotInstalledError(f"{python} is absent: run benchmarks/environments.py")
    return python


def peer(name, job, /, *, repeats=1, within=math.inf, limit=3600.0, environment=None, **inputs):
    """Time a job in the environment `name`, in a new process, and on one thread by default.

    `job` is "module:function" in benchmarks/peers. It takes `inputs`, which are plain values and
    NumPy arrays, and returns a function of no arguments, which is timed as by `timed`. This gives
    that one's result and cost, and the cost of getting ready, such as compiling, without imports.
    """
    arguments = f"peers.{job}", inputs, repeats, within
    settings = {**ONE_THREAD, "MPLBACKEND": "agg", **(environment or {})}
    result, *costs = _in_process(peer_python(name), "harness:_time", arguments, limit, settings)
    return result, *(Cost(*cost) for cost in costs)


def _time(job, inputs, repeats, within):
    prepare = _find(job)
    gc.freeze()
    function, preparing = timed(lambda: prepare(**inputs))
    result, cost = timed(function, repeats, within)
    return result, astuple(cost), astuple(preparing)


def _find(name):
    module, function = name.split(":")
    return getattr(importlib.import_module(module), function)


def _in_process(python, function, arguments, limit, environment):
    with tempfile.NamedTemporaryFile() as file:
        path = Path(file.name)
        path.write_bytes(pickle.dumps((function, arguments)))
        command, environment = [python, __file__, path], os.environ | environment
        try:
            done = subprocess.run(
                command, env=environment, timeout=limit, capture_output=True, text=True
            )
        except subprocess.TimeoutExpired:
            raise ProcessError(f"over {limit:.0f} s") from None
        if absent := re.search(r"ModuleNotFoundError: (.*)\s*\Z", done.stderr):
            raise NotInstalledError(f"{python}: {absent[1]}")
        if done.returncode:
            raise ProcessError(f"status {done.returncode}\n{done.stderr[-3000:]}")
        return pickle.loads(path.read_bytes())


def figure(value, digits=3):
    """A number to about so many digits, with no exponent."""
    if not isinstance(value, float) or not math.isfinite(value) or not value:
        return f"{value:,}" if isinstance(value, int) else str(value)
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def print_row(*cells):
    """A row of a Markdown table. Numbers are written by `figure`."""
    print(f"| {' | '.join(map(figure, cells))} |", flush=True)


def print_header(*titles):
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)


if __name__ == "__main__":
    function, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[1]).write_bytes(pickle.dumps(_find(function)(*arguments)))
