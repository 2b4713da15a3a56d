"""Fitting two coefficients to a residual image whose errors are correlated in space.

The fit is instrumental-variable regression in Fourier space. Each band of wavelengths is weighted
by its signal over its noise, as measured on the whole sequence, so the data choose the scales.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.models.advection.filters import frequencies

# Shorter waves than this many pixels are aliased, and interpolation distorts them.
_SHORTEST_WAVE = 4.0
_BANDS_PER_OCTAVE = 2
_FEWEST_WAVES_A_BAND = 12
_TILES_A_SIDE = 8
_SMALLEST_TILE = 12


class Problem(NamedTuple):
    """One interval: residual = coefficients . regressors + error, where `window` is not zero."""

    residual: Tensor
    # Two noisy views of the two regressors, whose errors are independent of each other.
    first: Tensor
    second: Tensor
    window: Tensor


class Spectra(NamedTuple):
    """A problem's waves that are kept."""

    residual: Tensor
    first: Tensor
    second: Tensor
    instrument: Tensor


class Sums(NamedTuple):
    """For each band, the products that a fit needs, in float64."""

    score: Tensor  # band, 2
    jacobian: Tensor  # band, 2, 2
    gram: Tensor  # band, 2, 2
    noise: Tensor  # band

    @classmethod
    def total(cls, sums: Iterable["Sums"]) -> "Sums":
        return cls(*(torch.stack(parts).sum(0) for parts in zip(*sums, strict=True)))

    def traces(self) -> tuple[Tensor, Tensor]:
        """For each band, the power that the two views share, and that of the instrument."""
        return self.jacobian.diagonal(0, 1, 2).sum(1), self.gram.diagonal(0, 1, 2).sum(1)


class Bands:
    """The waves that fit in a frame, in bands of wavelength.

    With `symmetric`, the instrument is the mean of the two views. Otherwise it is the first.
    """

    def __init__(self, like: Tensor, *, symmetric: bool) -> None:
        self.shape, self.symmetric = like.shape[-2:], symmetric
        frequency = frequencies(self.shape, like).flatten()
        self.kept = torch.nonzero((frequency > 0) & (frequency <= 1 / _SHORTEST_WAVE))[:, 0]
        lowest = math.sqrt(_FEWEST_WAVES_A_BAND / (math.pi * self.shape.numel()))
        octaves = -torch.log2(frequency[self.kept].clamp(min=lowest) * _SHORTEST_WAVE)
        self.band = (octaves * _BANDS_PER_OCTAVE).long()
        # Each wave of a half spectrum stands for its mirror image too, except in the first column.
        self.multiplicity = 2 - (self.kept % (self.shape[1] // 2 + 1) == 0).to(like.dtype)
        self.sizes = torch.bincount(self.band, self.multiplicity).clamp(min=1)

    def spectra(self, problem: Problem) -> Spectra:
        window = problem.window
        area = window.sum().clamp(min=1e-30)

        def spectrum(field: Tensor) -> Tensor:
            mean = torch.dot(field.flatten(), window.flatten()) / area
            whole: Tensor = torch.fft.rfft2((field - mean).mul_(window), norm="ortho")
            return whole.flatten()[self.kept]

        # One field at a time: a stack of large ones would be paged in afresh at every call.
        spectra = torch.stack([*map(spectrum, (problem.residual, *problem.first, *problem.second))])
        residual, first, second = spectra[0], spectra[1:3], spectra[3:]
        return Spectra(residual, first, second, (first + second) / 2 if self.symmetric else first)

    def _sum(self, first: Tensor, second: Tensor) -> Tensor:
        products = (first.real * second.real + first.imag * second.imag) * self.multiplicity
        totals = products.new_zeros(*products.shape[:-1], len(self.sizes))
        return totals.index_add_(-1, self.band, products).movedim(-1, 0).double()

    def sums(self, spectra: Spectra) -> Sums:
        residual, first, second, instrument = spectra
        jacobian = self._sum(first[:, None], second)
        return Sums(
            self._sum(instrument, residual),
            (jacobian + jacobian.mT) / 2,
            self._sum(instrument[:, None], instrument),
            self._sum(residual, residual) / self.sizes,
        )

    def weights(self, total: Sums, intervals: int) -> Tensor:
        """Signal over noise in each band; zero where the two views agree no more than by chance."""
        (signal, power), noise = total.traces(), total.noise
        chance = 2 / torch.sqrt(self.sizes * intervals)
        coherent = (signal / power - chance.clamp(max=0.5)).nan_to_num(0.0).clamp(0, 1)
        # Even perfect frames leave some error, which must not look like infinite precision.
        weights = coherent / (noise + 1e-8 * noise.max() + 1e-20)
        return weights / weights.max().clamp(min=1e-300)

    def whitened(self, spectra: Spectra, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The residual and both views, filtered so that their products are weighted by band."""
        (residual, first, second, _), roots = spectra, weights.sqrt().float()[self.band]
        images = torch.stack([self._image(part * roots) for part in (residual, *first, *second)])
        return images[0], images[1:3], images[3:]

    def _image(self, spectrum: Tensor) -> Tensor:
        rows, columns = self.shape
        half = spectrum.new_zeros(rows * (columns // 2 + 1)).index_copy_(0, self.kept, spectrum)
        image: Tensor = torch.fft.irfft2(half.view(rows, -1), self.shape, norm="ortho")
        return image

    def tile_scores(self, spectra: Spectra, weights: Tensor, shift: Tensor) -> Tensor:
        """What each tile adds to the weighted score; their scatter measures its error.

        There are two tilings: of the later frame, and of the earlier one, `shift` pixels behind.
        """
        residual, _, _, instrument = spectra
        rows, columns = self.shape
        down, across = (max(1, min(_TILES_A_SIDE, size // _SMALLEST_TILE)) for size in self.shape)
        roots = weights.sqrt().float()[self.band]
        errors = self._image(residual * roots)
        scores = [self._image(part * roots).mul_(errors)[None] for part in instrument]
        behind = [score.roll((-shift).round().long().tolist(), (1, 2)) for score in scores]
        pooled = [
            torch.nn.functional.adaptive_avg_pool2d(x, (down, across)) for x in scores + behind
        ]
        means = torch.cat(pooled).double().view(2, 2, -1)
        return (means - means.mean(2, keepdim=True)) * (rows * columns / (down * across))


def weighted(per_band: Tensor, weights: Tensor) -> Tensor:
    return torch.einsum("b,b...->...", weights, per_band)


def stationary_covariance(sums: Sums, weights: Tensor, window: Tensor) -> Tensor:
    """The covariance of the weighted score, were the errors alike all over the frame."""
    crowding = window.pow(4).mean() / window.square().mean().square()
    return weighted(sums.gram, weights.square() * sums.noise) * crowding
