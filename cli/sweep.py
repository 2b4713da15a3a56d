"""The [sweep] table, with which `mizzle calibrate` fits each station or grid cell by itself."""

from collections.abc import Callable
from typing import Any

import xarray as xr
from pydantic import ConfigDict, StrictInt

import mizzle as mz
from mizzle.cli.observations import ObservationsTable
from mizzle.inference.engine import Method
from mizzle.program.run import Model
from mizzle.settings import Settings


class SweepTable(Settings):
    model_config = ConfigDict(title="[sweep]")

    dim: str | list[str]
    kept_draws: StrictInt = 1000

    def run(
        self,
        build: Callable[[xr.Dataset], Model],
        observations: ObservationsTable,
        method: Method,
        **options: Any,
    ) -> xr.DataTree:
        data = observations.model_copy(update={"lazy": True}).open()
        return mz.sweep(build, data, self.dim, method, kept_draws=self.kept_draws, **options)
