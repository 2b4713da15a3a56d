"""From the user's arguments to a forecaster and its first ensemble."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from torch import Tensor

from mizzle.assimilation.forecasting import Forecaster
from mizzle.assimilation.geometry import Floats
from mizzle.assimilation.initial import Beginning
from mizzle.assimilation.method import Method
from mizzle.assimilation.noise import Colouring, Uncertainty
from mizzle.assimilation.observed import Errors, Observations, Observed, described
from mizzle.assimilation.schedule import Schedule
from mizzle.assimilation.sources import sources_of
from mizzle.assimilation.system import System
from mizzle.assimilation.timing import Clock, as_times, distinct, required_time, time_of
from mizzle.assimilation.twin import Twin, run_truth
from mizzle.dist.base import Distribution
from mizzle.dynamics.base import Dynamics, require_dynamics
from mizzle.dynamics.clock import model_times
from mizzle.dynamics.inputs import Labelled, checked_parameters
from mizzle.errors import DataError, SettingsError, listing
from mizzle.execution.random import Key
from mizzle.execution.tensors import as_tensor
from mizzle.execution.workers import Workers
from mizzle.program.tracing import MAX_RESULT_BYTES

Estimated: TypeAlias = str | Sequence[str] | Mapping[str, Distribution | None]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The arguments of `assimilate` that say what is to be done."""

    dynamics: Dynamics
    observations: Observations | Twin
    method: Method
    error: Errors = None
    initial: Labelled | None = None
    spread: Uncertainty | None = None
    spin_up: float = 0.0
    start: Any = None
    times: Any = None
    params: Mapping[str, float] | None = None
    estimate: Estimated = ()
    model_error: Uncertainty | None = None

    def __post_init__(self) -> None:
        require_dynamics(self.dynamics, "A filter")

    def forecaster(
        self, key: Key, workers: Workers, leads: int = 0
    ) -> tuple[Forecaster, Clock, xr.Variable]:
        """Also the clock, and the times of the analyses."""
        dynamics, given = self.dynamics, self.observations
        system = _system(dynamics, self._fixed(), self.estimate)
        observed = (
            given.observed(dynamics, self.error, self._stated_start())
            if isinstance(given, Twin)
            else described(given, self.error, dynamics)
        )
        clock, start, times, labels = self._timing(observed)
        if isinstance(given, Twin) and given.cycles and self._stated_start() is None:
            start = 0.0
        sources = sources_of(observed, system, clock, key.child("withhold"))
        remembered = self.method.lag + leads + 3
        schedule = Schedule(sources, start, times, dynamics.dt, remembered, fresh=self._is_fresh())
        noise = self.model_error
        model_error = None if noise is None else Colouring(system, noise, "model_error")
        workers = Workers() if self.method.needs_gradient else workers
        workers.share(system, *(source.instrument for source in sources))
        return Forecaster(system, schedule, model_error, key.child("noise"), workers), clock, labels

    def begin(self, forecaster: Forecaster, key: Key) -> tuple[Tensor, dict[str, Tensor]]:
        """The first members. In a twin experiment, also the truth, which is now observed."""
        system, twin, method = forecaster.system, self.observations, self.method
        beginning = Beginning(self.initial, self.spread, self.spin_up, forecaster)
        if (size := method.members * system.size * 8) > MAX_RESULT_BYTES:
            raise SettingsError(
                f"{method.members:,} members would take {size / 2**30:,.1f} GiB, and a cycle needs "
                f"several copies; the limit is {MAX_RESULT_BYTES // 2**30} GiB."
            )
        exactly = "members" in method.model_fields_set
        members = beginning.members(system, method.members, key.child("members"), exactly=exactly)
        can_spread = self.dynamics.noisy or self.model_error is not None or method.makes_spread
        if not can_spread and not (members != members[0]).any():
            raise SettingsError(
                "All the members start from one state, and an ensemble needs a spread. Give "
                "`spread`, the uncertainty of that state, or two or more members in `initial`."
            )
        if not isinstance(twin, Twin):
            return members, {}
        inherited = {} if twin.dynamics else self._fixed()
        nature = _system(twin.dynamics or self.dynamics, {**inherited, **twin.params}, ())
        truth, common = beginning.truths(nature, 2, key.child("truth")).split(1)
        if self.initial is None and self.spread is None:
            # Truth and members are drawn alike towards one more state, so they stay exchangeable.
            truth, own = common.lerp(truth, twin.uncertainty), system.state_of(members)
            centre = nature.state_of(common)
            near = {n: centre[n].lerp(own[n], twin.uncertainty) for n in own if n in centre}
            members = system.with_state(members, {**own, **near})
        return members, run_truth(forecaster, nature, truth, key.child("truth"))

    def _fixed(self) -> dict[str, float]:
        """`params`, and for the rest those of the run that left the initial ensemble."""
        noted = getattr(self.initial, "attrs", {})
        if self.initial is None or "model_time" not in noted:
            return dict(self.params or {})
        estimated = [self.estimate] if isinstance(self.estimate, str) else self.estimate
        free = [n for n in self.dynamics.parameters if n not in (*estimated, *(self.params or ()))]
        if dropped := [name for name in free if name in self.initial]:
            raise SettingsError(
                f"The initial ensemble has its own estimates of {listing(dropped)}. Name them in "
                "`estimate` to go on with those, or give values in `params`."
            )
        earlier = json.loads(noted["parameters"])
        return {name: earlier[name] for name in free if name in earlier} | dict(self.params or {})

    def _noted(self, name: str, default: float) -> float:
        return float(getattr(self.initial, "attrs", {}).get(name, default))

    def _is_fresh(self) -> bool:
        """Whether the observations at the start are new to the initial ensemble."""
        return not self._noted("analysed", 0)

    def _stated_start(self, like: xr.DataArray | None = None) -> xr.DataArray | None:
        if self.start is not None:
            start = as_times(self.start, like, self.dynamics.time_units)
        elif not isinstance(self.initial, xr.Dataset) or (own := time_of(self.initial)) is None:
            return None
        else:
            return None if own.ndim else own
        if start.ndim:
            raise SettingsError(f"start is one time, not {self.start!r}.")
        return start

    def _timing(self, observed: list[Observed]) -> tuple[Clock, float, Floats, xr.Variable]:
        stamps = [required_time(own.data, own.name) for own in observed]
        units = self.dynamics.time_units
        wanted = stamps if self.times is None else [as_times(self.times, stamps[0], units)]
        given = self._stated_start(stamps[0])
        known = [xr.DataArray(t.data[t.notnull().data], attrs=t.attrs) for t in wanted]
        if not (known := [times for times in known if times.size]):
            raise DataError("There are no times at which to analyse.")
        firsts = [times.min(keep_attrs=True) for times in known]
        clock = Clock(firsts[0], units)
        if clock.dated or " since " in clock.stated:
            first = min(firsts, key=lambda time: float(clock.numbers(time)))
            beginning = clock.numbers(first if given is None else given).ravel()
            origin = xr.DataArray(clock.labels(beginning))
            offset = model_times(origin, self.dynamics)[0]
            # With no epoch, a model's own time runs on from where its last result left it.
            if not offset and self.start is None:
                offset = self._noted("model_time", 0.0)
            clock = Clock(origin, units, offset)
        rounding = 2e-7 if any(times.dtype == np.float32 for times in known) else 1e-13
        times = distinct([clock.numbers(times) for times in known], rounding)
        start = float(times[0] if given is None else clock.numbers(given))
        if not math.isfinite(start):
            raise DataError("The start has no time.")
        at_start = np.isclose(times, start, rtol=rounding, atol=0)
        later = np.where(at_start, self._is_fresh(), times > start)
        if not later.any():
            raise DataError(
                f"The initial state is at time {clock.labels(np.array([start])).data[0]}, after "
                "the last analysis. Give another `start`."
            )
        times = times[later]
        start = float(times[0]) if at_start[later].any() else start
        return clock, start, times, clock.labels(times)


def _system(dynamics: Dynamics, params: Mapping[str, float], estimate: Estimated) -> System:
    names = [estimate] if isinstance(estimate, str) else list(estimate)
    dynamics.check_names(names, dynamics.parameters, "parameter")
    if both := [name for name in names if name in params]:
        raise SettingsError(f"These parameters are both fixed and estimated: {listing(both)}.")
    values = checked_parameters(dynamics, params)
    if several := [name for name, value in values.items() if value.ndim]:
        raise SettingsError(f"A fixed parameter has one value, but {listing(several)} has more.")
    own = estimate if isinstance(estimate, Mapping) else {}
    priors = {name: own.get(name) or dynamics.parameters[name].prior for name in names}
    if wrong := [name for name, prior in priors.items() if not isinstance(prior, Distribution)]:
        raise SettingsError(f"The prior of {listing(wrong)} must come from mizzle.dist.")
    return System(dynamics, {name: as_tensor(value) for name, value in values.items()}, priors)
