"""The regularised particle filter."""

import math
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mizzle.assimilation.method import MAX_MEMBERS, Method, Problem, Update
from mizzle.assimilation.noise import standard_normals
from mizzle.inference.weighting import owners
from mizzle.kalman import largest

# Weights that rest on fewer particles than this give no usable covariance.
_FEWEST_FOR_COVARIANCE = 2.0


class ParticleFilter(Method):
    """Weighted members, resampled once their effective share falls to `resample_below`.

    Each copy that resampling makes is moved by normal noise, whose covariance is the particles'
    times the square of `jitter` times Scott's bandwidth. It suits a few variables, up to about ten.
    """

    name: ClassVar[str] = "particle"
    most_members: ClassVar[int] = MAX_MEMBERS
    has_likelihood: ClassVar[bool] = True

    members: int = 1000
    jitter: float = Field(default=1.0, ge=0, lt=math.inf)
    resample_below: float = Field(default=0.3, ge=0, le=1)

    def equally_likely(self, memory: Tensor | None) -> Tensor | None:
        """The memory is the log of each member's weight."""
        return None if memory is None else _systematic(memory.exp(), 0.5)

    def log_likelihood(self, problem: Problem, memory: Tensor | None) -> Tensor:
        return _reweighted(problem, memory).logsumexp(0) + problem.log_normaliser()

    def analyse(self, problem: Problem, memory: Tensor | None) -> Update:
        particles, (count, size) = problem.forecast, problem.forecast.shape
        log_weights = _reweighted(problem, memory).log_softmax(0)
        weights = log_weights.exp()
        crowding = weights.square().sum()
        uneven = crowding * count * self.resample_below >= 1
        if not largest(uneven):
            return Update(particles, memory=log_weights)

        offset = torch.rand((), generator=problem.generator, device=particles.device)
        parents = _systematic(weights, offset)
        # After a collapse the weights before it give the scale, so that the filter can recover.
        earlier = 1 / count if memory is None else memory.exp()
        shaping = torch.where(crowding * _FEWEST_FOR_COVARIANCE > 1, earlier, weights)
        root = (particles - shaping @ particles) * shaping.sqrt()[:, None]
        root = torch.linalg.qr(root / (1 - shaping.square().sum()).clamp(min=0.5).sqrt())[1]
        noise = standard_normals((count, len(root)), problem.generator) @ root
        copies = torch.cat([parents[1:] == parents[:-1], parents.new_zeros(1, dtype=torch.bool)])
        copies = copies | copies.roll(1)
        bandwidth = self.jitter * count ** (-1 / (size + 4))
        moved = particles[parents] + bandwidth * noise * copies[:, None]
        return Update(
            torch.where(uneven, moved, particles),
            memory=torch.where(uneven, -math.log(count), log_weights),
        )


def _reweighted(problem: Problem, log_weights: Tensor | None) -> Tensor:
    earlier = -math.log(len(problem.forecast)) if log_weights is None else log_weights
    return earlier - 0.5 * problem.misfits(problem.predicted).square().sum(1)


def _systematic(weights: Tensor, offset: Tensor | float) -> Tensor:
    marks = torch.arange(len(weights), dtype=torch.float64, device=weights.device) + offset
    return owners(weights, marks / len(weights))
