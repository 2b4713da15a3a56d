"""`mz.sweep`: the same job for each station, grid cell or climate model, as one labelled result."""

import inspect
import logging
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import xarray as xr

from mizzle.errors import ConvergenceWarning, DataError, ModelError, SettingsError, choices, listing
from mizzle.execution.checkpoints import CheckpointLike, Journal
from mizzle.execution.digest import digest
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.execution.tensors import Placement
from mizzle.execution.workers import Workers
from mizzle.inference.choice import parse_method
from mizzle.inference.engine import Method
from mizzle.inference.fitting import infer, settings_as_json, warn_of_problems
from mizzle.inference.gathering import Gathered, Piece
from mizzle.io.storage import NETCDF_LOCK, provenance
from mizzle.program.tracing import total, trace

if TYPE_CHECKING:
    from distributed import Client

Data: TypeAlias = xr.Dataset | xr.DataArray

MAX_ITEMS = 10_000_000
# If so many fail alike before any works, the fault is the job's and not the items'.
_FAILURES_AT_FIRST = 100
# A checkpoint knows larger data by their coordinates and a few items.
_HASHED_BYTES, _HASHED_ITEMS = 2**28, 8

logger = logging.getLogger(__name__)


def sweep(
    job: Callable[..., Any],
    data: Data,
    dim: str | Sequence[str],
    method: str | Method = "auto",
    *,
    kept_draws: int = 1000,
    seed: int | None = None,
    device: str = "cpu",
    dtype: str = "float64",
    client: "Client | None" = None,
    checkpoint: CheckpointLike = None,
    progress: bool = True,
    **settings: Any,
) -> xr.DataTree:
    """Call `job` on `data` at each label of `dim`, or of several, and join what it returns.

    `job` returns a model, which `mz.infer` fits by `method`; or a fit or a Dataset of its own, and
    may then take a `seed`. Each posterior is thinned to `kept_draws`. Lazy `data` are read an item
    at a time, where it runs. The group `sweep` says how each item went. One that fails, or whose
    data are all missing, is NaN, and the rest go on.
    """
    items = _Items.of(data, dim)
    if not isinstance(kept_draws, int) or kept_draws < 1:
        raise SettingsError(f"kept_draws must be a positive whole number, not {kept_draws!r}.")
    chosen, placement = parse_method(method, settings), Placement.parse(dtype, device)
    journal, workers = Journal(checkpoint, seed), Workers(client)
    fit = partial(infer, method=chosen, device=device, dtype=dtype, progress=False)
    loop = _Loop(items, _Job(job, fit, kept_draws, journal.key), workers)

    def identify() -> dict[str, Any]:
        return {
            "settings": digest(
                items.sizes, chosen.name, settings_as_json(chosen), placement, kept_draws
            ),
            "data": items.digest(),
            "priors, inputs or equations": loop.job.probe(items),
        }

    with journal.recording(identify):
        start = _Sweeping(Gathered(items.count))
        end = drive(loop.step, start, journal.key, Progress(progress, journal))
    template = loop.template(end)
    if template is None:
        raise _all_failed(items, end.gathered)
    result = end.gathered.labelled(template, items.labels, items.sizes)
    problems = _problems(items, end.gathered)
    result.attrs = {
        "swept": listing(items.sizes),
        "point_estimate": template.notes.get("point_estimate", 0),
        "converged": int(not problems),
        "problems": "\n".join(problems),
        "seed": journal.key.seed,
        **(
            {"method": chosen.name, "settings": settings_as_json(chosen)}
            if "/posterior" in template.groups
            else {}
        ),
        **provenance(),
    }
    warn_of_problems(result)
    return result


@dataclass(frozen=True)
class _Items:
    data: Data
    sizes: dict[str, int]

    @classmethod
    def of(cls, data: Data, dim: str | Sequence[str]) -> "_Items":
        if not isinstance(data, Data):
            raise DataError(f"sweep takes a Dataset or a DataArray, not a {type(data).__name__}.")
        for name in (dims := [dim] if isinstance(dim, str) else list(dim)):
            if name not in data.dims:
                raise DataError(f"The data have no dimension {name!r}. {choices(name, data.dims)}")
        items = cls(data, {name: data.sizes[name] for name in dims})
        if not dims or not 0 < items.count <= MAX_ITEMS:
            raise SettingsError(f"A sweep takes 1 to {MAX_ITEMS:,} items, not {items.sizes}.")
        return items

    @property
    def count(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def labels(self) -> xr.Dataset:
        coords = self.data.coords.variables.items()
        along = {k: v for k, v in coords if v.dims and set(v.dims) <= self.sizes.keys()}
        with NETCDF_LOCK:
            return xr.Dataset(coords=along).compute()

    def place(self, index: int) -> dict[str, int]:
        indices = np.unravel_index(index, tuple(self.sizes.values()))
        return dict(zip(self.sizes, map(int, indices), strict=True))

    def name(self, index: int) -> str:
        return ", ".join(f"{d} = {self.data.get_index(d)[i]}" for d, i in self.place(index).items())

    def digest(self) -> str:
        if self.data.nbytes <= _HASHED_BYTES:
            return digest(_loaded(self.data))
        places = (self.place(i * self.count // _HASHED_ITEMS) for i in range(_HASHED_ITEMS))
        return digest(self.labels, [digest(_loaded(self.data.isel(place))) for place in places])


def _loaded(data: Data) -> Data:
    # The lock is this thread's, so dask must not read from others.
    with NETCDF_LOCK:
        return data.compute(scheduler="synchronous")


def _arrays(data: Data) -> list[xr.DataArray]:
    return [data] if isinstance(data, xr.DataArray) else list(data.data_vars.values())


def _is_empty(data: Data) -> bool:
    """Whether the largest variables, which are the observations, are all missing."""
    arrays = _arrays(data)
    largest = max((array.size for array in arrays), default=0)
    return bool(arrays) and all(a.variable.isnull().all() for a in arrays if a.size == largest)


@dataclass(frozen=True)
class _Job:
    function: Callable[..., Any]
    fit: Callable[..., xr.DataTree]
    kept_draws: int
    key: Key

    def __call__(self, item: tuple[int, Data, dict[str, int]]) -> Piece:
        index, data, place = item
        data = _loaded(data.isel(place))
        if _is_empty(data):
            return Piece(notes={"status": "no data"})
        # Few enough bits for a float to hold.
        seed = self.key.child(index).number % 2**53
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            result = self._call(data, seed)
            result = self.fit(result, seed=seed) if callable(result) else result
        return Piece.of(result, self.kept_draws)

    def _call(self, data: Data, seed: int) -> Any:
        seeded = "seed" in inspect.signature(self.function).parameters
        return self.function(data, seed=seed) if seeded else self.function(data)

    def probe(self, items: _Items) -> Any:
        """Something that another job would differ in: a density, or the names of the results."""
        for index in range(min(items.count, _FAILURES_AT_FIRST)):
            try:
                data = _loaded(items.data.isel(items.place(index)))
                if not _is_empty(data):
                    result = self._call(data, 0)
                    if not callable(result):
                        return digest(
                            [list(group) for group in Piece.of(result, 1).groups.values()]
                        )
                    return total(s.log_prob for s in trace(result, seed=0).values()).numpy()
            except Exception:  # The sweep itself records it.
                continue
        return None


@dataclass(frozen=True)
class _Sweeping:
    gathered: Gathered
    finished: int = 0
    # The first item that worked, whose labels all share.
    first: int | None = None

    @property
    def done(self) -> bool:
        return self.finished == self.gathered.count

    @property
    def status(self) -> Status:
        count = self.gathered.count
        return Status("sweep", self.finished / count, f"item {self.finished:,} of {count:,}")


class _Loop:
    """Keeps the workers busy with the items still to do, while each step takes in the next."""

    def __init__(self, items: _Items, job: _Job, workers: Workers) -> None:
        self.items, self.job, self.workers = items, job, workers
        self._results: Iterator[Piece | Exception] | None = None
        self._template: Piece | None = None
        # A dask graph travels once. Other data are sliced here, so that each part travels once.
        self._lazy = any(array.chunks for array in _arrays(items.data))
        workers.share(job, *([items.data] if self._lazy else []))

    def _item(self, index: int) -> tuple[int, Data, dict[str, int]]:
        data, place = self.items.data, self.items.place(index)
        return (index, data, place) if self._lazy else (index, data.isel(place), {})

    def template(self, state: _Sweeping) -> Piece | None:
        if self._template is None and state.first is not None:
            # A checkpoint keeps the numbers alone.
            self._template = self._own(next(self.workers.map(self.job, [self._item(state.first)])))
        return self._template

    def _own(self, piece: Piece) -> Piece:
        """Without the item's own labels, which a job may have passed on."""
        labels = [*self.items.labels.coords]
        groups = {
            path: data.drop_vars(labels, errors="ignore") for path, data in piece.groups.items()
        }
        return replace(piece, groups=groups)

    def step(self, state: _Sweeping, _: Key) -> _Sweeping:
        index, gathered, template = state.finished, state.gathered, self.template(state)
        if self._results is None:
            left = map(self._item, range(index, gathered.count))
            self._results = self.workers.map(self.job, left, forgiving=True)
        piece = next(self._results)
        if isinstance(piece, Exception):
            piece = Piece(
                notes={"status": "failed", "problems": f"{type(piece).__name__}: {piece}"}
            )
        if template is None and piece.groups:
            self._template = template = self._own(piece)
            gathered.make_room(template)
            state = replace(state, first=index)
        gathered.fill(index, piece, template)
        reasons = gathered.texts["problems"].values()
        if template is None and len(reasons) == _FAILURES_AT_FIRST and len(set(reasons)) == 1:
            raise _all_failed(self.items, gathered)
        return replace(state, finished=index + 1)


def _all_failed(items: _Items, gathered: Gathered) -> Exception:
    for index, reason in gathered.texts["problems"].items():
        count = len(gathered.texts["problems"])
        return ModelError(
            f"The job failed for all {count} items tried. At {items.name(index)}: {reason}"
        )
    return DataError("Every item of the sweep has only missing data.")


def _problems(items: _Items, gathered: Gathered) -> list[str]:
    statuses, problems = gathered.texts["status"], []
    for status, count in sorted(Counter(statuses.values()).items()):
        first = next(index for index, found in statuses.items() if found == status)
        if status == "no data":
            logger.warning("%d of %d items have no data, and are NaN.", count, items.count)
        elif status != "done":
            verb = "failed" if status == "failed" else "did not converge"
            problems.append(
                f"{count:,} of {items.count:,} items {verb}; see the group `sweep`. The first, "
                f"{items.name(first)}: {gathered.texts['problems'].get(first, '')}"
            )
    return problems
