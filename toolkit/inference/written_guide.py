"""A guide that the user writes, as a function like the model."""

import math

import torch
import xarray as xr
from torch import Tensor

from mizzle.dist import transforms
from mizzle.errors import ModelError, choices, listing
from mizzle.execution.batching import Rows, finite_or_rejected
from mizzle.execution.random import Key
from mizzle.inference.guides import Estimate, Params, mean_of_valid
from mizzle.program.density import Density
from mizzle.program.discrete import discrete_names
from mizzle.program.run import Context, Model
from mizzle.program.tracing import Program, total

# A natural gradient this long means that the guide is far from the posterior.
_FAR = 10.0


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
        self.executor = self.model.plan(
            lambda row: self._one_draw(row, generator),
            self._inputs(self.initial, params.initial, 2),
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

    def centre(self, learned: Tensor, params: Tensor, generator: torch.Generator) -> Rows:
        def draw(row: Rows) -> Rows:
            sites = self.guide.run(free=row, generator=generator).sites
            names = self.density.layout.shapes
            return {
                n: transforms.unconstrain(sites[n].value, self.model.sites[n].support)
                for n in names
            }

        draws = self.guide.executor.map(draw, self.own.rows(learned, 256), 256)
        return {name: free.nanmean(0, keepdim=True) for name, free in draws.items()}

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
        scaled = scale * mean_of_valid(gradient, valid)
        if mixing is not None and not self._needs_score and (mixing @ scaled).norm() > _FAR:
            scaled = _mean_given_scores((scale * gradient)[valid], (scale * score)[valid] @ mixing)
            # The matrix's own noise would leak the steepest gradient into all the others.
            mixing = None
        return Estimate(
            torch.where(valid, elbo, -math.inf),
            scaled if mixing is None else mixing @ scaled,
            mean_of_valid(model_gradient, valid),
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


def _mean_given_scores(gradients: Tensor, whitened: Tensor) -> Tensor:
    """The mean gradient, less what the scores' chance departure from zero explains.

    On a steep slope that part swamps the gradient of the guide's width, and could collapse it.
    """
    mean, chance = gradients.mean(0), whitened.mean(0)
    covariance = whitened.T @ (gradients - mean) / len(gradients)
    return mean - chance @ covariance / (1 - chance @ chance).clamp(min=0.1)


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
