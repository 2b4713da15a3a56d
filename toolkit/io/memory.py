"""Refusing a request that would not fit in memory."""

from mizzle.errors import DataError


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
