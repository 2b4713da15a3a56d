"""The families that variational inference fits: automatic Gaussians, and the user's own.

Both give the ELBO's gradient in natural units, in which a step of 1 moves the guide by about its
own width. Both leave out the score term, whose mean is zero, so that near a good fit the gradient
is almost free of noise (Roeder, Wu and Duvenaud, 2017).
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.dist import transforms
from mizzle.errors import ModelError, choices, listing
from mizzle.execution.batching import Executor, Rows, finite_or_rejected
from mizzle.execution.random import Key
from mizzle.inference.search import Start
from mizzle.inference.weighting import Gaussian, gaussian_draws
from mizzle.program.density import Density, free_layout
from mizzle.program.discrete import discrete_names
from mizzle.program.results import to_dataset
from mizzle.program.run import Context, Model
from mizzle.program.tracing import Program, total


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

    initial: Tensor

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
        self.initial = self.layout.pack(free, torch.empty(1, **program.context.placement.options))[
            0
        ]

    def rows(self, vector: Tensor, count: int) -> dict[str, Tensor]:
        """A copy for each particle, so that each has its own gradient."""
        return self.layout.unpack(vector.expand(count, -1))

    def report(self, vector: Tensor) -> xr.Dataset:
        values = {
            name: transforms.constrain(free[0], self._supports[name])[0]
            for name, free in self.rows(vector, 1).items()
        }
        return to_dataset(self.program, values)


def _mean_of_valid(rows: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid[:, None], rows, 0.0).sum(0) / valid.sum().clamp(min=1)


class GaussianGuide:
    """A Gaussian over the unbounded coordinates: its mean, then its Cholesky factor or scales."""

    def __init__(self, density: Density, params: Params, start: Start, *, full_rank: bool) -> None:
        self.density, self.params, self.full_rank = density, params, full_rank
        mean = start.peaks[0].point if start.peaks else start.draws[0]
        factor = torch.full_like(mean, 0.1)
        if start.peaks and full_rank:
            upper = torch.linalg.qr(start.peaks[0].factor.T).R
            factor = upper.T * upper.diagonal().sign()
        elif start.peaks:
            factor = 1 / torch.linalg.inv(start.peaks[0].factor).norm(dim=0)
        elif full_rank:
            factor = factor.diag()
        self.initial = torch.cat([mean, factor.flatten()])

    def gaussian(self, learned: Tensor) -> Gaussian:
        size = self.density.size
        return Gaussian(
            learned[:size], learned[size:].view(size, size) if self.full_rank else learned[size:]
        )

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
            _mean_of_valid(self.params.layout.pack(slopes, points), valid),
            move,
        )

    def draw(self, learned: Tensor, params: Tensor, count: int, key: Key) -> tuple[Rows, Tensor]:
        return gaussian_draws(
            self.density, self.gaussian(learned), self.params.rows(params, 1), count, key
        )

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


class WrittenGuide:
    """A guide that the user wrote, with `mz.param` and an `mz.sample` for each latent site."""

    # Marks the second copy of each param, which scores the draws and so yields the guide's score.
    _SCORING = "/"

    def __init__(self, density: Density, params: Params, guide: Model, key: Key) -> None:
        self.density, self.params, self.model = density, params, density.program
        context = Context(density.placement, self.model.context.axes)
        self.guide = Program.inspect(guide, context, key.child("guide"), self.model.memory)
        self._check_against_model()
        self.own = Params(self.guide)
        self.initial = self.own.initial
        latents = (self.guide.sites[name].distribution for name in self.guide.names("latent"))
        self._needs_score = any(d is not None and d.moving_support for d in latents)
        generator = key.child("plan").generator(density.placement.device)
        self.executor = Executor.plan(
            lambda row: self._one_draw(row, generator),
            self._inputs(self.initial, params.initial, 2),
            density.placement,
            self.model.memory,
        )

    def _check_against_model(self) -> None:
        wanted, drawn = list(self.density.layout.shapes), self.guide.names("latent")
        for name in drawn:
            if name not in wanted:
                raise ModelError(
                    f"The guide samples {name!r}, which is not a continuous, unobserved site of "
                    "the model. " + choices(name, wanted)
                )
            ours, theirs = self.guide.sites[name], self.model.sites[name]
            swapped = ours.dims and theirs.dims and ours.dims != theirs.dims
            if ours.value.shape != theirs.value.shape or swapped:
                raise ModelError(
                    f"Site {name!r} has shape {tuple(theirs.value.shape)} and dims {theirs.dims} "
                    f"in the model, but {tuple(ours.value.shape)} and {ours.dims} in the guide."
                )
        faults = {
            "does not sample these sites of the model": [n for n in wanted if n not in drawn],
            "must draw continuous values for": discrete_names(self.guide),
            "may not observe or weigh": self.guide.names("observed", "factor"),
            "needs its own names for these params": [
                n for n in self.guide.names("param") if n in self.model.sites
            ],
        }
        for fault, names in faults.items():
            if names:
                raise ModelError(f"The guide {fault}: {listing(names)}.")
        if not self.guide.names("param"):
            raise ModelError("The guide has nothing to learn: it never calls mz.param.")

    def _inputs(self, learned: Tensor, params: Tensor, count: int) -> Rows:
        own = self.own.rows(learned, count)
        scoring = {self._SCORING + name: value for name, value in own.items()}
        return {**own, **scoring, **self.params.rows(params, count)}

    def _one_draw(self, row: Rows, generator: torch.Generator) -> Rows:
        sites = self.guide.run(free=row, generator=generator).sites
        values = {name: sites[name].value for name in self.density.layout.shapes}
        scoring = {name: row[self._SCORING + name] for name in self.own.layout.shapes}
        scored = self.guide.run(free=scoring, values=values, fixed=True, score=True).sites
        log_guide = total(site.log_prob for site in scored.values())
        drawn = {self._SCORING + name: value for name, value in values.items()}
        return {"objective": self.density.log_joint(row, values) - log_guide, **drawn}

    def estimate(
        self, learned: Tensor, params: Tensor, count: int, generator: torch.Generator
    ) -> Estimate:
        inputs = self._inputs(learned, params, count)
        elbo, slopes = self.executor.gradients(
            lambda row: self._one_draw(row, generator), inputs, count
        )
        layout = self.own.layout
        gradient = layout.pack(slopes, elbo)
        score = -layout.pack({name: slopes[self._SCORING + name] for name in layout.shapes}, elbo)
        model_gradient = self.params.layout.pack(slopes, elbo)
        valid = self.density.count_failures(
            elbo + gradient.sum(1) + score.sum(1) + model_gradient.sum(1)
        )
        if self._needs_score:
            gradient = gradient - score  # Its mean is not zero where the support moves.
        scale, mixing = _natural_axes(score[valid])
        scaled = scale * _mean_of_valid(gradient, valid)
        return Estimate(
            torch.where(valid, elbo, -math.inf),
            scaled if mixing is None else mixing @ scaled,
            _mean_of_valid(model_gradient, valid),
            lambda step: learned + scale * (step if mixing is None else mixing @ step),
        )

    def draw(self, learned: Tensor, params: Tensor, count: int, key: Key) -> tuple[Rows, Tensor]:
        generator, inputs = key.generator(learned.device), self._inputs(learned, params, count)
        rows = self.executor.map(lambda row: self._one_draw(row, generator), inputs, count)
        values = {name: rows[self._SCORING + name] for name in self.density.layout.shapes}
        recorded = self.density.complete(self.params.rows(params, count), values, count, key)
        return recorded, finite_or_rejected(rows["objective"])

    def report(self, learned: Tensor) -> xr.Dataset:
        return self.own.report(learned)


def _natural_axes(scores: Tensor) -> tuple[Tensor, Tensor | None]:
    """An inverse root of the Fisher information: a scale for each parameter, then a matrix.

    The matrix is left out where there are too few particles to estimate it.
    """
    count, size = scores.shape
    scale = scores.square().mean(0).rsqrt().nan_to_num(0.0, 0.0)
    if count < 4 * size:
        return scale, None
    eigenvalues, vectors = torch.linalg.eigh((scores * scale).T @ (scores * scale) / count)
    floor = torch.finfo(scores.dtype).eps ** 0.5
    return scale, (vectors * eigenvalues.clamp(min=floor).rsqrt()) @ vectors.T
