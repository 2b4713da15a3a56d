"""What a call of a model costs, judged by counts and not by the clock.

Choices that change rounding, such as compiling or the size of a block, rest on these figures, so
that a seed gives one result on a busy machine and on an idle one.
"""

from typing import NamedTuple

# Seconds on an ordinary core: for the Python round a call, for an operation, and for a byte.
CALL, OPERATION, BYTE = 1e-3, 5e-6, 2e-10
_TASK = 5e-3
_GPU_SPEED = 100


class Cost(NamedTuple):
    """The operations of one call, and the bytes that they make for each row."""

    operations: int
    row_bytes: int

    @property
    def with_gradient(self) -> "Cost":
        return Cost(3 * self.operations, 3 * self.row_bytes)

    def seconds(self, rows: int) -> float:
        return CALL + self.operations * OPERATION + rows * self.row_bytes * BYTE

    def rows_worth_a_task(self, gpu: bool) -> int:
        """The fewest rows whose arithmetic takes twice as long as sending and starting them."""
        row = max(self.row_bytes, 1) * BYTE / (_GPU_SPEED if gpu else 1)
        return int(2 * (_TASK + self.seconds(0)) / row) + 1
