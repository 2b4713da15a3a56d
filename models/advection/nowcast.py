"""An ensemble of the next frames, from the posterior of a wind."""

import math
from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.errors import DataError, SettingsError
from mizzle.execution.random import Key
from mizzle.execution.tensors import Placement, as_tensor
from mizzle.io.storage import provenance
from mizzle.models.advection.evolution import Evolution
from mizzle.models.advection.frames import Frames, find_frames
from mizzle.models.advection.images import filled_areas
from mizzle.models.advection.lattice import Lattice
from mizzle.models.advection.resampling import depth_inside, look_up_linearly, to_grid
from mizzle.models.advection.wind_draws import uniform_winds, winds_at_points
from mizzle.program.tracing import MAX_RESULT_BYTES
from mizzle.settings import whole_number

# How many earlier frames may show how long each scale lasts, and how much of each must be in view.
_OLDEST, _LEAST_OVERLAP = 4, 0.25


def nowcast(
    fit: xr.DataTree,
    observations: xr.Dataset | xr.DataArray,
    steps: int = 6,
    *,
    members: int = 20,
    evolve: bool = True,
    variable: str | None = None,
    seed: int | None = None,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float32",
) -> xr.Dataset:
    """The next `steps` frames after `observations`, along "member" and time.

    Each member is the latest frame, carried by its own draw of the wind in `fit`, a result of
    `wind_field` or `cloud_advection`. With `evolve`, its pattern also changes at random, each scale
    as fast as it did in the last few frames, and the wind's local detail fades with it. Without,
    the spread is only that of the wind, and far too small for rain. What comes from outside the
    frame is unknown, and NaN. The frames follow at the usual interval of `observations`, whose
    `variable` is needed only where several hold images. `seed`, `device` and `dtype` are as for
    `mz.infer`.
    """
    steps, members = whole_number("steps", steps), whole_number("members", members)
    key, placement = Key.from_seed(seed), Placement.parse(dtype, device)
    frames = find_frames(observations, variable)
    shape = (members, steps, *frames.images.shape[1:])
    if (size := math.prod(shape) * placement.dtype.itemsize) > MAX_RESULT_BYTES:
        raise SettingsError(
            f"This nowcast would take {size / 2**30:,.1f} GiB; the limit is "
            f"{MAX_RESULT_BYTES // 2**30} GiB. Ask for fewer members or steps."
        )
    times, interval = _next_times(frames, steps)

    with torch.no_grad(), placement.active():
        lattice, recent = Lattice(frames.images[0]), _recent(frames)
        winds = winds_at_points(fit, lattice, members)
        patterns: Iterable[Iterable[Tensor]] = repeat(repeat(recent[-1]))
        leads, lasting = [interval * (step + 1) for step in range(steps)], [1.0] * steps
        if evolve:
            mean = lattice.velocity(winds_at_points(fit, lattice, None)[0])
            evolution = _learn(recent, frames.seconds[-len(recent) :], lattice, mean)
            patterns = evolution.members(leads, members, key.generator(placement.device))
            lasting = [min(evolution.survival(lead), 1.0) for lead in leads]
        # Local motion belongs partly to the cells that showed it, and fades as they do.
        uniform, moved = uniform_winds(fit, members)[..., None, None], list[Tensor]()
        for share in lasting:
            velocities = lattice.velocity(torch.lerp(uniform, winds, share))
            moved.append(lattice.follow(velocities, -interval, *moved[-1:]))
        result = torch.empty(shape, **placement.options)
        for member, stages in zip(range(members), patterns, strict=False):
            for step, pattern in zip(range(steps), stages, strict=False):
                result[member, step] = _carried(pattern, lattice, moved[step][member])

    images, time = frames.images, frames.time
    coords = {name: c.variable for name, c in images.coords.items() if time not in c.dims}
    coords[time] = xr.Variable(time, times, images[time].attrs)
    array = xr.DataArray(result.cpu().numpy(), coords, ("member", *images.dims), attrs=images.attrs)
    attrs = {"title": "An ensemble nowcast", "evolve": int(evolve), "seed": key.seed}
    attrs["problems"] = fit.attrs.get("problems", "")
    return frames.as_given(array).to_dataset(name=images.name).assign_attrs(attrs | provenance())


def _next_times(frames: Frames, steps: int) -> tuple[NDArray[Any], float]:
    """The times that follow at the frames' usual interval, and that interval in seconds."""
    times, gaps = frames.images[frames.time].to_numpy(), np.diff(frames.seconds)
    usual = int(np.argsort(gaps)[(len(gaps) - 1) // 2])
    step = times[usual + 1] - times[usual]
    return np.array([times[-1] + step * (i + 1) for i in range(steps)]), float(gaps[usual])


def _recent(frames: Frames) -> Tensor:
    values = frames.images[-1 - _OLDEST :].to_numpy()
    recent = as_tensor(np.where(np.isfinite(values) & ~filled_areas(values), values, np.nan))
    if recent[-1].isnan().all():
        raise DataError(
            f"The last frame of {frames.images.name!r} is missing, so there is nothing to carry "
            "forward. Leave it out."
        )
    return recent


def _learn(recent: Tensor, seconds: NDArray[Any], lattice: Lattice, velocity: Tensor) -> Evolution:
    usable: list[tuple[Tensor, float]] = []
    present = ~recent[-1].isnan()
    for index in reversed(range(len(recent) - 1)):
        age = float(seconds[-1] - seconds[index])
        image = _carried(recent[index], lattice, lattice.follow(velocity, -age))
        if (present & ~image.isnan()).sum() > _LEAST_OVERLAP * present.sum() / (2 - bool(usable)):
            usable.append((image, age))
    if not usable:
        raise DataError(
            "No earlier frame overlaps the last one, so nothing shows how the pattern changes. "
            "Give more frames, or evolve=False."
        )
    # The youngest and the oldest.
    images, ages = zip(*usable[:: max(1, len(usable) - 1)], strict=True)
    return Evolution.learn(recent[-1], images, ages)


def _carried(image: Tensor, lattice: Lattice, moved: Tensor) -> Tensor:
    """Linear interpolation, done once, blurs little and never makes rain negative."""
    grid = to_grid(lattice.upsampled(moved))
    outside = torch.minimum(*depth_inside(grid, 0.5)) < 0
    known = ~image.isnan()
    if known.all():
        return look_up_linearly(image[None], grid)[0].masked_fill_(outside, math.nan)
    value, share = look_up_linearly(torch.stack([image.nan_to_num(0.0), known.to(image)]), grid)
    return torch.div(value, share).masked_fill_(outside | (share < 0.5), math.nan)
