"""The [trajectory] table, with which `mizzle calibrate` fits dynamics to one observed run."""

from typing import Any

import xarray as xr
from pydantic import ConfigDict, Field

import mizzle as mz
from mizzle.cli.priors import read_distribution
from mizzle.dynamics.base import Dynamics
from mizzle.program.run import Model
from mizzle.settings import Settings


class TrajectoryTable(Settings):
    model_config = ConfigDict(title="[trajectory]")

    unknown: list[str] | None = None
    # Each is a value, or a table that names a distribution.
    initial: dict[str, Any] = Field(default_factory=dict)
    error: float | dict[str, Any] | None = None

    def model(
        self, dynamics: Dynamics, observations: xr.Dataset, params: dict[str, float]
    ) -> Model:
        error = _uncertain("error", self.error) if isinstance(self.error, dict) else self.error
        return mz.trajectory_model(
            dynamics,
            observations,
            initial=_uncertain("initial", self.initial),
            unknown=self.unknown,
            params=params,
            error=error,
        )


def _uncertain(key: str, table: dict[str, Any]) -> dict[str, Any]:
    return {
        name: read_distribution(f"trajectory.{key}.{name}", value)
        if isinstance(value, dict)
        else value
        for name, value in table.items()
    }
