"""Particles in independent runs, and the Metropolis moves that keep them spread out.

Each half of the runs is moved by a proposal fitted to the other half, which keeps a particle from
shaping its own move.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mizzle.inference.proposal import Mixture
from mizzle.inference.search import Peak
from mizzle.inference.weighting import systematic_resample
from mizzle.program.density import Density

_MAX_COMPONENTS = 16
# Leaps that are accepted less often than this call for a richer mixture.
GOOD_LEAP_RATE = 0.45


@dataclass(frozen=True)
class Population:
    points: Tensor  # run, particle, variable
    log_prior: Tensor
    log_likelihood: Tensor
    moves: int = 0
    mixture: Mixture | None = None
    components: int = 1
    # How often an independent proposal is accepted, and the longest step of a local one.
    leap_rate: float = 1.0
    step: float = 0.5
    # The log of target over proposal in the last move: at the particles, and at the leaps.
    ratios: tuple[Tensor, Tensor] | None = None

    def resampled(self, weights: Tensor, generator: torch.Generator) -> "Population":
        survivors = systematic_resample(weights, weights.shape[1], generator)
        return replace(
            self,
            points=self.points.take_along_dim(survivors[..., None], 1),
            log_prior=self.log_prior.gather(1, survivors),
            log_likelihood=self.log_likelihood.gather(1, survivors),
        )

    def refitted(self, generator: torch.Generator, weights: Tensor | None = None) -> "Population":
        weights = torch.ones_like(self.log_prior) if weights is None else weights
        points, weights = _halves(self.points).flip(0), _halves(weights).flip(0)
        stride = max(1, points.shape[1] // (2048 + 64 * points.shape[2]))
        points, weights = points[:, ::stride], weights[:, ::stride]
        weights = weights / weights.sum(1, keepdim=True)
        return replace(self, mixture=Mixture.fit(points, weights, self.components, generator))

    def enriched(self, density: Density) -> "Population":
        """With twice the components at the next fit, if there are particles enough for them."""
        affordable = min(_MAX_COMPONENTS, self.log_prior.numel() // (32 * (density.size + 2)))
        return replace(self, components=max(self.components, min(2 * self.components, affordable)))

    def joined_by(
        self, density: Density, peaks: list[Peak], generator: torch.Generator
    ) -> "Population":
        """With half the particles moved to `peaks`, unless they are on the only one already.

        A narrow peak beside a broad one has no weight until the temperature is nearly 1, and by
        then tempering has left it without particles. The moves that follow set the right shares.
        """
        if not peaks or (len(peaks) == 1 and self._share_near(peaks[0]) > 0.1):
            return self
        points, share = self.points.clone(), max(1, self.points.shape[1] // (2 * len(peaks)))
        for peak, part in zip(peaks, points.split(share, 1), strict=False):
            part[:] = peak.gaussian.draw(part.shape[:2].numel(), generator)[0].view(part.shape)
        prior, likelihood = (
            term.view(self.log_prior.shape) for term in density.log_terms(points.flatten(0, 1))
        )
        valid = likelihood.isfinite()
        joined = replace(
            self,
            points=torch.where(valid[..., None], points, self.points),
            log_prior=torch.where(valid, prior, self.log_prior),
            log_likelihood=torch.where(valid, likelihood, self.log_likelihood),
            components=max(self.components, min(2 * len(peaks) + 2, _MAX_COMPONENTS)),
        )
        return joined.refitted(generator)

    def _share_near(self, peak: Peak) -> float:
        offsets = torch.linalg.solve_ex(
            peak.factor, (self.points.flatten(0, 1) - peak.point).T
        ).result
        return float((offsets.square().sum(0) < 10 + 3 * len(offsets)).double().mean())

    def features(self) -> Tensor:
        """Each variable and the log likelihood, with axes run, particle and feature."""
        return torch.cat([self.points, self.log_likelihood[..., None]], -1)

    def moved(
        self, density: Density, temperature: float, generator: torch.Generator
    ) -> "Population":
        """One Metropolis move of every particle: a leap for some, a local step for the others."""
        assert self.mixture is not None
        shape = self.log_prior.shape
        kind, size, threshold = torch.rand(
            3, *shape, generator=generator, **density.placement.options
        )
        leaps = kind < min(max(2 * self.leap_rate, 0.1), 0.9)
        # Where leaps fail the scale often differs from place to place, so local steps vary too.
        step = torch.where(leaps, 1.0, self.step * 0.1 ** size.square())
        proposed, *log_proposals = self.mixture.propose(
            _halves(self.points), _halves(step), generator
        )
        here, there = (log_proposal.view(shape) for log_proposal in log_proposals)
        prior, likelihood = (term.view(shape) for term in density.log_terms(proposed.flatten(0, 1)))
        ratio = self.log_prior + temperature * self.log_likelihood - here
        new_ratio = prior + temperature * likelihood - there
        accepted = threshold.log() < new_ratio - ratio

        leap_rate, local_rate = (
            float((accepted & k).sum() / k.sum().clamp(min=1)) for k in (leaps, ~leaps)
        )
        due = leap_rate < GOOD_LEAP_RATE and self.components == self.mixture.means.shape[1]
        return replace(
            self.enriched(density) if due else self,
            points=torch.where(accepted[..., None], proposed.view(self.points.shape), self.points),
            log_prior=torch.where(accepted, prior, self.log_prior),
            log_likelihood=torch.where(accepted, likelihood, self.log_likelihood),
            moves=self.moves + 1,
            leap_rate=leap_rate,
            step=min(self.step * math.exp(2 * (local_rate - 0.35)), 0.9),
            ratios=(ratio, torch.where(leaps, new_ratio, math.nan)),
        )

    def log_evidence(self) -> Tensor:
        """For each run, the optimal bridge estimate of Meng and Wong (1996), from the last move.

        Unlike the product of the tempering weights, it does not care whether the particles kept
        up with the temperature on the way.
        """
        assert self.ratios is not None
        at_particles, at_leaps = (ratio.double() for ratio in self.ratios)
        odds = torch.log(at_particles.shape[1] / (~at_leaps.isnan()).sum(1, keepdim=True))
        estimate = at_particles.median(1, keepdim=True).values
        for _ in range(30):
            toward = torch.sigmoid(at_leaps - estimate + odds).nansum(1, keepdim=True)
            away = torch.sigmoid(estimate - at_particles - odds).sum(1, keepdim=True)
            estimate = estimate + torch.log(toward / away)
        return estimate[:, 0]


def _halves(per_particle: Tensor) -> Tensor:
    return per_particle.reshape(2, -1, *per_particle.shape[2:])
