"""The marginal likelihood of a batch of Gaussian processes, with closed-form derivatives.

Its curvature is the average information of Gilmour, Thompson and Cullis (1995),
(dK a)' inverse(K) (dK a) / 2 with a = inverse(K) y, which costs little more than the gradient.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.emulators import warping
from mizzle.emulators.covariance import Covariance, total
from mizzle.emulators.kernels import Kernel
from mizzle.execution.linalg import log_diagonal

# Relative to the kernel's variance. It keeps repeated rows and very smooth fits factorable.
JITTER = 1e-10

_MOST_PROBES = 3


class Evaluation(NamedTuple):
    loss: Tensor  # batch
    gradient: Tensor  # batch, hyperparameter
    curvature: Tensor  # batch, hyperparameter, hyperparameter
    inverse: Tensor  # batch, run, run


@dataclass(frozen=True)
class Marginal:
    """Minus the log marginal likelihood, as a function of rows of hyperparameters.

    A row holds the logs of the length scales, of the terms' variances and of the noise variance.
    With `shared`, the inputs' bends follow, and each column of `targets` has its best amplitude.
    """

    kernel: Kernel
    mean: str
    seen: Tensor  # leaf, input
    points: Tensor  # run, input; in the unit cube if `shared`, and otherwise already warped
    targets: Tensor  # batch, run, column
    known_noise: Tensor  # batch, run
    learns_noise: bool = True
    shared: bool = False

    def __getitem__(self, rows: Tensor | slice) -> "Marginal":
        return replace(self, targets=self.targets[rows], known_noise=self.known_noise[rows])

    def split(self, theta: Tensor) -> tuple[Tensor, ...]:
        sizes = [self.seen.numel(), len(self.kernel.terms), 1]
        return tuple(theta.split([*sizes, theta.shape[-1] - sum(sizes)], -1))

    def covariance(self, theta: Tensor) -> Covariance:
        lengths, variances, *_ = self.split(theta)
        rates = self.seen * lengths.neg().exp().unflatten(1, self.seen.shape)
        return Covariance(self.kernel, self.mean, rates, variances.exp())

    def noise(self, theta: Tensor) -> Tensor:
        return self.split(theta)[2].exp() * self.learns_noise

    def __call__(self, theta: Tensor) -> Evaluation:
        covariance, noise, bends = self.covariance(theta), self.noise(theta), self.split(theta)[3]
        points = warping.warp(self.points, bends[0]) - 0.5 if self.shared else self.points
        leaves, count = self.kernel.leaves, len(points)
        squares = [covariance.squares(points, points, index) for index in range(len(leaves))]
        correlations = [leaf.correlation(s) for leaf, s in zip(leaves, squares, strict=True)]
        terms = [covariance.term(i, correlations) for i in range(len(self.kernel.terms))]
        for term in terms:
            term.diagonal(0, 1, 2).mul_(1 + JITTER)
        matrix = total(terms) + covariance.trend(points, points)
        matrix.diagonal(0, 1, 2).add_(noise + self.known_noise)
        factor, failed = torch.linalg.cholesky_ex(matrix.mT)
        factor.diagonal(0, 1, 2).masked_fill_(failed[:, None] != 0, 1.0)
        inverse = torch.cholesky_inverse(factor).mT
        weights = torch.cholesky_solve(self.targets, factor)
        misfit, columns = (weights * self.targets).sum(1, keepdim=True), self.targets.shape[2]
        if self.shared:
            weights, misfit = weights * (count / misfit).sqrt(), count * misfit.log()
        loss = 0.5 * misfit.sum((1, 2)) + columns * log_diagonal(factor)

        # The gradient is sum(pull * dK) / 2. The curvature needs only a few mixtures of columns.
        pull = torch.baddbmm(inverse, weights, weights.mT, beta=columns, alpha=-1)
        probes = _mixtures(weights).permute(2, 0, 1)[..., None]  # probe, batch, run, 1
        slopes, changes, bend_slopes, bend_changes = [], [], [], []
        for index, leaf in enumerate(leaves):
            others = total(
                covariance.term(i, correlations, without=index)
                for i, term in enumerate(self.kernel.terms)
                if index in term
            )
            steepness = leaf.slope(squares[index], correlations[index]).mul_(others)
            scaled, weighted = covariance.scaled(points, index), pull * steepness
            push = 2 * (weighted.sum(2, keepdim=True) * scaled - weighted @ scaled)
            slopes.append(-(push * scaled).sum(1))
            changes.append(-_change(steepness, scaled, scaled, probes))
            if self.shared:
                tangent = covariance.scaled(warping.bend_derivative(self.points, bends[0]), index)
                bend_slopes.append((push * tangent).sum(1))
                bend_changes.append(_change(steepness, scaled, tangent, probes))
        for term in terms:
            slopes.append(0.5 * (pull.flatten(1)[:, None] @ term.flatten(1)[..., None])[:, 0])
            changes.append(term @ probes)
        slopes.append(0.5 * noise * pull.diagonal(0, 1, 2).sum(1, keepdim=True))
        changes.append(noise[..., None] * probes)
        if self.shared:
            if self.mean == "linear":
                bend_slopes.append(_trend_slope(covariance, pull, self.points, bends[0]))
            slopes.append(total(bend_slopes))
            changes.append(total(bend_changes))
        change = torch.cat(changes, -1)
        curvature = 0.5 * (change.mT @ (inverse @ change)).sum(0)
        if self.shared:
            # The part of a change that a new amplitude would undo costs nothing.
            along = (probes.mT @ change) / (probes.mT @ matrix @ probes).sqrt()
            curvature -= 0.5 * (along.mT @ along).sum(0)
        loss = torch.where(failed == 0, loss, math.inf).nan_to_num(math.inf, math.inf)
        return Evaluation(loss, torch.cat(slopes, 1), curvature, inverse)


def _trend_slope(covariance: Covariance, pull: Tensor, unit: Tensor, bends: Tensor) -> Tensor:
    pushed = pull @ (warping.warp(unit, bends) - 0.5)
    return covariance.slope_variance * (pushed * warping.bend_derivative(unit, bends)).sum(1)


def _mixtures(weights: Tensor) -> Tensor:
    """Sums of the columns with signs that look random, so that cross terms tend to cancel."""
    columns, most = weights.shape[2], _MOST_PROBES
    if columns <= most:
        return weights
    index = torch.arange(columns * most, dtype=weights.dtype, device=weights.device)
    return weights @ (index.square() + 1).sin().sign().view(columns, most) / math.sqrt(most)


def _change(steepness: Tensor, scaled: Tensor, tangent: Tensor, probes: Tensor) -> Tensor:
    """dK @ probe for each input, when that input's column of `scaled` moves along `tangent`."""
    size = scaled.shape[-1]
    parts = [scaled * tangent, scaled] + ([] if tangent is scaled else [tangent])
    sums = steepness @ torch.cat([*(probes * part for part in parts), probes], -1)
    both, first, *rest, plain = sums.split([size] * len(parts) + [1], -1)
    second = rest[0] if rest else first
    return torch.mul(parts[0] * plain - scaled * second - tangent * first + both, 2)
