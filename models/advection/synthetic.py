"""Made image sequences with a known wind, for demonstrations and twin experiments."""

import math

import numpy as np
import torch
import xarray as xr

from mizzle.dynamics.grid import Grid
from mizzle.execution.random import Key
from mizzle.execution.tensors import as_tensor
from mizzle.models.advection.dynamics import CloudAdvection
from mizzle.models.advection.patterns import random_cloud, random_field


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
    `noise` times as strong as the first frame's pattern. `spacing` is in metres and `interval` in
    seconds. The frames are cut from a larger field, so cloud comes in at their edges.
    """
    generator = Key.from_seed(seed).generator(torch.device("cpu"))
    gusts = torch.randn(frames - 1, 2, generator=generator, dtype=torch.float64, device="cpu")
    for index in range(1, frames - 1):
        gusts[index] = persistence * gusts[index - 1] + math.sqrt(1 - persistence**2) * gusts[index]
    winds = as_tensor([u, v]) + variability * gusts
    travel = float(winds.cumsum(0).abs().max()) * interval
    margin = 8 + math.ceil((travel + 4 * math.sqrt(2 * diffusivity * frames * interval)) / spacing)

    axis = spacing * np.arange(-margin, size + margin)
    dynamics = CloudAdvection(Grid(y=axis, x=axis))
    state, images = {"cloud": random_cloud((len(axis), len(axis)), generator)}, []
    for index in range(frames):
        seen = state["cloud"][margin:-margin, margin:-margin]
        images.append(seen + noise * random_field((size, size), 1.5, generator))
        if index < frames - 1:
            params = {"u": winds[index, 0], "v": winds[index, 1]}
            params |= {"diffusivity": as_tensor(diffusivity), "growth": as_tensor(growth)}
            state = dict(dynamics.step(state, params, index * interval, interval))

    inner = axis[margin:-margin]
    offsets = np.round(1e3 * interval * np.arange(frames)).astype("timedelta64[ms]")
    return xr.Dataset(
        {
            "cloud": (
                ("time", "y", "x"),
                torch.stack(images).numpy(),
                {"long_name": "cloud amount", "units": "1"},
            )
        },
        {
            "time": np.datetime64("2000-01-01", "ns") + offsets,
            "y": ("y", inner, {"standard_name": "projection_y_coordinate", "units": "m"}),
            "x": ("x", inner, {"standard_name": "projection_x_coordinate", "units": "m"}),
        },
        {"u": u, "v": v, "diffusivity": diffusivity, "growth": growth, "variability": variability},
    )
