"""Fourier transforms on a doubly periodic grid."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# The filter leaves alone waves of up to this many radians a grid length: 3.1 points a wave.
FILTER_START = 0.65 * math.pi


@dataclass(frozen=True)
class Waves:
    """Tables over the axes (x, y) of a spectrum. Lengths are in units of the spacing in x."""

    d_dx: Tensor
    d_dy: Tensor
    # The same derivatives over (y, x), for a transform that is not yet divided by its size.
    flux_x: Tensor
    flux_y: Tensor
    squared: Tensor
    inverse_squared: Tensor
    filter_shape: Tensor


@dataclass(frozen=True)
class Plane:
    """A grid of `shape` (y, x) points, `spacing` (y, x) metres apart.

    Spectra are stored with their axes swapped, which saves the inverse transform a copy.
    """

    shape: tuple[int, int]
    spacing: tuple[float, float]

    def analyse(self, field: Tensor) -> Tensor:
        spectrum: Tensor = torch.fft.rfft2(field, norm="forward")
        return spectrum.mT.contiguous()

    def synthesise(self, spectrum: Tensor) -> Tensor:
        field: Tensor = torch.fft.irfft2(spectrum.mT, self.shape, norm="forward")
        return field

    def less_divergence(self, source: Tensor, eastward: Tensor, northward: Tensor) -> Tensor:
        """The spectrum `source`, less that of the divergence of a flux on the grid."""
        waves = self.waves(source)
        divergence = waves.flux_x * torch.fft.rfft2(eastward)
        divergence = torch.addcmul(divergence, waves.flux_y, torch.fft.rfft2(northward))
        return source - divergence.mT

    def waves(self, like: Tensor) -> Waves:
        """The tables, in the precision of `like` and on its device."""
        return _waves(self, like.dtype.to_real(), like.device)


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _waves(plane: Plane, dtype: torch.dtype, device: torch.device) -> Waves:
    (rows, columns), (dy, dx) = plane.shape, plane.spacing
    turns_y, turns_x = np.meshgrid(np.fft.fftfreq(rows), np.fft.rfftfreq(columns), indexing="xy")
    across, up = 2 * math.pi * turns_x, 2 * math.pi * turns_y * dx / dy
    squared = across**2 + up**2
    excess = (2 * math.pi * np.hypot(turns_x, turns_y) - FILTER_START).clip(min=0)
    # A wave of two points has no slope at either of them.
    slopes = [
        1j * k * (np.abs(turns) < 0.5 - 1e-9) for k, turns in ((across, turns_x), (up, turns_y))
    ]
    slopes += [np.ascontiguousarray(slope.T) / (rows * columns) for slope in slopes]
    inverse = np.divide(1, squared, out=np.zeros_like(squared), where=squared > 0)
    return Waves(
        *(torch.from_numpy(table).to(device, dtype.to_complex()) for table in slopes),
        *(torch.from_numpy(table).to(device, dtype) for table in (squared, inverse, excess**4)),
    )
