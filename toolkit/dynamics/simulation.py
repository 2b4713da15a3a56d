"""`mz.simulate`: running dynamics to a Dataset."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from mizzle.dynamics.base import Dynamics, State
from mizzle.dynamics.clock import model_times, time_axis
from mizzle.dynamics.inputs import Batch, Labelled, row
from mizzle.dynamics.marching import legs_between
from mizzle.dynamics.stability import Trial, instability, magnitudes
from mizzle.errors import ModelError, SettingsError
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.execution.tensors import PLACEMENT, Placement
from mizzle.io.storage import provenance
from mizzle.program.tracing import MAX_RESULT_BYTES

_STEPS_BETWEEN_CHECKS = 200
# In a batch, runs that end this many times larger than most are checked for instability.
_SUSPECT = 10
_RUNS_CHECKED_FIRST = 4

logger = logging.getLogger(__name__)


def simulate(
    dynamics: Dynamics,
    times: xr.DataArray | ArrayLike,
    initial: Labelled | None = None,
    params: Labelled | None = None,
    *,
    members: int | None = None,
    spin_up: float = 0.0,
    variables: Sequence[str] | None = None,
    seed: int | None = None,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float64",
    progress: bool = False,
) -> xr.Dataset:
    """Run `dynamics` and keep its `variables`, or all its fields, at each of `times`.

    `times` are dates, or numbers in the model's units. `initial` is the state `spin_up` before the
    first of them; without it the model makes one. Parameters that are not given take their
    defaults. Further dimensions of either, and `members`, make a batch of runs, in which one that
    blows up is NaN and marked in `failed`.
    """
    if not isinstance(dynamics, Dynamics):
        raise ModelError(f"simulate takes an instance of mz.Dynamics, not {dynamics!r}.")
    if not 0 <= spin_up < math.inf:
        raise SettingsError(f"spin_up is a length of time, so it cannot be {spin_up!r}.")
    names = [variables] if isinstance(variables, str) else list(variables or dynamics.fields)
    dynamics.check_names(names, dynamics.fields, "variable")
    key, placement = Key.from_seed(seed), Placement.parse(dtype, device)
    time = time_axis(times, dynamics.time_units)
    initial = dynamics.state_from(initial) if isinstance(initial, xr.Dataset) else initial
    batch = Batch.of(dynamics, initial, {} if params is None else params, members)
    _require_room(dynamics, names, batch.size * len(time), placement)

    clock = model_times(time, dynamics.time_units)
    with torch.no_grad(), placement.active():
        start = batch.initial_tensors(dynamics, key.child("initial").generator(placement.device))
        run = _Run(
            dynamics,
            _with_batch(dynamics, start, batch),
            batch.parameter_tensors(),
            [clock[0] - spin_up, *clock] if spin_up else clock,
            key.child("noise"),
        )
        fields, failed = run.record(names, len(clock), Progress(progress))
    if failed.any():
        logger.warning(
            "%d of %d runs blew up, and are NaN. See `failed`.", failed.sum(), batch.size
        )
    attrs = {
        "Conventions": "CF-1.11",
        "title": f"A run of {type(dynamics).__name__}",
        "model": type(dynamics).__name__,
        **({} if dynamics.dt is None else {"dt": dynamics.dt}),
        "spin_up": spin_up,
        "seed": key.seed,
        **provenance(),
    }
    return _labelled(dynamics, batch, time, fields, failed).assign_attrs(attrs)


@dataclass(frozen=True)
class _Run:
    dynamics: Dynamics
    start: State
    params: State
    times: list[float]
    key: Key

    def record(self, names: list[str], kept: int, progress: Progress) -> tuple[State, Tensor]:
        """The fields at the last `kept` times, and which runs failed. Refuses if they all did."""
        dynamics, placement = self.dynamics, PLACEMENT.get()
        batch = dynamics.batch_shape(self.start, self.params)
        legs = legs_between(self.times, dynamics.dt)
        dt = max((leg.dt for leg in legs), default=0.0)
        firsts = range(min(math.prod(batch), _RUNS_CHECKED_FIRST))
        if all(causes := [self._instability(self.start, index, dt) for index in firsts]):
            self._trial(dt).refuse(str(causes[0]), self.times[0])

        history = {
            name: torch.empty(len(self.times), *batch, *dynamics.shape(name), **placement.options)
            for name in names
        }
        unchecked = 0
        with progress.meter() as show:
            for index, state in enumerate(self._states()):
                now = self.times[index]
                for name, value in dynamics.observe(state, self.params, now, names).items():
                    history[name][index] = value
                unchecked += legs[index - 1].steps if index else 0
                if unchecked >= _STEPS_BETWEEN_CHECKS or index == len(legs):
                    unchecked, sizes = 0, magnitudes(dynamics, state)
                    if sizes.isnan().all():
                        self._trial(dt).refuse(f"it blew up within {now - self.times[0]:g}", now)
                    share = (now - self.times[0]) / ((self.times[-1] - self.times[0]) or 1)
                    show(Status("simulating", share, f"time {now:g}"))

        failed = self._failures(state, sizes, dt)
        for values in history.values() if failed.any() else ():
            values[:, failed] = math.nan
        return {name: values[-kept:] for name, values in history.items()}, failed

    def _states(self) -> Iterator[State]:
        generator = self.key.generator(PLACEMENT.get().device)
        return self.dynamics.states(self.start, self.params, self.times, generator)

    def _failures(self, end: State, sizes: Tensor, dt: float) -> Tensor:
        """An unstable run may not have overflowed yet."""
        failed = sizes.isnan().any(-1)
        rows = sizes.reshape(-1, sizes.shape[-1])
        suspects = (rows > _SUSPECT * rows.nanmedian(0).values).any(1) | (len(rows) == 1)
        typical = int(rows.sum(1).nanmedian(0).indices)
        if cause := self._instability(end, typical, dt):
            if len(rows) == 1:
                self._trial(dt).refuse(cause, self.times[-1])
            suspects = ~failed
        for index in suspects.nonzero()[:, 0].tolist() if len(rows) > 1 else ():
            failed[index] = self._instability(end, index, dt) is not None
        if failed.all():
            self._trial(dt).refuse(str(cause), self.times[-1])
        return failed

    def _instability(self, state: State, index: int, dt: float) -> str | None:
        one = replace(self, start=state)._one(index)
        return instability(self.dynamics, one.start, one.params, dt)

    def _one(self, index: int) -> "_Run":
        if not self.dynamics.batch_shape(self.start, self.params):
            return self
        start = {name: value[index] for name, value in self.start.items()}
        return replace(self, start=start, params=row(self.params, index))

    def _trial(self, dt: float) -> Trial:
        one, generator = self._one(0), self.key.generator(PLACEMENT.get().device)
        first, last = self.times[0], self.times[-1]
        return Trial(self.dynamics, one.start, one.params, first, last, dt, generator)


def _with_batch(dynamics: Dynamics, state: State, batch: Batch) -> State:
    if not batch.labels.dims:
        return state
    return {n: value.expand(batch.size, *dynamics.shape(n)) for n, value in state.items()}


def _require_room(dynamics: Dynamics, names: list[str], states: int, placement: Placement) -> None:
    size = states * sum(math.prod(dynamics.shape(n)) for n in names) * placement.dtype.itemsize
    if size > MAX_RESULT_BYTES:
        raise SettingsError(
            f"This run would keep {size / 2**30:,.1f} GiB; the limit is "
            f"{MAX_RESULT_BYTES // 2**30} GiB. Ask for fewer times, members or `variables`."
        )


def _labelled(
    dynamics: Dynamics, batch: Batch, time: xr.DataArray, fields: State, failed: Tensor
) -> xr.Dataset:
    labels, arrays = batch.labels, {}
    for name, values in fields.items():
        declared = dynamics.fields[name]
        given = batch.initial[name].attrs if batch.initial and name in batch.initial else {}
        array = values.cpu().numpy().reshape(len(time), *labels.shape, *dynamics.shape(name))
        kept = {k: given[k] for k in ("units", "long_name", "standard_name") if k in given}
        arrays[name] = xr.Variable(
            (*labels.dims, "time", *declared.dims),
            np.moveaxis(array, 0, labels.ndim),
            declared.attrs | kept,
        )
    if labels.dims:
        flags = failed.cpu().numpy().reshape(labels.shape)
        arrays["failed"] = xr.Variable(labels.dims, flags, {"long_name": "whether the run blew up"})
    coords = {"time": time.variable, **labels.coords.variables}
    coords |= {dim: axis.variable for dim, axis in dynamics.grid.coords.items()}
    for name, value in batch.params.items():
        parameter = dynamics.parameters[name]
        attrs = {"long_name": parameter.meaning, "units": parameter.units}
        label = f"{name}_parameter" if name in arrays else name
        coords[label] = xr.Variable(value.dims, value.to_numpy(), attrs)
    return xr.Dataset(arrays, coords)
