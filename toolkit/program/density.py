"""The one bridge from a model to a log density over flat, unbounded coordinates."""

import copy
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mizzle.dist import transforms
from mizzle.execution.batching import Executor, Rows
from mizzle.execution.compiler import Compiler
from mizzle.execution.random import Key
from mizzle.program.coordinates import Coordinates
from mizzle.program.discrete import SCORED
from mizzle.program.labels import Subset
from mizzle.program.layout import repeated
from mizzle.program.run import Run
from mizzle.program.tracing import Program, total


class Density(Coordinates):
    """A model's prior and likelihood, for rows of coordinates."""

    def __init__(
        self,
        program: Program,
        key: Key,
        compiler: Compiler | None = None,
        uncentred: Collection[str] = (),
    ) -> None:
        super().__init__(program, key, uncentred)
        self.compiler: Compiler | None = None
        # A few of the points that were scored last.
        self.latest: Tensor | None = None
        self.recorded = program.names("latent", "deterministic")
        self.room = program.room(self.recorded)
        self.proper = all(s.distribution.proper for s in program.sites.values() if s.distribution)
        # Evaluations, and those that failed. On the device, so that counting never waits for it.
        self.tally = torch.zeros(2, dtype=torch.int64, device=self.placement.device)
        self._log_spread = self.spread.log().sum()
        # One row of the unbounded form of the params that do not keep their initial values.
        self.params: Rows = {}

        # A term of the sites' unbounded forms that is added to the likelihood.
        self.correction: Callable[[Rows], Tensor] | None = None
        self.executor = program.executor
        if self.summation is not None:
            # With its discrete values fixed, a model that branches on them can be batched.
            self.executor = self._plan()
        # Whether many draws cost little more than one.
        self.batched = self.executor.mode != "single" and not program.context.costly
        if program.context.gaps_in_data:
            self._fill_gaps_if_unseen(self.draw_prior(16, key.child("gaps")))
        # Last, once the function that it will see is settled.
        self.compiler = compiler if self.batched else None

    def _fill_gaps_if_unseen(self, points: Tensor) -> None:
        """NaN in an input spoils the gradient even where its observation is missing too.

        An ordinary value in its place does not, and is used if the density is none the wiser.
        """
        filled = self._with(fill_gaps=True)
        plain = self.log_density(points)
        if plain.isfinite().any() and torch.allclose(filled.log_density(points), plain, 1e-12):
            self.program, self.summation = filled.program, filled.summation

    def _plan(self) -> Executor:
        example = self.unpack(self.centre.new_zeros(2, self.size))
        return self.program.plan(self._split_terms, example)

    def _with(self, **changes: Any) -> "Density":
        other = copy.copy(self)
        other.program, other.compiler = replace(self.program, **changes), None
        other.summation = self.summation and replace(self.summation, program=other.program)
        return other

    def uncounted(self) -> "Density":
        """For trial points so far out that a failure there says nothing about the model."""
        other = copy.copy(self)
        other.tally, other.compiler = torch.zeros_like(self.tally), None
        return other

    def uncentring(self, names: Collection[str], key: Key) -> "Density":
        """The same posterior, with the standard draws of these sites as their coordinates."""
        other = Density(self.program, key, self.compiler, names)
        other.tally = self.tally
        return other

    def given(self, params: Rows) -> "Density":
        """With the model's params at one row of their unbounded forms."""
        other = copy.copy(self)
        other.params = params
        return other

    def in_own_units(self) -> "Density":
        """The density of the sites' values, with no Jacobians, whose peak is the usual MAP."""
        other = self._with(jacobians=False)
        other._log_spread = torch.zeros_like(self._log_spread)
        return other

    def on(self, subset: Subset, *, replan: bool = False) -> "Density":
        """The density with only `subset` of the data. `replan` sizes its blocks to that."""
        other = self._with(subset=subset)
        other.executor = other._plan() if replan else self.executor
        return other

    def require_room(self, draws: int) -> None:
        self.program.require_room(self.recorded, draws)

    def unpack(self, points: Tensor) -> dict[str, Tensor]:
        """The unbounded form of each site and each learned param, for each row."""
        return self.layout.unpack(self.free(points)) | repeated(self.params, len(points))

    def log_terms(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The log prior and log likelihood of each row; both minus infinity where it fails."""
        self.latest = points[:4]
        rows = self._once_each(
            lambda free, count: self.executor.map(self._split_terms, free, count, self.compiler),
            points,
        )
        if not rows:
            rows = dict.fromkeys(("prior", "likelihood"), points.new_full((len(points),), math.nan))
        valid = self.count_failures(rows["prior"] + rows["likelihood"])
        prior = torch.where(valid, rows["prior"] + self._log_spread, -math.inf)
        return prior, torch.where(valid, rows["likelihood"], -math.inf)

    def log_density(self, points: Tensor) -> Tensor:
        return torch.add(*self.log_terms(points))

    def gradient(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The log density and its gradient. A row that fails has minus infinity and zeros."""
        log_density, gradient, _ = self.gradient_with_params(points, {})
        return log_density, gradient

    def gradient_with_params(self, points: Tensor, params: Rows) -> tuple[Tensor, Tensor, Rows]:
        """As `gradient`, given the unbounded form of the model's params for each row."""
        self.latest = points[:4]
        log_density, slopes = self.slopes({**self.unpack(points), **params}, len(points))
        gradient = self.layout.pack(slopes, points) * self.spread
        valid = self.count_failures(log_density + gradient.sum(1))
        return (
            torch.where(valid, log_density + self._log_spread, -math.inf),
            torch.where(valid[:, None], gradient, 0.0),
            slopes,
        )

    def slopes(self, free: Rows, count: int) -> tuple[Tensor, Rows]:
        """`log_joint` for each row, and its gradient with respect to each site's unbounded form."""
        return self.executor.gradients(
            lambda row: {"objective": self.log_joint(row)}, free, count, self.compiler
        )

    def log_joint(self, free: Rows, values: Rows | None = None) -> Tensor:
        """For one draw, whose sites are given in unbounded form or as `values`."""
        values = values or {}
        if self.summation is not None:
            runs = self.summation.runs(free, values)
            run, log_joint = runs[0][0], self.summation.log_sum(runs, SCORED)
        else:
            run = self.program.run(free=free, values=values, fixed=True, score=True)
            log_joint = total([*(site.log_prob for site in run.sites.values()), *run.log_jacobians])
        if self.correction is None:
            return log_joint
        given = {n: transforms.unconstrain(v, run.sites[n].support) for n, v in values.items()}
        return log_joint + self.correction({**free, **given})

    def _split_terms(self, free: Rows) -> Rows:
        if self.summation is not None:
            runs = self.summation.runs(free, {})
            run, prior = runs[0][0], self.summation.log_sum(runs, ("latent",))
            likelihood = self.summation.log_sum(runs, SCORED) - prior
        else:
            run = self.program.run(free=free, fixed=True, score=True)
            latent = [site.log_prob for site in run.sites.values() if site.kind == "latent"]
            prior = total([*latent, *run.log_jacobians])
            likelihood = total(
                site.log_prob for site in run.sites.values() if site.kind != "latent"
            )
        for site in () if self.proper else run.sites.values():
            if site.kind == "latent" and site.distribution and not site.distribution.proper:
                # Weights must start from the distribution that the prior draws came from.
                stand_in = site.distribution.stand_in_log_prob(site.value).sum()
                prior, likelihood = prior + stand_in, likelihood - stand_in
        if self.correction is not None:
            likelihood = likelihood + self.correction(free)
        return {"prior": prior, "likelihood": likelihood}

    def count_failures(self, log_density: Tensor) -> Tensor:
        """Tally the evaluations that failed, and return which did not."""
        valid = log_density.isfinite()
        self.tally[0] += len(valid)
        # Among discrete values an impossible one is ordinary, and only NaN is a failure.
        self.tally[1] += (log_density.isnan() if self.rounded else ~valid).sum()
        return valid

    def values(self, points: Tensor, key: Key) -> Rows:
        """The latent and deterministic sites for each row, as the model sees them."""
        return self._once_each(lambda free, count: self.complete(free, {}, count, key), points)

    def _once_each(self, function: Callable[[Rows, int], Rows], points: Tensor) -> Rows:
        """`function` of the rows. A discrete model that runs draw by draw skips the repeats."""
        if self.batched or len(self.rounded) < len(self.layout.shapes):
            return function(self.unpack(points), len(points))
        states, index = self.free(points).round().unique(dim=0, return_inverse=True)
        rows = function(self.layout.unpack(states), len(states))
        return {name: value[index] for name, value in rows.items()}

    def complete(self, free: Rows, values: Rows, count: int, key: Key) -> Rows:
        """As `values`, from sites in either form. Those that were summed out are drawn."""
        if self.program.subset is not None or self.program.fill_gaps:
            return self._with(subset=None, fill_gaps=False).complete(free, values, count, key)

        def parts(row: Rows) -> tuple[Rows, Rows]:
            return {n: row[n] for n in free}, {n: v for n, v in row.items() if n not in free}

        def run_row(row: Rows) -> Run:
            unbounded, given = parts(row)
            return self.program.run(
                free=unbounded, values=given, fixed=True, stop_after=self.recorded[-1]
            )

        inputs = {**free, **values}
        if (summation := self.summation) is not None:
            generator = key.child("discrete").generator(self.placement.device)
            drawn = self.executor.map(
                lambda row: summation.draw(*parts(row), generator), inputs, count
            )
            if not summation.entrywise:
                return drawn
            inputs |= drawn
        return self.program.collect(self.recorded, run_row, inputs, count)
