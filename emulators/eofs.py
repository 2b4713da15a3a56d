"""Empirical orthogonal functions of a field's runs, and what they leave out."""

from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.emulators.blocks import spread_rows

_MOST_EOFS, _UNEXPLAINED = 24, 1e-6
# The patterns come from at most this many runs, and the truncation error from the second number.
_PATTERN_RUNS, _LEFT_OUT_RUNS = 1000, 200
_FOLDS = 10


class EOFs(NamedTuple):
    mean: Tensor  # cell
    patterns: Tensor  # cell, EOF
    # Scores are anomalies times this.
    projector: Tensor  # cell, EOF


def _anomalies(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the anomalies of the runs that shape the patterns, and their weighted products."""
    values = values[spread_rows(len(values), _PATTERN_RUNS, values.device)]
    anomalies = values - values.mean(0)
    return values.mean(0), anomalies, (anomalies * weights) @ anomalies.T


def decompose(values: Tensor, weights: Tensor, rank: int | None) -> EOFs:
    """`values` are by run and cell. The weighted squared error is the least for the rank."""
    mean, anomalies, gram = _anomalies(values, weights)
    variances, modes = _leading(gram)
    count = rank or _automatic_rank(variances[: min(anomalies.shape)], len(anomalies))
    patterns = anomalies.T @ modes[:, :count] / variances[:count].sqrt()
    # The sign of an eigenvector is arbitrary, and would differ between devices.
    patterns *= patterns.gather(0, patterns.abs().argmax(0, keepdim=True)).sign()
    return EOFs(mean, patterns, patterns * weights[:, None])


def leftovers(values: Tensor, weights: Tensor, rank: int) -> Tensor:
    """What `rank` patterns miss of runs that did not shape them, by run and cell."""
    _, anomalies, gram = _anomalies(values, weights)
    checked, parts = spread_rows(len(gram), _LEFT_OUT_RUNS, values.device), []
    folds = min(_FOLDS, len(gram)) if len(gram) <= 500 else 2
    for out in (checked[fold::folds] for fold in range(folds)):
        kept = torch.ones_like(gram[0], dtype=torch.bool).index_fill_(0, out, False)
        variances, modes = (part[..., :rank] for part in _leading(gram[kept][:, kept]))
        mixture = torch.zeros_like(gram[out])
        mixture[:, kept] = (gram[out][:, kept] @ modes / variances) @ modes.T
        parts.append(anomalies[out] - mixture @ anomalies)
    return torch.cat(parts)


def _leading(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues that are more than rounding, largest first, and their vectors."""
    variances, modes = torch.linalg.eigh(gram)
    real = variances > 1e-13 * variances[-1].clamp(min=0)
    return variances[real].flip(0), modes[:, real].flip(1)


def _automatic_rank(variances: Tensor, runs: int) -> int:
    """Stop when little is left, or at the flat tail that noise gives."""
    left = variances.flip(0).cumsum(0).flip(0)
    useful = left > _UNEXPLAINED * variances.sum()
    if len(variances) >= 2 * _MOST_EOFS:
        useful &= variances > 4 * variances.median()
    # The correlations of many EOFs' errors, taken from few runs, make a posterior too narrow.
    return max(1, min(int(useful.sum()), _MOST_EOFS, max(runs // 7, _MOST_EOFS // 2)))


def fill_gaps(values: Tensor, weights: Tensor, rank: int | None) -> Tensor:
    """Stand-ins for scattered NaN, from the leading patterns of the rest."""
    gaps = values.isnan()
    if not gaps.any():
        return values
    filled = torch.where(gaps, values.nanmean(0), values)
    for count in (1, 2, 2, 4, 4, 8, 8):
        eofs = decompose(filled, weights, min(count, rank or count, len(values) // 4 + 1))
        smooth = eofs.mean + (filled - eofs.mean) @ eofs.projector @ eofs.patterns.T
        filled = torch.where(gaps, smooth, values)
    return filled
