"""Fitting the advection model to each interval between frames, with honest errors.

This reduces the images to one estimate of each parameter an interval, and the covariance of their
errors. What is left for inference costs the same whatever the size of the frames.
"""

import logging
import math
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.errors import DataError
from mizzle.models.advection import images as prepare
from mizzle.models.advection.change import fit_change
from mizzle.models.advection.frames import Frames
from mizzle.models.advection.images import Level
from mizzle.models.advection.matching import REACH, Match, search
from mizzle.models.advection.regression import Bands, Problem, Sums, weighted
from mizzle.models.advection.resampling import translate
from mizzle.models.advection.series import Fit, Series, fit_with_errors, to_series

_SEARCH_SIDE = 96
# Larger frames are coarsened: the wind varies by far more than their extra pixels could tell.
_MOST_PIXELS = 1200**2
_MAX_SWEEPS = 10
# What interpolation may add to every estimate alike, in pixels.
SHIFT_FLOOR = 0.01
# A pattern this much weaker one way than the other is stripes, which hide motion along them.
_STRIPES = 0.02

logger = logging.getLogger(__name__)


class Tracks(NamedTuple):
    """In SI units. The wind's components are east and north."""

    wind: Series
    growth: Series
    diffusivity: Series


class Start(NamedTuple):
    """Frames that are ready for tracking, and the shifts that a search of them found."""

    # Without their background, if they have one; and at each resolution, compressed too.
    images: Tensor
    levels: list[Level]
    match: Match
    # The level that was searched.
    depth: int


def first_look(frames: Frames, most_pixels: int) -> Start:
    images, factor = prepare.standardise(frames, most_pixels)
    durations = torch.from_numpy(frames.seconds).diff()
    levels = prepare.pyramid(prepare.compress(images), _SEARCH_SIDE, factor)
    match, depth = _find_shifts(levels, durations)
    if match.found and (moving := _match_over_background(levels[depth], durations, match)):
        images, match = prepare.without_background(images), moving
        levels = prepare.pyramid(prepare.compress(images), _SEARCH_SIDE, factor)
    return Start(images, levels, match, depth)


def level_for_change(start: Start) -> Level:
    return prepare.pyramid(start.images, _SEARCH_SIDE, start.levels[0].factor)[
        max(start.depth - 1, 0)
    ]


def track(frames: Frames) -> Tracks:
    start, durations = first_look(frames, _MOST_PIXELS), torch.from_numpy(frames.seconds).diff()
    if not start.match.found:
        raise nothing_to_follow(frames)
    shifts, finest = start.match.shifts, start.levels[0].factor
    for level in reversed(start.levels[: start.depth + 1]):
        shifts, fits = _refine_shifts(level, shifts, errors=level.factor == finest)
    ground = torch.from_numpy(frames.ground.copy())
    to_wind = ground / durations[:, None, None]
    floors = SHIFT_FLOOR * finest * to_wind.norm(dim=2)
    wind = to_series((to_wind @ shifts[..., None])[..., 0], fits, finest * to_wind, floors)
    report_lost(int(shifts.isnan().any(1).sum()), frames)
    level = level_for_change(start)
    shifts = shifts / level.factor

    def carry(image: Tensor, first: int, last: int) -> tuple[Tensor, Tensor]:
        return _carried(level, first, shifts[first:last].sum(0), image)

    spacing = level.factor * ground.norm(dim=0)
    return Tracks(wind, *fit_change(level, carry, shifts, durations, spacing))


def report_lost(lost: int, frames: Frames) -> None:
    intervals = len(frames.seconds) - 1
    if lost == intervals:
        raise nothing_to_follow(frames)
    if lost:
        logger.warning(
            "No motion shows in %d of %d intervals, which are left out.", lost, intervals
        )


def _find_shifts(levels: list[Level], durations: Tensor) -> tuple[Match, int]:
    """The match at the coarsest level that shows most of the shifts, and which level that is."""
    matches = {}
    for depth in reversed(range(len(levels))):
        matches[depth] = search(levels[depth], durations)
        if 2 * matches[depth].found > len(durations):
            break
    depth = max(matches, key=lambda depth: matches[depth].found)
    return matches[depth], depth


def _match_over_background(level: Level, durations: Tensor, plain: Match) -> Match | None:
    """The match with the frames' mean taken out, if a fixed background is holding `plain` back.

    The mean holds a trace of the cloud too, so without a background the plain match is better.
    """
    if len(durations) < 2:
        return None
    other = search(level._replace(images=prepare.without_background(level.images)), durations)
    travel, plain_travel = (
        m.shifts.nanmedian(0).values.norm() / level.factor for m in (other, plain)
    )
    captured = plain_travel < 0.7 and travel > 1.5 and 2 * other.found > len(durations)
    # Less their mean, a few frames of a creeping pattern seem to move fast, though faintly.
    captured = captured and (plain_travel < 0.25 or other.support > 0.25 * plain.support)
    return other if captured or other.support > plain.support else None


def nothing_to_follow(frames: Frames) -> DataError:
    return DataError(
        f"There is no cloud to follow: no pattern in {frames.images.name!r} carries over from one "
        f"frame to the next. The frames may hold only noise, or the cloud may cross more than "
        f"{REACH:.0%} of the frame between them."
    )


def _carried(
    level: Level, index: int, shift: Tensor, image: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Frame `index` moved by `shift`, and a weight that fades where it is not known."""
    moved, _ = translate(level.images[index] if image is None else image, *shift)
    fades = []
    for size, offset in zip(moved.shape, shift.tolist(), strict=True):
        places = torch.arange(size, dtype=moved.dtype, device=moved.device)
        depth = torch.minimum(places - max(offset, 0), size - 1 + min(offset, 0) - places) - 1
        fades.append(torch.sin((depth / max(3, size / 16)).clamp(0, 1) * math.pi / 2).square())
    weight = torch.outer(*fades)
    if not level.known[index].all():
        weight = weight * translate(level.known[index].to(moved.dtype), *shift)[0].clamp(0, 1) ** 2
    return moved, weight


def _refine_shifts(level: Level, shifts: Tensor, *, errors: bool) -> tuple[Tensor, dict[int, Fit]]:
    """Newton steps on each shift, until the moved frame leaves no trace of its slope behind."""
    bands, shifts = Bands(level.images, symmetric=True), shifts / level.factor

    def problem(index: int) -> Problem:
        earlier, weight = _carried(level, index, shifts[index])
        later, window = level.images[index + 1], weight * level.known[index + 1]
        return Problem(earlier - later, prepare.slopes(earlier), prepare.slopes(later), window)

    moving = [index for index in range(len(shifts)) if shifts[index].isfinite().all()]
    sums: dict[int, Sums] = {}
    for _ in range(_MAX_SWEEPS if errors else 2):
        sums |= {index: bands.sums(problem(index)) for index in moving}
        weights = bands.weights(list(sums.values()))
        steps = {index: _shift_step(sums[index], weights) for index in moving}
        for index, step in steps.items():
            shifts[index] += step / step.norm().clamp(min=1)
        moving = [index for index, step in steps.items() if step.norm() > 2 * SHIFT_FLOOR]
        if not moving:
            break
    fits = {}
    for index in sums if errors else ():
        fit = fit_with_errors(bands, problem(index), weights, shifts[index], _inverse_for_shift)
        strengths, directions = torch.linalg.eigh(weighted(sums[index].jacobian, weights))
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
