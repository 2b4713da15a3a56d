"""Rejection and importance sampling, which weigh draws from the prior.

They need nothing of a model but that it runs, and work while the data are not far more precise
than the prior.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mizzle.errors import ModelError
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.inference.diagnostics import MAX_PARETO_K, MIN_ESS, ess_between_runs, pareto_k
from mizzle.inference.engine import Method, Outcome
from mizzle.inference.weighting import systematic_resample, weight_ess
from mizzle.program.checks import valid_prior_draws
from mizzle.program.density import Density

_RUNS = 16
# A proposal this far below the best has no weight that matters, and only takes up room.
_NEGLIGIBLE = 30.0


@dataclass(frozen=True)
class _Proposals:
    name: str
    points: Tensor
    log_likelihood: Tensor
    wanted: int
    proposed: int = 0
    worth: float = 0.0
    done: bool = False

    @property
    def status(self) -> Status:
        detail = f"{self.proposed:,} proposals, worth {self.worth:,.0f} draws"
        return Status(self.name, min(1.0, self.worth / self.wanted), detail)


class _PriorSampling(Method):
    # Prior draws are proposed until they are worth this many from the posterior.
    draws: int = Field(default=10_000, ge=_RUNS)
    # By default up to 2**23, or 2**17 for a slow model.
    max_proposals: int | None = Field(default=None, ge=_RUNS)

    def worth(self, log_likelihood: Tensor) -> float:
        """How many posterior draws these proposals would give."""
        raise NotImplementedError

    def propose(self, density: Density, key: Key, progress: Progress) -> _Proposals:
        if not density.proper:
            raise ModelError(f"{self.name} draws from the prior, which is flat. Use method='smc'.")
        density.require_room(self.draws)
        empty = torch.empty(0, density.size, **density.placement.options)
        state = _Proposals(self.name, empty, empty[:, 0], self.draws)
        return drive(partial(self._step, density), state, key.child("proposals"), progress)

    def _step(self, density: Density, state: _Proposals, key: Key) -> _Proposals:
        limit = self.max_proposals or (
            min(2**23, 2**26 // density.size) if density.batched else 2**17
        )
        expected = (
            state.proposed * (1.1 * self.draws / state.worth - 1) if state.worth else self.draws
        )
        count = math.ceil(
            min(max(expected, 256), 2 * max(state.proposed, self.draws), limit - state.proposed)
        )
        if state.proposed:
            points = density.draw_prior(count, key)
            likelihood = density.log_terms(points)[1]
        else:
            points, _, likelihood, share = valid_prior_draws(density, count, key, at_least=1)
            count = round(len(points) / share)
        points, likelihood = (
            torch.cat([state.points, points]),
            torch.cat([state.log_likelihood, likelihood]),
        )
        kept = likelihood > likelihood.max() - _NEGLIGIBLE
        worth, proposed = self.worth(likelihood[kept]), state.proposed + count
        done = worth >= self.draws or proposed >= limit
        return replace(
            state,
            points=points[kept],
            log_likelihood=likelihood[kept],
            proposed=proposed,
            worth=worth,
            done=done,
        )

    def shortfall(self, ess: float) -> list[str]:
        if ess >= min(MIN_ESS, self.draws / 4):
            return []
        return [
            f"The proposals are worth only {ess:.0f} draws, as the data are far more precise than "
            "the prior. Raise `max_proposals`, or use method='smc'."
        ]


class Rejection(_PriorSampling):
    """Independent posterior draws: each is kept by its likelihood over the highest seen."""

    name: ClassVar[str] = "rejection"

    def worth(self, log_likelihood: Tensor) -> float:
        expected = float((log_likelihood - log_likelihood.max()).exp().sum())
        return max(expected - 5 * math.sqrt(expected), expected / 2)

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        state = self.propose(density, key, progress)
        generator = key.child("accept").generator(density.placement.device)
        threshold = torch.rand(len(state.points), generator=generator, **density.placement.options)
        accepted = state.points[
            threshold.log() <= state.log_likelihood - state.log_likelihood.max()
        ]
        points = accepted[: self.draws]
        diagnostics = {"ess": len(points), "acceptance": len(accepted) / state.proposed}
        return Outcome(
            density.values(points, key),
            (1, len(points)),
            {},
            diagnostics,
            self.shortfall(len(points)),
        )


class Importance(_PriorSampling):
    """Proposals resampled by their likelihood, whose mean is the evidence."""

    name: ClassVar[str] = "importance"

    def worth(self, log_likelihood: Tensor) -> float:
        return weight_ess(log_likelihood)

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        state = self.propose(density, key, progress)
        generator = key.child("resample").generator(density.placement.device)
        # Proposals are dealt out to independent runs, whose spread gives the ESS.
        order = torch.arange(max(1, len(state.points) // _RUNS) * _RUNS, device=state.points.device)
        order = (order % len(state.points)).view(-1, _RUNS).T
        chosen = systematic_resample(
            state.log_likelihood[order].softmax(1), math.ceil(self.draws / _RUNS), generator
        )
        points = state.points[order.gather(1, chosen)]
        spread = ess_between_runs(density.as_reported(points)).nan_to_num(math.inf)
        ess, shape = min(float(spread.min()), state.worth), pareto_k(state.log_likelihood)
        problems = self.shortfall(ess)
        if shape > MAX_PARETO_K and state.worth < 0.01 * state.proposed and not problems:
            problems = [f"Pareto k is {shape:.2f}: a few weights dominate. Use method='smc'."]
        diagnostics = {
            "ess": ess,
            "pareto_k": shape,
            "log_evidence": float(state.log_likelihood.logsumexp(0)) - math.log(state.proposed),
            "log_evidence_error": math.sqrt(max(1 / state.worth - 1 / state.proposed, 0)),
        }
        return Outcome(
            density.values(points.flatten(0, 1), key),
            (_RUNS, points.shape[1]),
            {},
            diagnostics,
            problems,
        )
