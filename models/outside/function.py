"""A NumPy function as a simulator."""

import contextlib
import inspect
import multiprocessing
import os
import queue
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from mizzle.errors import DataError, SettingsError, choices
from mizzle.execution.workers import Workers
from mizzle.io.storage import NETCDF_LOCK, PathLike, load, save
from mizzle.models.outside.base import OutsideSimulator
from mizzle.models.outside.batches import Launch, Paths, Results, Rows
from mizzle.models.outside.function_digest import function_digest
from mizzle.models.outside.outcomes import Failure, Outcome, Output, Values
from mizzle.models.outside.processes import Ending, ProcessGroups
from mizzle.models.outside.store import Store
from mizzle.models.outside.surroundings import Clues


class FunctionSimulator(OutsideSimulator):
    """`function` takes one run's parameters by name, and returns an array, a dict or a Dataset.

    A run fails if it raises, crashes or passes `time_limit` seconds. `workers` runs go at once.
    With a `folder`, runs and their logs are kept there, and `retry_failed` makes the failed ones
    again. Runs are reused until the function, a value that it refers to, a file that it opens or
    one in `watch` changes. With a folder, a time limit or several workers, it runs in forked
    processes.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        folder: PathLike | None = None,
        time_limit: float | None = None,
        workers: int = 1,
        watch: Paths = (),
        retry_failed: bool = False,
    ) -> None:
        if not callable(function):
            raise SettingsError(f"FunctionSimulator takes a function, not {function!r}.")
        super().__init__(folder, time_limit, workers, watch, retry_failed)
        self.function = function
        # What a function changes by running, such as a count of its calls, is no new version.
        self._digest = self._digest_after_running = ""

    def _prepare(self, example: Values) -> tuple[str, Clues]:
        _check_arguments(self.function, example)
        now, clues = function_digest(self.function)
        if now != self._digest_after_running:
            self._digest = self._digest_after_running = now
        return self._digest, clues

    def _spread(self, rows: Rows, store: Store | None, cluster: Workers) -> Results:
        try:
            yield from super()._spread(rows, store, cluster)
        finally:
            self._digest_after_running, _ = function_digest(self.function)

    def _make(self, rows: Rows, store: Store | None) -> Results:
        if store is not None or self.time_limit is not None or self.workers > 1:
            return super()._make(rows, store)
        return ((key, _outcome(self.function, values)) for key, values in rows.items())

    @contextlib.contextmanager
    def _launcher(self, groups: ProcessGroups) -> Iterator[Launch]:
        idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        started: list[_Worker] = []

        def launch(values: Values, folder: Path | None) -> tuple[Ending, Outcome | None]:
            try:
                worker = idle.get_nowait()
            except queue.Empty:
                worker = _Worker(self.function, groups)
                started.append(worker)
            with groups.time_limit(worker.pid, self.time_limit) as late:
                outcome = worker.ask(values, folder)
            if outcome is None or late.is_set():
                ending = Ending.of(worker.stop())
                if late.is_set():
                    return Ending.late(self.time_limit), None
                return ending if ending.failure else Ending("exited before it returned"), None
            idle.put(worker)
            if isinstance(outcome, Failure):
                return Ending(outcome.reason), outcome
            if folder is not None:
                save(outcome.to_dataset(), folder / self.output)
            return Ending(), outcome

        try:
            yield launch
        finally:
            for worker in started:
                worker.stop()

    def _read(self, folder: Path) -> Outcome:
        try:
            return Output.of(load(folder / self.output))
        except DataError as error:
            return Failure(f"left no output that can be read: {error}")


class _Worker:
    """A fork that runs the function on request, in a process group of its own."""

    def __init__(self, function: Callable[..., Any], groups: ProcessGroups) -> None:
        self._groups = groups
        self._status: int | None = None
        # No other thread may be inside netCDF, or be making a pipe that this fork would keep open.
        with NETCDF_LOCK:
            self._connection, theirs = multiprocessing.Pipe()
            self.pid = os.fork()
            if self.pid == 0:
                self._connection.close()
                _serve(function, theirs, groups)
            theirs.close()
            with contextlib.suppress(OSError):
                os.setpgid(self.pid, self.pid)
            groups.add(self.pid)

    def ask(self, values: Values, folder: Path | None) -> Outcome | None:
        """None if the process died."""
        try:
            self._connection.send((values, folder))
            outcome: Outcome = self._connection.recv()
        except (EOFError, OSError):
            return None
        return outcome

    def stop(self) -> int:
        if self._status is None:
            self._groups.kill(self.pid)
            self._connection.close()
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status


def _serve(function: Callable[..., Any], connection: Connection, groups: ProcessGroups) -> NoReturn:
    try:
        os.setpgid(0, 0)
        groups.disown()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Threads do not survive a fork, and forks must not all draw the same numbers.
        torch.set_num_threads(1)
        np.random.seed()
        # The parent's streams may hold its unwritten text, or a lock.
        sys.stdout, sys.stderr = (open(n, "w", 1, closefd=False) for n in (1, 2))  # noqa: SIM115
        while True:
            values, folder = connection.recv()
            for number, name in ((1, "stdout.log"), (2, "stderr.log")) if folder else ():
                with (folder / name).open("wb") as log:
                    os.dup2(log.fileno(), number)
            outcome = _outcome(function, values, logged=folder is not None)
            sys.stdout.flush()
            sys.stderr.flush()
            connection.send(outcome)
    finally:
        os._exit(1)


def _outcome(function: Callable[..., Any], values: Values, *, logged: bool = False) -> Outcome:
    try:
        return Output.of(function(**{name: value.copy()[()] for name, value in values.items()}))
    except (Exception, SystemExit) as error:
        if logged:
            traceback.print_exception(error)
        frame = traceback.extract_tb(error.__traceback__, limit=2)[-1]
        return Failure(f"raised {error!r} in {frame.name}, line {frame.lineno}")


def _check_arguments(function: Callable[..., Any], values: Values) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:
        return  # Compiled functions often have none.
    try:
        signature.bind(**values)
    except TypeError as error:
        unknown = [name for name in values if name not in signature.parameters]
        hint = f" {choices(unknown[0], signature.parameters)}" if unknown else ""
        raise SettingsError(f"The function does not fit its parameters: {error}.{hint}") from None
