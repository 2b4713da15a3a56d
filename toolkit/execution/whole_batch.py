"""Inside a model that is written for one draw, calling a function on all the draws at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def on_whole_batch(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """`function(values)`, with the batch of any `vmap` as leading axes, and no gradient."""
    result: Tensor = _OutsideVmap.apply(values.detach(), function)  # type: ignore[no-untyped-call]
    return result


class _OutsideVmap(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """There is no gradient to prepare for."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, values: Tensor, function: Any) -> tuple[Tensor, int]:
        return on_whole_batch(function, values.movedim(in_dims[0], 0)), 0
