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

from mizzle.dist.base import Distribution, Noise, Shape
from mizzle.dist.continuous import Normal
from mizzle.dist.missing import Missing
from mizzle.errors import ModelError
from mizzle.execution.linalg import cholesky
from mizzle.execution.tensors import Value, as_floats, as_tensor

_SMOOTHNESSES = (0.5, 1.5, 2.5)


class CorrelatedNormal(Distribution):
    """covariance[i, j] = scale[i] scale[j] ((1 - nugget) matern(distance / length) + nugget [i = j])

    `coordinates` has a time for each value, or a row of coordinates, in the units of `length`.
    `loc` and `scale` are scalars or have a value each. Missing observations are marginalised.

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

    def _conditionals(self, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each place: its neighbours, their weights in its mean, and the deviation left."""
        places = places.reshape(len(places), -1)
        markov = places.shape[1] == 1 and self.smoothness == 0.5 and "nugget" not in self._given
        values = as_floats(places.cpu())
        found = _earlier_neighbours(
            values.tobytes(), values.shape, 2 if markov else self.neighbours
        )
        group = torch.from_numpy(found).to(places.device)
        real = group >= 0
        distance = (places[group][:, :, None] - places[group][:, None]).norm(dim=-1)
        ratio = math.sqrt(2 * self.smoothness) * distance / self.length[..., None, None, None]
        polynomial = 1 + ratio * (self.smoothness > 1) + ratio.square() / 3 * (self.smoothness > 2)
        nugget = self.parameters.get("nugget", places.new_zeros(()))[..., None, None, None]
        same = torch.eye(group.shape[1], dtype=torch.bool, device=places.device)
        correlation = (
            (1 - nugget) * polynomial * torch.exp(-ratio) * (real[:, :, None] & real[:, None])
        )
        factor = cholesky(torch.where(same, 1.0, correlation))
        weights = torch.linalg.solve_triangular(
            factor[..., :-1, :-1], factor[..., -1:, :-1], upper=False, left=False
        )
        return group[:, :-1], weights[..., 0, :], factor[..., -1, -1]

    def _score_at(self, value: Tensor, kept: Tensor | slice) -> Tensor:
        count = len(self.coordinates)
        loc, scale = (x.expand(*x.shape[:-1], count)[..., kept] for x in (self.loc, self.scale))
        standard = (value[..., kept] - loc) / scale
        neighbours, weights, deviation = self._conditionals(self.coordinates[kept])
        expected = (weights * standard[..., neighbours]).sum(-1)
        return (Normal(expected, deviation).score(standard) - torch.log(scale)).sum(-1)

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._score_at(value, slice(None))

    def score_present(self, value: Tensor, missing: Missing) -> Tensor:
        def one(part: Distribution, series: Tensor, mask: Tensor) -> Tensor:
            assert isinstance(part, CorrelatedNormal)
            if mask.all():
                return series.new_zeros(())
            score = part._score_at(series, torch.nonzero(~mask)[:, 0])
            for _, valid in part.parameter_checks():
                score = torch.where(valid, score, -math.inf)
            return score

        # Each series has its own gaps, and so its own neighbours.
        batch, scores = value.shape[:-1], []
        for index in np.ndindex(batch):

            def pick(parameter: Any, event_dim: int, index: Shape = index) -> Tensor:
                tensor = as_tensor(parameter)
                return (
                    tensor.expand(*batch, *tensor.shape[tensor.ndim - event_dim :])[index]
                    if batch
                    else tensor
                )

            scores.append(one(self.map_parameters(pick), value[index], missing.mask[index]))
        return torch.stack(scores).reshape(batch)

    def _draw(self, noise: Noise) -> Tensor:
        neighbours, weights, deviation = self._conditionals(self.coordinates)
        standard = fresh = deviation * noise.normal()
        # Each pass settles the values whose neighbours were settled by the one before.
        settled = torch.zeros(len(neighbours), dtype=torch.bool, device=neighbours.device)
        while not settled.all():
            settled = (settled[neighbours] | (neighbours < 0)).all(1)
            standard = fresh + (weights * standard[..., neighbours]).sum(-1)
        return torch.addcmul(self.loc, self.scale, standard)


@functools.lru_cache(maxsize=64)
def _earlier_neighbours(data: bytes, shape: tuple[int, ...], count: int) -> NDArray[np.int64]:
    """For each place, its nearest among those earlier in a coarse-to-fine order, then itself.

    Where there are too few, -1 fills the row.
    """
    from scipy.spatial import KDTree

    places, size = np.frombuffer(data).reshape(shape), shape[0]
    if not np.isfinite(places).all():
        raise ModelError("The coordinates of a CorrelatedNormal must all be finite.")
    count = max(1, min(count, size - 1))
    by_position = np.lexsort(places.T)
    if shape[1] == 1:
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
