"""The loop that takes a model from one output time to the next."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from mizzle.dynamics.declarations import State
from mizzle.errors import ModelError
from mizzle.execution.recompute import recomputed
from mizzle.execution.tensors import PLACEMENT, as_tensor

if TYPE_CHECKING:
    from mizzle.dynamics.base import Dynamics

NoiseSource: TypeAlias = torch.Generator | int | Mapping[str, Tensor] | None

MAX_STEPS = 100_000_000
# Past this, the states of a run are recomputed for a gradient. Their graph is some 50 times larger.
_KEPT_STATE_BYTES = 2**17
_FEWEST_STEPS_TO_RECOMPUTE = 16
_NOISE_BYTES = 2**23


class Leg(NamedTuple):
    """Equal steps from `start`."""

    start: float
    dt: float
    steps: int


def legs_between(times: Sequence[float], longest: float | None) -> list[Leg]:
    if longest is not None and not (isinstance(longest, Real) and 0 < float(longest) < math.inf):
        raise ModelError(f"The time step must be a positive number, not {longest!r}.")
    legs: list[Leg] = []
    for start, end in itertools.pairwise(map(float, times)):
        if not start < end < math.inf:
            raise ModelError(f"Times must increase, but {end:g} follows {start:g}.")
        ratio = (end - start) / longest if longest else 1.0
        # Rounding in the times, as from float32, must not add a step.
        steps = math.ceil(ratio - min(1e-4 * ratio, 0.5))
        dt = (end - start) / steps
        if legs and math.isclose(dt, legs[-1].dt, rel_tol=1e-9):
            dt = legs[-1].dt
        legs.append(Leg(start, dt, steps))
    if (total := sum(leg.steps for leg in legs)) > MAX_STEPS:
        raise ModelError(
            f"This run needs {total:,} steps of {longest:g}; the limit is {MAX_STEPS:,}. Check "
            "that the times are in the model's units."
        )
    return legs


def march_through(
    dynamics: "Dynamics", state: State, params: State, times: Sequence[float], noise: NoiseSource
) -> Iterator[State]:
    legs = legs_between(times, dynamics.dt)
    yield state
    total = sum(leg.steps for leg in legs)
    if dynamics.noisy and noise is None:
        raise ModelError(
            f"{type(dynamics).__name__} is stochastic. Give `noise`: a generator, or a seed."
        )
    stride = total
    run: Callable[..., State] = _directly
    if total >= _FEWEST_STEPS_TO_RECOMPUTE:
        state_bytes = sum(value.nbytes for value in state.values())
        if total * state_bytes > _KEPT_STATE_BYTES:
            stride, run = math.isqrt(total), recomputed

    if dynamics.noisy:
        batch = dynamics.batch_shape(state, params)
        shapes = {name: (*batch, *dynamics.shape(name)) for name in dynamics.noisy}
        draw = _noise_reader(noise, shapes, total)
        stride = min(stride, max(1, _NOISE_BYTES // 8 // sum(map(math.prod, shapes.values()))))
        for leg in legs:
            for part in _parts(leg, stride):
                state = run(partial(_noisy_steps, dynamics, part), state, params, draw(part.steps))
            yield state
        return

    packed, packed_for = state, None
    for leg in legs:
        if leg.dt != packed_for and dynamics.takes_batches:
            packed, packed_for = dynamics.pack(state, params, leg.dt), leg.dt
        for part in _parts(leg, stride):
            packed = run(partial(_steps, dynamics, part), packed, params)
        state = dynamics.unpack(packed, params) if dynamics.takes_batches else packed
        yield state


def _directly(function: Callable[..., State], *arguments: State) -> State:
    return function(*arguments)


def _parts(leg: Leg, stride: int) -> Iterator[Leg]:
    for first in range(0, leg.steps, stride):
        yield Leg(leg.start + first * leg.dt, leg.dt, min(stride, leg.steps - first))


def _steps(dynamics: "Dynamics", leg: Leg, packed: State, params: State) -> State:
    march = dynamics.march if dynamics.takes_batches else dynamics.batched.step
    for index in range(leg.steps):
        packed = march(packed, params, leg.start + index * leg.dt, leg.dt)
    return packed


def _noisy_steps(
    dynamics: "Dynamics", leg: Leg, state: State, params: State, noise: State
) -> State:
    batched = dynamics.batched
    for index, rows in enumerate(zip(*noise.values(), strict=True)):
        state = batched.step(state, params, leg.start + index * leg.dt, leg.dt)
        state = batched.perturb(state, params, leg.dt, dict(zip(noise, rows, strict=True)))
    return state


def _noise_reader(
    source: NoiseSource, shapes: Mapping[str, tuple[int, ...]], total: int
) -> Callable[[int], State]:
    """A function that gives standard normals for the next so many steps."""
    options = PLACEMENT.get().options
    if isinstance(source, torch.Generator):
        return lambda steps: {
            name: torch.randn(steps, *shape, generator=source, **options)
            for name, shape in shapes.items()
        }
    if not isinstance(source, Mapping):
        # NumPy's numbers are the same for every draw inside vmap, and on every device.
        streams = dict(zip(shapes, np.random.default_rng(source).spawn(len(shapes)), strict=True))
        return lambda steps: {
            name: as_tensor(streams[name].standard_normal((steps, *shape)))
            for name, shape in shapes.items()
        }
    for name, shape in shapes.items():
        if name not in source or tuple(source[name].shape) != (total, *shape):
            raise ModelError(f"The noise needs {name!r}, with shape {(total, *shape)}.")
    taken = 0

    def read(steps: int) -> State:
        nonlocal taken
        taken += steps
        return {name: source[name][taken - steps : taken] for name in shapes}

    return read
