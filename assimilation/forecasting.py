"""Running an ensemble from one analysis to the next, past the observations on the way."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mizzle.assimilation.noise import Colouring
from mizzle.assimilation.schedule import Batch, Network, Schedule, Stop
from mizzle.assimilation.system import System
from mizzle.execution.random import Key
from mizzle.execution.tensors import Placement
from mizzle.execution.workers import Workers

# Numbers in the members that run together. On a CPU they stay near the cache.
_BLOCK_ON_A_CPU, _BLOCK_ELSEWHERE = 2**18, 2**27
# A task is worth sending if its numbers times its steps come to this. A model that is written for
# one state may cost anything.
_WORTH_A_TASK, _STEPS_WORTH_SENDING, _TASKS = 2**19, 4, 16


@dataclass(frozen=True)
class Forecaster:
    """A cycle's model noise depends on its number alone, so that a rerun meets the same."""

    system: System
    schedule: Schedule
    # Added to each member at the start of each forecast.
    model_error: Colouring | None
    key: Key
    workers: Workers

    def cycle(self, members: Tensor, cycle: int, batch: Batch) -> tuple[Tensor, Tensor]:
        """The members at the cycle's analysis time, and their predictions of its observations."""
        (start, end), key = self.schedule.edges[cycle : cycle + 2], self.key.child(cycle)
        if not batch.stops:
            forecast = self.advance(members, start, end, key)
            return forecast, predict(self.system, forecast, end, batch.network)
        forecast, predicted = self._run(members, start, end, key, batch.stops, batch.network.size)
        assert predicted is not None
        return forecast, predicted

    def through(self, members: Tensor, cycles: range) -> Iterator[tuple[Tensor, Tensor]]:
        for cycle in cycles:
            members, predicted = self.cycle(
                self.disturbed(members, cycle), cycle, self.schedule.batch(cycle)
            )
            yield members, predicted

    def free_run(self, members: Tensor, times: Sequence[float], label: str) -> Iterator[Tensor]:
        """The members at each of `times` after the first, which is their own."""
        for index, (start, end) in enumerate(itertools.pairwise(times)):
            key = self.key.child(label, index)
            yield (
                members := self.advance(
                    self._disturbed(members, key.child("error")), start, end, key
                )
            )

    def advance(self, members: Tensor, start: float, end: float, key: Key) -> Tensor:
        return members if start == end else self._run(members, start, end, key, (), 0)[0]

    def disturbed(self, members: Tensor, cycle: int) -> Tensor:
        """`members` with the model error of the forecast that is to follow."""
        if self.model_error is None or self.schedule.edges[cycle] == self.schedule.edges[cycle + 1]:
            return members
        return self._disturbed(members, self.key.child("error", cycle))

    def _disturbed(self, members: Tensor, key: Key) -> Tensor:
        if self.model_error is None:
            return members
        kicks = self.model_error.draw(len(members), key.generator(members.device))
        return self.system.bounded(members + (kicks - kicks.mean(0)))

    def _run(
        self, members: Tensor, start: float, end: float, key: Key, stops: Sequence[Stop], count: int
    ) -> tuple[Tensor, Tensor | None]:
        (rows, columns), dynamics = members.shape, self.system.dynamics
        size, workers = (_BLOCK_ON_A_CPU if members.is_cpu else _BLOCK_ELSEWHERE) // columns, None
        if self.workers.client is not None:
            steps = (end - start) / dynamics.dt if dynamics.dt else _STEPS_WORTH_SENDING
            tasks = rows * columns * steps / _WORTH_A_TASK if dynamics.takes_batches else _TASKS
            if tasks >= 2 and (steps >= _STEPS_WORTH_SENDING or not dynamics.takes_batches):
                size, workers = min(size, math.ceil(rows / min(tasks, _TASKS))), self.workers
        if size >= rows:
            return _run_block(self.system, start, end, stops, count, (members, key))
        run = partial(_placed_block, self.system, start, end, stops, count)
        blocks = ((block, key.child(i)) for i, block in enumerate(members.split(max(size, 1))))
        forecasts, predictions = zip(*(workers or Workers()).map(run, blocks), strict=True)
        return torch.cat(forecasts), torch.cat(predictions) if stops else None


def predict(system: System, members: Tensor, time: float, network: Network) -> Tensor:
    """What `network` would observe of `members`, if it all observed at `time`."""
    if not network.size:
        return members[:, :0]
    return network.predict(system.fields(members, time, network.names))


def _run_block(
    system: System,
    start: float,
    end: float,
    stops: Sequence[Stop],
    count: int,
    block: tuple[Tensor, Key],
) -> tuple[Tensor, Tensor | None]:
    """The members at `end`; with `stops`, also what they predict of `count` observations."""
    (members, key), dynamics = block, system.dynamics
    noise = key.generator(members.device) if dynamics.noisy else None
    run = partial(dynamics.states, system.state_of(members), system.params_of(members))
    if not stops:
        *_, state = run((start, end), noise)
        return system.with_state(members, state), None
    at = {end if stop.share == 1 else start + stop.share * (end - start): stop for stop in stops}
    times = sorted({start, end, *at})
    moved, predicted = members, members.new_zeros(len(members), count)
    for time, state in zip(times, run(times, noise), strict=True):
        moved = members if time == start else system.with_state(members, state)
        if stop := at.get(time):
            part = stop.weights * predict(system, moved, time, stop.network)
            predicted = predicted.index_add(1, stop.rows, part)
    return moved, predicted


def _placed_block(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    """`_run_block`, for a worker, which knows nothing of the run's dtype and device."""
    members, _ = arguments[-1]
    with Placement(members.dtype, members.device).active():
        return _run_block(*arguments)
