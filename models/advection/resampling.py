"""Moving and spreading images: by one shift, along a wind field, and by diffusion."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def translate(images: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Move images by any number of pixels. Also returns how far each pixel came from inside.

    Cubic convolution has a continuous derivative in the shift, and never amplifies a wave.
    """
    images, inside_rows = _translate_axis(images, rows[..., None, None], -2)
    images, inside_columns = _translate_axis(images, columns[..., None, None], -1)
    return images, inside_rows * inside_columns


def _translate_axis(images: Tensor, shift: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    size = images.shape[axis]
    places = torch.arange(-1, size + 2, device=images.device).view(-1, *[1] * (-1 - axis))
    whole = torch.floor(-shift).detach().nan_to_num(0.0).clamp(-size - 2, size + 2)
    images, taps = _gatherable(images, (places + whole.long()).clamp(0, size - 1), axis)
    window = images.gather(axis, taps)

    t = (-shift - whole).clamp(0, 1)
    weights = (
        t * (t * (2 - t) - 1) / 2,
        t * t * (3 * t - 5) / 2 + 1,
        t * (t * (4 - 3 * t) + 1) / 2,
        t * t * (t - 1) / 2,
    )
    moved = weights[0] * window.narrow(axis, 0, size)
    for offset in (1, 2, 3):
        moved = torch.addcmul(moved, weights[offset], window.narrow(axis, offset, size))
    source = places[1:-2] - shift
    return moved, torch.minimum(source + 1, size - source).clamp(0, 1)


def _gatherable(images: Tensor, taps: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """`images` and `taps` expanded to agree on every axis but `axis`."""
    shape = list(torch.broadcast_tensors(images.narrow(axis, 0, 1), taps)[0].shape)
    taps = taps.expand(shape)
    shape[axis] = images.shape[axis]
    return images.expand(shape), taps


class Places(NamedTuple):
    """Positions in an image, made ready for `look_up`. Leading axes are a batch."""

    # As grid_sample takes them: column then row along the last axis, from -1 to 1.
    grid: Tensor
    # The weight of the second difference along each axis.
    down: Tensor
    across: Tensor

    @classmethod
    def at(cls, rows: Tensor, columns: Tensor, shape: Sequence[int]) -> "Places":
        grid, weights = [], []
        for place, size in zip((rows, columns), shape, strict=True):
            grid.append((place * (2 / (size - 1)) - 1).clamp(-1, 1))
            # By grid_sample's own arithmetic, so that both choose the same side of a whole number.
            t = ((grid[-1] + 1) * ((size - 1) / 2)).frac()
            weights.append(torch.addcmul(t, t, t, value=-1) * -0.5)
        return cls(torch.stack(grid[::-1], -1), *weights)


def look_up(layers: Tensor, places: Places) -> Tensor:
    """`layers` (..., layer, row, column) at `places`, by the cubic convolution of `translate`.

    That equals linear interpolation of an image plus t (t - 1) / 2 times that of its second
    difference. torch's own bicubic kernel misplaces a slope and amplifies some waves.
    """
    both = torch.cat([layers, _second_difference(layers, -1)], -3)
    plain, curved = (look_up_linearly(x, places.grid) for x in (both, _second_difference(both, -2)))
    value, curvature = torch.addcmul(plain, curved, places.down.unsqueeze(-3)).chunk(2, -3)
    return torch.addcmul(value, curvature, places.across.unsqueeze(-3))


def look_up_linearly(layers: Tensor, grid: Tensor) -> Tensor:
    batch = np.broadcast_shapes(layers.shape[:-3], grid.shape[:-3])
    flat = (x.expand(*batch, *x.shape[-3:]).reshape(-1, *x.shape[-3:]) for x in (layers, grid))
    images, places = flat
    found = functional.grid_sample(images, places, padding_mode="border", align_corners=True)
    return found.view(*batch, *found.shape[1:])


def _second_difference(images: Tensor, axis: int) -> Tensor:
    edges = images.narrow(axis, 0, 1), images.narrow(axis, -1, 1)
    return torch.diff(images, 2, axis, *edges)


def share_inside(rows: Tensor, columns: Tensor, shape: Sequence[int]) -> Tensor:
    """One for a position in the image, falling to zero a pixel beyond its edge."""
    down, across = (
        ((size + 1) / 2 - (place - (size - 1) / 2).abs()).clamp(0, 1)
        for place, size in zip((rows, columns), shape, strict=True)
    )
    return down * across


def pixel_places(like: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column of each pixel, shaped to broadcast."""
    rows, columns = (torch.arange(n, dtype=like.dtype, device=like.device) for n in like.shape[-2:])
    return rows[:, None], columns


def upwind(shift: Tensor) -> tuple[Tensor, Tensor]:
    """The row and column that `shift` (..., 2, row, column) leads to, by the midpoint rule."""
    places = pixel_places(shift)
    halfway = [
        torch.add(place * (2 / (size - 1)) - 1, part, alpha=1 / (size - 1))
        for place, size, part in zip(places, shift.shape[-2:], shift.unbind(-3), strict=True)
    ]
    down, across = look_up_linearly(shift, torch.stack(halfway[::-1], -1)).unbind(-3)
    return places[0] + down, places[1] + across


def diffuse(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Solve the five-point diffusion equation exactly, with no flux through the edges.

    `down` and `across` are diffusivity times time, in pixels squared.
    """
    for axis, amount in ((-2, down), (-1, across)):
        size = images.shape[axis]
        waves = torch.arange(size + 1, dtype=images.dtype, device=images.device) * (math.pi / size)
        rates = (2 - 2 * waves.cos()).view(-1, *[1] * (-1 - axis))
        spectrum = torch.fft.rfft(torch.cat([images, images.flip(axis)], axis), dim=axis)
        damped = spectrum * torch.exp(-amount[..., None, None] * rates)
        images = torch.fft.irfft(damped, dim=axis).narrow(axis, 0, size)
    return images
