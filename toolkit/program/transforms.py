"""Maps between a constrained value and the unbounded coordinates that engines work in."""

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints
from torch.distributions.constraints import Constraint

from mizzle.dist.base import Shape
from mizzle.errors import ModelError

_UNBOUNDED = (constraints.real, constraints.real_vector)
_POSITIVE = (constraints.positive, constraints.nonnegative)


def constrain(free: Tensor, constraint: Constraint) -> tuple[Tensor, Tensor | None]:
    """The constrained value, and the log Jacobian (None where it is zero)."""
    # The two common cases skip torch's transform objects, which cost more than the arithmetic.
    if constraint in _UNBOUNDED:
        return free, None
    if constraint in _POSITIVE:
        return free.exp(), free
    transform = _transform(constraint)
    value = transform(free)
    return value, transform.log_abs_det_jacobian(free, value)


def unconstrain(value: Tensor, constraint: Constraint) -> Tensor:
    return _transform(constraint).inv(value)  # type: ignore[no-any-return]


def free_shape(shape: Shape, constraint: Constraint) -> Shape:
    """The shape of the coordinates: a simplex of three has two."""
    if constraint.event_dim == 0:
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
