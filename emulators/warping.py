"""One family of monotone maps of the unit interval onto itself, for inputs and for outputs.

    warp(u, bend) = log(1 + (exp(bend) - 1) u) / bend

A bend of zero changes nothing. For data scaled from [low, high], a bend of log(high / low) is the
logarithm, and a negative one is its mirror image. So no result depends on the scale or the zero
of a quantity's units, and values need not be positive.
"""

import torch
from torch import Tensor


def _nonzero(bend: Tensor) -> Tensor:
    return torch.where(bend.abs() < 1e-5, 1e-5, bend)


def _argument(unit: Tensor, bend: Tensor) -> Tensor:
    return (1 - unit) + unit * bend.exp()


def warp(unit: Tensor, bend: Tensor) -> Tensor:
    """Outside [0, 1] it sets off with the slope that it had, and never meets the pole."""
    safe, inside = _nonzero(bend), unit.clamp(0, 1)
    argument = _argument(inside, safe)
    beyond = (unit - inside) * safe.expm1() / argument
    return torch.where(bend == 0, unit, (argument.log() + beyond.asinh()) / safe)


def unwarp(warped: Tensor, bend: Tensor) -> Tensor:
    """The inverse of `warp` on [0, 1]."""
    bend = torch.where(bend == 0, 1e-17, bend)
    return (bend * warped).expm1() / bend.expm1()


def log_slope(unit: Tensor, bend: Tensor) -> Tensor:
    safe = _nonzero(bend)
    return torch.where(bend == 0, 0.0, (safe.expm1() / safe / _argument(unit, safe)).log())


def bend_derivative(unit: Tensor, bend: Tensor) -> Tensor:
    """The derivative of `warp` with respect to `bend`, inside [0, 1]."""
    bend = _nonzero(bend)
    argument = _argument(unit, bend)
    return (unit * bend.exp() / argument - argument.log() / bend) / bend


def candidate_bends(like: Tensor) -> Tensor:
    """From no bend to a logarithm over twelve decades, each way."""
    steps = torch.arange(-20, 21, dtype=like.dtype, device=like.device)
    return 3 * (steps / 6.8).sinh()


def bend_limits(unit: Tensor) -> tuple[Tensor, Tensor]:
    """The least and greatest bend of each column that keep the pole clear of the last run.

    Any closer, and the warp would put that one run in a world of its own.
    """
    gaps = (x.where(x > 0, 1.0).amin(0) for x in (1 - unit, unit))
    least, greatest = ((3 / gap).log1p().clamp(max=30) for gap in gaps)
    return -least, greatest


def evening_bends(unit: Tensor) -> Tensor:
    """For each column, the bend that spreads its distinct values most evenly."""
    grid, bends = candidate_bends(unit), []
    for column in unit[:: len(unit) // 2000 + 1].T:
        inner = column.unique()[1:-1, None]
        bends.append(grid[(log_slope(inner, grid).sum(0) - 0.5 * (grid / 3).square()).argmax()])
    return torch.stack(bends)
