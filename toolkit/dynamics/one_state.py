"""Running a model that is written for one state on a batch of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import torch

from mizzle.dynamics.declarations import State, Variable
from mizzle.errors import GradientError, ModelError, listing
from mizzle.execution.batching import Executor, Rows
from mizzle.execution.tensors import PLACEMENT, Placement, as_tensor

if TYPE_CHECKING:
    from mizzle.dynamics.base import Dynamics

Plans: TypeAlias = dict[tuple[str, Placement], Executor]
_Function: TypeAlias = Callable[[State, State, State], State]


@dataclass(frozen=True)
class OneAtATime:
    """The model's methods under an executor, which allows the habits that a program may have."""

    dynamics: "Dynamics"
    plans: Plans

    def step(self, state: State, params: State, time: float, dt: float) -> State:
        def step(state: State, params: State, _: State) -> State:
            return self.dynamics.step(state, params, time, dt)

        return self._each(step, self.dynamics.variables, state, params, {})

    def perturb(self, state: State, params: State, dt: float, noise: State) -> State:
        def perturb(state: State, params: State, noise: State) -> State:
            return self.dynamics.perturb(state, params, dt, noise)

        return self._each(perturb, self.dynamics.variables, state, params, noise)

    def diagnose(self, state: State, params: State, time: float) -> State:
        def diagnose(state: State, params: State, _: State) -> State:
            return self.dynamics.diagnose(state, params, time)

        return self._each(diagnose, self.dynamics.diagnostics, state, params, {})

    def _each(
        self,
        function: _Function,
        declared: Mapping[str, Variable],
        state: State,
        params: State,
        noise: State,
    ) -> State:
        dynamics, placement = self.dynamics, PLACEMENT.get()
        batch = dynamics.batch_shape(state, params)
        if noise:
            batch = max(batch, dynamics.batch_shape({**state, **noise}, params), key=math.prod)
        count, groups = math.prod(batch), (state, params, noise)
        rows = {}
        for index, group in enumerate(groups):
            for name, value in group.items():
                shape = () if group is params else dynamics.shape(name)
                rows[f"{index}{name}"] = (
                    value.expand(*batch, *shape).reshape(count, *shape) if batch else value
                )

        def one(row: Rows) -> Rows:
            # Copies, so that `x -= change` in the model spoils no state that is kept.
            parts = (
                {name: row[f"{i}{name}"].clone() for name in group}
                for i, group in enumerate(groups)
            )
            return self._checked(function.__name__, function(*parts), declared)

        def plan() -> Executor:
            first = {k: (v[0] if batch else v).detach() for k, v in rows.items()}
            pair = {name: torch.stack([value, value]) for name, value in first.items()}
            return Executor.plan(one, pair, placement)

        def run(executor: Executor) -> Rows:
            if not batch and executor.mode == "plain":
                return one(rows)
            return executor.rows(
                one, rows if batch else {k: v[None] for k, v in rows.items()}, count
            )

        if (key := (function.__name__, placement)) not in self.plans:
            self.plans[key] = plan()
        try:
            results = run(self.plans[key])
        except (RuntimeError, TypeError, GradientError):
            # The model may only now have reached a line that needs another mode.
            if (other := plan()).mode == self.plans[key].mode:
                raise
            self.plans[key], results = other, run(other)
        if results and not batch and self.plans[key].mode == "plain":
            return results
        return {
            name: results[name].reshape((*batch, *dynamics.shape(name)))
            if results
            else torch.full((*batch, *dynamics.shape(name)), math.nan, **placement.options)
            for name in declared
        }

    def _checked(self, method: str, result: State, declared: Mapping[str, Variable]) -> State:
        owner = f"{type(self.dynamics).__name__}.{method}"
        if not isinstance(result, Mapping) or result.keys() != declared.keys():
            raise ModelError(f"{owner} must return a dictionary of {listing(declared)}.")
        tensors = {name: as_tensor(value) for name, value in result.items()}
        for name, tensor in tensors.items():
            if tensor.shape != self.dynamics.shape(name):
                raise ModelError(
                    f"{owner} gave {name!r} the shape {tuple(tensor.shape)}, but its dims "
                    f"{declared[name].dims} call for {self.dynamics.shape(name)}."
                )
        return tensors
