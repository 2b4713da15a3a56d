"""Draws from an approximate posterior: judging them, and correcting them by their weights."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mizzle.errors import ModelError
from mizzle.execution.batching import Rows
from mizzle.execution.random import Key
from mizzle.inference.diagnostics import MAX_PARETO_K, pareto_k, scale_of
from mizzle.inference.engine import Outcome
from mizzle.inference.hamiltonian import Chains, Tuning
from mizzle.inference.hmc import HMC
from mizzle.inference.metric import Metric
from mizzle.inference.weighting import Gaussian, systematic_resample, weight_ess
from mizzle.program.density import Density

_TOLERATED_FAILURES = 0.01
# What weighted draws must be worth, as a share of their number. Above the second share no chains
# are run from them, and above the third the weights could not move them far either.
_LEAST_WORTH, _GOOD_WORTH, _AMPLE_WORTH = 0.1, 0.75, 0.9
_OVERSAMPLING = 4
_FREEDOM = 1.5
# Besides noise, how far a centre may be off in deviations, and how far the log of a width.
_MOST_SHIFT, _MOST_STRETCH = 0.4, 0.17
_PROBES, _PROBE_TRANSITIONS, _PROBE_STEPS = 256, 8, 3
_ADVICE = "Use method='hmc' or 'smc'."


def gaussian_draws(
    density: Density, gaussian: Gaussian, count: int, key: Key
) -> tuple[Rows, Tensor]:
    """For `approximate_draws`."""
    points, log_gaussian = gaussian.draw(count, key.generator(gaussian.mean.device))
    return density.values(points, key), density.log_density(points) - log_gaussian


def fits_well(density: Density, gaussian: Gaussian, key: Key) -> bool:
    points, log_gaussian = gaussian.draw(_PROBES, key.child("fit").generator(gaussian.mean.device))
    return weight_ess(density.log_density(points) - log_gaussian) > _LEAST_WORTH * _PROBES


def approximate_draws(
    density: Density, draw: Callable[[int, Key], tuple[Rows, Tensor]], draws: int, key: Key
) -> Outcome:
    """Draws straight from an approximation, judged by their weights.

    `draw` gives the sites and the log of posterior over approximation.
    """
    values, log_weights = draw(draws, key.child("draws"))
    share, problems = float(log_weights.isfinite().double().mean()), []
    if share < 0.1:
        raise ModelError("The model fails for most draws of the approximation. Use method='smc'.")
    if share < 1:
        values, log_weights = draw(math.ceil(1.2 * draws / share) + 100, key.child("more draws"))
        kept = torch.nonzero(log_weights.isfinite())[:draws, 0]
        values, log_weights = {name: v[kept] for name, v in values.items()}, log_weights[kept]
    if share < 1 - _TOLERATED_FAILURES:
        problems.append(
            f"The model fails for {1 - share:.0%} of the approximation's draws, which biases it. "
            "Give a guide the posterior's support, or use method='smc'."
        )
    shape, worth = pareto_k(log_weights), weight_ess(log_weights) / len(log_weights)
    if shape > MAX_PARETO_K:
        problems.append(
            f"Pareto k is {shape:.2f}, above {MAX_PARETO_K}: the approximation misses part of the "
            f"posterior, and its intervals are probably too narrow. {_ADVICE}"
        )
    elif worth < _LEAST_WORTH:
        problems.append(
            f"Weighed against the posterior, the draws are worth only {worth:.1%} of their number, "
            f"so the approximation is far from it. {_ADVICE}"
        )
    elif worth < _AMPLE_WORTH:
        points = density.locate(values)
        generator = key.child("weighing").generator(points.device)
        chosen = systematic_resample(log_weights.softmax(0)[None], len(points), generator)[0]
        how = "Weighed against the posterior"
        problems += _departure(density, points, points[chosen], worth * len(points), how)
    diagnostics = {"pareto_k": shape, "elbo": float(log_weights.mean()), "worth": worth}
    return Outcome(
        values, (1, len(log_weights)), {"log_weight": log_weights}, diagnostics, problems
    )


def probed(density: Density, outcome: Outcome, key: Key) -> list[str]:
    """The problem, if chains that start at the draws drift. From the posterior they would not.

    Weights see only where the draws go. Chains also find their way into the neck of a funnel.
    """
    if outcome.problems or outcome.diagnostics["worth"] >= _GOOD_WORTH:
        return []
    density, generator = density.uncounted(), key.child("probe").generator(density.placement.device)
    before = density.locate(outcome.values)
    before = before[before.isfinite().all(1)]
    points = before[: _PROBES if density.batched else _PROBES // 4]
    if len(points) < _PROBES // 8:
        return []
    chains, visited = Chains(points, *density.gradient(points)), []
    metric = Metric.estimate(points, chains.gradient, kind="auto") or Metric.diagonal(points.std(0))
    step_size = density.size**-0.25
    for _ in range(_PROBE_TRANSITIONS):
        moved = HMC.transition(density, chains, Tuning(metric, step_size, _PROBE_STEPS), generator)
        chains, step_size = moved.chains, step_size * math.exp(float(moved.accuracy.mean()) - 0.8)
        visited.append(chains.points)
    after = torch.cat(visited[len(visited) // 2 :])
    return _departure(density, before, after, 2 * len(points), "Moved by a few steps of HMC")


def _departure(density: Density, before: Tensor, after: Tensor, ess: float, how: str) -> list[str]:
    """The problem, if `after` differs much. It is nearer the posterior, and worth `ess` draws."""
    standard = scale_of(after)
    before, after = standard(before), standard(after)
    shift = (after.mean(0) - before.mean(0)) / after.std(0)
    stretch = torch.log(after.std(0) / before.std(0))
    excess = torch.maximum(
        shift.abs() / (_MOST_SHIFT + 3 / ess**0.5), stretch.abs() / (_MOST_STRETCH + 2 / ess**0.5)
    ).nan_to_num(0.0)
    if excess[worst := int(excess.argmax())] <= 1:
        return []
    return [
        f"{how}, the draws of {density.layout.name_of(worst)!r} shift by {abs(shift[worst]):.1f} "
        f"deviations and become {stretch[worst].exp():.2f} times as wide, so the approximation is "
        f"wrong there. {_ADVICE}"
    ]


def reweighted(density: Density, gaussian: Gaussian, draws: int, key: Key) -> Outcome | None:
    """Posterior draws by importance resampling from a widened `gaussian`, if the weights allow.

    A third of the proposals are Gaussian. The rest have Student-t tails, either in all directions
    at once or in each by itself, so that tails which the Gaussian lacks are still reached.
    """
    third, size = _OVERSAMPLING * draws // 3, density.size
    count, generator = 3 * third, key.child("reweighting").generator(gaussian.mean.device)
    noise = gaussian.noise(count, generator)
    for part, width in ((noise[:third], 1), (noise[third : 2 * third], size)):
        shapes = noise.new_full((third, width), _FREEDOM / 2)
        part *= torch.rsqrt(torch._standard_gamma(shapes, generator=generator) / shapes)
    points, log_peak = gaussian.place(noise)[0], gaussian.place(0 * noise[:1])[1]
    squares = noise.square()
    parts = [_log_t(squares.sum(1), size), _log_t(squares, 1).sum(1), -squares.sum(1) / 2]
    log_joint = density.log_density(points)
    log_weights = log_joint - (log_peak + torch.stack(parts).logsumexp(0) - math.log(3))
    shape, ess = pareto_k(log_weights), weight_ess(log_weights)
    if not (shape <= MAX_PARETO_K and ess >= _LEAST_WORTH * count):
        return None
    chosen = systematic_resample(log_weights.softmax(0)[None], draws, generator)[0]
    diagnostics = {"pareto_k": shape, "ess": min(ess, draws), "reweighted": 1}
    return Outcome(
        density.values(points[chosen], key), (1, draws), {"lp": log_joint[chosen]}, diagnostics
    )


def _log_t(squares: Tensor, size: int) -> Tensor:
    """The Student-t log density, less that of a standard Gaussian at its peak."""
    constant = (
        math.lgamma((_FREEDOM + size) / 2)
        - math.lgamma(_FREEDOM / 2)
        - size / 2 * math.log(_FREEDOM / 2)
    )
    return constant - (_FREEDOM + size) / 2 * torch.log1p(squares / _FREEDOM)
