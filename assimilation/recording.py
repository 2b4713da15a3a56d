"""Turning cycles into a result. Small ones are dealt with many at a time."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.assimilation import verification
from mizzle.assimilation.cycling import Record
from mizzle.assimilation.forecasting import Forecaster
from mizzle.assimilation.storing import Plan, Store
from mizzle.assimilation.system import System
from mizzle.assimilation.verification import in_chunks, stacked
from mizzle.execution.random import Key
from mizzle.kalman import moments
from mizzle.scores import crps_ensemble, rank_of_truth

STAGES = ("forecast", "analysis")
_by_cycle = functools.partial(moments, dim=1)


def grid_labels(system: System) -> dict[str, xr.Variable]:
    """The axes, and any other coordinates such as a latitude at each point."""
    grid = system.dynamics.grid
    return {dim: axis.variable for dim, axis in grid.coords.items()} | grid.labels


def field_plan(system: System, time: xr.Variable, members: int, keep_members: bool) -> Plan:
    """The mean, spread and perhaps members of each field. One member stands for a single run."""
    coords = grid_labels(system)
    variables: dict[str, tuple[tuple[str, ...], Mapping[str, str]]] = {}
    for name, field in system.declared.items():
        variables[name] = (("time", *field.dims), field.attrs)
        if members > 1:
            about = {"long_name": f"spread of {field.meaning}", "units": field.units}
            variables[f"{name}_spread"] = (("time", *field.dims), about)
        if keep_members:
            variables[f"{name}_members"] = (("time", "member", *field.dims), field.attrs)
            coords["member"] = xr.Variable("member", np.arange(members))
    return Plan(xr.Dataset(coords={"time": time, **coords}), variables)


class Recorder:
    def __init__(
        self,
        forecaster: Forecaster,
        store: Store,
        truth: Mapping[str, Tensor],
        members: int,
        keep_members: bool,
        key: Key,
    ) -> None:
        """`truth` has a row for each cycle of the fields whose true values are known."""
        self.system, self.schedule = forecaster.system, forecaster.schedule
        self.store, self.truth, self.members, self.key = store, truth, members, key
        self.keep_members = keep_members
        cycles, sources = len(self.schedule), len(self.schedule.sources)
        kinds = ("spread", "rmse", "crps") if truth else ("spread",)
        self.by_field = {
            f"{stage}_{kind}": np.full((cycles, len(self.system.declared)), np.nan)
            for kind in kinds
            for stage in STAGES
        }
        self.by_source: dict[str, Any] = {
            **{name: np.zeros((cycles, sources), np.int64) for name in verification.COUNTS},
            **{name: np.full((cycles, sources), np.nan) for name in verification.INNOVATIONS},
        }
        self.field_ranks = np.zeros((len(self.system.declared), members + 1), np.int64)
        self.source_ranks = np.zeros((sources, members + 1), np.int64)
        self.inflation, self.replaced = np.full(cycles, np.nan), np.zeros(cycles, np.int64)
        self.written = self.smoothed = 0

    def saved(self) -> dict[str, Any]:
        """For a checkpoint. The tables are not copied, as only their later rows will change."""
        tables = ("by_field", "by_source", "inflation", "replaced", "written", "smoothed")
        ranks = {"field_ranks": self.field_ranks.copy(), "source_ranks": self.source_ranks.copy()}
        return {name: getattr(self, name) for name in tables} | ranks

    def add(self, records: Sequence[Record]) -> None:
        first, self.written = self.written, self.written + len(records)
        cycles, times = slice(first, self.written), self.schedule.edges[first + 1 :]
        generator = self.key.child(first).generator(records[0].forecast.device)
        ensembles = {
            stage: self._everything([getattr(record, stage) for record in records], times)
            for stage in STAGES
        }
        for stage, members in ensembles.items():
            self._score_fields(stage, members, cycles, generator)
        self.add_smoothed([record.smoothed for record in records if record.smoothed is not None])
        self.replaced[cycles] = [record.replaced for record in records]
        factors = [record.inflation for record in records]
        self.inflation[cycles] = [float(f.mean()) if isinstance(f, Tensor) else f for f in factors]
        start = 0
        for _, group in itertools.groupby(records, lambda record: record.batch.network):
            alike = list(group)
            own = {stage: e[start : start + len(alike)] for stage, e in ensembles.items()}
            self._score_observations(alike, own, first + start, generator)
            start += len(alike)

    def add_smoothed(self, ensembles: Sequence[Tensor]) -> None:
        if ensembles:
            times = self.schedule.edges[self.smoothed + 1 :]
            self.write("smoothed", ensembles, times, self.smoothed)
            self.smoothed += len(ensembles)

    def write(
        self, group: str, ensembles: Sequence[Tensor], times: Sequence[float], first: int
    ) -> None:
        self._write(group, self._everything(ensembles, times), first)

    def _everything(self, ensembles: Sequence[Tensor], times: Sequence[float]) -> Tensor:
        return stacked([*map(self.system.everything, ensembles, times)])

    def _write(self, group: str, members: Tensor, first: int) -> tuple[Tensor, Tensor]:
        mean, variance = in_chunks(_by_cycle, members)
        kept = {"": mean, "_spread": variance.sqrt()}
        for suffix, rows in (kept | {"_members": members} if self.keep_members else kept).items():
            values = rows.cpu().numpy()
            for name, span in self.system.columns.items():
                field = values[..., span].reshape((*values.shape[:-1], *self.system.shapes[name]))
                self.store.write(group, name + suffix, first, field)
        return mean, variance

    def _score_fields(
        self, stage: str, members: Tensor, cycles: slice, generator: torch.Generator
    ) -> None:
        mean, variance = self._write(stage, members, cycles.start)

        def against(members: Tensor, truth: Tensor) -> list[Tensor]:
            ranks = [rank_of_truth(members, truth, 1, generator)] if stage == "forecast" else []
            return [crps_ensemble(members, truth, 1), *ranks]

        for index, (name, span) in enumerate(self.system.columns.items()):
            scores = {"spread": variance[:, span].mean(1).sqrt()}
            if name in self.truth:
                truth = self.truth[name][cycles]
                crps, *ranks = in_chunks(against, members[..., span], truth)
                scores["rmse"] = (mean[:, span] - truth).square().mean(1).sqrt()
                scores["crps"] = crps.mean(1)
                if ranks:
                    self.field_ranks[index] += verification.histogram(ranks[0], self.members)
            for kind, score in scores.items():
                self.by_field[f"{stage}_{kind}"][cycles, index] = score.cpu().numpy()

    def _score_observations(
        self,
        records: Sequence[Record],
        ensembles: Mapping[str, Tensor],
        first: int,
        generator: torch.Generator,
    ) -> None:
        network = records[0].batch.network
        if not network.size:
            return

        def seen(members: Tensor) -> list[Tensor]:
            predicted = network.predict(self.system.unpack(members.flatten(0, 1), network.names))
            return in_chunks(_by_cycle, predicted.reshape(*members.shape[:2], -1))

        (before, _), (after, left) = (seen(ensembles[stage]) for stage in STAGES)
        tables, ranks = verification.innovation_scores(records, after - before, left, generator)
        for source, table in enumerate(tables):
            self.source_ranks[source] += verification.histogram(ranks[source], self.members)
            for name, score in table.items():
                self.by_source[name][first : first + len(records), source] = score.cpu().numpy()
