"""L-BFGS for many independent problems at once, one a row."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_HISTORY = 8
_SUFFICIENT_DECREASE = 1e-4


def minimise(
    cost: Callable[[Tensor], Tensor],
    start: Tensor,
    precondition: Callable[[Tensor], Tensor] | None,
    iterations: int,
    tolerance: float,
) -> Tensor:
    """The rows that minimise `cost`, which is |row|^2 / 2 plus a term that is never negative.

    A row whose step does not lower its cost stays where it is, and tries a shorter one in the next
    iteration. So every iteration is one gradient, and a row that blows up does no harm.
    """

    def evaluate(points: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            values = cost(points := points.detach().requires_grad_())
            (slopes,) = torch.autograd.grad(values.sum(), points)
        return values.detach()[:, None], slopes

    points, (values, slopes) = start, evaluate(start)
    slopes = slopes.nan_to_num(0.0, 0.0, 0.0)
    goal, lengths = tolerance**2 * _dot(slopes, slopes), torch.ones_like(values)
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY)
    # The first guess at the inverse curvature is the step that would bring the cost to zero.
    scale = (2 * values / _dot(slopes, slopes)).nan_to_num(1.0).clamp(max=1.0)
    for _ in range(iterations):
        if not ((_dot(slopes, slopes) > goal) & (lengths > 1e-8)).any():
            break
        steps = -lengths * _times_inverse_hessian(slopes, history, precondition or scale.mul)
        new_values, new_slopes = evaluate(points + steps)
        changes = new_slopes - slopes
        curvature = _dot(steps, changes)
        promised = values + _SUFFICIENT_DECREASE * _dot(steps, slopes)
        better = (new_values <= promised) & curvature.isfinite()
        useful = better & (curvature > 0)
        changes = torch.where(useful, changes, 0.0)
        history.append((steps, changes, torch.where(useful, 1 / curvature, 0.0)))
        scale = torch.where(useful, curvature / _dot(changes, changes), scale)
        points = torch.where(better, points + steps, points)
        values = torch.where(better, new_values, values)
        slopes = torch.where(better, new_slopes, slopes)
        lengths = torch.where(better, 1.0, lengths / 4)
    return points


def _times_inverse_hessian(
    slopes: Tensor,
    history: Sequence[tuple[Tensor, Tensor, Tensor]],
    first_guess: Callable[[Tensor], Tensor],
) -> Tensor:
    shares = []
    for step, change, inverse in reversed(history):
        shares.append(inverse * _dot(step, slopes))
        slopes = torch.addcmul(slopes, shares[-1], change, value=-1)
    result = first_guess(slopes)
    for (step, change, inverse), share in zip(history, reversed(shares), strict=True):
        result = torch.addcmul(result, share - inverse * _dot(change, result), step)
    return result


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)
