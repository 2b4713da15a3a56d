"""What the shipped models share in stating their options and parameters."""

import math
from numbers import Integral, Real

from mizzle import dist
from mizzle.dynamics.declarations import Parameter
from mizzle.errors import SettingsError


def log_normal(
    meaning: str, units: str, default: float, spread: float, least: float = 0.0
) -> Parameter:
    """A parameter of at least `least`, whose log has a prior `spread` about its default's."""
    prior = dist.LogNormal(math.log(default), spread)
    return Parameter(meaning, units, default, prior, (least, math.inf))


def whole_number(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    span = f"of at least {least}" if math.isinf(most) else f"from {least} to {most:,}"
    raise SettingsError(f"{name} must be a whole number {span}, not {value!r}.")


def positive_number(name: str, value: object, *, or_zero: bool = False) -> float:
    if isinstance(value, Real) and (0 < float(value) < math.inf or (or_zero and value == 0)):
        return float(value)
    raise SettingsError(f"{name} must be a positive number{' or 0' * or_zero}, not {value!r}.")
