"""What one version of a simulator has given so far, kept in memory."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mizzle.errors import SettingsError
from mizzle.models.outside.outcomes import Failure, Outcome, Output
from mizzle.program.tracing import MAX_RESULT_BYTES

_MEMORY_BYTES, _BYTES_AN_ENTRY = 512 * 2**20, 2**11


@dataclass
class Ledger:
    version: str = ""
    # The largest output so far. Smaller ones come from runs that stopped early.
    usual: Output | None = None
    # By the key of each run's parameters. The oldest outcomes give way to the newest.
    outcomes: OrderedDict[str, Outcome] = field(default_factory=OrderedDict)
    failed: set[str] = field(default_factory=set)
    _bytes: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, (self.version, self.usual)  # A worker has no use for the rest.

    def add(self, key: str, outcome: Outcome, batch: int) -> None:
        self.outcomes[key] = outcome
        self._bytes += _size(outcome)
        while self._bytes > _MEMORY_BYTES:
            self._bytes -= _size(self.outcomes.popitem(last=False)[1])
        if isinstance(outcome, Output) and outcome.size > (self.usual.size if self.usual else 0):
            self.usual = outcome
        if self.usual and 8 * self.usual.size * batch > MAX_RESULT_BYTES:
            raise SettingsError(
                f"{batch:,} runs of {self.usual.size:,} values would pass the limit of "
                f"{MAX_RESULT_BYTES // 2**30} GiB. Read fewer variables, or make fewer runs."
            )

    def checked(self, outcome: Outcome) -> Outcome:
        """`outcome`, or a failure if it does not match the others."""
        if isinstance(outcome, Output) and self.usual and (reason := outcome.unlike(self.usual)):
            return Failure(reason)
        return outcome

    def stacked(self, outcomes: Sequence[Outcome]) -> dict[str, NDArray[np.float64]]:
        """Each output along a new first axis, with NaN for a failure."""
        assert self.usual is not None
        gaps = {name: np.full_like(array, np.nan) for name, array in self.usual.arrays.items()}
        rows = [outcome.arrays if isinstance(outcome, Output) else gaps for outcome in outcomes]
        return {name: np.array([row[name] for row in rows]) for name in gaps}


def _size(outcome: Outcome) -> int:
    if isinstance(outcome, Failure):
        return _BYTES_AN_ENTRY
    return (8 * outcome.size + _BYTES_AN_ENTRY) * (1 if outcome.labels is None else 3)
