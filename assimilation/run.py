"""A whole run: its cycles, in stretches that a checkpoint can follow, and what comes after them."""

import contextlib
import copy
import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from mizzle.assimilation import results
from mizzle.assimilation.choice import parse_method
from mizzle.assimilation.cycling import Chance, Cycle, Cycler
from mizzle.assimilation.experiment import Experiment
from mizzle.assimilation.recording import STAGES, Recorder, field_plan
from mizzle.assimilation.storing import Resumable, Store, discard_unless_saved
from mizzle.assimilation.verification import Leads
from mizzle.errors import ModelError, SettingsError
from mizzle.execution.checkpoints import Companion, Journal
from mizzle.execution.digest import digest
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress
from mizzle.execution.random import Key
from mizzle.execution.tensors import PLACEMENT
from mizzle.execution.workers import Workers

# A stretch of cycles is scored together. It ends at this many numbers, or this many cycles.
_STRETCH_NUMBERS, _STRETCH_CYCLES, _ITERATIVE_STRETCH_CYCLES = 2**18, 256, 16


class Run:
    def __init__(
        self,
        experiment: Experiment,
        threshold: float,
        leads: int,
        keep_members: bool,
        key: Key,
        workers: Workers,
    ) -> None:
        self.forecaster, self.clock, self.time = experiment.forecaster(key, workers, leads)
        self.system, self.schedule = self.forecaster.system, self.forecaster.schedule
        if leads and not self.schedule.interval:
            raise SettingsError("Leads count cycles, but there is only one analysis.")
        self.key, self.keep_members, self.model_error = key, keep_members, experiment.model_error
        self.dtype = str(PLACEMENT.get().dtype).removeprefix("torch.")
        # The analysis from which to forecast, or at first the initial ensemble.
        self.latest, self.truth = experiment.begin(self.forecaster, key)
        self.count = count = len(self.latest)
        self.method = parse_method(experiment.method, {"members": count})
        self.leads = Leads(self.forecaster, leads)
        self.future = self.schedule.edges[-1] + self.schedule.interval * np.arange(leads + 1)

        stages = (*STAGES, "smoothed") if self.method.lag else STAGES
        self.plans = dict.fromkeys(stages, field_plan(self.system, self.time, count, keep_members))
        if self.truth:
            whole = field_plan(self.system, self.time, 1, keep_members=False)
            self.plans["truth"] = replace(
                whole, variables={n: whole.variables[n] for n in self.truth}
            )
        if leads:
            later = self.clock.labels(self.future[1:])
            self.plans["outlook"] = field_plan(self.system, later, count, keep_members)
        self.cycler = Cycler.starting_from(self.latest, self.forecaster, self.method, threshold)
        for index, name in enumerate(self.system.estimated):
            earlier = getattr(experiment.initial, "data_vars", {}).get(name)
            if earlier is not None and "prior_spread" in earlier.attrs:
                self.cycler.parameter_spread[index] = float(earlier.attrs["prior_spread"])

    @property
    def about(self) -> dict[str, Any]:
        system = self.system
        fixed = {n: float(v) for n, v in system.params.items() if n not in system.estimated}
        return {
            "title": f"Assimilation into {type(system.dynamics).__name__}",
            "method": self.method.name,
            "settings": self.method.model_dump_json(),
            "parameters": json.dumps(fixed),
            "background_check": self.cycler.threshold,
            "model_error": repr(self.model_error),
            "seed": self.key.seed,
            "dtype": self.dtype,
            "device": str(PLACEMENT.get().device),
        }

    def cycle(
        self, store: Store, journal: Journal, progress: bool
    ) -> tuple[dict[str, xr.Dataset], dict[str, Any]]:
        """Run every cycle. Returns the groups that are not streamed, and how it went."""
        recorder = Recorder(
            self.forecaster,
            store,
            self.truth,
            self.count,
            self.keep_members,
            self.key.child("scores"),
        )
        kept: Resumable

        def saved() -> tuple[Any, ...]:
            return kept.saved(), recorder.saved(), self.leads.saved(), self.latest

        def restore(state: tuple[Any, ...]) -> None:
            kept.replay(state[0])
            vars(recorder).update(copy.deepcopy(state[1]))
            self.leads.scores, self.leads.waiting = state[2][0], dict(state[2][1])
            self.latest = state[3]

        with contextlib.ExitStack() as stack:
            if isinstance(path := journal.path, Path):
                stack.callback(discard_unless_saved, path)
            stack.enter_context(journal.recording(self._identity, Companion(saved, restore)))
            if isinstance(path, Path):
                recorder.store = kept = Resumable(store, self.plans, self.dtype, path)
                stack.callback(kept.close)
            end = drive(
                lambda state, key: self._stretch(state, key, recorder),
                self.cycler.first(self.latest),
                self.key.child("cycles"),
                Progress(progress, journal),
            )
        recorder.store = store
        return self._conclude(end, recorder)

    def _stretch(self, state: Cycle, key: Key, recorder: Recorder) -> Cycle:
        iterative = self.method.lag or self.method.needs_gradient
        cycles = _ITERATIVE_STRETCH_CYCLES if iterative else _STRETCH_CYCLES
        records, room, chance = [], _STRETCH_NUMBERS, Chance(key, self.latest.device, cycles)
        for _ in range(cycles):
            state, record = self.cycler.step(state, chance)
            if record is not None:
                self.latest = record.launch
                room -= record.forecast.numel() + record.predicted.numel()
                records.append(record)
                if self.leads.leads:
                    self.leads.add(state.index - 1, record)
            if state.done or room <= 0:
                break
        if records:
            recorder.add(records)
        return state

    def _identity(self) -> dict[str, Any]:
        """What tells this run from another. Two members' forecasts stand for the model."""
        batches = map(self.schedule.batch, range(len(self.schedule)))
        marks = [digest(batch.values, batch.precision, batch.withheld) for batch in batches]
        places = [source.instrument.entries for source in self.schedule.sources]
        runs = self.forecaster.through(self.latest[:2], range(min(2, len(self.schedule))))
        sizes = [part.square().sum(1) for part in itertools.chain([self.latest], *runs)]
        options = (self.leads.leads, self.keep_members, dict(self.method))
        return {
            "settings": digest(self.about | {"device": None}, options),
            "data": digest(marks, places, self.schedule.edges),
            "dynamics or initial state": torch.cat(sizes).cpu().numpy(),
        }

    def _conclude(
        self, end: Cycle, recorder: Recorder
    ) -> tuple[dict[str, xr.Dataset], dict[str, Any]]:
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
        if self.leads.leads:
            groups["leads"] = results.lead_group(self.leads, groups["observations"])
        last = results.ensemble_group(self.system, self.latest, self.time[end.index - 1])
        # What a run that starts from these members needs to know.
        for name, spread in zip(self.system.estimated, self.cycler.parameter_spread, strict=True):
            last[name].attrs["prior_spread"] = float(spread)
        groups["ensemble"] = last.assign_attrs(
            analysed=1,
            model_time=self.schedule.edges[end.index],
            parameters=self.about["parameters"],
        )
        return groups, {
            "cycles": end.index,
            "diverged": int(diverged or bool(stopped)),
            "problems": " ".join([*stopped, *problems]),
        }

    def _look_ahead(self, end: Cycle, recorder: Recorder) -> None:
        """The rest of a smoother's window, and the forecast from the last analysis."""
        if lag := self.method.lag:
            cycles = range(max(0, end.count + 1 - lag), end.count)
            quiet = replace(self.forecaster, model_error=None)
            rest = [members for members, _ in quiet.through(end.members, cycles)]
            recorder.add_smoothed([end.members, *rest] if end.count >= lag else rest)
        states = self.forecaster.free_run(self.latest, self.future.tolist(), "outlook")
        for index, members in enumerate(states):
            recorder.write("outlook", [members], [self.future[index + 1]], index)
