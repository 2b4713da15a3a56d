"""`mz.statistics_model`: the likelihood of a record's time averages."""

import logging
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
import xarray as xr

from mizzle import dist
from mizzle.dynamics.base import Dynamics, require_dynamics
from mizzle.dynamics.inputs import checked_parameters, split_parameters
from mizzle.dynamics.simulation import simulate
from mizzle.dynamics.statistics.averaging import Runs, starting_states, window
from mizzle.dynamics.statistics.balances import Floats
from mizzle.dynamics.statistics.moments import Moments, Statistics
from mizzle.dynamics.statistics.record import Record
from mizzle.dynamics.statistics.sampling import Averages
from mizzle.errors import DataError, SettingsError, choices, listing
from mizzle.execution.random import Key
from mizzle.execution.simulators import RUN, Design, as_table, label_runs
from mizzle.execution.tensors import Placement, as_tensor
from mizzle.execution.whole_batch import on_whole_batch
from mizzle.execution.workers import Workers
from mizzle.program.primitives import sample
from mizzle.program.run import current_run
from mizzle.settings import positive_number

if TYPE_CHECKING:
    from distributed import Client

MAX_STATISTICS = 512
_RECORD_CHUNK_BYTES = 2**24

logger = logging.getLogger(__name__)


def statistics_model(
    dynamics: Dynamics,
    observations: xr.Dataset | xr.DataArray,
    statistics: Statistics,
    *,
    spin_up: float,
    unknown: Sequence[str] | None = None,
    params: Mapping[str, float] | None = None,
    duration: float | None = None,
    error: Mapping[str, float] | None = None,
    seed: int = 0,
) -> "StatisticsModel":
    """A model for `mz.infer`: the time averages of `statistics` are those of a long record.

    dynamics: the model.
    observations: the record of its fields, on its grid and evenly spaced in time, gaps aside. Any
        further dimension holds independent runs.
    statistics: products such as "x", "x^2", "x*y", "x*x[site+1]" and "x*x[time+0.5]", each averaged
        over the grid; or a function from the fields at one time to a dictionary of tensors.
    spin_up: how long the model takes to forget its start. At least twice the record's correlation
        time is used.
    unknown: the parameters to fit, with their declared priors; by default all but `params`.
    params: values for parameters that are not fitted, in place of their defaults.
    duration: how long a run each draw is averaged over; by default some times the record's length.
    error: for a field, the deviation of its measurement noise, which is added to the runs too.
    seed: fixes the runs' starts and noise.
    """
    require_dynamics(dynamics, "statistics_model")
    for name, value in {"spin_up": spin_up, "duration": duration or 1, **(error or {})}.items():
        positive_number(name, value, or_zero=True)
    names, fixed = split_parameters(dynamics, unknown, params or {})
    if not names:
        raise SettingsError("There is no parameter to fit: none is unknown, and not fixed.")
    record = Record.of(dynamics, observations)
    moments = Moments.parse(statistics, dynamics, list(record.fields), record.interval)
    for name in (error or {}).keys() - set(moments.fields):
        raise SettingsError(f"No statistic uses {name!r}. {choices(name, moments.fields)}")
    series = _series(moments, record)
    averages = Averages.of(series, moments.names, record.interval, len(names))

    # The simulation's noise makes the likelihood rough. This keeps that to about 1 in its log.
    default = averages.count * max(2, len(moments.names) / 2)
    samples = default if duration is None else duration / record.interval
    skipped = math.ceil(max(spin_up / record.interval, 2 * averages.memory) - 1e-6)
    weights, members = window(dynamics, samples, skipped, averages)
    key = Key.from_seed(seed)
    starts = starting_states(dynamics, record, fixed, members, key)
    # Refuses an unstable time step, with one that works.
    first = {name: value[0] for name, value in starts.items()}
    simulate(
        dynamics,
        record.start + record.interval * np.arange(skipped + 2),
        first,
        fixed,
        seed=0,
        variables=moments.fields[:1],
    )

    times = record.start + record.interval * np.arange(skipped + len(weights) + moments.lag)
    runs = Runs(dynamics, moments, fixed, starts, times.tolist(), weights, dict(error or {}), key)
    return StatisticsModel(
        xr.DataArray(averages.mean, {"statistic": moments.names}, name="averages"),
        averages.covariance,
        averages.covariance_of(weights) / members,
        {name: dynamics.parameters[name].prior for name in names},
        runs,
    )


@dataclass(frozen=True)
class StatisticsModel:
    """A model to fit, and a simulator to emulate."""

    observed: xr.DataArray
    # The sampling covariances of the observed averages and of one run's, with their own noise.
    observed_covariance: Floats
    simulated_covariance: Floats
    priors: Mapping[str, dist.Distribution]
    _runs: Runs

    def __call__(self) -> None:
        context = current_run().context
        context.costly = True
        params = self._runs.dynamics.sample_parameters(*self.priors)
        on_rows = partial(self._runs.averages, list(params), workers=context.workers)
        averages = on_whole_batch(on_rows, torch.stack(list(params.values())))
        root = np.linalg.cholesky(self.observed_covariance + self.simulated_covariance)
        sample("averages", dist.MultivariateNormal(averages, scale_tril=root), self.observed)

    def run(
        self,
        design: Design,
        *,
        device: str | torch.device = "cpu",
        dtype: str | torch.dtype = "float64",
        client: "Client | None" = None,
    ) -> xr.Dataset:
        """`averages` along `run` and `statistic`, for each row of `design`; NaN if it blew up."""
        table = as_table(design)
        checked = checked_parameters(self._runs.dynamics, table)
        table = table.assign({name: checked[str(name)] for name in table.data_vars})
        columns = {str(name): column.to_numpy() for name, column in table.data_vars.items()}
        if many := [name for name, column in columns.items() if column.ndim > 1]:
            raise DataError(f"The design has more than one value a run for {listing(many)}.")
        rows = np.column_stack(list(columns.values()))
        key = self._runs.key.child("design", zlib.crc32(rows.tobytes()))
        with Placement.parse(dtype, device).active():
            averages = self._runs.averages(list(columns), as_tensor(rows), Workers(client), key)
        values = averages.cpu().numpy()
        failed = ~np.isfinite(values).all(1)
        values[failed] = np.nan
        outputs = xr.Dataset({"averages": ((RUN, "statistic"), values)}, self.observed.coords)
        return label_runs(outputs, table, ["it blew up" if bad else "" for bad in failed])


def _series(moments: Moments, record: Record) -> Floats:
    """The record's statistics, with the axes run, time and statistic."""
    fields = {name: torch.from_numpy(record.fields[name]) for name in moments.fields}
    length = len(fields[moments.fields[0]]) - moments.lag
    if len(moments.names) > MAX_STATISTICS or length < 2:
        raise DataError(
            f"There are {len(moments.names):,} statistics at {max(length, 0):,} times. The limit "
            f"is {MAX_STATISTICS}, and the record must be far longer than any shift in time."
        )
    count = max(1, _RECORD_CHUNK_BYTES // sum(field[0].nbytes for field in fields.values()))
    parts = [
        moments.evaluate({n: f[first : first + count + moments.lag] for n, f in fields.items()})
        for first in range(0, length, count)
    ]
    series = torch.cat(parts).transpose(0, 1).numpy()
    gaps = ~np.isfinite(series).all(-1)
    if gaps.mean() > 0.9:
        raise DataError(
            f"At {gaps.mean():.0%} of the record's times a value that the statistics need is "
            "missing. Fill the gaps, or give a function that uses only the points that were seen."
        )
    if gaps.any():
        logger.warning("Left out %d of %d times that have missing values.", gaps.sum(), gaps.size)
    return np.where(gaps[..., None], np.nan, series)
