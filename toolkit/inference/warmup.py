"""Tuning a Hamiltonian kernel from all chains, in windows that double until they mix within one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mizzle.execution.progress import Status
from mizzle.execution.random import Key
from mizzle.inference.chains import FEW_CHAINS, MIXED_R_HAT, trapped_chains
from mizzle.inference.diagnostics import scale_of, split_r_hat
from mizzle.inference.hamiltonian import Chains, Transition, Tuning
from mizzle.inference.metric import Metric, MetricKind
from mizzle.inference.search import Peak
from mizzle.program.density import Density

# The shortest window that can show whether the chains mix.
_TELLING_WINDOW, _LOOK_EVERY = 10, 5
# Transitions after the last change of metric, in which only the step size moves.
_SETTLING = 4
_CAUTIOUS = (0.92, 0.97)
# The path that gives independent draws from a round Gaussian. A shorter one wins only by noise.
_QUARTER_TURN = math.pi / 2
# The path lengths that are compared, as shares of the best so far. Paths run to the last of them.
_SHARES = (0.25, 0.35, 0.5, 0.7, 1.0, 1.25, 1.6)


@dataclass(frozen=True)
class Plan:
    transition: Callable[..., Transition]
    metric: MetricKind
    max_transitions: int
    max_steps: int
    tunes_length: bool


@dataclass(frozen=True)
class Warmup:
    chains: Chains
    tuning: Tuning
    target_acceptance: float
    window: int
    # The duration of the most efficient path so far.
    duration: float = _QUARTER_TURN
    count: int = 0
    mixed: bool = False
    # About how many transitions a chain needs to forget where it was.
    mixing_time: int = 0
    settling: bool = False
    done: bool = False
    history: tuple[Chains, ...] = ()
    # For each comparing path of the window and each of `_SHARES`: steps, duration and jumps.
    jumps: tuple[Tensor, ...] = ()
    divergences: int = 0

    @property
    def status(self) -> Status:
        return Status("warm-up", None, f"transition {self.count}, step {self.tuning.step_size:.2g}")


def begin(
    density: Density, points: Tensor, peaks: list[Peak], plan: Plan, acceptance: float
) -> Warmup:
    metric, step_size = Metric.diagonal(torch.ones_like(points[0])), 0.1 * density.size**-0.25
    if peaks:
        metric, step_size = Metric.of(peaks[0].gaussian, plan.metric), 10 * step_size
    tuning = Tuning(metric, step_size, min(3, plan.max_steps))
    return Warmup(Chains(points, *density.gradient(points)), tuning, acceptance, window=5)


def step(density: Density, plan: Plan, state: Warmup, key: Key) -> Warmup:
    origin = state.chains.points
    jumps: list[Tensor] = []
    watch = _watching(origin, jumps) if _compares(plan, state) else None
    generator = key.generator(origin.device)
    moved = plan.transition(density, state.chains, state.tuning, generator, watch)
    step_size = state.tuning.step_size * _step_factor(float(moved.accuracy.mean()), state)
    state = replace(
        state,
        chains=moved.chains,
        tuning=state.tuning._replace(step_size=step_size),
        count=state.count + 1,
        history=(*state.history, moved.chains),
        jumps=state.jumps + ((_at_each_share(jumps, state.tuning.step_size),) if jumps else ()),
        divergences=state.divergences + int(moved.diverged.sum()),
    )
    length = len(state.history)
    if state.settling:
        state = replace(state, done=length == state.window)
    elif length == state.window or (length % _LOOK_EVERY == 0 and _mixed(state)):
        state = _close_window(plan, state)
    return replace(state, tuning=state.tuning._replace(steps=_steps(plan, state)))


def _compares(plan: Plan, state: Warmup) -> bool:
    """Whether the next path runs on past the best length, to compare. Not all do, as it costs."""
    return plan.tunes_length and not state.settling and len(state.history) % 2 == 0


def _watching(origin: Tensor, jumps: list[Tensor]) -> Callable[[Tensor, Tensor], None]:
    """Notes after each step the mean squared jump of each variable, and of its size.

    They are scaled so that an independent draw would give 1.
    """
    standard = scale_of(origin)
    before = standard(origin)

    def watch(points: Tensor, acceptance: Tensor) -> None:
        now, weights = standard(points).nan_to_num(0.0), acceptance / len(points)
        moves = weights @ (now - before).square() / 2
        jumps.append(torch.cat([moves, weights @ (now.abs() - before.abs()).square() / 0.727]))

    return watch


def _step_factor(accuracy: float, state: Warmup) -> float:
    if accuracy < 0.1:
        return 0.25
    # The rejection rate grows about as the square of the step.
    ratio = (1 - state.target_acceptance) / max(1 - accuracy, 1e-3)
    return float(min(ratio ** (0.5 / math.sqrt(1 + len(state.history))), 2.0))


def _steps(plan: Plan, state: Warmup) -> int:
    # Early on the metric is poor, and learning it is cheaper than crossing the posterior with it.
    limit = plan.max_steps if state.settling else min(plan.max_steps, 7 + state.count)
    if not plan.tunes_length:
        return limit
    duration = state.duration * (_SHARES[-1] if _compares(plan, state) else 1)
    return min(max(2, round(duration / state.tuning.step_size)), limit)


def _at_each_share(jumps: list[Tensor], step_size: float) -> Tensor:
    counts = [max(1, round(share / _SHARES[-1] * len(jumps))) for share in _SHARES]
    steps = jumps[0].new_tensor(counts)[:, None]
    return torch.cat([steps, steps * step_size, torch.stack([jumps[n - 1] for n in counts])], 1)


def _best_duration(jumps: tuple[Tensor, ...]) -> float:
    table = torch.stack(jumps).mean(0)
    slowest = table[:, 2:].amin(1).clamp(max=1.0)
    efficiency = slowest / (2 - slowest) / table[:, 0]
    # Of durations that are about as good as the best, the longest explores the furthest.
    return float(table[torch.nonzero(efficiency >= 0.85 * efficiency.max())[-1, 0], 1])


def _mixed(state: Warmup) -> bool:
    """Whether the chains have forgotten where they were within the window so far."""
    if len(state.history) < _TELLING_WINDOW:
        return False
    points = torch.stack([chains.points for chains in state.history])
    log_density = torch.stack([chains.log_density for chains in state.history])
    trapped, _ = trapped_chains(points, log_density)
    features = torch.cat([points, log_density[..., None]], -1)[:, ~trapped]
    r_hat = split_r_hat(features.transpose(0, 1)).max()
    return bool(r_hat < MIXED_R_HAT + 1 / len(points) and trapped.double().mean() < FEW_CHAINS)


def _close_window(plan: Plan, state: Warmup) -> Warmup:
    points, log_density, gradients = (torch.stack(x) for x in zip(*state.history, strict=True))
    trapped, sources = trapped_chains(points, log_density)
    recent = slice(len(points) // 3, None)
    samples = (x[recent, ~trapped].flatten(0, 1) for x in (points, gradients))
    metric = Metric.estimate(*samples, kind=plan.metric) or state.tuning.metric

    jumps, mixed = state.jumps[len(state.jumps) // 3 :], _mixed(state)
    duration = _best_duration(jumps) if jumps else state.duration
    window = min(2 * state.window, plan.max_transitions - state.count - _SETTLING)
    settling, acceptance = mixed or window < state.window, state.target_acceptance
    # Divergences that outlast the first window call for a smaller step, and at the end for another.
    if len(points) >= _TELLING_WINDOW and state.divergences > 0.002 * log_density.numel():
        again = settling and acceptance >= _CAUTIOUS[0]
        acceptance = max(acceptance, _CAUTIOUS[again])
    return replace(
        state,
        chains=Chains(*(part[sources] for part in state.chains)),
        tuning=state.tuning._replace(metric=metric),
        target_acceptance=acceptance,
        duration=max(duration, _QUARTER_TURN),
        window=_SETTLING if settling else window,
        mixed=mixed,
        mixing_time=len(points) // 2,
        settling=settling,
        history=(),
        jumps=(),
        divergences=0,
    )
