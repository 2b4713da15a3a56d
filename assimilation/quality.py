"""Finding observations that are grossly wrong, and members that blew up."""

import math

import torch
from torch import Tensor

from mizzle.assimilation.method import Problem
from mizzle.assimilation.noise import standard_normals
from mizzle.assimilation.system import System
from mizzle.kalman import largest, moments

# How far the check gives way when the fault seems to lie with the forecast.
MOST_LENIENCY = 10.0
_MEDIAN_OF_ABSOLUTE_NORMAL = 0.6745
_FEWEST_FOR_A_MEDIAN = 3
# A member is this many times larger than most before it counts as blown up. A bounded variable,
# such as rain, may well be large in one member alone.
_BLOWN, _BLOWN_IF_BOUNDED = 100.0, 1e6


def background_check(problem: Problem, threshold: float, leniency: float) -> Tensor | None:
    """Which observations lie over `threshold` deviations from the forecast; None if none does.

    The deviation combines the observation's error with the ensemble's spread. It is widened by
    `leniency`, or further if most observations lie far off, since then the forecast is at fault.
    One that a member cannot predict fails too.
    """
    predicted, precision = problem.predicted, problem.precision
    distances = (problem.values - problem.expected).mul_(precision).abs_()
    furthest = largest(distances)
    if furthest <= threshold and furthest < math.inf:
        return None
    surprises = distances[0] * (1 + moments(predicted * precision).variance).rsqrt()
    offered = surprises[precision > 0]
    if len(offered) >= _FEWEST_FOR_A_MEDIAN:
        typical = float(offered.nanmedian()) / _MEDIAN_OF_ABSOLUTE_NORMAL
        leniency = min(max(leniency, typical), MOST_LENIENCY)
    return ~(surprises < threshold * leniency)


def blown_up(
    system: System, start: Tensor, forecast: Tensor, safe_sizes: tuple[float, ...]
) -> tuple[Tensor | None, tuple[float, ...]]:
    """Which members of `forecast` are not finite, or dwarf the others; None if none.

    While every variable stays within its safe size there is no need to look. Those sizes are
    returned too.
    """
    for field, size in zip(system.state_of(forecast).values(), safe_sizes or (-1.0,), strict=False):
        low, high = torch.aminmax(field)
        if not (-size <= float(low) and float(high) <= size):
            break
    else:
        return None, safe_sizes
    peaks = _peaks(system, forecast)
    typical = peaks.nanmedian(1, keepdim=True).values
    before = _peaks(system, start)
    bounded = [name in system.bounds for name in system.dynamics.variables]
    limits = torch.where(
        torch.tensor(bounded, device=peaks.device)[:, None],
        _BLOWN_IF_BOUNDED * before.amax(1, keepdim=True),
        _BLOWN * torch.maximum(typical, before.median(1, keepdim=True).values),
    )
    blown = (~peaks.isfinite() | ((peaks > limits) & (limits > 0))).any(0)
    sizes = (math.sqrt(_BLOWN) * typical[:, 0]).nan_to_num(0.0, 0.0)
    return blown if blown.any() else None, tuple(sizes.tolist())


def replaced(
    ensembles: tuple[Tensor, ...], blown: Tensor, generator: torch.Generator
) -> list[Tensor]:
    """In each ensemble, the same random blends of the sound members take the place of the rest."""
    count = int(blown.sum())
    mixing = standard_normals((count, len(blown) - count), generator)
    mixing = (mixing - mixing.mean(1, keepdim=True)) / math.sqrt(mixing.shape[1] - 1)
    mixing = mixing + 1 / mixing.shape[1]
    return [members.index_put((blown,), mixing @ members[~blown]) for members in ensembles]


def _peaks(system: System, members: Tensor) -> Tensor:
    columns = (system.columns[name] for name in system.dynamics.variables)
    return torch.stack([members[:, span].abs().amax(1) for span in columns])
