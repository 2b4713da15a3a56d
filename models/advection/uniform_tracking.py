"""Fitting a uniform wind to each interval between frames, with honest errors.

This reduces the images to one estimate of each parameter an interval, and the covariance of their
errors. What is left for inference costs the same whatever the size of the frames.
"""

import math

import torch
from torch import Tensor

from mizzle.models.advection.change import with_change
from mizzle.models.advection.filters import slopes
from mizzle.models.advection.first_look import first_look, nothing_to_follow, report_lost
from mizzle.models.advection.frames import Frames
from mizzle.models.advection.images import Level
from mizzle.models.advection.regression import Bands, Problem, Sums, weighted
from mizzle.models.advection.resampling import translate
from mizzle.models.advection.series import SHIFT_FLOOR, Fit, Score, Tracks, to_series

# Larger frames are coarsened: the wind varies by far more than their extra pixels could tell.
_MOST_PIXELS = 1200**2
_MAX_SWEEPS = 10
# A pattern this much weaker one way than the other is stripes, which hide motion along them.
_STRIPES = 0.02


def track(frames: Frames) -> Tracks:
    start = first_look(frames, _MOST_PIXELS)
    if not start.match.found:
        raise nothing_to_follow(frames)
    shifts, finest = start.match.shifts, start.levels[0].factor
    for level in reversed(start.levels[: start.depth + 1]):
        shifts, fits = _refine_shifts(level, shifts, errors=level.factor == finest)
    to_wind = frames.to_wind
    floors = SHIFT_FLOOR * finest * to_wind.norm(dim=2)
    wind = to_series((to_wind @ shifts[..., None])[..., 0], fits, finest * to_wind, floors)
    report_lost(int(shifts.isnan().any(1).sum()), frames)

    def carry(level: Level, image: Tensor, first: int, last: int) -> tuple[Tensor, Tensor]:
        return _carried(image, level.known[first], shifts[first:last].sum(0) / level.factor)

    return with_change(wind, frames, start.uncompressed(), carry)


def _carried(image: Tensor, known: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """`image` moved by `shift`, and a weight that fades where it is not known."""
    shift = shift.to(image)
    moved = translate(image, *shift)
    fades = []
    for size, offset in zip(moved.shape, shift.tolist(), strict=True):
        places = torch.arange(size, dtype=moved.dtype, device=moved.device)
        depth = torch.minimum(places - max(offset, 0), size - 1 + min(offset, 0) - places) - 1
        fades.append(torch.sin((depth / max(3, size / 16)).clamp(0, 1) * math.pi / 2).square())
    weight = torch.outer(*fades)
    if not known.all():
        weight = weight * translate(known.to(moved.dtype), *shift).clamp(0, 1) ** 2
    return moved, weight


def _refine_shifts(level: Level, shifts: Tensor, *, errors: bool) -> tuple[Tensor, dict[int, Fit]]:
    """Newton steps on each shift, until the moved frame leaves no trace of its slope behind."""
    bands, shifts = Bands(level.images, symmetric=True), shifts / level.factor

    def problem(index: int) -> Problem:
        earlier, weight = _carried(level.images[index], level.known[index], shifts[index])
        later, window = level.images[index + 1], weight * level.known[index + 1]
        return Problem(earlier - later, slopes(earlier), slopes(later), window)

    moving = [index for index in range(len(shifts)) if shifts[index].isfinite().all()]
    sums: dict[int, Sums] = {}
    for _ in range(_MAX_SWEEPS if errors else 2):
        sums |= {index: bands.sums(bands.spectra(problem(index))) for index in moving}
        weights = bands.weights(Sums.total(sums.values()), len(sums))
        steps = {index: _shift_step(sums[index], weights) for index in moving}
        for index, step in steps.items():
            shifts[index] += step / step.norm().clamp(min=1)
        moving = [index for index, step in steps.items() if step.norm() > 2 * SHIFT_FLOOR]
        if not moving:
            break
    fits = {}
    for index in sums if errors else ():
        score = Score.of(bands, problem(index), weights, shifts[index])
        fit = score.fit(_inverse_for_shift(score.jacobian))
        strengths, directions = torch.linalg.eigh(score.jacobian)
        if not (strengths[1] > 0 and fit.covariance.isfinite().all()):
            shifts[index] = math.nan
            continue
        shifts[index] += fit.step / fit.step.norm().clamp(min=1)
        if strengths[0] < _STRIPES * strengths[1]:
            unseen = max(bands.shape) * directions[:, 0]
            fit = fit._replace(covariance=fit.covariance + torch.outer(unseen, unseen))
        fits[index] = fit
    return shifts * level.factor, fits


def _inverse_for_shift(jacobian: Tensor) -> Tensor:
    strengths, directions = torch.linalg.eigh(jacobian)
    strengths = strengths.clamp(min=_STRIPES * float(strengths[1]))
    inverse: Tensor = (directions * torch.where(strengths > 0, 1 / strengths, 0.0)) @ directions.T
    return inverse


def _shift_step(sums: Sums, weights: Tensor) -> Tensor:
    return _inverse_for_shift(weighted(sums.jacobian, weights)) @ weighted(sums.score, weights)
