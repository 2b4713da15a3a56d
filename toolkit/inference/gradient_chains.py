"""The course of a Hamiltonian run: search, warm-up, draws, and a retry if they diverge."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress
from mizzle.execution.random import Key
from mizzle.inference import warmup
from mizzle.inference.chains import MarkovChains
from mizzle.inference.engine import Outcome
from mizzle.inference.hamiltonian import Chains, Transition, Tuning
from mizzle.inference.metric import MetricKind, check_metric
from mizzle.inference.search import Start, find_start, starting_points
from mizzle.program.density import Density
from mizzle.program.run import STANDARDISED

_NARROWEST = 32
# A warm-up this long shows which nested sites to leave uncentred: those with a median slope under
# this, which is where the data are about ten times as precise as the prior.
_TRIAL_WARMUP, _STEEPEST_UNCENTRED = 39, 2.2
_TOLERATED_DIVERGENCES = 0.001
# A run that diverges is tried again at half the step, unless it was slow to mix as well.
_RETRIES, _LONGEST_RETRIED = 2, 200


class GradientChains(MarkovChains):
    """All chains share one step size and one `metric`, which they tune together."""

    needs_gradient: ClassVar[bool] = True
    tunes_length: ClassVar[bool] = False
    widest: ClassVar[int] = 128

    # The shape that is learned of the posterior. "auto" is dense up to 512 unknowns, then low rank.
    metric: MetricKind = "auto"
    # The step size is tuned to it. Nearer 1, steps are shorter and fewer paths diverge.
    target_acceptance: float = Field(default=0.8, gt=0, lt=1)
    # The most transitions spent on tuning.
    max_warmup: int = Field(default=400, ge=24)
    max_steps: int

    def width(self, density: Density) -> int:
        """More chains need fewer calls for their draws, but each must be warmed up."""
        if density.placement.device.type != "cpu":
            return self.widest
        cost = density.executor.cost.with_gradient
        call, row = cost.seconds(0), max(cost.seconds(1) - cost.seconds(0), 1e-9)
        # A short window must also hold enough draws to learn the metric from.
        return min(max(int(10 * math.sqrt(call / row)), density.size // 3, _NARROWEST), self.widest)

    @staticmethod
    def transition(
        density: Density,
        chains: Chains,
        tuning: Tuning,
        generator: torch.Generator,
        watch: Callable[[Tensor, Tensor], None] | None = None,
    ) -> Transition:
        """Move every chain once. `watch` sees the points and acceptance after each step."""
        raise NotImplementedError

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        check_metric(self.metric, density.size)
        density.require_room(self.chains * (self.draws or 0) or self.ess)
        trial = density.uncentring(density.nested, key) if density.nested else density
        start = find_start(trial, key.child("start"), progress, at_least=self.chains)
        longest = min(_TRIAL_WARMUP, self.max_warmup) if density.nested else self.max_warmup
        warm = self._warm_up(trial, start, longest, key, progress)
        loose = _loosely_held(trial, density.nested, warm.chains)
        if density.nested and not (warm.mixed and loose == density.nested):
            values = trial.values(warm.chains.points[:: self.lanes(trial)], key)
            trial = density.uncentring(loose, key) if loose else density
            again = Start(trial.locate(values), [])
            warm = self._warm_up(trial, again, self.max_warmup, key.child("again"), progress)
        if trial is not density:
            # A checkpoint tells equations apart there.
            density.latest = density.locate(trial.values(warm.chains.points[:4], key))
        return self._draw(trial, warm, len(start.peaks), key, progress)

    def _warm_up(
        self, density: Density, start: Start, longest: int, key: Key, progress: Progress
    ) -> warmup.Warmup:
        plan = warmup.Plan(self.transition, self.metric, longest, self.max_steps, self.tunes_length)
        points = starting_points(density, start, self.chains, key.child("chains"))
        points = points.repeat_interleave(self.lanes(density), 0)
        warm = warmup.begin(density, points, start.peaks, plan, self.target_acceptance)
        return drive(partial(warmup.step, density, plan), warm, key.child("warm-up"), progress)

    def _draw(
        self, density: Density, warm: warmup.Warmup, peaks: int, key: Key, progress: Progress
    ) -> Outcome:
        tuning, position = warm.tuning, warm.chains
        for attempt in range(_RETRIES + 1):
            kernel, stream = partial(self._kernel, density, tuning), key.child("draws", attempt)
            # A run that will be repeated if it diverges may as well stop as soon as it does.
            may_retry = warm.mixed and attempt < _RETRIES
            most = _TOLERATED_DIVERGENCES if may_retry else None
            state = self.sample(density, kernel, position, warm.mixing_time, stream, progress, most)
            diverged = state.column("diverging")
            too_many = diverged.double().mean() > _TOLERATED_DIVERGENCES
            if not too_many or not may_retry or len(state.draws) > _LONGEST_RETRIED:
                break
            steps = min(2 * tuning.steps, self.max_steps)
            tuning, position = Tuning(tuning.metric, tuning.step_size / 2, steps), state.position

        outcome = self.outcome(density, state, key, peaks)
        outcome.diagnostics |= {
            "divergences": int(outcome.sample_stats["diverging"].sum()),
            "warmup": warm.count,
        }
        if too_many:
            outcome.problems.append(
                f"{int(diverged.sum())} of {diverged.numel()} transitions diverged, so a narrow "
                "part of the posterior may be missed. Raise `target_acceptance`, or rewrite the "
                "model so that no unknown's width depends much on another's value."
            )
        return outcome

    def _kernel(
        self, density: Density, tuning: Tuning, chains: Chains, generator: torch.Generator
    ) -> tuple[Chains, Mapping[str, Tensor]]:
        moved = self.transition(density, chains, tuning, generator)
        return moved.chains, {
            "points": moved.chains.points,
            "lp": moved.chains.log_density,
            "acceptance_rate": moved.acceptance,
            "diverging": moved.diverged,
            "energy": moved.energy,
            "n_steps": moved.steps,
            "step_size": torch.full_like(moved.energy, tuning.step_size),
        }


def _loosely_held(uncentred: Density, nested: list[str], chains: Chains) -> list[str]:
    """The sites that their prior holds about as tightly as the data do. They stay uncentred.

    The others would make a thin, curved ridge with their scale, and have no funnel as written.
    """
    slopes = uncentred.layout.unpack(chains.gradient / uncentred.spread)
    draws = uncentred.unpack(chains.points)

    def is_loose(label: str) -> bool:
        # A standard draw's mean squared slope is 1 plus the data's precision over the prior's.
        gentle = slopes[label].abs().median() < _STEEPEST_UNCENTRED
        # Data that fix only sums, as of a random walk's steps, leave each entry its variance. An
        # unknown centre and scale lend it some in any case, and more where the entries are few.
        variances = draws[label].var(0)
        return bool(gentle or variances.median() > 0.5 + 2 / variances.numel())

    return [name for name in nested if is_loose(name + STANDARDISED)]
