"""Saving a long run, so that the same call takes it up again.

A run is a fixed series of loops. The file holds the state that each has reached. On resuming, the
short work between the loops is done again, and each loop starts from its saved state.
"""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from mizzle.errors import DataError, SettingsError
from mizzle.execution.random import Key
from mizzle.execution.signals import stopping_on_sigterm
from mizzle.execution.snapshots import read_snapshot, write_snapshot
from mizzle.io.storage import check_writable, discard_unfinished
from mizzle.settings import Settings

S = TypeVar("S")
# Writing takes at most about this share of a run's time.
_WRITING_SHARE = 0.05

logger = logging.getLogger(__name__)


class Checkpoint(Settings):
    """A file that is written `every` so many seconds, and when the run is stopped.

    With `keep` it is written at the end too, so that the same call then returns at once.
    """

    path: Path
    every: float = Field(default=60.0, ge=0)
    keep: bool = True
    # Any text that a run must share with this one to take the file up.
    label: str = ""


CheckpointLike: TypeAlias = Checkpoint | str | os.PathLike[str] | None


class Companion(NamedTuple):
    """A count that lives outside a loop's state, and is saved beside it."""

    read: Callable[[], Any]
    restore: Callable[[Any], Any]


class SpotCheck(NamedTuple):
    """Tells equations apart where the run has got to, which no probe at its start can."""

    where: Callable[[], Any]
    measure: Callable[[Any], NDArray[Any]]


class Journal:
    """The loops of one run. Without a checkpoint it keeps nothing.

    `key` is from `seed`; failing that, from the checkpoint's; failing that, new.
    """

    def __init__(self, checkpoint: CheckpointLike = None, seed: int | None = None) -> None:
        if not isinstance(checkpoint, Checkpoint | None):
            checkpoint = Checkpoint(path=Path(checkpoint))
        self.checkpoint = checkpoint
        self.path = None if checkpoint is None else check_writable(checkpoint.path)
        self._saved: Any = read_snapshot(self.path) if self.path and self.path.exists() else None
        if seed is None and self._saved:
            seed = self._saved["identity"]["seed"]
        self.key = Key.from_seed(seed)
        self._loops: list[tuple[Any, int, list[Any]]] = self._saved["loops"] if self._saved else []
        self._identity: dict[str, Any] = {}
        self._companions: tuple[Companion, ...] = ()
        self._check: SpotCheck | None = None
        self._spot = self._saved["spot"] if self._saved else None
        self._current, self._unsaved, self._due = -1, False, 0.0

    @contextlib.contextmanager
    def recording(
        self,
        identify: Callable[[], Mapping[str, Any]],
        *companions: Companion,
        check: SpotCheck | None = None,
    ) -> Iterator[None]:
        """Save the loops that run in this block.

        `identify` gives what another run would differ in, by names such as "data" and "settings":
        text, or arrays, which may differ by rounding.
        """
        if self.checkpoint is None or self.path is None:
            yield
            return
        self._identity = {"seed": self.key.seed, "options": self.checkpoint.label, **identify()}
        self._companions, self._check = companions, check
        for name, value in self._identity.items() if self._saved else ():
            if not _same(value, self._saved["identity"].get(name)):
                raise self.refusal(name)
        if check and self._spot and not _same(check.measure(self._spot[0]), self._spot[1]):
            raise self.refusal("equations")
        if self._saved:
            logger.warning("Resuming from %s.", self.checkpoint.path)
        discard_unfinished(self.path)
        self._due = time.monotonic() + self.checkpoint.every
        with stopping_on_sigterm():
            try:
                yield
            except (KeyboardInterrupt, SystemExit):
                if self._save():
                    logger.warning("Saved %s. The same command resumes.", self.checkpoint.path)
                raise
            except Exception:
                # Work that took a while is worth keeping, as when the cluster was lost.
                if self.path.exists():
                    self._save()
                raise
            # A run that was long enough to save may yet be stopped while its result is written.
            if self.checkpoint.keep or self.path.exists():
                self._save()

    def refusal(self, difference: str) -> SettingsError:
        return SettingsError(
            f"The checkpoint {self.path} is from a run with other {difference}. Undo the change, "
            "or delete the file to start again."
        )

    def next_state(self) -> Any:
        """The saved state of the loop that comes next, or None."""
        return self._loops[self._current + 1][0] if self._current + 1 < len(self._loops) else None

    def begin(self, state: S) -> tuple[S, int]:
        """Where the next loop stands, and how many steps it has taken."""
        self._current += 1
        if not self._identity or self._current >= len(self._loops):
            self.note(state, 0)
            return state, 0
        saved, count, counts = self._loops[self._current]
        if type(saved) is not type(state):
            raise SettingsError(f"The run has left the course that {self.path} records. Delete it.")
        for companion, value in zip(self._companions, counts, strict=True):
            companion.restore(value)
        return saved, count

    def note(self, state: object, count: int) -> None:
        if self._identity:
            entry = (state, count, [companion.read() for companion in self._companions])
            self._loops[self._current :] = [entry]
            self._unsaved = True
            if time.monotonic() >= self._due:
                self._save()

    def _save(self) -> bool:
        assert self.checkpoint is not None and self.path is not None
        began = time.monotonic()
        if self._unsaved and self._check and (place := self._check.where()) is not None:
            # Whatever stopped the run may stop this too, and must not cost the checkpoint.
            with contextlib.suppress(BaseException):
                self._spot = (place, self._check.measure(place))
        try:
            if self._unsaved:
                contents = {"identity": self._identity, "spot": self._spot, "loops": self._loops}
                write_snapshot(contents, self.path)
            self._unsaved = False
        except DataError as error:
            logger.warning("%s. The last checkpoint is whole, and the run goes on.", error)
        now = time.monotonic()
        self._due = now + max(self.checkpoint.every, (now - began) / _WRITING_SHARE)
        return self.path.exists() and not self._unsaved


def _same(ours: Any, saved: Any) -> bool:
    if not isinstance(ours, np.ndarray):
        return not isinstance(saved, np.ndarray) and bool(ours == saved)
    tolerance = np.finfo(ours.dtype).eps ** 0.7
    if np.shape(saved) != ours.shape:
        return False
    # NaN marks a probe that failed, perhaps for a passing reason.
    return bool((np.isclose(ours, saved, tolerance, 0) | np.isnan(ours + saved)).all())
