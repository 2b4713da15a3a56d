"""The linear change of coordinates that makes a posterior look round to HMC."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from mizzle.errors import SettingsError
from mizzle.inference.weighting import Gaussian

# "auto" is dense up to `_DENSE_BY_DEFAULT` unknowns, and diagonal plus low rank past that.
MetricKind: TypeAlias = Literal["auto", "diagonal", "dense", "low_rank"]
MAX_DENSE_SIZE = 4096
_DENSE_BY_DEFAULT = 512
# Past this many unknowns, "auto" drops the axes that are hardly stretched, to spare their cost.
_ALL_AXES = 64
_LOW_RANK_DRAWS = 192


def check_metric(kind: MetricKind, size: int) -> None:
    if kind == "dense" and size > MAX_DENSE_SIZE:
        raise SettingsError(
            f"A dense metric takes at most {MAX_DENSE_SIZE:,} unknowns, and the model has "
            f"{size:,}. Use metric='low_rank'."
        )


@dataclass(frozen=True)
class Metric:
    """The square root `diag(scale) (I + axes diag(stretch - 1) axes.T)` of a covariance."""

    scale: Tensor
    axes: Tensor
    stretch: Tensor

    @classmethod
    def diagonal(cls, scale: Tensor) -> "Metric":
        return cls(scale, scale.new_zeros(len(scale), 0), scale.new_zeros(0))

    @classmethod
    def of(cls, gaussian: Gaussian, kind: MetricKind) -> "Metric":
        if kind == "diagonal":
            return cls.diagonal(gaussian.conditional_widths)
        scale = gaussian.factor.norm(dim=1)
        axes, stretch, _ = torch.linalg.svd(gaussian.factor / scale[:, None])
        return cls(scale, axes, stretch)

    @classmethod
    def estimate(cls, points: Tensor, gradients: Tensor, *, kind: MetricKind) -> "Metric | None":
        """The geometric mean of the draws' covariance and the inverse of their gradients'.

        For a Gaussian this is exact with one more draw than unknowns, wherever the draws lie,
        so it works long before the chains have mixed. None if some variable never moved.
        """
        dtype = points.dtype
        points, gradients = ((x - x.mean(0)).double() for x in (points, gradients))
        scale = (points.square().sum(0) / gradients.square().sum(0)) ** 0.25
        if not (scale.isfinite() & (scale > 0)).all():
            return None
        if kind == "diagonal":
            return cls.diagonal(scale.to(dtype))
        points, gradients = points / scale, gradients * scale

        basis = None
        if kind == "low_rank" or (kind == "auto" and len(scale) > _DENSE_BY_DEFAULT):
            # As many draws as keep the basis under 2**24 values.
            kept = min(_LOW_RANK_DRAWS, 2**23 // len(scale))
            basis = torch.linalg.qr(torch.cat([points[-kept:], gradients[-kept:]]).T).Q
            points, gradients = points @ basis, gradients @ basis
        # With few draws, directions that they do not span fall back on the diagonal estimate.
        plenty = len(points) > 4 * points.shape[1]
        ridge = (1e-9 * len(points) if plenty else 1e-3) * points.square().mean()
        identity = torch.eye(points.shape[1], dtype=points.dtype, device=points.device)
        spread, steepness = (x.T @ x + ridge * identity for x in (points, gradients))
        root, inverse_root = _powers(steepness, 0.5, -0.5)
        (middle,) = _powers(root @ spread @ root, 0.5)
        variances, axes = torch.linalg.eigh(inverse_root @ middle @ inverse_root)
        stretch = variances.clamp(min=1e-16).sqrt()
        if basis is not None or (kind == "auto" and len(scale) > _ALL_AXES):
            marked = stretch.log().abs() > (0.2 if basis is None else 0.35)
            axes, stretch = axes[:, marked], stretch[marked]
        axes = axes if basis is None else basis @ axes
        return cls(scale.to(dtype), axes.to(dtype), stretch.to(dtype))

    def _stretched(self, rows: Tensor) -> Tensor:
        return torch.addmm(rows, (rows @ self.axes) * (self.stretch - 1), self.axes.T)

    @cached_property
    def _root(self) -> Tensor | None:
        """The whole matrix, where one product with it costs less than two with the axes."""
        size, rank = self.axes.shape
        return self._stretched(torch.diag(self.scale)) if 2 * rank > size else None

    def velocity(self, momentum: Tensor) -> Tensor:
        """A move in the round coordinates, as a move in the original ones."""
        if self._root is None:
            return self._stretched(momentum) * self.scale
        return momentum @ self._root.T

    def force(self, gradient: Tensor) -> Tensor:
        """A gradient in the original coordinates, as a gradient in the round ones."""
        if self._root is None:
            return self._stretched(gradient * self.scale)
        return gradient @ self._root


def _powers(matrix: Tensor, *exponents: float) -> list[Tensor]:
    eigenvalues, vectors = torch.linalg.eigh(matrix)
    eigenvalues = eigenvalues.clamp(min=1e-30 * float(eigenvalues[-1]))
    return [(vectors * eigenvalues**exponent) @ vectors.T for exponent in exponents]
