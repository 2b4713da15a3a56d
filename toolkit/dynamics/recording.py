"""Recording a batch of runs, in stretches that can be saved and blocks that workers can take."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mizzle.dynamics.base import Dynamics, State
from mizzle.dynamics.inputs import row
from mizzle.dynamics.marching import Leg, legs_between
from mizzle.dynamics.stability import Trial, instability, magnitudes, require_pure
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.execution.tensors import Placement
from mizzle.execution.workers import Workers

_STEPS_A_STRETCH = 500
# A worker's block of runs holds at least this much state, on a CPU and on a GPU.
_BLOCK_BYTES, _GPU_BLOCK_BYTES, _MOST_BLOCKS = 2**17, 2**25, 256
# In a batch, runs that end this many times larger than most are checked for instability.
_SUSPECT = 10
_MOST_RUNS_CHECKED_FIRST = 64


class _Stop(NamedTuple):
    time: float
    kept: bool


@dataclass(frozen=True)
class Recorded:
    state: State
    # The fields so far, with time first.
    fields: State
    stretches: int = 0
    share: float = 0.0
    done: bool = False

    @property
    def status(self) -> Status:
        return Status(
            "simulating", self.share, f"{len(next(iter(self.fields.values())))} times kept"
        )


@dataclass(frozen=True)
class Recording:
    """Runs from `start` at the first of `times`, of which the first `skipped` are not kept."""

    dynamics: Dynamics
    start: State
    params: State
    times: list[float]
    skipped: int
    names: list[str]
    placement: Placement

    def make(self, key: Key, workers: Workers, progress: Progress) -> tuple[State, Tensor]:
        """The fields, and which runs failed. Refuses if they all did."""
        dynamics, legs = self.dynamics, legs_between(self.times, self.dynamics.dt)
        dt = max((leg.dt for leg in legs), default=0.0)
        if legs:
            first = self._one(0)
            require_pure(dynamics, first.start, first.params, self.times[0], dt)
        if (runs := math.prod(self._batch)) <= _MOST_RUNS_CHECKED_FIRST and all(
            cause := self._instability(self.start, index, self.times[0], dt)
            for index in reversed(range(runs))
        ):
            self._trial(dt, key).refuse(str(cause), self.times[0])

        count, options = len(self.times) - self.skipped, self.placement.options
        history = {
            name: torch.empty(count, *self._batch, *dynamics.shape(name), **options)
            for name in self.names
        }
        if not self.skipped:
            fields = dynamics.observe(self.start, self.params, self.times[0], self.names)
            for name, value in fields.items():
                history[name][0] = value
        fields = {name: values[: 1 - self.skipped] for name, values in history.items()}
        workers.share(dynamics)
        step = partial(self._step, list(self._stretches(legs)), history, workers, dt)
        end = drive(step, Recorded(self.start, fields, done=not legs), key, progress)

        failed = self._failures(end.state, dt, key)
        for values in end.fields.values() if failed.any() else ():
            values[:, failed] = math.nan
        return end.fields, failed

    @property
    def _batch(self) -> tuple[int, ...]:
        return self.dynamics.batch_shape(self.start, self.params)

    def probe(self, state: State, times: Iterable[float]) -> NDArray[np.float64]:
        """A few numbers that tell `state`, and a step from it at each time, from others."""
        one, legs = replace(self, start=state)._one(0), legs_between(self.times, self.dynamics.dt)
        dt = min((leg.dt for leg in legs), default=0.0)
        ends = (self.dynamics.advance(one.start, one.params, t, t + dt, noise=0) for t in times)
        sums = []
        for value in (value for fields in (state, *ends) for value in fields.values()):
            flat = value.flatten().nan_to_num().cpu().numpy()
            sums += [flat @ flat, np.square(np.linalg.norm(flat) + flat @ _weights(len(flat)))]
        return np.array(sums, flat.dtype)

    def _stretches(self, legs: list[Leg]) -> Iterator[list[_Stop]]:
        stops, steps = [_Stop(self.times[0], False)], 0
        for leg, end in zip(legs, self.times[1:], strict=True):
            for taken in range(0, leg.steps, _STEPS_A_STRETCH):
                reached = min(taken + _STEPS_A_STRETCH, leg.steps)
                whole = reached == leg.steps
                stops.append(_Stop(end if whole else leg.start + reached * leg.dt, whole))
                steps += reached - taken
                if steps >= _STEPS_A_STRETCH or stops[-1].time == self.times[-1]:
                    yield stops
                    stops, steps = [_Stop(stops[-1].time, False)], 0

    def _step(
        self,
        stretches: list[list[_Stop]],
        history: State,
        workers: Workers,
        dt: float,
        before: Recorded,
        key: Key,
    ) -> Recorded:
        stops, blocks = stretches[before.stretches], self._blocks(workers)
        first = len(before.fields[self.names[0]])
        last = first + sum(stop.kept for stop in stops)
        for name, values in history.items():
            if values.data_ptr() != before.fields[name].data_ptr():
                values[:first] = before.fields[name]  # They came from a checkpoint.
        items = [
            ({n: v[block] for n, v in before.state.items()}, row(self.params, block), key.child(i))
            for i, block in enumerate(blocks)
        ]
        run = partial(_run_stretch, self.dynamics, self.placement, self.names, stops)
        results = workers.map(run, items) if len(items) > 1 else map(run, items)
        ends = []
        for block, (end, fields) in zip(blocks, results, strict=True):
            ends.append(end)
            for name, values in fields.items():
                history[name][first:last, block] = values
        state = ends[0] if len(ends) == 1 else {n: torch.cat([e[n] for e in ends]) for n in ends[0]}

        elapsed = stops[-1].time - self.times[0]
        if magnitudes(self.dynamics, state).isnan().all():
            self._trial(dt, key).refuse(f"it blew up within {elapsed:g}", stops[-1].time)
        return Recorded(
            state,
            {name: values[:last] for name, values in history.items()},
            before.stretches + 1,
            elapsed / (self.times[-1] - self.times[0]),
            done=before.stretches + 1 == len(stretches),
        )

    def _blocks(self, workers: Workers) -> list[Any]:
        if workers.client is None or not self._batch:
            return [...]
        (count,), on_cpu = self._batch, self.placement.device.type == "cpu"
        each = sum(value[0].nbytes for value in self.start.values())
        size = max((_BLOCK_BYTES if on_cpu else _GPU_BLOCK_BYTES) / each, count / _MOST_BLOCKS)
        return [slice(i, i + math.ceil(size)) for i in range(0, count, math.ceil(size))]

    def _failures(self, end: State, dt: float, key: Key) -> Tensor:
        """An unstable run may not have overflowed yet."""
        sizes = magnitudes(self.dynamics, end).reshape(-1, len(end))
        failed = sizes.isnan().any(1)
        suspects = (sizes > _SUSPECT * sizes.nanmedian(0).values).any(1)
        typical = int(sizes.sum(1).nanmedian(0).indices)
        if cause := self._instability(end, typical, self.times[-1], dt):
            suspects = ~failed
        for index in suspects.nonzero()[:, 0].tolist():
            failed[index] = self._instability(end, index, self.times[-1], dt) is not None
        if failed.all():
            self._trial(dt, key).refuse(str(cause), self.times[-1])
        return failed.view(self._batch)

    def _instability(self, state: State, index: int, time: float, dt: float) -> str | None:
        one = replace(self, start=state)._one(index)
        return instability(self.dynamics, one.start, one.params, time, dt)

    def _one(self, index: int) -> "Recording":
        if not self._batch:
            return self
        start = {name: value[index] for name, value in self.start.items()}
        return replace(self, start=start, params=row(self.params, index))

    def _trial(self, dt: float, key: Key) -> Trial:
        one, generator = self._one(0), key.generator(self.placement.device)
        first, last = self.times[0], self.times[-1]
        return Trial(self.dynamics, one.start, one.params, first, last, dt, generator)


def _weights(count: int) -> NDArray[np.float64]:
    """Uneven, and short enough that no state's product with them can cancel its norm."""
    return np.asarray(np.sin(np.arange(1, count + 1) ** 1.5) / math.sqrt(4 * count))


def _run_stretch(
    dynamics: Dynamics,
    placement: Placement,
    names: list[str],
    stops: list[_Stop],
    block: tuple[State, State, Key],
) -> tuple[State, State]:
    """The state at the last stop, and the fields at those that are kept."""
    state, params, key = block
    kept = []
    with torch.no_grad(), placement.active():
        times, generator = [stop.time for stop in stops], key.generator(placement.device)
        for stop, end in zip(stops, dynamics.states(state, params, times, generator), strict=True):
            if stop.kept:
                kept.append(dynamics.observe(end, params, stop.time, names))
    return end, {name: torch.stack([fields[name] for fields in kept]) for name in names if kept}
