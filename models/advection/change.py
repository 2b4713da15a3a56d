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
from mizzle.models.advection.series import Series, Tracks, fit_with_errors, to_series

# Takes an image of a level from the time of one frame to that of another, with a weight where it
# is known.
Carry: TypeAlias = Callable[[Level, Tensor, int, int], tuple[Tensor, Tensor]]

_MAX_SWEEPS = 10
# What interpolation may add to every estimate alike: relative growth, and pixels squared.
_GROWTH_FLOOR, _SPREAD_FLOOR = 0.002, 0.01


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
        spread = diffuse(level.images[index], *(change[1] * share * stretch))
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
            sums = [bands.sums(problem(index)) for index in usable[:: max(1, len(usable) // 4)]]
            total = Sums.total(sums)
            weights = bands.weights(total, len(sums))
            jacobian, score = weighted(total.jacobian, weights), weighted(total.score, weights)
            step = torch.linalg.pinv(jacobian) @ score
            before = change.clone()
            change += step / step[0].abs().clamp(min=0.5) / 2
            change[1].clamp_(min=0)
            if ((change - before).abs() < 0.02 + 0.05 * change.abs()).all():
                break
        fits = {
            index: fit_with_errors(bands, problem(index), weights, shifts[index], _inverse)
            for index in usable
        }
    fits = {index: fit for index, fit in fits.items() if fit.covariance.isfinite().all()}
    estimates = torch.full_like(shifts, math.nan)
    for index, fit in fits.items():
        estimates[index] = change + fit.step
    units = torch.stack([1 / typical, area / typical])
    floors = (units * units.new_tensor([_GROWTH_FLOOR, _SPREAD_FLOOR])).expand_as(shifts)
    both = to_series(estimates * units, fits, units.diag().expand(len(shifts), 2, 2), floors)
    growth, diffusivity = (Series(a[None], b[None]) for a, b in zip(*both, strict=True))
    return Tracks(wind, growth, diffusivity)


def _inverse(matrix: Tensor) -> Tensor:
    return torch.linalg.inv_ex(matrix).inverse  # type: ignore[no-any-return]
