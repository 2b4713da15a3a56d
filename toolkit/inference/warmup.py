"""Tuning HMC from all chains together, in windows that double until the chains mix within one."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mizzle.execution.progress import Status
from mizzle.execution.random import Key
from mizzle.inference.diagnostics import split_r_hat
from mizzle.inference.hamiltonian import Chains, Tuning, transition
from mizzle.inference.metric import Metric
from mizzle.inference.search import Start
from mizzle.program.density import Density

_MIXED_R_HAT = 1.2
# Transitions after the last change of metric, in which only the step size moves.
_SETTLING = 6
_CAUTIOUS_ACCEPTANCE = 0.95


@dataclass(frozen=True)
class Warmup:
    chains: Chains
    tuning: Tuning
    target_acceptance: float
    max_transitions: int
    max_steps: int
    window: int
    # The duration of the most efficient path so far.
    duration: float = 1.5
    count: int = 0
    settling: bool = False
    done: bool = False
    history: tuple[Chains, ...] = ()
    # For each leapfrog step of each transition in the window: how far it had moved each variable.
    jumps: tuple[Tensor, ...] = field(default=())
    divergences: int = 0

    @property
    def status(self) -> Status:
        tuning = self.tuning
        detail = f"transition {self.count}, {tuning.steps} steps of {tuning.step_size:.2g}"
        return Status("hmc warm-up", None, detail)


def initial_chains(density: Density, start: Start, count: int, key: Key) -> tuple[Chains, Metric]:
    """Chains shared out over all the peaks, so that R-hat shows it if they never meet."""
    indices = torch.arange(count, device=start.draws.device)
    if not start.peaks:
        points = start.draws[indices % len(start.draws)]
        return Chains(points, *density.gradient(points)), Metric.diagonal(
            torch.ones_like(points[0])
        )
    peaks = [start.peaks[index % len(start.peaks)] for index in range(count)]
    generator = key.generator(indices.device)
    noise = torch.randn(count, density.size, generator=generator, **density.placement.options)
    centres = torch.stack([peak.point for peak in peaks])
    offsets = torch.stack([peak.factor @ row for peak, row in zip(peaks, noise, strict=True)])
    # Each takes the widest offset that has not fallen far below its peak.
    trials = centres + centres.new_tensor([1.0, 0.5, 0.1, 0.0])[:, None, None] * offsets
    heights = density.log_density(trials.flatten(0, 1)).view(4, count)
    points = trials[(heights >= heights[-1] - 5 - density.size).int().argmax(0), indices]
    return Chains(points, *density.gradient(points)), Metric.from_factor(start.peaks[0].factor)


def step(density: Density, state: Warmup, key: Key) -> Warmup:
    origin = state.chains.points
    centre, spread = origin.mean(0), origin.std(0).clamp(min=torch.finfo(origin.dtype).tiny)
    before = _features((origin - centre) / spread)
    jumps: list[Tensor] = []

    def watch(points: Tensor, acceptance: Tensor) -> None:
        change = (_features((points - centre) / spread) - before).square().nan_to_num(0.0, 0.0)
        jumps.append(acceptance @ change / len(points))

    moved = transition(density, state.chains, state.tuning, key.generator(origin.device), watch)
    accuracy = float(moved.accuracy.mean())
    step_size = state.tuning.step_size * _step_factor(accuracy, state)
    state = replace(
        state,
        chains=moved.chains,
        tuning=state.tuning._replace(step_size=step_size),
        count=state.count + 1,
        history=(*state.history, moved.chains),
        jumps=(*state.jumps, _on_common_times(torch.stack(jumps), state)),
        divergences=state.divergences + int(moved.diverged.sum()),
    )
    if len(state.history) == state.window:
        state = replace(state, done=True) if state.settling else _close_window(state)
    return replace(state, tuning=state.tuning._replace(steps=_steps(state)))


def _features(standard: Tensor) -> Tensor:
    """Each variable and its size, scaled so that an independent draw moves them by 1 squared."""
    return torch.cat([standard.clamp(-4, 4) / 2**0.5, standard.abs().clamp(max=4) / 0.727**0.5], 1)


def _step_factor(accuracy: float, state: Warmup) -> float:
    if accuracy < 0.1:
        return 0.25
    # The rejection rate grows about as the square of the step.
    ratio = (1 - state.target_acceptance) / max(1 - accuracy, 1e-3)
    gain = 0.5 / math.sqrt(1 + len(state.history))
    return float(min(ratio**gain, 2.0))


# Paths in warm-up run past the best duration so far, to see whether a longer one is better.
_DURATIONS = (0.25, 0.35, 0.5, 0.7, 1.0, 1.25, 1.6)


def _steps(state: Warmup) -> int:
    reach = 1.0 if state.settling else _DURATIONS[-1]
    steps = round(reach * state.duration / state.tuning.step_size)
    # Early on the metric is poor, and learning it is cheaper than crossing the posterior with it.
    limit = state.max_steps if state.settling else min(state.max_steps, 4 + state.count)
    return max(1 if state.settling else 2, min(steps, limit))


def _on_common_times(jumps: Tensor, state: Warmup) -> Tensor:
    """The jumps at each of `_DURATIONS`, with their cost in steps and their duration in front."""
    step_size = state.tuning.step_size
    longest = len(jumps) / _DURATIONS[-1]
    steps = jumps.new_tensor([max(1, round(share * longest)) for share in _DURATIONS])
    return torch.cat([steps[:, None], steps[:, None] * step_size, jumps[steps.long() - 1]], 1)


def _close_window(state: Warmup) -> Warmup:
    points, log_density, gradients = (torch.stack(x) for x in zip(*state.history, strict=True))
    chains, trapped = _free_trapped(state.chains, log_density)
    recent = slice(len(points) // 3, None)
    metric = Metric.estimate(
        points[recent, ~trapped].flatten(0, 1),
        gradients[recent, ~trapped].flatten(0, 1),
        state.tuning.metric,
    )

    table = torch.stack(state.jumps[recent]).mean(0)
    slowest = table[:, 2:].amin(1).clamp(max=1.0)
    efficiency = slowest / (2 - slowest) / table[:, 0]
    # Of durations that are as good as the best but for noise, the longest explores the furthest.
    best = int(torch.nonzero(efficiency >= 0.95 * efficiency.max())[-1])

    tracked = torch.cat([points, log_density[..., None]], -1).transpose(0, 1)
    mixed = state.window >= 12 and not trapped.any()
    mixed = mixed and bool(split_r_hat(tracked).max() < _MIXED_R_HAT)
    # Divergences that outlast the first windows call for a smaller step.
    target = state.target_acceptance
    if state.divergences and state.window >= 12:
        target = max(target, _CAUTIOUS_ACCEPTANCE)
    window = min(2 * state.window, state.max_transitions - state.count - _SETTLING)
    settling = mixed or window < state.window
    return replace(
        state,
        chains=chains,
        tuning=state.tuning._replace(metric=metric),
        target_acceptance=target,
        duration=max(float(table[best, 1]), 1.0) if state.window < 12 else float(table[best, 1]),
        window=_SETTLING if settling else window,
        settling=settling,
        history=(),
        jumps=(),
        divergences=0,
    )


def _free_trapped(chains: Chains, log_density: Tensor) -> tuple[Chains, Tensor]:
    """Restart from other chains those that stayed far below any density that matters."""
    size = chains.points.shape[1]
    trapped = log_density.amax(0) < log_density.amin(0).max() - 20 - 3 * size
    free = torch.nonzero(~trapped)[:, 0]
    own = torch.arange(len(trapped), device=trapped.device)
    source = torch.where(trapped, free[own % len(free)], own)
    return Chains(*(part[source] for part in chains)), trapped
