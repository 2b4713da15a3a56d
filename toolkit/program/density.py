"""The one bridge from a model to a log density over flat, unbounded coordinates."""

import math

import torch
from torch import Tensor

from mizzle.errors import ModelError, listing
from mizzle.execution.batching import Rows
from mizzle.execution.random import Key
from mizzle.dist import transforms
from mizzle.program.layout import Layout
from mizzle.program.site import Site
from mizzle.program.tracing import Program, total

MAX_UNKNOWNS = 1_000_000
_SCALING_DRAWS = 256


class Density:
    """A model's prior and likelihood, for rows of coordinates.

    The coordinates are each latent site's unbounded form, shifted and scaled so that the prior
    is roughly standard. Engines therefore behave alike in any units.
    """

    def __init__(self, program: Program, key: Key) -> None:
        self.program = program
        self.placement = program.context.placement
        self.layout = free_layout(program, "latent")
        self.size = self.layout.size
        if not self.size:
            raise ModelError(
                "The model has nothing to infer: none of its sample sites is unobserved."
            )
        if self.size > MAX_UNKNOWNS:
            raise ModelError(
                f"The model has {self.size:,} unknowns; the limit is {MAX_UNKNOWNS:,}."
            )
        self.evaluations = 0
        self.failures = torch.zeros((), dtype=torch.int64, device=self.placement.device)

        count = _SCALING_DRAWS if self.size < 10_000 else 16
        free = self._draw_free(count, key.child("scaling"))
        free = torch.where(free.isfinite(), free, math.nan)
        self.centre = free.nanmedian(0).values.nan_to_num(0.0)
        spread = (free - self.centre).abs().nanmedian(0).values / 0.6745
        self.spread = torch.where(spread > 0, spread, 1.0)
        self._log_spread = self.spread.log().sum()

    def draw_prior(self, count: int, key: Key) -> Tensor:
        return (self._draw_free(count, key) - self.centre) / self.spread

    def _draw_free(self, count: int, key: Key) -> Tensor:
        generator = key.generator(self.placement.device)
        names = list(self.layout.shapes)
        failed = torch.full((count, self.size), math.nan, **self.placement.options)

        def draw(_: Rows) -> Rows:
            run = self.program.run(generator=generator, stop_after=names[-1])
            self.program.require_sites(run, names)
            sites = (run.sites[name] for name in names)
            return {s.name: transforms.unconstrain(s.value, support_of(s)) for s in sites}

        rows = self.program.executor.map(draw, {}, count)
        return self.layout.pack(rows, failed) if rows else failed

    def unpack(self, points: Tensor, params: Rows | None = None) -> dict[str, Tensor]:
        """The unbounded form of each latent site, beside that of any `params`."""
        return {
            **self.layout.unpack(torch.addcmul(self.centre, self.spread, points)),
            **(params or {}),
        }

    def log_terms(self, points: Tensor, params: Rows | None = None) -> tuple[Tensor, Tensor]:
        """The log prior and log likelihood of each row; both minus infinity where it fails."""

        def terms(free: Rows) -> Rows:
            prior, likelihood = self._terms(free)
            return {"prior": total(prior), "likelihood": total(likelihood)}

        rows = self.program.executor.map(terms, self.unpack(points, params), len(points))
        if not rows:
            rows = dict.fromkeys(("prior", "likelihood"), points.new_full((len(points),), math.nan))
        valid = self.count_failures(rows["prior"] + rows["likelihood"])
        prior = torch.where(valid, rows["prior"] + self._log_spread, -math.inf)
        return prior, torch.where(valid, rows["likelihood"], -math.inf)

    def log_density(self, points: Tensor, params: Rows | None = None) -> Tensor:
        return torch.add(*self.log_terms(points, params))

    def gradient(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The log density and its gradient. A row that fails has minus infinity and zeros."""
        log_density, gradient, _ = self.gradient_with_params(points, {})
        return log_density, gradient

    def gradient_with_params(self, points: Tensor, params: Rows) -> tuple[Tensor, Tensor, Rows]:
        """As `gradient`, given the unbounded form of the model's params for each row."""

        def objective(free: Rows) -> Rows:
            prior, likelihood = self._terms(free)
            return {"objective": total(prior + likelihood)}

        inputs = self.unpack(points, params)
        log_density, slopes = self.program.executor.gradients(objective, inputs, len(points))
        gradient = self.layout.pack(slopes, points) * self.spread
        valid = self.count_failures(log_density + gradient.sum(1))
        return (
            torch.where(valid, log_density + self._log_spread, -math.inf),
            torch.where(valid[:, None], gradient, 0.0),
            slopes,
        )

    def _terms(self, free: Rows) -> tuple[list[Tensor | None], list[Tensor | None]]:
        run = self.program.run(free=free, fixed=True, score=True)
        self.program.require_sites(run, self.layout.shapes)
        prior = [site.log_prob for site in run.sites.values() if site.kind == "latent"]
        likelihood = [site.log_prob for site in run.sites.values() if site.kind != "latent"]
        for site in run.sites.values():
            if site.kind == "latent" and site.distribution and not site.distribution.proper:
                # Tempering must start from the distribution that the prior draws came from.
                stand_in = site.distribution.stand_in_log_prob(site.value)
                prior.append(stand_in)
                likelihood.append(-stand_in)
        return [*prior, *run.log_jacobians], likelihood

    def count_failures(self, log_density: Tensor) -> Tensor:
        """Add these evaluations to the tally, and return which of them worked."""
        valid = log_density.isfinite()
        self.evaluations += len(valid)
        self.failures += len(valid) - valid.sum()
        return valid

    def values(self, points: Tensor, params: Rows | None = None) -> Rows:
        """The latent and deterministic sites for each row, as the model sees them."""
        names = self.program.names("latent", "deterministic")
        inputs = self.unpack(points, params)
        return self.program.values(names, inputs, len(points), "free", fixed=True)


def support_of(site: Site) -> torch.distributions.constraints.Constraint:
    constraint = site.constraint if site.distribution is None else site.distribution.support
    assert constraint is not None
    return constraint


def free_layout(program: Program, kind: str) -> Layout:
    """The shapes of the unbounded forms of all sites of one kind."""
    sites = [program.sites[name] for name in program.names(kind)]
    discrete = [site.name for site in sites if support_of(site).is_discrete]
    if discrete:
        raise ModelError(
            f"These unobserved sites are discrete: {listing(discrete)}. Inference needs continuous "
            "unknowns: observe them, or sum them out with dist.MixtureSameFamily or mz.factor."
        )
    return Layout(
        {s.name: transforms.free_shape(tuple(s.value.shape), support_of(s)) for s in sites}
    )
