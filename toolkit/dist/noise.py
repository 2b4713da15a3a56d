"""The primitive random draws that every distribution is built on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mizzle.execution.tensors import PLACEMENT


@dataclass(frozen=True)
class Noise:
    """Draws of one shape. These few work under `vmap` with an explicit generator."""

    shape: tuple[int, ...]
    generator: torch.Generator | None

    def normal(self) -> Tensor:
        return torch.randn(self.shape, generator=self.generator, **PLACEMENT.get().options)

    def uniform(self) -> Tensor:
        """Strictly between 0 and 1."""
        draws = torch.rand(self.shape, generator=self.generator, **PLACEMENT.get().options)
        return draws.clamp(min=torch.finfo(draws.dtype).tiny)

    def exponential(self) -> Tensor:
        return -self.uniform().log()

    def gamma(self, concentration: Tensor) -> Tensor:
        valid = torch.where(concentration > 0, concentration, 1.0).expand(self.shape)
        return torch._standard_gamma(valid, generator=self.generator)

    def poisson(self, rate: Tensor) -> Tensor:
        rate = rate.detach().expand(self.shape)
        exact = (rate >= 0) & (rate < 1e15)
        counts = torch.poisson(torch.where(exact, rate, 0.0), generator=self.generator)
        # Past 1e15 torch's sampler overflows, and the spread is below 1e-7 of the rate.
        return torch.where(exact, counts, rate.round())

    def binomial(self, count: Tensor, probs: Tensor) -> Tensor:
        count, probs = (x.detach().nan_to_num(0.0).expand(self.shape) for x in (count, probs))
        # torch sizes its result by the count, which must therefore have any batch of `probs`.
        count = count.clamp(min=0) + torch.zeros_like(probs)
        return torch.binomial(count, probs.clamp(0, 1), generator=self.generator)
