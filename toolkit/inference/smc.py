"""Sequential Monte Carlo, from the prior to the posterior by adaptive tempering.

Several runs go side by side. They share their temperatures but never a particle, so the spread
between them measures the Monte Carlo error. Each half of the runs is moved by a proposal fitted
to the other half, which keeps a particle from shaping its own move.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mizzle.errors import SettingsError
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.inference.diagnostics import ess_between_runs
from mizzle.inference.engine import Method, Outcome
from mizzle.inference.proposal import Mixture
from mizzle.program.checks import valid_prior_draws
from mizzle.program.density import Density

MAX_SIZE = 512
MIN_ESS = 400
_MAX_STAGES = 500
_MAX_COMPONENTS = 16
_MOVES_BETWEEN_FITS = 8
# Particles move until their correlation with where they were is this low: on the way, and last.
_MEMORY, _FINAL_MEMORY = 0.3, 0.05


@dataclass(frozen=True)
class _Particles:
    points: Tensor  # run, particle, variable
    log_prior: Tensor
    log_likelihood: Tensor
    log_evidence: Tensor  # run
    temperature: float = 0.0
    stages: int = 0
    moves: int = 0
    unmixed_stages: int = 0
    components: int = 1
    # How often an independent proposal is accepted, and the step of a local one.
    leap_rate: float = 1.0
    step: float = 0.5

    @property
    def done(self) -> bool:
        return self.temperature == 1 or self.stages == _MAX_STAGES

    @property
    def status(self) -> Status:
        # Temperatures grow about geometrically, so their share of 1 would look stuck at zero.
        fraction = 1 / (1 - math.log10(max(self.temperature, 1e-300)))
        return Status("smc", fraction, f"stage {self.stages}, temperature {self.temperature:.2g}")


class SMC(Method):
    """Tempered SMC. It needs no gradient, weighs separate peaks, and gives the evidence.

    `particles` is the total, shared between `runs`. At each stage the temperature rises until
    the weights are worth `kept_share` of them.
    """

    name: ClassVar[str] = "smc"

    particles: int = Field(4096, ge=64, le=2**24)
    runs: int = Field(16, ge=4, multiple_of=2)
    kept_share: float = Field(0.5, gt=0, lt=1)
    max_moves: int = Field(100, ge=1)

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        each = math.ceil(self.particles / self.runs)
        if each < 16 or density.size > MAX_SIZE:
            raise SettingsError(
                f"SMC needs 16 or more particles a run and at most {MAX_SIZE} unknowns, but has "
                f"{each} and {density.size:,}. Add particles, or use method='hmc'."
            )
        count, program = each * self.runs, density.program
        program.require_room(program.names("latent", "deterministic"), count)
        *drawn, share = valid_prior_draws(density, count, key.child("prior"), at_least=count // 2)
        # Each run gets its own share of the draws that worked, repeated to fill it.
        own = max(1, len(drawn[0]) // self.runs)
        runs, places = (torch.arange(n, device=drawn[0].device) for n in (self.runs, each))
        index = (runs[:, None] * own + places % own) % len(drawn[0])
        evidence = torch.full((self.runs,), math.log(share), **density.placement.options)
        points, prior, likelihood = (part[index] for part in drawn)
        state = _Particles(points, prior, likelihood, evidence)
        state = drive(partial(self._stage, density), state, key.child("stages"), progress)
        return self._outcome(density, state)

    def _stage(self, density: Density, state: _Particles, key: Key) -> _Particles:
        generator = key.generator(state.points.device)
        rise = _next_rise(state.log_likelihood, 1 - state.temperature, self.kept_share)
        last = rise == 1 - state.temperature
        log_weights = rise * state.log_likelihood
        weights = log_weights.softmax(1)
        mixture = _cross_fit(state, weights, generator)
        survivors = _systematic_resample(weights, generator)
        state = replace(
            state,
            points=state.points.take_along_dim(survivors[..., None], 1),
            log_prior=state.log_prior.gather(1, survivors),
            log_likelihood=state.log_likelihood.gather(1, survivors),
            log_evidence=state.log_evidence + log_weights.logsumexp(1) - math.log(weights.shape[1]),
            temperature=1.0 if last else state.temperature + rise,
            stages=state.stages + 1,
        )

        origin = _features(state)
        for move in range(1, self.max_moves + 1):
            state = _move(density, state, mixture, generator)
            memory = float((origin * _features(state)).mean(0).max())
            if memory < (_FINAL_MEMORY if last else _MEMORY) + 2 / math.sqrt(len(origin)):
                return state
            if move % _MOVES_BETWEEN_FITS == 0:
                mixture = _cross_fit(
                    state, torch.full_like(weights, 1 / weights.shape[1]), generator
                )
        return replace(state, unmixed_stages=state.unmixed_stages + (memory > 0.6))

    def _outcome(self, density: Density, state: _Particles) -> Outcome:
        ess = ess_between_runs(state.points).nan_to_num(0.0)
        evidence = state.log_evidence.double()
        log_evidence = evidence.logsumexp(0) - math.log(self.runs)
        problems = []
        if state.temperature < 1:
            problems.append(
                f"Tempering reached only {state.temperature:.2g} of 1 in {_MAX_STAGES} stages. "
                "Check that the prior allows values that fit the data."
            )
        if ess.min() < MIN_ESS:
            problems.append(
                f"The runs disagree: the ESS of {density.layout.name_of(int(ess.argmin()))!r} is "
                f"{ess.min():.0f}, short of {MIN_ESS}. Raise `particles`, or try method='hmc'."
            )
        if state.unmixed_stages:
            problems.append(
                f"In {state.unmixed_stages} of {state.stages} stages the particles hardly moved, "
                "so the posterior may be too narrow. Raise `max_moves`, or try method='hmc'."
            )
        diagnostics = {
            "ess": float(ess.min()),
            "log_evidence": float(log_evidence),
            "log_evidence_error": float((evidence - log_evidence).exp().std() / self.runs**0.5),
            "stages": state.stages,
            "moves": state.moves,
        }
        stats = {"lp": state.log_prior + state.log_likelihood}
        values = density.values(state.points.flatten(0, 1))
        return Outcome(values, (self.runs, state.points.shape[1]), stats, diagnostics, problems)


def _next_rise(log_likelihood: Tensor, most: float, kept_share: float) -> float:
    """The largest rise in temperature that leaves the weights worth `kept_share` of the particles."""
    relative = log_likelihood.double() - log_likelihood.amax(1, keepdim=True)

    def acceptable(rise: float) -> bool:
        weights = torch.exp(rise * relative)
        ess = weights.sum(1).square() / weights.square().sum(1)
        return float(ess.mean()) >= kept_share * relative.shape[1]

    if acceptable(most):
        return most
    low, high = math.log(1e-300), math.log(most)
    while high - low > 0.05:
        middle = (low + high) / 2
        low, high = (middle, high) if acceptable(math.exp(middle)) else (low, middle)
    return math.exp(low)


def _systematic_resample(weights: Tensor, generator: torch.Generator) -> Tensor:
    runs, count = weights.shape
    offset = torch.rand(runs, 1, generator=generator, dtype=weights.dtype, device=weights.device)
    thresholds = (torch.arange(count, device=weights.device) + offset) / count
    return torch.searchsorted(weights.cumsum(1), thresholds).clamp(max=count - 1)


def _halves(per_particle: Tensor) -> Tensor:
    return per_particle.reshape(2, -1, *per_particle.shape[2:])


def _cross_fit(state: _Particles, weights: Tensor, generator: torch.Generator) -> Mixture:
    points, weights = _halves(state.points).flip(0), _halves(weights).flip(0)
    stride = max(1, points.shape[1] // (2048 + 64 * points.shape[2]))
    points, weights = points[:, ::stride], weights[:, ::stride]
    return Mixture.fit(points, weights / weights.sum(1, keepdim=True), state.components, generator)


def _features(state: _Particles) -> Tensor:
    """Each variable and the likelihood, standardised, with outliers reined in."""
    features = torch.cat([state.points, state.log_likelihood[..., None]], -1).flatten(0, 1)
    for clip in (True, False):
        features = (features - features.mean(0)) / features.std(0)
        features = features.nan_to_num(0.0).clamp(-2.5, 2.5) if clip else features.nan_to_num(0.0)
    return features


def _move(
    density: Density, state: _Particles, mixture: Mixture, generator: torch.Generator
) -> _Particles:
    """One Metropolis move of every particle: a leap for some, a local step for the others."""
    shape, options = state.log_prior.shape, density.placement.options
    kind, threshold = torch.rand(2, *shape, generator=generator, **options)
    leaps = kind < min(max(5 * state.leap_rate, 0.1), 0.95)
    step = torch.where(leaps, 1.0, torch.full_like(kind, state.step))
    proposed, correction = mixture.propose(_halves(state.points), _halves(step), generator)
    proposed = proposed.view(state.points.shape)
    prior, likelihood = (term.view(shape) for term in density.log_terms(proposed.flatten(0, 1)))
    gain = prior - state.log_prior + state.temperature * (likelihood - state.log_likelihood)
    accepted = threshold.log() < gain + correction.view(shape)

    leap_rate = float((accepted & leaps).sum() / leaps.sum().clamp(min=1))
    local_rate = float((accepted & ~leaps).sum() / (~leaps).sum().clamp(min=1))
    affordable = min(_MAX_COMPONENTS, max(1, shape.numel() // (64 * (density.size + 2))))
    return replace(
        state,
        points=torch.where(accepted[..., None], proposed, state.points),
        log_prior=torch.where(accepted, prior, state.log_prior),
        log_likelihood=torch.where(accepted, likelihood, state.log_likelihood),
        moves=state.moves + 1,
        # Leaps that often fail call for a richer mixture at the next fit.
        components=min(2 * mixture.means.shape[1], affordable)
        if leap_rate < 0.5
        else state.components,
        leap_rate=leap_rate,
        step=min(state.step * math.exp(2 * (local_rate - 0.3)), 0.9),
    )
