"""Independent pieces of work, spread over any workers and kept in any checkpoint."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from mizzle.execution.checkpoints import Checkpoint, CheckpointLike, Journal
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.execution.workers import Workers

if TYPE_CHECKING:
    from distributed import Client

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Gathered:
    stage: str
    count: int
    results: tuple[Any, ...] = ()

    @property
    def done(self) -> bool:
        return len(self.results) == self.count

    @property
    def status(self) -> Status:
        finished = len(self.results)
        return Status(self.stage, finished / self.count, f"part {finished} of {self.count}")


@dataclass(frozen=True)
class Tasks:
    """By default they run here, quietly, and nothing is kept."""

    workers: Workers = field(default_factory=Workers)
    progress: Progress = field(default_factory=lambda: Progress(False))
    journal: Journal = field(default_factory=Journal)

    def gather(
        self, stage: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> tuple[Result, ...]:
        """`function` of each item. After a resume, only of those that are left."""
        pending: list[Iterator[Result]] = []

        def step(state: _Gathered, _: Key) -> _Gathered:
            if not pending:
                pending.append(self.workers.map(function, items[len(state.results) :]))
            return replace(state, results=(*state.results, next(pending[0])))

        return drive(step, _Gathered(stage, len(items)), Key(0), self.progress).results


@contextlib.contextmanager
def running(
    identify: Callable[[], Mapping[str, Any]],
    client: "Client | None" = None,
    checkpoint: CheckpointLike = None,
    progress: bool = False,
    seed: int | None = 0,
) -> Iterator[Tasks]:
    """`identify` gives what a checkpoint of another run would differ in."""
    journal = Journal(checkpoint, seed)
    with journal.recording(identify):
        yield Tasks(Workers(client), Progress(progress, journal), journal)


@contextlib.contextmanager
def beside(checkpoint: Checkpoint | None, name: str) -> Iterator[Checkpoint | None]:
    """A checkpoint for one part of a run that keeps its own. It goes once that part has ended."""
    if checkpoint is None:
        yield None
        return
    path = checkpoint.path.expanduser().with_name(f"{checkpoint.path.name}.{name}")
    yield checkpoint.model_copy(update={"path": path, "keep": False})
    path.unlink(missing_ok=True)
