"""Showing how a run is going: a bar on a terminal, plain lines anywhere else."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mizzle.execution.checkpoints import Journal

_SECONDS_BETWEEN_LINES = 5.0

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
        if self.shown and sys.stderr.isatty():
            with _bar() as update:
                yield update
            return
        stage, last = "", 0.0

        def write(status: Status) -> None:
            nonlocal stage, last
            if status.stage != stage or time.monotonic() - last > _SECONDS_BETWEEN_LINES:
                stage, last = status.stage, time.monotonic()
                share = "" if status.fraction is None else f" {status.fraction:.0%}"
                self.say(f"{status.stage}{share}: {status.detail}")

        yield write


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[Status], None]]:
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
            total = None if status.fraction is None else 1.0
            display.update(
                task,
                description=status.stage,
                total=total,
                completed=status.fraction,
                detail=status.detail,
            )

        yield update
