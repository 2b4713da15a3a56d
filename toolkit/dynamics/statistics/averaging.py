"""Simulated time averages. Many short members stand for one long run, which keeps calls wide."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mizzle.dynamics.base import Dynamics, State
from mizzle.dynamics.inputs import own_starts
from mizzle.dynamics.statistics.balances import Floats
from mizzle.dynamics.statistics.moments import Moments
from mizzle.dynamics.statistics.record import Record
from mizzle.dynamics.statistics.sampling import Averages
from mizzle.errors import SettingsError
from mizzle.execution.random import Key
from mizzle.execution.tensors import PLACEMENT, Placement, as_tensor
from mizzle.execution.workers import Workers

MAX_SAMPLES = 1_000_000
_SMALL_PART = 0.25
# The numbers in the states of one block of draws: on a CPU, to stay in the cache; and elsewhere.
_CPU_BLOCK, _DEVICE_BLOCK = 2**15, 2**23
# Snapshots are reduced this many at a time, or as many as hold these numbers.
_CHUNK, _CHUNK_VALUES = 16, 2**17


@dataclass(frozen=True)
class Runs:
    dynamics: Dynamics
    moments: Moments
    fixed: Mapping[str, float]
    # With the members along the first axis.
    starts: Mapping[str, Floats]
    times: list[float]
    # For the last of the times, less the lag.
    weights: Floats
    error: Mapping[str, float]
    key: Key

    def averages(
        self, names: Sequence[str], values: Tensor, workers: Workers, key: Key | None = None
    ) -> Tensor:
        """The statistics' averages, in place of the parameters `names` along the last axis.

        With a `key` each draw has its own stochastic forcing. Without, they all have the same.
        """
        rows, placement = values.reshape(-1, len(names)), PLACEMENT.get()
        limit = _CPU_BLOCK if placement.device.type == "cpu" else _DEVICE_BLOCK
        blocks = rows.chunk(math.ceil(len(rows) * self._size / limit))
        results = workers.map(partial(self._block, names, placement, key), enumerate(blocks))
        return torch.cat(list(results)).view(*values.shape[:-1], -1)

    @property
    def _size(self) -> int:
        return sum(start.size for start in self.starts.values())

    def _block(
        self, names: Sequence[str], placement: Placement, key: Key | None, job: tuple[int, Tensor]
    ) -> Tensor:
        index, rows = job
        with torch.no_grad(), placement.active():
            if key is not None:
                return self._average(names, rows, key.child(index).generator(placement.device))
            average = partial(self._average, names, noise=self.key.child("noise").number)
            if not self.dynamics.noisy:
                return average(rows)
            shared: Tensor = torch.vmap(average)(rows[:, None])
            return shared[:, 0]

    def _average(self, names: Sequence[str], rows: Tensor, noise: torch.Generator | int) -> Tensor:
        """Only a few snapshots are held at a time."""
        moments, snapshots = self.moments, self._snapshots(names, rows, noise)
        count = max(1, moments.lag, min(_CHUNK, _CHUNK_VALUES // (len(rows) * self._size)))
        held, total = list(itertools.islice(snapshots, moments.lag)), as_tensor(0.0)
        for weights in torch.as_tensor(self.weights, device=rows.device).split(count):
            held = held[len(held) - moments.lag :] + list(itertools.islice(snapshots, len(weights)))
            block = {n: torch.stack([s[n] for s in held]).flatten(1, 2) for n in moments.fields}
            series = moments.evaluate({name: field.double() for name, field in block.items()})
            total = total + weights @ series.flatten(1)
        return as_tensor(total.view(len(rows), -1, len(moments.names)).mean(1))

    def _snapshots(
        self, names: Sequence[str], rows: Tensor, noise: torch.Generator | int
    ) -> Iterator[State]:
        """The fields as they would be measured after the spin-up, with the axes draw and member."""
        dynamics, errors = self.dynamics, np.random.default_rng(self.key.child("errors").number)
        given = dict(zip(names, rows.mT[..., None], strict=True))
        params = dynamics.complete({**self.fixed, **given})
        start = {n: as_tensor(s).expand(len(rows), *s.shape) for n, s in self.starts.items()}
        run = zip(dynamics.states(start, params, self.times, noise), self.times, strict=True)
        skipped = len(self.times) - len(self.weights) - self.moments.lag
        for state, time in itertools.islice(run, skipped, None):
            fields = dict(dynamics.observe(state, params, time, self.moments.fields))
            for name, deviation in self.error.items():
                shape = fields[name].shape[1:]
                fields[name] = fields[name] + as_tensor(errors.normal(0, deviation, shape))
            yield fields


def window(
    dynamics: Dynamics, samples: float, skipped: int, averages: Averages
) -> tuple[Floats, int]:
    """Each member's weights in time, and how many members make up `samples`.

    The weights rise and fall at least as slowly as the waves that gave the covariance, so that it
    holds for them too. Their ends add variance to a balance, so they are drawn out until that is
    a small part of what so long a run must have.
    """
    resolution, allowed = averages.resolution, averages.covariance * averages.count / samples
    while True:
        weights, members = _tapered(dynamics, samples, skipped, resolution)
        added = averages.stored * float(np.square(np.diff(weights)).sum()) / members
        if members == 1 or np.trace(np.linalg.solve(allowed, added)) < _SMALL_PART:
            return weights, members
        resolution *= 1.25


def _tapered(
    dynamics: Dynamics, samples: float, skipped: int, resolution: float
) -> tuple[Floats, int]:
    # Once the members fill a block, they get longer and not more.
    size = sum(math.prod(dynamics.shape(name)) for name in dynamics.variables)
    shortest = samples / max(1, _CPU_BLOCK // size) + resolution
    length = math.ceil(max(3 * skipped, 2 * resolution, shortest))
    if length > MAX_SAMPLES:
        raise SettingsError(
            f"Each member would run for {length:,} of the record's steps, and the limit is "
            f"{MAX_SAMPLES:,}. Give a shorter `duration` or `spin_up`, or thin the record."
        )
    edge = np.minimum(np.arange(length), np.arange(length)[::-1]) + 0.5
    weights = np.sin(np.pi / 2 * np.minimum(edge / resolution, 1)) ** 2
    weights /= weights.sum()
    return weights, max(1, round(samples * float(weights @ weights)))


def starting_states(
    dynamics: Dynamics, record: Record, params: Mapping[str, float], members: int, key: Key
) -> dict[str, Floats]:
    """Each member's start: from all through the record where it can be, and else the model's."""
    generator = key.child("starts").generator(torch.device("cpu"))
    with Placement().active():
        starts = dict(own_starts(dynamics, dynamics.complete(params), members, generator))
    for name, variable in dynamics.variables.items():
        if name in record.fields:
            rows = record.fields[name].reshape(-1, *dynamics.shape(name))
            seen = torch.from_numpy(rows[np.linspace(0, len(rows) - 1, members).astype(int)])
            starts[name] = torch.where(seen.isfinite(), seen, starts[name])
        # Members that started alike would stay alike.
        jitter = torch.randn(starts[name].shape, generator=generator, **Placement().options)
        starts[name] = (starts[name] * (1 + 0.01 * jitter)).clamp(*variable.bounds)
    return {name: start.numpy() for name, start in starts.items()}
