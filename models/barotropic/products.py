"""The matrix products of the Legendre transform: one for each order, however large the batch."""

from typing import Any

import torch
from torch import Tensor

from mizzle.execution.tensors import is_batched

# In bytes. Copying so small a table for each draw costs less than calling a custom function.
_CHEAP_TO_COPY = 2**15


def by_order(rows: Tensor, table: Tensor) -> Tensor:
    """`rows @ table`, for rows over (..., order, 2, k) and a constant table over (order, k, l)."""
    if table.nbytes > _CHEAP_TO_COPY and is_batched(rows):
        product: Tensor = _ByOrder.apply(rows, table)  # type: ignore[no-untyped-call]
        return product
    return _product(rows, table)


def _product(rows: Tensor, table: Tensor) -> Tensor:
    rows = rows.movedim(-3, 0)
    # Narrow products are several times slower if the rows are not contiguous.
    product = torch.bmm(rows.contiguous().flatten(1, -2), table)
    return product.view(*rows.shape[:-1], table.shape[-1]).movedim(0, -3)


class _ByOrder(torch.autograd.Function):
    """Inside `vmap`, torch's own product would copy the table for every draw."""

    @staticmethod
    def forward(rows: Tensor, table: Tensor) -> Tensor:
        return _product(rows, table).contiguous()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None]:
        return by_order(slopes[0], ctx.saved_tensors[0].mT), None

    @staticmethod
    def jvp(ctx: Any, *changes: Tensor) -> Tensor:
        return by_order(changes[0], ctx.saved_tensors[0]).contiguous()

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], rows: Tensor, table: Tensor) -> Any:
        return by_order(rows.movedim(in_dims[0], 0), table), 0
