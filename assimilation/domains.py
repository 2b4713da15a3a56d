"""The local analyses of a grid: which observations each one uses, and which variables it moves."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from mizzle.assimilation.geometry import Floats, Indices, Neighbours, Space
from mizzle.assimilation.system import System
from mizzle.errors import SettingsError
from mizzle.execution.workers import Workers

MAX_PAIRS = 2**28
# Numbers in the table of a block of analyses. On a CPU each thread's stay in its cache.
_BLOCK_A_THREAD, _BLOCK_ELSEWHERE = 2**17, 2**27
# Pairs of an analysis and an observation in a region.
_REGION_PAIRS = {"cpu": 2**18}
_REGION_PAIRS_ELSEWHERE = 2**22
# On grids of more points than this, analyses are a third of a half-width apart.
_MOST_POINTS_ANALYSED_SINGLY = 4096
_ANALYSES_A_HALF_WIDTH = 3


@dataclass(frozen=True)
class Block:
    """Some local analyses, one a row."""

    observations: Tensor
    # The square roots of the observations' tapers.
    weights: Tensor
    columns: Tensor
    # The share of each column's increment that comes from this analysis; None for all of it.
    shares: Tensor | None


@dataclass(frozen=True)
class Region:
    """A task's worth of blocks, which count from its own `observations` and `columns`."""

    observations: Tensor
    columns: Tensor
    blocks: list[Block]

    def covers(self, observed: Tensor, state: Tensor) -> bool:
        """Whether it has every row of these."""
        return (*self.observations.shape, *self.columns.shape) == (
            observed.shape[0],
            state.shape[0],
        )


@dataclass(frozen=True)
class _Lattice:
    """The analyses of variables that share their positions."""

    places: Floats
    columns: Indices
    shares: Floats | None


class Domains:
    """Where a state's local analyses lie.

    With a `stride` above 1 they are that many points apart, and the points between them take a
    linear blend of their increments. Variables with no position, such as parameters, take the mean
    increment of all the analyses, weighted by their observations.
    """

    def __init__(self, system: System, space: Space, stride: int | None, workers: Workers) -> None:
        self.space, self.size, self.workers = space, system.size, workers
        groups = defaultdict(list)
        for name in system.carried:
            dims, span = system.declared[name].dims, system.columns[name]
            located = sorted(space.located_dims(dims))
            columns = np.arange(span.start, span.stop).reshape(system.shapes[name])
            columns = np.moveaxis(columns, [dims.index(d) for d in located], range(len(located)))
            groups[tuple(located)].append(columns.reshape(*columns.shape[: len(located)], -1))
        self.unplaced = np.concatenate([np.arange(0), *groups.pop((), [])])
        self.lattices = [
            self._lattice(dims, np.concatenate(parts, -1), stride) for dims, parts in groups.items()
        ]

    def _lattice(self, dims: tuple[str, ...], columns: Indices, stride: int | None) -> _Lattice:
        space, shape = self.space, columns.shape[:-1]
        large = len(space.horizontal) > 1 and math.prod(shape) > _MOST_POINTS_ANALYSED_SINGLY
        nodes, shares = [], np.ones(columns.shape[-1])
        for axis, (dim, size) in enumerate(zip(dims, shape, strict=True)):
            reach = min(space.half_width_in_steps(dim), size)
            step = stride or (int(reach / _ANALYSES_A_HALF_WIDTH) if large else 1)
            own, served, blend = _tents(
                size, max(step, 1) if reach else 1, dim in space.grid.periodic
            )
            nodes.append(own)
            # The nodes take the place of the axis, and the points that each serves join its row.
            columns = np.moveaxis(columns.take(served, axis), axis + 1, -2)
            columns = columns.reshape(*columns.shape[:-2], -1)
            blend = blend.reshape(len(own), *[1] * (len(dims) - axis - 1), -1, 1)
            shares = blend * shares[..., None, :]
            shares = shares.reshape(*shares.shape[:-2], -1)
        indices = [index.ravel() for index in np.meshgrid(*nodes, indexing="ij")]
        count = len(indices[0])
        return _Lattice(
            space.grid_places(dict(zip(dims, indices, strict=True)), count),
            columns.reshape(count, -1),
            None if count == math.prod(shape) else shares.reshape(count, -1),
        )

    def column_places(self) -> Floats:
        """Where each variable of the state lies. The stride must be 1."""
        places = np.full((self.size, self.lattices[0].places.shape[1]), np.nan)
        for lattice in self.lattices:
            places[lattice.columns] = lattice.places[:, None]
        return places

    def regions(self, places: Floats, like: Tensor) -> list[Region]:
        """The analyses that have an observation near them. `like` is the ensemble."""
        batch = _REGION_PAIRS.get(like.device.type, _REGION_PAIRS_ELSEWHERE)
        regions, pairs, evidence = [], 0, 0.0
        for lattice in self.lattices:
            for near in self.space.neighbours(lattice.places, places, batch):
                if (pairs := pairs + int(np.count_nonzero(near.tapers))) > MAX_PAIRS:
                    raise SettingsError(
                        f"The local analyses would use over {MAX_PAIRS:,} observations between "
                        "them. Thin the observations, shorten half_width or raise stride."
                    )
                regions.append(self._region(lattice, near, like))
                evidence += near.tapers.sum()
        for region in regions if len(self.unplaced) else ():
            for block in region.blocks:
                assert block.shares is not None
                block.shares[:, -len(self.unplaced) :] /= evidence
        return regions

    def _region(self, lattice: _Lattice, near: Neighbours, like: Tensor) -> Region:
        columns, (count, extra) = lattice.columns[near.centres], (len(near.centres), self.unplaced)
        shares = None if lattice.shares is None else lattice.shares[near.centres]
        if len(extra):
            own = np.ones(columns.shape) if shares is None else shares
            shares = np.hstack([own, near.tapers.sum(1, keepdims=True).repeat(len(extra), 1)])
            columns = np.hstack([columns, np.tile(extra, (count, 1))])
        # Padding takes a row's first observation, so that the region needs no other.
        used, targets = _compacted(np.where(near.tapers > 0, near.targets, near.targets[:, :1]))
        moved, columns = _compacted(columns)
        threads = torch.get_num_threads() if self.workers.client is None else 1
        room = (_BLOCK_A_THREAD * threads if like.is_cpu else _BLOCK_ELSEWHERE) // len(like)
        counts = np.count_nonzero(near.tapers, axis=1)
        # Analyses of like size share a block, so that little of it is padding.
        order, blocks = np.argsort(-counts, kind="stable"), []
        while len(order):
            width = counts[order[0]]
            size = max(1, room // (width + columns.shape[1]))
            rows, order = order[:size], order[size:]
            blocks.append(
                Block(
                    as_index(targets[rows, :width], like),
                    as_like(np.sqrt(near.tapers[rows, :width, None]), like),
                    as_index(columns[rows], like),
                    None if shares is None else as_like(shares[rows, :, None], like),
                )
            )
        return Region(as_index(used, like), as_index(moved, like), blocks)


def _compacted(indices: Indices) -> tuple[Indices, Indices]:
    """As np.unique with its inverse, but by hashing, which needs no sort of them all."""
    places, values = pd.factorize(indices.ravel(), sort=True)
    return np.asarray(values), places.reshape(indices.shape)


def as_index(values: NDArray[np.integer], like: Tensor) -> Tensor:
    return torch.as_tensor(values.astype(np.int32), device=like.device)


def as_like(values: Floats, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=like.dtype, device=like.device)


def _tents(size: int, step: int, periodic: bool) -> tuple[Indices, Indices, Floats]:
    """Nodes at most `step` apart along an axis; the points that each serves; and its shares."""
    span = size if periodic else size - 1
    edges = np.linspace(0, span, math.ceil(span / step) + 1).round().astype(np.intp)
    gaps = np.diff(edges)
    nodes, before, after = (
        (edges[:-1], np.roll(gaps, 1), gaps)
        if periodic
        else (edges, np.insert(gaps, 0, 1), np.append(gaps, 1))
    )
    offsets = np.arange(1 - step, step)
    shares = 1 - np.abs(offsets) / np.where(offsets < 0, before[:, None], after[:, None])
    return nodes, (nodes[:, None] + offsets) % size, np.maximum(shares, 0.0)
