"""Empirical orthogonal functions of a field's runs, and what they leave out."""

from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.emulators.learning import spread_rows

_MOST_EOFS, _UNEXPLAINED = 24, 1e-6
# The patterns come from at most this many runs, and the truncation error from the second number.
_PATTERN_RUNS, _LEFT_OUT_RUNS = 1000, 200
_FOLDS = 10


class EOFs(NamedTuple):
    mean: Tensor  # cell
    patterns: Tensor  # cell, EOF
    # Scores are anomalies times this.
    projector: Tensor  # cell, EOF
    # What the patterns miss of runs that did not shape them.
    leftovers: Tensor  # run, cell


def decompose(values: Tensor, weights: Tensor, rank: int | None) -> EOFs:
    """`values` are by run and cell. The weighted squared error is the least for the rank."""
    values = values[spread_rows(len(values), _PATTERN_RUNS, values.device)]
    mean = values.mean(0)
    anomalies = values - mean
    gram = (anomalies * weights) @ anomalies.T
    variances, modes = _leading(gram)
    count = min(
        rank or _automatic_rank(variances[: min(values.shape)], len(values)), len(variances)
    )
    modes, sizes = modes[:, :count], variances[:count].sqrt()
    patterns = anomalies.T @ modes / sizes
    # The sign of an eigenvector is arbitrary, and would differ between devices.
    patterns *= patterns.gather(0, patterns.abs().argmax(0, keepdim=True)).sign()

    checked = spread_rows(len(values), _LEFT_OUT_RUNS, values.device)
    leftovers = []
    for fold in range(min(_FOLDS, len(checked)) if len(values) <= 500 else 2):
        out = checked[fold :: _FOLDS if len(values) <= 500 else 2]
        kept = torch.ones_like(gram[0], dtype=torch.bool).index_fill_(0, out, False)
        variances, modes = (part[..., :count] for part in _leading(gram[kept][:, kept]))
        mixture = torch.zeros_like(gram[out])
        mixture[:, kept] = (gram[out][:, kept] @ modes / variances) @ modes.T
        leftovers.append(anomalies[out] - mixture @ anomalies)
    return EOFs(mean, patterns, patterns * weights[:, None], torch.cat(leftovers))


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
