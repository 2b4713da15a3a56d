"""An image carried by a uniform wind, with diffusion and growth or decay."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from mizzle import dist
from mizzle.dynamics.base import Dynamics, Parameter, State, Variable
from mizzle.dynamics.grid import Grid

_WIND = dist.Normal(0.0, 20.0)
PARAMETERS = {
    "u": Parameter("motion towards the east", "m s-1", 0.0, _WIND),
    "v": Parameter("motion towards the north", "m s-1", 0.0, _WIND),
    "diffusivity": Parameter(
        "spreading of the pattern", "m2 s-1", 0.0, dist.LogNormal(math.log(300), 1.5), (0, math.inf)
    ),
    "growth": Parameter("relative growth; decay if negative", "s-1", 0.0, dist.Normal(0.0, 1e-3)),
}


class CloudAdvection(Dynamics):
    """dc/dt = -u dc/dx - v dc/dy + diffusivity (d2c/dx2 + d2c/dy2) + growth c

    The grid has even axes `y` and `x`, in either direction. A step looks upwind for each pixel,
    then diffuses and grows exactly, so it is stable for any wind and any `dt`. Cloud leaves at the
    edges, and `inflow` comes in; NaN there marks what comes in as unknown. Missing pixels (NaN)
    travel with the wind, and do not spoil their neighbours.
    """

    parameters = PARAMETERS
    takes_batches = allows_gaps = True

    def __init__(self, grid: Grid, inflow: float = 0.0) -> None:
        self.grid, self.inflow = grid, inflow
        self.variables = {"cloud": Variable("cloud or rain", "1", ("y", "x"))}
        self._spacing = (grid.spacing("y"), grid.spacing("x"))

    def step(self, state: State, params: Mapping[str, Tensor], time: float, dt: float) -> State:
        cloud, (dy, dx) = state["cloud"], self._spacing
        # Moving the share of each pixel that is known, beside its value, lets gaps be divided out.
        known = ~cloud.isnan()
        layers = torch.stack([torch.where(known, cloud, 0.0), known.to(cloud.dtype)], -3)
        u, v, diffusivity, growth = (params[name][..., None] for name in PARAMETERS)

        layers, inside = translate(layers, v * dt / dy, u * dt / dx)
        entering = [0.0, 0.0] if math.isnan(self.inflow) else [self.inflow, 1.0]
        layers = torch.lerp(layers.new_tensor(entering)[:, None, None], layers, inside)
        layers = diffuse(layers, diffusivity * dt / dy**2, diffusivity * dt / dx**2)

        value, share = layers.unbind(-3)
        cloud = value / share.clamp(min=0.5) * torch.exp(growth * dt)[..., None]
        return {"cloud": torch.where(share >= 0.5, cloud, math.nan)}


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
