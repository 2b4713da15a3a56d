"""What tracking starts from, for a uniform wind or a field: prepared frames, and rough shifts."""

import logging
from typing import NamedTuple

from torch import Tensor

from mizzle.errors import DataError
from mizzle.models.advection.frames import Frames
from mizzle.models.advection.images import Level, compress, pyramid, standardise
from mizzle.models.advection.matching import REACH, Match, search

_SEARCH_SIDE = 96

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    # Without their background, if they have one; and at each resolution, compressed too.
    images: Tensor
    levels: list[Level]
    match: Match
    # The level that was searched.
    depth: int

    def uncompressed(self) -> Level:
        """The level that is one finer than the search's, with the cells at their own strength."""
        return pyramid(self.images, _SEARCH_SIDE, self.levels[0].factor)[max(self.depth - 1, 0)]


def first_look(frames: Frames, most_pixels: int) -> Start:
    images, factor = standardise(frames, most_pixels)
    levels = pyramid(compress(images), _SEARCH_SIDE, factor)
    match, depth = _find_shifts(levels, frames.durations)
    if match.found and (moving := _match_over_background(levels[depth], frames.durations, match)):
        images, match = _without_background(images), moving
        levels = pyramid(compress(images), _SEARCH_SIDE, factor)
    return Start(images, levels, match, depth)


def report_lost(lost: int, frames: Frames) -> None:
    intervals = len(frames.durations)
    if lost == intervals:
        raise nothing_to_follow(frames)
    if lost:
        logger.warning(
            "No motion shows in %d of %d intervals, which are left out.", lost, intervals
        )


def _without_background(images: Tensor) -> Tensor:
    """The frames less their mean, which takes out whatever lies still under the cloud."""
    return images - images.nanmean(0)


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
    other = search(level._replace(images=_without_background(level.images)), durations)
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
