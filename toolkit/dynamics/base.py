"""What every time-stepping model is."""

import abc
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from mizzle.dist.base import Distribution
from mizzle.dynamics.grid import Grid
from mizzle.errors import ModelError, choices
from mizzle.execution.tensors import Value, as_tensor
from mizzle.program.primitives import sample

State: TypeAlias = Mapping[str, Tensor]


@dataclass(frozen=True)
class Parameter:
    """A constant of the physics."""

    meaning: str
    units: str
    default: float
    prior: Distribution
    bounds: tuple[float, float] = (-math.inf, math.inf)


class Dynamics(abc.ABC):
    """A labelled state on a grid, declared parameters, and a pure `step`.

    `variables` maps each name in the state to its dimensions, which are axes of `grid`. Any axes
    in front of those, in the state or in a parameter, are a batch.
    """

    grid: Grid
    variables: Mapping[str, tuple[str, ...]]
    parameters: Mapping[str, Parameter]

    @abc.abstractmethod
    def step(self, state: State, params: Mapping[str, Tensor], time: float, dt: float) -> State:
        """The state `dt` seconds after `time`. It changes none of its arguments."""

    def rollout(
        self, state: Mapping[str, Value], params: Mapping[str, Value], times: Sequence[float]
    ) -> State:
        """The state at each of `times`, the first of which is its own, along a new first axis.

        Parameters that are not given take their defaults.
        """
        self._check_names(params)
        values = {
            name: as_tensor(params.get(name, parameter.default))
            for name, parameter in self.parameters.items()
        }
        states: list[State] = [{name: as_tensor(value) for name, value in state.items()}]
        for start, end in itertools.pairwise(map(float, times)):
            if not end > start:
                raise ModelError(f"Times must increase, but {end:g} follows {start:g}.")
            states.append(self.step(states[-1], values, start, end - start))
        return {
            name: torch.stack(torch.broadcast_tensors(*(state[name] for state in states)))
            for name in self.variables
        }

    def sample_parameters(self, *names: str) -> dict[str, Tensor]:
        """Inside a model: a site for each named parameter, or for all, with its declared prior."""
        self._check_names(names)
        chosen = {name: self.parameters[name] for name in names or self.parameters}
        return {name: sample(name, p.prior, units=p.units) for name, p in chosen.items()}

    def _check_names(self, names: Mapping[str, object] | Sequence[str]) -> None:
        for name in names:
            if name not in self.parameters:
                raise ModelError(
                    f"{type(self).__name__} has no parameter {name!r}. "
                    + choices(name, self.parameters)
                )
