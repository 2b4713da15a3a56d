"""The constants of the two-layer model, for the middle latitudes or for pyqg's ocean."""

from dataclasses import dataclass

from mizzle import dist
from mizzle.dynamics.base import Parameter
from mizzle.models.declaring import log_normal

_DAY = 86400.0


@dataclass(frozen=True)
class Setting:
    """Defaults that belong together, in SI units."""

    length: float
    # The grid spacing over the time step.
    grid_speed: float
    beta: float
    deformation_radius: float
    thickness_ratio: float
    shear: float
    drag: float
    # Whether the filter acts once after each step, and not throughout it.
    filters_steps: bool

    def parameters(self, dt: float) -> dict[str, Parameter]:
        spread = self.shear * 2 / 15
        filter_rate = 23.6 / dt if self.filters_steps else 0.01
        return {
            "beta": log_normal("gradient of the Coriolis parameter", "m-1 s-1", self.beta, 0.25),
            "deformation_radius": log_normal(
                "baroclinic Rossby radius", "m", self.deformation_radius, 0.15, least=1.0
            ),
            "thickness_ratio": log_normal(
                "depth of the upper layer over the lower's", "1", self.thickness_ratio, 0.3
            ),
            "upper_wind": _wind("imposed wind in the upper layer", self.shear, spread),
            "lower_wind": _wind("imposed wind in the lower layer", 0.0, spread),
            "drag": log_normal("surface friction on the lower layer", "s-1", self.drag, 0.5),
            "filter_rate": log_normal("damping of the shortest waves", "s-1", filter_rate, 1.0),
        }


def _wind(meaning: str, default: float, spread: float) -> Parameter:
    return Parameter(meaning, "m s-1", default, dist.Normal(default, spread))


SETTINGS = {
    "atmosphere": Setting(
        length=2e7,
        grid_speed=2e7 / 64 / 900,
        beta=1.6e-11,
        deformation_radius=7e5,
        thickness_ratio=1.0,
        shear=15.0,
        drag=1 / (4 * _DAY),
        filters_steps=False,
    ),
    "pyqg": Setting(
        length=1e6,
        grid_speed=1e6 / 64 / 7200,
        beta=1.5e-11,
        deformation_radius=15e3,
        thickness_ratio=0.25,
        shear=0.025,
        drag=5.787e-7,
        filters_steps=True,
    ),
}
CLOUD = {
    "condensation": log_normal("water condensed for each metre of ascent", "kg m-3", 5e-4, 0.5),
    "rain_rate": log_normal("share of the cloud that rains out", "s-1", 1 / _DAY, 0.5),
}
