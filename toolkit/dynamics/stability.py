"""Finding runs that blew up or that are unstable, and a time step that works."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from mizzle.dynamics.base import Dynamics, State
from mizzle.dynamics.marching import legs_between
from mizzle.errors import ModelError
from mizzle.execution.tensors import Value, as_tensor

_HALVINGS = 8
_TOLERATED_CHANGE = 0.5
# A shorter step is tried for this many of the user's steps, or well past where those failed.
_TRIAL_STEPS = 500


def magnitudes(dynamics: Dynamics, state: State) -> Tensor:
    """The largest value of each variable (last axis) in each run; NaN for a run that failed."""
    largest = []
    for name, variable in dynamics.variables.items():
        value = (
            state[name].nan_to_num(0.0, math.inf, -math.inf)
            if dynamics.allows_gaps
            else state[name]
        )
        largest.append(
            value.abs().amax(tuple(range(-len(variable.dims), 0))) if variable.dims else value.abs()
        )
    stacked = torch.stack(torch.broadcast_tensors(*largest), -1)
    return torch.where(stacked.isfinite().all(-1, keepdim=True), stacked, math.nan)


def instability(
    dynamics: Dynamics, state: State, params: State, time: float, dt: float
) -> str | None:
    """Why a step of `dt` is too long for this one state, if the model knows that it is."""
    limit = dynamics.stability_limit(state, params, time)
    if limit is None or not dt > limit[0]:
        return None
    return f"{limit[1].rstrip('.')}, unless the step is under {limit[0]:.3g}"


def require_pure(dynamics: Dynamics, state: State, params: State, time: float, dt: float) -> None:
    """A model that takes batches is given its arguments as they are, and could spoil those kept."""
    if dynamics.takes_batches:
        copies = [
            {name: value.clone() for name, value in group.items()} for group in (state, params)
        ]
        dynamics.step(copies[0], copies[1], time, dt)
        for name, value in (*state.items(), *params.items()):
            if not any(
                name in group and group[name].nan_to_num().equal(value.nan_to_num())
                for group in copies
            ):
                raise ModelError(
                    f"{type(dynamics).__name__} changes {name!r} in place. Write x = x + y, not +=."
                )


def step_problems(
    dynamics: Dynamics,
    state: Mapping[str, Value],
    params: State,
    times: list[float],
    coarse: State,
    errors: Mapping[str, Value],
) -> list[str]:
    """A problem if half the step moves a field of the run `coarse` by much of its error."""
    if dynamics.dt is None or len(times) < 2:
        return []
    halved, dt = copy.copy(dynamics), max(leg.dt for leg in legs_between(times, dynamics.dt))
    halved.dt = dt / 2
    fine = halved.rollout(state, params, times, names=errors)
    for name, error in errors.items():
        change = float(
            (coarse[name] - fine[name]).square().nanmean().sqrt() / as_tensor(error).nanmean()
        )
        if change > _TOLERATED_CHANGE:
            return [
                f"The time step of {dt:g} is too long: halving it moves {name!r} by {change:.2g} "
                f"times its error. Try dt = {dt / 4:.1g}."
            ]
    return []


@dataclass(frozen=True)
class Trial:
    """One run, to be tried again with shorter steps."""

    dynamics: Dynamics
    state: State
    params: State
    start: float
    end: float
    # The longest step that the run took.
    dt: float
    generator: torch.Generator

    def refuse(self, cause: str, failed_at: float) -> NoReturn:
        name, units = type(self.dynamics).__name__, self.dynamics.time_units
        units = "" if units == "1" else f" {units}"
        if self.dynamics.dt is None:
            raise ModelError(f"{name} failed: {cause}. Check its parameters and initial state.")
        reach = max(2 * (failed_at - self.start), _TRIAL_STEPS * self.dt)
        horizon = min(self.start + reach, self.end)
        limit = self.dynamics.stability_limit(self.state, self.params, self.start)
        dt = min(self.dt, limit[0] if limit else math.inf)
        for _ in range(_HALVINGS):
            dt = float(f"{dt / 2:.1g}")
            if self._works(dt, horizon):
                tried = (
                    "" if horizon == self.end else f" for at least {horizon - self.start:g}{units}"
                )
                raise ModelError(
                    f"{name} is unstable with a time step of {self.dt:g}{units}: {cause}. "
                    f"dt = {dt:g} works{tried}."
                )
        raise ModelError(
            f"{name} failed: {cause}. It fails with steps as short as {dt:g}{units} too, so check "
            "its equations, parameters and initial state."
        )

    def _works(self, dt: float, horizon: float) -> bool:
        shorter = copy.copy(self.dynamics)
        shorter.dt = dt
        # In stages, so that a hopeless run ends early.
        times = [self.start + (horizon - self.start) * share for share in (0, 1 / 64, 1 / 8, 1)]
        for state in shorter.states(self.state, self.params, times, self.generator):
            if magnitudes(shorter, state).isnan().any():
                return False
        return instability(shorter, state, self.params, horizon, dt) is None
