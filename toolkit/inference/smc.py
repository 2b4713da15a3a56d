"""Sequential Monte Carlo, from the prior to the posterior by adaptive tempering.

Several runs go side by side. They share their temperatures, but particles only with a run that is
lost, so the spread between them measures the Monte Carlo error. That spread cannot show a lag
behind the temperature that all share, so at the end the particles move until they stop drifting.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mizzle.errors import GradientError, SettingsError
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.inference.diagnostics import ess_between_runs
from mizzle.inference.engine import Method, Outcome
from mizzle.inference.population import GOOD_LEAP_RATE, Population
from mizzle.inference.search import Peak, find_start
from mizzle.program.checks import valid_prior_draws
from mizzle.program.density import Density

MAX_SIZE = 512
_MAX_STAGES = 500
_MOVES_BETWEEN_FITS = 4
# Particles move until their correlation with where they were is this low: on the way, and last.
_MEMORY, _FINAL_MEMORY = 0.45, 0.2
# A shift of the mean by this many standard errors is drift: for a variable, and for the likelihood.
_DRIFT, _LIKELIHOOD_DRIFT = 3.7, 2.5
# A cycle can rule out drift once stranded particles have had a few escapes, or after many moves.
# After many escapes any drift is over.
_FEW_ESCAPES, _MANY_ESCAPES, _LONG_LOOK = 0.5, 3.0, 100
# The share of the search's climbers that must end on one peak for a shortcut.
_AGREEMENT = 0.75
# Its typical width, against the prior's. A wider peak takes few stages, and they find narrow ones.
_WIDEST_FOR_A_SHORTCUT = 0.1
# The search makes narrow calls, which cost little only if the model's arrays have this many bytes.
_WIDE_OPERATION = 64


@dataclass(frozen=True)
class Tempering:
    population: Population
    temperature: float = 0.0
    stages: int = 0
    # The moves in the last cycle at the posterior, and in all of them.
    cycle: int = 0
    final_moves: int = 0
    settled: bool = False
    # Copies of the population once it has settled, which are the draws.
    kept: tuple[Population, ...] = ()
    # How many draws to have before the ESS is worth measuring again.
    next_check: float = 0
    done: bool = False

    @property
    def status(self) -> Status:
        if self.temperature == 1:
            return Status("smc", 1.0, f"at the posterior, move {self.final_moves}")
        # Temperatures grow about geometrically, so their share of 1 would look stuck at zero.
        fraction = 1 / (1 - math.log10(max(self.temperature, 1e-300)))
        return Status("smc", fraction, f"stage {self.stages}, temperature {self.temperature:.2g}")


class SMC(Method):
    """Tempered SMC. It needs no gradient, weighs separate peaks, and gives the evidence."""

    name: ClassVar[str] = "smc"

    # In all, shared between the runs.
    particles: int = Field(default=2048, ge=64, le=2**24)
    # Independent runs, whose spread gives the ESS. Each is a chain of the result.
    runs: int = Field(default=32, ge=4, multiple_of=2)
    # The particles are kept again and again until every unknown has this effective sample size.
    ess: int = Field(default=1000, ge=1)
    # At each stage the temperature rises until the weights are worth this share of the particles.
    kept_share: float = Field(default=0.5, gt=0, lt=1)
    # The most moves at the posterior before it gives up.
    max_moves: int = Field(default=500, ge=1)
    # Whether to look for peaks by the gradient as well, if the model has one and it costs little.
    search: bool = True
    # Whether to skip the tempering if that search agrees on one narrow, nearly Gaussian peak.
    shortcut: bool = False

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        return self.outcome(density, self.temper(density, key, progress), key)

    def temper(self, density: Density, key: Key, progress: Progress) -> Tempering:
        each = math.ceil(self.particles / self.runs)
        if each < 8 or density.size > MAX_SIZE:
            raise SettingsError(
                f"SMC needs 8 or more particles a run and at most {MAX_SIZE} unknowns, but has "
                f"{each} and {density.size:,}. Add particles, or use method='hmc'."
            )
        density.require_room(max(each * self.runs, self.ess))
        peaks = _peaks(density, key, progress) if self.search else []
        near = None
        if self.shortcut and len(peaks) == 1 and _dominates(peaks[0]):
            generator = key.child("shortcut").generator(density.placement.device)
            near = Population.about(density, peaks[0], (self.runs, each), generator)
        state = Tempering(near, 1.0) if near else Tempering(self._from_prior(density, each, key))
        return drive(partial(self._step, density, peaks), state, key.child("stages"), progress)

    def _from_prior(self, density: Density, each: int, key: Key) -> Population:
        count = each * self.runs
        *drawn, _ = valid_prior_draws(density, count, key.child("prior"), at_least=count // 2)
        # Each run gets its own share of the draws that worked, repeated to fill it.
        own = max(1, len(drawn[0]) // self.runs)
        runs, places = (torch.arange(n, device=drawn[0].device) for n in (self.runs, each))
        points, prior, likelihood = (
            part[(runs[:, None] * own + places % own) % len(part)] for part in drawn
        )
        return Population(points, prior, likelihood)

    def _step(self, density: Density, peaks: list[Peak], state: Tempering, key: Key) -> Tempering:
        generator = key.generator(density.placement.device)
        if state.temperature == 1:
            return self._cycle(density, state, generator)
        population, left = state.population, 1 - state.temperature
        rise = _next_rise(population.log_likelihood, left, self.kept_share)
        log_weights = rise * population.log_likelihood
        population = population.refitted(generator, log_weights).resampled(log_weights, generator)
        state = replace(state, population=population, stages=state.stages + 1)
        if rise == left or state.stages == _MAX_STAGES:
            population = population.joined_by(density, peaks, generator)
            return self._cycle(
                density, replace(state, population=population, temperature=1.0), generator
            )
        temperature = state.temperature + rise
        population, _ = _shuffle(density, population, temperature, _MEMORY, 24, generator)
        return replace(state, population=population, temperature=temperature)

    def _cycle(self, density: Density, state: Tempering, generator: torch.Generator) -> Tempering:
        """Moves at the posterior. Each cycle that shows drift makes the next twice as long."""
        before = state.population
        if state.settled and len(state.kept) == 1 and self.ess > 4 * before.log_prior.numel():
            # Many more moves are to come, so a richer proposal will repay its cost.
            before = before.enriched(density).enriched(density).refitted(generator)
        elif state.final_moves and not (state.settled and before.leap_rate > GOOD_LEAP_RATE):
            before = before.refitted(generator)
        fewest, most = 2 * state.cycle, self.max_moves - state.final_moves
        memory = _MEMORY if state.settled else _FINAL_MEMORY

        def looked(now: Population) -> bool:
            """Where leaps fail in the tails a lag closes slowly, and takes longer to rule out."""
            moves, escapes = now.moves - before.moves, now.escapes - before.escapes
            long_enough = moves >= fewest and (escapes > _FEW_ESCAPES or moves >= _LONG_LOOK)
            return state.settled or long_enough or escapes > _MANY_ESCAPES

        limit = min(most, max(fewest, _LONG_LOOK))
        after, forgot = _shuffle(density, before, 1.0, memory, limit, generator, looked)
        moves, mixed = after.moves - before.moves, after.escapes - before.escapes > _MANY_ESCAPES
        settled = state.settled or (forgot and (mixed or not _drifted(before, after)))
        kept = (*state.kept, after) if state.settled else (after,)
        state = replace(
            state,
            population=after,
            cycle=moves,
            final_moves=state.final_moves + moves,
            settled=settled,
            kept=kept,
        )
        draws = len(kept) * after.log_prior.numel()
        # Asking for more draws than the ESS keeps a lucky estimate from ending the run.
        enough = False
        if settled and draws >= max(1.5 * self.ess, state.next_check):
            shortfall = self.ess / max(float(self._ess(density, state).min()), 1.0)
            enough = shortfall <= 1
            state = replace(state, next_check=draws * min(1.1 * shortfall, 2))
        full = draws + after.log_prior.numel() > density.room
        return replace(state, done=enough or moves >= most or (settled and full))

    @staticmethod
    def _ess(density: Density, state: Tempering) -> Tensor:
        points = density.as_reported(torch.cat([kept.points for kept in state.kept], 1))
        ess = ess_between_runs(points)
        return torch.where(
            ess.isnan() & density.is_rounded, points.shape[:2].numel(), ess.nan_to_num(0.0)
        )

    def outcome(self, density: Density, state: Tempering, key: Key) -> Outcome:
        ess, problems = self._ess(density, state), []
        if not state.settled:
            problems.append(
                f"The particles had not settled after {state.final_moves} moves at the posterior. "
                "Raise `particles` or `max_moves`, or try method='hmc'."
            )
        if ess.min() < self.ess:
            problems.append(
                f"The runs disagree: the ESS of {density.layout.name_of(int(ess.argmin()))!r} is "
                f"{ess.min():.0f}, short of {self.ess}. Raise `particles`, or try method='hmc'."
            )
        diagnostics = {
            "ess": float(ess.min()),
            "stages": state.stages,
            "moves": state.population.moves,
        }
        if density.proper:
            evidence = state.population.log_evidence()
            diagnostics["log_evidence"] = float(evidence.mean())
            diagnostics["log_evidence_error"] = float(evidence.std() / len(evidence) ** 0.5)
        points = torch.cat([kept.points for kept in state.kept], 1)
        stats = {"lp": torch.cat([kept.log_prior + kept.log_likelihood for kept in state.kept], 1)}
        values = density.values(points.flatten(0, 1), key)
        return Outcome(values, (self.runs, points.shape[1]), stats, diagnostics, problems)


def _dominates(peak: Peak) -> bool:
    log_width = float(torch.linalg.slogdet(peak.factor).logabsdet) / len(peak.factor)
    return peak.share >= _AGREEMENT and log_width < math.log(_WIDEST_FOR_A_SHORTCUT)


def _peaks(density: Density, key: Key, progress: Progress) -> list[Peak]:
    executor = density.executor
    wide = executor.cost.row_bytes > _WIDE_OPERATION * executor.cost.operations
    if density.rounded or not (executor.cheap or (wide and density.batched)):
        return []
    try:
        return find_start(density, key.child("search"), progress).peaks
    except GradientError:
        return []


def _next_rise(log_likelihood: Tensor, most: float, kept_share: float) -> float:
    """The largest rise in temperature whose weights are worth `kept_share` of the particles."""
    relative = log_likelihood.double().flatten() - log_likelihood.max()

    def acceptable(rise: float) -> bool:
        weights = torch.exp(rise * relative)
        return float(weights.sum().square() / weights.square().sum()) >= kept_share * len(weights)

    if acceptable(most):
        return most
    low, high = math.log(1e-300), math.log(most)
    while high - low > 0.05:
        middle = (low + high) / 2
        low, high = (middle, high) if acceptable(math.exp(middle)) else (low, middle)
    return math.exp(low)


def _shuffle(
    density: Density,
    population: Population,
    temperature: float,
    memory: float,
    most: int,
    generator: torch.Generator,
    enough: Callable[[Population], bool] = lambda _: True,
) -> tuple[Population, bool]:
    """Move the particles until they have forgotten where they were, and say whether they did."""
    origin = _standardised(population.features())
    for move in range(1, most + 1):
        population = population.moved(density, temperature, generator)
        if enough(population):
            correlation = (origin * _standardised(population.features())).mean(0).max()
            if correlation < memory + 2 / math.sqrt(len(origin)):
                return population, True
        if move % _MOVES_BETWEEN_FITS == 0:
            population = population.refitted(generator)
    return population, False


def _standardised(features: Tensor) -> Tensor:
    """Zero mean and unit variance over all particles, with outliers reined in first."""
    features = features.flatten(0, 1)
    for limit in (2.5, math.inf):
        features = (
            ((features - features.mean(0)) / features.std(0)).nan_to_num(0.0).clamp(-limit, limit)
        )
    return features


def _drifted(before: Population, after: Population) -> bool:
    """Whether the mean or the spread of anything has changed by more than the runs differ."""
    both = torch.cat([before.features(), after.features()], 1)
    standard = _standardised(both).view(len(both), 2, -1, both.shape[-1])
    change = torch.cat([standard.abs(), standard], -1).mean(2).diff(dim=1)[:, 0]
    errors = (change.mean(0) / change.std(0)).nan_to_num(0.0).abs() * math.sqrt(len(change))
    return bool(errors.max() > _DRIFT or errors[-1] > _LIKELIHOOD_DRIFT)
