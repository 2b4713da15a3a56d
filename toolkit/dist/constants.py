"""Doing once in a fit the work that depends on no draw, such as factorising a fixed covariance."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from mizzle.execution.linalg import solve_lower
from mizzle.execution.tensors import is_batched

T = TypeVar("T")
# By label and shapes, the latest inputs and what they gave.
Memory: TypeAlias = dict[Hashable, tuple[tuple[list[Tensor], Any], ...]]
MEMORY: ContextVar[Memory | None] = ContextVar("memory", default=None)
_KEPT = 4


def is_fixed(tensor: Tensor) -> bool:
    return not is_batched(tensor) and not tensor.requires_grad


def remembered(label: Hashable, compute: Callable[[], T], *inputs: Tensor) -> T:
    """`compute()`, which depends on `label` and `inputs` alone, or what it gave for them before."""
    memory = MEMORY.get()
    if memory is None or not all(map(is_fixed, inputs)):
        return compute()
    key = (label, *(tensor.shape for tensor in inputs))
    for known, result in memory.get(key, ()):
        if all(map(torch.equal, known, inputs)):
            return result  # type: ignore[no-any-return]
    result = compute()
    memory[key] = ((list(map(torch.clone, inputs)), result), *memory.get(key, ())[: _KEPT - 1])
    return result


def whiten(factor: Tensor, vectors: Tensor) -> Tensor:
    """`solve_lower`, for which `vmap` would copy a fixed `factor` for every draw."""
    if factor.ndim > 2 or not is_fixed(factor) or not is_batched(vectors):
        return solve_lower(factor, vectors)

    def invert() -> Tensor:
        return solve_lower(factor, torch.eye(len(factor), dtype=factor.dtype, device=factor.device))

    return vectors @ remembered("inverse", invert, factor)
