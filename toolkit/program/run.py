"""One execution of a model: where its values come from, and what it records."""

import contextlib
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from mizzle.dist import transforms
from mizzle.dist.base import Shape
from mizzle.dist.constants import MEMORY, Memory
from mizzle.dist.missing import Missing
from mizzle.dist.standard import from_standard
from mizzle.errors import ModelError
from mizzle.execution.tensors import Placement, Value, as_tensor, setting
from mizzle.execution.workers import Workers
from mizzle.program.labels import Axes, Dims, Subset
from mizzle.program.site import (
    Input,
    Kind,
    Observed,
    Site,
    Statement,
    align_parameters,
    dims_of,
    observe,
    settle_shape,
    take_input,
)

Model: TypeAlias = Callable[[], Any]
Handler: TypeAlias = Callable[[Statement], None]
# For `Run.stop_after`. No site can have this name.
ANY_SITE = "/"
# In `Run.free`, this after a site's name says that the value is of its standard draw.
STANDARDISED = "/standardised"


@dataclass
class Context:
    """What all the runs of one model share."""

    placement: Placement = field(default_factory=Placement)
    axes: Axes = field(default_factory=Axes)
    observed: dict[str, Observed] = field(default_factory=dict)
    # By its place among a run's calls of `mz.data`: the array, its dims, and what they gave.
    inputs: dict[int, tuple[Any, Any, Input]] = field(default_factory=dict)
    constants: Memory = field(default_factory=dict)
    # Whether an array that came through `mz.data` holds NaN.
    gaps_in_data: bool = False
    # Whether each run is slow and has no gradient, as with an outside simulator.
    costly: bool = False
    # Each finds reasons to distrust a fit, given one draw from it.
    reviews: dict[Any, Callable[[Mapping[str, Tensor]], list[str]]] = field(default_factory=dict)
    workers: Workers = field(default_factory=Workers)


class _Enough(BaseException):
    """Ends a run whose wanted sites are all recorded. A model's `except Exception` lets it by."""


@dataclass
class Run:
    """Gives each site its value, and records it in `sites`.

    A latent site or param takes its value from `free` (unbounded coordinates) or from `values`.
    Failing both, a site is drawn and a param keeps its initial value.
    """

    context: Context = field(default_factory=Context)
    generator: torch.Generator | None = None
    free: Mapping[str, Tensor] = field(default_factory=dict)
    values: Mapping[str, Tensor] = field(default_factory=dict)
    # Whether every latent site must have been given a value.
    fixed: bool = False
    score: bool = False
    redraw_observed: bool = False
    # The run ends after this site, which spares the rest of the model.
    stop_after: str | None = None
    subset: Subset | None = None
    # Whether `mz.data` puts an ordinary value in place of NaN.
    fill_gaps: bool = False
    # Whether no array outside torch can depend on a draw, so that one seen before is unchanged.
    steady: bool = False

    inputs_taken: int = field(default=0, init=False)
    sites: dict[str, Site] = field(default_factory=dict, init=False)
    log_jacobians: list[Tensor] = field(default_factory=list, init=False)
    # Latent sites that this run's branch never reached, and that were added after it.
    skipped: set[str] = field(default_factory=set, init=False)
    handlers: list[Handler] = field(default_factory=list, init=False)

    def execute(self, model: Model) -> Any:
        with (
            setting(CURRENT_RUN, self),
            setting(MEMORY, self.context.constants),
            self.context.placement.active(),
            contextlib.suppress(_Enough),
        ):
            return model()

    def sample(self, statement: Statement) -> Tensor:
        name, axes = statement.name, self.context.axes
        for handler in reversed(self.handlers):
            handler(statement)
        statement.distribution = statement.distribution.for_this_run()
        if statement.dims is None:
            statement.dims = statement.distribution.labels
        statement.units = statement.units or statement.distribution.units
        dims = dims_of(statement, axes)
        observed = None
        if statement.obs is not None:
            observed = self._observe(statement, dims)
        if next(statement.distribution.labelled_parameters(), None) is not None:
            statement.distribution = align_parameters(statement, dims or (), axes, self.subset)
        distribution = statement.distribution
        subset = self.subset if self.subset and self.subset.dim in (dims or ()) else None
        observed_shape = None if observed is None else observed.value.shape
        shape = settle_shape(statement, dims, observed_shape, axes.within(subset))

        log_prob = None
        if name + STANDARDISED in self.free:
            value, log_prob = from_standard(distribution, self.free[name + STANDARDISED])
        elif observed is None:
            value = self._latent_value(statement, shape)
        elif self.redraw_observed:
            value = distribution.draw(shape, self.generator)
        else:
            value = observed.value
        if self.score and observed is not None and observed.missing is not None:
            log_prob = distribution.score_present(value, observed.missing)
        elif self.score and log_prob is None:
            log_prob = distribution.score(value, in_support=name in self.free)
        if log_prob is not None and subset is not None:
            log_prob = subset.weight * log_prob
        kind: Kind = "latent" if observed is None else "observed"
        units = statement.units or getattr(statement.obs, "attrs", {}).get("units")
        self.record(Site(name, kind, value, dims, units, distribution, log_prob=log_prob))
        if observed is not None and observed.missing is None:
            value = distribution.as_drawn(value)
        # A copy, so that `state += change` in the model alters neither the record nor the data.
        return value.clone()

    def _observe(self, statement: Statement, dims: tuple[str, ...] | None) -> Observed:
        kept, subset = self.context.observed, self.subset
        if subset is None or not dims or subset.dim not in dims:
            if self.fill_gaps and statement.name in kept and not kept[statement.name].computed:
                return kept[statement.name]
            kept[statement.name] = observe(
                statement, dims, self.context.axes, kept.get(statement.name)
            )
            return kept[statement.name]
        whole = kept[statement.name]
        if whole.computed:
            return observe(statement, dims, self.context.axes, whole)
        missing = whole.missing and Missing(subset.take(whole.missing.mask, dims))
        return Observed(None, subset.take(whole.value, dims), missing)

    def _latent_value(self, statement: Statement, shape: Shape) -> Tensor:
        name, distribution = statement.name, statement.distribution
        if name in self.free:
            value, log_jacobian = transforms.constrain(self.free[name], distribution.support)
            value = distribution.as_drawn(value)
            if log_jacobian is not None:
                self.log_jacobians.append(log_jacobian)
        elif name in self.values:
            value = distribution.as_drawn(self.values[name])
        elif self.fixed:
            raise ModelError(
                f"Site {name!r} is in a branch of the model that prior draws too seldom reach. "
                "Sample it before the branch, and use its value only where it matters."
            )
        else:
            return distribution.draw(shape, self.generator)
        if value.shape != shape:
            raise ModelError(
                f"Site {name!r} has shape {shape}, but was given a value of shape "
                f"{tuple(value.shape)}."
            )
        return value

    def param(
        self,
        name: str,
        initial: Value,
        constraint: Constraint,
        dims: Dims | None,
        units: str | None,
    ) -> Tensor:
        if name in self.sites and self.sites[name].kind == "param":
            return self.sites[name].value.clone()
        if name in self.free:
            value = transforms.constrain(self.free[name], constraint)[0]
        else:
            value = self.values[name] if name in self.values else as_tensor(initial)
        site = Site(name, "param", value, units=units, constraint=constraint)
        return self.record(self.labelled(site, dims, expand=True)).value.clone()

    def data(self, array: Value, dims: Dims | None) -> Tensor:
        kept, self.inputs_taken = self.context.inputs, self.inputs_taken + 1
        source, given, taken = kept.get(self.inputs_taken, (None, None, None))
        same_dims = given is dims or (isinstance(dims, str | tuple) and given == dims)
        if not (self.steady and taken and source is array and same_dims):
            taken = take_input(array, dims, self.context.axes)
            if self.steady and not isinstance(array, Tensor | list | tuple):
                kept[self.inputs_taken] = array, dims, taken
        tensor = taken.value
        if taken.gaps:
            self.context.gaps_in_data = True
            tensor = tensor.nan_to_num(float(tensor.nanmedian())) if self.fill_gaps else tensor
        tensor = tensor if self.subset is None else self.subset.take(tensor, taken.dims)
        # A copy, which the model may change. Only the method gives it room for a whole batch.
        return tensor.clone() if tensor is array else torch.clone(tensor)

    def labelled(self, site: Site, dims: Dims | None, *, expand: bool = False) -> Site:
        if dims is None:
            return site
        axes, owner = self.context.axes, f"Site {site.name!r}"
        names, value = axes.declare(dims, owner), site.value
        if expand and value.ndim == 0 and all(name in axes.known for name in names):
            value = value.expand([axes.known[name].size for name in names])
        axes.within(self.subset).require_shape(names, tuple(value.shape), owner)
        return replace(site, dims=names, value=value)

    def record(self, site: Site) -> Site:
        if site.name in self.sites:
            raise ModelError(
                f"The model uses the name {site.name!r} twice. Give each site its own name, or "
                "draw them together with dims=."
            )
        self.sites[site.name] = site
        if self.stop_after in (site.name, ANY_SITE):
            raise _Enough
        return site


CURRENT_RUN: ContextVar[Run | None] = ContextVar("run", default=None)


def current_run() -> Run:
    """The run in progress. In a model that is simply called, each statement has its own."""
    return CURRENT_RUN.get() or Run()


def require_model(model: object) -> None:
    if not callable(model):
        advice = (
            "mz.trajectory_model or mz.statistics_model makes one of it."
            if hasattr(model, "step")
            else "Pass it without calling it, and bind its arguments with functools.partial."
        )
        raise ModelError(f"A model is a function, not a {type(model).__name__}. {advice}")
