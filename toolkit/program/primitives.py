"""The statements that a model is written in."""

import torch
import xarray as xr
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from mizzle.dist.base import Distribution
from mizzle.errors import ModelError
from mizzle.execution.tensors import Value, as_tensor, is_batched
from mizzle.program.labels import Dims
from mizzle.program.run import current_run
from mizzle.program.site import Site, Statement


def sample(
    name: str,
    distribution: Distribution,
    obs: Value | None = None,
    dims: Dims | None = None,
    units: str | None = None,
) -> Tensor:
    """A random quantity: unknown, or observed to be `obs`.

    `dims` names every axis: a name, several, or a mapping from each to its size or coordinates.
    The distribution is repeated along them, independently. A DataArray as `obs` is matched to
    `dims` by label and converted to `units`. NaN in `obs` means missing.
    """
    if not isinstance(distribution, Distribution):
        from_torch = isinstance(distribution, torch.distributions.Distribution)
        kind = type(distribution).__name__
        fix = f"Use mizzle.dist.{kind}, not torch's." if from_torch else f"It was given a {kind}."
        raise ModelError(f"Site {name!r} needs a distribution from mizzle.dist. {fix}")
    return current_run().sample(Statement(name, distribution, obs, dims, units))


def param(
    name: str,
    initial: Value,
    constraint: Constraint = constraints.real,
    dims: Dims | None = None,
    units: str | None = None,
) -> Tensor:
    """A value that variational inference learns, starting from `initial`.

    `constraint` is one of `mizzle.dist.constraints`, such as `positive` or `interval(0, 1)`.
    """
    if isinstance(initial, xr.DataArray):
        dims = dims or [str(dim) for dim in initial.dims]
        initial = data(initial, dims)
    return current_run().param(name, initial, constraint, dims, units)


def factor(name: str, log_weight: Value) -> None:
    """Add the sum of `log_weight` to the log likelihood."""
    weight = as_tensor(log_weight).clone()
    current_run().record(Site(name, "factor", weight, log_prob=weight))


def deterministic(
    name: str, value: Value, dims: Dims | None = None, units: str | None = None
) -> Tensor:
    """Keep `value` in the results, for each draw."""
    if isinstance(value, xr.DataArray):
        dims = dims or [str(dim) for dim in value.dims]
        value = data(value, dims)
    run, tensor = current_run(), as_tensor(value)
    run.record(run.labelled(Site(name, "deterministic", tensor.clone(), units=units), dims))
    return value if isinstance(value, Tensor) else tensor


def data(array: Value, dims: Dims | None = None) -> Tensor:
    """`array` as a tensor of the run's dtype and device.

    A DataArray is put in the order of `dims`, and matched by label to the model's other data.
    """
    run = current_run()
    axes = run.context.axes
    owner = f"The array {getattr(array, 'name', None) or 'given to mz.data'!r}"
    names = None if dims is None else axes.declare(dims, owner)
    array = axes.labelled(array, names)
    if isinstance(array, xr.DataArray):
        names = names or tuple(map(str, array.dims))
        tensor = as_tensor(axes.align(array, names, owner))
    else:
        tensor = as_tensor(array)
        if names is not None:
            axes.require_shape(names, tuple(tensor.shape), owner)
    if not is_batched(tensor) and tensor.isnan().any():
        run.context.gaps_in_data = True
        tensor = tensor.nan_to_num(float(tensor.nanmedian())) if run.fill_gaps else tensor
    tensor = tensor if run.subset is None else run.subset.take(tensor, names)
    return tensor.clone() if tensor is array else tensor
