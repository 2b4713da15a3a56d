"""How the pattern changes as it moves: what is lost of each scale, and what takes its place.

The latest frame is turned into a nearly Gaussian field. Each wave of that keeps as much of itself
as the earlier frames, carried along the wind, show that it does; noise with the same spectrum makes
up the rest, most strongly where the lost detail was. The ensemble is then given back the frame's
own distribution of values.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mizzle.models.advection.filters import fill_gaps, frequencies, smoothed, thinned

_BANDS_PER_OCTAVE = 2
# Entries in the tables between values and scores, and the most values that they are built from.
_TABLE, _SAMPLE = 2048, 2**15
# Pairs of made members, whose scores are the ones that a table ranks.
_TRIALS = 4
# The wind was fitted to the frames that show the losses, and windows leak long waves into short.
_OPTIMISM = 1.3
# Waves wrap round, so the frame gets a mirrored margin of this share of its size.
_MARGIN = 1 / 16
# Scores fall away from the edge of a dry area over this share of the frame, and by this much.
_DRY_REACH, _DRY_DEPTH = 1 / 40, 1.5
# New detail is as strong as the old within this share of the frame.
_NEARBY = 1 / 25
# A window falls to zero over about this share of the frame.
_FADE = 1 / 45


def normal_scores(image: Tensor, ordered: Tensor) -> Tensor:
    """Where each value of `image` lies among the `ordered` ones, as a standard normal."""
    known = ~image.isnan()
    image = torch.where(known, image, ordered[0])
    # The lowest value, such as no rain, scores the top of its share.
    below, up_to = (torch.searchsorted(ordered, image, right=right) for right in (False, True))
    lowest = (ordered == ordered[0]).sum()
    ranks = ((below + up_to) / 2).clamp(min=lowest).to(image.dtype)
    scores: Tensor = torch.special.ndtri((ranks / len(ordered)).clamp(1e-4, 1 - 1e-4))
    dry = fill_gaps((image <= ordered[0]).to(image.dtype), known)
    depth = _DRY_DEPTH * dry * smoothed(dry, _DRY_REACH).square()
    return fill_gaps(scores - depth, known)


@dataclass(frozen=True)
class Evolution:
    shape: tuple[int, ...]
    scores: Tensor
    known: Tensor
    # The frame's values, in order.
    ordered: Tensor
    # Of the scores with their margin; and for each wave, the typical amplitude in its band.
    spectrum: Tensor
    amplitude: Tensor
    # A wave's correlation after a time t is exp(-loss (t / interval)^power).
    loss: Tensor
    power: Tensor
    interval: float

    @classmethod
    def learn(cls, latest: Tensor, earlier: Sequence[Tensor], ages: Sequence[float]) -> "Evolution":
        """`earlier` frames, the youngest first, are carried to the time of `latest`."""
        known = ~latest.isnan()
        values = latest[known]
        ordered = thinned(values, _SAMPLE).sort().values
        ordered[0], ordered[-1] = values.min(), values.max()
        scores = normal_scores(latest, ordered)
        padded = _with_margin(scores - scores.mean())
        band, spectrum = _bands(padded), torch.fft.rfft2(padded, norm="ortho")
        power = _band_sums(spectrum, spectrum, band) / torch.bincount(band.flatten()).clamp(min=1)

        losses = []
        for image in earlier:
            window = _window(known & ~image.isnan(), scores.dtype)
            first, second = (
                torch.fft.rfft2(_with_margin((x - (x * window).sum() / window.sum()) * window))
                for x in (scores, normal_scores(image, ordered))
            )
            powers = _band_sums(first, first, band) * _band_sums(second, second, band)
            correlation = (_band_sums(first, second, band) / powers.sqrt()).nan_to_num(1.0)
            # A few long waves may agree by chance, but outlast shorter ones in any real pattern.
            losses.append(-correlation.flip(0).cummax(0).values.flip(0).clamp(1e-3, 0.9999).log())
        exponent = torch.ones_like(losses[0])
        if len(losses) > 1:
            # Noise in the frames is all lost in one interval, and then the exponent is near zero.
            exponent = (losses[-1] / losses[0]).log() / math.log(ages[-1] / ages[0])
            exponent = torch.where(losses[-1] > 2.5, exponent.clamp(min=1), exponent).clamp(0, 1.5)
        parts = (power.sqrt()[band], _OPTIMISM * losses[0][band], exponent[band])
        return cls(tuple(padded.shape), scores, known, ordered, spectrum, *parts, ages[0])

    def survival(self, lead: float) -> float:
        """The share that is left at `lead` of the slopes by which one interval's motion shows."""
        first = self._kept(self.interval)
        weights = (self.amplitude * frequencies(self.shape, first)).square() * first**2
        return float(((weights * self._kept(lead) / first).sum() / weights.sum()).nan_to_num(1.0))

    def _kept(self, lead: float) -> Tensor:
        return torch.exp(-(self.loss * (lead / self.interval) ** self.power).clamp(max=20))

    def members(
        self, leads: Sequence[float], count: int, generator: torch.Generator
    ) -> Iterator[Iterator[Tensor]]:
        """For each member, the latest frame as it may have become at each of `leads`."""
        stages = [self._stage(lead, generator) for lead in leads]

        def member() -> Iterator[Tensor]:
            noise, before = torch.zeros_like(self.spectrum), torch.ones_like(self.loss)
            for kept, expected, strength, table in stages:
                share = kept / before
                noise, before = share * noise + self._noise(share, generator), kept
                scores = torch.addcmul(expected, strength, self._image(noise))
                yield table(scores).masked_fill_(~self.known, math.nan)

        return (member() for _ in range(count))

    def _noise(self, kept: Tensor, generator: torch.Generator) -> Tensor:
        """The spectrum of what replaces all but `kept` of each wave."""
        white = torch.randn(self.shape, generator=generator, dtype=kept.dtype, device=kept.device)
        waves: Tensor = torch.fft.rfft2(white, norm="ortho")
        return waves * (self.amplitude * (1 - kept.square()).clamp(min=0).sqrt())

    def _stage(
        self, lead: float, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor, "_Table"]:
        """What is kept of each wave, the field that this makes, and the local strength of noise."""
        kept = self._kept(lead)
        expected = self._image(self.spectrum * kept)
        lost = self._image(self.spectrum * (1 - kept.square()).sqrt()).square()
        strength = (smoothed(lost, _NEARBY).clamp(min=0) / lost.mean()).nan_to_num(0.0).sqrt()
        # Ranks are among all members together, so that some have more rain than others.
        noises = [strength * self._image(self._noise(kept, generator)) for _ in range(_TRIALS)]
        trials = [(expected + sign * noise)[self.known] for noise in noises for sign in (1, -1)]
        return kept, expected, strength, _Table.of(torch.cat(trials), self.ordered)

    def _image(self, spectrum: Tensor) -> Tensor:
        whole: Tensor = torch.fft.irfft2(spectrum, self.shape, norm="ortho")
        (rows, columns), (height, width) = self.scores.shape, self.shape
        top, left = (height - rows) // 2, (width - columns) // 2
        return whole[top : top + rows, left : left + columns]


@dataclass(frozen=True)
class _Table:
    """From scores to the values with the same ranks. Sorting each member would cost far more."""

    low: Tensor
    step: Tensor
    values: Tensor

    @classmethod
    def of(cls, scores: Tensor, ordered: Tensor) -> "_Table":
        sample = thinned(scores, _SAMPLE).sort().values
        step = (sample[-1] - sample[0]).clamp(min=1e-6) / (_TABLE - 1)
        places = sample[0] + step * torch.arange(_TABLE, dtype=step.dtype, device=step.device)
        ranks = torch.searchsorted(sample, places) * len(ordered) // len(sample)
        return cls(sample[0], step, ordered[ranks.clamp(max=len(ordered) - 1)])

    def __call__(self, scores: Tensor) -> Tensor:
        places = ((scores - self.low) / self.step + 0.5).clamp_(0, _TABLE - 1).int()
        return self.values.index_select(0, places.flatten()).view(scores.shape)


def _with_margin(image: Tensor) -> Tensor:
    from scipy.fft import next_fast_len

    extra = [next_fast_len(math.ceil(n * (1 + 2 * _MARGIN)), real=True) - n for n in image.shape]
    margins = [side for n in reversed(extra) for side in (n // 2, n - n // 2)]
    return functional.pad(image[None], margins, mode="reflect")[0]


def _bands(image: Tensor) -> Tensor:
    """The band of each wave of the half spectrum, from the longest up."""
    waves = frequencies(image.shape, image)
    return (_BANDS_PER_OCTAVE * torch.log2((waves * min(image.shape) / 2).clamp(min=1))).long()


def _band_sums(first: Tensor, second: Tensor, band: Tensor) -> Tensor:
    return torch.bincount(band.flatten(), (first * second.conj()).real.flatten())


def _window(known: Tensor, dtype: torch.dtype) -> Tensor:
    """One well inside `known`, and falling smoothly to zero at its edge."""
    weight = known.to(dtype)
    smooth = smoothed(weight, _FADE)
    return weight * (2 * smooth / smooth.max() - 1).clamp(min=0).square()
