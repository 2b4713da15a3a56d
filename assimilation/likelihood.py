"""A filter's likelihood of the observations, as a score in a probabilistic program."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from mizzle.assimilation.choice import parse_method
from mizzle.assimilation.cycling import Chance, Cycler
from mizzle.assimilation.experiment import Experiment
from mizzle.assimilation.interface import as_dataset
from mizzle.assimilation.method import Method
from mizzle.assimilation.observed import Observations
from mizzle.assimilation.system import System
from mizzle.assimilation.twin import Twin
from mizzle.dynamics.base import Dynamics
from mizzle.errors import GradientError, SettingsError, listing
from mizzle.execution.random import Key
from mizzle.execution.tensors import PLACEMENT, Placement, Value, as_tensor
from mizzle.execution.whole_batch import on_whole_batch
from mizzle.execution.workers import Workers
from mizzle.program.primitives import factor
from mizzle.program.run import Model, current_run

# A forecast this many errors away from an observation has blown up.
_HOPELESS = 1e8
_NUMBERS_AT_ONCE = {"cpu": 2**17}
_NUMBERS_ELSEWHERE, _DRAWS_A_TASK = 2**24, 64


class FilterLikelihood:
    """The log likelihood of `observations` as a function of the parameters of `dynamics`.

    Call it with the parameters by name. It sums each cycle's log density of the observations given
    the forecast. `method` is a Kalman or particle filter. The `arguments` are its settings, and
    those of `assimilate` from `error` to `model_error` but `estimate`. `seed` fixes every random
    number, so that equal parameters score equally. There is no background check, as a draw would
    gain from what it had rejected.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        observations: Observations | Twin,
        method: str | Method = "letkf",
        *,
        seed: int = 0,
        **arguments: Any,
    ) -> None:
        shared = {field.name for field in fields(Experiment)} - {"estimate"}
        own = {name: arguments.pop(name) for name in shared & arguments.keys()}
        own |= {
            "method": parse_method(method, arguments),
            "initial": as_dataset(own.get("initial")),
        }
        self.experiment = Experiment(dynamics=dynamics, observations=observations, **own)
        self.key = Key.from_seed(seed)
        if not self.experiment.method.has_likelihood:
            name = type(self.experiment.method).__name__
            raise SettingsError(f"{name} has no likelihood. Choose a filter.")
        self._prepared: dict[Placement, tuple[Cycler, Tensor]] = {}
        self._prepare()

    def __call__(self, params: Mapping[str, Value]) -> Tensor:
        """One score, or one for each entry of the parameters. Minus infinity after a blow-up."""
        dynamics, names = self.experiment.dynamics, list(params)
        dynamics.check_names(names, dynamics.parameters, "parameter")
        if not names:
            raise SettingsError("Give one or more parameters at which to score the filter.")
        values = torch.stack(torch.broadcast_tensors(*map(as_tensor, params.values())), -1)
        context = current_run().context
        context.costly = True
        if values.requires_grad and torch.is_grad_enabled():
            raise GradientError(
                "A filter's likelihood has no gradient. Use method='auto', 'smc' or 'mh'."
            )
        return on_whole_batch(functools.partial(self._score_rows, names, context.workers), values)

    def _prepare(self) -> tuple[Cycler, Tensor]:
        if (placement := PLACEMENT.get()) not in self._prepared:
            with torch.no_grad():
                forecaster, _, _ = self.experiment.forecaster(self.key, Workers())
                members, _ = self.experiment.begin(forecaster, self.key)
                cycler = Cycler.starting_from(members, forecaster, self.experiment.method, math.inf)
            self._prepared[placement] = cycler, members
        return self._prepared[placement]

    def _score_rows(self, names: Sequence[str], workers: Workers, values: Tensor) -> Tensor:
        (_, members), rows = self._prepare(), values.reshape(-1, len(names))
        size = _NUMBERS_AT_ONCE.get(rows.device.type, _NUMBERS_ELSEWHERE) // members.numel()
        size = size if workers.client is None else min(size, _DRAWS_A_TASK)
        scores = workers.map(functools.partial(self._score_block, names), rows.split(max(size, 1)))
        return torch.cat([*scores]).reshape(values.shape[:-1])

    def _score_block(self, names: Sequence[str], rows: Tensor) -> Tensor:
        score = functools.partial(self._score, names)
        with Placement(rows.dtype, rows.device).active():
            scores: Tensor = (
                score(rows[0])[None]
                if len(rows) == 1
                else torch.vmap(score, randomness="same")(rows)
            )
        return scores

    def _score(self, names: Sequence[str], values: Tensor) -> Tensor:
        cycler, members = self._prepare()
        dynamics, method, forecaster = self.experiment.dynamics, cycler.method, cycler.forecaster
        params = {**forecaster.system.params, **dict(zip(names, values, strict=True))}
        forecaster = replace(forecaster, system=System(dynamics, params, {}))
        cycler = replace(cycler, forecaster=forecaster)
        total = values.new_zeros(())
        for name in names:
            low, high = dynamics.parameters[name].bounds
            total = torch.where((low <= params[name]) & (params[name] <= high), total, -math.inf)
        state = cycler.first(members + values.new_zeros(()))
        while not state.done:
            batch = forecaster.schedule.batch(state.index)
            chance = Chance(self.key.child("cycles", state.index), members.device, 1)
            problem = cycler.pose(state, batch, chance.generator)
            if batch.withheld is not None:
                problem = replace(problem, precision=problem.precision * ~batch.withheld)
            misfit = torch.linalg.vector_norm(problem.misfits(problem.predicted))
            sound = (misfit < _HOPELESS) & problem.forecast.sum().isfinite()
            # A draw that has failed carries on with harmless numbers, beside the others.
            problem = replace(
                problem,
                forecast=torch.where(sound, problem.forecast, members),
                predicted=torch.where(sound, problem.predicted, problem.values),
            )
            gained = method.log_likelihood(problem, state.memory) if batch.network.size else 0.0
            total = torch.where(sound, total + gained, -math.inf)
            state = cycler.analyse(state, problem, chance).following
        return total


def filter_model(
    dynamics: Dynamics,
    observations: Observations | Twin,
    method: str | Method = "letkf",
    *,
    unknown: str | Sequence[str] | None = None,
    **arguments: Any,
) -> Model:
    """A model for `mz.infer`, which a `FilterLikelihood` scores.

    `dynamics`, `observations`, `method` and the `arguments` are that likelihood's. The `unknown`
    parameters, or all but those in `params`, have their declared priors.
    """
    likelihood = FilterLikelihood(dynamics, observations, method, **arguments)
    fixed = arguments.get("params") or {}
    free = [name for name in dynamics.parameters if name not in fixed]
    names = free if unknown is None else [unknown] if isinstance(unknown, str) else list(unknown)
    dynamics.check_names(names, dynamics.parameters, "parameter")
    if not names or not set(names) <= set(free):
        raise SettingsError(f"Name one or more unknowns among the free: {listing(free) or 'none'}.")

    def model() -> None:
        factor("observations", likelihood(dynamics.sample_parameters(*names)))

    return model
