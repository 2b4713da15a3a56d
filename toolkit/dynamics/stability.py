"""Finding runs that blew up or that are unstable, and a time step that works."""

import copy
import math
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from mizzle.dynamics.base import Dynamics, State
from mizzle.errors import ModelError

_HALVINGS = 8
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


def instability(dynamics: Dynamics, state: State, params: State, dt: float) -> str | None:
    """Why a step of `dt` is too long for this one state, if the model knows that it is."""
    limit = dynamics.stability_limit(state, params)
    if limit is None or not dt > limit[0]:
        return None
    return f"{limit[1].rstrip('.')}, unless the step is under {limit[0]:.3g}"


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
        limit = self.dynamics.stability_limit(self.state, self.params)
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
        return instability(shorter, state, self.params, dt) is None
