"""Measures of how far draws can be trusted, for many variables at once.

Draws have shape (chain, draw, variable). R-hat and the effective sample sizes are the
rank-normalised ones of Vehtari et al. (2021); Pareto k is that of Vehtari et al. (2024).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

MAX_R_HAT = 1.01
MIN_ESS = 400
MAX_PARETO_K = 0.7
_BLOCK_VALUES = 2**17


class ChainDiagnostics(NamedTuple):
    ess_bulk: Tensor
    ess_tail: Tensor
    r_hat: Tensor


def chain_diagnostics(draws: Tensor) -> ChainDiagnostics:
    """For Markov chains only. A variable that never changes gives NaN."""
    width = max(1, _BLOCK_VALUES // (draws.shape[0] * draws.shape[1]))
    blocks = [_diagnose(block.double()) for block in draws.split(width, -1)]
    return ChainDiagnostics(*(torch.cat(parts) for parts in zip(*blocks, strict=True)))


def _diagnose(draws: Tensor) -> ChainDiagnostics:
    halves = _split(draws.permute(2, 0, 1))
    scores, ordered = _normal_scores(halves)
    low, median, high = (_quantile(ordered, level) for level in (0.05, 0.5, 0.95))
    folded, _ = _normal_scores((halves - median).abs())
    tails = torch.fmin(_ess((halves <= low).double()), _ess((halves <= high).double()))
    return ChainDiagnostics(_ess(scores), tails, torch.fmax(_r_hat(scores), _r_hat(folded)))


def split_r_hat(draws: Tensor) -> Tensor:
    """The cheap R-hat, with outliers reined in where the full one takes ranks."""
    return _r_hat(_split(scale_of(draws.flatten(0, 1))(draws).permute(2, 0, 1)))


def scale_of(sample: Tensor) -> Callable[[Tensor], Tensor]:
    """A map that makes the rows of `sample` about standard, and cuts long tails short."""
    sample = sample[:: 1 + len(sample) // 1024]
    centre = sample.median(0).values
    spread = 1.25 * (sample - centre).abs().mean(0)
    robust = 1.48 * (sample - centre).abs().median(0).values
    spread = torch.where(robust > 0, robust, spread).clamp(min=torch.finfo(sample.dtype).tiny)
    return lambda values: 3.3 * torch.tanh((values - centre) / (3 * spread))


def _split(chains: Tensor) -> Tensor:
    half = chains.shape[-1] // 2
    return torch.cat([chains[..., :half], chains[..., -half:]], 1)


def _quantile(ordered: Tensor, level: float) -> Tensor:
    position = level * (ordered.shape[1] - 1)
    below, above = ordered[:, math.floor(position)], ordered[:, math.ceil(position)]
    return torch.lerp(below, above, position % 1)[:, None, None]


def _normal_scores(chains: Tensor) -> tuple[Tensor, Tensor]:
    """Normal quantiles of the ranks, with ties averaged; and the sorted values."""
    ordered, order = chains.flatten(1).sort()
    count = ordered.shape[1]
    begins = pad(ordered[:, 1:] != ordered[:, :-1], (1, 0), value=True).flatten()
    edges = pad(torch.nonzero(begins)[:, 0], (0, 1), value=len(begins))
    # For each run of equal values, its first and last places added up; then that for each value.
    places = (2 * (edges[:-1] % count) + edges.diff() - 1)[begins.cumsum(0) - 1]
    ranks = torch.arange(2 * count - 1, dtype=chains.dtype, device=chains.device) / 2 + 1
    scores = torch.special.ndtri((ranks - 0.375) / (count + 0.25))[places].view(ordered.shape)
    # NaN equals nothing, and so would be ranked as if it varied.
    scores = torch.where(ordered[:, -1:].isnan(), math.nan, scores)
    return torch.empty_like(scores).scatter_(1, order, scores).view(chains.shape), ordered


def _r_hat(chains: Tensor) -> Tensor:
    length = chains.shape[-1]
    return torch.sqrt((length - 1) / length + chains.mean(-1).var(-1) / chains.var(-1).mean(-1))


def _ess(chains: Tensor) -> Tensor:
    _, count, length = chains.shape
    means = chains.mean(-1, keepdim=True)
    spectrum = torch.fft.rfft(chains - means, 2 * length)
    power = (spectrum.real.square() + spectrum.imag.square()).mean(1)
    covariance = torch.fft.irfft(power)[:, :length] / length
    within = covariance[:, :1] * length / (length - 1)
    correlation = 1 - (within - covariance) / (covariance[:, :1] + means.var(1))
    correlation[:, 0] = 1
    # Geyer's estimate: sum pairs of lags while they are positive, and never let them rise.
    pairs = correlation[:, : length // 2 * 2].unflatten(1, (-1, 2)).sum(-1)
    time = 2 * pairs.clamp(min=0).cummin(1).values.sum(1) - 1
    ess: Tensor = count * length / time.clamp(min=1 / math.log10(count * length))
    return ess


def ess_between_runs(draws: Tensor) -> Tensor:
    """How many independent draws would pin the mean as well, given how the runs' means differ.

    This is the measure for resampled particles, on which chain diagnostics mislead.
    """
    runs, length, _ = draws.shape
    ess = draws.flatten(0, 1).var(0) / (draws.mean(1).var(0) / runs)
    return ess.clamp(max=runs * length)


def pareto_k(log_weights: Tensor) -> float:
    """The tail shape of importance weights. Above 0.7 the proposal misses too much."""
    ordered = log_weights.double().sort().values
    size = math.ceil(min(0.2 * len(ordered), 3 * math.sqrt(len(ordered))))
    if len(ordered) < 25:
        return math.inf
    if ordered[-1] - ordered[-size - 1] < 1e4 * torch.finfo(log_weights.dtype).eps ** 0.75:
        return 0.0  # The weights are equal but for rounding: the proposal is exact.
    excess = torch.exp(ordered[-size:] - ordered[-1]) - torch.exp(ordered[-size - 1] - ordered[-1])
    if excess[int(size / 4 + 0.5) - 1] == 0 and excess[-1] == excess[-2]:
        return 0.0  # The weights take a few values only, so they have no tail.
    # Zhang and Stephens (2009): the posterior mean over a grid of inverse scales.
    points = 30 + int(math.sqrt(size))
    steps = torch.arange(points, dtype=excess.dtype, device=excess.device) + 0.5
    grid = 1 / excess[-1] + (1 - torch.sqrt(points / steps)) / (3 * excess[int(size / 4 + 0.5) - 1])
    shapes = torch.log1p(-grid[:, None] * excess).mean(1)
    weights = torch.softmax(size * (torch.log(-grid / shapes) - shapes - 1), 0)
    shape = float(torch.log1p(-(weights @ grid) * excess).mean())
    return (size * shape + 5) / (size + 10) if math.isfinite(shape) else math.inf
