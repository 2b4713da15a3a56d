"""One cycle of forecast and analysis, as a pure step."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mizzle.assimilation.forecasting import Forecaster, predict
from mizzle.assimilation.method import EnsembleKalman, Method, Problem, Update
from mizzle.assimilation.quality import MOST_LENIENCY, background_check, blown_up, replaced
from mizzle.assimilation.schedule import Batch
from mizzle.execution.progress import Status
from mizzle.execution.random import Key
from mizzle.kalman import moments, random_rotations

# Small rotations are drawn many at a time, for ensembles of this many numbers between them.
_ROTATED_AT_ONCE = 2**15


@dataclass(frozen=True)
class Cycle:
    """What a filter carries into the cycle `index`."""

    index: int
    count: int
    # At the start of the method's window: for a filter, the last analysis.
    members: Tensor
    memory: Any = None
    inflation: Tensor | None = None
    # It grows while the background check rejects most observations, so that none is shut out.
    leniency: float = 1.0
    # For each variable, a size below which no member can have blown up.
    safe_sizes: tuple[float, ...] = ()
    # Why the run cannot go on.
    failure: str | None = None

    @property
    def done(self) -> bool:
        return self.index == self.count or self.failure is not None

    @property
    def status(self) -> Status:
        return Status("assimilating", self.index / self.count, f"cycle {self.index:,}")


class Chance:
    """The random numbers of a stretch of up to so many `cycles`."""

    def __init__(self, key: Key, device: torch.device, cycles: int) -> None:
        self.generator, self.cycles = key.generator(device), cycles
        self._rotations: list[Tensor] = []

    def rotation(self, members: Tensor) -> Tensor:
        if not self._rotations:
            most = _ROTATED_AT_ONCE // (len(members) * max(members.shape))
            count = max(1, min(most, self.cycles))
            self._rotations = [*random_rotations(count, self.generator, members)]
        return self._rotations.pop()


class Record(NamedTuple):
    """What one cycle did. Its members are equally likely."""

    batch: Batch
    forecast: Tensor
    predicted: Tensor
    analysis: Tensor
    # The analysis from which to forecast.
    launch: Tensor
    rejected: Tensor | None
    replaced: int
    inflation: Tensor | float
    # The start of a smoother's window, once no more observations will move it.
    smoothed: Tensor | None


class Analysed(NamedTuple):
    following: Cycle
    analysis: Tensor
    launch: Tensor
    inflation: Tensor | float
    smoothed: Tensor | None


@dataclass(frozen=True)
class Cycler:
    forecaster: Forecaster
    method: Method
    setup: Any
    # Of the background check, in deviations.
    threshold: float
    # Of each estimated parameter's prior, in its unbounded form.
    parameter_spread: Tensor

    @classmethod
    def starting_from(
        cls, members: Tensor, forecaster: Forecaster, method: Method, threshold: float
    ) -> "Cycler":
        spread = moments(members[:, forecaster.system.state_size :]).variance.sqrt()
        return cls(forecaster, method, method.prepare(forecaster, members), threshold, spread)

    def first(self, members: Tensor) -> Cycle:
        return Cycle(0, len(self.forecaster.schedule), members)

    def step(self, state: Cycle, chance: Chance) -> tuple[Cycle, Record | None]:
        batch, system = self.forecaster.schedule.batch(state.index), self.forecaster.system
        problem, count = self.pose(state, batch, chance.generator), 0
        blown, safe_sizes = blown_up(system, problem.start, problem.forecast, state.safe_sizes)
        if blown is not None:
            if len(blown) - (count := int(blown.sum())) < 2:
                return replace(state, failure=f"{count} of the {len(blown)} members blew up"), None
            ensembles = (problem.start, problem.forecast, problem.predicted)
            start, forecast, predicted = replaced(ensembles, blown, problem.generator)
            start, forecast = system.bounded(start), system.bounded(forecast)
            problem = replace(problem, start=start, forecast=forecast, predicted=predicted)

        problem, rejected, leniency = self._screened(problem, state.leniency)
        if batch.withheld is not None:
            problem = replace(problem, precision=problem.precision * ~batch.withheld)
        following, analysis, launch, factors, smoothed = self.analyse(state, problem, chance)
        forecast, predicted = problem.forecast, problem.predicted
        if (chosen := self.method.equally_likely(state.memory)) is not None:
            forecast, predicted = forecast[chosen], predicted[chosen]
        if (chosen := self.method.equally_likely(following.memory)) is not None:
            launch = analysis = analysis[chosen]
        if leniency != state.leniency or safe_sizes is not state.safe_sizes:
            following = replace(following, leniency=leniency, safe_sizes=safe_sizes)
        return following, Record(
            batch, forecast, predicted, analysis, launch, rejected, count, factors, smoothed
        )

    def pose(self, state: Cycle, batch: Batch, generator: torch.Generator) -> Problem:
        forecaster, index, lag = self.forecaster, state.index, self.method.lag

        def run(members: Tensor) -> tuple[Tensor, list[Tensor]]:
            predictions = []
            for cycle in range(max(0, index + 1 - max(lag, 1)), index + 1):
                own = batch if cycle == index else forecaster.schedule.batch(cycle)
                members, predicted = forecaster.cycle(members, cycle, own)
                predictions.append(predicted)
            return members, predictions

        def observe(members: Tensor) -> tuple[Tensor, list[Tensor]]:
            """Earlier observations see the forecast at their own time, plus the increment."""
            time = forecaster.schedule.edges[index + 1]
            seen = predict(forecaster.system, members, time, batch.network)
            if batch.stops and len(members) == len(forecast):
                seen = seen + (
                    predicted - predict(forecaster.system, forecast, time, batch.network)
                )
            return members, [seen]

        # A window's model error is added once, where it starts, and is then fitted with the state.
        opening = index + 1 - max(lag, 1)
        is_new = opening > 0 or not index
        start = forecaster.disturbed(state.members, max(opening, 0)) if is_new else state.members
        forecast, (*_, predicted) = run(start)
        return Problem(
            start if lag else forecast,
            forecast,
            predicted,
            batch.values,
            batch.precision,
            batch.network,
            run if lag else observe,
            generator,
            self.setup,
        )

    def _screened(self, problem: Problem, leniency: float) -> tuple[Problem, Tensor | None, float]:
        if not problem.network.size:
            return problem, None, leniency
        failed = background_check(problem, self.threshold, leniency)
        if failed is None:
            return problem, None, 1.0
        offered = problem.precision > 0
        rejected = failed & offered
        shut_out = bool(2 * rejected.sum() > offered.sum())
        problem = replace(
            problem,
            predicted=problem.predicted.nan_to_num(0.0, 0.0, 0.0),
            precision=problem.precision * ~failed,
        )
        return problem, rejected, min(2 * leniency, MOST_LENIENCY) if shut_out else 1.0

    def analyse(self, state: Cycle, problem: Problem, chance: Chance) -> Analysed:
        method, system, index = self.method, self.forecaster.system, state.index
        informed = bool(problem.network.size) and bool(problem.precision.any())
        analysis, start, memory = (
            method.analyse(problem, state.memory)
            if informed or method.revisits
            else Update(problem.forecast, problem.start if method.lag else None, state.memory)
        )
        launch, carried, inflation = analysis, start, state.inflation
        factors: Tensor | float = 1.0
        if informed and isinstance(method, EnsembleKalman):
            factors, inflation = method.inflation.factors(
                problem, analysis, inflation, local=self.setup is not None
            )
            mixing = chance.rotation(analysis) if method.rotates(*analysis.shape) else None
            launch = self._inflated(analysis, factors, mixing)
            carried = None if start is None else self._inflated(start, factors, mixing)
            analysis = analysis if method.inflation.anticipates else launch
        same = analysis is launch
        launch = system.bounded(launch)
        analysis = launch if same else system.bounded(analysis)

        smoothed = None
        carried = launch if carried is None else system.bounded(carried)
        if start is not None and (leaving := index + 1 - method.lag) >= 0:
            carried, _ = self.forecaster.cycle(
                carried, leaving, self.forecaster.schedule.batch(leaving)
            )
            smoothed = system.bounded(start) if leaving else None
        following = Cycle(
            index + 1, state.count, carried, memory, inflation, state.leniency, state.safe_sizes
        )
        return Analysed(following, analysis, launch, factors, smoothed)

    def _inflated(self, members: Tensor, factors: Tensor | float, mixing: Tensor | None) -> Tensor:
        system, idle = self.forecaster.system, not isinstance(factors, Tensor) and factors == 1
        if idle and mixing is None and not system.estimated:
            return members
        mean = members.mean(0)
        if isinstance(factors, float) and not system.estimated:
            if mixing is None:
                return torch.lerp(mean, members, factors)
            return torch.addmm(mean, mixing, members - mean, alpha=factors)
        anomalies = members - mean
        if system.estimated:
            assert isinstance(self.method, EnsembleKalman)
            spread, least = anomalies[:, system.state_size :].std(0), self.method.least_spread
            room = (self.parameter_spread / spread).nan_to_num(1.0, 1.0)
            factors = torch.ones_like(mean) * factors
            # Inflation takes no parameter past its prior.
            factors[system.state_size :].clamp_(least * room, room.clamp(min=1.0))
        return (anomalies if mixing is None else mixing @ anomalies).mul_(factors).add_(mean)
