"""What every distribution shares: parameters, shapes, validity and missing values."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from mizzle.dist.missing import Missing
from mizzle.dist.noise import Noise
from mizzle.errors import ModelError
from mizzle.execution.tensors import PLACEMENT, Value, as_tensor

Shape = tuple[int, ...]


class Distribution:
    """A distribution that is safe to batch: one bad row scores minus infinity and never raises.

    Parameters are numbers, arrays, tensors or DataArrays. A subclass passes them to `__init__` by
    name, and defines `_draw(noise)`, `_log_prob(value)` and, unless it is the real line, `support`.
    One that has the name of a class of torch's takes from that class whatever it leaves out.
    """

    event_dim: int = 0
    # Whether the support moves with the parameters, as a uniform's does.
    moving_support: bool = False
    # An improper distribution's draws come from a stand-in, and only serve as starting points.
    proper: ClassVar[bool] = True
    # Part point mass and part density, so that no engine can move through it.
    only_observed: ClassVar[bool] = False
    # Whether `_log_prob` is already NaN for invalid parameters, which saves the checks.
    _checks_itself: ClassVar[bool] = False
    # The `dims` and `units` of a site that gives none, for a distribution that knows its own.
    labels: Mapping[str, Any] | None = None
    units: str | None = None

    def __init__(self, **parameters: "Value | Distribution | None") -> None:
        self._given: dict[str, Any] = {
            name: value.for_this_run() if isinstance(value, Distribution) else value
            for name, value in parameters.items()
            if value is not None
        }
        self._made_under = PLACEMENT.get()

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The parameters as tensors. Converted late, since a site first aligns their labels."""
        return {
            name: value if isinstance(value, Distribution) else as_tensor(value)
            for name, value in self._given.items()
        }

    def given(self, name: str) -> Any:
        """The parameter `name` as it was passed, or None."""
        return self._given.get(name)

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_given", ()):
            return self.parameters[name]
        repeats = name in ("expand", "expand_by", "to_event")
        hint = " To repeat it, give the site dims, as in dims={'station': 8}." if repeats else ""
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.{hint}")

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._given.items())
        return f"{type(self).__name__}({arguments})"

    @property
    def _torch_class(self) -> Any:
        kind: type = type(self)
        return _namesake(kind)

    @cached_property
    def _torch(self) -> Any:
        if self._torch_class is None:
            raise NotImplementedError(f"{type(self).__name__} has only draws and a density.")
        return self._torch_class(**self.parameters, validate_args=False)

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return getattr(self._torch_class, "arg_constraints", {})

    @property
    def support(self) -> Constraint:
        """The values that a draw can take."""
        support = getattr(self._torch_class, "support", constraints.real)
        return self._torch.support if constraints.is_dependent(support) else support

    @property
    def is_discrete(self) -> bool:
        return bool(self.support.is_discrete)

    @cached_property
    def batch_shape(self) -> Shape:
        shapes = {name: self._batch_shape_of(name) for name in self._given}
        try:
            return np.broadcast_shapes(*shapes.values())
        except ValueError:
            raise ModelError(
                f"The parameters of {type(self).__name__} differ in shape: {shapes}."
            ) from None

    def _batch_shape_of(self, name: str) -> Shape:
        parameter = self.parameters[name]
        if isinstance(parameter, Distribution):
            return parameter.batch_shape
        axes = parameter.ndim - self._event_dim_of(name)
        if axes < 0:
            raise ModelError(
                f"{type(self).__name__} needs {self._event_dim_of(name)} or more axes in {name}, "
                f"which has shape {tuple(parameter.shape)}."
            )
        return tuple(parameter.shape[:axes])

    def _event_dim_of(self, name: str) -> int:
        constraint = self.arg_constraints.get(name)
        return 0 if constraint is None else int(constraint.event_dim)

    @property
    def event_shape(self) -> Shape:
        return tuple(self._torch.event_shape) if self.event_dim else ()

    @property
    def shape(self) -> Shape:
        """Of one draw: the independent axes, then those that are scored together."""
        return self.batch_shape + self.event_shape

    @property
    def mean(self) -> Tensor:
        return self._torch.mean  # type: ignore[no-any-return]

    @property
    def variance(self) -> Tensor:
        return self._torch.variance  # type: ignore[no-any-return]

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    @property
    def has_cdf(self) -> bool:
        absent = torch.distributions.Distribution.cdf
        return getattr(self._torch_class, "cdf", absent) is not absent

    def cdf(self, value: Value) -> Tensor:
        """The probability of a draw below `value`, where torch has it."""
        return self._torch.cdf(as_tensor(value))  # type: ignore[no-any-return]

    def log_tails(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """The log probabilities of a draw below `value`, and of one above it."""
        below = self.cdf(value)
        tiny = torch.finfo(below.dtype).tiny
        return below.clamp(min=tiny).log(), (1 - below).clamp(min=tiny).log()

    def misfits(self, value: Tensor, missing: Missing | None) -> Tensor | None:
        """Numbers whose squares sum to -2 log density and a constant, if it has a form for them."""
        return None

    def icdf(self, value: Value) -> Tensor:
        """The quantile at the probability `value`, where torch has it."""
        return self._torch.icdf(as_tensor(value))  # type: ignore[no-any-return]

    def sample(
        self, sample_shape: Sequence[int] = (), generator: torch.Generator | None = None
    ) -> Tensor:
        """Draws of shape `sample_shape + shape`. Continuous ones are differentiable."""
        own = self.for_this_run()
        return own.draw((*sample_shape, *own.shape), generator)

    rsample = sample

    def draw(self, shape: Shape, generator: torch.Generator | None) -> Tensor:
        """Independent draws that fill `shape`; NaN where the parameters are not valid."""
        value = self._draw(Noise(shape, generator))
        if value.is_floating_point():
            for _, valid in self.parameter_checks():
                value = torch.where(valid[(..., *[None] * self.event_dim)], value, math.nan)
        return value

    def as_drawn(self, value: Tensor) -> Tensor:
        """`value` in the dtype that draws have."""
        return value

    def log_prob(self, value: Value) -> Tensor:
        """The log density; minus infinity where the value or a parameter is not valid."""
        log_prob = self.for_this_run().score(as_tensor(value))
        return torch.where(log_prob.isnan(), -math.inf, log_prob)

    def score(self, value: Tensor, *, in_support: bool = False) -> Tensor:
        """Like `log_prob`, but may leave NaN, and skips the support where that is known."""
        checks = [] if self._checks_itself else [ok for _, ok in self.parameter_checks()]
        if not in_support and not is_unbounded(self.support):
            checks.append(self.support.check(value))
        log_prob = self._log_prob(value)
        for valid in checks:
            log_prob = torch.where(valid, log_prob, -math.inf)
        return log_prob

    def stand_in_log_prob(self, value: Tensor) -> Tensor:
        """For an improper distribution, the log density of what `draw` returns."""
        raise NotImplementedError

    def score_present(self, value: Tensor, missing: Missing) -> Tensor:
        """`score` for the entries that are not missing, with zero for the rest."""
        return missing.score_whole_events(self, value)

    def parameter_checks(self) -> Iterator[tuple[str, Tensor]]:
        """For each constrained parameter, its name and where it is valid."""
        for name, constraint in self.arg_constraints.items():
            if name in self._given and not is_unbounded(constraint):
                yield name, constraint.check(self.parameters[name])

    def labelled_parameters(self) -> Iterator[tuple[xr.DataArray, int]]:
        """Each DataArray among the parameters, and how many of its axes are not batch axes."""
        for name, value in self._given.items():
            if isinstance(value, Distribution):
                yield from value.labelled_parameters()
            elif isinstance(value, xr.DataArray):
                yield value, self._event_dim_of(name)

    def for_this_run(self) -> Self:
        """A copy, if it was made outside the run: its tensors must not be shared between runs."""
        if self._made_under is PLACEMENT.get():
            return self
        return self.map_parameters(lambda parameter, _: parameter)

    def map_parameters(self, change: Callable[[Any, int], Any]) -> Self:
        """A copy with `change(parameter, its number of event axes)` for each parameter."""
        changed = copy.copy(self)
        changed._made_under = PLACEMENT.get()
        for name in list(vars(changed)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(changed, name)
        changed._given = {
            name: value.map_parameters(self._change_for(name, change))
            if isinstance(value, Distribution)
            else change(value, self._event_dim_of(name))
            for name, value in self._given.items()
        }
        return changed

    def _change_for(
        self, name: str, change: Callable[[Any, int], Any]
    ) -> Callable[[Any, int], Any]:
        """`change` as it applies to the parameters of the inner distribution `name`."""
        return change

    def _draw(self, noise: Noise) -> Tensor:
        return self.icdf(noise.uniform())

    def _log_prob(self, value: Tensor) -> Tensor:
        return self._torch.log_prob(value)  # type: ignore[no-any-return]


@cache
def _namesake(kind: type) -> Any:
    """torch's class with the name of `kind` or of its nearest parent, or None."""
    names = [parent.__name__ for parent in kind.__mro__[: kind.__mro__.index(Distribution)]]
    return next(filter(None, (getattr(torch.distributions, name, None) for name in names)), None)


def require_distribution(given: object, owner: str) -> None:
    if isinstance(given, Distribution):
        return
    kind = given if isinstance(given, type) else type(given)
    if issubclass(kind, torch.distributions.Distribution):
        fix = f"Use mizzle.dist.{kind.__name__}, not torch's."
    elif issubclass(kind, Distribution):
        fix = f"Give it its parameters, as in dist.{kind.__name__}(...)."
    else:
        fix = f"It was given a {kind.__name__}."
    raise ModelError(f"{owner} needs a distribution from mizzle.dist. {fix}")


def exactly_one(distribution: str, **alternatives: object) -> None:
    if sum(value is not None for value in alternatives.values()) != 1:
        raise ModelError(f"{distribution} takes exactly one of {', '.join(alternatives)}.")


def is_unbounded(constraint: Constraint) -> bool:
    return constraint is constraints.real or constraint is constraints.real_vector
