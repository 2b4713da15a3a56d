"""Gaussian processes conditioned on runs, exactly or through inducing points.

Both come to the same form. With k the covariances of a new point with the anchors,

    mean = k . weights        variance = prior variance - |root @ k|^2
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.emulators.blocks import in_cache, spread_rows
from mizzle.emulators.covariance import Covariance
from mizzle.emulators.learning import ABSENT
from mizzle.errors import DataError
from mizzle.execution.linalg import log_diagonal
from mizzle.execution.workers import Workers

_STRIPS = 3


class LeftOut(NamedTuple):
    """Each of the runs `rows` as the others predict it, by output and run, noise included."""

    rows: Tensor
    residual: Tensor
    variance: Tensor


@dataclass(frozen=True)
class Posterior:
    covariance: Covariance
    anchors: Tensor  # anchor, input
    weights: Tensor  # output, anchor, 1
    root: Tensor  # output, anchor, anchor; lower triangular

    def __getitem__(self, outputs: slice | Tensor) -> "Posterior":
        parts = self.covariance[outputs], self.anchors, self.weights[outputs], self.root[outputs]
        return Posterior(*parts)

    def marginals(self, points: Tensor, *, spread: bool = True) -> tuple[Tensor, Tensor]:
        """Means and variances by output and point. Without `spread`, the prior's variances."""
        cross = self.covariance(points, self.anchors)
        variance, count = self.covariance.diagonal(points), len(self.anchors)
        # Strips skip a third of the work, in the triangle's zeros.
        width = math.ceil(count / _STRIPS) if count > 128 else count
        for start in range(0, count if spread else 0, width):
            stop = start + width
            strip = cross[..., :stop] @ self.root[:, start:stop, :stop].mT
            variance = variance - torch.linalg.vector_norm(strip, dim=-1).square()
        return (cross @ self.weights)[..., 0], variance.clamp(min=0)

    def between(self, left: Tensor, right: Tensor) -> Tensor:
        """The covariance of the function at `left` with that at `right`, for each output."""
        a, b = (self.covariance(points, self.anchors) @ self.root.mT for points in (left, right))
        return self.covariance(left, right) - a @ b.mT


def condition(
    covariance: Covariance,
    points: Tensor,
    targets: Tensor,
    noise: Tensor,
    inducing: int,
    workers: Workers,
) -> tuple[Posterior, LeftOut, Tensor]:
    """Also the log marginal likelihoods. `targets` and `noise` are by output and run."""
    rows = spread_rows(len(points), inducing, points.device)
    method = _exactly if len(rows) == len(points) else _through_anchors
    root = points.new_empty(len(covariance), len(rows), len(rows))
    checked = spread_rows(len(points), 2 * inducing, points.device)
    blocks, parts = in_cache(len(covariance), len(rows) ** 2, points.device), []
    data = ((covariance[b], points, targets[b, :, None], noise[b], rows, checked) for b in blocks)
    for block, found in zip(blocks, workers.map(lambda item: method(*item), data), strict=True):
        root[block] = found[0]
        parts.append(found[1:])
    weights, residual, variance, likelihood = (torch.cat(p) for p in zip(*parts, strict=True))
    absent = noise >= ABSENT
    likelihood += 0.5 * (noise.log() + math.log(2 * math.pi)).where(absent, 0.0).sum(1)
    likelihood -= 0.5 * len(points) * math.log(2 * math.pi)
    left_out = LeftOut(checked, residual.masked_fill(absent[:, checked], math.nan), variance)
    return Posterior(covariance, points[rows], weights, root), left_out, likelihood


def factorise(matrix: Tensor) -> Tensor:
    """Cholesky factors, with no more added to a diagonal than rounding makes necessary."""
    size = matrix.diagonal(0, -2, -1).median(-1, keepdim=True).values
    for power in range(-13, -3):
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed.any():
            return factor  # type: ignore[no-any-return]
        matrix.diagonal(0, -2, -1).add_((failed[..., None] != 0) * size * 10.0**power)
    raise DataError("The runs' covariance cannot be factored. Check the kernel and the noise.")


def _inverse(factor: Tensor) -> Tensor:
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    return torch.linalg.solve_triangular(factor, identity, upper=False)  # type: ignore[no-any-return]


def _exactly(
    covariance: Covariance, points: Tensor, targets: Tensor, noise: Tensor, *_: Tensor
) -> tuple[Tensor, ...]:
    matrix = covariance(points, points)
    matrix.diagonal(0, 1, 2).add_(noise)
    factor = factorise(matrix)
    root, weights = _inverse(factor), torch.cholesky_solve(targets, factor)
    variance = 1 / root.square().sum(1)
    likelihood = -0.5 * (weights * targets).sum((1, 2)) - log_diagonal(factor)
    return root, weights, weights[..., 0] * variance, variance, likelihood


def _through_anchors(
    covariance: Covariance,
    points: Tensor,
    targets: Tensor,
    noise: Tensor,
    rows: Tensor,
    checked: Tensor,
) -> tuple[Tensor, ...]:
    """Regression on the anchors' kernel functions. What they cannot express counts as noise."""
    anchors = points[rows]
    matrix = covariance(anchors, anchors)
    matrix.diagonal(0, 1, 2).mul_(1 + 1e-11)
    factor = factorise(matrix)

    def features(some: Tensor) -> Tensor:
        parts = in_cache(len(some), len(covariance) * len(anchors), points.device)
        cross = torch.cat([covariance(some[part], anchors) for part in parts], 1)
        return torch.linalg.solve_triangular(factor, cross.mT, upper=False)  # type: ignore[no-any-return]

    sample = features(points[checked])
    unexplained = (covariance.diagonal(points[checked]) - sample.square().sum(1)).clamp(min=0)
    floor = 1e-11 * covariance.variances.sum(1, keepdim=True)
    scale = (noise + unexplained.mean(1, keepdim=True) + floor).rsqrt()
    gram, pulled = torch.zeros_like(matrix), torch.zeros_like(matrix[..., :1])
    half = len(anchors) // 2
    for part in torch.arange(len(points), device=points.device).split(2048):
        scaled = features(points[part]).mul_(scale[:, None, part])
        # Only the lower triangle is read.
        gram[:, :half, :half] += scaled[:, :half] @ scaled[:, :half].mT
        gram[:, half:] += scaled[:, half:] @ scaled.mT
        pulled += scaled @ (targets[:, part] * scale[:, part, None])
    gram.diagonal(0, 1, 2).add_(1)
    inner = factorise(gram.tril() + gram.tril(-1).mT)
    coefficients = torch.cholesky_solve(pulled, inner)

    learned = -torch.cholesky_inverse(inner)
    learned.diagonal(0, 1, 2).add_(1)
    lower = factorise(learned.flip(1, 2)).flip(1, 2).mT
    root = torch.linalg.solve_triangular(factor, lower, upper=False, left=False)
    weights = torch.linalg.solve_triangular(factor.mT, coefficients, upper=True)

    doubt = torch.linalg.solve_triangular(inner, sample, upper=False).square().sum(1)
    kept = (1 - doubt * scale[:, checked].square()).clamp(min=1e-6)
    residual = (targets[:, checked] - sample.mT @ coefficients)[..., 0] / kept
    variance = doubt / kept + unexplained + noise[:, checked]
    misfit = (targets[..., 0] * scale).square().sum(1) - (pulled * coefficients).sum((1, 2))
    likelihood = scale.log().sum(1) - 0.5 * misfit - log_diagonal(inner)
    return root, weights, residual, variance, likelihood
