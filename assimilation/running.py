"""`assimilate`: cycling a model through observations."""

import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.assimilation import results
from mizzle.assimilation.choice import parse_method
from mizzle.assimilation.cycling import Cycle, Cycler
from mizzle.assimilation.experiment import Estimated, Experiment
from mizzle.assimilation.method import Method
from mizzle.assimilation.noise import Uncertainty
from mizzle.assimilation.observed import Errors, Observations
from mizzle.assimilation.recording import STAGES, Recorder, field_plan
from mizzle.assimilation.storing import InMemory, Plan, open_lazily, opened_store
from mizzle.assimilation.timing import Clock, as_times
from mizzle.assimilation.twin import Twin
from mizzle.assimilation.verification import Leads
from mizzle.dynamics.base import Dynamics
from mizzle.dynamics.inputs import Labelled
from mizzle.dynamics.simulation import simulate
from mizzle.errors import ConvergenceWarning, ModelError, SettingsError
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress
from mizzle.execution.random import Key
from mizzle.execution.tensors import Placement
from mizzle.io.storage import PathLike, check_writable, provenance


def assimilate(
    dynamics: Dynamics,
    observations: Observations | Twin,
    method: str | Method = "letkf",
    *,
    error: Errors = None,
    initial: Labelled | xr.DataTree | None = None,
    spread: Uncertainty | None = None,
    spin_up: float = 0.0,
    start: Any = None,
    times: Any = None,
    params: Mapping[str, float] | None = None,
    estimate: Estimated = (),
    model_error: Uncertainty | None = None,
    background_check: float | None = 5.0,
    leads: int = 0,
    keep_members: bool = False,
    output: PathLike | None = None,
    attrs: Mapping[str, str] | None = None,
    seed: int | None = None,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float64",
    progress: bool = False,
    **settings: Any,
) -> xr.DataTree:
    """Alternate forecasts of `dynamics` with analyses of `observations`, of deviation `error`.

    The members begin as `initial` (an ensemble, one state, or by default the model's own random
    starts) plus noise of size `spread`, and run for `spin_up` until `start`. There is an analysis
    at each of `times`, or at each observed time. Parameters have the values in `params` or their
    defaults, unless they are among those to `estimate`. `model_error` is noise that is added before
    each forecast. An observation over `background_check` deviations from the forecast is rejected.

    `leads` also forecasts that many cycles from each analysis. With `output`, the result streams
    to that file, and is returned unread. `attrs` join its attributes. Other keywords are settings
    of the `method`, such as `members`.
    """
    if background_check is not None and not background_check > 0:
        raise SettingsError(f"background_check must be positive or None, not {background_check!r}.")
    if not isinstance(leads, int | np.integer) or leads < 0:
        raise SettingsError(f"leads is a number of cycles, so it cannot be {leads!r}.")
    if output is not None:
        check_writable(output)
    key, placement = Key.from_seed(seed), Placement.parse(dtype, device)
    experiment = Experiment(
        dynamics=dynamics,
        observations=observations,
        method=parse_method(method, settings),
        error=error,
        initial=as_dataset(initial),
        spread=spread,
        spin_up=spin_up,
        start=start,
        times=times,
        params=params,
        estimate=estimate,
        model_error=model_error,
    )
    precision = str(placement.dtype).removeprefix("torch.")
    with torch.no_grad(), placement.active():
        run = _Run(experiment, background_check or math.inf, leads, key)
        with opened_store(run.plans(keep_members), precision, output) as store:
            recorder = Recorder(
                run.forecaster, store, run.truth, run.count, keep_members, key.child("scores")
            )
            groups, outcome = run.cycle(recorder, Progress(progress))
            about = {
                "title": f"Assimilation into {type(dynamics).__name__}",
                "method": run.method.name,
                "settings": run.method.model_dump_json(serialize_as_any=True),
                "parameters": json.dumps({n: float(v) for n, v in run.fixed_parameters().items()}),
                "seed": key.seed,
                "dtype": precision,
                "device": str(placement.device),
            }
            store.finish(groups, {**about, **outcome, **provenance(), **(attrs or {})})
    if outcome["problems"]:
        warnings.warn(outcome["problems"], ConvergenceWarning, stacklevel=2)
    if isinstance(store, InMemory):
        return store.tree
    return open_lazily(output or "", dated=run.clock.dated)


def forecast(dynamics: Dynamics, result: xr.DataTree, times: Any, **options: Any) -> xr.Dataset:
    """Every member of the last analysis in `result`, with its parameters, at the later `times`.

    `options` are those of `mz.simulate`.
    """
    ensemble = result["ensemble"].to_dataset()
    clock = Clock(ensemble["time"], dynamics.time_units)
    now, later = clock.numbers(ensemble["time"]), clock.numbers(as_times(times)).ravel()
    if not later.size or not later[0] > now:
        raise SettingsError(f"The times must follow the last analysis, at {ensemble['time'].data}.")
    ensemble = ensemble.drop_vars("time")
    estimated = {name: ensemble[name] for name in dynamics.parameters if name in ensemble}
    run = simulate(
        dynamics,
        np.append(now, later),
        {name: ensemble[name] for name in dynamics.variables},
        json.loads(result.attrs["parameters"]) | estimated,
        **options,
    )
    return run.isel(time=slice(1, None)).assign_coords(time=clock.labels(later))


def as_dataset(initial: Labelled | xr.DataTree | None) -> Labelled | None:
    """Of a whole result, its last ensemble."""
    if not isinstance(initial, xr.DataTree):
        return initial
    return initial.children.get("ensemble", initial).to_dataset()


class _Run:
    def __init__(self, experiment: Experiment, threshold: float, leads: int, key: Key) -> None:
        self.forecaster, self.clock, self.time = experiment.forecaster(key, leads)
        self.system, self.key = self.forecaster.system, key
        self.latest, self.truth = experiment.begin(self.forecaster, key)
        self.count = len(self.latest)
        self.method = parse_method(experiment.method, {"members": self.count})
        self.cycler = Cycler.starting_from(self.latest, self.forecaster, self.method, threshold)
        self.leads = Leads(self.forecaster, leads) if leads else None
        schedule = self.forecaster.schedule
        if leads and not schedule.interval:
            raise SettingsError("Leads count cycles, but there is only one analysis.")
        self.future = schedule.edges[-1] + schedule.interval * np.arange(leads + 1)

    def fixed_parameters(self) -> dict[str, Tensor]:
        return {n: v for n, v in self.system.params.items() if n not in self.system.estimated}

    def plans(self, keep_members: bool) -> dict[str, Plan]:
        stages = (*STAGES, "smoothed") if self.method.lag else STAGES
        plans = dict.fromkeys(stages, field_plan(self.system, self.time, self.count, keep_members))
        if self.truth:
            whole = field_plan(self.system, self.time, 1, keep_members=False)
            plans["truth"] = replace(whole, variables={n: whole.variables[n] for n in self.truth})
        if self.leads:
            later = self.clock.labels(self.future[1:])
            plans["outlook"] = field_plan(self.system, later, self.count, keep_members)
        return plans

    def cycle(
        self, recorder: Recorder, progress: Progress
    ) -> tuple[dict[str, xr.Dataset], dict[str, Any]]:
        """Run every cycle. Returns the groups that are not streamed, and how it went."""

        def step(state: Cycle, key: Key) -> Cycle:
            following, record = self.cycler.step(state, key)
            if record is not None:
                self.latest = record.launch
                recorder.add(record)
                if self.leads:
                    self.leads.add(state.index, record)
            return following

        end = drive(step, self.cycler.first(self.latest), self.key.child("cycles"), progress)
        recorder.flush()
        stopped = []
        if end.failure is None:
            self._look_ahead(end, recorder)
        else:
            stopped = [
                f"The run stopped at time {self.time.data[end.index]}, where {end.failure}. "
                "Shorten the model's time step, or check the spread and the observations' units."
            ]
        if not end.index:
            raise ModelError(stopped[0])
        for name, rows in self.truth.items():
            field = rows.cpu().numpy().reshape((len(rows), *self.system.shapes[name]))
            recorder.store.write("truth", name, 0, field)

        groups = results.diagnostic_groups(recorder, self.time)
        diverged, problems = results.problems_of(groups, end.index)
        if self.leads:
            groups["leads"] = results.lead_group(self.leads, groups["observations"])
        last = self.time[end.index - 1]
        groups["ensemble"] = results.ensemble_group(self.system, self.latest, last)
        return groups, {
            "cycles": end.index,
            "diverged": int(diverged or bool(stopped)),
            "problems": " ".join([*stopped, *problems]),
        }

    def _look_ahead(self, end: Cycle, recorder: Recorder) -> None:
        """The rest of a smoother's window, and the forecast from the last analysis."""
        if lag := self.method.lag:
            rest = self.forecaster.through(
                end.members, range(max(0, end.count + 1 - lag), end.count)
            )
            own = [end.members] if end.count >= lag else []
            recorder.add_smoothed([*own, *(members for members, _ in rest)])
        states = self.forecaster.free_run(self.latest, self.future.tolist(), "outlook")
        for index, members in enumerate(states):
            if index:
                recorder.write("outlook", [members], [self.future[index]], index - 1)
