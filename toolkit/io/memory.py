"""Refusing a request that would not fit in memory."""

import os

from mizzle.errors import DataError


def default_memory() -> int:
    """A third of the machine's memory, since joining files copies them, and at most 8 GiB."""
    known = "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ())
    third = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 3 if known else 2**32
    return min(third, 8 * 2**30)


def require_room(needed: float, budget: int, what: str) -> None:
    if needed > budget:
        raise DataError(
            f"{what} would take {in_bytes(needed)} of memory, and the budget is "
            f"{in_bytes(budget)}. Name the `variables` that you need, `select` a region or a "
            f"period, read it `lazy`, or raise `memory` to {int(needed * 1.01):_}."
        )


def in_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
