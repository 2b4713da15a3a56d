"""Scores of probabilistic predictions. Each gives one value for each entry; lower is better."""

import math

import torch
from torch import Tensor


def crps_ensemble(members: Tensor, truth: Tensor, dim: int = 0, *, fair: bool = False) -> Tensor:
    """The continuous ranked probability score of the ensemble along `dim`.

    It is `mean|x - truth| - mean|x - x'| / 2`, found by sorting. `fair` leaves out the pairs of a
    member with itself, which gives the score that the ensemble would have if it were endless.
    """
    errors = members.movedim(dim, -1) - truth[..., None]
    if errors.is_cpu and not errors.requires_grad:
        errors.numpy().sort(-1)  # Several times as fast as torch's.
    else:
        errors = errors.sort(-1).values
    count = errors.shape[-1]
    ranks = torch.arange(1 - count, count, 2, dtype=errors.dtype, device=errors.device)
    pairs = count * (count - 1 if fair else count)
    return errors.abs().mean(-1) - errors @ ranks / pairs


def crps_normal(mean: Tensor, deviation: Tensor, truth: Tensor) -> Tensor:
    """The same score of a normal distribution. With no deviation it is the absolute error."""
    error = truth - mean
    z = error / torch.where(deviation == 0, 1.0, deviation)
    density = torch.exp(-0.5 * z.square()) / math.sqrt(2 * math.pi)
    score = deviation * (z * torch.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))
    return torch.where(deviation == 0, error.abs(), score)


def rank_of_truth(
    members: Tensor, truth: Tensor, dim: int = 0, generator: torch.Generator | None = None
) -> Tensor:
    """How many members lie below the truth: uniform, if the ensemble is reliable.

    Members equal to it, as at a bound, count as below at random, or by half with no `generator`.
    """
    members, truth = members.movedim(dim, -1), truth[..., None]
    below, tied = (members < truth).sum(-1), (members == truth).sum(-1)
    if generator is None:
        return below + tied // 2
    share = torch.rand(tied.shape, generator=generator, dtype=torch.float64, device=tied.device)
    return below + (share * (tied + 1)).long()
