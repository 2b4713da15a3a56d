"""Linear algebra in which one bad matrix gives NaN and leaves the rest of its batch alone."""

import math

import torch
from torch import Tensor


def cholesky(matrix: Tensor, *, upper: bool = False) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(matrix, upper=upper)
    return torch.where(failed[..., None, None] == 0, factor, math.nan)


def solve_lower(factor: Tensor, vectors: Tensor) -> Tensor:
    """`inverse(factor) @ vector` for each vector along the last axis."""
    solution: Tensor
    if factor.ndim == 2:
        columns = vectors.reshape(-1, vectors.shape[-1]).mT
        solution = torch.linalg.solve_triangular(factor, columns, upper=False)
        return solution.mT.reshape(vectors.shape)
    solution = torch.linalg.solve_triangular(factor, vectors[..., None], upper=False)
    return solution[..., 0]


def log_diagonal(factor: Tensor) -> Tensor:
    """The log determinant of a triangular matrix."""
    return factor.diagonal(0, -2, -1).log().sum(-1)
