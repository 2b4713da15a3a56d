"""A global search for the posterior's peaks, from which chains and guides start.

The best of many prior draws climb together by damped Newton steps. Each step is two wide calls
of the model: one for the Hessians, by differences of gradients, and one for the trial steps.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.inference import newton
from mizzle.inference.weighting import Gaussian
from mizzle.program.checks import check_gradient, valid_prior_draws
from mizzle.program.density import Density

# Past this many unknowns Hessians cost more than they save, and engines start from prior draws.
MAX_NEWTON_SIZE = 512
# Peaks with less than this share of the largest one's mass are left out.
_NEGLIGIBLE_MASS = 0.01
_MAX_PEAKS = 16
# With more unknowns than this, no number of prior draws would land in a narrow basin.
_LARGEST_SCREENED = 64


@dataclass(frozen=True)
class Peak:
    """A local maximum and the Gaussian that matches its curvature."""

    point: Tensor
    # Any square root of the covariance: point + factor @ noise is a draw.
    factor: Tensor
    log_density: float
    log_mass: float
    reached: bool
    # Whether the climb was cut short on its way up.
    rising: bool
    # Of the climbers that began at the best prior draws, those that ended here.
    share: float

    @property
    def gaussian(self) -> Gaussian:
        return Gaussian(self.point, self.factor)


@dataclass(frozen=True)
class Start:
    # Prior draws for which the model works, best first.
    draws: Tensor
    # Largest first. None are kept where a Gaussian is a poor guide, as in the neck of a funnel.
    peaks: list[Peak]


@dataclass(frozen=True)
class _Climb:
    points: Tensor
    log_density: Tensor
    factors: Tensor
    climbing: Tensor
    # A step that gains less log density than this ends a climb.
    tolerance: float
    max_steps: int
    steps: int
    # For each climber, the density's width along each coordinate with the others held.
    widths: Tensor
    # Whether each has stopped at a peak, and not for another reason.
    reached: Tensor

    @property
    def done(self) -> bool:
        return self.steps >= self.max_steps or not self.climbing.any()

    @property
    def status(self) -> Status:
        return Status("search", None, f"log density {float(self.log_density.max()):.1f}")


def best_draws(density: Density, key: Key, at_least: int = 4, *, gradient: bool = True) -> Tensor:
    """Prior draws for which the model works, best first. With `gradient`, checks it there."""
    count = max(at_least, min(2048 if density.batched else 256, 2**22 // density.size))
    draws, prior, likelihood, _ = valid_prior_draws(
        density, count, key.child("pilot"), at_least=at_least
    )
    draws = draws[(prior + likelihood).argsort(descending=True)]
    if gradient:
        check_gradient(density, draws, key)
    return draws


def find_start(density: Density, key: Key, progress: Progress, at_least: int = 4) -> Start:
    draws = best_draws(density, key, at_least)
    if density.size > MAX_NEWTON_SIZE:
        return Start(draws, [])
    found = climb(density, draws, key, progress)
    # An unfinished climb is still a better start than a prior draw, unless it is down a funnel.
    peaks = [peak for peak in found if peak.reached or (peak.rising and not density.nested)]
    return Start(draws, [p for p in weighty(peaks) if _is_roughly_gaussian(density, p, key)])


def climb(
    density: Density,
    draws: Tensor,
    key: Key,
    progress: Progress,
    tolerance: float = 0.02,
    max_steps: int = 50,
) -> list[Peak]:
    """The distinct peaks that some of `draws`, which are best first, lead to. Largest first."""
    density, size = density.uncounted(), density.size
    points = draws[: max(2, min(24, 384 // (size + 1))) if density.batched else 4]
    leaders = len(points)
    if density.executor.cheap and size <= _LARGEST_SCREENED:
        points = torch.cat([points, _outlying_starts(density, key, len(points))])
    log_density = density.log_density(points)
    points, log_density = points[log_density.isfinite()], log_density[log_density.isfinite()]
    factors = torch.eye(size, **density.placement.options).expand(len(points), size, size)
    climbing = torch.ones(len(points), dtype=torch.bool, device=points.device)
    widths = torch.ones_like(points)
    state = _Climb(
        points, log_density, factors, climbing, tolerance, max_steps, 0, widths, ~climbing
    )
    return _distinct_peaks(drive(partial(_step, density), state, key, progress), leaders)


def _outlying_starts(density: Density, key: Key, count: int) -> Tensor:
    """Starts for narrow peaks. The best prior draws all lie on the broadest hill, and miss them.

    Many more draws take one step up their slope. Those that get highest, those whose slope curves
    most sharply, and some at random go on.
    """
    # A basin's share of the prior shrinks with each unknown.
    draws = min(2 ** min(8 + density.size, 14), 2**19 // density.size)
    points = density.draw_prior(draws, key.child("outlying"))
    _, slope = density.gradient(points)
    steepness, step = slope.norm(dim=1, keepdim=True), torch.finfo(points.dtype).eps ** 0.4
    uphill = slope / steepness
    curvature = ((slope - density.gradient(points + step * uphill)[1]) * uphill).sum(
        1, keepdim=True
    ) / step
    points = points + uphill * (steepness / curvature.abs()).clamp(max=20.0)
    heights = density.log_density(points)
    sharpness = torch.where(heights > heights.median(), curvature[:, 0].nan_to_num(0.0), 0.0)
    return torch.cat(
        [points[heights.topk(count).indices], points[sharpness.topk(count).indices], points[:count]]
    )


def _step(density: Density, state: _Climb, _: Key) -> _Climb:
    active = torch.nonzero(state.climbing)[:, 0]
    points = state.points[active]
    gradient, curvature = newton.derivatives(density, points, state.widths[active])
    widths, factors = newton.gaussian_shape(curvature)
    trials = points[:, None] + newton.trial_steps(density, gradient, curvature, factors)
    best, choice = density.log_density(trials.flatten(0, 1)).view(len(points), -1).max(1)
    gain = best - state.log_density[active]
    chosen = trials[torch.arange(len(points), device=points.device), choice]

    log_density = state.log_density.index_copy(0, active, best.maximum(state.log_density[active]))
    # A climber stops at its peak, or when it has slowed too much ever to near the best peak so far.
    margin, record = 10 + density.size, torch.where(state.reached, log_density, -math.inf).max()
    hopeful = best + gain * (state.max_steps - state.steps) > record - margin
    # In the neck of a funnel, a climb ends only because the digits run out.
    resolved = (widths > 10 * newton.resolution(density, points)).all(1)
    rising = gain > state.tolerance
    climbing = rising & resolved & (hopeful | (gain > margin))
    return replace(
        state,
        points=state.points.index_copy(0, active, torch.where(gain[:, None] > 0, chosen, points)),
        log_density=log_density,
        factors=state.factors.index_copy(0, active, factors),
        widths=state.widths.index_copy(0, active, widths),
        reached=state.reached.index_copy(0, active, resolved & ~rising),
        climbing=state.climbing.index_copy(0, active, climbing),
        steps=state.steps + 1,
    )


def _distinct_peaks(state: _Climb, leaders: int) -> list[Peak]:
    log_mass = state.log_density + torch.linalg.slogdet(state.factors).logabsdet
    peaks: list[Peak] = []
    left = torch.ones_like(state.reached)
    for index in state.log_density.argsort(descending=True).tolist():
        if left[index] and (state.reached[index] or not peaks):
            point, factor = state.points[index], state.factors[index]
            near = torch.linalg.solve_ex(factor, (state.points - point).T).result.norm(dim=0) < 3
            height, mass = float(state.log_density[index]), float(log_mass[index])
            share = float(near[:leaders].double().mean())
            ended = bool(state.reached[index]), bool(state.climbing[index])
            peaks.append(Peak(point, factor, height, mass, *ended, share))
            left &= ~near
    return sorted(peaks, key=lambda peak: -peak.log_mass)


def weighty(peaks: list[Peak]) -> list[Peak]:
    """Those of `peaks`, which are largest first, that hold enough of the mass to matter."""
    least = math.log(_NEGLIGIBLE_MASS)
    return [peak for peak in peaks[:_MAX_PEAKS] if peak.log_mass - peaks[0].log_mass > least]


def _is_roughly_gaussian(density: Density, peak: Peak, key: Key) -> bool:
    noise = peak.gaussian.noise(64, key.child("peak check").generator(peak.point.device))
    noise[0] = 0
    log_density = density.log_density(peak.gaussian.place(noise)[0])
    falls = (log_density[0] - log_density[1:])[log_density[1:].isfinite()]
    # For a Gaussian the mean fall is half the number of unknowns.
    return len(falls) > 0 and bool(falls.quantile(0.8) < 10 + 5 * density.size)


def starting_points(density: Density, start: Start, count: int, key: Key) -> Tensor:
    """Points shared out over all the peaks, so that R-hat shows it if chains never meet."""
    indices = torch.arange(count, device=start.draws.device)
    if not start.peaks:
        return start.draws[indices % len(start.draws)]
    peaks = [start.peaks[index % len(start.peaks)] for index in range(count)]
    generator = key.generator(indices.device)
    noise = torch.randn(count, density.size, generator=generator, **density.placement.options)
    centres = torch.stack([peak.point for peak in peaks])
    offsets = torch.stack([peak.factor @ row for peak, row in zip(peaks, noise, strict=True)])
    # Each takes the widest offset that has not fallen far below its peak.
    trials = centres + centres.new_tensor([1.0, 0.5, 0.1, 0.0])[:, None, None] * offsets
    heights = density.log_density(trials.flatten(0, 1)).view(4, count)
    return trials[(heights >= heights[-1] - 5 - density.size).int().argmax(0), indices]


def missed_peaks(others: int) -> list[str]:
    """The problem, if any, with an approximation that covers one peak and leaves `others`."""
    message = f"The search found {others + 1} peaks, and the fit covers one. Use method='smc'."
    return [message] if others > 0 else []
