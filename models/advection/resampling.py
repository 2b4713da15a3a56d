"""Moving images: by one shift, or along a wind field.

Past its edges an image keeps the values there, or with `empty_outside` falls to zero in one pixel.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# A CPU works through a batch in parts of this many values, which stay in its cache.
_CACHED_VALUES = 2**16


def translate(images: Tensor, rows: Tensor, columns: Tensor, empty_outside: bool = False) -> Tensor:
    """Move images by any number of pixels.

    Cubic convolution has a continuous derivative in the shift, and never amplifies a wave.
    """
    images = _translate_axis(images, rows[..., None, None], -2, empty_outside)
    return _translate_axis(images, columns[..., None, None], -1, empty_outside)


def _translate_axis(images: Tensor, shift: Tensor, axis: int, empty_outside: bool) -> Tensor:
    size = images.shape[axis]
    places = torch.arange(-1, size + 2, device=images.device).view(-1, *[1] * (-1 - axis))
    # Clamping the fraction instead would halve the gradient at a whole shift, in some torches.
    shift = shift.clamp(-size - 2, size + 2)
    whole = torch.floor(-shift).detach().nan_to_num(0.0)
    images, taps = _gatherable(images, (places + whole.long()).clamp(0, size - 1), axis)
    window = images.gather(axis, taps)

    t = -shift - whole
    weights = [
        t * (t * (2 - t) - 1) / 2,
        t * t * (3 * t - 5) / 2 + 1,
        t * (t * (4 - 3 * t) + 1) / 2,
        t * t * (t - 1) / 2,
    ]
    if empty_outside:
        source = places[1:-2] - shift
        inside = torch.minimum(source + 1, size - source).clamp(0, 1)
        weights = [weight * inside for weight in weights]
    moved = weights[0] * window.narrow(axis, 0, size)
    for offset in (1, 2, 3):
        moved = torch.addcmul(moved, weights[offset], window.narrow(axis, offset, size))
    return moved


def _gatherable(images: Tensor, taps: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """`images` and `taps` expanded to agree on every axis but `axis`."""
    shape = list(torch.broadcast_tensors(images.narrow(axis, 0, 1), taps)[0].shape)
    taps = taps.expand(shape)
    shape[axis] = images.shape[axis]
    return images.expand(shape), taps


def to_grid(shift: Tensor) -> Tensor:
    """Where each pixel lies once moved by `shift` (..., 2, row, column) along rows and columns.

    A grid has x then y on that axis, each running from -1 to 1, as torch's grid_sample wants.
    """
    return torch.addcmul(resting_grid(shift), shift.flip(-3), 1 / half_sizes(shift))


def resting_grid(like: Tensor) -> Tensor:
    y, x = (torch.linspace(-1, 1, n, dtype=like.dtype, device=like.device) for n in like.shape[-2:])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))


def half_sizes(like: Tensor) -> Tensor:
    """The pixels in one unit of a grid's x and y."""
    x, y = (like.new_full((1, 1), (size - 1) / 2) for size in (like.shape[-1], like.shape[-2]))
    return torch.stack([x, y])


def depth_inside(grid: Tensor, margin: float) -> Tensor:
    """How many pixels inside each place lies, along x and y, from `margin` past the outermost."""
    half = half_sizes(grid)
    return torch.addcmul(half + margin, grid.abs(), half, value=-1)


def fractions(grid: Tensor) -> Tensor:
    """How far each place is from one pixel to the next, along x and y."""
    # By grid_sample's own arithmetic, so that both choose the same side of a whole number.
    return grid.clamp(-1, 1).add_(1).mul_(half_sizes(grid)).frac_()


def bends(grid: Tensor) -> Tensor:
    """t (1 - t), for each of the `fractions` t."""
    t = fractions(grid)
    return torch.addcmul(t, t, t, value=-1)


def look_up(
    layers: Tensor, grid: Tensor, bend: Tensor | None = None, empty_outside: bool = False
) -> Tensor:
    """`layers` (..., layer, row, column) at the places in `grid`, to third order.

    Along one axis, the cubic convolution of `translate` is linear interpolation of the image, less
    t (1 - t) / 2 times that of its second difference. Doing so along both never amplifies a wave.
    torch's own bicubic kernel does, and misplaces a slope.
    """
    bend = bends(grid) if bend is None else bend
    batch = np.broadcast_shapes(layers.shape[:-3], grid.shape[:-3])
    flat = [
        x.expand(*batch, *x.shape[-3:]).reshape(-1, *x.shape[-3:]) for x in (layers, grid, bend)
    ]
    size = max(1, _CACHED_VALUES // layers.shape[-3:].numel()) if layers.is_cpu else len(flat[0])
    blocks = zip(*(x.split(size) for x in flat), strict=True)
    parts = [_look_up(images, places, bent, empty_outside) for images, places, bent in blocks]
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(*batch, *layers.shape[-3:])


def _look_up(layers: Tensor, grid: Tensor, bend: Tensor, empty_outside: bool) -> Tensor:
    wide = functional.pad(layers, (1, 1, 1, 1), mode="replicate")
    across = (wide[..., 1:-1, :-2] + wide[..., 1:-1, 2:]).sub_(layers, alpha=2)
    down = (wide[..., :-2, 1:-1] + wide[..., 2:, 1:-1]).sub_(layers, alpha=2)
    # In one call, since finding the pixels around a place costs as much as reading them.
    found = look_up_linearly(torch.cat([layers, across, down], 1), grid, empty_outside)
    plain, across, down = found.chunk(3, 1)
    bent = torch.addcmul(plain, bend[:, :1], across, value=-0.5)
    return torch.addcmul(bent, bend[:, 1:], down, value=-0.5)


def look_up_linearly(layers: Tensor, grid: Tensor, empty_outside: bool = False) -> Tensor:
    """`layers` and `grid` have the same leading axes."""
    images, places = (x.reshape(-1, *x.shape[-3:]) for x in (layers, grid))
    outside = "zeros" if empty_outside else "border"
    found = functional.grid_sample(images, places.permute(0, 2, 3, 1), "bilinear", outside, True)
    return found.view(layers.shape)
