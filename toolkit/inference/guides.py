"""What variational inference asks of a guide, and the automatic Gaussian ones.

A guide gives the ELBO's gradient in natural units, in which a step of 1 moves it by about its own
width. It leaves out the score term, whose mean is zero, so that near a good fit the gradient is
almost free of noise (Roeder, Wu and Duvenaud, 2017).
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.dist import transforms
from mizzle.errors import ModelError
from mizzle.execution.batching import Rows
from mizzle.execution.random import Key
from mizzle.inference.approximation import gaussian_draws
from mizzle.inference.search import Start
from mizzle.inference.weighting import Gaussian
from mizzle.program.coordinates import free_layout
from mizzle.program.density import Density
from mizzle.program.results import to_dataset
from mizzle.program.tracing import Program


class Estimate(NamedTuple):
    # For each particle; minus infinity where the model failed.
    elbo: Tensor
    gradient: Tensor
    # With respect to the unbounded form of the model's own params.
    model_gradient: Tensor
    # The guide's parameters after a step in natural units.
    move: Callable[[Tensor], Tensor]


class Guide(Protocol):
    """`learned` is the guide's parameters as a vector, and `params` the model's."""

    density: Density
    initial: Tensor

    def centre(self, learned: Tensor, params: Tensor, generator: torch.Generator) -> Rows:
        """One row of the unbounded form of each latent site, near the middle of the guide."""

    def estimate(
        self, learned: Tensor, params: Tensor, count: int, generator: torch.Generator
    ) -> Estimate: ...

    def draw(self, learned: Tensor, params: Tensor, count: int, key: Key) -> tuple[Rows, Tensor]:
        """The latent and deterministic sites, and the log of posterior over guide at each draw."""

    def report(self, learned: Tensor) -> xr.Dataset: ...


class Params:
    """The `mz.param` sites of a program, as one unbounded vector."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.layout = free_layout(program, program.names("param"))
        self._supports = {name: program.sites[name].support for name in self.layout.shapes}
        free = {
            name: transforms.unconstrain(program.sites[name].value, support)[None]
            for name, support in self._supports.items()
        }
        for name, value in free.items():
            if not (
                value.isfinite().all()
                and self._supports[name].check(program.sites[name].value).all()
            ):
                raise ModelError(f"Param {name!r} must start inside {self._supports[name]}.")
        one_row = torch.empty(1, **program.context.placement.options)
        self.initial = self.layout.pack(free, one_row)[0]

    def rows(self, vector: Tensor, count: int) -> dict[str, Tensor]:
        """A copy for each particle, so that each has its own gradient."""
        return self.layout.unpack(vector.expand(count, -1))

    def values(self, vector: Tensor) -> Rows:
        """One row of the params as the model sees them."""
        return {
            name: transforms.constrain(free, self._supports[name])[0]
            for name, free in self.rows(vector, 1).items()
        }

    def report(self, vector: Tensor) -> xr.Dataset:
        return to_dataset(self.program, {n: row[0] for n, row in self.values(vector).items()})


def mean_of_valid(rows: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid[:, None], rows, 0.0).sum(0) / valid.sum().clamp(min=1)


class GaussianGuide:
    """A Gaussian over the unbounded coordinates: its mean, then its Cholesky factor or scales."""

    def __init__(self, density: Density, params: Params, start: Start, *, full_rank: bool) -> None:
        self.density, self.params, self.full_rank = density, params, full_rank
        mean = start.peaks[0].point if start.peaks else start.draws[0]
        factor = torch.full_like(mean, 0.1)
        if start.peaks and full_rank:
            factor = start.peaks[0].gaussian.triangle
        elif start.peaks:
            factor = start.peaks[0].gaussian.conditional_widths
        elif full_rank:
            factor = factor.diag()
        self.initial = torch.cat([mean, factor.flatten()])

    def gaussian(self, learned: Tensor) -> Gaussian:
        size = self.density.size
        return Gaussian(
            learned[:size], learned[size:].view(size, size) if self.full_rank else learned[size:]
        )

    def centre(self, learned: Tensor, params: Tensor, generator: torch.Generator) -> Rows:
        return self.density.unpack(self.gaussian(learned).mean[None])

    def estimate(
        self, learned: Tensor, params: Tensor, count: int, generator: torch.Generator
    ) -> Estimate:
        mean, factor = gaussian = self.gaussian(learned)
        half = gaussian.noise(math.ceil(count / 2), generator)
        noise = torch.cat([half, -half])
        points, log_guide = gaussian.place(noise)
        rows = self.params.rows(params, len(noise))
        log_joint, gradient, slopes = self.density.gradient_with_params(points, rows)
        valid = log_joint.isfinite()
        # At a perfect fit the model's pull cancels the noise, and this is zero.
        residual = (gradient @ factor if self.full_rank else gradient * factor) + noise
        residual = residual * (valid / valid.sum().clamp(min=1).to(noise.dtype))[:, None]
        stretch = (residual.T @ noise).tril() if self.full_rank else (residual * noise).sum(0)
        # The Fisher information of a log scale is 2, and that of every other entry is 1.
        unit = 1 - (1 - 0.5**0.5) * (torch.diag(torch.ones_like(mean)) if self.full_rank else 1)

        def move(step: Tensor) -> Tensor:
            shift, change = self.gaussian(step)
            change = change * unit
            if not self.full_rank:
                return torch.cat([mean + factor * shift, factor * change.exp()])
            shear = change.tril(-1)
            # Many modest entries can add up to a change that no one of them would make.
            shear = shear / (2 * shear.norm(dim=1, keepdim=True)).clamp(min=1)
            relative = shear + change.diagonal().exp().diag()
            return torch.cat([mean + factor @ shift, (factor @ relative).flatten()])

        return Estimate(
            log_joint - log_guide,
            torch.cat([residual.sum(0), (stretch * unit).flatten()]),
            mean_of_valid(self.params.layout.pack(slopes, points), valid),
            move,
        )

    def draw(self, learned: Tensor, params: Tensor, count: int, key: Key) -> tuple[Rows, Tensor]:
        density = self.density.given(self.params.rows(params, 1))
        return gaussian_draws(density, self.gaussian(learned), count, key)

    def report(self, learned: Tensor) -> xr.Dataset:
        density = self.density
        mean, factor = self.gaussian(learned)
        labels = [
            name + (str(list(index)) if index else "")
            for name, shape in density.layout.shapes.items()
            for index in np.ndindex(shape)
        ]
        variables: dict[str, tuple[tuple[str, ...], Tensor]] = {
            "loc": (("unknown",), density.centre + density.spread * mean)
        }
        if self.full_rank:
            variables["scale_tril"] = (("unknown", "column"), density.spread[:, None] * factor)
        variables["scale"] = (
            ("unknown",),
            density.spread * (factor.norm(dim=1) if self.full_rank else factor),
        )
        arrays = {name: (dims, value.cpu().numpy()) for name, (dims, value) in variables.items()}
        return xr.Dataset(arrays, {"unknown": labels})
