"""Smoothing, differencing and filling images, and making random ones."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

_Array = TypeVar("_Array", Tensor, NDArray[Any])


def thinned(values: _Array, about: int) -> _Array:
    """An even sample of them. The stride is odd, or it would keep to a few columns of an image."""
    return values[:: 1 + 2 * (len(values) // (2 * about))]


def frequencies(shape: Sequence[int], like: Tensor) -> Tensor:
    """Cycles a pixel, for each wave of an image's half spectrum."""
    down = torch.fft.fftfreq(shape[0], dtype=like.dtype, device=like.device)[:, None]
    return torch.hypot(down, torch.fft.rfftfreq(shape[1], dtype=like.dtype, device=like.device))


def _padded(image: Tensor, width: int) -> Tensor:
    return functional.pad(image[None], (width,) * 4, mode="replicate")[0]


def blur(image: Tensor, passes: int) -> Tensor:
    """Binomial smoothing: each pass adds half a pixel squared of variance."""
    image = _padded(image, passes)
    for _ in range(2 * passes):
        image = image[1:] + image[:-1]
        image = image[:, 1:] + image[:, :-1]
    return image / 16.0**passes


def halve(image: Tensor) -> Tensor:
    return functional.avg_pool2d(image[None], 2, ceil_mode=True)[0]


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


def smoothed(image: Tensor, share: float) -> Tensor:
    """By a Gaussian whose deviation is that `share` of the image's length."""
    amount = image.new_tensor((share * max(image.shape)) ** 2 / 2)
    return diffuse(image, amount, amount)


def laplacian(image: Tensor, down: float = 1.0, across: float = 1.0) -> Tensor:
    wide = _padded(image, 1)
    rows = wide[2:, 1:-1] + wide[:-2, 1:-1] - 2 * image
    return down * rows + across * (wide[1:-1, 2:] + wide[1:-1, :-2] - 2 * image)


def odd_differences(image: Tensor, weight: float) -> list[Tensor]:
    """For each axis, `weight` times the difference over two pixels less that over four."""
    wide, both = _padded(image, 2), []
    for axis, strip in enumerate((wide[:, 2:-2], wide[2:-2])):
        a, b, _, c, d = (strip.narrow(axis, start, image.shape[axis]) for start in range(5))
        both.append((a - d).add_(c - b, alpha=weight))
    return both


def slopes(image: Tensor) -> Tensor:
    """The derivatives along rows and columns, to fourth order."""
    return torch.stack(odd_differences(image, 8)).div_(12)


def fill_gaps(image: Tensor, known: Tensor) -> Tensor:
    """Each gap takes its values from the finest coarsening of the image that covers it."""
    if known.all():
        return image
    if not known.any():
        return torch.zeros_like(image)
    zeroed, weight = torch.where(known, image, 0.0), known.to(image.dtype)
    near = blur(weight, 1)
    image = torch.where(known, image, blur(zeroed, 1) / near)
    coarse_weight = halve(weight)
    coarse = fill_gaps(halve(zeroed) / coarse_weight, coarse_weight > 0)
    smooth = functional.interpolate(coarse[None, None], scale_factor=2, mode="bilinear")[0, 0]
    return torch.where(near > 0, image, smooth[: image.shape[0], : image.shape[1]])


def random_field(
    shape: Sequence[int], length: float, generator: torch.Generator, decay: float = 1.5
) -> Tensor:
    """A Matern field of unit variance, correlated over a few times `length` pixels."""
    white = torch.randn(*shape, generator=generator, dtype=torch.float64, device=generator.device)
    spectrum = (1 + (2 * math.pi * length * frequencies(shape, white)) ** 2) ** -decay
    field: Tensor = torch.fft.irfft2(torch.fft.rfft2(white) * spectrum, white.shape)
    return field / field.std()


def random_cloud(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    cloud = functional.softplus(2 * random_field(shape, 3.0, generator))
    return cloud / cloud.std()
