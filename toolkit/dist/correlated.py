"""Gaussian errors that are correlated in time or space, with no dense matrix.

Each value is conditioned on a few near neighbours among those before it (Vecchia, 1988), so time
and memory grow in proportion to the number of values.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint
from torch.nn.functional import pad

from mizzle.dist.base import Distribution, Shape
from mizzle.dist.constants import remembered
from mizzle.dist.continuous import Normal
from mizzle.dist.missing import Missing
from mizzle.dist.noise import Noise
from mizzle.errors import ModelError
from mizzle.execution.linalg import cholesky
from mizzle.execution.tensors import Value, as_floats, as_tensor

Indices = NDArray[np.int64]
_SMOOTHNESSES = (0.5, 1.5, 2.5)


class CorrelatedNormal(Distribution):
    """Gaussian values with mean `loc` and deviation `scale`, correlated in time or space.

        correlation = (1 - nugget) matern(distance / length)

    `coordinates` has a time for each value, or a row of coordinates, in the units of `length`.
    `loc` and `scale` are scalars or have a value each. `nugget` is the share of the variance that
    is independent, and `smoothness` is 0.5, 1.5 or 2.5. Missing observations are marginalised.

    The density is exact in one dimension at the default `smoothness` of 0.5 with no `nugget`, and
    wherever there are at most `neighbours` + 1 values. Otherwise it is close to exact.
    """

    event_dim = 1

    def __init__(
        self,
        loc: Value,
        scale: Value,
        length: Value,
        coordinates: Value,
        nugget: Value | None = None,
        smoothness: float = 0.5,
        neighbours: int = 16,
    ) -> None:
        if smoothness not in _SMOOTHNESSES or neighbours < 2:
            raise ModelError(f"smoothness is one of {_SMOOTHNESSES}, and neighbours is 2 or more.")
        super().__init__(
            loc=loc, scale=scale, length=length, coordinates=coordinates, nugget=nugget
        )
        self.smoothness, self.neighbours = smoothness, neighbours

    def _event_dim_of(self, name: str) -> int:
        given = self._given[name]
        axes = given.ndim if hasattr(given, "ndim") else self.parameters[name].ndim
        return int({"loc": min(axes, 1), "scale": min(axes, 1), "coordinates": axes}.get(name, 0))

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return {"length": constraints.positive, "nugget": constraints.unit_interval}

    @property
    def support(self) -> Constraint:
        return constraints.real_vector

    @property
    def event_shape(self) -> Shape:
        count = len(self.coordinates)
        for name in ("loc", "scale"):
            if self.parameters[name].shape[-1:] not in ((), (1,), (count,)):
                shape = tuple(self.parameters[name].shape)
                raise ModelError(f"There are {count} coordinates, but {name} has shape {shape}.")
        return (count,)

    def parameter_checks(self) -> Iterator[tuple[str, Tensor]]:
        yield from super().parameter_checks()
        yield "scale", ~(torch.atleast_1d(self.scale) <= 0).any(-1)

    @property
    def _is_markov(self) -> bool:
        """Whether each value depends on the one before it alone."""
        along_a_line = self.coordinates.numel() == len(self.coordinates)
        return along_a_line and self.smoothness == 0.5 and "nugget" not in self._given

    def _steps(self, times: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The order of `times`, and for each but the first its memory and its own deviation."""
        ordered, order = times.flatten().sort()
        gaps = ordered.diff()
        _check_places(bool(ordered.isfinite().all()), bool((gaps > 0).all()))
        decay = -gaps / self.length[..., None]
        return order, decay.exp(), torch.sqrt(-torch.expm1(2 * decay))

    def _conditionals(self, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each place: its neighbours, their weights in its mean, and the deviation left."""
        shape = [self.parameters[name] for name in ("length", "nugget") if name in self._given]
        label = ("neighbours", self.smoothness, self.neighbours)
        return remembered(label, lambda: self._condition(places), places, *shape)

    def _condition(self, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        places = places.reshape(len(places), -1)
        values = as_floats(places.cpu())
        found = _neighbourhoods(
            values.tobytes(), values.shape, self.neighbours, "nugget" in self._given
        )
        groups, distinct, kinds = (torch.from_numpy(part).to(places.device) for part in found)
        real = distinct >= 0
        distance = (places[distinct][:, :, None] - places[distinct][:, None]).norm(dim=-1)
        ratio = math.sqrt(2 * self.smoothness) * distance / self.length[..., None, None, None]
        correlation = torch.exp(-ratio) * (real[:, :, None] & real[:, None])
        if self.smoothness > 1:
            correlation = correlation * (1 + ratio + ratio.square() * ((self.smoothness > 2) / 3))
        if "nugget" in self._given:
            correlation = correlation * (1 - self.nugget[..., None, None, None])
        same = torch.eye(distinct.shape[1], dtype=torch.bool, device=places.device)
        factor = cholesky(torch.where(same, 1.0, correlation))
        weights = torch.linalg.solve_triangular(
            factor[..., :-1, :-1], factor[..., -1:, :-1], upper=False, left=False
        )
        return groups[:, :-1], weights[..., kinds, 0, :], factor[..., -1, -1][..., kinds]

    def _score_at(self, value: Tensor, kept: Tensor | slice) -> Tensor:
        count, places = len(self.coordinates), self.coordinates[kept]
        loc, scale = (x.expand(*x.shape[:-1], count)[..., kept] for x in (self.loc, self.scale))
        standard = (value[..., kept] - loc) / scale
        if self._is_markov:
            order, memory, deviation = self._steps(places)
            standard = standard[..., order]
            later = Normal(memory * standard[..., :-1], deviation).score(standard[..., 1:])
            score = later.sum(-1) + Normal(0.0, 1.0).score(standard[..., 0])
        else:
            neighbours, weights, deviation = self._conditionals(places)
            expected = (weights * standard[..., neighbours]).sum(-1)
            score = Normal(expected, deviation).score(standard).sum(-1)
        return score - torch.log(scale).sum(-1)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._score_at(value, slice(None))

    def score_present(self, value: Tensor, missing: Missing) -> Tensor:
        batch = value.shape[:-1]

        def score_series(index: Shape) -> Tensor:
            def pick(parameter: Any, event_dim: int) -> Tensor:
                tensor = as_tensor(parameter)
                return tensor.expand(batch + tensor.shape[tensor.ndim - event_dim :])[index]

            present, part = torch.nonzero(~missing.mask[index])[:, 0], self.map_parameters(pick)
            if not len(present):
                return value.new_zeros(())
            score = part._score_at(value[index], present)
            for _, valid in part.parameter_checks():
                score = torch.where(valid, score, -math.inf)
            return score

        # Each series has its own gaps, and so its own neighbours.
        return torch.stack(list(map(score_series, np.ndindex(batch)))).reshape(batch)

    def _draw(self, noise: Noise) -> Tensor:
        draw = self._draw_in_order if self._is_markov else self._draw_coarse_to_fine
        return torch.addcmul(self.loc, self.scale, draw(noise.normal()))

    def _draw_in_order(self, white: Tensor) -> Tensor:
        order, memory, deviation = self._steps(self.coordinates)
        memory, standard = pad(memory, (1, 0)), white * pad(deviation, (1, 0), value=1.0)
        # Each pass doubles how far back the sums reach.
        for lag in (2**power for power in range((len(order) - 1).bit_length())):
            standard = standard + memory * pad(standard[..., :-lag], (lag, 0))
            memory = memory * pad(memory[..., :-lag], (lag, 0))
        return standard[..., order.argsort()]

    def _draw_coarse_to_fine(self, white: Tensor) -> Tensor:
        neighbours, weights, deviation = self._conditionals(self.coordinates)
        standard = fresh = deviation * white
        # Each pass settles the values whose neighbours were settled by the one before.
        settled = torch.zeros(len(neighbours), dtype=torch.bool, device=neighbours.device)
        while not settled.all():
            settled = (settled[neighbours] | (neighbours < 0)).all(1)
            standard = fresh + (weights * standard[..., neighbours]).sum(-1)
        return standard


def _check_places(finite: bool, apart: bool) -> None:
    if not finite:
        raise ModelError("The coordinates of a CorrelatedNormal must all be finite.")
    if not apart:
        raise ModelError(
            "Two values of a CorrelatedNormal have the same coordinates, so they could not differ. "
            "Give it a `nugget`, or average them."
        )


@functools.lru_cache(maxsize=64)
def _neighbourhoods(
    data: bytes, shape: tuple[int, ...], count: int, may_coincide: bool
) -> tuple[Indices, Indices, Indices]:
    """Each place's group of neighbours, the groups of distinct shapes, and which each one has.

    An evenly spaced series has only a few shapes, however long it is.
    """
    places = np.frombuffer(data).reshape(shape)
    gaps = np.abs(np.diff(places[np.lexsort(places.T)], axis=0)).sum(1)
    _check_places(bool(np.isfinite(places).all()), may_coincide or bool(gaps.all()))
    groups = _earlier_neighbours(places, max(1, min(count, len(places) - 1)))
    if shape[1] > 1 or not gaps.any():
        return groups, groups, np.arange(len(groups))
    offsets = (places[groups, 0] - places[groups[:, -1]]) / gaps[gaps > 0].min()
    shapes = np.where(groups >= 0, offsets.round(8), np.inf)
    _, first, kinds = np.unique(shapes, axis=0, return_index=True, return_inverse=True)
    return groups, groups[first], kinds.ravel()


def _earlier_neighbours(places: NDArray[np.float64], count: int) -> Indices:
    """For each place, its nearest among those earlier in a coarse-to-fine order, then itself.

    Where there are too few, -1 fills the row.
    """
    from scipy.spatial import KDTree

    size, by_position = len(places), np.lexsort(places.T)
    if places.shape[1] == 1:
        # Halving by rank puts each time between two earlier ones, which screen it from the rest.
        ranks = np.arange(size)
        sequence = np.argsort(-np.where(ranks, ranks & -ranks, size), kind="stable")
        order, points = by_position[sequence], sequence[:, None].astype(float)
    else:
        order = by_position[np.random.default_rng(0).permutation(size)]
        points = places[order]
    groups = np.full((size, count + 1), -1)
    groups[order, -1], start = order, 1
    while start < size:
        end = min(2 * start, size)
        _, near = KDTree(points[:end]).query(
            points[start:end], k=[*range(1, min(end, 3 * count + 2) + 1)]
        )
        earlier = np.asarray(near) < np.arange(start, end)[:, None]
        first = np.argsort(~earlier, axis=1, kind="stable")[:, :count]
        chosen = np.take_along_axis(np.where(earlier, order[near], -1), first, 1)
        groups[order[start:end], : chosen.shape[1]], start = chosen, end
    return groups
