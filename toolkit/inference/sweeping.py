"""`mz.sweep`: the same job for each station, grid cell or climate model, as one labelled result."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import xarray as xr

from mizzle.errors import DataError, ModelError, listing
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
from mizzle.inference.items import Data, Items, Job
from mizzle.io.storage import provenance
from mizzle.settings import whole_number

if TYPE_CHECKING:
    from distributed import Client

# If so many fail alike before any works, the fault is the job's and not the items'.
_FAILURES_AT_FIRST = 100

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
    items = Items.of(data, dim)
    kept_draws = whole_number("kept_draws", kept_draws)
    chosen, placement = parse_method(method, settings), Placement.parse(dtype, device)
    journal, workers = Journal(checkpoint, seed), Workers(client)
    fit = partial(
        infer, method=chosen, device=device, dtype=dtype, predictive=False, progress=False
    )
    loop = _Loop(items, Job(job, fit, kept_draws, journal.key, items.varying), workers)

    def identify() -> dict[str, Any]:
        return {
            "settings": digest(
                items.sizes, chosen.name, settings_as_json(chosen), placement, kept_draws
            ),
            "data": items.digest(),
            "priors, inputs or equations": loop.job.densities(items),
        }

    with journal.recording(identify):
        if (saved := journal.next_state()) and not loop.take_up(saved.gathered):
            raise journal.refusal("results: its job has changed, or ignores `seed`")
        start = _Sweeping(Gathered(items.count))
        end = drive(loop.step, start, journal.key, Progress(progress, journal))
    template = loop.template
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
class _Sweeping:
    gathered: Gathered

    @property
    def done(self) -> bool:
        return len(self.gathered.statuses) == self.gathered.count

    @property
    def status(self) -> Status:
        finished, count = len(self.gathered.statuses), self.gathered.count
        return Status("sweep", finished / count, f"item {finished:,} of {count:,}")


class _Loop:
    """Keeps the workers busy with the items still to do, while each step takes in the next."""

    def __init__(self, items: Items, job: Job, workers: Workers) -> None:
        self.items, self.job, self.workers = items, job, workers
        # The first result, whose labels all must share.
        self.template: Piece | None = None
        self._results: Iterator[tuple[int, Piece]] | None = None
        # A dask graph travels once. Other data are sliced here, so that each part travels once.
        self._lazy = items.lazy
        workers.share(job, *([items.data] if self._lazy else []))

    def _pieces(self, indices: list[int]) -> Iterator[tuple[int, Piece]]:
        def item(index: int) -> tuple[int, Data, dict[str, int]]:
            data, place = self.items.data, self.items.place(index)
            return (index, data, place) if self._lazy else (index, data.isel(place), {})

        labels = list(self.items.labels.coords)
        results = self.workers.map(self.job, map(item, indices), count=len(indices), forgiving=True)
        for index, result in zip(indices, results, strict=True):
            yield (
                index,
                Piece.failure(result) if isinstance(result, Exception) else result.without(labels),
            )

    def take_up(self, gathered: Gathered) -> bool:
        """Go on from a checkpoint, if its first and last results can be had again.

        It keeps numbers alone, so the first also gives back the labels. Failures get another try.
        """
        worked = sorted(gathered.worked())
        for index, piece in self._pieces(sorted({*worked[:1], *worked[-1:]})):
            if not gathered.holds(index, piece):
                return False
            self.template = self.template or piece
        gathered.forget_failures()
        return True

    def step(self, state: _Sweeping, _: Key) -> _Sweeping:
        gathered = state.gathered
        if self._results is None:
            left = [index for index in range(gathered.count) if index not in gathered.statuses]
            self._results = self._pieces(left)
        index, piece = next(self._results)
        if self.template is None and piece.groups:
            for name in self.items.sizes.keys() & {n for g in piece.groups.values() for n in g}:
                raise DataError(f"{name!r} names both a result and a swept dimension. Rename one.")
            gathered.make_room(piece)
            self.template = piece
        gathered.fill(index, piece, self.template)
        reasons = gathered.texts["problems"].values()
        if not self.template and len(reasons) == _FAILURES_AT_FIRST and len(set(reasons)) == 1:
            raise _all_failed(self.items, gathered)
        return state


def _all_failed(items: Items, gathered: Gathered) -> Exception:
    for index, reason in gathered.texts["problems"].items():
        count = len(gathered.texts["problems"])
        return ModelError(
            f"The job failed for all {count} items tried. At {items.name(index)}: {reason}"
        )
    return DataError("Every item of the sweep has only missing data.")


def _problems(items: Items, gathered: Gathered) -> list[str]:
    statuses, problems = gathered.statuses, []
    for status, count in sorted(Counter(statuses.values()).items()):
        first = min(index for index, found in statuses.items() if found == status)
        if status == "no data":
            logger.warning("%d of %d items have no data, and are NaN.", count, items.count)
        elif status != "done":
            verb = "failed" if status == "failed" else "did not converge"
            problems.append(
                f"{count:,} of {items.count:,} items {verb}; see the group `sweep`. The first, "
                f"{items.name(first)}: {gathered.texts['problems'].get(first, '')}"
            )
    return problems
