"""The probabilistic program that calibrates cloud advection on a sequence of images."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle import dist
from mizzle.execution.tensors import Placement
from mizzle.models.advection.dynamics import PARAMETERS
from mizzle.models.advection.fluctuation import Fluctuating, Fluctuations
from mizzle.models.advection.frames import Frames, find_frames
from mizzle.models.advection.matching import REACH
from mizzle.models.advection.series import Series, Tracks
from mizzle.models.advection.uniform_tracking import track
from mizzle.program.primitives import sample
from mizzle.settings import positive_number


def cloud_advection(
    observations: xr.Dataset | xr.DataArray,
    variable: str | None = None,
    wind_variability: float = 1.0,
) -> Callable[[], None]:
    """The model of `CloudAdvection`'s parameters, given a sequence of images.

    Its unknowns are the long-run means `u`, `v`, `growth` and `diffusivity`; the last two need
    three frames in a row, and are left out without them. `variable` is needed only where several
    hold images. `wind_variability` is the prior median of the wind's deviation from its mean in
    one interval, in m/s. It matters only for a few frames.
    """
    positive_number("wind_variability", wind_variability)
    frames = find_frames(observations, variable).without_missing()
    with torch.no_grad(), Placement().active():
        parts = long_run_means(track(frames), frames, wind_variability)

    def model() -> None:
        for part in parts:
            part.run()

    return model


def long_run_means(
    tracks: Tracks, frames: Frames, wind_variability: float, winds: tuple[str, str] = ("u", "v")
) -> list["Part"]:
    """The wind, whose components are to be called `winds`; then growth and diffusivity if known."""
    interval, pixel = float(np.median(np.diff(frames.seconds))), frames.pixel
    extent = pixel * math.sqrt(math.prod(frames.images.shape[1:]))
    # Each prior spans all that frames of this size, this far apart in time, could show.
    speed = dist.Normal(0.0, REACH * extent / interval)
    growth = dist.Normal(0.0, 1 / interval)
    diffusivity = dist.HalfNormal((extent / 10) ** 2 / interval)
    return [
        Part.build(name, priors, series, variability, frames)
        for name, priors, series, variability in (
            ("wind", dict.fromkeys(winds, speed), tracks.wind, wind_variability),
            ("growth", {"growth": growth}, tracks.growth, 0.02 / interval),
            (
                "diffusivity",
                {"diffusivity": diffusivity},
                tracks.diffusivity,
                0.1 * pixel**2 / interval,
            ),
        )
        if series.estimates.isfinite().any()
    ]


@dataclass(frozen=True)
class Part:
    """Parameters whose estimates in each interval make one observed site."""

    priors: Mapping[str, dist.Distribution]
    estimates: xr.DataArray
    fluctuations: Fluctuations
    units: str

    @classmethod
    def build(
        cls,
        name: str,
        priors: Mapping[str, dist.Distribution],
        series: Series,
        variability: float,
        frames: Frames,
    ) -> "Part":
        present = series.estimates.isfinite().all(0)
        times = frames.images[frames.time]
        component, time = f"{name}_component", f"{name}_time"
        attrs = {**times.attrs, "long_name": "end of the interval"}
        estimates = xr.DataArray(
            series.estimates[:, present].numpy(),
            {component: list(priors), time: (time, times.to_numpy()[1:][present.numpy()], attrs)},
            (component, time),
            f"tracked_{name}",
        )
        seconds = torch.from_numpy(frames.seconds)
        middles = (seconds[1:] + seconds[:-1]) / (2 * frames.durations.median())
        errors = series.covariance[:, present][:, :, present]
        units = PARAMETERS["u" if name == "wind" else name].units
        seen = series.estimates[:, present]
        return cls(
            priors, estimates, Fluctuations(middles[present], seen, errors, variability), units
        )

    def sample_means(self) -> Tensor:
        means = [sample(name, prior, units=self.units) for name, prior in self.priors.items()]
        return torch.stack(means)

    def run(self) -> None:
        likelihood = Fluctuating(self.sample_means(), self.fluctuations)
        sample(str(self.estimates.name), likelihood, obs=self.estimates, units=self.units)
