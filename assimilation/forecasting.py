"""Running an ensemble from one analysis to the next, past the observations on the way."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mizzle.assimilation.noise import Colouring
from mizzle.assimilation.schedule import Batch, Network, Schedule
from mizzle.assimilation.system import System
from mizzle.execution.random import Key

# Numbers in the members that run together. On a CPU they stay near the cache.
_BLOCK = {"cpu": 2**18}
_BLOCK_ELSEWHERE = 2**27


@dataclass(frozen=True)
class Forecaster:
    """A cycle's model noise depends on its number alone, so that a rerun meets the same."""

    system: System
    schedule: Schedule
    # Added to each member at the start of each forecast.
    model_error: Colouring | None
    key: Key

    def cycle(self, members: Tensor, cycle: int, batch: Batch) -> tuple[Tensor, Tensor]:
        """The members at the cycle's analysis time, and their predictions of its observations."""
        start, end = self.schedule.edges[cycle : cycle + 2]
        noisy = self.model_error is not None or self.system.dynamics.noisy
        generator = self.key.child(cycle).generator(members.device) if noisy else None
        if self.model_error is not None and generator is not None and end > start:
            kicks = self.model_error.draw(len(members), generator)
            members = self.system.bounded(members + (kicks - kicks.mean(0)))
        if not batch.stops:
            forecast = advance(self.system, members, start, end, generator)
            return forecast, self.predict(forecast, end, batch.network)

        shares = sorted({0.0, 1.0, *(stop.share for stop in batch.stops)})
        times = [end if share == 1 else start + share * (end - start) for share in shares]
        stops, forecasts, predictions = {stop.share: stop for stop in batch.stops}, [], []
        for block in _blocks(members):
            predicted = block.new_zeros(len(block), batch.network.size)
            states = _states(self.system, block, times, generator)
            for share, time, state in zip(shares, times, states, strict=True):
                if stop := stops.get(share):
                    part = stop.weights * self.predict(state, time, stop.network)
                    predicted = predicted.index_add(1, stop.rows, part)
            forecasts.append(state)
            predictions.append(predicted)
        return torch.cat(forecasts), torch.cat(predictions)

    def through(self, members: Tensor, cycles: range) -> Iterator[tuple[Tensor, Tensor]]:
        for cycle in cycles:
            members, predicted = self.cycle(members, cycle, self.schedule.batch(cycle))
            yield members, predicted

    def predict(self, members: Tensor, time: float, network: Network) -> Tensor:
        """What `network` would observe of `members`, if it all observed at `time`."""
        if not network.size:
            return members[:, :0]
        return network.predict(self.system.fields(members, time, network.names))

    def free_run(self, members: Tensor, times: Sequence[float], label: str) -> Iterator[Tensor]:
        """The members at each of `times`, the first of which is their own."""
        generator = self.key.child(label).generator(members.device)
        yield members
        for start, end in itertools.pairwise(times):
            yield (members := advance(self.system, members, start, end, generator))


def advance(
    system: System, members: Tensor, start: float, end: float, generator: torch.Generator | None
) -> Tensor:
    if start == end:
        return members
    moved = [[*_states(system, block, (start, end), generator)][1] for block in _blocks(members)]
    return moved[0] if len(moved) == 1 else torch.cat(moved)


def _states(
    system: System, members: Tensor, times: Sequence[float], generator: torch.Generator | None
) -> Iterator[Tensor]:
    state, params = system.state_of(members), system.params_of(members)
    yield members
    for later in itertools.islice(system.dynamics.states(state, params, times, generator), 1, None):
        yield system.with_state(members, later)


def _blocks(members: Tensor) -> Sequence[Tensor]:
    size = max(1, _BLOCK.get(members.device.type, _BLOCK_ELSEWHERE) // members.shape[1])
    return [members] if size >= members.shape[0] else members.split(size)
