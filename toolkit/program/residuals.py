"""A model as a least-squares problem, which is how Kalman methods see it."""

import math

import torch
from torch import Tensor

from mizzle import dist
from mizzle.dist.constants import whiten
from mizzle.errors import ModelError
from mizzle.execution.batching import Rows
from mizzle.execution.linalg import log_diagonal, solve_lower
from mizzle.execution.random import Key
from mizzle.program.density import Density
from mizzle.program.site import Site

_PRIOR_DRAWS = 2**15


class Residuals:
    """For rows of coordinates, the misfits to the data and to the prior, in standard deviations.

    The prior enters as the Gaussian with its mean and covariance in the unbounded coordinates.
    """

    def __init__(self, density: Density, key: Key, method: str) -> None:
        self.density, self.method = density, method
        program = density.program
        if density.rounded or density.summation or program.names("factor") or not density.proper:
            raise ModelError(
                f"{method} cannot take discrete unknowns, flat priors or mz.factor. "
                "Use method='smc'."
            )
        draws = density.draw_prior(
            _PRIOR_DRAWS if program.executor.mode != "single" else 2048, key.child("moments")
        )
        draws = draws[draws.isfinite().all(1)]
        self._mean = draws.mean(0)
        self._root = torch.linalg.qr((draws - self._mean) / math.sqrt(len(draws)), mode="r").R.T

    def __call__(self, points: Tensor) -> Tensor:
        """NaN in each row where the model fails."""
        density = self.density
        rows = density.executor.map(self._one_draw, density.unpack(points), len(points))
        if not rows:
            return points * math.nan
        valid = density.count_failures(rows["/"].sum(1))
        for name, log_scale in rows.items():
            known = log_scale[valid]
            if name != "/" and not torch.allclose(known, known[:1].expand_as(known)):
                raise ModelError(
                    f"{self.method} needs errors of known size, but that of site {name!r} depends "
                    "on an unknown. Fix it, or use method='smc'."
                )
        return torch.cat([rows["/"], solve_lower(self._root, points - self._mean)], 1)

    def _one_draw(self, free: Rows) -> Rows:
        sites = self.density.program.run(free=free, fixed=True).sites.values()
        parts = {site.name: self._standardised(site) for site in sites if site.kind == "observed"}
        if not parts:
            raise ModelError(f"{self.method} needs an observed site.")
        misfits = torch.cat([misfit.flatten() for misfit, _ in parts.values()])
        return {"/": misfits, **{name: log_scale for name, (_, log_scale) in parts.items()}}

    def _standardised(self, site: Site) -> tuple[Tensor, Tensor]:
        """The site's misfits, zero where it is missing, and the log of its errors' size."""
        distribution, value = site.distribution, site.value
        missing = self.density.program.context.observed[site.name].missing
        if distribution and (own := distribution.misfits(value, missing)) is not None:
            return own, own.new_zeros(())
        mask = torch.zeros_like(value, dtype=torch.bool) if missing is None else missing.mask
        if isinstance(distribution, dist.MultivariateNormal):
            filled = distribution if missing is None else distribution.around_gaps(mask)
            misfit = whiten(filled.scale_tril, filled.loc - torch.where(mask, 0.0, value))
            return misfit, log_diagonal(filled.scale_tril).sum()
        if not isinstance(distribution, dist.Normal | dist.LogNormal):
            raise ModelError(
                f"{self.method} needs Normal, LogNormal or MultivariateNormal errors, but site "
                f"{site.name!r} has {type(distribution).__name__}. Use method='smc'."
            )
        value = value.log() if isinstance(distribution, dist.LogNormal) else value
        scale = torch.where(mask, 1.0, distribution.scale)
        return torch.where(mask, 0.0, distribution.loc - value) / scale, scale.log().sum()
