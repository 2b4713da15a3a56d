"""Importance weights: from weighted points to plain draws, and repairing a Gaussian fit."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.dist.continuous import HALF_LOG_2PI
from mizzle.errors import ModelError
from mizzle.execution.batching import Rows
from mizzle.execution.random import Key
from mizzle.inference.diagnostics import MAX_PARETO_K, pareto_k
from mizzle.inference.engine import Outcome
from mizzle.program.density import Density

_TOLERATED_FAILURES = 0.01
_LEAST_WORTH = 0.1
_OVERSAMPLING = 4
_FREEDOM = 1.5


def systematic_resample(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`count` indices for each row of `weights`, in random order."""
    device, totals = weights.device, weights.double().cumsum(1)
    offset = torch.rand(len(weights), 1, generator=generator, dtype=totals.dtype, device=device)
    places = (torch.randperm(count, generator=generator, device=device) + offset) / count
    return torch.searchsorted(totals, places * totals[:, -1:], right=True).clamp(
        max=weights.shape[1] - 1
    )


def weight_ess(log_weights: Tensor) -> float:
    return float(1 / log_weights.softmax(0).square().sum())


class Gaussian(NamedTuple):
    mean: Tensor
    # A square root of the covariance, or a vector of deviations.
    factor: Tensor

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        mean = self.mean
        return torch.randn(
            count, len(mean), generator=generator, dtype=mean.dtype, device=mean.device
        )

    def place(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The points for standard `noise`, and the log density there."""
        if self.factor.ndim == 1:
            offsets, log_volume = noise * self.factor, self.factor.log().sum()
        else:
            offsets, log_volume = noise @ self.factor.T, torch.linalg.slogdet(self.factor).logabsdet
        return self.mean + offsets, -(0.5 * noise.square() + HALF_LOG_2PI).sum(1) - log_volume


def reweighted(
    density: Density, gaussian: Gaussian, draws: int, key: Key, params: Rows
) -> Outcome | None:
    """Posterior draws by importance resampling from a widened `gaussian`, if the weights allow.

    A third of the proposals are Gaussian. The rest have Student-t tails, either in all directions
    at once or in each by itself, so that tails which the Gaussian lacks are still reached.
    """
    third, size = _OVERSAMPLING * draws // 3, density.size
    count, generator = 3 * third, key.child("reweighting").generator(gaussian.mean.device)
    noise = gaussian.noise(count, generator)
    for part, width in ((noise[:third], 1), (noise[third : 2 * third], size)):
        shapes = noise.new_full((third, width), _FREEDOM / 2)
        part *= torch.rsqrt(torch._standard_gamma(shapes, generator=generator) / shapes)
    points, log_peak = gaussian.place(noise)[0], gaussian.place(0 * noise[:1])[1]
    together, apart = _log_t(noise.square().sum(1), size), _log_t(noise.square(), 1).sum(1)
    log_proposal = (
        log_peak
        + torch.stack([together, apart, -noise.square().sum(1) / 2]).logsumexp(0)
        - math.log(3)
    )
    log_joint = density.log_density(points, _repeated(params, count))
    log_weights = log_joint - log_proposal
    shape, ess = pareto_k(log_weights), weight_ess(log_weights)
    if not (shape <= MAX_PARETO_K and ess >= _LEAST_WORTH * count):
        return None
    chosen = systematic_resample(log_weights.softmax(0)[None], draws, generator)[0]
    values = density.values(points[chosen], key, _repeated(params, draws))
    diagnostics = {"pareto_k": shape, "ess": min(ess, draws), "reweighted": 1}
    return Outcome(values, (1, draws), {"lp": log_joint[chosen]}, diagnostics)


def _log_t(squares: Tensor, size: int) -> Tensor:
    """The Student-t log density, less that of a standard Gaussian at its peak."""
    constant = (
        math.lgamma((_FREEDOM + size) / 2)
        - math.lgamma(_FREEDOM / 2)
        - size / 2 * math.log(_FREEDOM / 2)
    )
    return constant - (_FREEDOM + size) / 2 * torch.log1p(squares / _FREEDOM)


def _repeated(params: Rows, count: int) -> Rows:
    return {name: value.expand(count, *value.shape[1:]) for name, value in params.items()}


def approximate_draws(
    draw: Callable[[int, Key], tuple[Rows, Tensor]], draws: int, key: Key
) -> Outcome:
    """Draws straight from an approximation, judged by their weights.

    `draw` gives the sites and the log of posterior over approximation.
    """
    values, log_weights = draw(draws, key.child("draws"))
    share, problems = float(log_weights.isfinite().double().mean()), []
    if share < 0.1:
        raise ModelError("The model fails for most draws of the approximation. Use method='smc'.")
    if share < 1:
        values, log_weights = draw(math.ceil(1.2 * draws / share) + 100, key.child("more draws"))
        kept = torch.nonzero(log_weights.isfinite())[:draws, 0]
        values, log_weights = {name: v[kept] for name, v in values.items()}, log_weights[kept]
    if share < 1 - _TOLERATED_FAILURES:
        problems.append(
            f"The model fails for {1 - share:.0%} of the approximation's draws, which biases it. "
            "Give a guide the posterior's support, or use method='smc'."
        )
    shape = pareto_k(log_weights)
    if shape > MAX_PARETO_K:
        problems.append(
            f"Pareto k is {shape:.2f}, above {MAX_PARETO_K}: the approximation misses part of the "
            "posterior, and its intervals are probably too narrow. Use method='hmc' or 'smc'."
        )
    elif (worth := weight_ess(log_weights) / len(log_weights)) < _LEAST_WORTH:
        problems.append(
            f"Weighed against the posterior, the draws are worth only {worth:.1%} of their number, "
            "so the approximation is far from it. Use method='hmc' or 'smc'."
        )
    diagnostics = {"pareto_k": shape, "elbo": float(log_weights.mean())}
    return Outcome(
        values, (1, len(log_weights)), {"log_weight": log_weights}, diagnostics, problems
    )


def gaussian_draws(
    density: Density, gaussian: Gaussian, params: Rows, count: int, key: Key
) -> tuple[Rows, Tensor]:
    """For `approximate_draws`. `params` holds one row of the model's params."""
    points, log_gaussian = gaussian.place(
        gaussian.noise(count, key.generator(gaussian.mean.device))
    )
    rows = _repeated(params, count)
    return density.values(points, key, rows), density.log_density(points, rows) - log_gaussian
