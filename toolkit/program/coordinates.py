"""A model's latent sites as flat, unbounded coordinates in which the prior is about standard."""

import math
from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor

from mizzle.dist import transforms
from mizzle.dist.base import is_unbounded
from mizzle.dist.standard import log_scale, may_be_nested, to_standard
from mizzle.errors import ModelError
from mizzle.execution.batching import Rows
from mizzle.execution.random import Key
from mizzle.program.discrete import Summation, discrete_names
from mizzle.program.layout import Layout
from mizzle.program.run import STANDARDISED
from mizzle.program.tracing import Program

MAX_UNKNOWNS = 1_000_000
_SCALING_DRAWS = 256


class Coordinates:
    """Each latent site's unbounded form, shifted and scaled, so that units change nothing.

    Discrete sites are summed out where they can be and continuous ones remain. Otherwise each
    entry is a coordinate too, which is rounded, so that each whole number owns a cell. The
    coordinates of an `uncentred` site are those of its standard draw.
    """

    def __init__(self, program: Program, key: Key, uncentred: Collection[str] = ()) -> None:
        self.program, self.placement = program, program.context.placement
        latent, discrete = program.names("latent"), discrete_names(program)
        if not latent:
            raise ModelError(
                "The model has nothing to infer: none of its sample sites is unobserved. "
                "For maximum likelihood, sample each unknown from dist.Flat() and use method='map'."
            )
        self.summation = Summation.find(program, key) if len(discrete) < len(latent) else None
        self.rounded = [] if self.summation else discrete
        self._names = [name for name in latent if name in self.rounded or name not in discrete]
        shapes = free_layout(program, self._names).shapes
        self.layout = Layout({n + STANDARDISED * (n in uncentred): s for n, s in shapes.items()})
        self.size = self.layout.size
        if not 0 < self.size <= MAX_UNKNOWNS:
            raise ModelError(f"The model has {self.size:,} unknowns, not 1 to {MAX_UNKNOWNS:,}.")
        self.is_rounded = self._of_sites(self.rounded)
        plain = [n for n in self._names if n in uncentred or is_unbounded(program.sites[n].support)]
        self.unbounded_columns = torch.nonzero(self._of_sites(plain))[:, 0]
        # A costly model keeps the values of these prior draws, as more might cost it runs.
        count = _SCALING_DRAWS if self.size < 10_000 else 16
        free, self.first_draws = self._draw({}, count, key.child("scaling"), program.context.costly)
        free = torch.where(free.isfinite(), free, math.nan)
        self.centre = free.nanmedian(0).values.nan_to_num(0.0)
        spread = (free - self.centre).abs().nanmedian(0).values / 0.6745
        self.spread = torch.where(spread > 0, spread, 1.0)

    def _of_sites(self, names: list[str]) -> Tensor:
        """Whether each coordinate belongs to one of these sites."""
        device, chosen = self.placement.device, set(names)
        flags = torch.tensor([name in chosen for name in self._names], device=device)
        return flags.repeat_interleave(torch.tensor(self.layout.sizes, device=device))

    @cached_property
    def nested(self) -> list[str]:
        """The sites whose scale is drawn too, which can make a funnel, and could be uncentred."""
        program = self.program
        if self.summation or self.rounded or program.executor.mode == "single":
            return []
        names = [n for n in self._names if may_be_nested(program.sites[n].distribution)]
        generator = Key(0).generator(self.placement.device)

        def sizes(_: Rows) -> Rows:
            sites = program.run(generator=generator, stop_after=names[-1]).sites
            return {n: log_scale(d).sum() for n in names if (d := sites[n].distribution)}

        rows = program.executor.map(sizes, {}, 8) if names else {}
        return [name for name, size in rows.items() if (size != size[0]).any()]

    def draw_prior(self, count: int, key: Key) -> Tensor:
        return self.standardise(self._draw({}, count, key)[0])

    def locate(self, values: Rows) -> Tensor:
        """The point for each row of the latent sites' `values`."""
        given = {name: values[name] for name in self.program.names("latent")}
        return self.standardise(self._draw(given, len(next(iter(given.values()))), Key(0))[0])

    def _draw(self, given: Rows, count: int, key: Key, keep: bool = False) -> tuple[Tensor, Rows]:
        generator, names = key.generator(self.placement.device), self._names

        def draw(row: Rows) -> Rows:
            run = self.program.run(values=row, generator=generator, stop_after=names[-1])
            sites = zip(self.layout.shapes, (run.sites[name] for name in names), strict=True)
            free = {
                label: to_standard(site.distribution, site.value)
                if label != site.name and site.distribution
                else transforms.unconstrain(site.value, site.support)
                for label, site in sites
            }
            return free | {"/" + name: self.program.entry(run, name) for name in names if keep}

        rows = self.program.executor.map(draw, given, count)
        free = torch.full((count, self.size), math.nan, **self.placement.options)
        free = self.layout.pack(rows, free) if rows else free
        if self.rounded:
            within = torch.rand(free.shape, generator=generator, **self.placement.options) - 0.5
            free = free + within * self.is_rounded
        return free, {name: rows["/" + name] for name in names if keep and rows}

    def standardise(self, free: Tensor) -> Tensor:
        return (free - self.centre) / self.spread

    def free(self, points: Tensor) -> Tensor:
        """The sites' unbounded forms, side by side."""
        return torch.addcmul(self.centre, self.spread, points)

    def as_reported(self, points: Tensor) -> Tensor:
        """For diagnostics: `points` with whole numbers in place of positions within their cells."""
        if not self.rounded:
            return points
        return torch.where(self.is_rounded, self.free(points).round(), points)


def free_layout(program: Program, names: list[str]) -> Layout:
    """The shapes of the unbounded forms of these sites."""
    sites = (program.sites[name] for name in names)
    return Layout({s.name: transforms.free_shape(tuple(s.value.shape), s.support) for s in sites})
