"""The No-U-Turn sampler, with multinomial draws from the path (Betancourt, 2017).

All chains double their paths together. One that has turned back waits, masked, for the others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from mizzle.inference.gradient_chains import GradientChains
from mizzle.inference.hamiltonian import (
    DIVERGENT_ERROR,
    Chains,
    Phase,
    Transition,
    Tuning,
    jittered,
    leapfrog,
    select,
)
from mizzle.program.density import Density


class _Stretch(NamedTuple):
    """Consecutive points of a path, from `first` to `last`."""

    first_momentum: Tensor
    last: Phase
    momentum_sum: Tensor
    draw: Phase
    log_weight: Tensor


@dataclass
class _Path:
    """One transition's work in progress, and its tallies for each chain."""

    density: Density
    tuning: Tuning
    generator: torch.Generator
    initial_energy: Tensor
    growing: Tensor
    diverged: Tensor
    steps: Tensor
    acceptance_sum: Tensor
    finite_steps: Tensor

    def extend(self, phase: Phase, step: Tensor, depth: int) -> _Stretch:
        """The next 2**depth points. A chain stops growing if it turns or diverges within them."""
        if depth == 0:
            return self._leaf(phase, step)
        near = self.extend(phase, step, depth - 1)
        if not self.growing.any():
            return near
        far = self.extend(near.last, step, depth - 1)
        log_weight = torch.logaddexp(near.log_weight, far.log_weight)
        self.growing = self.growing & ~_turns(near, far)
        draw = select(self.chance(far.log_weight - log_weight), far.draw, near.draw)
        return _Stretch(
            near.first_momentum, far.last, near.momentum_sum + far.momentum_sum, draw, log_weight
        )

    def _leaf(self, phase: Phase, step: Tensor) -> _Stretch:
        phase = leapfrog(self.density, self.tuning.metric, phase, step * self.growing[:, None])
        error = (phase.energy - self.initial_energy).nan_to_num(math.inf, math.inf)
        finite = self.growing & phase.log_density.isfinite()
        self.steps += self.growing
        self.finite_steps += finite
        self.acceptance_sum += self.growing * torch.exp(-error.clamp(min=0))
        self.diverged |= finite & (error >= DIVERGENT_ERROR)
        self.growing = self.growing & (error < DIVERGENT_ERROR)
        return _Stretch(phase.momentum, phase, phase.momentum, phase, -error)

    def chance(self, log_probability: Tensor) -> Tensor:
        options = self.density.placement.options
        return (
            torch.rand(len(self.steps), generator=self.generator, **options).log() < log_probability
        )


def _turns(near: _Stretch, far: _Stretch) -> Tensor:
    """Whether the two stretches together turn back: as a whole, or across their join."""
    spans = (
        (near.momentum_sum + far.momentum_sum, near.first_momentum, far.last.momentum),
        (near.momentum_sum + far.first_momentum, near.first_momentum, far.first_momentum),
        (near.last.momentum + far.momentum_sum, near.last.momentum, far.last.momentum),
    )
    onward = [(total * end).sum(1) for total, *ends in spans for end in ends]
    return (torch.stack(onward) <= 0).any(0)


class NUTS(GradientChains):
    """The No-U-Turn sampler: Hamiltonian Monte Carlo that finds each path's length itself."""

    name: ClassVar[str] = "nuts"
    # Every transition lasts as long as its longest path, so fewer chains waste less.
    widest: ClassVar[int] = 64

    # The most leapfrog steps in a path.
    max_steps: int = Field(default=1023, ge=1)

    @staticmethod
    def transition(
        density: Density,
        chains: Chains,
        tuning: Tuning,
        generator: torch.Generator,
        watch: Callable[[Tensor, Tensor], None] | None = None,
    ) -> Transition:
        draw = backward_end = forward_end = Phase.kick(chains, tuning.metric, generator)
        # Every chain would wait for the one with the shortest step.
        step = jittered(tuning.step_size, chains.points, generator).clamp(0.9 * tuning.step_size)
        log_weight, momentum_sum = torch.zeros_like(draw.log_density), draw.momentum
        never = torch.zeros_like(log_weight, dtype=torch.bool)
        path = _Path(
            density,
            tuning,
            generator,
            draw.energy,
            ~never,
            never,
            never.long(),
            log_weight.clone(),
            never.long(),
        )
        for depth in range((tuning.steps + 1).bit_length() - 1):
            forward = path.chance(torch.full_like(log_weight, math.log(0.5)))
            start = select(forward, forward_end, backward_end)
            other = torch.where(forward[:, None], backward_end.momentum, forward_end.momentum)
            new = path.extend(start, torch.where(forward[:, None], step, -step), depth)
            # Favouring the new half over the old moves the chain further.
            draw = select(path.growing & path.chance(new.log_weight - log_weight), new.draw, draw)
            path.growing = path.growing & ~_turns(
                _Stretch(other, start, momentum_sum, draw, log_weight), new
            )
            if not path.growing.any():
                break
            log_weight, momentum_sum = (
                torch.logaddexp(log_weight, new.log_weight),
                momentum_sum + new.momentum_sum,
            )
            forward_end = select(forward, new.last, forward_end)
            backward_end = select(forward, backward_end, new.last)
        return Transition(
            draw.chains,
            path.acceptance_sum / path.steps,
            path.diverged,
            draw.energy,
            path.steps,
            accuracy=path.acceptance_sum / path.finite_steps.clamp(min=1),
        )
