"""A kernel with its hyperparameters, for a batch of outputs."""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from mizzle.emulators.kernels import Kernel

# The prior variance of each coefficient of the mean, for a standardised output.
_TREND_VARIANCE = 4.0


@dataclass(frozen=True)
class Covariance:
    """Points are centred on zero, with a range of about one. The first axis is the output's.

    The mean is part of the covariance: its coefficients have a broad prior, and are integrated out.
    """

    kernel: Kernel
    mean: str
    rates: Tensor  # output, leaf, input: 1 / length scale, or zero for an input that is not seen
    variances: Tensor  # output, term

    def __getitem__(self, outputs: slice | Tensor) -> "Covariance":
        return Covariance(self.kernel, self.mean, self.rates[outputs], self.variances[outputs])

    def __len__(self) -> int:
        return len(self.rates)

    def scaled(self, points: Tensor, leaf: int) -> Tensor:
        return points * (self.rates[:, leaf, None] * math.sqrt(self.kernel.leaves[leaf].stretch))

    def squares(self, left: Tensor, right: Tensor, leaf: int) -> Tensor:
        a, b = self.scaled(left, leaf), self.scaled(right, leaf)
        if self.kernel.leaves[leaf].stretch == 1:
            # This kernel has a cusp, which would magnify the product's rounding to 1e-8.
            return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist").square()
        a_norm, b_norm = a.square().sum(-1, keepdim=True), b.square().sum(-1, keepdim=True)
        a = torch.cat([-2 * a, a_norm, torch.ones_like(a_norm)], -1)
        return a @ torch.cat([b, torch.ones_like(b_norm), b_norm], -1).mT

    def term(self, index: int, correlations: list[Tensor], without: int | None = None) -> Tensor:
        """One term of the sum, or its derivative with respect to the factor `without`."""
        factors = [correlations[leaf] for leaf in self.kernel.terms[index] if leaf != without]
        return functools.reduce(operator.mul, factors, self.variances[:, index, None, None])

    @property
    def slope_variance(self) -> float:
        """Of a linear mean. A uniform input has a variance of 1/12, and they share the output's."""
        return 12 / self.rates.shape[2]

    def trend(self, left: Tensor, right: Tensor) -> Tensor | float:
        if self.mean == "linear":
            return _TREND_VARIANCE + self.slope_variance * left @ right.mT
        return _TREND_VARIANCE if self.mean == "constant" else 0.0

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        correlations = [
            leaf.correlation(self.squares(left, right, index))
            for index, leaf in enumerate(self.kernel.leaves)
        ]
        matrix = total(self.term(index, correlations) for index in range(len(self.kernel.terms)))
        return matrix.add_(self.trend(left, right))

    def diagonal(self, points: Tensor) -> Tensor:
        trend = self.trend(points[:, None], points[:, None])
        own = self.variances.sum(1, keepdim=True).expand(-1, len(points))
        return own + (trend[:, 0, 0] if isinstance(trend, Tensor) else trend)


def total(parts: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, parts)
