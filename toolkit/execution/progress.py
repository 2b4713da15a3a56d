"""Showing how a run is going: a bar on a terminal, plain lines anywhere else."""

import contextlib
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mizzle.execution.checkpoints import Journal

# Lines come this many seconds apart: at first, and once a stage has run for an hour or more.
_SHORTEST_GAP, _LONGEST_GAP = 5.0, 300.0
# A pace is not worth stating until it has been measured for this many seconds.
_LEAST_MEASURED = 1.0

logger = logging.getLogger(__name__)


class Status(NamedTuple):
    stage: str
    # None where the length of the stage is not known.
    fraction: float | None
    detail: str


class Progress:
    """Writes to standard error when it is `shown`, and to the log otherwise.

    The loops that report here are saved in `journal`, if there is one.
    """

    def __init__(self, shown: bool, journal: "Journal | None" = None) -> None:
        self.shown, self.journal = shown, journal

    def say(self, message: str) -> None:
        if self.shown:
            sys.stderr.write(message + "\n")
        else:
            logger.info("%s", message)

    @contextlib.contextmanager
    def meter(self) -> Iterator[Callable[[Status], None]]:
        """A function to call with each new status."""
        pace = _Pace()
        if self.shown and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            with _bar(pace) as update:
                yield update
            return
        stage, began, due = "", 0.0, 0.0

        def write(status: Status) -> None:
            nonlocal stage, began, due
            left, now = pace.time_left(status), time.monotonic()
            if status.stage != stage:
                stage, began, due = status.stage, now, now
            if now >= due:
                due = now + min(max((now - began) / 12, _SHORTEST_GAP), _LONGEST_GAP)
                share = "" if status.fraction is None else f" {status.fraction:.0%}"
                self.say(f"{status.stage}{share}{left and f', {left}'}: {status.detail}")

        yield write


class _Pace:
    """Measured from the first status that is seen, as a resumed run does not start at nothing."""

    def __init__(self) -> None:
        self._latest = Status("", None, "")
        self._time, self._fraction = 0.0, 0.0

    def time_left(self, status: Status) -> str:
        """In words, or nothing where it is not known."""
        now, before, self._latest = time.monotonic(), self._latest, status
        if status.fraction is None:
            return ""
        # The fraction falls back when a run finds that it needs more than it had planned.
        if (
            status.stage != before.stage
            or before.fraction is None
            or status.fraction < before.fraction
        ):
            self._time, self._fraction = now, status.fraction
        if now - self._time < _LEAST_MEASURED or not self._fraction < status.fraction < 1:
            return ""
        seconds = (now - self._time) * (1 - status.fraction) / (status.fraction - self._fraction)
        return f"about {timedelta(seconds=math.ceil(seconds))} left" if seconds < 1e8 else ""


@contextlib.contextmanager
def _bar(pace: _Pace) -> Iterator[Callable[[Status], None]]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        task = display.add_task("", total=None, detail="")

        def update(status: Status) -> None:
            # `update` takes None to mean no change. A full bar would stop the clock.
            display.tasks[0].total = None if status.fraction is None else 1.001
            detail = ", ".join(filter(None, [pace.time_left(status), status.detail]))
            display.update(task, description=status.stage, completed=status.fraction, detail=detail)

        yield update
