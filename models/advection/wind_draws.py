"""The winds in a fit of `wind_field` or `cloud_advection`, at the pixels of some frames."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.errors import DataError, SettingsError
from mizzle.execution.tensors import as_tensor
from mizzle.models.advection.frames import find_image
from mizzle.models.advection.lattice import Lattice, Nodes

_MOST_DRAWS_FOR_SPREAD = 500


def winds_at_points(fit: xr.DataTree, lattice: Lattice, draws: int | None) -> Tensor:
    """`draws` draws spread evenly through the posterior, or its mean: (draw, 2, row, column)."""
    if draws is not None and (not isinstance(draws, int) or draws < 1):
        raise SettingsError(f"The number of draws must be a positive whole number, not {draws!r}.")
    if "posterior" not in getattr(fit, "children", ()) or not {"u", "v"} <= set(fit["posterior"]):
        raise DataError("The fit has no winds. Give a result of wind_field or cloud_advection.")
    posterior = fit["posterior"].to_dataset()
    winds = as_tensor(
        np.stack([posterior[name].transpose("chain", "draw", ...) for name in "uv"], 2)
    )
    winds = winds.flatten(0, 1)
    if draws is None:
        winds = winds.mean(0, keepdim=True)
    else:
        winds = winds[((np.arange(draws) + 0.5) * len(winds) / draws).astype(int)]
    shape = (len(winds), 2, *lattice.east.shape)
    if winds.ndim == 2:
        return winds[..., None, None].expand(shape)
    north, east = (posterior[d] for d in posterior["u"].dims if d not in ("chain", "draw"))
    return (winds.flatten(2) @ lattice.basis(Nodes(north, east)).T).view(shape)


def wind_maps(
    fit: xr.DataTree, observations: xr.Dataset | xr.DataArray, variable: str | None = None
) -> xr.Dataset:
    """The posterior mean (`u`, `v`) and deviation (`u_sd`, `v_sd`) at each pixel of the frames."""
    image = find_image(observations, variable)
    lattice = Lattice(image)
    mean = winds_at_points(fit, lattice, None)[0]
    spread = winds_at_points(fit, lattice, _MOST_DRAWS_FOR_SPREAD).std(0)
    fields = lattice.upsampled(torch.cat([mean, spread])).cpu().numpy()
    variables = {
        name: (image.dims, field, {"units": "m s-1"})
        for name, field in zip(("u", "v", "u_sd", "v_sd"), fields, strict=True)
    }
    return xr.Dataset(variables, {name: c for name, c in image.coords.items() if c.ndim})
