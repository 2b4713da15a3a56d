"""The global search: which shift, of all possible ones, carries each frame onto the next.

Frames are split into octaves of scale. Each shift is scored by the log likelihood ratio of the
octaves' correlations over the pixels that overlap, so scales count as far as they are coherent.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mizzle.models.advection.filters import diffuse
from mizzle.models.advection.images import Level

# The longest shift, as a share of the frame.
REACH = 0.5
_CANDIDATES = 8
# The score that a peak needs when it lies where the other intervals' peaks do.
_NEAR_THRESHOLD = 8.0


class _Octaves(NamedTuple):
    detail: Tensor
    energy: Tensor
    known: Tensor
    # The independent values that one pixel of each octave is worth.
    density: Tensor


class Match(NamedTuple):
    # For each interval, in original pixels along rows and columns; NaN where no shift stands out.
    shifts: Tensor
    # The log likelihood ratio of them all, against frames that are unrelated.
    support: float

    @property
    def found(self) -> int:
        return int(self.shifts[:, 0].isfinite().sum())


def search(level: Level, durations: Tensor) -> Match:
    shape = level.images.shape[1:]
    reach = [int(REACH * size) for size in shape]
    padded = [16 * math.ceil((size + far + 1) / 16) for size, far in zip(shape, reach, strict=True)]
    found, later = [], _octaves(level.images[0], level.known[0], padded)
    for image, known in zip(level.images[1:], level.known[1:], strict=True):
        earlier, later = later, _octaves(image, known, padded)
        found.append(_peaks(_scores(earlier, later, padded, reach), reach))
    scores, shifts = (torch.stack(parts).double() for parts in zip(*found, strict=True))
    chosen, support = _consensus(scores, shifts, durations, math.log(shape.numel()) + 16)
    return Match(chosen * level.factor, support)


def _octaves(image: Tensor, known: Tensor, padded: list[int]) -> _Octaves:
    count = max(2, min(5, int(math.log2(min(image.shape))) - 2))
    widths = 0.25 * 4.0 ** torch.arange(count + 1, dtype=image.dtype, device=image.device)
    smooth = diffuse(image, widths, widths)
    weight = known.to(image.dtype)
    detail = (smooth[:-1] - smooth[1:]) * weight
    spectra = [torch.fft.rfft2(x, padded) for x in (detail, detail.square(), weight)]
    # The area over which an octave is correlated with itself sets how many values it holds.
    power = spectra[0].real.square() + spectra[0].imag.square()
    density = power.mean((1, 2)).square() / power.square().mean((1, 2))
    return _Octaves(spectra[0], spectra[1], spectra[2], density.nan_to_num(0.0))


def _scores(earlier: _Octaves, later: _Octaves, padded: list[int], reach: list[int]) -> Tensor:
    def correlate(first: Tensor, second: Tensor) -> Tensor:
        whole = torch.fft.irfft2(first.conj() * second, padded).roll(reach, (-2, -1))
        return whole[..., : 2 * reach[0] + 1, : 2 * reach[1] + 1]  # type: ignore[no-any-return]

    energies = correlate(earlier.energy, later.known), correlate(earlier.known, later.energy)
    # Where one frame overlaps only clear sky in the other, the correlation is rounding error.
    first, second = (energy + 0.01 * energy.amax((1, 2), keepdim=True) for energy in energies)
    correlation = (
        correlate(earlier.detail, later.detail) * torch.rsqrt(first * second)
    ).nan_to_num(0.0, 0.0, 0.0)
    overlap = correlate(earlier.known, later.known)
    values = torch.sqrt(earlier.density * later.density)[:, None, None] * overlap
    # Adjacent octaves share about half of what they hold.
    return -0.35 * (
        (values - 2).clamp(min=0) * torch.log1p(-correlation.clamp(0, 0.99).square())
    ).sum(0)


def _peaks(scores: Tensor, reach: list[int]) -> tuple[Tensor, Tensor]:
    """The highest local maxima that are not on the border, and their shifts between pixels."""
    inner = scores[1:-1, 1:-1]
    is_peak = inner == functional.max_pool2d(scores[None], 3, stride=1)[0]
    heights, places = torch.where(is_peak, inner, 0.0).flatten().topk(_CANDIDATES)
    rows, columns = places // inner.shape[1] + 1, places % inner.shape[1] + 1
    shifts = []
    for place, far, before, after in (
        (rows, reach[0], scores[rows - 1, columns], scores[rows + 1, columns]),
        (columns, reach[1], scores[rows, columns - 1], scores[rows, columns + 1]),
    ):
        vertex = (after - before) / (2 * (2 * heights - before - after))
        shifts.append(place - far + vertex.nan_to_num(0.0).clamp(-0.5, 0.5))
    return heights, torch.stack(shifts, 1)


def _consensus(
    scores: Tensor, shifts: Tensor, durations: Tensor, far_threshold: float
) -> tuple[Tensor, float]:
    """Choose a peak for each interval, favouring those near the velocity that most support."""
    far = 0.7 * (scores - far_threshold)
    velocities = (shifts / durations[:, None, None])[:: max(1, len(scores) // 32), :3].flatten(0, 1)
    expected = velocities[:, None, None] * durations[:, None, None]
    near = (shifts - expected).norm(dim=-1) < 3 + 0.25 * expected.norm(dim=-1)
    support, choice = torch.where(near, scores - _NEAR_THRESHOLD, far).max(-1)
    total = support.clamp(min=0).sum(1)
    best = int(total.argmax())
    chosen = shifts[torch.arange(len(shifts), device=shifts.device), choice[best]]
    # One chance peak will always lie near itself, so the whole must clear the higher threshold.
    stands_out = (support[best] > 0) & (total[best] > far_threshold - _NEAR_THRESHOLD)
    return torch.where(stands_out[:, None], chosen, math.nan), float(total[best])
