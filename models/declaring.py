"""The usual form of a shipped model's parameter."""

import math

from mizzle import dist
from mizzle.dynamics.declarations import Parameter


def log_normal(
    meaning: str, units: str, default: float, spread: float, least: float = 0.0
) -> Parameter:
    """A parameter of at least `least`, whose log has a prior `spread` about its default's."""
    prior = dist.LogNormal(math.log(default), spread)
    return Parameter(meaning, units, default, prior, (least, math.inf))
