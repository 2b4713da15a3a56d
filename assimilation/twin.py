"""Twin experiments: a run of the model stands for the truth, and is observed with errors."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr
from pydantic import Field, InstanceOf, SkipValidation, model_validator
from torch import Tensor

from mizzle.assimilation.forecasting import Forecaster
from mizzle.assimilation.geometry import Space
from mizzle.assimilation.noise import standard_normals
from mizzle.assimilation.observed import Errors, Observations, Observed, described
from mizzle.assimilation.system import System
from mizzle.assimilation.timing import Clock
from mizzle.dynamics.base import Dynamics
from mizzle.errors import ModelError, SettingsError
from mizzle.execution.random import Key
from mizzle.program.tracing import MAX_RESULT_BYTES
from mizzle.settings import Settings


class Twin(Settings):
    """Observations to be made up: `cycles` times, `interval` apart, of every `stride`-th column.

    The fields observed are those that `error` names, or else all the variables. Or they are made
    at the times and places where `network` has values. The truth runs with its own `params`, and
    its own `dynamics` if these are to differ from the filter's.
    """

    cycles: int | None = Field(default=None, ge=1)
    # In the model's units of time. By default one step.
    interval: float | None = Field(default=None, gt=0, lt=math.inf)
    stride: int = Field(default=1, ge=1)
    network: SkipValidation[Observations | None] = Field(default=None, exclude=True)
    # As for `Observed`. At 1 the members run free.
    withhold: float = Field(default=0.0, ge=0, le=1)
    params: dict[str, float] = Field(default_factory=dict)
    dynamics: InstanceOf[Dynamics] | None = Field(default=None, exclude=True)
    # Without an initial state: the first spread and error, as a share of those of the model's own
    # random starts. At 1 the members know nothing of the truth.
    uncertainty: float = Field(default=0.1, gt=0, le=1)

    @model_validator(mode="after")
    def _one_kind(self) -> "Twin":
        if (self.cycles is None) == (self.network is None):
            raise SettingsError("Twin takes either a number of `cycles` or a `network`.")
        return self

    def observed(
        self, dynamics: Dynamics, error: Errors, start: xr.DataArray | None
    ) -> list[Observed]:
        """The observations, before their values are known."""
        if self.network is not None:
            return [
                replace(o, data=o.data.compute()) for o in described(self.network, error, dynamics)
            ]
        interval, cycles = self.interval or dynamics.dt, self.cycles or 0
        if interval is None:
            raise SettingsError(
                f"{type(dynamics).__name__} has no dt, so Twin needs an `interval`."
            )
        size = 8 * cycles * sum(math.prod(dynamics.shape(name)) for name in dynamics.fields)
        if size > MAX_RESULT_BYTES:
            raise SettingsError(
                f"The truth of {cycles:,} cycles would take {size / 2**30:,.1f} GiB; the limit is "
                f"{MAX_RESULT_BYTES // 2**30} GiB."
            )
        names = list(error if isinstance(error, Mapping) else dynamics.variables)
        dynamics.check_names(names, dynamics.fields, "variable")
        start = xr.DataArray(0.0) if start is None else start
        clock = Clock(start, dynamics.time_units)
        time = clock.labels(clock.numbers(start) + interval * np.arange(1, cycles + 1))
        blank = xr.Dataset(coords={"time": time, **dynamics.grid.coords})
        blank = blank.thin(dict.fromkeys(Space(dynamics, None).horizontal_dims, self.stride))
        for name in names:
            field = dynamics.fields[name]
            dims = ("time", *field.dims)
            blank[name] = (dims, np.broadcast_to(0.0, [blank.sizes[d] for d in dims]), field.attrs)
        return [replace(own, withhold=self.withhold) for own in described(blank, error, dynamics)]


def run_truth(forecaster: Forecaster, system: System, start: Tensor, key: Key) -> dict[str, Tensor]:
    """Run the truth's `system` from `start`, and fill in the values of the observations.

    Returns, for each cycle, those of the filter's fields that the truth has too.
    """
    schedule, wanted = forecaster.schedule, forecaster.system
    shared = [name for name, shape in wanted.shapes.items() if system.shapes.get(name) == shape]
    needed = {
        *wanted.dynamics.variables,
        *(n for s in schedule.sources for n in s.instrument.names),
    }
    if lacking := needed - {*shared, *system.params}:
        raise ModelError(f"The truth's model lacks {min(lacking)!r}, or has it on another grid.")
    truth = replace(forecaster, system=system, model_error=None, key=key.child("noise"))
    rows = start.new_empty(len(schedule), max(span.stop for span in system.columns.values()))
    state = start
    for cycle in range(len(schedule)):
        batch = schedule.batch(cycle)
        state, predicted = truth.cycle(state, cycle, batch)
        rows[cycle : cycle + 1] = system.everything(state, schedule.edges[cycle + 1])
        pairs = zip(batch.records, batch.network.segments, strict=True)
        for source, (records, span) in zip(schedule.sources, pairs, strict=True):
            source.take(records).values.copy_(predicted[0, span])
    if not state.isfinite().all():
        raise ModelError("The truth's run blew up. mz.simulate will say why.")
    generator = key.child("errors").generator(start.device)
    for source in schedule.sources:
        values, precision, _ = source.take(slice(0, len(source.stamps) * source.per_stamp))
        values.add_(standard_normals((len(values),), generator) / precision)
        precision.masked_fill_(~values.isfinite(), 0.0)
        values.nan_to_num_(0.0, 0.0, 0.0)
    constants = [name for name in wanted.estimated if name in system.params]
    return {
        **{name: rows[:, system.columns[name]] for name in shared},
        **{name: system.params[name].expand(len(rows), 1) for name in constants},
    }
