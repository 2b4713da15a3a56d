"""Random smooth fields, for initial states and made sequences."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def random_field(
    shape: Sequence[int], length: float, generator: torch.Generator, decay: float = 1.5
) -> Tensor:
    """A Matern field of unit variance, correlated over a few times `length` pixels."""
    white = torch.randn(*shape, generator=generator, dtype=torch.float64, device=generator.device)
    down, across = (
        2 * math.pi * torch.fft.fftfreq(size, dtype=white.dtype, device=white.device)
        for size in shape
    )
    spectrum = (1 + length**2 * (down[:, None] ** 2 + across**2)) ** -decay
    field: Tensor = torch.fft.ifft2(torch.fft.fft2(white) * spectrum).real
    return field / field.std()


def random_cloud(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    cloud = torch.nn.functional.softplus(2 * random_field(shape, 3.0, generator))
    return cloud / cloud.std()
