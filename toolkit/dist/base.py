"""What every distribution shares: parameters, shapes, validity and missing values."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from mizzle.dist.missing import Missing
from mizzle.errors import ModelError
from mizzle.execution.tensors import PLACEMENT, Value, as_tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Noise:
    """The primitive draws that work under `vmap` with an explicit generator."""

    shape: Shape
    generator: torch.Generator | None

    def normal(self) -> Tensor:
        return torch.randn(self.shape, generator=self.generator, **PLACEMENT.get().options)

    def uniform(self) -> Tensor:
        """Strictly between 0 and 1."""
        draws = torch.rand(self.shape, generator=self.generator, **PLACEMENT.get().options)
        return draws.clamp(min=torch.finfo(draws.dtype).tiny)

    def exponential(self) -> Tensor:
        return -self.uniform().log()

    def gamma(self, concentration: Tensor) -> Tensor:
        valid = torch.where(concentration > 0, concentration, 1.0).expand(self.shape)
        return torch._standard_gamma(valid, generator=self.generator)

    def poisson(self, rate: Tensor) -> Tensor:
        rate = rate.detach().expand(self.shape)
        exact = (rate >= 0) & (rate < 1e15)
        counts = torch.poisson(torch.where(exact, rate, 0.0), generator=self.generator)
        # Past 1e15 torch's sampler overflows, and the spread is below 1e-7 of the rate.
        return torch.where(exact, counts, rate.round())

    def binomial(self, count: Tensor, probs: Tensor) -> Tensor:
        count, probs = (x.detach().nan_to_num(0.0).expand(self.shape) for x in (count, probs))
        return torch.binomial(count.clamp(min=0), probs.clamp(0, 1), generator=self.generator)


class Distribution:
    """A distribution that is safe to batch: one bad row scores minus infinity and never raises.

    A subclass passes its parameters to `__init__` by name and defines `_draw`. Its constraints,
    support and density are those of the torch class of the same name, unless it overrides them.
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
        return getattr(torch.distributions, type(self).__name__)

    @cached_property
    def _torch(self) -> Any:
        return self._torch_class(**self.parameters, validate_args=False)

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return self._torch_class.arg_constraints  # type: ignore[no-any-return]

    @property
    def support(self) -> Constraint:
        support = self._torch_class.support
        return self._torch.support if constraints.is_dependent(support) else support  # type: ignore[no-any-return]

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
        return hasattr(torch.distributions, type(self).__name__) and (
            self._torch_class.cdf is not torch.distributions.Distribution.cdf
        )

    def cdf(self, value: Value) -> Tensor:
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
        if not in_support and not _is_unbounded(self.support):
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
            if name in self._given and not _is_unbounded(constraint):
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


def exactly_one(distribution: str, **alternatives: object) -> None:
    if sum(value is not None for value in alternatives.values()) != 1:
        raise ModelError(f"{distribution} takes exactly one of {', '.join(alternatives)}.")


def _is_unbounded(constraint: Constraint) -> bool:
    return constraint is constraints.real or constraint is constraints.real_vector
