"""One named quantity of a model, and how its shape and observations are settled."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from torch.distributions.constraints import Constraint

from mizzle.dist.base import Distribution, Shape
from mizzle.dist.missing import Missing
from mizzle.errors import DataError, ModelError
from mizzle.execution.tensors import Value, as_tensor, is_batched
from mizzle.io.units import convert, is_difference
from mizzle.program.labels import Axes, Dims, Subset

Kind = Literal["latent", "observed", "param", "factor", "deterministic"]


@dataclass
class Statement:
    """A call of `mz.sample`, as handlers see and may change it."""

    name: str
    distribution: Distribution
    obs: Value | None
    dims: Dims | None
    units: str | None


@dataclass(slots=True)
class Site:
    """What one run of a model recorded under a name."""

    name: str
    kind: Kind
    value: Tensor
    dims: tuple[str, ...] | None = None
    units: str | None = None
    distribution: Distribution | None = None
    constraint: Constraint | None = None
    log_prob: Tensor | None = None

    @property
    def support(self) -> Constraint:
        """The values that a sample site or a param can take."""
        constraint = self.constraint if self.distribution is None else self.distribution.support
        assert constraint is not None
        return constraint


@dataclass
class Observed:
    """A site's `obs` as a tensor in the site's order and units, kept from run to run."""

    source: Any
    value: Tensor
    missing: Missing | None
    # Computed from draws, as a residual is. NaN then means a failed run, not a gap in the data.
    computed: bool = False


@dataclass
class Input:
    """An array that came through `mz.data`, in the model's order."""

    value: Tensor
    dims: tuple[str, ...] | None
    gaps: bool


def take_input(array: Value, dims: Dims | None, axes: Axes) -> Input:
    owner = f"The array {getattr(array, 'name', None) or 'given to mz.data'!r}"
    names = None if dims is None else axes.declare(dims, owner)
    if isinstance(labelled := axes.labelled(array, names), xr.DataArray):
        names = names or tuple(map(str, labelled.dims))
        tensor = as_tensor(axes.align(labelled, names, owner))
    else:
        tensor = as_tensor(array)
        if names is not None:
            axes.require_shape(names, tuple(tensor.shape), owner)
    return Input(tensor, names, not is_batched(tensor) and bool(tensor.isnan().any()))


def observe(
    statement: Statement, dims: tuple[str, ...] | None, axes: Axes, before: Observed | None
) -> Observed:
    obs, owner = statement.obs, f"The data for site {statement.name!r}"
    assert obs is not None
    if before is not None and obs is before.source:
        return before
    if isinstance(labelled := axes.labelled(obs, dims), xr.DataArray):
        values = axes.align(labelled, dims or (), owner, gaps=True)
        if statement.units and labelled.attrs.get("units"):
            difference = is_difference(f"{labelled.name} {statement.name}", labelled.attrs)
            units = str(labelled.attrs["units"])
            values = convert(values, units, statement.units, owner, difference=difference)
        value = as_tensor(values)
    else:
        try:
            value = as_tensor(obs)
        except DataError as error:
            raise DataError(f"{owner} cannot be used. {error}") from None
    if is_batched(value) or _has_changed(value, before):
        return Observed(None, value, None, computed=True)
    if not isinstance(obs, Tensor) and value.isinf().any():
        raise DataError(f"{owner} holds infinite values. Use NaN for what is missing.")
    mask = value.isnan()
    return Observed(obs, value, Missing(mask) if mask.any() else None)


def _has_changed(value: Tensor, before: Observed | None) -> bool:
    if before is None or before.computed:
        return before is not None
    return not torch.equal(value.nan_to_num(math.pi), before.value.nan_to_num(math.pi))


def dims_of(statement: Statement, axes: Axes) -> tuple[str, ...] | None:
    """The site's own dims, or else those of its labelled data or parameters."""
    if statement.dims is not None:
        return axes.declare(statement.dims, f"Site {statement.name!r}")
    if isinstance(statement.obs, xr.DataArray):
        return axes.usual_order(statement.obs.dims)
    distribution = statement.distribution
    found: dict[str, None] = {}
    for array, event_dim in distribution.labelled_parameters():
        own_axes = max(event_dim - distribution.event_dim, 0)
        found |= dict.fromkeys(map(str, array.dims[: array.ndim - own_axes]))
    return tuple(found) or None


def align_parameters(
    statement: Statement, dims: tuple[str, ...], axes: Axes, subset: Subset | None
) -> Distribution:
    """The site's distribution with each DataArray parameter laid out along `dims`."""
    distribution = statement.distribution
    owner = f"A parameter of site {statement.name!r}"
    batch_dims = dims[: len(dims) - distribution.event_dim]

    def align(parameter: Any, event_dim: int) -> Any:
        if not isinstance(parameter, xr.DataArray):
            return parameter
        order = [name for name in batch_dims if name in parameter.dims]
        inner = [str(name) for name in parameter.dims if name not in batch_dims]
        if len(inner) != event_dim:
            raise DataError(f"{owner} has dimensions {parameter.dims}, but the site has {dims}.")
        _check_units(parameter, statement, owner)
        values = axes.align(parameter, order + inner, owner)
        if event_dim > 1 and not np.array_equal(values, parameter.transpose(*order, *inner)):
            raise DataError(f"{owner} is a matrix whose labels are not in the site's order.")
        absent = [axis for axis, name in enumerate(batch_dims) if name not in order]
        values = np.expand_dims(values, absent) if order else values
        return subset.take(as_tensor(values), [*batch_dims, *inner]) if subset else values

    return distribution.map_parameters(align)


def _check_units(parameter: xr.DataArray, statement: Statement, owner: str) -> None:
    """Whether to convert depends on the parameter's role, so a mismatch is left to the user."""
    ours, theirs = statement.units, parameter.attrs.get("units")
    if not ours or not theirs:
        return
    try:
        zero, one = convert(np.array([0.0, 1.0]), str(theirs), ours, owner)
    except DataError:
        return  # It is another quantity, such as a length or a rate.
    is_spread = statement.distribution.given("scale") is parameter
    if not math.isclose(one - zero, 1) or (zero and not is_spread):
        raise DataError(f"{owner} is in {theirs!r}, but the site is in {ours!r}. Convert it first.")


def settle_shape(
    statement: Statement, dims: tuple[str, ...] | None, observed: Shape | None, axes: Axes
) -> Shape:
    """The shape of a site's value. Refuses what would only fit by broadcasting."""
    distribution, owner = statement.distribution, f"Site {statement.name!r}"
    own = distribution.shape
    expands = not distribution.batch_shape or statement.dims is not None
    expands = expands or next(distribution.labelled_parameters(), None) is not None
    shape = own if observed is None else tuple(observed)
    if dims is not None:
        if observed is None:
            shape = _sizes(dims, own, axes, owner)
        axes.require_shape(dims, shape, owner)
    if own == shape or (expands and _expands_to(own, shape, distribution.event_dim)):
        return shape
    wanted = f"its data have shape {shape}" if observed is not None else f"dims gives {shape}"
    raise ModelError(
        f"{owner} has a distribution of shape {own}, but {wanted}. Give them the same shape, or "
        "name the site's axes with dims= to repeat the distribution along some of them."
    )


def _sizes(dims: tuple[str, ...], own: Shape, axes: Axes, owner: str) -> Shape:
    from_distribution = dict(zip(reversed(dims), reversed(own), strict=False))
    for name in dims:
        if name not in axes.known and name not in from_distribution:
            raise ModelError(
                f"{owner} does not say how long dimension {name!r} is. Give its size or "
                f"coordinates, as in dims={{{name!r}: 10}}."
            )
    return tuple(axes.known[n].size if n in axes.known else from_distribution[n] for n in dims)


def _expands_to(own: Shape, shape: Shape, event_dim: int) -> bool:
    pairs = enumerate(zip(reversed(own), reversed(shape), strict=False))
    return len(own) <= len(shape) and all(
        size == wanted or (size == 1 and axis >= event_dim) for axis, (size, wanted) in pairs
    )
