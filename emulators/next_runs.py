"""Choosing, among a posterior's draws, the runs that would sharpen it most."""

import math

import torch
from torch import Tensor

from mizzle.emulators.comparison import Reduced
from mizzle.emulators.distribution import Likelihood

# The work for each run grows as the square of the draws that it is chosen from. So many runs are
# chosen in groups, each from its own draws, and for the Gaussian processes that matter most.
_RUNS_A_GROUP, _MOST_COLUMNS = 128, 32


def most_helpful(likelihood: Likelihood, reduced: Reduced, unit: Tensor, runs: int) -> Tensor:
    """The places of `runs` rows of `unit`, at which runs would remove most of its error."""
    assert likelihood.predictor is not None
    wobble = reduced.design * likelihood.moments(unit)[1].square().mean(0).sqrt()
    total = wobble @ wobble.T + torch.eye(len(wobble), dtype=unit.dtype, device=unit.device)
    # How much each column's error blurs the comparison with the observations.
    shares = (wobble * torch.linalg.solve(total, wobble)).sum(0)
    shares, columns = shares.topk(min(len(shares), _MOST_COLUMNS))
    predictor, groups, chosen = likelihood.predictor[columns], math.ceil(runs / _RUNS_A_GROUP), []
    for group in range(groups):
        rows = torch.arange(group, len(unit), groups, device=unit.device)
        points = predictor.points(unit[rows])
        covariance = predictor.posterior.between(points, points)
        count = len(range(group, runs, groups))
        chosen.append(rows[_one_by_one(covariance, predictor.noise[:, None], shares, count)])
    return torch.cat(chosen)


def _one_by_one(covariance: Tensor, noise: Tensor, shares: Tensor, count: int) -> Tensor:
    """`covariance` is by column, point and point, and is conditioned in place on each choice."""
    diagonal = covariance.diagonal(0, 1, 2)
    weight = shares[:, None] / (diagonal.clamp(min=0).mean(1, keepdim=True) + noise)
    free, chosen = torch.ones_like(diagonal[0], dtype=torch.bool), []
    for _ in range(count):
        variance = diagonal.clamp(min=0) + noise + 1e-14
        gain = (weight * torch.linalg.vector_norm(covariance, dim=2).square() / variance).sum(0)
        best = gain.nan_to_num(0.0).where(free, -1.0).argmax()
        row = (covariance[:, best] / variance[:, best, None].sqrt())[..., None]
        covariance.baddbmm_(row, row.mT, alpha=-1)
        free[best] = False
        chosen.append(best)
    return torch.stack(chosen)
