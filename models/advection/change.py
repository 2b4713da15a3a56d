"""How the pattern grows and spreads as it moves."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from mizzle.models.advection.filters import diffuse, laplacian
from mizzle.models.advection.frames import Frames
from mizzle.models.advection.images import Level
from mizzle.models.advection.regression import Bands, Problem, Sums, weighted
from mizzle.models.advection.series import Fit, Score, Series, Tracks, to_series

# Takes an image of a level from the time of one frame to that of another, with a weight where it
# is known.
Carry: TypeAlias = Callable[[Level, Tensor, int, int], tuple[Tensor, Tensor]]

_MAX_SWEEPS = 10
# What interpolation may add to every estimate alike: relative growth, and pixels squared.
_FLOORS = (0.002, 0.01)
# A shift fits the frames' noise too, which adds about this many times its variance in pixels.
_OVERFITTING = (0.1, 1.5)


def with_change(wind: Series, frames: Frames, level: Level, carry: Carry) -> Tracks:
    """Adds growth and diffusivity, from how much of each scale survives an interval.

    Noise in a frame does not survive either, and would pass for decay. The frame before it has
    the same cloud and other noise, so it serves as the instrument that tells the two apart.
    """
    bands, durations = Bands(level.images, symmetric=False), frames.durations
    shifts = (frames.to_wind.inverse() @ wind.estimates.T[..., None])[..., 0] / level.factor
    spacing = level.factor * torch.from_numpy(frames.ground).norm(dim=0)
    typical, area = durations.median(), spacing.prod()
    stretch = area / spacing.square()
    # Growth and spread (in pixels squared) over a typical interval.
    change = shifts.new_zeros(2)

    def problem(index: int) -> Problem:
        share = durations[index] / typical
        spread = diffuse(level.images[index], *(change[1] * share * stretch).float())
        predicted, weight = carry(level, spread * torch.exp(change[0] * share), index, index + 1)
        before, earlier_weight = carry(level, level.images[index - 1], index - 1, index + 1)
        first, second = (
            torch.stack([x, laplacian(x, *stretch.tolist())]) for x in (before, predicted)
        )
        window = torch.minimum(weight, earlier_weight) * level.known[index + 1]
        return Problem(level.images[index + 1] - predicted, first, share * second, window)

    usable = [i for i in range(1, len(shifts)) if shifts[i - 1 : i + 1].isfinite().all()]
    fits = {}
    if usable:
        # The common value is only a point to expand about, so a sample of intervals will do.
        for _ in range(_MAX_SWEEPS):
            sums = [
                bands.sums(bands.spectra(problem(index)))
                for index in usable[:: max(1, len(usable) // 4)]
            ]
            total = Sums.total(sums)
            weights = bands.weights(total, len(sums))
            jacobian, score = weighted(total.jacobian, weights), weighted(total.score, weights)
            step = torch.linalg.pinv(jacobian) @ score
            before = change.clone()
            change += step / step[0].abs().clamp(min=0.5) / 2
            change[1].clamp_(min=0)
            if ((change - before).abs() < 0.02 + 0.05 * change.abs()).all():
                break
        scores = {i: Score.of(bands, problem(i), weights, shifts[i]) for i in usable}
        fits = _fits(scores, durations / typical)
    estimates = torch.full_like(shifts, math.nan)
    for index, fit in fits.items():
        estimates[index] = change + fit.step
    units = torch.stack([1 / typical, area / typical])
    variances = wind.covariance.diagonal(0, 1, 2) * durations.square() / area
    doubt = variances[wind.estimates.isfinite()].median()
    floors = torch.hypot(units.new_tensor(_FLOORS), doubt * units.new_tensor(_OVERFITTING))
    floors = (units * floors).expand_as(shifts)
    both = to_series(estimates * units, fits, units.diag().expand(len(shifts), 2, 2), floors)
    growth, diffusivity = (Series(a[None], b[None]) for a, b in zip(*both, strict=True))
    return Tracks(wind, growth, diffusivity)


def _fits(scores: dict[int, Score], shares: Tensor) -> dict[int, Fit]:
    """Each interval's step, by a Jacobian that is predicted from its instrument.

    Its own holds the same noise as its score, which would bias every step alike.
    """
    grams = {index: shares[index] * score.gram for index, score in scores.items()}
    jacobian = torch.stack([score.jacobian for score in scores.values()]).sum(0)
    relation = torch.linalg.pinv(torch.stack([*grams.values()]).sum(0)) @ jacobian
    inverses = {i: torch.linalg.inv_ex(gram @ relation).inverse for i, gram in grams.items()}
    fits = {index: scores[index].fit(inverse) for index, inverse in inverses.items()}
    return {index: fit for index, fit in fits.items() if fit.covariance.isfinite().all()}
