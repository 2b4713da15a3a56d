"""A mixture of Student-t distributions fitted to particles, and Metropolis moves built on it.

Everything here has a leading axis of groups: each group of particles has its own mixture.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.execution.linalg import log_diagonal
from mizzle.inference.weighting import Gaussian

_EM_STEPS = 6
# Lighter tails would fit a Gaussian better, but leave particles stuck in any tail that is not.
_FREEDOMS = (3.0, 6.0, 12.0)


class Located(NamedTuple):
    """Points as a mixture sees them."""

    standard: Tensor  # group, component, point, variable
    parts: Tensor  # group, component, point
    log_density: Tensor


@dataclass(frozen=True)
class Mixture:
    log_weights: Tensor  # group, component
    means: Tensor  # group, component, variable
    factors: Tensor  # group, component, variable, variable
    inverses: Tensor
    freedom: float

    @classmethod
    def fit(
        cls, points: Tensor, weights: Tensor, components: int, generator: torch.Generator
    ) -> "Mixture":
        """Expectation-maximisation for Gaussians, then the tail weight that fits them best."""
        mixture = cls._from_shares(points, weights[:, None], None)
        if components > 1:
            standard = mixture.standardise(points)[:, 0]
            # Outer particles count for more, so that components follow the tails.
            weights = weights * standard.square().mean(-1).clamp(1, 10)
            weights = weights / weights.sum(1, keepdim=True)
            nearest = _spread_out_seeds(standard, weights, components, generator)
            shares = torch.nn.functional.one_hot(nearest, components).mT.to(points.dtype)
            for _ in range(_EM_STEPS):
                mixture = cls._from_shares(points, shares * weights[:, None], weights)
                distances = mixture.standardise(points).square().sum(-1)
                shares = torch.softmax(mixture._log_parts(distances, _FREEDOMS[-1]), 1)
        else:
            distances = mixture.standardise(points).square().sum(-1)

        def score(freedom: float) -> float:
            return float((weights * mixture._log_parts(distances, freedom).logsumexp(1)).sum())

        return replace(mixture, freedom=max(_FREEDOMS, key=score))

    @classmethod
    def _from_shares(cls, points: Tensor, shares: Tensor, weights: Tensor | None) -> "Mixture":
        size, precision = points.shape[-1], torch.finfo(points.dtype).eps
        mass = shares.sum(-1).clamp(min=precision**2)
        shares = shares / mass[..., None]
        means = shares @ points
        offsets = points[:, None] - means[:, :, None]
        covariance = (offsets * shares[..., None]).mT @ offsets
        # A component with few particles borrows the shape of the others, or a diagonal one.
        count = 1 / shares.square().sum(-1).clamp(min=1 / shares.shape[-1])[..., None, None]
        pooled = (covariance * mass[..., None, None]).sum(1, keepdim=True)
        if weights is not None:
            covariance = (count * covariance + 0.5 * size * pooled) / (count + 0.5 * size)
        variances = covariance.diagonal(0, -2, -1) + (precision * (1 + means.abs())).square()
        ridge = torch.where(count[..., 0] > 4 * size, 100 * size * precision, 0.5) * variances
        factors = torch.linalg.cholesky_ex(
            covariance + torch.diag_embed(ridge + variances * precision)
        ).L
        factors = factors + torch.diag_embed((factors.diagonal(0, -2, -1) <= 0) * variances.sqrt())
        return cls._of(mass.log(), means, factors, math.inf)

    @classmethod
    def about(cls, gaussian: Gaussian, groups: int) -> "Mixture":
        """One component, with the Gaussian's shape and heavier tails."""
        parts = (gaussian.mean.new_zeros(()), gaussian.mean, gaussian.triangle)
        log_weights, means, factors = (part.expand(groups, 1, *part.shape) for part in parts)
        return cls._of(log_weights, means, factors, _FREEDOMS[-1])

    @classmethod
    def _of(cls, log_weights: Tensor, means: Tensor, factors: Tensor, freedom: float) -> "Mixture":
        identity = torch.eye(means.shape[-1], dtype=means.dtype, device=means.device)
        inverses = torch.linalg.solve_triangular(factors, identity, upper=False)
        return cls(log_weights, means, factors, inverses, freedom)

    def standardise(self, points: Tensor) -> Tensor:
        """Each point in the standard coordinates of each component."""
        return (points[:, None] - self.means[:, :, None]) @ self.inverses.mT

    def _log_parts(self, distances: Tensor, freedom: float) -> Tensor:
        half_size = self.means.shape[-1] / 2
        constant = math.lgamma(freedom / 2 + half_size) - math.lgamma(freedom / 2)
        constant -= half_size * math.log(math.pi * freedom)
        peaks = self.log_weights - log_diagonal(self.factors) + constant
        return peaks[..., None] - (freedom / 2 + half_size) * torch.log1p(distances / freedom)

    def locate(self, points: Tensor) -> Located:
        standard = self.standardise(points)
        parts = self._log_parts(standard.square().sum(-1), self.freedom)
        return Located(standard, parts, parts.logsumexp(1))

    def propose(self, here: Located, step: Tensor, generator: torch.Generator) -> Tensor:
        """New points from those `here`.

        The move is Crank-Nicolson within a component, and leaves the mixture unchanged. At a
        `step` of 1 it is an independent draw, which can cross between peaks; near 0 it is a
        random walk, which works in any number of dimensions. Each point has its own step.
        """
        leaps, size = step == 1, self.means.shape[-1]
        log_weights = torch.where(leaps[:, None], self.log_weights[..., None], here.parts)
        component = _choose(log_weights, generator)
        standard = _pick(here.standard, component)
        # A Student-t is a Gaussian with a random scale. Draw that scale given the point, or anew.
        shape = torch.where(leaps, self.freedom, self.freedom + size).to(step.dtype) / 2
        rate = (self.freedom + ~leaps * standard.square().sum(-1)) / 2
        scale = torch.sqrt(rate / torch._standard_gamma(shape, generator=generator))
        # torch draws float32 five times faster, and a proposal needs no more digits.
        noise = torch.randn(
            standard.shape, generator=generator, dtype=torch.float32, device=step.device
        )
        moved = torch.sqrt(1 - step**2)[..., None] * standard + (step * scale)[..., None] * noise
        return _pick(self.means[:, :, None] + moved[:, None] @ self.factors.mT, component)


def _choose(log_weights: Tensor, generator: torch.Generator) -> Tensor:
    """An index along the axis of components, drawn by weight."""
    shares = log_weights.softmax(1).cumsum(1)
    thresholds = torch.empty_like(shares[:, :1]).uniform_(generator=generator)
    return (shares[:, :-1] < thresholds).sum(1)


def _pick(per_component: Tensor, index: Tensor) -> Tensor:
    expanded = index[:, None, :, None].expand(-1, 1, -1, per_component.shape[-1])
    return per_component.gather(1, expanded)[:, 0]


def _spread_out_seeds(
    points: Tensor, weights: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """For each point, the nearest of `count` seeds chosen as in k-means++."""
    distances, chances = [], weights
    for _ in range(count):
        seed = torch.multinomial(chances + 1e-30, 1, generator=generator)
        distances.append((points - points.take_along_dim(seed[..., None], 1)).square().sum(-1))
        chances = weights * torch.stack(distances).amin(0)
    return torch.stack(distances, -1).argmin(-1)
