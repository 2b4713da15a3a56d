"""Writing a draw as its location plus its scale times a standard draw."""

import torch
from torch import Tensor

from mizzle.dist.base import Distribution
from mizzle.dist.constants import whiten
from mizzle.dist.continuous import Cauchy, Laplace, Normal, StudentT
from mizzle.dist.multivariate import MultivariateNormal
from mizzle.dist.positive import LogNormal
from mizzle.execution.linalg import log_diagonal


def may_be_nested(distribution: Distribution | None) -> bool:
    """Whether it has a standard form, and a scale that is a tensor, as a drawn one is."""
    if type(distribution) is MultivariateNormal:
        return True
    known = type(distribution) in (Normal, LogNormal, StudentT, Cauchy, Laplace)
    return known and distribution is not None and isinstance(distribution.given("scale"), Tensor)


def log_scale(distribution: Distribution) -> Tensor:
    """For each independent draw. It is not finite where the scale is not valid."""
    if isinstance(distribution, MultivariateNormal):
        return log_diagonal(distribution.scale_tril)
    return torch.log(distribution.scale)


def from_standard(distribution: Distribution, standard: Tensor) -> tuple[Tensor, Tensor]:
    """The value, and the log density of `standard`, which is NaN where a parameter is invalid."""
    if isinstance(distribution, MultivariateNormal):
        value = torch.einsum("...ij,...j->...i", distribution.scale_tril, standard)
        value = value + distribution.loc
        validity = 0 * (log_scale(distribution) + value.sum(-1)).detach()
        return value, Normal(0.0, 1.0).score(standard).sum(-1) + validity
    value = torch.addcmul(distribution.loc, distribution.scale, standard)
    validity = 0 * (log_scale(distribution) + value).detach()
    if isinstance(distribution, LogNormal):
        return value.exp(), Normal(0.0, 1.0).score(standard) + validity
    unit = type(distribution)(**{**distribution.parameters, "loc": 0.0, "scale": 1.0})
    return value, unit.score(standard) + validity


def to_standard(distribution: Distribution, value: Tensor) -> Tensor:
    offset = (value.log() if isinstance(distribution, LogNormal) else value) - distribution.loc
    if isinstance(distribution, MultivariateNormal):
        return whiten(distribution.scale_tril, offset)
    return torch.div(offset, distribution.scale)
