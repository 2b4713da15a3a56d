"""Fitting the advection model to each interval between frames, with honest errors.

This reduces the images to one estimate of each parameter an interval, and the covariance of their
errors. What is left for inference costs the same whatever the size of the frames.
"""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.errors import DataError
from mizzle.models.advection import images as prepare
from mizzle.models.advection.dynamics import diffuse, translate
from mizzle.models.advection.frames import Frames
from mizzle.models.advection.images import Level
from mizzle.models.advection.matching import REACH, Match, search
from mizzle.models.advection.regression import Bands, Problem, Sums, stationary_covariance, weighted

_SEARCH_SIDE = 96
_MAX_SWEEPS = 10
# What interpolation may add to every estimate alike: pixels, relative growth, and pixels squared.
_SHIFT_FLOOR, _GROWTH_FLOOR, _SPREAD_FLOOR = 0.01, 0.002, 0.01
# A pattern this much weaker one way than the other is stripes, which hide motion along them.
_STRIPES = 0.02

logger = logging.getLogger(__name__)


class Series(NamedTuple):
    """A quantity over the intervals, NaN where an interval says nothing."""

    estimates: Tensor  # component, interval
    covariance: Tensor  # component, interval, interval


class Tracks(NamedTuple):
    """In SI units. The wind's components are east and north."""

    wind: Series
    growth: Series
    diffusivity: Series


class _Fit(NamedTuple):
    """One interval's last step, and what each tile and a stationary model say of its error."""

    step: Tensor
    influence: Tensor
    covariance: Tensor


def track(frames: Frames) -> Tracks:
    images = prepare.standardise(frames)
    durations = torch.from_numpy(frames.seconds).diff()
    levels = prepare.pyramid(prepare.compress(images), _SEARCH_SIDE)
    match, depth = _find_shifts(levels, durations, frames)
    if moving := _match_over_background(levels[depth], durations, match):
        images, match = prepare.without_background(images), moving
        levels = prepare.pyramid(prepare.compress(images), _SEARCH_SIDE)
    shifts = match.shifts
    for level in reversed(levels[: depth + 1]):
        shifts, fits = _refine_shifts(level, shifts, errors=level.factor == 1)
    del levels
    ground = torch.from_numpy(frames.ground.copy())
    to_wind = ground / durations[:, None, None]
    wind = _series(
        (to_wind @ shifts[..., None])[..., 0], fits, to_wind, _SHIFT_FLOOR * to_wind.norm(dim=2)
    )
    lost = int(shifts.isnan().any(1).sum())
    if lost == len(shifts):
        raise _nothing_to_follow(frames)
    if lost:
        logger.warning(
            "No motion shows in %d of %d intervals, which are left out.", lost, len(shifts)
        )
    level = prepare.pyramid(images, _SEARCH_SIDE)[max(depth - 1, 0)]
    change = _fit_change(level, shifts / level.factor, durations, level.factor * ground.norm(dim=0))
    return Tracks(wind, *(Series(a[None], b[None]) for a, b in zip(*change, strict=True)))


def _find_shifts(levels: list[Level], durations: Tensor, frames: Frames) -> tuple[Match, int]:
    """The match at the coarsest level that shows most of the shifts, and which level that is."""
    matches = {}
    for depth in reversed(range(len(levels))):
        matches[depth] = search(levels[depth], durations)
        if 2 * matches[depth].found > len(durations):
            break
    depth = max(matches, key=lambda depth: matches[depth].found)
    if not matches[depth].found:
        raise _nothing_to_follow(frames)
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
    return other if captured or other.support > plain.support else None


def _nothing_to_follow(frames: Frames) -> DataError:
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


def _refine_shifts(level: Level, shifts: Tensor, *, errors: bool) -> tuple[Tensor, dict[int, _Fit]]:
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
        moving = [index for index, step in steps.items() if step.norm() > 2 * _SHIFT_FLOOR]
        if not moving:
            break
    fits = {}
    for index in sums if errors else ():
        fit = _errors(bands, problem(index), weights, shifts[index], _inverse_for_shift)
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


def _errors(
    bands: Bands,
    problem: Problem,
    weights: Tensor,
    shift: Tensor,
    invert: Callable[[Tensor], Tensor],
) -> _Fit:
    sums = bands.sums(problem)
    inverse = invert(weighted(sums.jacobian, weights))
    return _Fit(
        inverse @ weighted(sums.score, weights),
        inverse @ bands.tile_scores(problem, weights, shift),
        inverse @ stationary_covariance(sums, weights, problem.window) @ inverse.T,
    )


def _fit_change(level: Level, shifts: Tensor, durations: Tensor, spacing: Tensor) -> Series:
    """Growth and diffusivity, from how much of each scale survives an interval.

    Noise in a frame does not survive either, and would pass for decay. The frame before it has
    the same cloud and other noise, so it serves as the instrument that tells the two apart.
    """
    bands = Bands(level.images, symmetric=False)
    typical, area = durations.median(), spacing.prod()
    stretch = area / spacing.square()
    # Growth and spread (in pixels squared) over a typical interval.
    change = shifts.new_zeros(2)

    def problem(index: int) -> Problem:
        share = durations[index] / typical
        spread = diffuse(level.images[index], *(change[1] * share * stretch))
        predicted, weight = _carried(
            level, index, shifts[index], spread * torch.exp(change[0] * share)
        )
        before, earlier_weight = _carried(level, index - 1, shifts[index - 1] + shifts[index])
        first, second = (
            torch.stack([x, prepare.laplacian(x, *stretch.tolist())]) for x in (before, predicted)
        )
        window = torch.minimum(weight, earlier_weight) * level.known[index + 1]
        return Problem(level.images[index + 1] - predicted, first, share * second, window)

    usable = [i for i in range(1, len(shifts)) if shifts[i - 1 : i + 1].isfinite().all()]
    fits = {}
    if usable:
        # The common value is only a point to expand about, so a sample of intervals will do.
        for _ in range(_MAX_SWEEPS):
            sums = [bands.sums(problem(index)) for index in usable[:: max(1, len(usable) // 4)]]
            weights = bands.weights(sums)
            score, jacobian, *_ = (
                weighted(torch.stack(x).sum(0), weights) for x in zip(*sums, strict=True)
            )
            step = torch.linalg.pinv(jacobian) @ score
            before = change.clone()
            change += step / step[0].abs().clamp(min=0.5) / 2
            change[1].clamp_(min=0)
            if ((change - before).abs() < 0.02 + 0.05 * change.abs()).all():
                break
        fits = {
            index: _errors(bands, problem(index), weights, shifts[index], _inverse)
            for index in usable
        }
    fits = {index: fit for index, fit in fits.items() if fit.covariance.isfinite().all()}
    estimates = torch.full_like(shifts, math.nan)
    for index, fit in fits.items():
        estimates[index] = change + fit.step
    units = torch.stack([1 / typical, area / typical])
    floors = (units * units.new_tensor([_GROWTH_FLOOR, _SPREAD_FLOOR])).expand_as(shifts)
    return _series(estimates * units, fits, units.diag().expand(len(shifts), 2, 2), floors)


def _inverse(matrix: Tensor) -> Tensor:
    return torch.linalg.inv_ex(matrix).inverse  # type: ignore[no-any-return]


def _series(estimates: Tensor, fits: dict[int, _Fit], to_units: Tensor, floors: Tensor) -> Series:
    """The covariance of the estimates' errors, from one interval to another too.

    A frame's noise enters two intervals, and parts of the frame that move unlike the whole do so
    in all of them. Both show in how the tiles' influences correlate between intervals.
    """
    count = len(estimates)
    covariance = floors.T[:, :, None] * floors.T[:, None] + torch.diag_embed(floors.T.square())
    if not fits:
        return Series(estimates.T, covariance)
    tiles = next(iter(fits.values())).influence.shape[-1]
    influence, variance = estimates.new_zeros(2, 2, count, tiles), estimates.new_zeros(2, count)
    for index, fit in fits.items():
        influence[:, :, index] = to_units[index] @ fit.influence
        variance[:, index] = (to_units[index] @ fit.covariance @ to_units[index].T).diagonal()
    scatter = influence.square().sum(-1).mean(0)
    spread = torch.maximum(variance, scatter * tiles / max(tiles - 1, 1)).sqrt()

    at_end, at_start = (influence / scatter.sqrt()[..., None]).nan_to_num(0.0)
    present = (scatter > 0)[:, :, None] & (scatter > 0)[:, None]
    places = torch.arange(count, device=estimates.device)
    ahead = places - places[:, None]
    lags = ahead.abs()
    adjacent, distant = (
        ((at_end @ at_start.mT) * chosen).sum((1, 2), keepdim=True)
        / (present & chosen).sum((1, 2), keepdim=True).clamp(min=1)
        for chosen in (ahead == 1, ahead > 1)
    )
    lasting = (distant - 1 / math.sqrt(tiles * count * max(count - 3, 1) / 2)).clamp(0, 0.9)
    # These bounds keep the matrix positive definite.
    passing = ((adjacent - lasting) / (1 - lasting)).clamp(-0.48, 0.48)
    correlation = lasting + (1 - lasting) * ((lags == 0) + passing * (lags == 1))
    return Series(estimates.T, covariance + spread[:, :, None] * correlation * spread[:, None])
