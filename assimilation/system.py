"""A model's state and its estimated parameters, as one row of numbers for each member."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from mizzle.dist.base import Distribution
from mizzle.dist.transforms import constrain, unconstrain
from mizzle.dynamics.base import Dynamics, State, Variable
from mizzle.errors import SettingsError


class System:
    """`dynamics` with fixed `params`, but for the `estimated` ones, which are given with priors.

    Those follow the state in a row, in unbounded form.
    """

    def __init__(
        self, dynamics: Dynamics, params: State, estimated: Mapping[str, Distribution]
    ) -> None:
        self.dynamics, self.params, self.estimated = dynamics, params, estimated
        # Everything that is recorded: the state, the estimated parameters, then the diagnostics.
        self.declared: dict[str, Variable] = dict(dynamics.variables)
        for name, prior in estimated.items():
            parameter = dynamics.parameters[name]
            if name in dynamics.fields or prior.is_discrete:
                raise SettingsError(
                    f"A filter cannot estimate {name!r}: it is discrete, or shares its name with "
                    "a variable."
                )
            self.declared[name] = Variable(parameter.meaning, parameter.units)
        self.carried = tuple(self.declared)
        self.declared |= dynamics.diagnostics
        self.shapes = {name: dynamics.grid.shape(v.dims) for name, v in self.declared.items()}
        edges = itertools.accumulate(map(math.prod, self.shapes.values()), initial=0)
        self.columns = dict(
            zip(self.shapes, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)
        )
        self.size: int = self.columns[self.carried[-1]].stop
        self.state_size = self.size - len(self.estimated)
        self.bounds = {
            name: variable.bounds
            for name, variable in dynamics.variables.items()
            if variable.bounds != (-math.inf, math.inf)
        }

    def unpack(self, rows: Tensor, names: Iterable[str]) -> dict[str, Tensor]:
        """The fields `names` of rows that `pack` or `everything` made."""
        fields, (count, width) = {}, rows.shape
        for name in names:
            # Even a view costs as much as a small model's arithmetic.
            span, shape = self.columns[name], self.shapes[name]
            part = rows if span.stop - span.start == width else rows[:, span]
            fields[name] = part if len(shape) == 1 else part.reshape(count, *shape)
        return fields

    def pack(self, fields: State, names: Iterable[str], count: int) -> Tensor:
        parts = []
        for name in names:
            part, shape = fields[name], (count, *self.shapes[name])
            part = part if part.shape == shape else part.expand(shape)
            parts.append(part if len(shape) == 2 else part.reshape(count, -1))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def state_of(self, members: Tensor) -> State:
        return self.unpack(members, self.dynamics.variables)

    def params_of(self, members: Tensor) -> State:
        if not self.estimated:
            return self.params
        values = dict(self.params)
        for name, free in self.unpack(members, self.estimated).items():
            value, _ = constrain(free, self.estimated[name].support)
            values[name] = value.clamp(*self.dynamics.parameters[name].bounds)
        return values

    def members_of(self, state: State, params: State, count: int) -> Tensor:
        free = {n: unconstrain(params[n], prior.support) for n, prior in self.estimated.items()}
        return self.pack({**state, **free}, self.carried, count)

    def with_state(self, members: Tensor, state: State) -> Tensor:
        """`members` with a new `state`. Where the model leaves gaps, the old one persists."""
        state = {**state, **self.unpack(members, self.estimated)} if self.estimated else state
        moved = self.pack(state, self.carried, members.shape[0])
        return torch.where(moved.isnan(), members, moved) if self.dynamics.allows_gaps else moved

    def fields(self, members: Tensor, time: float, names: Collection[str]) -> State:
        """The variables, diagnostics and estimated parameters `names`."""
        if self.dynamics.variables.keys() >= set(names):
            return self.unpack(members, names)
        state, params = self.state_of(members), self.params_of(members)
        own = [name for name in names if name not in self.estimated]
        return {**params, **self.dynamics.observe(state, params, time, own)}

    def everything(self, members: Tensor, time: float) -> Tensor:
        """A row for each member, of all that is `declared`."""
        if not self.estimated and not self.dynamics.diagnostics:
            return members
        return self.pack(self.fields(members, time, self.declared), self.declared, len(members))

    def bounded(self, members: Tensor) -> Tensor:
        if not self.bounds:
            return members
        fields = self.unpack(members, self.carried)
        fields |= {name: fields[name].clamp(*bounds) for name, bounds in self.bounds.items()}
        return self.pack(fields, self.carried, len(members))
