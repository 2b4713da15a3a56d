"""Adaptive Metropolis-Hastings, which needs no gradient and moves discrete sites too."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.inference.chains import FEW_CHAINS, MIXED_R_HAT, MarkovChains, trapped_chains
from mizzle.inference.diagnostics import split_r_hat
from mizzle.inference.engine import Outcome
from mizzle.inference.search import best_draws
from mizzle.inference.weighting import covariance_root
from mizzle.program.density import Density

_TARGET_ACCEPTANCE = 0.3
_MAX_DENSE_SIZE = 256


class _Walkers(NamedTuple):
    points: Tensor
    log_density: Tensor


@dataclass(frozen=True)
class _Warmup:
    walkers: _Walkers
    # A square root of the covariance of the continuous coordinates, or their deviations.
    factor: Tensor
    scale: float
    window: int = 4
    count: int = 0
    history: tuple[_Walkers, ...] = ()
    done: bool = False

    @property
    def status(self) -> Status:
        return Status("warm-up", None, f"transition {self.count}")


class MH(MarkovChains):
    """Random-walk Metropolis, with a proposal that all chains tune together.

    A transition is a sweep: one joint move for every two continuous unknowns, and one move of a
    single entry for each discrete one.
    """

    name: ClassVar[str] = "mh"

    # The most transitions spent on tuning the proposal.
    max_warmup: int = Field(default=1000, ge=24)

    def width(self, density: Density) -> int:
        return 512

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        density.require_room(self.chains * (self.draws or 0) or self.ess)
        draws = best_draws(density, key.child("start"), self.chains, gradient=False)
        own = torch.arange(self.chains, device=draws.device) % len(draws)
        points = draws[own].repeat_interleave(self.lanes(density), 0)
        factor = (~density.is_rounded).to(points.dtype)
        warm = _Warmup(_Walkers(points, density.log_density(points)), factor, density.size**-0.5)
        warm = drive(partial(self._adapt, density), warm, key.child("warm-up"), progress)
        kernel = partial(_sweep, density, warm.scale * warm.factor)
        state = self.sample(
            density, kernel, warm.walkers, warm.window // 4, key.child("draws"), progress
        )
        outcome = self.outcome(density, state, key)
        outcome.diagnostics["warmup"] = warm.count
        return outcome

    def _adapt(self, density: Density, state: _Warmup, key: Key) -> _Warmup:
        generator = key.generator(density.placement.device)
        walkers, stats = _sweep(density, state.scale * state.factor, state.walkers, generator)
        error = float(stats["acceptance_rate"].mean()) - _TARGET_ACCEPTANCE
        scale = state.scale * math.exp(3 * error / (1 + len(state.history)) ** 0.3)
        state = replace(
            state,
            walkers=walkers,
            scale=min(scale, 10.0),
            count=state.count + 1,
            history=(*state.history, walkers),
        )
        if len(state.history) < state.window:
            return state
        points, log_density = (torch.stack(x) for x in zip(*state.history, strict=True))
        trapped, sources = trapped_chains(points, log_density)
        r_hat = (
            split_r_hat(density.as_reported(points[:, ~trapped].transpose(0, 1)))
            .nan_to_num(1.0)
            .max()
        )
        few_trapped = trapped.double().mean() < FEW_CHAINS
        mixed = state.window >= 16 and bool(r_hat < MIXED_R_HAT and few_trapped)
        # Windows grow slowly, since the proposal can only shrink to fit as fast as it is refitted.
        window = min(math.ceil(1.3 * state.window), self.max_warmup - state.count)
        if mixed or window < state.window:
            return replace(state, walkers=_Walkers(*(x[sources] for x in walkers)), done=True)
        recent = points[len(points) // 2 :, ~trapped].flatten(0, 1)
        factor = _spread(recent * ~density.is_rounded)
        scale = state.scale * float(state.factor.norm() / factor.norm().clamp(min=1e-30))
        return replace(
            state,
            walkers=_Walkers(*(x[sources] for x in walkers)),
            factor=factor,
            scale=min(scale, 2.4),
            window=window,
            history=(),
        )


def _spread(points: Tensor) -> Tensor:
    count, size = points.shape
    return points.std(0) if size > _MAX_DENSE_SIZE or count < 8 * size else covariance_root(points)


def _sweep(
    density: Density, factor: Tensor, walkers: _Walkers, generator: torch.Generator
) -> tuple[_Walkers, Mapping[str, Tensor]]:
    options = density.placement.options
    count, size = walkers.points.shape

    def attempt(walkers: _Walkers, change: Tensor) -> tuple[_Walkers, Tensor]:
        points = walkers.points + change
        log_density = density.log_density(points)
        accepted = (
            torch.rand(count, generator=generator, **options).log()
            < log_density - walkers.log_density
        )
        points = torch.where(accepted[:, None], points, walkers.points)
        return _Walkers(points, torch.where(accepted, log_density, walkers.log_density)), accepted

    columns = torch.nonzero(density.is_rounded)[:, 0]
    outcomes = []
    for _ in range(math.ceil((size - len(columns)) / 2)):
        noise = torch.randn(count, size, generator=generator, **options)
        # Some steps are far shorter, for the parts of a posterior that are narrower than the whole.
        noise *= 0.1 ** torch.rand(count, 1, generator=generator, **options) ** 8
        walkers, accepted = attempt(walkers, noise @ factor if factor.ndim == 2 else noise * factor)
        outcomes.append(accepted)
    single_outcomes = []
    for column in columns.tolist():
        change = torch.zeros_like(walkers.points)
        change[:, column] = (
            _whole_steps(density.spread[column], count, generator) / density.spread[column]
        )
        if len(columns) > 1:
            # Sites that exclude one another can only change together.
            partner = columns[
                torch.randint(len(columns), (count, 1), generator=generator, device=columns.device)
            ]
            paired = torch.rand(count, 1, generator=generator, **options) < 0.3
            steps = _whole_steps(density.spread[partner[:, 0]], count, generator)[:, None]
            change.scatter_add_(1, partner, paired * steps / density.spread[partner])
        walkers, accepted = attempt(walkers, change)
        single_outcomes.append(accepted)
    rate = torch.stack(outcomes or single_outcomes).to(walkers.points.dtype).mean(0)
    return walkers, {"points": walkers.points, "lp": walkers.log_density, "acceptance_rate": rate}


def _whole_steps(spread: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Symmetric steps of every size from one to a few times the prior's spread."""
    size, side = torch.rand(2, count, generator=generator, dtype=spread.dtype, device=spread.device)
    return torch.floor((1 + 2.5 * spread) ** size) * torch.where(side < 0.5, -1, 1)
