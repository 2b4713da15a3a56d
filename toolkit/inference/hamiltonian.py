"""What the Hamiltonian kernels share: their state, their tuning and the leapfrog step."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mizzle.inference.metric import Metric
from mizzle.program.density import Density

DIVERGENT_ERROR = 1000.0
Record = TypeVar("Record", bound=tuple[Tensor, ...])


class Chains(NamedTuple):
    points: Tensor
    log_density: Tensor
    gradient: Tensor


class Tuning(NamedTuple):
    metric: Metric
    step_size: float
    # The length of a path; for NUTS, the most that it may take.
    steps: int


class Transition(NamedTuple):
    chains: Chains
    acceptance: Tensor
    diverged: Tensor
    energy: Tensor
    steps: Tensor
    # The acceptance just before a path ran into a region where the model fails. A shorter step
    # would not have saved such a path, so this is what the step size adapts to.
    accuracy: Tensor


class Phase(NamedTuple):
    """A point on a path. Momentum and force are in the metric's round coordinates."""

    points: Tensor
    log_density: Tensor
    gradient: Tensor
    momentum: Tensor
    force: Tensor

    @classmethod
    def kick(cls, chains: Chains, metric: Metric, generator: torch.Generator) -> "Phase":
        points = chains.points
        momentum = torch.randn(
            points.shape, generator=generator, dtype=points.dtype, device=points.device
        )
        return cls(*chains, momentum, metric.force(chains.gradient))

    @property
    def chains(self) -> Chains:
        return Chains(self.points, self.log_density, self.gradient)

    @property
    def energy(self) -> Tensor:
        return 0.5 * self.momentum.square().sum(1) - self.log_density


def leapfrog(density: Density, metric: Metric, phase: Phase, step: Tensor) -> Phase:
    """One step of each chain, by its own `step`, which has shape (chain, 1)."""
    momentum = torch.addcmul(phase.momentum, step, phase.force, value=0.5)
    points = torch.addcmul(phase.points, step, metric.velocity(momentum))
    log_density, gradient = density.gradient(points)
    force = metric.force(gradient)
    return Phase(
        points, log_density, gradient, torch.addcmul(momentum, step, force, value=0.5), force
    )


def jittered(step_size: float, like: Tensor, generator: torch.Generator) -> Tensor:
    """A step for each chain. Their spread breaks up periodic orbits, and opens narrow corners."""
    shares = torch.rand(len(like), 1, generator=generator, dtype=like.dtype, device=like.device)
    return 1.25 * step_size * shares ** (1 / 3)


def select(condition: Tensor, chosen: Record, otherwise: Record) -> Record:
    """For each chain, `chosen` where `condition` holds and `otherwise` elsewhere."""
    pairs = zip(chosen, otherwise, strict=True)
    return type(chosen)(
        *(torch.where(condition[:, None] if a.ndim > 1 else condition, a, b) for a, b in pairs)
    )
