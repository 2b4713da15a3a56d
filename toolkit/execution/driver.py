"""The one loop that advances every algorithm."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key


class State(Protocol):
    @property
    def done(self) -> bool: ...

    @property
    def status(self) -> Status: ...


S = TypeVar("S", bound=State)


def drive(step: Callable[[S, Key], S], state: S, key: Key, progress: Progress) -> S:
    """Apply the pure function `step` until the state is done. Each step has its own key."""
    journal = progress.journal
    state, count = journal.begin(state) if journal else (state, 0)
    with progress.meter() as show:
        while not state.done:
            state = step(state, key.child(count))
            count += 1
            if journal:
                journal.note(state, count)
            show(state.status)
    return state
