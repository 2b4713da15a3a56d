"""Made image sequences with a known wind, for demonstrations and twin experiments."""

import math

import numpy as np
import torch
import xarray as xr

from mizzle.errors import SettingsError
from mizzle.execution.random import Key
from mizzle.execution.tensors import as_tensor
from mizzle.models.advection.dynamics import CloudAdvection, square_grid
from mizzle.models.advection.filters import random_cloud, random_field
from mizzle.models.advection.frames import MAX_FRAMES
from mizzle.settings import positive_number, whole_number

# Pixels along a side of the field that the frames are cut from.
_LARGEST_FIELD = 8192


def make_cloud_sequence(
    u: float,
    v: float,
    *,
    variability: float = 0.5,
    persistence: float = 0.0,
    diffusivity: float = 0.0,
    growth: float = 0.0,
    noise: float = 0.2,
    frames: int = 12,
    size: int = 128,
    spacing: float = 1000.0,
    interval: float = 300.0,
    seed: int | None = None,
) -> xr.Dataset:
    """Random cloud, carried by a wind whose long-run mean is `u` east and `v` north, in m/s.

    Each interval's wind differs from the mean by `variability` (m/s), with a correlation of
    `persistence` from one interval to the next. Each frame has its own spatially correlated error,
    `noise` times as strong as the first frame's pattern. `diffusivity` is in m2/s and `growth` in
    1/s. There are `frames` squares of `size` pixels, `spacing` metres and `interval` seconds apart.
    They are cut from a larger field, so cloud comes in at their edges.
    """
    whole_number("frames", frames, 2, MAX_FRAMES)
    positive_number("interval", interval)
    positive_number("diffusivity", diffusivity, or_zero=True)
    if not abs(persistence) <= 1:
        raise SettingsError(f"persistence is a correlation, so it cannot be {persistence!r}.")
    grid = square_grid(size, spacing)
    generator = Key.from_seed(seed).generator(torch.device("cpu"))
    gusts = torch.randn(frames - 1, 2, generator=generator, dtype=torch.float64, device="cpu")
    for index in range(1, frames - 1):
        gusts[index] = persistence * gusts[index - 1] + math.sqrt(1 - persistence**2) * gusts[index]
    winds = as_tensor([u, v]) + variability * gusts
    travel = float(winds.cumsum(0).abs().max()) * interval
    reach = (travel + 4 * math.sqrt(2 * diffusivity * frames * interval)) / spacing
    if not size + 2 * reach <= _LARGEST_FIELD:
        raise SettingsError(
            f"The cloud would travel {reach:,.0f} pixels, and need a field of more than "
            f"{_LARGEST_FIELD:,} a side. Ask for fewer or smaller frames, or a lighter wind."
        )
    margin = 8 + math.ceil(reach)
    dynamics = CloudAdvection(size=size + 2 * margin, spacing=spacing)
    state, images = {"cloud": random_cloud(dynamics.shape("cloud"), generator)}, []
    for index in range(frames):
        seen = state["cloud"][margin:-margin, margin:-margin]
        images.append(seen + noise * random_field((size, size), 1.5, generator))
        if index < frames - 1:
            params = {"u": winds[index, 0], "v": winds[index, 1]}
            params |= {"diffusivity": as_tensor(diffusivity), "growth": as_tensor(growth)}
            state = dict(dynamics.step(state, params, index * interval, interval))

    offsets = np.round(1e3 * interval * np.arange(frames)).astype("timedelta64[ms]")
    return xr.Dataset(
        {
            "cloud": (
                ("time", "y", "x"),
                torch.stack(images).numpy(),
                {"long_name": "cloud amount", "units": "1"},
            )
        },
        {"time": np.datetime64("2000-01-01", "ns") + offsets, **grid.coords},
        {"u": u, "v": v, "diffusivity": diffusivity, "growth": growth, "variability": variability},
    )
