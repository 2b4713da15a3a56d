"""Distributions of vectors and matrices, with torch's names and arguments."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from mizzle.dist.base import Distribution, Shape, exactly_one
from mizzle.dist.constants import remembered, whiten
from mizzle.dist.continuous import HALF_LOG_2PI
from mizzle.dist.missing import Missing
from mizzle.dist.noise import Noise
from mizzle.errors import ModelError
from mizzle.execution.linalg import cholesky, log_diagonal
from mizzle.execution.tensors import Value, as_tensor


class MultivariateNormal(Distribution):
    """A Gaussian vector with mean `loc`. Missing entries of an observation are marginalised.

    Give one of `covariance_matrix`, its inverse `precision_matrix`, and its lower Cholesky factor
    `scale_tril`. For a long series or many stations, `CorrelatedNormal` needs no matrix.
    """

    event_dim = 1

    def __init__(
        self,
        loc: Value,
        covariance_matrix: Value | None = None,
        precision_matrix: Value | None = None,
        scale_tril: Value | None = None,
    ) -> None:
        matrices = {
            "covariance_matrix": covariance_matrix,
            "precision_matrix": precision_matrix,
            "scale_tril": scale_tril,
        }
        exactly_one("MultivariateNormal", **matrices)
        super().__init__(loc=loc, **matrices)

    @property
    def _matrix(self) -> tuple[str, Tensor]:
        return next(item for item in self.parameters.items() if item[0] != "loc")

    @property
    def event_shape(self) -> Shape:
        name, matrix = self._matrix
        if matrix.shape[-2:] != self.loc.shape[-1:] * 2:
            raise ModelError(
                f"MultivariateNormal has loc of shape {tuple(self.loc.shape)}, which does not fit "
                f"{name} of shape {tuple(matrix.shape)}."
            )
        return (matrix.shape[-1],)

    @cached_property
    def scale_tril(self) -> Tensor:
        name, matrix = self._matrix
        if name == "scale_tril":
            return matrix
        factorise = cholesky if name == "covariance_matrix" else _root_of_inverse
        return remembered(name, lambda: factorise(matrix), matrix)

    @property
    def covariance_matrix(self) -> Tensor:
        name, matrix = self._matrix
        if name == "covariance_matrix":
            return matrix
        return remembered("square", lambda: self.scale_tril @ self.scale_tril.mT, self.scale_tril)

    def parameter_checks(self) -> Iterator[tuple[str, Tensor]]:
        name, matrix = self._matrix
        check = _is_lower if name == "scale_tril" else _is_symmetric
        shaped = remembered(check.__name__, lambda: check(matrix.detach()), matrix)
        yield name, shaped & (self.scale_tril.diagonal(0, -2, -1) > 0).all(-1)

    def _draw(self, noise: Noise) -> Tensor:
        return torch.einsum("...ij,...j->...i", self.scale_tril, noise.normal()).add(self.loc)

    def _log_prob(self, value: Tensor) -> Tensor:
        standard = whiten(self.scale_tril, value - self.loc)
        log_normaliser = log_diagonal(self.scale_tril) + value.shape[-1] * HALF_LOG_2PI
        return -0.5 * standard.square().sum(-1) - log_normaliser

    def score_present(self, value: Tensor, missing: Missing) -> Tensor:
        return _score_around_gaps(self.around_gaps(missing.mask), value, missing.mask)

    def around_gaps(self, mask: Tensor) -> "MultivariateNormal":
        """The marginal of the entries outside `mask`, with a standard normal for each inside."""
        gaps = mask[..., None] | mask[..., None, :]
        covariance = torch.where(gaps, torch.diag_embed(mask), self.covariance_matrix)
        return MultivariateNormal(torch.where(mask, 0.0, self.loc), covariance)


def _root_of_inverse(precision: Tensor) -> Tensor:
    inverse = cholesky(precision.flip(-2, -1)).flip(-2, -1).mT
    identity = torch.eye(precision.shape[-1], dtype=precision.dtype, device=precision.device)
    return torch.linalg.solve_triangular(inverse, identity, upper=False)  # type: ignore[no-any-return]


def _is_lower(matrix: Tensor) -> Tensor:
    return (matrix.triu(1) == 0).flatten(-2).all(-1)


def _is_symmetric(matrix: Tensor) -> Tensor:
    spread = matrix.diagonal(0, -2, -1).sqrt()
    close = (matrix - matrix.mT).abs() <= 1e-4 * spread[..., None] * spread[..., None, :]
    return close.flatten(-2).all(-1)


class LowRankMultivariateNormal(Distribution):
    """A Gaussian with mean `loc` and covariance `cov_factor @ cov_factor.T + diag(cov_diag)`.

    That matrix is never formed. Missing entries of an observation are marginalised.
    """

    event_dim = 1

    def __init__(self, loc: Value, cov_factor: Value, cov_diag: Value) -> None:
        super().__init__(loc=loc, cov_factor=cov_factor, cov_diag=cov_diag)

    @property
    def event_shape(self) -> Shape:
        sizes = (self.loc.shape[-1], self.cov_factor.shape[-2], self.cov_diag.shape[-1])
        if len(set(sizes)) > 1:
            raise ModelError(f"loc, cov_factor and cov_diag must have one length, not {sizes}.")
        return sizes[:1]

    def _draw(self, noise: Noise) -> Tensor:
        factors = Noise((*noise.shape[:-1], self.cov_factor.shape[-1]), noise.generator).normal()
        shared = torch.einsum("...ij,...j->...i", self.cov_factor, factors)
        return torch.addcmul(shared + self.loc, self.cov_diag.sqrt(), noise.normal())

    def _log_prob(self, value: Tensor) -> Tensor:
        spread = self.cov_diag.sqrt()
        standard = (value - self.loc) / spread
        factor = self.cov_factor / spread[..., None]
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        inner = cholesky(factor.mT @ factor + identity)
        explained = whiten(inner, torch.einsum("...ij,...i->...j", factor, standard))
        distance: Tensor = standard.square().sum(-1) - explained.square().sum(-1)
        log_normaliser: Tensor = (spread.log() + HALF_LOG_2PI).sum(-1) + log_diagonal(inner)
        return -0.5 * distance - log_normaliser

    def score_present(self, value: Tensor, missing: Missing) -> Tensor:
        mask = missing.mask
        stand_in = LowRankMultivariateNormal(
            torch.where(mask, 0.0, self.loc),
            torch.where(mask[..., None], 0.0, self.cov_factor),
            torch.where(mask, 1.0, self.cov_diag),
        )
        return _score_around_gaps(stand_in, value, mask)


def _score_around_gaps(stand_in: Distribution, value: Tensor, mask: Tensor) -> Tensor:
    """`stand_in` has an independent standard normal in each gap; take their density back out."""
    gaps = mask.sum(-1, dtype=value.dtype)
    return stand_in.score(torch.where(mask, 0.0, value)) + gaps * HALF_LOG_2PI


class Dirichlet(Distribution):
    """Shares that sum to one, with means in proportion to the last axis of `concentration`."""

    event_dim = 1

    def __init__(self, concentration: Value) -> None:
        super().__init__(concentration=concentration)

    def _draw(self, noise: Noise) -> Tensor:
        parts = noise.gamma(self.concentration)
        return parts / parts.sum(-1, keepdim=True)


class LKJCholesky(Distribution):
    """The lower Cholesky factor of a correlation matrix with `dim` rows.

    At a `concentration` of 1 all matrices are equally likely; above it, weak correlations are more.
    """

    event_dim = 2

    def __init__(self, dim: int, concentration: Value = 1.0) -> None:
        super().__init__(concentration=concentration)
        self.dim = dim

    @cached_property
    def _torch(self) -> torch.distributions.LKJCholesky:
        # torch builds an inner Beta that validates its arguments, whatever we ask.
        torch_version = torch.distributions.LKJCholesky(self.dim, as_tensor(1.0), False)
        torch_version.concentration = self.concentration
        return torch_version

    def _draw(self, noise: Noise) -> Tensor:
        # Normalising the rows of Bartlett's factor of a Wishart matrix gives an LKJ factor.
        rows = torch.arange(
            self.dim, dtype=self.concentration.dtype, device=self.concentration.device
        )
        freedom = 2 * self.concentration[..., None] + self.dim - 1 - rows
        squares = 2 * Noise(noise.shape[:-1], noise.generator).gamma(freedom / 2)
        factor = noise.normal().tril(-1) + torch.diag_embed(squares.sqrt())
        return factor / factor.square().sum(-1, keepdim=True).sqrt()
