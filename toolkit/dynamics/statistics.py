"""Calibrating dynamics on time averages, for when chaos leaves no trajectory to follow."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle import dist
from mizzle.dynamics.base import Dynamics, State
from mizzle.dynamics.inputs import checked_parameters
from mizzle.dynamics.moments import Moments, Statistics
from mizzle.dynamics.record import Record
from mizzle.dynamics.sampling import Averages, Floats
from mizzle.dynamics.simulation import simulate
from mizzle.errors import DataError, ModelError, SettingsError, choices, listing
from mizzle.execution.batching import DEFAULT_MEMORY, Executor, Rows
from mizzle.execution.random import Key
from mizzle.execution.simulators import RUN, Design, as_table, label_runs
from mizzle.execution.tensors import Placement, Value, as_tensor
from mizzle.program.primitives import sample
from mizzle.program.run import current_run

MAX_STATISTICS = 512
# For one draw: its members, and the numbers in all their states.
MAX_MEMBERS, MAX_VALUES = 2**16, 2**24
# Snapshots are reduced this many at a time, or fewer where they would pass these bytes.
_CHUNK, _CHUNK_BYTES = 16, 2**15
_RECORD_CHUNK_BYTES = 2**24

logger = logging.getLogger(__name__)


def statistics_model(
    dynamics: Dynamics,
    observations: xr.Dataset,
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

    `statistics` are products such as "x", "x^2", "x*y", "x*x[site+1]" and "x*x[time+0.5]", each
    averaged over the grid; or a function from the recorded fields at one time to a dictionary of
    tensors. `spin_up` is how long the model takes to forget its start; at least twice the record's
    correlation time is used. The `unknown` parameters, or all but those in `params`, have their
    declared priors. Each draw is averaged over `duration`, by default some times the record's.
    `error` is the deviation of each field's measurement noise.
    """
    if not isinstance(dynamics, Dynamics):
        raise ModelError(f"statistics_model takes an instance of mz.Dynamics, not {dynamics!r}.")
    for name, value in {"spin_up": spin_up, "duration": duration or 1, **(error or {})}.items():
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise SettingsError(f"{name} must be a finite number from 0 up, not {value!r}.")
    fixed = {name: float(v) for name, v in checked_parameters(dynamics, params or {}).items()}
    names = _unknown(dynamics, unknown, params or {})
    record = Record.of(dynamics, observations)
    moments = Moments.parse(statistics, dynamics, list(record.fields), record.interval)
    for name in (error or {}).keys() - set(moments.fields):
        raise SettingsError(f"No statistic uses {name!r}. {choices(name, moments.fields)}")
    series = _series(moments, record)
    averages = Averages.of(series, moments.names, record.interval)

    # The simulation's noise makes the likelihood rough. This keeps that to about 1 in its log.
    default = np.isfinite(series[..., 0]).sum() * max(2, len(moments.names) / 2)
    samples = default if duration is None else duration / record.interval
    skipped = math.ceil(max(spin_up / record.interval, 2 * averages.memory) - 1e-6)
    weights, members = _window(samples, skipped, averages.resolution)
    key = Key.from_seed(seed)
    starts = _starts(dynamics, record, fixed, members, key)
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
    runs = _Runs(dynamics, moments, starts, times.tolist(), weights, dict(error or {}), key)
    inflation, labels = averages.inflation(len(names)), {"statistic": moments.names}
    return StatisticsModel(
        xr.DataArray(averages.mean, labels, name="averages"),
        inflation * averages.covariance,
        inflation * averages.spectrum * float(weights @ weights) / members,
        {name: dynamics.parameters[name].prior for name in names},
        fixed,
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
    _fixed: Mapping[str, float]
    _runs: "_Runs"

    def __call__(self) -> None:
        current_run().context.costly = True
        params = self._runs.dynamics.sample_parameters(*self.priors)
        averages = self._runs.averages({**self._fixed, **params}, self._runs.key.seed)
        root = np.linalg.cholesky(self.observed_covariance + self.simulated_covariance)
        sample("averages", dist.MultivariateNormal(averages, scale_tril=root), self.observed)

    def run(
        self,
        design: Design,
        *,
        device: str | torch.device = "cpu",
        dtype: str | torch.dtype = "float64",
    ) -> xr.Dataset:
        """`averages` along `run` and `statistic`, for each row of `design`; NaN if it blew up."""
        table, runs, placement = as_table(design), self._runs, Placement.parse(dtype, device)
        checked, count = checked_parameters(runs.dynamics, table), table.sizes[RUN]
        generator = runs.key.child("design").generator(placement.device)

        def one(row: Rows) -> Rows:
            return {"averages": runs.averages({**self._fixed, **row}, generator)}

        with placement.active():
            rows = {str(name): as_tensor(checked[str(name)]) for name in table.data_vars}
            pair = {name: column[[0, -1]] for name, column in rows.items()}
            executor = Executor.plan(one, pair, placement, DEFAULT_MEMORY)
            values = executor.map(one, rows, count)["averages"].cpu().numpy()
        failed = ~np.isfinite(values).all(1)
        values[failed] = np.nan
        outputs = xr.Dataset({"averages": ((RUN, "statistic"), values)}, self.observed.coords)
        return label_runs(outputs, table, ["it blew up" if bad else "" for bad in failed])


@dataclass(frozen=True)
class _Runs:
    """Many short members stand for one long run, which makes wide calls and few in a row."""

    dynamics: Dynamics
    moments: Moments
    starts: Mapping[str, Floats]
    times: list[float]
    # For the last of the times, less the lag.
    weights: Floats
    error: Mapping[str, float]
    key: Key

    @torch.no_grad()
    def averages(self, params: Mapping[str, Value], noise: torch.Generator | int) -> Tensor:
        """For one draw. Only a few snapshots are held at a time."""
        dynamics, moments, values = self.dynamics, self.moments, self.dynamics.complete(params)
        run = zip(dynamics.states(self.starts, values, self.times, noise), self.times, strict=True)
        skipped = len(self.times) - len(self.weights) - moments.lag
        errors = np.random.default_rng([self.key.seed, 1])
        snapshots = (
            self._measured(dynamics.observe(state, values, time, moments.fields), errors)
            for state, time in itertools.islice(run, skipped, None)
        )
        members = len(next(iter(self.starts.values())))
        size = 8 * members * sum(math.prod(dynamics.shape(name)) for name in moments.fields)
        count = max(1, moments.lag, min(_CHUNK, _CHUNK_BYTES // size))
        held, total = list(itertools.islice(snapshots, moments.lag)), as_tensor(0.0)
        for weights in torch.as_tensor(self.weights, device=total.device).split(count):
            held = held[len(held) - moments.lag :] + list(itertools.islice(snapshots, len(weights)))
            block = {n: torch.stack([s[n] for s in held]).double() for n in moments.fields}
            total = total + weights @ moments.evaluate(block).mean(1)
        return as_tensor(total)

    def _measured(self, fields: State, errors: np.random.Generator) -> State:
        noisy = {
            name: fields[name] + as_tensor(errors.normal(0, deviation, fields[name].shape))
            for name, deviation in self.error.items()
        }
        return {**fields, **noisy}


def _unknown(
    dynamics: Dynamics, unknown: Sequence[str] | None, fixed: Mapping[str, float]
) -> list[str]:
    free = [name for name in dynamics.parameters if name not in fixed]
    names = free if unknown is None else [unknown] if isinstance(unknown, str) else list(unknown)
    dynamics.check_names(names, dynamics.parameters, "parameter")
    if not names or not set(names) <= set(free):
        raise SettingsError(f"`unknown` must name parameters that are not fixed: {listing(free)}.")
    return names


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


def _window(samples: float, skipped: int, resolution: float) -> tuple[Floats, int]:
    """Each member's weights in time, and how many members make up `samples`.

    The weights rise and fall as slowly as the waves that gave the covariance, so that it holds for
    them too. Sharp ends would add variance to any statistic that is a rate of change.
    """
    length = math.ceil(max(3 * skipped, 4 * resolution))
    edge = np.minimum(np.arange(length), np.arange(length)[::-1]) + 0.5
    weights = np.sin(np.pi / 2 * np.minimum(edge / resolution, 1)) ** 2
    weights /= weights.sum()
    return weights, max(1, round(samples * float(weights @ weights)))


def _starts(
    dynamics: Dynamics, record: Record, params: Mapping[str, float], members: int, key: Key
) -> dict[str, Floats]:
    """Each member's start: from all through the record where it can be, and else the model's."""
    size = sum(math.prod(dynamics.shape(name)) for name in dynamics.variables)
    if members > (most := max(1, min(MAX_MEMBERS, MAX_VALUES // size))):
        raise SettingsError(
            f"Each draw would run {members:,} members side by side, and the limit for this model "
            f"is {most:,}. Give a shorter `duration`."
        )
    generator = key.child("starts").generator(torch.device("cpu"))
    with Placement().active():
        values = dynamics.complete(params)
        made = [dynamics.initial_state(values, generator) for _ in range(members)]
        starts = {n: torch.stack([as_tensor(s[n]) for s in made]) for n in dynamics.variables}
    for name, variable in dynamics.variables.items():
        if name in record.fields:
            rows = torch.from_numpy(record.fields[name]).flatten(0, 1)
            seen = rows[np.linspace(0, len(rows) - 1, members).astype(int)]
            starts[name] = torch.where(seen.isfinite(), seen, starts[name])
        # Members that started alike would stay alike.
        jitter = torch.randn(starts[name].shape, generator=generator, dtype=torch.float64)
        starts[name] = (starts[name] * (1 + 0.01 * jitter)).clamp(*variable.bounds)
    return {name: start.numpy() for name, start in starts.items()}
