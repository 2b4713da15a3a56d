"""Finding the most probable hyperparameters of a batch of Gaussian processes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.emulators.marginal import Marginal

_MAX_STEPS, _LONGEST_STEP = 80, 2.5
# In log probability. A gain this small moves no prediction by a noticeable part of its error.
_TOLERANCE = 0.02
# Past this many runs a step costs more and a gain is shared among more, so the tolerance grows.
_FEW_RUNS = 300


@dataclass(frozen=True)
class Prior:
    """Independent Student-t distributions, whose tails let strong evidence win."""

    centre: Tensor
    width: Tensor
    freedom: Tensor

    def __call__(self, theta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Minus the log density, its gradient, and the curvature of a parabola above it."""
        ratio = ((theta - self.centre) / self.width).square() / self.freedom
        stiffness = (1 + 1 / self.freedom) / (1 + ratio) / self.width.square()
        loss = (0.5 * (self.freedom + 1) * ratio.log1p()).sum(-1)
        return loss, stiffness * (theta - self.centre), stiffness


class Peak(NamedTuple):
    theta: Tensor
    loss: Tensor
    # How many of the hyperparameters the data decided, and not the prior.
    determined: Tensor


def climb(
    marginal: Marginal, prior: Prior, start: Tensor, limits: tuple[Tensor, Tensor] | None = None
) -> Peak:
    """Damped Newton steps within `limits`. A row that has arrived costs nothing more."""
    least, greatest = limits or (start[0] - math.inf, start[0] + math.inf)

    def evaluate(rows: Tensor, theta: Tensor) -> tuple[Tensor, ...]:
        found, (loss, slope, stiffness) = marginal[rows](theta), prior(theta)
        curvature = found.curvature + torch.diag_embed(stiffness)
        return found.loss + loss, found.gradient + slope, curvature

    theta = start.clamp(least, greatest)
    tolerance = _TOLERANCE * max(1.0, len(marginal.points) / _FEW_RUNS) ** 3
    loss, gradient, curvature = evaluate(torch.arange(len(theta), device=theta.device), theta)
    plain, reach = curvature.clone(), torch.ones_like(loss)
    for _ in range(_MAX_STEPS):
        held = torch.where(gradient > 0, theta <= least, theta >= greatest)
        stiff = curvature + torch.diag_embed(held * (1 + curvature.diagonal(0, 1, 2)) * 1e9)
        step = -torch.linalg.solve_ex(stiff, gradient).result
        length = reach * (_LONGEST_STEP / step.abs().amax(1)).clamp(max=1)
        rows = torch.nonzero(-reach * (step * gradient).sum(1) > tolerance)[:, 0]
        if not len(rows):
            break
        trial = (theta + length[:, None] * step)[rows].clamp(least, greatest)
        step = trial - theta[rows]
        new_loss, new_gradient, new_curvature = evaluate(rows, trial)
        corrected = _secant(new_curvature, step, new_gradient - gradient[rows])
        better = new_loss < loss[rows]
        kept = rows[better]
        theta[kept], loss[kept] = trial[better], new_loss[better]
        gradient[kept], curvature[kept] = new_gradient[better], corrected[better]
        plain[kept] = new_curvature[better]
        reach[rows] = torch.where(better, (2 * reach[rows]).clamp(max=1), reach[rows] / 4)
    from_prior = torch.linalg.inv_ex(plain).inverse.diagonal(0, 1, 2) * prior(theta)[2]
    return Peak(theta, loss, (1 - from_prior).nan_to_num(1.0).clamp(0, 1).sum(1))


def _secant(curvature: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """A BFGS update, which mends the approximate curvature along the last step."""
    step, change = step[..., None], change[..., None]
    expected = curvature @ step
    measured, assumed = step.mT @ change, step.mT @ expected
    updated = curvature - expected @ expected.mT / assumed + change @ change.mT / measured
    return torch.where(measured > 0.1 * assumed, updated, curvature)
