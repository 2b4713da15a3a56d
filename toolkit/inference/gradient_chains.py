"""The course of a Hamiltonian run: search, warm-up, draws, and a retry if they diverge."""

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
from mizzle.inference.search import find_start
from mizzle.program.density import Density

_TOLERATED_DIVERGENCES = 0.001
# A run that diverges is tried again at half the step, unless it was slow to mix as well.
_RETRIES, _LONGEST_RETRIED = 2, 200


class GradientChains(MarkovChains):
    """All chains share one step size and one `metric`, which they tune together."""

    needs_gradient: ClassVar[bool] = True
    tunes_length: ClassVar[bool] = False

    metric: MetricKind = "auto"
    target_acceptance: float = Field(default=0.8, gt=0, lt=1)
    max_warmup: int = Field(default=400, ge=24)
    max_steps: int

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
        start = find_start(density, key.child("start"), progress, at_least=self.chains)
        plan = warmup.Plan(
            self.transition, self.metric, self.max_warmup, self.max_steps, self.tunes_length
        )
        warm = warmup.begin(
            density,
            start,
            plan,
            self.chains,
            self.lanes(density),
            self.target_acceptance,
            key.child("chains"),
        )
        warm = drive(partial(warmup.step, density, plan), warm, key.child("warm-up"), progress)

        tuning, position = warm.tuning, warm.chains
        for attempt in range(_RETRIES + 1):
            kernel = partial(self._kernel, density, tuning)
            state = self.sample(
                density, kernel, position, warm.mixing_time, key.child("draws", attempt), progress
            )
            diverged = state.column("diverging")
            too_many = diverged.double().mean() > _TOLERATED_DIVERGENCES
            if not too_many or not warm.mixed or len(state.draws) > _LONGEST_RETRIED:
                break
            steps = min(2 * tuning.steps, self.max_steps)
            tuning, position = Tuning(tuning.metric, tuning.step_size / 2, steps), state.position

        outcome = self.outcome(density, state, key, len(start.peaks))
        outcome.diagnostics |= {
            "divergences": int(outcome.sample_stats["diverging"].sum()),
            "warmup": warm.count,
        }
        if too_many:
            outcome.problems.append(
                f"{int(diverged.sum())} of {diverged.numel()} transitions diverged, so a narrow "
                "part of the posterior may be missed. Write a site whose scale is another site as "
                "scale times a standard draw, or raise `target_acceptance`."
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
