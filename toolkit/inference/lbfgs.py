"""L-BFGS as a pure step, for many independent problems at once, one a row.

There is no line search. A row whose step does not lower its cost stays where it is and tries a
shorter one next. So every step is one gradient, and a row that blows up does no harm.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mizzle.execution.progress import Status

# From rows of points, a column of their costs and the rows of their gradients.
Cost = Callable[[Tensor], tuple[Tensor, Tensor]]

_HISTORY = 10
_SUFFICIENT_DECREASE = 1e-4
_SHORTEST = 1e-8


@dataclass(frozen=True)
class Descent:
    points: Tensor
    values: Tensor
    slopes: Tensor
    # For each row, a guess at the inverse curvature, and the share of a full step to try next.
    scale: Tensor
    lengths: Tensor
    # A row has arrived when its squared slope is under `goal`, or no step lowers its cost.
    goal: Tensor
    max_steps: int
    steps: int = 0
    # The latest steps, their changes in slope, and one over the products of the two.
    history: tuple[tuple[Tensor, Tensor, Tensor], ...] = ()

    @classmethod
    def begin(cls, cost: Cost, points: Tensor, tolerance: float, max_steps: int) -> "Descent":
        """The rows will go on until their slopes are `tolerance` of what they are now."""
        values, slopes = cost(points)
        slopes = slopes.nan_to_num(0.0, 0.0, 0.0)
        steepness = _dot(slopes, slopes)
        # The first step is the one that would bring a quadratic cost to zero.
        scale = (2 * values.abs() / steepness).nan_to_num(1.0).clamp(max=1.0)
        lengths = torch.ones_like(values)
        return cls(points, values, slopes, scale, lengths, tolerance**2 * steepness, max_steps)

    @property
    def arrived(self) -> bool:
        return not ((_dot(self.slopes, self.slopes) > self.goal) & (self.lengths > _SHORTEST)).any()

    @property
    def done(self) -> bool:
        return self.steps >= self.max_steps or self.arrived

    @property
    def status(self) -> Status:
        return Status("search", None, f"step {self.steps}, cost {float(self.values.min()):.6g}")


def descend(
    cost: Cost, state: Descent, precondition: Callable[[Tensor], Tensor] | None = None
) -> Descent:
    """One step. `precondition` multiplies rows by a first guess at the inverse Hessian."""
    steps = -state.lengths * _times_inverse_hessian(state, precondition or state.scale.mul)
    values, slopes = cost(state.points + steps)
    changes = slopes - state.slopes
    curvature = _dot(steps, changes)
    promised = state.values + _SUFFICIENT_DECREASE * _dot(steps, state.slopes)
    rounding = 10 * torch.finfo(values.dtype).eps * state.values.abs()
    better = (values < promised - rounding) & curvature.isfinite()
    useful = better & (curvature > 0)
    changes = torch.where(useful, changes, 0.0)
    latest = (steps, changes, torch.where(useful, 1 / curvature, 0.0))
    # Where the cost curves the wrong way, steps grow until it no longer does.
    scale = torch.where(better, 2 * state.scale, state.scale)
    return Descent(
        torch.where(better, state.points + steps, state.points),
        torch.where(better, values, state.values),
        torch.where(better, slopes, state.slopes),
        torch.where(useful, curvature / _dot(changes, changes), scale),
        torch.where(better, 1.0, state.lengths / 4),
        state.goal,
        state.max_steps,
        state.steps + 1,
        (*state.history[1 - _HISTORY :], latest),
    )


def _times_inverse_hessian(state: Descent, first_guess: Callable[[Tensor], Tensor]) -> Tensor:
    slopes, shares = state.slopes, []
    for step, change, inverse in reversed(state.history):
        shares.append(inverse * _dot(step, slopes))
        slopes = torch.addcmul(slopes, shares[-1], change, value=-1)
    result = first_guess(slopes)
    for (step, change, inverse), share in zip(state.history, reversed(shares), strict=True):
        result = torch.addcmul(result, share - inverse * _dot(change, result), step)
    return result


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)
