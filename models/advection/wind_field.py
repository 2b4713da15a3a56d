"""The probabilistic program that calibrates a wind field on a sequence of images."""

from collections.abc import Callable

import torch
import xarray as xr

from mizzle import dist
from mizzle.errors import SettingsError
from mizzle.execution.tensors import Placement, as_tensor
from mizzle.models.advection.calibration import check_variability, long_run_means
from mizzle.models.advection.field_tracking import track_field
from mizzle.models.advection.frames import find_frames
from mizzle.program.primitives import deterministic, sample

_FEWEST_NODES, _MOST_NODES = 4, 32


def wind_field(
    observations: xr.Dataset | xr.DataArray,
    variable: str | None = None,
    nodes: int = 12,
    wind_variability: float = 1.0,
) -> Callable[[], None]:
    """The model of `WindFieldAdvection`'s winds and parameters, given a sequence of images.

    The posterior has the long-run mean winds `u` and `v` on an even grid in the images' own
    coordinates, with about `nodes` points along their longer side; a cubic spline joins them.
    `mean_u` and `mean_v` are their means where the cloud is. The rest is as for `cloud_advection`.
    """
    check_variability(wind_variability)
    if not isinstance(nodes, int) or not _FEWEST_NODES <= nodes <= _MOST_NODES:
        raise SettingsError(f"nodes must be from {_FEWEST_NODES} to {_MOST_NODES}, not {nodes!r}.")
    frames = find_frames(observations, variable)
    with torch.no_grad(), Placement().active():
        grid, modes, tracks = track_field(frames, nodes, wind_variability)
        parts = long_run_means(tracks, frames, wind_variability, ("mean_u", "mean_v"))
        # Beside hundreds of other unknowns, the heavy tails of a short series would trap chains.
        normals = [part.fluctuations.as_normal(as_tensor(part.estimates)) for part in parts]
    dims, along = grid.dims, {"wind_mode": len(modes.strengths)}

    def model() -> None:
        means = [part.sample_means() for part in parts]
        for part, mean, (estimate, error) in zip(parts, means, normals, strict=True):
            name, components = (
                str(part.estimates.name),
                {str(part.estimates.dims[0]): list(part.priors)},
            )
            sample(name, dist.Normal(mean, error), obs=estimate, dims=components, units=part.units)
        amplitudes = sample("wind_modes", dist.Normal(0.0, 1.0), dims=along)
        expected = as_tensor(modes.strengths) * amplitudes
        sample("tracked_modes", dist.Normal(expected, 1.0), obs=modes.estimates, dims=along)
        shapes = (as_tensor(modes.patterns) @ amplitudes).view(2, *grid.shape)
        for name, mean, shape in zip("uv", means[0], shapes, strict=True):
            deterministic(name, mean + shape, dims=dims, units="m s-1")

    return model
