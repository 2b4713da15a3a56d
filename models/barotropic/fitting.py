"""The flow without divergence that is nearest to observed winds."""

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.errors import DataError
from mizzle.models.barotropic.regridding import Regridding
from mizzle.models.barotropic.sphere import Sphere

# A coarse model still samples the winds finely, or their small eddies would pass for large ones.
_FEWEST_ROWS = 96
# Away from the data, departures from the background count this much, and fade over this angle.
_BACKGROUND_WEIGHT = 0.01
_FADING = 0.1


def fit_vorticity(
    sphere: Sphere, u: xr.DataArray, v: xr.DataArray, background: Tensor
) -> NDArray[np.float64]:
    """The vorticity on the grid of `sphere`, for each field of `u` and `v`, in radians a second.

    Winds that cover the globe give exactly their own vorticity. Elsewhere the departure from the
    spectrum `background` is made small and smooth, so that no seam shows at the data's edge.
    """
    fine = Sphere(sphere.truncation, max(sphere.rows, _FEWEST_ROWS))
    regridders = [Regridding(wind, fine.latitudes, fine.longitudes) for wind in (u, v)]
    arrays = u.to_numpy(), v.to_numpy()
    fields = np.empty((*u.shape[:-2], sphere.rows, 2 * sphere.rows))
    for index in np.ndindex(u.shape[:-2]):
        observed = np.stack([to(a[index]) for to, a in zip(regridders, arrays, strict=True)])
        if np.isnan(observed).any(axis=0).all():
            at = "".join(
                f", {d} = {u.get_index(d)[i]}" for d, i in zip(u.dims, index, strict=False)
            )
            raise DataError(
                f"The winds{at} are all missing, or cover less than a cell of the model's grid."
            )
        fields[index] = sphere.synthesise(
            _nearest_flow(fine, torch.from_numpy(observed), background)
        )
    return fields


def _nearest_flow(sphere: Sphere, observed: Tensor, background: Tensor) -> Tensor:
    """Weighted least squares, by conjugate gradients on coefficients that each hold unit energy."""
    from scipy.sparse.linalg import LinearOperator, cg

    inverse = sphere.harmonics(background).inverse_laplacian
    size = (-inverse).sqrt()
    wavenumber = (-sphere.harmonics(background).laplacian).sqrt()
    known = ~observed.isnan().any(dim=0)
    outside = _BACKGROUND_WEIGHT * (~known).to(observed.dtype)
    weight = known + outside

    def normal_equations(flat: NDArray[np.float64]) -> NDArray[np.float64]:
        flow = torch.from_numpy(flat).view(background.shape)
        u, v = sphere.winds(-size * flow)
        roughness = sphere.analyse(outside * sphere.synthesise(wavenumber * flow))
        product = size * sphere.curl(weight * u, weight * v) + _FADING**2 * wavenumber * roughness
        return product.flatten().numpy()

    misfit = torch.where(known, observed - torch.stack(sphere.winds(inverse * background)), 0.0)
    target = (size * sphere.curl(*misfit)).flatten().numpy()
    operator = LinearOperator((target.size, target.size), normal_equations, dtype=np.float64)
    flow, _ = cg(operator, target, rtol=1e-6, maxiter=1000)
    return background + wavenumber * torch.from_numpy(flow).view(background.shape)
