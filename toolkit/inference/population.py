"""Particles in independent runs, and the Metropolis moves that keep them spread out.

Each half of the runs is moved by a proposal fitted to the other half, which keeps a particle from
shaping its own move.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mizzle.inference.diagnostics import MAX_PARETO_K, pareto_k
from mizzle.inference.proposal import Mixture
from mizzle.inference.search import Peak
from mizzle.inference.weighting import systematic_resample, weight_ess
from mizzle.program.density import Density

_MAX_COMPONENTS = 16
# What weighted draws about a peak must be worth, as a share of their number, to be a start.
_LEAST_WORTH = 0.4
# A run with less than this share of the average run's weight is lost.
_LOST = 0.25
# Leaps that are accepted less often, from anywhere or when stranded, call for a richer mixture.
GOOD_LEAP_RATE, _GOOD_ESCAPE_RATE = 0.45, 0.1
# The share of the particles that count as stranded: those that the mixture reaches least.
_STRANDED = 0.01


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
    # How many leaps a stranded particle has had accepted so far, on average. A tail that they
    # seldom leave is as seldom reached, so this is the clock by which thin tails fill.
    escapes: float = 0.0

    @classmethod
    def about(
        cls, density: Density, peak: Peak, shape: tuple[int, int], generator: torch.Generator
    ) -> "Population | None":
        """The posterior by importance resampling, if it is nearly the peak's Gaussian."""
        mixture = Mixture.about(peak.gaussian, groups=2)
        here = mixture.locate(peak.point.expand(2, shape[0] * shape[1] // 2, -1))
        points = mixture.propose(here, torch.ones_like(here.log_density), generator)
        prior, likelihood = density.log_terms(points.flatten(0, 1))
        log_weights = prior + likelihood - mixture.locate(points).log_density.flatten()
        worth = weight_ess(log_weights) / len(log_weights)
        if not (worth > _LEAST_WORTH and pareto_k(log_weights) < MAX_PARETO_K):
            return None
        drawn = cls(points.view(*shape, -1), prior.view(shape), likelihood.view(shape), 0, mixture)
        return drawn.resampled(log_weights.view(shape), generator)

    def resampled(self, log_weights: Tensor, generator: torch.Generator) -> "Population":
        """Each run from its own particles, unless it has next to none of the weight.

        Such a run has missed where the mass has gone, and would keep particles where it is not.
        """
        runs, each = log_weights.shape
        weights = log_weights.flatten().softmax(0)
        first = each * torch.arange(runs, device=weights.device)[:, None]
        survivors = first + systematic_resample(log_weights.softmax(1), each, generator)
        lost = weights.view(runs, each).sum(1, keepdim=True) < _LOST / runs
        if lost.any():
            anywhere = systematic_resample(weights[None], runs * each, generator)
            survivors = torch.where(lost, anywhere.view(runs, each), survivors)
        return replace(
            self,
            points=self.points.flatten(0, 1)[survivors],
            log_prior=self.log_prior.take(survivors),
            log_likelihood=self.log_likelihood.take(survivors),
        )

    def refitted(
        self, generator: torch.Generator, log_weights: Tensor | None = None
    ) -> "Population":
        log_weights = torch.zeros_like(self.log_prior) if log_weights is None else log_weights
        points, log_weights = _halves(self.points).flip(0), _halves(log_weights).flip(0)
        stride = max(1, points.shape[1] // (2048 + 64 * points.shape[2]))
        points, weights = points[:, ::stride], log_weights[:, ::stride].softmax(1)
        return replace(self, mixture=Mixture.fit(points, weights, self.components, generator))

    def enriched(self, density: Density) -> "Population":
        """With twice the components at the next fit, if there are particles enough for them."""
        affordable = min(_MAX_COMPONENTS, self.log_prior.numel() // (16 * (density.size + 2)))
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
        here = self.mixture.locate(_halves(self.points))
        ratio = self.log_prior + temperature * self.log_likelihood - here.log_density.view(shape)
        usual = ratio.median()

        def chance_to_leap(ratio: Tensor) -> Tensor:
            """Less where the mixture is thin. Leaps from there fail, and only steps keep a tail."""
            cover = (usual + 0.5 - ratio).exp().clamp(0.1, 1)
            return min(max(2 * self.leap_rate, 0.1), 0.9) * cover

        leaps = kind < (chance := chance_to_leap(ratio))
        # Where leaps fail the scale often differs from place to place, so local steps vary too.
        step = torch.where(leaps, 1.0, self.step * 0.1 ** size.square())
        proposed = self.mixture.propose(here, _halves(step), generator)
        there = self.mixture.locate(proposed).log_density.view(shape)
        prior, likelihood = (term.view(shape) for term in density.log_terms(proposed.flatten(0, 1)))
        new_ratio = prior + temperature * likelihood - there
        back = chance_to_leap(new_ratio)
        choosing = torch.where(leaps, back / chance, (1 - back) / (1 - chance))
        accepted = threshold < choosing * (new_ratio - ratio).exp()

        leap_rate, local_rate = (
            float((accepted & k).sum() / k.sum().clamp(min=1)) for k in (leaps, ~leaps)
        )
        edge = ratio.flatten().kthvalue(math.ceil((1 - _STRANDED) * ratio.numel())).values
        escapes = (new_ratio - edge).clamp(max=0).exp().nan_to_num(0.0)
        escape_rate = float((escapes * leaps).sum() / leaps.sum().clamp(min=1))
        poor = leap_rate < GOOD_LEAP_RATE or escape_rate < _GOOD_ESCAPE_RATE
        due = poor and self.components == self.mixture.means.shape[1]
        return replace(
            self.enriched(density) if due else self,
            points=torch.where(accepted[..., None], proposed.view(self.points.shape), self.points),
            log_prior=torch.where(accepted, prior, self.log_prior),
            log_likelihood=torch.where(accepted, likelihood, self.log_likelihood),
            moves=self.moves + 1,
            leap_rate=leap_rate,
            escapes=self.escapes + escape_rate,
            step=min(self.step * math.exp(2 * (local_rate - 0.35)), 0.9),
            ratios=(ratio, torch.where(leaps, new_ratio, math.nan)),
        )

    def log_evidence(self) -> Tensor:
        """For each run, the optimal bridge estimate of Meng and Wong (1996), from the last move.

        Unlike the product of the tempering weights, it does not care whether the particles kept
        up with the temperature on the way. A run in which no leap came near has no estimate.
        """
        assert self.ratios is not None
        at_particles, at_leaps = (ratio.double() for ratio in self.ratios)
        odds = torch.log(at_particles.shape[1] / (~at_leaps.isnan()).sum(1, keepdim=True))
        estimate = at_particles.median(1, keepdim=True).values
        for _ in range(30):
            toward = torch.sigmoid(at_leaps - estimate + odds).nansum(1, keepdim=True)
            away = torch.sigmoid(estimate - at_particles - odds).sum(1, keepdim=True)
            estimate = estimate + torch.log(toward / away)
        return estimate[estimate.isfinite()]


def _halves(per_particle: Tensor) -> Tensor:
    return per_particle.reshape(2, -1, *per_particle.shape[2:])
