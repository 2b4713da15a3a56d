"""Runs as process groups, none of which outlives its time limit, its batch or Python itself."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass

# For a launcher such as mpirun to take its ranks with it, before it is killed outright.
_GRACE_SECONDS = 2.0
# Its input ends when Python does, however that happens. A group is named as it starts and ends.
_WATCHDOG = """
import contextlib, os, signal, sys
groups = set()
for line in sys.stdin:
    groups ^= {int(line)}
for group in groups:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
"""


class Interrupted(Exception):
    """The batch ended under a run, which therefore neither worked nor failed."""


@dataclass(frozen=True)
class Ending:
    """How a run's process ended."""

    failure: str = ""
    # The time limit, if that is what ended it.
    limit_passed: float | None = None
    # Whether it was stopped from outside, as by a scheduler, so that it may work another time.
    stopped: bool = False
    gave_output: bool = False

    @classmethod
    def of(cls, status: int) -> "Ending":
        """From an exit status, which is minus the signal if one killed the process."""
        if status >= 0:
            return cls(f"exited with status {status}" if status else "")
        outside = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
        failure = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return cls(failure, stopped=-status in outside)

    @classmethod
    def late(cls, limit: float | None) -> "Ending":
        return cls(f"passed the time limit of {limit:g} s", limit)


class ProcessGroups:
    """The groups of one batch. Safe to use from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._alive: set[int] = set()
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG],
            bufsize=0,
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self.closed = False

    def add(self, group: int) -> None:
        with self._lock:
            if self.closed:
                _signal(group, signal.SIGKILL)
            else:
                self._alive.add(group)
                self._tell_watchdog(group)

    def kill(self, group: int) -> None:
        with self._lock:
            if group in self._alive:
                self._alive.remove(group)
                _signal(group, signal.SIGKILL)
                self._tell_watchdog(group)

    def close(self) -> None:
        self.closed = True
        with self._lock:
            for group in self._alive:
                _signal(group, signal.SIGKILL)
            self._alive.clear()
            self._watchdog.kill()
            self._watchdog.communicate()

    def disown(self) -> None:
        """In a forked child, whose copy of the pipe would keep the watchdog waiting."""
        if self._watchdog.stdin is not None:
            self._watchdog.stdin.close()

    @contextlib.contextmanager
    def time_limit(self, group: int, seconds: float | None) -> Iterator[threading.Event]:
        """End `group` if the block takes longer than `seconds`. The event says whether it did."""
        late, finished = threading.Event(), threading.Event()

        def watch() -> None:
            if not finished.wait(seconds):
                late.set()
                _signal(group, signal.SIGTERM)
                finished.wait(_GRACE_SECONDS)
                self.kill(group)

        if seconds is not None:
            threading.Thread(target=watch, daemon=True).start()
        try:
            yield late
        finally:
            finished.set()
        if self.closed:
            raise Interrupted

    def _tell_watchdog(self, group: int) -> None:
        assert self._watchdog.stdin is not None
        self._watchdog.stdin.write(b"%d\n" % group)


def _signal(group: int, number: int) -> None:
    # macOS answers "not permitted" for a group whose members have all exited.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
