"""Preparing frames for tracking: scaling, gaps, fixed features and coarser copies."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mizzle.errors import DataError
from mizzle.execution.tensors import as_floats
from mizzle.models.advection.filters import blur, fill_gaps, halve, laplacian, thinned
from mizzle.models.advection.frames import Frames

_FEWEST_FRAMES_FOR_FIXED_FEATURES = 4
# A rise that correlates this well with the frame is growth.
_LIKE_GROWTH = 0.95


class Level(NamedTuple):
    """Frames at one resolution, with their gaps filled smoothly."""

    images: Tensor
    known: Tensor
    # Original pixels along each side of one of these.
    factor: int


def standardise(frames: Frames, most_pixels: int) -> tuple[Tensor, int]:
    """The frames in units of their own spread, with NaN where they say nothing about motion.

    They are coarsened to at most `most_pixels` each, by the factor that is returned too. They are
    in float32, which is quicker and far finer than any frame's noise.
    """
    given, factor = frames.images.to_numpy(), 1
    while given[0].size > most_pixels * factor**2 and min(given.shape[1:]) >= 64 * factor:
        factor *= 2
    filled = filled_areas(given)
    values = np.stack([_coarsened(frame, filled, factor) for frame in given])
    known = values[~np.isnan(values)]
    if not len(known):
        raise DataError(
            f"There is no cloud to follow: every pixel of {frames.images.name!r} is missing."
        )
    if not (np.fmax.reduce(values, (1, 2)) > np.fmin.reduce(values, (1, 2))).any():
        raise DataError(
            f"There is no cloud to follow: every frame of {frames.images.name!r} is blank."
        )
    if _accumulates(values):
        raise DataError(
            f"No pixel of {frames.images.name!r} ever falls, so it is a running total, where old "
            f"rain stays put. Give its change in each interval: data.diff({frames.time!r})."
        )
    centre = np.median(thinned(known, 2**19))
    values -= centre
    known -= centre
    values /= np.abs(known, out=known).mean()
    del known
    images = torch.from_numpy(values).float()
    del values
    images.masked_fill_(_fixed_features(images), math.nan)
    # Two dry frames are alike, which would pass for a calm.
    pixels = images.numpy()
    low, high = np.fmin.reduce(pixels, (1, 2)), np.fmax.reduce(pixels, (1, 2))
    pixels[np.isclose(low, high, rtol=1e-6, atol=1e-12)] = np.nan
    return images, factor


def _accumulates(values: NDArray[np.float64]) -> bool:
    """Whether the frames never fall but for rounding, and rise unlike a pattern that grows."""
    changes = (later - earlier for earlier, later in pairwise(values))
    if len(values) < 3 or any(
        np.fmin.reduce(change, None) < -1e-3 * np.fmax.reduce(change, None) for change in changes
    ):
        return False
    rise = values[-1] - values[0]
    dry_somewhere = np.fmin.reduce(rise, None) < 1e-3 * np.fmax.reduce(rise, None)
    if not (dry_somewhere or np.nanstd(values[-1]) > 1.2 * np.nanstd(values[0])):
        return False  # The whole scene rises together, as a temperature does in the morning.
    middle = values[len(values) // 2]
    total, rise = (
        torch.from_numpy(np.nan_to_num(x).ravel()) for x in (middle, values[-1] - middle)
    )
    return bool(torch.corrcoef(torch.stack([total, rise]))[0, 1] < _LIKE_GROWTH)


def _coarsened(frame: NDArray[Any], filled: NDArray[np.bool_], factor: int) -> NDArray[np.float64]:
    values = as_floats(frame)
    values[np.isinf(values) | filled] = np.nan
    if factor == 1:
        return values
    image = torch.from_numpy(values)
    known = ~image.isnan()
    layers = [image.nan_to_num_(0.0), known.to(image.dtype)]
    for _ in range(factor.bit_length() - 1):
        layers = [halve(blur(layer, 1)) for layer in layers]
    return torch.where(layers[1] >= 0.5, layers[0] / layers[1], math.nan).numpy()


def filled_areas(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Areas that never change, and end in a cliff: a code for "no data", such as -999 or 255."""
    constant: NDArray[np.bool_] = (values == values[0]).all(0) & np.isfinite(values[0])
    if not constant.any() or constant.all():
        return np.zeros_like(constant)
    from scipy import ndimage

    areas, count = ndimage.label(constant)
    sample = as_floats(values[:: 1 + len(values) // 4])
    sample[np.isinf(sample)] = np.nan
    # Each pair of neighbours: how far apart their values are, and the areas that they lie in.
    jumps = np.concatenate([np.abs(np.diff(sample, axis=axis)).mean(0).ravel() for axis in (1, 2)])
    first = np.concatenate([areas[1:].ravel(), areas[:, 1:].ravel()])
    second = np.concatenate([areas[:-1].ravel(), areas[:, :-1].ravel()])
    inside, edge = (first == 0) & (second == 0) & (jumps > 0), (first != second) & ~np.isnan(jumps)
    if not inside.any():
        return np.zeros_like(constant)
    beside = np.maximum(first, second)[edge]
    steep = np.bincount(beside, jumps[edge] > 10 * jumps[inside].mean(), count + 1)
    return np.asarray((steep > 0.7 * np.bincount(beside, minlength=count + 1))[areas])


def compress(images: Tensor) -> Tensor:
    """Rein in the brightest cells. Any change of scale moves with the wind just as they do."""
    return torch.asinh(images / 2)


def _fixed_features(images: Tensor) -> Tensor:
    """Clutter, and the edge of a radar's range: detail that stays put while the rest moves."""
    nowhere = torch.zeros_like(images[0], dtype=torch.bool)
    if len(images) < _FEWEST_FRAMES_FOR_FIXED_FEATURES:
        return nowhere
    total, squares, count = (torch.zeros_like(images[0]) for _ in range(3))
    changes = nowhere
    for index, image in enumerate(images):
        changes = changes | ((image - images[index - 1]).abs() > 0)
        detail = laplacian(compress(image))
        count += ~detail.isnan()
        detail = detail.nan_to_num(0.0)
        total, squares = total + detail, squares + detail.square()
    # The mean product of the detail in two different frames, over its mean square.
    shared, own = (blur(x, 3) for x in (total.square() - squares, squares * (count - 1)))
    steady = shared > 0.45 * own
    if not changes.any() or (steady & changes).sum() > 0.6 * changes.sum():
        return nowhere  # The whole pattern is nearly at rest.
    fixed = steady & (own > 4 * own[changes].median())
    if not fixed.any():
        return nowhere
    from scipy import ndimage

    # Beyond the edge of its range a radar stores a constant, which is no observation either.
    grown = ndimage.binary_propagation(fixed.numpy(), mask=(fixed | ~changes).numpy())
    return torch.from_numpy(grown)


def pyramid(images: Tensor, smallest_side: int, factor: int) -> list[Level]:
    """`images` and ever coarser copies, until one has under twice `smallest_side` a side."""
    known = ~images.isnan()
    filled = torch.stack([fill_gaps(*pair) for pair in zip(images, known, strict=True)])
    return coarsened([Level(filled, known, factor)], smallest_side)


def coarsened(levels: list[Level], smallest_side: int) -> list[Level]:
    finer = levels[-1]
    shape = finer.images.shape[1:]
    if math.prod(shape) < 4 * smallest_side**2 or min(shape) < min(64, 2 * smallest_side):
        return levels
    coarse = torch.stack([halve(blur(image, 1)) for image in finer.images])
    known = torch.stack([halve(mask.to(coarse.dtype)) >= 0.5 for mask in finer.known])
    return coarsened([*levels, Level(coarse, known, 2 * finer.factor)], smallest_side)
