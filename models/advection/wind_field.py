"""The probabilistic program that calibrates a wind field on a sequence of images."""

from collections.abc import Callable

import torch
import xarray as xr
from torch import Tensor

from mizzle import dist
from mizzle.execution.tensors import Placement, as_tensor
from mizzle.models.advection.calibration import long_run_means
from mizzle.models.advection.field_tracking import track_field
from mizzle.models.advection.frames import find_frames
from mizzle.program.primitives import deterministic, sample
from mizzle.settings import positive_number, whole_number

_FEWEST_NODES, _MOST_NODES = 4, 24
# The share of the correlation between the nodes' errors that is dropped, to have fewer unknowns.
_LEFT_OUT = 0.1


def wind_field(
    observations: xr.Dataset | xr.DataArray,
    variable: str | None = None,
    nodes: int = 12,
    wind_variability: float = 1.0,
) -> Callable[[], None]:
    """The model of `WindFieldAdvection`'s winds and parameters, given a sequence of images.

    The posterior has the long-run mean winds `u` and `v` on an even grid in the images' own
    coordinates, with about `nodes` points along their longer side; a cubic spline joins them.
    `mean_u` and `mean_v` are their means where the cloud is. The rest, with `variable` and
    `wind_variability`, is as for `cloud_advection`.
    """
    positive_number("wind_variability", wind_variability)
    nodes = whole_number("nodes", nodes, _FEWEST_NODES, _MOST_NODES)
    frames = find_frames(observations, variable).without_missing()
    with torch.no_grad(), Placement().active():
        grid, modes, tracks = track_field(frames, nodes, wind_variability)
        parts = long_run_means(tracks, frames, wind_variability, ("mean_u", "mean_v"))
        # Beside hundreds of other unknowns, the heavy tails of a short series would trap chains.
        normals = [part.fluctuations.as_normal() for part in parts]
    dims, best, spread = grid.dims, modes.mean, _leading(modes.root)

    def model() -> None:
        means = [part.sample_means() for part in parts]
        for part, mean, (estimate, error) in zip(parts, means, normals, strict=True):
            name, components = (
                str(part.estimates.name),
                {str(part.estimates.dims[0]): list(part.priors)},
            )
            sample(name, dist.Normal(mean, error), obs=estimate, dims=components, units=part.units)
        # Given the frames the field's shape is Gaussian, so only its error is left to draw.
        error = sample("shape_error", dist.Normal(0.0, 1.0), dims={"shape_mode": len(spread)})
        shapes = (as_tensor(best) + error @ as_tensor(spread)).view(2, *grid.shape)
        for name, mean, shape in zip("uv", means[0], shapes, strict=True):
            deterministic(name, mean + shape, dims=dims, units="m s-1")

    return model


def _leading(root: Tensor) -> Tensor:
    """Few rows whose Gram matrix has the variances of `root @ root.T`, and most correlation."""
    deviations = root.norm(dim=1, keepdim=True)
    values, vectors = torch.linalg.eigh((root / deviations) @ (root / deviations).T)
    kept = (vectors * values.clamp(min=0).sqrt())[:, values.cumsum(0) > _LEFT_OUT * values.sum()]
    rows: Tensor = (kept * deviations / kept.norm(dim=1, keepdim=True)).flip(1).T.contiguous()
    return rows
