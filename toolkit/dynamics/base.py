"""What every time-stepping model is."""

import abc
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from mizzle.dynamics.declarations import Parameter, State, Variable
from mizzle.dynamics.forcing import Forcing, Series
from mizzle.dynamics.grid import Grid
from mizzle.dynamics.inputs import checked_fields
from mizzle.dynamics.marching import NoiseSource, march_through
from mizzle.dynamics.one_state import OneAtATime, Plans
from mizzle.errors import DataError, ModelError, choices, listing
from mizzle.execution.tensors import Value, as_tensor
from mizzle.io.names import find_name
from mizzle.program.primitives import sample

__all__ = ["Dynamics", "NoiseSource", "Parameter", "State", "Variable", "require_dynamics"]


class Dynamics(abc.ABC):
    """A labelled state on a grid, declared parameters, and a pure `step`.

    `step` is written for one state, unless the model `takes_batches`: then any axes in front of a
    variable's own, or of a parameter, are a batch. `rollout` and `advance` take a batch either way.
    A state, and `params`, are dictionaries of tensors. A model declares these, on its class or in
    `__init__`:

    grid: the `Grid` that its variables lie on.
    variables: a `Variable` for each field of the state.
    diagnostics: one for each field that `diagnose` derives from the state.
    parameters: a `Parameter` for each constant.
    forcings: a `Forcing` for each series or field that `forcing_at` reads.
    dt: the longest step. None where `step` is exact for any length.
    time_units: those of `dt` and `time`; "1" for none.
    epoch: the date at which `time` is 0, as in "2000-01-01". By default it is the first date of the
        first forcing that has dates, or else of the run.
    takes_batches: whether its methods allow a batch, which is faster.
    noisy: the variables that have stochastic forcing.
    allows_gaps: whether NaN in the state means "not known", and not that the run blew up.
    """

    grid: Grid = Grid()
    variables: Mapping[str, Variable]
    diagnostics: Mapping[str, Variable] = {}
    parameters: Mapping[str, Parameter] = {}
    forcings: Mapping[str, Forcing] = {}
    dt: float | None = None
    time_units: str = "s"
    epoch: str | None = None
    takes_batches: bool = False
    noisy: tuple[str, ...] = ()
    allows_gaps: bool = False
    _series: Mapping[str, Series] = {}

    @abc.abstractmethod
    def step(self, state: State, params: State, time: float, dt: float) -> State:
        """The state `dt` after `time`, without noise. It changes none of its arguments."""

    def forcing_at(self, name: str, time: float) -> Tensor:
        """The forcing `name` at `time`. Its axes are in the grid's order."""
        self.check_names([name], self.forcings, "forcing")
        return self._laid_out(name).at(time)

    def _laid_out(self, name: str) -> Series:
        if name not in self._series or self._series[name].forcing is not self.forcings[name]:
            # A forcing that was replaced may have moved the epoch of the others.
            self._series = {key: Series(key, own, self) for key, own in self.forcings.items()}
        return self._series[name]

    def noise_amplitude(self, state: State, params: State) -> State:
        """g in dx = f dt + g dW, for each `noisy` variable."""
        raise ModelError(f"{type(self).__name__} is noisy, so it needs a noise_amplitude method.")

    def perturb(self, state: State, params: State, dt: float, noise: State) -> State:
        """The state with one step's stochastic forcing, from standard normal `noise`."""
        amplitude = self.noise_amplitude(state, params)
        kicks = {name: amplitude[name] * noise[name] * math.sqrt(dt) for name in self.noisy}
        return {**state, **{name: state[name] + kick for name, kick in kicks.items()}}

    def diagnose(self, state: State, params: State, time: float) -> State:
        """The fields that `diagnostics` declares."""
        return {}

    def initial_state(self, params: State, generator: torch.Generator) -> State:
        """One plausible state to start from."""
        return {name: as_tensor(values) for name, values in self._declared_start.items()}

    @cached_property
    def _declared_start(self) -> dict[str, Any]:
        declared = {name: variable.initial for name, variable in self.variables.items()}
        return {
            name: field.data for name, field in checked_fields(self, declared, whole=True).items()
        }

    def state_from(self, data: xr.Dataset) -> dict[str, xr.DataArray]:
        """The state that `data` hold at one time. A model may derive it, as from winds."""
        state = {n: field for n, field in self.fields_in(data).items() if n in self.variables}
        if not state:
            raise DataError(
                f"The data ({listing(data.data_vars)}) hold none of the variables of "
                f"{type(self).__name__} ({listing(self.variables)})."
            )
        return state

    def fields_in(self, data: xr.Dataset) -> dict[str, xr.DataArray]:
        """The variables and diagnostics that `data` hold, whatever their letter case."""
        fields, found = self.fields, {}
        # A reader may take Lorenz's x and z for coordinates.
        data = data.reset_coords([n for n in fields if n in data.coords and n not in data.dims])
        for name in fields:
            own = find_name(
                name, [key for key in data.data_vars if key == name or key not in fields]
            )
            if own == name or (own and find_name(own, fields) == name):
                found[name] = data[own].rename(name)
        return found

    def stability_limit(self, state: State, params: State, time: float) -> tuple[float, str] | None:
        """The longest step that is stable from this one state, and what sets it."""
        return None

    def pack(self, state: State, params: State, dt: float) -> State:
        """What `march` keeps between equal steps, such as spectra and past tendencies."""
        return state

    def march(self, packed: State, params: State, time: float, dt: float) -> State:
        """`step`, for a packed state."""
        return self.step(packed, params, time, dt)

    def unpack(self, packed: State, params: State) -> State:
        """The state that a packed one stands for."""
        return packed

    def states(
        self,
        state: Mapping[str, Value],
        params: Mapping[str, Value],
        times: Sequence[float],
        noise: NoiseSource = None,
    ) -> Iterator[State]:
        """The state at each of `times`, the first of which is its own.

        Each interval is split into equal steps of at most `dt`. Parameters that are not given take
        their defaults. `noise` drives a noisy model: a generator; a seed, which gives every draw of
        a probabilistic program the same numbers; or standard normals with a row for each step.
        """
        return march_through(self, self._tensors(state), self.complete(params), times, noise)

    def rollout(
        self,
        state: Mapping[str, Value],
        params: Mapping[str, Value],
        times: Sequence[float],
        noise: NoiseSource = None,
        names: Iterable[str] | None = None,
    ) -> State:
        """All of `states` along a new first axis; or the variables and diagnostics `names`."""
        names, params = list(self.variables if names is None else names), self.complete(params)
        states = zip(self.states(state, params, times, noise), times, strict=True)
        fields = [self.observe(state, params, float(time), names) for state, time in states]
        return {name: _stack([field[name] for field in fields]) for name in names}

    def advance(
        self,
        state: Mapping[str, Value],
        params: Mapping[str, Value],
        start: float,
        end: float,
        noise: NoiseSource = None,
    ) -> State:
        """The state at `end`."""
        times = (start,) if start == end else (start, end)
        return deque(self.states(state, params, times, noise), maxlen=1)[0]

    def observe(
        self, state: State, params: State, time: float, names: Iterable[str] | None = None
    ) -> State:
        """The variables and diagnostics `names`, or all, for any batch of states."""
        names = list(self.fields if names is None else names)
        if any(name not in self.variables for name in names):
            self.check_names(names, self.fields, "variable")
            state = {**self.batched.diagnose(state, params, time), **state}
        return {name: state[name] for name in names}

    def complete(self, params: Mapping[str, Value]) -> dict[str, Tensor]:
        """Every parameter as a tensor: from `params`, or else its default."""
        self.check_names(params, self.parameters, "parameter")
        return {name: as_tensor(params.get(name, p.default)) for name, p in self.parameters.items()}

    def sample_parameters(self, *names: str) -> dict[str, Tensor]:
        """Inside a model: a site for each named parameter, or for all, with its declared prior."""
        self.check_names(names, self.parameters, "parameter")
        chosen = {name: self.parameters[name] for name in names or self.parameters}
        return {
            name: _within(sample(name, p.prior, units=p.units), p) for name, p in chosen.items()
        }

    @property
    def fields(self) -> dict[str, Variable]:
        """The variables and the diagnostics."""
        return {**self.variables, **self.diagnostics}

    @property
    def batched(self) -> "Dynamics | OneAtATime":
        """`step`, `perturb` and `diagnose` in a form that takes a batch."""
        return self if self.takes_batches else OneAtATime(self, self._executors)

    @cached_property
    def _executors(self) -> Plans:
        return {}

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of one variable or diagnostic, without a batch."""
        return self.grid.shape((self.variables.get(name) or self.diagnostics[name]).dims)

    def batch_shape(self, state: State, params: State) -> tuple[int, ...]:
        """The axes that `state` and `params` have in front of their own, broadcast together."""
        shapes = {
            name: tuple(state[name].shape[: state[name].ndim - len(variable.dims)])
            for name, variable in self.variables.items()
        } | {name: tuple(value.shape) for name, value in params.items()}
        distinct = set(shapes.values()) - {()}
        if len(distinct) < 2:
            return distinct.pop() if distinct else ()
        try:
            return tuple(torch.broadcast_tensors(*map(torch.empty, distinct))[0].shape)
        except RuntimeError:
            raise ModelError(f"The state and parameters differ in their batch: {shapes}.") from None

    def check_declarations(self) -> None:
        """Refuse what is easily got wrong on a class."""
        name = type(self).__name__
        if not getattr(self, "variables", None):
            raise ModelError(f"{name} declares no `variables`.")
        kinds = {"variables": Variable, "diagnostics": Variable}
        for key, kind in {**kinds, "parameters": Parameter, "forcings": Forcing}.items():
            own = getattr(self, key)
            if not isinstance(own, Mapping) or not all(isinstance(x, kind) for x in own.values()):
                raise ModelError(f"{name}.{key} must be a dictionary of mz.{kind.__name__}.")
        if clash := (self.fields.keys() | self.parameters.keys()) & {"time", *self.grid.coords}:
            raise ModelError(f"{name} uses the name of an axis for {listing(clash)}. Rename one.")
        for field in self.fields.values():
            self.grid.shape(field.dims)
        for key in self.forcings:
            self._laid_out(key)
        if isinstance(self.noisy, str):
            raise ModelError(f"{name}.noisy must be a tuple of names, as in ({self.noisy!r},).")
        self.check_names(self.noisy, self.variables, "variable")
        declared = any(
            "noisy" in vars(owner) for owner in (self, *type(self).__mro__) if owner is not Dynamics
        )
        if type(self).noise_amplitude is not Dynamics.noise_amplitude and not declared:
            raise ModelError(f"{name} has a noise_amplitude, but `noisy` names no variable for it.")

    def check_names(self, names: Iterable[str], known: Mapping[str, object], kind: str) -> None:
        for name in names:
            if name not in known:
                raise ModelError(
                    f"{type(self).__name__} has no {kind} {name!r}. {choices(name, known)}"
                )

    def _tensors(self, state: Mapping[str, Value]) -> State:
        if lacking := [name for name in self.variables if name not in state]:
            raise ModelError(f"The state lacks {listing(lacking)}. It has {listing(state)}.")
        tensors = {name: as_tensor(state[name]) for name in self.variables}
        for name, tensor in tensors.items():
            shape = self.shape(name)
            if shape and tensor.shape[-len(shape) :] != shape:
                raise ModelError(
                    f"The state's {name!r} has shape {tuple(tensor.shape)}, which does not end in "
                    f"the grid's {shape}."
                )
        return tensors


def require_dynamics(dynamics: object, caller: str) -> None:
    if not isinstance(dynamics, Dynamics):
        raise ModelError(f"{caller} takes an instance of mz.Dynamics, not {dynamics!r}.")
    dynamics.check_declarations()


def _within(value: Tensor, parameter: Parameter) -> Tensor:
    """NaN, which rejects the draw, where a prior that replaced the declared one passes a bound."""
    low, high = parameter.bounds
    if math.isinf(low) and math.isinf(high):
        return value
    return torch.where(value == value.clamp(low, high), value, math.nan)


def _stack(tensors: list[Tensor]) -> Tensor:
    """The first state may lack the batch that the parameters give the rest."""
    shape = tensors[-1].shape
    return torch.stack([t if t.shape == shape else t.expand(shape) for t in tensors])
