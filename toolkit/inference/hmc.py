"""Hamiltonian Monte Carlo, with paths of one length for all chains."""

import math
from collections.abc import Callable
from typing import ClassVar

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


class HMC(GradientChains):
    """Many-chain HMC. Warm-up picks the path length that moves the slowest variable most a step."""

    name: ClassVar[str] = "hmc"
    tunes_length: ClassVar[bool] = True

    # The most leapfrog steps in a path.
    max_steps: int = Field(default=256, ge=2)

    @staticmethod
    def transition(
        density: Density,
        chains: Chains,
        tuning: Tuning,
        generator: torch.Generator,
        watch: Callable[[Tensor, Tensor], None] | None = None,
    ) -> Transition:
        phase = Phase.kick(chains, tuning.metric, generator)
        step = jittered(tuning.step_size, chains.points, generator)
        initial_energy = phase.energy
        last_error = torch.full_like(initial_energy, math.inf)
        alive = torch.ones_like(initial_energy, dtype=torch.bool)
        for _ in range(tuning.steps):
            phase = leapfrog(density, tuning.metric, phase, step * alive[:, None])
            error = phase.energy - initial_energy
            last_error = torch.where(alive & phase.log_density.isfinite(), error, last_error)
            alive = alive & (error < DIVERGENT_ERROR)
            if watch is not None:
                watch(phase.points, torch.where(alive, torch.exp(-error.clamp(min=0)), 0.0))

        accuracy = torch.exp(-last_error.clamp(min=0)).nan_to_num(0.0)
        acceptance = torch.where(alive, accuracy, 0.0)
        accepted = (
            torch.rand(len(step), generator=generator, **density.placement.options) < acceptance
        )
        return Transition(
            select(accepted, phase.chains, chains),
            acceptance,
            diverged=last_error.isfinite() & (last_error >= DIVERGENT_ERROR),
            energy=initial_energy + torch.where(accepted, last_error, 0.0),
            steps=torch.full_like(alive, tuning.steps, dtype=torch.int64),
            accuracy=accuracy,
        )
