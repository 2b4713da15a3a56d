"""History matching: ruling out the parameters that cannot give what was observed."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from mizzle.emulators.designs import farthest_apart, latin_points, require_count
from mizzle.emulators.emulator import Emulator, fitted
from mizzle.emulators.implausibility import Test, tests_of
from mizzle.emulators.observed import compare, facing
from mizzle.emulators.priors import GivenPriors, Priors
from mizzle.emulators.tasks import running
from mizzle.errors import DataError, SettingsError
from mizzle.execution.digest import digest
from mizzle.execution.random import Key

_BATCH, _MOST_TRIES = 2**14, 2**21


@dataclass(frozen=True)
class _Wave:
    """Each test gives one implausibility for each point of the emulator's unit cube."""

    emulator: Emulator
    tests: tuple[Test, ...]
    cutoff: float
    tolerate: int

    def implausibility(self, unit: Tensor) -> Tensor:
        scores = torch.stack([test(unit) for test in self.tests], 1).nan_to_num(math.inf, math.inf)
        worst = scores.topk(self.tolerate + 1, 1).values[:, -1]
        failures = self.emulator.failures
        return worst if failures is None else worst.masked_fill(failures.likely(unit), math.inf)

    @cached_property
    def _strictest_first(self) -> list[Test]:
        inputs = self.emulator.inputs
        unit = inputs.unit(inputs.design[:256])
        return sorted(self.tests, key=lambda test: -int((test(unit) > self.cutoff).sum()))

    def plausible(self, unit: Tensor) -> Tensor:
        """A point that is ruled out is put to no further test."""
        strikes = torch.zeros(len(unit), dtype=torch.int64, device=unit.device)
        for test in self._strictest_first:
            rows = torch.nonzero(strikes <= self.tolerate)[:, 0]
            strikes[rows] += ~(test(unit[rows]) <= self.cutoff)
        alive = strikes <= self.tolerate
        if self.emulator.failures is not None:
            alive[alive.clone()] = ~self.emulator.failures.likely(unit[alive])
        return alive


class HistoryMatch:
    """The parameters not yet ruled out by `observations`. Add each emulator with `wave`.

    A number's implausibility is its distance from the observation, in standard deviations of the
    emulator's error, `error` and `discrepancy` together. A field has one, from its Mahalanobis
    distance. A wave rules a point out if more than `tolerate` of them pass `cutoff`, or if the
    simulator would probably fail there. `observations`, `priors`, `error`, `discrepancy` and
    `operators` are as for `Calibration`.
    """

    def __init__(
        self,
        observations: Any,
        priors: GivenPriors | None = None,
        *,
        error: Any = None,
        discrepancy: Any = None,
        operators: Mapping[str, Callable[..., Any]] | None = None,
        cutoff: float = 3.0,
        tolerate: int = 0,
    ) -> None:
        if not cutoff > 0 or not isinstance(tolerate, int) or tolerate < 0:
            raise SettingsError("cutoff must be positive, and tolerate a whole number from 0 up.")
        self._observations, self._errors = observations, (error, discrepancy)
        self._given_priors, self._operators = priors, operators or {}
        self._cutoff, self._tolerate = cutoff, tolerate
        self.waves: tuple[_Wave, ...] = ()

    def wave(self, emulator: Any) -> "HistoryMatch":
        """A new match that rules out all that this one does, and what `emulator` does."""
        inner = fitted(emulator)
        names = {output.name for output in inner.outputs}
        operators = {name: op for name, op in self._operators.items() if name in names}
        inner = facing(inner, self._observations, operators)
        if self.waves and set(inner.inputs.names) - set(self.waves[0].emulator.inputs.names):
            raise DataError("A later wave cannot have parameters that the first did not.")
        parts = compare(inner, self._observations, *self._errors)
        if any(part.learned for part in parts):
            raise SettingsError("History matching needs errors of known size, without a `factor`.")
        tests = tuple(
            test for part, value in parts.items() for test in tests_of(inner, part, value)
        )
        if len(tests) <= self._tolerate:
            raise SettingsError(
                f"tolerate={self._tolerate} would rule nothing out: there are {len(tests)} tests."
            )
        later = copy.copy(self)
        later.waves = (*self.waves, _Wave(inner, tests, self._cutoff, self._tolerate))
        return later

    @property
    def priors(self) -> Priors:
        return Priors.of(self._given_priors, self.waves[0].emulator.inputs if self.waves else None)

    def _over(
        self, points: Any, function: Callable[[dict[str, Tensor]], Tensor], how: dict[str, Any]
    ) -> NDArray[Any]:
        if not self.waves:
            raise SettingsError("There is no wave yet. Add one with match = match.wave(emulator).")
        first = self.waves[0].emulator
        table = first.inputs.read(points)

        def of_block(rows: Tensor) -> Tensor:
            with torch.no_grad():
                columns = rows.to(first.device).T
                return function(dict(zip(first.inputs.names, columns, strict=True))).cpu()

        def identify() -> dict[str, Any]:
            probe = first.inputs.design[:16]
            scores = self._largest(dict(zip(first.inputs.names, probe.T, strict=True)))
            settings = digest(function.__name__, self._cutoff, len(self.waves))
            return {"points": digest(table.values), "waves": scores.numpy(), "settings": settings}

        with running(identify, **how) as tasks:
            tasks.workers.share(self, first)
            results = tasks.gather("history matching", of_block, first.blocks(table))
        return torch.cat(results).numpy().reshape(table.frame.shape)

    def implausibility(self, points: Any, **how: Any) -> NDArray[np.float64]:
        """The largest over the waves, for each row of `points`, a table of parameters.

        `how` may have a `client`, a `checkpoint` and `progress`, as for `GaussianProcess.fit`.
        """
        return self._over(points, self._largest, how)

    def plausible(self, points: Any, **how: Any) -> NDArray[np.bool_]:
        """Whether each row of `points` is still in. It is quicker than `implausibility`."""
        return self._over(points, self._plausible, how)

    def _largest(self, values: dict[str, Tensor]) -> Tensor:
        scores = []
        for wave in self.waves:
            score = wave.implausibility(wave.emulator.inputs.unit_of(values))
            scores.append(score.masked_fill(self._beyond(wave, values), 0.0).cpu())
        return torch.stack(scores).amax(0)

    def _beyond(self, wave: _Wave, values: dict[str, Tensor]) -> Tensor:
        """Points that `wave` cannot judge, as they vary what its runs held constant or tied."""
        inputs, first = wave.emulator.inputs, self.waves[0].emulator.inputs
        held = [n in first.free_names and n not in inputs.free_names for n in inputs.names]
        if not any(held):
            return inputs.source.new_zeros(len(next(iter(values.values()))), dtype=torch.bool)
        rows = inputs.complete(inputs.unit_of(values))
        for column in np.flatnonzero(held).tolist():
            rows[:, column] = values[inputs.names[column]]
        return inputs.outside(rows)[:, held].any(1)

    def _plausible(self, values: dict[str, Tensor]) -> Tensor:
        alive = torch.ones_like(next(iter(values.values())), dtype=torch.bool)
        for wave in self.waves:
            left = {name: column[alive] for name, column in values.items()}
            kept = wave.plausible(wave.emulator.inputs.unit_of(left)) | self._beyond(wave, left)
            alive[alive.clone()] = kept.to(alive.device)
        return alive

    @torch.no_grad()
    def _search(self, priors: Priors, wanted: int, key: Key) -> tuple[Tensor, float]:
        """Quantiles of the priors that are not ruled out, and their share of those tried."""
        device = self.waves[0].emulator.device if self.waves else torch.device("cpu")
        generator, count, tried = key.generator(device), 0, 0
        found: list[Tensor] = []
        options: dict[str, Any] = {"generator": generator, "dtype": torch.float64, "device": device}
        while count < wanted and tried < max(_MOST_TRIES, 4 * wanted):
            quantiles = torch.rand(_BATCH, len(priors), **options)
            found.append(quantiles[self._plausible(priors.values(quantiles))])
            count, tried = count + len(found[-1]), tried + _BATCH
            # A few dozen are enough to spread from, if they are that rare.
            if tried >= 8 * _BATCH and 64 <= count < tried / 100:
                break
        return torch.cat(found), count / tried

    def fraction(self, *, seed: int | None = None) -> float:
        """The share of the prior that is left, to about 5% of itself, or 12% if it is tiny."""
        return self._search(self.priors, 400, Key.from_seed(seed))[1]

    @torch.no_grad()
    def _sample(self, priors: Priors, count: int, key: Key) -> Tensor:
        require_count(count, len(priors), "count")
        found = self._search(priors, count, key.child("search"))[0]
        if not len(found):
            raise DataError(
                f"All of {_MOST_TRIES:,} draws from the priors are ruled out. The simulator cannot "
                "match these observations within the errors given; is a discrepancy missing?"
            )
        if len(found) >= count:
            return found[:count]
        # Too few by chance: walk copies of them about, never leaving the space that is left.
        generator, size = key.child("walk").generator(found.device), max(count, 256)
        points = found[torch.arange(size, device=found.device) % len(found)]
        for step in range(40 + 4 * len(priors)):
            pairs = torch.randint(size, (2, size), generator=generator, device=points.device)
            nudge = torch.empty_like(points).normal_(std=1e-3, generator=generator)
            reach = 2.0 ** -(step % 4) / math.sqrt(len(priors))
            trial = points + reach * (points[pairs[0]] - points[pairs[1]] + nudge)
            kept = ((trial > 0) & (trial < 1)).all(1) & self._plausible(priors.values(trial))
            points = torch.where(kept[:, None], trial, points)
        return points[:count]

    def sample(self, count: int, *, seed: int | None = None) -> pd.DataFrame:
        """`count` draws from the priors that no wave rules out. The same `seed` repeats them."""
        priors = self.priors
        return priors.table(self._sample(priors, count, Key.from_seed(seed)))

    def design(self, runs: int, *, seed: int | None = None) -> pd.DataFrame:
        """The next wave's `runs`, spread through what is left. At first, a Latin hypercube."""
        priors, key = self.priors, Key.from_seed(seed)
        require_count(runs, len(priors))
        if not self.waves:
            return priors.table(latin_points(runs, len(priors), key))
        candidates = self._sample(priors, 5 * runs, key)
        return priors.table(candidates[farthest_apart(candidates, runs)])
