"""The constants of the two-layer model. The defaults are those of the middle latitudes."""

import math

from mizzle import dist
from mizzle.dynamics.base import Parameter

DAY = 86400.0


def _positive(meaning: str, units: str, default: float, spread: float, low: float = 0) -> Parameter:
    prior = dist.LogNormal(math.log(default), spread)
    return Parameter(meaning, units, default, prior, (low, math.inf))


FLOW = {
    "beta": _positive("northward gradient of the Coriolis parameter", "m-1 s-1", 1.6e-11, 0.25),
    "deformation_radius": _positive("baroclinic Rossby radius", "m", 7e5, 0.15, low=1.0),
    "thickness_ratio": _positive("depth of the upper layer over the lower's", "1", 1.0, 0.3),
    "upper_wind": Parameter("imposed wind in the upper layer", "m s-1", 15.0, dist.Normal(15, 2)),
    "lower_wind": Parameter("imposed wind in the lower layer", "m s-1", 0.0, dist.Normal(0, 2)),
    "drag": _positive("surface friction on the lower layer", "s-1", 1 / (4 * DAY), 0.5),
    "filter_rate": _positive("damping of the shortest waves", "s-1", 0.01, 1.0),
}
CLOUD = {
    "condensation": _positive("water condensed for each metre of ascent", "kg m-3", 5e-4, 0.5),
    "rain_rate": _positive("share of the cloud that rains out", "s-1", 1 / DAY, 0.5),
}

# pyqg's default ocean. Its filter acts once a step, so the rate holds for its step of two hours.
PYQG = {
    "beta": 1.5e-11,
    "deformation_radius": 15e3,
    "thickness_ratio": 0.25,
    "upper_wind": 0.025,
    "lower_wind": 0.0,
    "drag": 5.787e-7,
    "filter_rate": 23.6 / 7200,
}
