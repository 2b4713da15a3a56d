"""Damped Newton steps for many points at once, with Hessians by differences of gradients."""

import torch
from torch import Tensor

from mizzle.program.density import Density

_LENGTHS = (3.0, 1.0, 0.5, 0.2)
_TRUST_RADII = (3.0, 1.0, 0.3, 0.1, 1e-2, 1e-3, 1e-5)
# Where the surface is flat or curves the wrong way, ten times the prior's scale sets the width.
_LEAST_CURVATURE = 1e-2


def resolution(density: Density, points: Tensor) -> Tensor:
    """The least change in each coordinate that rounding leaves fairly exact."""
    size = points.abs() + (density.centre / density.spread).abs()
    return size.mul(torch.finfo(points.dtype).eps ** 0.85)


def derivatives(density: Density, points: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient and minus the Hessian at each point, where the density has about `widths`."""
    (count, size), precision = points.shape, torch.finfo(points.dtype).eps
    steps = (precision**0.25 * widths).clamp(max=precision**0.45)
    steps = steps.maximum(resolution(density, points))[..., None]
    offsets = steps.mT * torch.eye(size + 1, size, **density.placement.options)
    log_density, gradients = density.gradient((points[:, None] + offsets).flatten(0, 1))
    gradients = gradients.view(count, size + 1, size)
    valid = log_density.view(count, size + 1, 1)[:, :-1].isfinite()
    curvature = torch.where(valid, (gradients[:, -1:] - gradients[:, :-1]) / steps, 0.0)
    largest = torch.finfo(points.dtype).max ** 0.4
    return gradients[:, -1], ((curvature + curvature.mT) / 2).clamp(-largest, largest)


def gaussian_shape(curvature: Tensor) -> tuple[Tensor, Tensor]:
    """The width along each coordinate with the others held, and a root of the covariance."""
    # Scaling first keeps the small eigenvalues of a badly scaled problem accurate.
    widths = curvature.diagonal(0, 1, 2).abs().clamp(min=_LEAST_CURVATURE).rsqrt()
    eigenvalues, vectors = torch.linalg.eigh(curvature * widths[:, :, None] * widths[:, None])
    axes = widths[:, :, None] * vectors
    least = _LEAST_CURVATURE * axes.square().sum(1)
    return widths, axes * torch.maximum(eigenvalues.abs(), least).rsqrt()[:, None]


def trial_steps(density: Density, gradient: Tensor, curvature: Tensor, factors: Tensor) -> Tensor:
    """For each point, several steps: along Newton's, and within each of several radii."""
    covariance = factors @ factors.mT
    newton = gradient[:, None] @ covariance
    variances, directions = torch.linalg.eigh(covariance)
    variances = variances.clamp(min=0)[:, None]
    damping = gradient.norm(dim=1)[:, None, None] / gradient.new_tensor(_TRUST_RADII)[:, None]
    damped = (gradient[:, None] @ directions) * variances / (1 + damping * variances)
    steps = [newton * gradient.new_tensor(_LENGTHS)[:, None], damped @ directions.mT]
    if 0 < len(plain := density.unbounded_columns) < density.size:
        # A noise level that has grown to cover the misfit makes a funnel, down which Newton's
        # steps only creep. With the positive sites held, one step can go the whole way.
        _, roots = gaussian_shape(curvature[:, plain[:, None], plain])
        held = gradient[:, None, plain] @ roots @ roots.mT
        steps.append(torch.zeros_like(newton).index_copy(2, plain, held))
    return torch.cat(steps, 1)
