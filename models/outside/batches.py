"""Making a batch of runs, none of which has been made before."""

import abc
import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from mizzle.errors import SettingsError
from mizzle.execution.digest import digest
from mizzle.execution.workers import Workers
from mizzle.io.storage import PathLike
from mizzle.models.outside.digests import file_digest
from mizzle.models.outside.ledger import Ledger
from mizzle.models.outside.outcomes import Failure, Outcome, Output, Values
from mizzle.models.outside.processes import Ending, ProcessGroups
from mizzle.models.outside.store import Store
from mizzle.models.outside.surroundings import Clues
from mizzle.models.outside.versions import Versions
from mizzle.settings import Settings

Paths: TypeAlias = PathLike | Sequence[PathLike]
# Makes one run, in a folder if there is one. It may give the outcome, which spares reading it.
Launch: TypeAlias = Callable[[Values, Path | None], tuple[Ending, Outcome | None]]
# The parameters of some runs, by each run's key; and outcomes with their keys.
Rows: TypeAlias = Mapping[str, Values]
Results: TypeAlias = Iterator[tuple[str, Outcome]]

# Enough to even out runs of unequal length, and few enough to cost little.
_TASKS_A_THREAD = 8
# Of the folders for a version and a run. Old programs keep paths in short strings.
_NAME_LENGTH = 20
# If one repeat of a run differs, more show its noise. Two random counts often agree by chance.
_REPEATS = (1, 4)

logger = logging.getLogger(__name__)


class _Limits(Settings):
    model_config = ConfigDict(title="A simulator")

    time_limit: float | None = Field(gt=0, le=1e8)
    workers: int = Field(ge=1, le=1024)


class Runner(abc.ABC):
    # The file in a run's folder that holds its outputs.
    output = "output.nc"

    def __init__(
        self,
        folder: PathLike | None,
        time_limit: float | None,
        workers: int,
        watch: Paths,
        retry_failed: bool,
    ) -> None:
        limits = _Limits(time_limit=time_limit, workers=workers)
        self.time_limit, self.workers = limits.time_limit, limits.workers
        self.folder = None if folder is None else Path(folder).expanduser().resolve()
        self.retry_failed = retry_failed
        self.watch = self._existing(watch, "watch")
        # How many runs it has made, not counting those that it reused; and all that failed.
        self.runs_made = 0
        self.failures: list[Failure] = []
        self._ledger, self._versions, self._clues = Ledger(), Versions(self.folder), Clues()
        # The simulator's digest, and the job for which its surroundings were last looked at.
        self._checked_for: tuple[str, object] = ("", None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "failures": [], "_checked_for": ("", None)}

    @abc.abstractmethod
    def _prepare(self, example: Values) -> tuple[str, Clues]:
        """Check the parameters' names. Give a digest of the simulator, and clues to its files."""

    @abc.abstractmethod
    def _launcher(self, groups: ProcessGroups) -> contextlib.AbstractContextManager[Launch]: ...

    @abc.abstractmethod
    def _read(self, folder: Path) -> Outcome: ...

    def _evaluate(self, columns: Values, cluster: Workers, job: object) -> list[Outcome]:
        """An outcome for each row: remembered, read from the store, or run now.

        `job` is the same object for all the batches of one fit.
        """
        keys, finite = _keys(columns)
        rows = {k: {n: c[i, ...] for n, c in columns.items()} for i, k in enumerate(keys)}
        self._notice_changes(rows, cluster, job)
        store = self._store(self._ledger.version)
        found = {key: self._ledger.outcomes[key] for key in rows if key in self._ledger.outcomes}
        for index in np.flatnonzero(~finite):
            found[keys[index]] = Failure("has a parameter that is not finite")
        new = {key: values for key, values in rows.items() if key not in found}
        for key, outcome in self._obtain(new, store, cluster):
            found[key] = outcome
            self._ledger.add(key, outcome, len(rows))
        checked = {key: self._checked(key, found[key], rows[key], store) for key in rows}
        return [checked[key] for key in keys]

    def _store(self, version: str) -> Store | None:
        return None if self.folder is None else Store(self.folder / version)

    def _notice_changes(self, rows: Rows, cluster: Workers, job: object) -> None:
        own, self._clues = self._prepare(next(iter(rows.values())))
        name = digest(own, *map(file_digest, self.watch))[:_NAME_LENGTH]
        if name == self._checked_for[0] and job is self._checked_for[1]:
            return
        if self._checked_for[0] not in ("", name):
            logger.warning("The simulator has changed, so its earlier runs are not reused.")
        # A full look costs more than a quick function, and can wait until a run would be reused.
        full = self.folder is not None or not self._ledger.outcomes.keys().isdisjoint(rows)
        repeats = partial(self._repeats, cluster) if full else None
        version, is_new = self._versions.current(name, self._clues, repeats)
        if version != self._ledger.version or (is_new and self._ledger.outcomes):
            self._ledger = Ledger(version)
        self._checked_for = (name, job if full else None)

    def _repeats(self, cluster: Workers, version: str, values: Values) -> bool | None:
        """Whether a finished run gives now what it gave then; None if it now fails."""
        (key,), _ = _keys({name: value[None] for name, value in values.items()})
        store = self._store(version)
        if store is not None:
            then: Outcome | None = self._read(store.folder(key))
        else:
            then = self._ledger.outcomes.get(key) if version == self._ledger.version else None
        if not isinstance(then, Output):
            return False

        repeats: list[Output] = []
        for count in _REPEATS:
            rows = {f"{key}-{number}": values for number in range(count)}
            with store.scratch() if store else contextlib.nullcontext() as scratch:
                outcomes = [outcome for _, outcome in self._spread(rows, scratch, cluster)]
            if not (worked := [outcome for outcome in outcomes if isinstance(outcome, Output)]):
                return None
            repeats += worked
            if then.is_like(repeats):
                return True
        return False

    def _obtain(self, rows: Rows, store: Store | None, cluster: Workers) -> Results:
        wanted = {}
        for key in rows:
            if store is not None and (kept := self._kept(store, key)) is not None:
                yield key, kept
            else:
                wanted[key] = rows[key]
        if not wanted:
            return
        note, witness = partial(self._versions.after_runs, self._ledger.version, self._clues), None
        try:
            for key, outcome in self._spread(wanted, store, cluster):
                if isinstance(outcome, Output):
                    if store is not None and witness is None:
                        note(rows[key])  # The job may be killed before the batch ends.
                    witness = rows[key]
                yield key, outcome
        finally:
            note(witness)

    def _spread(self, rows: Rows, store: Store | None, cluster: Workers) -> Results:
        if cluster.client is None:
            results = self._make(rows, store)
        else:
            tasks = _TASKS_A_THREAD * max(sum(cluster.client.nthreads().values()), 1)
            size, items = max(self.workers, math.ceil(len(rows) / tasks)), list(rows.items())
            parts = (dict(items[start : start + size]) for start in range(0, len(items), size))
            results = chain.from_iterable(cluster.map(lambda p: list(self._make(p, store)), parts))
        for result in results:
            self.runs_made += 1
            yield result

    def _make(self, rows: Rows, store: Store | None) -> Results:
        groups = ProcessGroups()
        with self._launcher(groups) as launch, ThreadPoolExecutor(self.workers) as pool:
            try:
                attempts = pool.map(partial(self._attempt, launch, store), rows, rows.values())
                yield from zip(rows, attempts, strict=True)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                groups.close()

    def _kept(self, store: Store, key: str) -> Outcome | None:
        """The stored outcome, unless there is reason to think that the run would now work."""
        ending = store.ending(key)
        if ending is None:
            return None
        outcome = Failure(ending.failure) if ending.failure else self._read(store.folder(key))
        if isinstance(outcome, Output):
            store.mark_as_working()
            return outcome
        more_time = (ending.limit_passed or math.inf) < (self.time_limit or math.inf)
        # Where nothing ever worked, the fault is more likely in the set-up than in the parameters.
        doubtful = ending.stopped or not store.has_worked
        if not ending.failure and (store.folder(key) / self.output).exists():
            doubtful = False  # Only the reading failed, and that is done afresh each time.
        elif ending.gave_output:
            store.discard(key)  # Its output has been tidied away.
            return None
        retry = key not in self._ledger.failed and (self.retry_failed or more_time or doubtful)
        return None if retry else outcome

    def _attempt(self, launch: Launch, store: Store | None, key: str, values: Values) -> Outcome:
        if store is None:
            ending, outcome = launch(values, None)
            return outcome or Failure(ending.failure)
        with store.workspace() as work:
            started = time.monotonic()
            ending, outcome = launch(values, work)
            seconds = time.monotonic() - started
            outcome = outcome or (Failure(ending.failure) if ending.failure else self._read(work))
            ending = replace(ending, gave_output=isinstance(outcome, Output))
            store.keep(work, key, values, ending, seconds)
        if isinstance(outcome, Output):
            store.mark_as_working()
            return outcome
        return Failure(outcome.reason.replace(f"{work}{os.sep}", ""))

    def _checked(self, key: str, outcome: Outcome, values: Values, store: Store | None) -> Outcome:
        """`outcome` as the ledger judges it. Each failure is recorded once."""
        if isinstance(outcome := self._ledger.checked(outcome), Output):
            return outcome
        folder = store.folder(key) if store and store.folder(key).is_dir() else None
        failure = Failure(outcome.reason, {n: v.copy() for n, v in values.items()}, folder)
        if key not in self._ledger.failed:
            if not self.failures:
                logger.warning("%s Later failures are only counted and recorded.", failure)
            self._ledger.failed.add(key)
            self.failures.append(failure)
            if store and folder:
                store.note(failure)
        return failure

    def _existing(self, paths: Paths, what: str) -> list[Path]:
        listed = [paths] if isinstance(paths, str | os.PathLike) else paths
        # Not resolved: a link keeps its own name, and may come to point elsewhere.
        found = [Path(path).expanduser().absolute() for path in listed]
        for path in found:
            if not path.exists():
                raise SettingsError(f"There is no file {path}, which `{what}` names.")
            if self.folder is not None and self.folder.is_relative_to(path.resolve()):
                raise SettingsError(
                    f"`{what}` names {path}, which holds the folder for runs, {self.folder}."
                )
        return found


def _keys(columns: Values) -> tuple[list[str], NDArray[np.bool_]]:
    """For each row of the parameters, the name of its run, and whether all of it is finite."""
    names, count = sorted(columns), len(next(iter(columns.values())))
    table = np.concatenate([columns[n].reshape(count, -1) for n in names], 1, dtype=np.float64)
    header = repr([(name, columns[name].shape[1:]) for name in names])
    keys = [digest(header, row.tobytes())[:_NAME_LENGTH] for row in table]
    return keys, np.all(np.isfinite(table), axis=1)
