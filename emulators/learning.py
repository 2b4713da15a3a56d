"""Choosing hyperparameters: first one set for all outputs, then each output's own near those.

Outputs of one simulator tend to respond to the same parameters. Sharing that knowledge is what
lets 45 length scales be learned from 200 runs.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mizzle.emulators import warping
from mizzle.emulators.blocks import in_cache, spread_rows
from mizzle.emulators.covariance import Covariance
from mizzle.emulators.marginal import JITTER, Marginal
from mizzle.emulators.newton import Peak, Prior, climb
from mizzle.emulators.options import MIN_RUNS, Options
from mizzle.emulators.output_warp import OutputWarp, best_predicting, likeliest_bends
from mizzle.emulators.tasks import Tasks

# The noise variance that stands for a missing value.
ABSENT = 1e14
# More runs than this sharpen the hyperparameters little, at a cost that grows as the cube.
_LEARNING_RUNS = 1000


@dataclass(frozen=True)
class Hyperparameters:
    input_bends: Tensor
    covariance: Covariance
    # Variances on the latent scale, on top of any that were given.
    noise: Tensor
    warp: OutputWarp
    # The share by which errors on new runs exceed those on left-out runs that shaped the fit.
    optimism: Tensor


def latent_noise(values: Tensor, deviations: Tensor | None, warp: OutputWarp) -> Tensor:
    """The known noise variance of each latent value, by output and run."""
    scale = warp.span * warp.spread
    known = torch.zeros_like(values) if deviations is None else (deviations / scale).square()
    return torch.where(values.isnan(), ABSENT, known).T


def learn(
    unit: Tensor,
    values: Tensor,
    deviations: Tensor | None,
    seen: Tensor,
    options: Options,
    tasks: Tasks,
) -> Hyperparameters:
    """`values` and the given `deviations` of their noise are by run and output."""
    rows = spread_rows(len(unit), _LEARNING_RUNS, unit.device)
    everything, unit, values = values, unit[rows], values[rows]
    bends_outputs = options.warp and deviations is None and options.mean != "zero"
    bend, tail = torch.zeros_like(values[0]), torch.ones_like(values[0])
    if bends_outputs:
        blocks = in_cache(len(bend), 8 * len(unit), unit.device)
        bend = torch.cat([likeliest_bends(values[:, block]) for block in blocks])

    def scaling() -> OutputWarp:
        warp = OutputWarp.of(everything, bend, tail)
        return warp.about_zero() if options.mean == "zero" else warp

    together, shared, independent = _fit_together(
        unit, scaling().forward(values), seen, options, tasks
    )
    lengths, variances, noise, input_bends = together.split(shared.theta)
    input_bends = input_bends[0]
    points = warping.warp(unit, input_bends) - 0.5
    matrix = together.covariance(shared.theta)(points, points)[0]
    matrix.diagonal().add_(noise.exp()[0] + JITTER * variances.exp().sum())

    amplitude = torch.zeros_like(bend)
    patterns, pattern_of = values.isfinite().T.unique(dim=0, return_inverse=True)
    for index, present in enumerate(patterns):
        if present.sum() < MIN_RUNS:
            bend[pattern_of == index] = 0
            continue
        precision = torch.cholesky_inverse(torch.linalg.cholesky(matrix[present][:, present]))
        columns = torch.nonzero(pattern_of == index)[:, 0]
        for block in in_cache(len(columns), 32 * len(unit), unit.device) if bends_outputs else ():
            chosen = columns[block]
            bend[chosen], tail[chosen] = best_predicting(values[present][:, chosen], precision)
        latent = scaling().forward(values)[present][:, columns]
        amplitude[columns] = (latent * (precision @ latent)).mean(0).clamp(min=1e-6).log()

    warp = scaling()
    known = latent_noise(values, None if deviations is None else deviations[rows], warp)
    targets = warp.forward(values).nan_to_num(0.0).T[..., None]
    apart = Marginal(options.kernel, options.mean, seen, points, targets, known, deviations is None)
    start = torch.cat([variances, noise], 1) + amplitude[:, None]
    start = torch.cat([lengths.expand(len(start), -1), start], 1)
    prior = _prior(apart, (lengths[0], 0.3, 2.0))
    blocks = in_cache(len(start), len(unit) ** 2, unit.device)
    peaks = tasks.gather("outputs", lambda b: climb(apart[b], prior, start[b]), blocks)
    theta, _, determined = (torch.cat(parts) for parts in zip(*peaks, strict=True))

    covariance = apart.covariance(theta)
    noise = apart.noise(theta)[:, 0] + JITTER * covariance.variances.sum(1)
    # As in Akaike's final prediction error, each number fitted to n runs flatters them by 1/n.
    optimism = 2 * (determined + shared.determined / independent) / everything.isfinite().sum(0)
    return Hyperparameters(input_bends, covariance, noise, warp, optimism)


def _prior(
    marginal: Marginal,
    lengths: tuple[Tensor, float, float],
    *others: tuple[Tensor, float, float],
) -> Prior:
    """Each part is a centre, a width and the degrees of freedom."""
    terms, like = len(marginal.kernel.terms), marginal.points
    variances = (like.new_full((terms,), -math.log(terms)), 1.5, 10.0)
    parts = [lengths, variances, (like.new_full((1,), -3.0), 2.0, 4.0), *others]
    return Prior(
        torch.cat([centre for centre, _, _ in parts]),
        torch.cat([torch.full_like(centre, width) for centre, width, _ in parts]),
        torch.cat([torch.full_like(centre, freedom) for centre, _, freedom in parts]),
    )


def _fit_together(
    unit: Tensor, latent: Tensor, seen: Tensor, options: Options, tasks: Tasks
) -> tuple[Marginal, Peak, Tensor]:
    """One kernel for the outputs that most runs have, and how many independent ones they are."""
    present = latent.isfinite()
    order = present.sum(0).argsort(descending=True, stable=True)
    common = present[:, order].cummin(1).values.sum(0)
    columns = order[common >= 0.7 * common[0]].sort().values
    rows = present[:, columns].all(1)
    targets = latent[rows][:, columns]
    directions = targets / targets.norm(dim=0).clamp(min=1e-30)
    independent = len(columns) ** 2 / (directions.T @ directions).square().sum().clamp(min=1)

    silent = torch.zeros_like(targets.T[:1])
    marginal = Marginal(
        options.kernel, options.mean, seen, unit[rows], targets[None], silent, shared=True
    )
    # Distances grow as the root of the number of inputs, so length scales should too.
    typical = 0.5 * seen.sum(1, keepdim=True).clamp(min=1).log().expand(seen.shape).flatten()
    least, greatest = (limit * options.warp for limit in warping.bend_limits(unit))
    bends = warping.evening_bends(unit).clamp(least, greatest)
    prior = _prior(marginal, (typical - 0.3, 1.5, 100.0), (bends, 1.0, 100.0))
    free = torch.full_like(prior.centre[: -len(bends)], math.inf)
    limits = torch.cat([-free, least]), torch.cat([free, greatest])
    # A smooth, noisy start finds most peaks, but takes ripples for noise. A rough one finds those.
    starts = []
    for shorter, log_noise in ((0.0, -2.5), (1.2, -6.0)):
        start = prior.centre[None].clone()
        lengths, _, noise, _ = marginal.split(start)
        # Leaves that start alike would stay alike.
        stagger = torch.arange(len(seen), device=unit.device).repeat_interleave(seen.shape[1])
        lengths.copy_(typical - shorter - 0.5 * stagger)
        noise.fill_(log_noise)
        starts.append(start)
    peaks = tasks.gather("shared fit", partial(climb, marginal, prior, limits=limits), starts)
    return marginal, min(peaks, key=lambda peak: float(peak.loss)), independent


def as_given(
    values: Tensor, spans: Tensor, seen: Tensor, lengths: Tensor, options: Options
) -> Hyperparameters:
    """The kernel's own numbers, which are in the data's units, on the scales that we work in."""
    none = torch.zeros_like(values[0])
    warp = OutputWarp.of(values, none)
    warp = warp.about_zero() if options.mean == "zero" else warp
    leaves = options.kernel.leaves
    variances = [math.prod(leaves[i].variance for i in term) for term in options.kernel.terms]
    covariance = Covariance(
        options.kernel,
        options.mean,
        (seen * spans / lengths).expand(len(none), -1, -1),
        values.new_tensor(variances) / (warp.span * warp.spread).square()[:, None],
    )
    return Hyperparameters(torch.zeros_like(spans), covariance, none, warp, none)
