"""Packing named tensors into the flat rows that engines work on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from mizzle.dist.base import Shape
from mizzle.execution.batching import Rows


@dataclass(frozen=True)
class Layout:
    shapes: Mapping[str, Shape]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def pack(self, rows: Rows, like: Tensor) -> Tensor:
        """One row for each of `like`'s, with the named tensors side by side."""
        count = len(like)
        columns = [
            rows[name].reshape(count, size)
            for name, size in zip(self.shapes, self.sizes, strict=True)
        ]
        return torch.cat(columns, 1) if columns else like.new_zeros(count, 0)

    def unpack(self, flat: Tensor) -> dict[str, Tensor]:
        # Draws innermost in memory: most sites are small, so that is the long, fast axis.
        columns = flat.T.contiguous().split(self.sizes) if self.shapes else ()
        return {
            name: column.view(*shape, len(flat)).movedim(-1, 0)
            for (name, shape), column in zip(self.shapes.items(), columns, strict=True)
        }

    def name_of(self, column: int) -> str:
        """The site that a column belongs to."""
        ends = torch.tensor(self.sizes, device="cpu").cumsum(0)
        return list(self.shapes)[int((ends <= column).sum())]


def repeated(row: Rows, count: int) -> dict[str, Tensor]:
    """`count` rows from one, with no copy."""
    return {name: value.expand(count, *value.shape[1:]) for name, value in row.items()}
