"""Catching, before a fit, the faults of a model that would make it quietly wrong."""

import math

import torch
from torch import Tensor

from mizzle.errors import GradientError, ModelError
from mizzle.execution.batching import Rows
from mizzle.execution.random import Key
from mizzle.program.density import Density
from mizzle.program.run import Run
from mizzle.program.site import Site
from mizzle.program.tracing import run_once, total

_POINTS = 3
_MAX_ROUNDS = 16


def valid_prior_draws(
    density: Density, count: int, key: Key, *, at_least: int
) -> tuple[Tensor, Tensor, Tensor, float]:
    """Prior draws for which the model works, in rounds of `count` until there are `at_least`.

    Returns the points, their log priors and log likelihoods, and the share of draws that worked.
    """
    rounds: list[tuple[Tensor, ...]] = []
    found = 0
    while found < at_least and len(rounds) < _MAX_ROUNDS:
        points = density.draw_prior(count, key.child(len(rounds)))
        prior, likelihood = density.log_terms(points)
        valid = likelihood.isfinite()
        rounds.append((points[valid], prior[valid], likelihood[valid]))
        found += int(valid.sum())
    if not found:
        raise ModelError(
            f"The model fails for all of {count * len(rounds):,} draws from its prior. "
            f"{explain_failure(density, points[:64])}"
        )
    points, prior, likelihood = (torch.cat(parts) for parts in zip(*rounds, strict=True))
    _check_repeatable(density, points[:1])
    return points, prior, likelihood, found / (count * len(rounds))


def explain_failure(density: Density, points: Tensor) -> str:
    """Name the first of the sites that fail most often at `points`, and say why it does."""
    program = density.program
    names = program.names("latent", "observed", "factor")

    def scores(free: Rows) -> Rows:
        sites = program.run(free=free, generator=generator, score=True).sites
        return {
            name: total([sites[name].log_prob]) if name in sites else total([]) for name in names
        }

    free, generator = density.unpack(points), Key(0).generator(points.device)
    failed = {k: ~v.isfinite() for k, v in program.executor.map(scores, free, len(points)).items()}
    if not failed:
        return "Each raised an arithmetic error."
    name = max(failed, key=lambda name: int(failed[name].sum()))
    row = int(failed[name].int().argmax())
    run = Run(
        program.context, generator, free={k: v[row] for k, v in free.items()}, stop_after=name
    )
    return f"Site {name!r} {_reason(run_once(program.model, run).get(name, program.sites[name]))}."


def _reason(site: Site) -> str:
    distribution = site.distribution
    if distribution is None:
        return "has a log weight that is not finite"
    kind = type(distribution).__name__
    for name, value in distribution.parameters.items():
        if isinstance(value, Tensor) and value.isnan().any():
            return f"is given NaN as the {name} of its {kind}"
    for name, valid in distribution.parameter_checks():
        if not valid.all():
            return f"is given a {name} that {kind} does not allow"
    inside = distribution.support.check(site.value)
    if not (inside | site.value.isnan().reshape(*inside.shape, -1).any(-1)).all():
        return f"has a value outside the support of its {kind}, which is {distribution.support}"
    return f"has no finite density under its {kind}"


def _check_repeatable(density: Density, points: Tensor) -> None:
    first, second = density.log_density(points), density.log_density(points)
    # Sums on a GPU may differ in their last digits from call to call.
    if not torch.allclose(first, second, rtol=1e3 * torch.finfo(first.dtype).eps, atol=0):
        raise ModelError(
            "The model gave two densities for the same values. It probably draws random numbers "
            "of its own, from torch or NumPy: make each such draw an mz.sample site."
        )


def check_gradient(density: Density, points: Tensor, key: Key) -> None:
    """Compare each site's gradient with finite differences along a random direction."""
    points = points[:_POINTS]
    try:
        log_density, gradient, slopes = density.gradient_with_params(points, {})
    except RuntimeError as cause:
        raise GradientError(
            f"torch cannot differentiate the model: {str(cause).split('. ')[0]}. Write x = x + y "
            "for any x += y on a value that is used again, or use method='smc'."
        ) from cause
    if not log_density.isfinite().any():
        name = max(
            slopes, key=lambda name: float(slopes[name].abs().max().nan_to_num(math.inf, math.inf))
        )
        raise GradientError(
            f"The gradient with respect to site {name!r} is not finite, though the density is. "
            "Bring in arrays that hold NaN with mz.data. Look for a sqrt, log or division at zero, "
            "even in the unused branch of a torch.where. Or use method='smc', which needs no "
            "gradient."
        )
    usable = log_density.isfinite()
    points, log_density, gradient = points[usable], log_density[usable], gradient[usable]

    sizes = torch.tensor(density.layout.sizes, device=points.device)
    # Past a few dozen sites they share directions, which bounds the cost.
    group = torch.repeat_interleave(sizes) % 32
    member = group == torch.arange(min(len(sizes), 32), device=points.device)[:, None]
    generator = key.child("gradient check").generator(points.device)
    noise = torch.randn(points.shape, generator=generator, **density.placement.options)
    directions = member[:, None] * noise.sign()

    precision = torch.finfo(points.dtype).eps
    steps = points.new_tensor([precision**0.2, precision**0.35, precision**0.5])
    moves = steps[:, None, None, None] * directions
    probes = torch.stack([points + moves, points - moves])
    ahead, behind = density.log_density(probes.flatten(0, -2)).view(probes.shape[:-1])
    differences = (ahead - behind) / (2 * steps[:, None, None])
    typical = (directions * gradient).square().sum(-1).sqrt()
    rounding = 30 * precision * (log_density.abs() + 1) / steps[:, None, None]
    error = (differences - (directions * gradient).sum(-1)).abs()
    too_large = error.isfinite() & (error > 3 * precision**0.25 * typical + rounding)
    # A kink or a curve spoils some steps and points. A wrong gradient spoils all but the
    # shortest step, where rounding may hide it, and does not get better there.
    shrinks = error[2] < 0.1 * error[1]
    wrong = (too_large[0] & too_large[1] & ~shrinks).all(1)
    if wrong.any():
        name = list(density.layout.shapes)[int(wrong.int().argmax())]
        raise GradientError(
            f"The gradient with respect to site {name!r} disagrees with finite differences. "
            "Remove any .detach(), .data or torch.no_grad() between that site and the data. If the "
            "model is chaotic or not smooth, use method='smc', which needs no gradient."
        )
