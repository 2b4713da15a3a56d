"""Maps between a constrained value and the unbounded coordinates that engines work in."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints
from torch.distributions.constraints import Constraint

from mizzle.dist.base import Shape, is_unbounded
from mizzle.errors import ModelError
from mizzle.execution.tensors import as_tensor

_POSITIVE = (constraints.positive, constraints.nonnegative)


class Increasing(Constraint):
    """Vectors whose entries rise, and each satisfy `each`."""

    event_dim = 1

    def __init__(self, each: Constraint) -> None:
        self.each = each
        # The map onto values with only an upper bound runs downhill.
        self.direction = -1 if isinstance(each, constraints.less_than) else 1

    def check(self, value: Tensor) -> Tensor:
        return (value.diff(dim=-1) >= 0).all(-1) & self.each.check(value).all(-1)  # type: ignore[no-any-return]


def constrain(free: Tensor, constraint: Constraint) -> tuple[Tensor, Tensor | None]:
    """The constrained value, and the log Jacobian (None where it is zero)."""
    # The common cases skip torch's transform objects, which cost more than the arithmetic.
    if is_unbounded(constraint):
        return free, None
    if constraint in _POSITIVE:
        return free.exp(), free
    if constraint.is_discrete:
        # Each whole number owns the cell around it. Outside the support the model sees the
        # nearest value, so that its indexing works, and the row scores minus infinity.
        low, high = whole_number_bounds(constraint)
        nearest = free.round()
        value = nearest.nan_to_num(0.0).clamp(min=low)
        value = value if high is None else value.clamp(max=high)
        return value, torch.log((value == nearest).to(free.dtype))
    if isinstance(constraint, Increasing):
        rising = torch.cat([free[..., :1], free[..., 1:].exp()], -1).cumsum(-1)
        value, log_jacobian = constrain(constraint.direction * rising, constraint.each)
        own = free[..., 1:].sum(-1)
        return value, own if log_jacobian is None else own + log_jacobian.sum(-1)
    if isinstance(constraint, constraints.greater_than | constraints.greater_than_eq):
        return free.exp() + constraint.lower_bound, free
    transform = _transform(constraint)
    value = transform(free)
    return value, transform.log_abs_det_jacobian(free, value)


def whole_number_bounds(constraint: Constraint) -> tuple[Any, Any]:
    """The least and greatest value of a discrete support; None if there is no greatest."""
    if constraint is constraints.boolean:
        return 0, 1
    return getattr(constraint, "lower_bound", 0), getattr(constraint, "upper_bound", None)


def unconstrain(value: Tensor, constraint: Constraint) -> Tensor:
    if constraint.is_discrete:
        return as_tensor(value)
    if isinstance(constraint, Increasing):
        rising = constraint.direction * unconstrain(value, constraint.each)
        return torch.cat([rising[..., :1], rising.diff(dim=-1).log()], -1)
    return _transform(constraint).inv(value)  # type: ignore[no-any-return]


def free_shape(shape: Shape, constraint: Constraint) -> Shape:
    """The shape of the coordinates: a simplex of three has two."""
    if constraint.event_dim == 0 or isinstance(constraint, Increasing):
        return shape  # Asking torch would import SymPy, which takes a third of a second.
    return tuple(_transform(constraint).inverse_shape(shape))


def _transform(constraint: Constraint) -> torch.distributions.Transform:
    try:
        return biject_to(constraint)  # type: ignore[no-any-return]
    except NotImplementedError:
        pass
    try:
        return torch.distributions.transform_to(constraint)  # type: ignore[no-any-return]
    except NotImplementedError:
        raise ModelError(f"There is no map from real numbers onto {constraint}.") from None
