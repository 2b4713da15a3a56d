"""Summing discrete latent sites out of a model's density, exactly.

Each combination of values is one more run of the model. That would be hopeless for an array of
sites, unless its entries are independent given the rest: then one run for each value serves all
the entries at once. Whether they are is tested on the model, never assumed.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mizzle.dist import transforms
from mizzle.dist.base import Shape
from mizzle.dist.noise import Noise
from mizzle.errors import ModelError
from mizzle.execution.batching import Rows, finite_or_rejected
from mizzle.execution.random import Key
from mizzle.program.layout import Layout
from mizzle.program.run import Run
from mizzle.program.site import Site
from mizzle.program.tracing import Program, run_once, total, whole_run

MAX_RUNS = 256
SCORED = ("latent", "observed", "factor")
_TRIALS = 4


def discrete_names(program: Program) -> list[str]:
    names = []
    for name in program.names("latent"):
        distribution = program.sites[name].distribution
        assert distribution is not None
        if distribution.only_observed or (distribution.is_discrete and distribution.event_dim):
            raise ModelError(
                f"Site {name!r} is {type(distribution).__name__}, which must be observed."
            )
        if distribution.is_discrete:
            names.append(name)
    return names


def finite_ranges(program: Program, key: Key) -> dict[str, range]:
    """The values of each discrete latent site that has few enough, and the same in every draw."""
    generator = key.child("ranges").generator(program.context.placement.device)
    traces = [program.sites]
    traces += [whole_run(program.model, program.context, generator) for _ in range(2 * _TRIALS)]
    ranges = {}
    for name in discrete_names(program):
        bounds = [
            transforms.whole_number_bounds(sites[name].support) for sites in traces if name in sites
        ]
        if all(high is not None for _, high in bounds):
            highest = {int(torch.as_tensor(high).max()) for _, high in bounds}
            if len(highest) == 1:
                ranges[name] = range(highest.pop() + 1)
    return ranges


@dataclass(frozen=True)
class Summation:
    """The discrete sites as `joint` combinations, times `entrywise` ones for each entry."""

    program: Program
    joint: dict[str, Tensor]  # combination, then the site's shape
    entrywise: dict[str, Tensor]  # combination
    shape: Shape
    # The sites whose log density has a term for each entry, and whether `shape` leads or trails it.
    leading: dict[str, bool]

    @classmethod
    def find(cls, program: Program, key: Key) -> "Summation | None":
        names = discrete_names(program)
        ranges = finite_ranges(program, key) if names else {}
        if not names or len(ranges) < len(names):
            return None
        shapes = {name: tuple(program.sites[name].value.shape) for name in names}
        largest = max(shapes.values(), key=math.prod)
        for shape in (largest, None) if math.prod(largest) > 1 else (None,):
            entries = {name: () for name in names if shapes[name] == shape}
            whole = {name: shapes[name] for name in names if name not in entries}
            counts = [
                math.prod(part[n]) * math.log(len(ranges[n]))
                for part in (whole, entries)
                for n in part
            ]
            if sum(counts) > math.log(MAX_RUNS) + 1e-9:
                continue
            options = program.context.placement.options
            joint, entrywise = (_combinations(part, ranges, options) for part in (whole, entries))
            found = cls(program, joint, entrywise, shape or (), {})
            if verified := found._verified(key) if entries else found:
                return verified
        return None

    def _values(self, joint: int | Tensor, entrywise: int | Tensor) -> dict[str, Tensor]:
        shared = {
            name: states[entrywise].expand(self.shape) for name, states in self.entrywise.items()
        }
        return {name: states[joint] for name, states in self.joint.items()} | shared

    def runs(self, free: Rows, values: Rows) -> list[list[Run]]:
        return [
            [
                self.program.run(
                    free=free,
                    values={**values, **self._values(joint, entrywise)},
                    fixed=True,
                    score=True,
                )
                for entrywise in range(_count(self.entrywise))
            ]
            for joint in range(_count(self.joint))
        ]

    def _tables(
        self, runs: list[list[Run]], kinds: tuple[str, ...]
    ) -> tuple[Tensor, Tensor | None]:
        """The log weight of each joint combination, and of each entry's combinations given it."""

        def by_entry(run: Run) -> Tensor:
            sites = [run.sites[name] for name in self.leading if run.sites[name].kind in kinds]
            return torch.stack(
                [self._by_entry(site, self.leading[site.name]) for site in sites]
            ).sum(0)

        def rest(run: Run) -> Tensor:
            sites = (
                s for s in run.sites.values() if s.kind in kinds and s.name not in self.leading
            )
            return total([*(site.log_prob for site in sites), *run.log_jacobians])

        weights = finite_or_rejected(torch.stack([rest(row[0]) for row in runs]))
        if not self.entrywise:
            return weights, None
        entries = finite_or_rejected(
            torch.stack([torch.stack([by_entry(run) for run in row]) for row in runs])
        )
        return weights + _log_sum(entries, 1).sum(-1), entries

    def _by_entry(self, site: Site, leading: bool) -> Tensor:
        assert site.log_prob is not None
        size = math.prod(self.shape)
        return (
            site.log_prob.reshape(size, -1).sum(1)
            if leading
            else site.log_prob.reshape(-1, size).sum(0)
        )

    def log_sum(self, runs: list[list[Run]], kinds: tuple[str, ...]) -> Tensor:
        """The log density of the sites of these `kinds`, summed over all discrete values."""
        return _log_sum(self._tables(runs, kinds)[0], 0)

    def draw(self, free: Rows, given: Rows, generator: torch.Generator) -> Rows:
        """The discrete sites, drawn from their posterior given the continuous ones.

        With no `entrywise` sites the chosen run is one already made, so all its sites come too.
        """
        runs = self.runs(free, given)
        weights, entries = self._tables(runs, SCORED)

        def choose(log_weights: Tensor) -> Tensor:
            waiting = Noise(tuple(log_weights.shape), generator).exponential()
            return (log_weights - waiting.log()).argmax(0)

        joint = choose(weights)[None]
        if entries is None:
            return {
                name: torch.stack([self.program.entry(row[0], name) for row in runs])[joint][0]
                for name in self.program.names("latent", "deterministic")
            }
        chosen = choose(entries[joint][0]).reshape(self.shape)
        values = {name: states[joint][0] for name, states in self.joint.items()}
        return values | {name: states[chosen] for name, states in self.entrywise.items()}

    def probabilities(self, free: Rows, ranges: dict[str, range]) -> Rows:
        """For each discrete site, the chance of each value (the last axis) given the rest."""
        log_weights, entries = self._tables(self.runs(free, {}), SCORED)
        weights = log_weights.softmax(0)

        def indicator(name: str, states: Tensor) -> Tensor:
            return (states[..., None] == torch.arange(len(ranges[name]), device=states.device)).to(
                states.dtype
            )

        chances = {
            name: torch.tensordot(weights, indicator(name, s), 1) for name, s in self.joint.items()
        }
        if entries is not None:
            shares = torch.tensordot(weights, entries.softmax(1).nan_to_num(0.0), 1).T
            chances |= {
                n: (shares @ indicator(n, s)).reshape(*self.shape, -1)
                for n, s in self.entrywise.items()
            }
        return chances

    def _verified(self, key: Key) -> "Summation | None":
        """This with `leading` filled in, if mixed values score as the sum of their entries."""
        program, device = self.program, self.program.context.placement.device
        generator = key.child("independence").generator(device)
        candidates: dict[str, set[bool]] = {}
        for trial in range(_TRIALS):
            drawn = whole_run(program.model, program.context, generator)
            fixed = {n: s.value for n, s in drawn.items() if s.kind == "latent"}
            joint = trial % _count(self.joint)

            def run(
                entrywise: int | Tensor, fixed: Rows = fixed, joint: int = joint
            ) -> dict[str, Site]:
                values = {**fixed, **self._values(joint, entrywise)}
                return run_once(
                    program.model, Run(program.context, generator, values=values, score=True)
                )

            pure = [run(state) for state in range(_count(self.entrywise))]
            states = torch.randint(len(pure), self.shape, generator=generator, device=device)
            mixed = run(states)
            if any(sites.keys() != mixed.keys() for sites in pure):
                return None
            for name, site in mixed.items():
                others = [sites[name] for sites in pure]
                if site.log_prob is None or (
                    name not in self.entrywise
                    and all(_same(o.log_prob, site.log_prob) for o in others)
                ):
                    continue
                # A support that moved with an entry would tie that entry to a Jacobian.
                if (
                    site.kind == "latent"
                    and name not in self.entrywise
                    and site.distribution
                    and site.distribution.moving_support
                ):
                    return None
                fitting = self._alignments(site, others, states)
                candidates[name] = candidates.get(name, fitting) & fitting
        if not all(candidates.values()):
            return None
        return replace(self, leading={name: max(options) for name, options in candidates.items()})

    def _alignments(self, mixed: Site, pure: list[Site], states: Tensor) -> set[bool]:
        assert mixed.log_prob is not None
        shape, fitting = tuple(mixed.log_prob.shape), set()
        for leading, part in ((True, shape[: len(self.shape)]), (False, shape[-len(self.shape) :])):
            if part == self.shape:
                table = torch.stack([self._by_entry(site, leading) for site in pure])
                if _same(table.gather(0, states.reshape(1, -1))[0], self._by_entry(mixed, leading)):
                    fitting.add(leading)
        return fitting


def _same(first: Tensor | None, second: Tensor) -> bool:
    tolerance = 100 * torch.finfo(second.dtype).eps
    return first is not None and torch.allclose(first, second, tolerance, tolerance, equal_nan=True)


def _log_sum(log_weights: Tensor, axis: int) -> Tensor:
    """logsumexp, with a finite gradient where every term is impossible."""
    possible = (log_weights > -math.inf).any(axis, keepdim=True)
    summed = torch.logsumexp(torch.where(possible, log_weights, 0.0), axis, keepdim=True)
    return torch.where(possible, summed, -math.inf).squeeze(axis)


def _count(states: dict[str, Tensor]) -> int:
    return len(next(iter(states.values()))) if states else 1


def _combinations(
    shapes: Mapping[str, Shape], ranges: dict[str, range], options: dict[str, Any]
) -> dict[str, Tensor]:
    """Every combination of values for the entries of these sites, one a row."""
    axes = [ranges[name] for name, shape in shapes.items() for _ in range(math.prod(shape))]
    return Layout(shapes).unpack(torch.tensor(list(itertools.product(*axes)), **options))
