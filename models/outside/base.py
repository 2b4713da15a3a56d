"""What outside simulators share: running a batch, never running twice, and use inside a model."""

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
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from pydantic import ConfigDict, Field
from torch import Tensor

from mizzle.errors import DataError, ModelError, SettingsError, choices
from mizzle.execution.simulators import RUN, Design, as_table, label_runs
from mizzle.execution.tensors import Value, as_tensor
from mizzle.execution.workers import Workers
from mizzle.io.storage import PathLike
from mizzle.models.outside.bridge import call_on_batch
from mizzle.models.outside.ledger import Ledger
from mizzle.models.outside.outcomes import UNNAMED, Failure, Outcome, Output, RunFailed, Values
from mizzle.models.outside.processes import Ending, ProcessGroups
from mizzle.models.outside.store import Store
from mizzle.models.outside.versions import digest, file_digest
from mizzle.program.run import current_run
from mizzle.settings import Settings

if TYPE_CHECKING:
    from distributed import Client

Paths: TypeAlias = PathLike | Sequence[PathLike]
# Makes one run, in a folder if there is one. It may give the outcome, which spares reading it.
Launch: TypeAlias = Callable[[Values, Path | None], tuple[Ending, Outcome | None]]

# A draw's last bits depend on its place in a batch, which must not make it a new run.
_DIGITS_OF_A_DRAW = 12
# Enough to even out runs of unequal length, and few enough to cost little.
_TASKS_A_THREAD = 8

logger = logging.getLogger(__name__)


class _Limits(Settings):
    model_config = ConfigDict(title="A simulator")

    time_limit: float | None = Field(gt=0, le=1e8)
    workers: int = Field(ge=1, le=1024)


class OutsideSimulator:
    """`run` takes a table of parameters. Calling it takes one set, inside a model or out."""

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
        self._ledger = Ledger()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "failures": []}

    def _prepare(self, example: Values) -> str:
        """Check the parameters' names, and give a digest of the simulator as it now is."""
        raise NotImplementedError

    def _after_runs(self) -> None:
        """Take note of what the runs themselves changed, which makes no new version."""
        raise NotImplementedError

    def _launcher(self, groups: ProcessGroups) -> contextlib.AbstractContextManager[Launch]:
        raise NotImplementedError

    def _read(self, folder: Path) -> Outcome:
        raise NotImplementedError

    def run(self, design: Design, *, client: "Client | None" = None) -> xr.Dataset:
        """Each output along "run", with the parameters and `failure` as coordinates.

        `design` is a DataFrame, a Dataset or a mapping of name to column. A failed run is NaN.
        With a dask `client`, its workers make the runs.
        """
        table = as_table(design)
        columns = {str(name): column.to_numpy() for name, column in table.items()}
        for name, column in columns.items():
            if not len(column) or not np.isfinite(column).all():
                raise DataError(f"Parameter {name!r} needs a finite value for each run.")
        outcomes = self._evaluate(columns, Workers(client))
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        if self._ledger.usual is None:
            raise ModelError(f"All {len(outcomes)} runs failed. {failures[0].with_log()}")
        if failures:
            logger.warning("%d of %d runs failed, and are NaN.", len(failures), len(outcomes))
        labels = self.labels
        variables = {
            name: ((RUN, *labels[name].dims), stacked, labels[name].attrs)
            for name, stacked in self._ledger.stacked(outcomes).items()
        }
        reasons = [outcome.reason if isinstance(outcome, Failure) else "" for outcome in outcomes]
        return label_runs(xr.Dataset(variables, labels.coords), table, reasons)

    def __call__(self, /, **parameters: Value) -> Any:
        """The outputs as tensors by name, or the one tensor if it has no name.

        Inside a model all the draws of a batch are run together, and one that fails is rejected.
        """
        if not parameters:
            raise SettingsError("Give the simulator its parameters by name, as in f(speed=speed).")
        current_run().context.costly = True
        tensors = {name: as_tensor(value) for name, value in parameters.items()}
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        inputs = torch.cat([tensor.reshape(-1) for tensor in tensors.values()])
        flat = call_on_batch(partial(self._on_rows, shapes), inputs)
        assert self._ledger.usual is not None
        usual = self._ledger.usual.arrays
        pieces = flat.split([array.size for array in usual.values()])
        outputs: dict[str, Tensor] = {
            name: piece.reshape(usual[name].shape)
            for name, piece in zip(usual, pieces, strict=True)
        }
        return outputs[UNNAMED] if list(outputs) == [UNNAMED] else outputs

    @property
    def labels(self) -> xr.Dataset:
        """A run that worked, for its dimensions, coordinates and units."""
        if self._ledger.usual is None:
            raise ModelError("The simulator's outputs are not known until a run has worked.")
        return self._ledger.usual.to_dataset()

    def dims(self, name: str = UNNAMED) -> dict[str, Any]:
        """The labelled dimensions of an output, as `mz.sample` takes them."""
        labels = self.labels
        if name not in labels.data_vars:
            raise ModelError(f"The simulator has no output {name!r}. {choices(name, labels)}")
        sizes = labels.variables[name].sizes
        return {str(d): labels[d] if d in labels.coords else size for d, size in sizes.items()}

    def _on_rows(
        self, shapes: Mapping[str, tuple[int, ...]], inputs: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        rounded = [x if x.is_integer() else f"{x:.{_DIGITS_OF_A_DRAW}g}" for x in inputs.flat]
        rows = np.array(rounded, dtype=np.float64).reshape(-1, inputs.shape[-1])
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        columns = {
            name: part.reshape(-1, *shape)
            for (name, shape), part in zip(shapes.items(), np.split(rows, ends, 1), strict=False)
        }
        outcomes = self._evaluate(columns, current_run().context.workers)
        if isinstance(outcomes[0], Failure) and (inputs.ndim == 1 or self._ledger.usual is None):
            raise RunFailed(outcomes[0].with_log())
        stacked = self._ledger.stacked(outcomes).values()
        return np.concatenate([part.reshape(*inputs.shape[:-1], -1) for part in stacked], -1)

    def _evaluate(self, columns: Values, cluster: Workers) -> list[Outcome]:
        """An outcome for each row: remembered, read from the store, or run now."""
        names, count = sorted(columns), len(next(iter(columns.values())))
        self._notice_changes({name: column[0, ...] for name, column in columns.items()})
        store = None if self.folder is None else Store(self.folder / self._ledger.version)
        table = np.concatenate([columns[n].reshape(count, -1) for n in names], 1, dtype=np.float64)
        header = repr([(name, columns[name].shape[1:]) for name in names]).encode()
        keys = [digest([header, row.tobytes()]) for row in table]
        rows = {k: {n: c[i, ...] for n, c in columns.items()} for i, k in enumerate(keys)}

        found = {key: self._ledger.outcomes[key] for key in rows if key in self._ledger.outcomes}
        for index in np.flatnonzero(~np.isfinite(table).all(1)):
            found[keys[index]] = Failure("has a parameter that is not finite")
        new = {key: values for key, values in rows.items() if key not in found}
        for key, outcome in self._obtain(new, store, cluster) if new else ():
            found[key] = outcome
            self._ledger.add(key, outcome, len(rows))
        checked = {key: self._checked(key, found[key], rows[key], store) for key in rows}
        return [checked[key] for key in keys]

    def _notice_changes(self, example: Values) -> None:
        version = digest([self._prepare(example).encode(), *map(file_digest, self.watch)])
        if version != self._ledger.version:
            if self._ledger.version:
                logger.warning("The simulator has changed, so its earlier runs are not reused.")
            self._ledger = Ledger(version)

    def _obtain(
        self, rows: Mapping[str, Values], store: Store | None, cluster: Workers
    ) -> Iterator[tuple[str, Outcome]]:
        wanted = {}
        for key in rows:
            if store is not None and (kept := self._kept(store, key)) is not None:
                yield key, kept
            else:
                wanted[key] = rows[key]
        if wanted:
            try:
                for key, outcome in self._spread(wanted, store, cluster):
                    self.runs_made += 1
                    yield key, outcome
            finally:
                self._after_runs()

    def _spread(
        self, rows: Mapping[str, Values], store: Store | None, cluster: Workers
    ) -> Iterator[tuple[str, Outcome]]:
        if cluster.client is None:
            return self._make(rows, store)
        tasks = _TASKS_A_THREAD * max(sum(cluster.client.nthreads().values()), 1)
        size, items = max(self.workers, math.ceil(len(rows) / tasks)), list(rows.items())
        parts = (dict(items[start : start + size]) for start in range(0, len(items), size))
        return chain.from_iterable(cluster.map(lambda part: list(self._make(part, store)), parts))

    def _make(
        self, rows: Mapping[str, Values], store: Store | None
    ) -> Iterator[tuple[str, Outcome]]:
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
