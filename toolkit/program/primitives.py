"""The statements that a model is written in."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import xarray as xr
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from mizzle.dist.base import Distribution, require_distribution
from mizzle.errors import ModelError
from mizzle.execution.tensors import Value, as_tensor
from mizzle.program.labels import Dims, check_name
from mizzle.program.run import current_run
from mizzle.program.site import Site, Statement

_Arguments = ParamSpec("_Arguments")


def sample(
    name: str,
    distribution: Distribution,
    obs: Value | None = None,
    dims: Dims | None = None,
    units: str | None = None,
) -> Tensor:
    """A random quantity called `name`, from `distribution`: unknown, or observed to be `obs`.

    `dims` names every axis: a name, several, or a mapping from each to its size or coordinates.
    The distribution is repeated along them, independently. A DataArray as `obs` is matched to
    `dims` by label and converted to `units`. NaN in `obs` means missing. Returns the value.
    """
    _check_site_name(name, "sample")
    require_distribution(distribution, f"Site {name!r}")
    return current_run().sample(Statement(name, distribution, obs, dims, units))


def param(
    name: str,
    initial: Value,
    constraint: Constraint = constraints.real,
    dims: Dims | None = None,
    units: str | None = None,
) -> Tensor:
    """A value called `name` that variational inference learns, starting from `initial`.

    `constraint` is one of `mizzle.dist.constraints`, such as `positive` or `interval(0, 1)`.
    `dims` and `units` are as for `sample`. Other methods leave the value at `initial`.
    """
    _check_site_name(name, "param")
    if isinstance(initial, Distribution):
        raise ModelError(f"Param {name!r} takes a starting value. For a prior, use mz.sample.")
    if not isinstance(constraint, Constraint):
        raise ModelError(
            f"The constraint of param {name!r} must come from dist.constraints, as "
            f"dist.constraints.positive does, and not be {constraint!r}."
        )
    initial, dims = _with_own_dims(initial, dims)
    return current_run().param(name, initial, constraint, dims, units)


def factor(name: str, log_weight: Value) -> None:
    """Add the sum of `log_weight` to the log likelihood, as a term called `name`."""
    _check_site_name(name, "factor")
    weight = as_tensor(log_weight).clone()
    current_run().record(Site(name, "factor", weight, log_prob=weight))


def deterministic(
    name: str, value: Value, dims: Dims | None = None, units: str | None = None
) -> Tensor:
    """Keep `value` in the results under `name`, for each draw, and return it.

    `dims` and `units` label it, as for `sample`.
    """
    _check_site_name(name, "deterministic")
    value, dims = _with_own_dims(value, dims)
    run, tensor = current_run(), as_tensor(value)
    run.record(run.labelled(Site(name, "deterministic", tensor.clone(), units=units), dims))
    return value if isinstance(value, Tensor) else tensor


def _without_a_name(statement: Callable[_Arguments, Tensor]) -> Callable[_Arguments, Tensor]:
    """A name in front, as the other statements have, could fail before the call even began."""

    @functools.wraps(statement)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Tensor:
        if args and isinstance(args[0], str):
            raise ModelError(
                f"mz.data takes no name, as it records nothing. Leave out {args[0]!r}, and write "
                "mz.data(array) or mz.data(array, dims='time')."
            )
        return statement(*args, **kwargs)

    return checked


@_without_a_name
def data(array: Value, dims: Dims | None = None) -> Tensor:
    """`array` as a tensor of the run's dtype and device.

    A DataArray is put in the order of `dims`, and matched by label to the model's other data.
    """
    return current_run().data(array, dims)


def _with_own_dims(value: Value, dims: Dims | None) -> tuple[Value, Dims | None]:
    if not isinstance(value, xr.DataArray):
        return value, dims
    dims = dims or [str(dim) for dim in value.dims]
    return data(value, dims), dims


def _check_site_name(name: object, statement: str) -> None:
    if not isinstance(name, str):
        raise ModelError(
            f"mz.{statement} takes the site's name first, as in mz.{statement}('x', ...), and not "
            f"a {type(name).__name__}."
        )
    check_name(name, "A site")
