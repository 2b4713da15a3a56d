"""The probabilistic program that calibrates cloud advection on a sequence of images."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr

from mizzle import dist
from mizzle.errors import SettingsError
from mizzle.models.advection.dynamics import PARAMETERS
from mizzle.models.advection.fluctuation import Fluctuating, Fluctuations
from mizzle.models.advection.frames import Frames, find_frames
from mizzle.models.advection.matching import REACH
from mizzle.models.advection.tracking import Series, track
from mizzle.program.primitives import sample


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
    if not isinstance(wind_variability, int | float) or not 0 < wind_variability < math.inf:
        raise SettingsError(
            f"wind_variability must be a positive number, not {wind_variability!r}."
        )
    frames = find_frames(observations, variable)
    interval = float(np.median(np.diff(frames.seconds)))
    pixel = math.sqrt(abs(np.linalg.det(frames.ground)))
    extent = pixel * math.sqrt(math.prod(frames.images.shape[1:]))
    # Each prior spans all that frames of this size, this far apart in time, could show.
    speed = dist.Normal(0.0, REACH * extent / interval)
    growth = dist.Normal(0.0, 1 / interval)
    diffusivity = dist.HalfNormal((extent / 10) ** 2 / interval)

    with torch.no_grad():
        tracks = track(frames)
        parts = [
            _Part.build(name, priors, series, variability, frames)
            for name, priors, series, variability in (
                ("wind", {"u": speed, "v": speed}, tracks.wind, wind_variability),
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

    def model() -> None:
        for part in parts:
            part.run()

    return model


@dataclass(frozen=True)
class _Part:
    """Parameters whose estimates in each interval make one observed site."""

    priors: Mapping[str, dist.Distribution]
    estimates: xr.DataArray
    fluctuations: Fluctuations

    @classmethod
    def build(
        cls,
        name: str,
        priors: Mapping[str, dist.Distribution],
        series: Series,
        variability: float,
        frames: Frames,
    ) -> "_Part":
        present = series.estimates.isfinite().all(0)
        times = frames.images[frames.images.dims[0]]
        component, time = f"{name}_component", f"{name}_time"
        attrs = {**times.attrs, "long_name": "end of the interval"}
        estimates = xr.DataArray(
            series.estimates[:, present].numpy(),
            {component: list(priors), time: (time, times.to_numpy()[1:][present.numpy()], attrs)},
            (component, time),
            f"tracked_{name}",
        )
        seconds = torch.from_numpy(frames.seconds)
        middles = (seconds[1:] + seconds[:-1]) / (2 * seconds.diff().median())
        errors = series.covariance[:, present][:, :, present]
        return cls(priors, estimates, Fluctuations(middles[present], errors, variability))

    def run(self) -> None:
        means = [sample(n, prior, units=PARAMETERS[n].units) for n, prior in self.priors.items()]
        likelihood = Fluctuating(torch.stack(means), self.fluctuations)
        units = PARAMETERS[next(iter(self.priors))].units
        sample(str(self.estimates.name), likelihood, obs=self.estimates, units=units)
