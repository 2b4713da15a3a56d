"""The winds in a fit of `wind_field` or `cloud_advection`, at the pixels of some frames."""

from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.errors import DataError
from mizzle.execution.tensors import as_tensor
from mizzle.models.advection.frames import find_image
from mizzle.models.advection.lattice import Lattice, Nodes
from mizzle.settings import whole_number

_MOST_DRAWS_FOR_SPREAD = 500


def _draws(fit: xr.DataTree, names: Sequence[str], draws: int | None) -> Tensor:
    """`draws` draws spread evenly through the posterior, or its mean: (draw, name, ...)."""
    if "posterior" not in getattr(fit, "children", ()) or not set(names) <= set(fit["posterior"]):
        raise DataError("The fit has no winds. Give a result of wind_field or cloud_advection.")
    values = np.stack([fit["posterior"][n].transpose("chain", "draw", ...) for n in names], 2)
    values = values.reshape(-1, *values.shape[2:])
    if draws is None:
        return as_tensor(values.mean(0, keepdims=True))
    shares = (np.arange(whole_number("draws", draws)) + 0.5) / draws
    return as_tensor(values[(shares * len(values)).astype(int)])


def uniform_winds(fit: xr.DataTree, draws: int) -> Tensor:
    """The mean wind of each of the draws of `winds_at_points`."""
    return _draws(fit, ("mean_u", "mean_v") if "mean_u" in fit["posterior"] else "uv", draws)


def winds_at_points(fit: xr.DataTree, lattice: Lattice, draws: int | None) -> Tensor:
    """Some draws of the wind, or else its mean: (draw, 2, row, column)."""
    winds, posterior = _draws(fit, "uv", draws), fit["posterior"].dataset
    shape = (len(winds), 2, *lattice.east.shape)
    if winds.ndim == 2:
        return winds[..., None, None].expand(shape)
    axes = [posterior[d] for d in posterior["u"].dims if d not in ("chain", "draw")]
    if len(axes) != 2:
        raise DataError(
            f"The fit has winds along {posterior['u'].dims}. Select one fit of a sweep."
        )
    return (winds.flatten(2) @ lattice.basis(Nodes(*axes)).T).view(shape)


def wind_maps(
    fit: xr.DataTree, observations: xr.Dataset | xr.DataArray, variable: str | None = None
) -> xr.Dataset:
    """The posterior mean (`u`, `v`) and deviation (`u_sd`, `v_sd`) at each pixel, in m s-1.

    fit: a result of `wind_field` or `cloud_advection`.
    observations, variable: images of the region that was fitted, and their name if need be.
    """
    image = find_image(observations, variable)
    lattice = Lattice(image)
    mean = winds_at_points(fit, lattice, None)[0]
    spread = winds_at_points(fit, lattice, _MOST_DRAWS_FOR_SPREAD).std(0)
    fields = lattice.upsampled(torch.cat([mean, spread])).cpu().numpy()
    variables = {
        name: (image.dims, field, {"units": "m s-1"})
        for name, field in zip(("u", "v", "u_sd", "v_sd"), fields, strict=True)
    }
    return xr.Dataset(
        variables,
        {name: c for name, c in image.coords.items() if c.ndim or "grid_mapping_name" in c.attrs},
    )
