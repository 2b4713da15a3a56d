"""Which rows to work on, where all at once would be too many."""

import torch
from torch import Tensor

from mizzle.execution.random import Key


def in_cache(count: int, entries: int, device: torch.device) -> list[slice]:
    """Blocks of `count` items, each with arrays of `entries` numbers, that run fastest."""
    size = max(1, (2**17 if device.type == "cpu" else 2**26) // max(entries, 1))
    return [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]


def spread_rows(count: int, most: int, device: torch.device) -> Tensor:
    """All rows, or the same arbitrary `most` of them every time, on any device."""
    order = torch.randperm(count, generator=Key(0).generator(torch.device("cpu")), device="cpu")
    return order[:most].sort().values.to(device)
