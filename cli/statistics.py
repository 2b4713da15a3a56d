"""The [statistics] table, with which a run file fits dynamics to a record's time averages."""

import xarray as xr
from pydantic import ConfigDict, Field, StrictInt

from mizzle.dynamics.base import Dynamics
from mizzle.dynamics.statistics import StatisticsModel, statistics_model
from mizzle.settings import Settings


class StatisticsTable(Settings):
    model_config = ConfigDict(title="[statistics]")

    averages: list[str]
    spin_up: float
    unknown: list[str] | None = None
    duration: float | None = None
    error: dict[str, float] = Field(default_factory=dict)
    seed: StrictInt = 0

    def model(
        self, dynamics: Dynamics, observations: xr.Dataset, params: dict[str, float]
    ) -> StatisticsModel:
        settings = self.model_dump(exclude={"averages"})
        return statistics_model(dynamics, observations, self.averages, params=params, **settings)
