"""The exact posterior, by adding up every discrete value and a grid of the continuous ones."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import xarray as xr
from pydantic import Field
from torch import Tensor

from mizzle.errors import ModelError, listing
from mizzle.execution.batching import Rows
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.inference.engine import Method, Outcome
from mizzle.inference.smc import SMC
from mizzle.inference.weighting import covariance_root, systematic_resample
from mizzle.program.checks import explain_failure
from mizzle.program.density import Density
from mizzle.program.discrete import finite_ranges
from mizzle.program.results import to_dataset

MAX_STATES = 2**22
MAX_CONTINUOUS = 5
_MAX_WIDENINGS = 6
# The share of the posterior on a face of the grid, and the gap between its two interleaved halves.
_EDGE_MASS, _RESOLUTION = 1e-6, 0.02


class _Grid(NamedTuple):
    points: Tensor
    log_density: Tensor
    # One step along each axis, a row each; None for discrete values.
    cell: Tensor | None
    problems: list[str]


@dataclass(frozen=True)
class _Scoring:
    count: int
    parts: tuple[Tensor, ...] = ()

    @property
    def done(self) -> bool:
        return len(self.parts) == self.count

    @property
    def status(self) -> Status:
        return Status("enumerate", len(self.parts) / self.count, "scoring the grid")


def _scored(density: Density, points: Tensor, key: Key, progress: Progress) -> Tensor:
    """The log density at each point, a part at a time, so that a long run shows and saves."""
    parts = points.split(2**16 if density.batched else 2**9)

    def step(state: _Scoring, _: Key) -> _Scoring:
        return _Scoring(state.count, (*state.parts, density.log_density(parts[len(state.parts)])))

    return torch.cat(drive(step, _Scoring(len(parts)), key, progress).parts)


def state_count(density: Density, key: Key) -> float:
    """How many combinations of discrete values there are; infinite if some site has no end."""
    ranges = finite_ranges(density.program, key)
    sizes = dict(zip(density.layout.shapes, density.layout.sizes, strict=True))
    logs = (
        sizes[n] * math.log2(len(ranges[n])) if n in ranges else math.inf for n in density.rounded
    )
    return math.inf if (bits := sum(logs)) > 1000 else round(2**bits)


class Enumerate(Method):
    """Adds up the posterior: exactly for discrete sites, and on a grid for up to 5 continuous ones.

    The group `probabilities` holds the exact chance of each value of each discrete site.
    """

    name: ClassVar[str] = "enumerate"

    # Draws in the result.
    draws: int = Field(default=20_000, ge=1)
    # Along each side of the grid. By default from 401 for one unknown down to 14 for five.
    points: int | None = Field(default=None, ge=5)

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        density.require_room(self.draws)
        grid = (self._discrete if density.rounded else self._continuous)(density, key, progress)
        generator = key.child("draws").generator(density.placement.device)
        weights = grid.log_density.softmax(0)
        chosen = systematic_resample(
            weights[None], self.draws * (1 if grid.cell is None else 2), generator
        )[0]
        points = grid.points[chosen]
        log_cell = -density.spread.log().sum()
        if grid.cell is not None:
            # Spreading draws over their cells blurs the posterior; weighing them again undoes that.
            within = (
                torch.rand(points.shape, generator=generator, **density.placement.options) - 0.5
            )
            points = points + within @ grid.cell
            correction = (density.log_density(points) - grid.log_density[chosen]).softmax(0)
            points = points[systematic_resample(correction[None], self.draws, generator)[0]]
            log_cell = torch.linalg.slogdet(grid.cell).logabsdet

        diagnostics: dict[str, float] = {"states": len(grid.points)}
        if density.proper:
            diagnostics["log_evidence"] = float(grid.log_density.logsumexp(0) + log_cell)
        outcome = Outcome(
            density.values(points, key), (1, self.draws), {}, diagnostics, grid.problems
        )
        if density.rounded or density.summation:
            outcome.groups["probabilities"] = _probabilities(density, grid.points, weights, key)
        return outcome

    def _discrete(self, density: Density, key: Key, progress: Progress) -> _Grid:
        count = state_count(density, key)
        if not density.is_rounded.all() or count > MAX_STATES:
            raise ModelError(
                f"These discrete sites have too many combinations to add up: "
                f"{listing(density.rounded)}. The limit is {MAX_STATES:,}, or fewer beside "
                "continuous sites. Use method='mh'."
            )
        ranges, layout = finite_ranges(density.program, key), density.layout
        lengths = [
            len(ranges[name])
            for name, size in zip(layout.shapes, layout.sizes, strict=True)
            for _ in range(size)
        ]
        points = density.standardise(
            _product([torch.arange(n, **density.placement.options) for n in lengths])
        )
        log_density = _scored(density, points, key, progress)
        if not log_density.isfinite().any():
            raise ModelError(
                f"No combination of values is possible. {explain_failure(density, points[:64])}"
            )
        return _Grid(points, log_density, None, [])

    def _continuous(self, density: Density, key: Key, progress: Progress) -> _Grid:
        size = density.size
        bits = 11 + 1.6 * size if density.batched else 13
        side = self.points or min(401, math.ceil(2 ** (bits / size)))
        if size > MAX_CONTINUOUS or side**size > MAX_STATES:
            raise ModelError(
                f"A grid takes at most {MAX_CONTINUOUS} continuous unknowns and {MAX_STATES:,} "
                f"points, not {size} unknowns with {side} points each. Use method='smc'."
            )
        # Particles only say where to lay the grid, and how to turn it along any ridge.
        scout = SMC(particles=1024 if density.batched else 256, ess=1, max_moves=40)
        population = scout.temper(density, key.child("scout"), progress).population
        particles = population.points.flatten(0, 1)
        centre = particles.mean(0)
        axes = covariance_root(particles)
        standard = torch.linalg.solve_triangular(axes, particles - centre, upper=True, left=False)
        limits = torch.stack([standard.amin(0) - 2.5, standard.amax(0) + 2.5], 1)

        for _ in range(_MAX_WIDENINGS):
            ticks = [
                torch.linspace(low, high, side, **density.placement.options)
                for low, high in limits.tolist()
            ]
            points = centre + _product(ticks) @ axes
            log_density = _scored(density, points, key, progress)
            weights = log_density.softmax(0).view((side,) * size)
            margins = torch.stack(
                [weights.movedim(axis, 0).reshape(side, -1).sum(1) for axis in range(size)]
            )
            spilling, widths = margins[:, [0, -1]] > _EDGE_MASS, limits.diff(dim=1)
            if not spilling.any():
                break
            limits = limits + spilling * widths * limits.new_tensor([-0.3, 0.3])
        problems = []
        if (
            spilling.any()
            or (margins[:, ::2].sum(1) - 0.5).abs().max() > _RESOLUTION * max(1, 41 / side) ** 2
        ):
            problems.append(
                "The grid is too coarse or too small for this posterior. Raise `points`, or "
                "use method='smc'."
            )
        return _Grid(points, log_density, axes * widths / (side - 1), problems)


def _product(ticks: list[Tensor]) -> Tensor:
    return torch.cartesian_prod(*ticks).reshape(-1, len(ticks))


def _probabilities(density: Density, points: Tensor, weights: Tensor, key: Key) -> xr.Dataset:
    ranges, summation = finite_ranges(density.program, key), density.summation
    weighty = weights > 1e-12
    chances: dict[str, Tensor] = {}
    for block, share in zip(points[weighty].split(4096), weights[weighty].split(4096), strict=True):
        free = density.unpack(block)
        given: Rows = (
            density.executor.map(lambda row: summation.probabilities(row, ranges), free, len(block))
            if summation is not None
            else {
                n: torch.nn.functional.one_hot(v.round().long(), len(ranges[n])).to(v.dtype)
                for n, v in free.items()
            }
        )
        chances = {n: torch.tensordot(share, v, 1) + chances.get(n, 0.0) for n, v in given.items()}
    tables = {}
    for name, chance in chances.items():
        values = xr.DataArray(np.array(ranges[name]), dims=f"{name}_value")
        columns = [
            to_dataset(density.program, {name: column})[name] for column in chance.unbind(-1)
        ]
        tables[name] = (
            xr.concat(columns, values).transpose(..., f"{name}_value").drop_attrs(deep=False)
        )
    return xr.Dataset(tables)
