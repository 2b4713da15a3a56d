"""Trading memory for time: a function that runs again when its gradient is wanted.

`torch.utils.checkpoint` fails inside `vmap`. Here the batch is taken off first, so the second run
needs only an ordinary backward pass.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mizzle.execution.guard import transient
from mizzle.execution.tensors import PLACEMENT

_Named: TypeAlias = Mapping[str, Tensor]
_Flat: TypeAlias = Callable[..., tuple[Tensor, ...]]


def recomputed(function: Callable[..., _Named], first: _Named, *others: _Named) -> _Named:
    """`function(first, *others)`, which updates `first`, keeping none of its intermediate values.

    It must draw no random numbers, and reach differentiable values only through its arguments.
    """
    if not torch.is_grad_enabled():
        with transient():
            return function(first, *others)
    groups, placement = (first, *others), PLACEMENT.get()
    changed: list[str] = []

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(tensors)
        arguments = [{name: next(remaining) for name in group} for group in groups]
        with placement.active():
            result = function(*arguments)
        changed[:] = [name for name, value in result.items() if value is not arguments[0].get(name)]
        return tuple(result[name].clone() for name in changed)

    outputs = _apply(flat, *(value for group in groups for value in group.values()))
    return {**first, **dict(zip(changed, outputs, strict=True))}


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(function: _Flat, *tensors: Tensor) -> tuple[Tensor, ...]:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        leaves = [tensor.detach().requires_grad_(needed) for tensor, needed in wanted]
        with torch.enable_grad():
            outputs = ctx.function(*leaves)
        live = [index for index, output in enumerate(outputs) if output.requires_grad]
        if live:
            torch.autograd.backward(
                [outputs[index] for index in live],
                [slopes[index] for index in live],
                inputs=[leaf for leaf in leaves if leaf.requires_grad],
            )
        return None, *(leaf.grad for leaf in leaves)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], function: _Flat, *tensors: Tensor) -> Any:
        outputs = _apply(torch.vmap(function, in_dims[1:]), *tensors)
        return outputs, (0,) * len(outputs)


_apply: Callable[..., tuple[Tensor, ...]] = _Recomputed.apply
