"""Importance weights, and the Gaussian that searches and guides hand on."""

from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.dist.continuous import HALF_LOG_2PI


def systematic_resample(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`count` indices for each row of `weights`, in random order."""
    device = weights.device
    offset = torch.rand(len(weights), 1, generator=generator, dtype=torch.float64, device=device)
    order = torch.randperm(count, generator=generator, device=device)
    return owners(weights, (order + offset) / count)


def owners(weights: Tensor, places: Tensor) -> Tensor:
    """The entry at each of `places` from 0 to 1, with the weights laid end to end on that span."""
    totals = weights.double().cumsum(-1)
    found = torch.searchsorted(totals, places * totals[..., -1:], right=True)
    return found.clamp(max=weights.shape[-1] - 1)


def weight_ess(log_weights: Tensor) -> float:
    return float(1 / log_weights.softmax(0).square().sum())


class Gaussian(NamedTuple):
    mean: Tensor
    # A square root of the covariance, or a vector of deviations.
    factor: Tensor

    @property
    def triangle(self) -> Tensor:
        """The Cholesky factor of the covariance, found without squaring `factor`."""
        upper: Tensor = torch.linalg.qr(self.factor.T, mode="r").R
        return upper.T * upper.diagonal().sign()

    @property
    def conditional_widths(self) -> Tensor:
        """The deviation of each coordinate when the others are held."""
        return torch.linalg.inv(self.factor).norm(dim=0).reciprocal()  # type: ignore[no-any-return]

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        mean = self.mean
        return torch.randn(
            count, len(mean), generator=generator, dtype=mean.dtype, device=mean.device
        )

    def place(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The points for standard `noise`, and the log density there."""
        if self.factor.ndim == 1:
            offsets, log_volume = noise * self.factor, self.factor.log().sum()
        else:
            offsets, log_volume = noise @ self.factor.T, torch.linalg.slogdet(self.factor).logabsdet
        return self.mean + offsets, -(0.5 * noise.square() + HALF_LOG_2PI).sum(1) - log_volume

    def draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        return self.place(self.noise(count, generator))


def covariance_root(points: Tensor) -> Tensor:
    """An upper triangle R, with R.T @ R the covariance of the rows. It keeps every digit."""
    anomalies = (points - points.mean(-2, keepdim=True)) / points.shape[-2] ** 0.5
    root: Tensor = torch.linalg.qr(anomalies, mode="r").R
    return root
