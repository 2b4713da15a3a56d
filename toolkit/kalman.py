"""The Kalman update in the space of the members, for many small problems at once."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mizzle.execution.linalg import log_diagonal

# Squaring the observations' weights loses their smaller ones once the largest passes this.
_WELL_CONDITIONED = {torch.float32: 1e3, torch.float64: 1e7}
_ACCURACY = {torch.float32: 1e-7, torch.float64: 1e-13}
# CUDA decomposes larger matrices one at a time.
_LARGEST_BATCHED_EIGH = 32


def largest(values: Tensor) -> float:
    """The greatest of `values`, or NaN. Inside `vmap` it is that of all the draws."""
    return float(torch.func.debug_unwrap(values).max())


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


def moments(members: Tensor, dim: int = 0) -> Moments:
    """Of the ensemble along `dim`. It is several times as fast as torch.var along an early axis."""
    mean = members.mean(dim, keepdim=True)
    squares = (members - mean).pow_(2).sum(dim)
    return Moments(mean.squeeze(dim), squares / (members.shape[dim] - 1))


def kalman_update(
    table: Tensor, anomalies: Tensor, *, shrink: bool
) -> tuple[Tensor, Tensor | None]:
    """The gain times each innovation, and with `shrink` the anomalies of the analysis.

    `anomalies` X are (problem, variable, member). `table` is (problem, observation, column): the
    observed anomalies Y, then innovations d, all over error * sqrt(members - 1). With G = I + Y'Y,
    the results are X G^-1 Y'd and X G^-1/2.
    """
    problems, observations, _ = table.shape
    _, variables, members = anomalies.shape
    on_cpu, few = table.is_cpu, 2 * observations < members
    if few and problems == 1:
        return _by_singular_values(table, anomalies, shrink)
    products = torch.bmm(table[..., :members].mT, table)
    gram, pull = products.split_with_sizes((members, table.shape[2] - members), 2)
    bound = largest(torch.linalg.vector_norm(gram, dim=(1, 2)))
    if not bound < _WELL_CONDITIONED[table.dtype]:
        if table.dtype == torch.float64:
            return _by_singular_values(table, anomalies, shrink)
        shift, shrunk = kalman_update(table.double(), anomalies.double(), shrink=shrink)
        return shift.float(), None if shrunk is None else shrunk.float()

    # Rounded up, so that few sets of coefficients serve all problems.
    bound = 2.0 ** (math.ceil(4 * math.log2(max(bound, 1e-3))) / 4)
    terms = _terms(bound, _ACCURACY[table.dtype])
    if not shrink:
        factor, _ = torch.linalg.cholesky_ex(_plus_identity(gram))
        return torch.bmm(anomalies, torch.cholesky_solve(pull, factor)), None
    if on_cpu:
        # Microseconds, as measured on one core.
        series = terms * (2 + problems * (0.06 + members**2 * (1.5e-4 + 6e-5 * variables)))
        use_series = series < problems * 0.05 * (2 * observations if few else members) ** 2
    else:
        use_series = problems > 1 and terms * variables < 20 * members
    if use_series:
        inverse, root = by_chebyshev_series(gram, anomalies, bound)
    elif on_cpu and few:
        return _by_singular_values(table, anomalies, shrink)
    elif on_cpu or problems == 1 or members <= _LARGEST_BATCHED_EIGH:
        values, vectors = torch.linalg.eigh(gram)
        scales = values.add_(1).rsqrt_().unsqueeze(1)
        transform = torch.bmm(vectors * scales, vectors.mT)
        root = torch.bmm(anomalies, transform)
        return torch.bmm(root, torch.bmm(transform, pull)), root
    else:
        transform = by_newton_schulz(gram, bound)
        root = torch.bmm(anomalies, transform)
        inverse = torch.bmm(root, transform)
    return torch.bmm(inverse, pull), root


def evidence(table: Tensor) -> Tensor:
    """Twice what the members' spread adds to each problem's log likelihood: d'Y G^-1 Y'd - ln|G|.

    `table` is as for `kalman_update`, with one innovation.
    """
    members = table.shape[-1] - 1
    products = torch.bmm(table[..., :members].mT, table)
    factor, failed = torch.linalg.cholesky_ex(_plus_identity(products[..., :members]))
    explained = torch.linalg.solve_triangular(factor, products[..., members:], upper=False)
    volume = 2 * log_diagonal(factor)
    return torch.where(failed == 0, (members - 1) * explained.square().sum((1, 2)) - volume, -1e30)


def by_chebyshev_series(gram: Tensor, vectors: Tensor, bound: float) -> tuple[Tensor, Tensor]:
    """`vectors` times (I + gram)^-1 and (I + gram)^-1/2, for eigenvalues from 0 to `bound`.

    A local analysis needs its transform's product with a few vectors only, which costs far less
    than the transform itself.
    """
    weights = _coefficients(bound, _ACCURACY[gram.dtype])
    doubled = gram * (4 / bound)
    doubled.diagonal(0, 1, 2).sub_(2)
    terms = [vectors, 0.5 * torch.bmm(vectors, doubled)]
    for _ in range(weights.shape[1] - 2):
        terms.append(torch.baddbmm(terms[-2], terms[-1], doubled, beta=-1))
    mixing = torch.as_tensor(weights, dtype=gram.dtype, device=gram.device)
    inverse, root = (mixing @ torch.stack(terms).flatten(1)).unflatten(1, vectors.shape)
    return inverse, root


def by_newton_schulz(gram: Tensor, bound: float) -> Tensor:
    """(I + gram)^-1/2 from products alone, for eigenvalues from 0 to `bound`."""
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    centre = 1 + bound / 2
    root, inverse_root, slowest = (gram + identity) / centre, identity.expand_as(gram), 1 / centre
    fastest = (1 + bound) / centre
    while max(abs(1 - slowest), abs(1 - fastest)) > _ACCURACY[gram.dtype]:
        step = torch.baddbmm(identity, inverse_root, root, beta=1.5, alpha=-0.5)
        root, inverse_root = torch.bmm(root, step), torch.bmm(step, inverse_root)
        slowest, fastest = (x * (1.5 - 0.5 * x) ** 2 for x in (slowest, fastest))
    return inverse_root / math.sqrt(centre)


def random_rotations(count: int, generator: torch.Generator, like: Tensor) -> Tensor:
    """Uniform orthogonal mixings of the rows of `like`, which keep zero means and covariances."""
    free = len(like) - 1
    draws = torch.randn(
        count, free, free, generator=generator, dtype=torch.float32, device=like.device
    )
    orthogonal, triangle = torch.linalg.qr(draws.to(like.dtype))
    basis = _centred_basis(free + 1, like.dtype, like.device)
    rotations: Tensor = basis @ (orthogonal * triangle.diagonal(0, 1, 2).sign()[:, None]) @ basis.T
    return rotations


@functools.lru_cache(maxsize=8)
def _centred_basis(members: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Orthonormal columns that each sum to zero."""
    columns = np.linalg.qr(np.ones((members, 1)), mode="complete").Q[:, 1:]
    return torch.tensor(columns, dtype=dtype, device=device)


def _by_singular_values(
    table: Tensor, anomalies: Tensor, shrink: bool
) -> tuple[Tensor, Tensor | None]:
    members = anomalies.shape[-1]
    left, values, right = torch.linalg.svd(table[..., :members], full_matrices=False)
    values, projected = values.unsqueeze(1), torch.bmm(anomalies, right.mT)
    total = 1 + values.square()
    shift = torch.bmm(projected * (values / total), torch.bmm(left.mT, table[..., members:]))
    if not shrink:
        return shift, None
    return shift, torch.baddbmm(anomalies, projected * (total.rsqrt() - 1), right)


def _plus_identity(gram: Tensor) -> Tensor:
    return gram + torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)


def _terms(bound: float, accuracy: float) -> int:
    root = math.sqrt(1 + bound)
    return max(2, math.ceil(math.log(accuracy) / math.log((root - 1) / (root + 1))))


@functools.lru_cache(maxsize=128)
def _coefficients(bound: float, accuracy: float) -> "np.typing.NDArray[np.float64]":
    def series(power: float) -> Any:
        function: Any = lambda x: (1 + bound * (x + 1) / 2) ** power  # noqa: E731
        return np.polynomial.chebyshev.chebinterpolate(function, _terms(bound, accuracy) - 1)

    return np.stack([series(-1.0), series(-0.5)])
