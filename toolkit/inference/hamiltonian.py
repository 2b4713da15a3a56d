"""One Hamiltonian transition of many chains at once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.inference.metric import Metric
from mizzle.program.density import Density

_DIVERGENT_ERROR = 1000.0
# Each chain scales the step by its own factor in this range, which breaks up periodic orbits
# and lets it into corners that the usual step is too long for.
_JITTER = (0.5, 1.25)


class Chains(NamedTuple):
    points: Tensor
    log_density: Tensor
    gradient: Tensor


class Tuning(NamedTuple):
    metric: Metric
    step_size: float
    steps: int


class Transition(NamedTuple):
    chains: Chains
    acceptance: Tensor
    diverged: Tensor
    energy: Tensor
    # The acceptance just before a path ran into a region where the model fails. A shorter step
    # would not have saved such a path, so this is what the step size adapts to.
    accuracy: Tensor


def transition(
    density: Density,
    chains: Chains,
    tuning: Tuning,
    generator: torch.Generator,
    watch: Callable[[Tensor, Tensor], None] | None = None,
) -> Transition:
    """Leapfrog, then accept or reject. `watch` sees the points and acceptance after each step."""
    metric, options = tuning.metric, density.placement.options
    momentum = torch.randn(chains.points.shape, generator=generator, **options)
    jitter, threshold = torch.rand(2, len(momentum), generator=generator, **options)
    step = tuning.step_size * (_JITTER[0] + (_JITTER[1] - _JITTER[0]) * jitter[:, None])

    initial_energy = 0.5 * momentum.square().sum(1) - chains.log_density
    last_error = torch.full_like(initial_energy, math.inf)
    alive = torch.ones_like(initial_energy, dtype=torch.bool)
    points, force = chains.points, metric.force(chains.gradient)
    for _ in range(tuning.steps):
        momentum = torch.addcmul(momentum, step, force, value=0.5)
        points = torch.addcmul(points, step, metric.velocity(momentum))
        # A path that has ended waits at its start, so the model never sees runaway values.
        points = torch.where(alive[:, None], points, chains.points)
        log_density, gradient = density.gradient(points)
        force = metric.force(gradient)
        momentum = torch.addcmul(momentum, step, force, value=0.5)
        error = 0.5 * momentum.square().sum(1) - log_density - initial_energy
        last_error = torch.where(alive & log_density.isfinite(), error, last_error)
        alive = alive & (error < _DIVERGENT_ERROR)
        if watch is not None:
            watch(points, torch.where(alive, torch.exp(-error.clamp(min=0)), 0.0))

    accuracy = torch.exp(-last_error.clamp(min=0)).nan_to_num(0.0)
    acceptance = torch.where(alive, accuracy, 0.0)
    accepted = threshold < acceptance
    moved = Chains(
        torch.where(accepted[:, None], points, chains.points),
        torch.where(accepted, log_density, chains.log_density),
        torch.where(accepted[:, None], gradient, chains.gradient),
    )
    diverged = last_error.isfinite() & (last_error >= _DIVERGENT_ERROR)
    energy = initial_energy + torch.where(accepted, last_error, 0.0)
    return Transition(moved, acceptance, diverged, energy, accuracy)
