"""Calibration through an emulator."""

import logging
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

import mizzle
from mizzle.emulators.blocks import spread_rows
from mizzle.emulators.comparison import Reduced, standardise
from mizzle.emulators.designs import require_count
from mizzle.emulators.distribution import Emulated, Likelihood
from mizzle.emulators.emulator import fitted
from mizzle.emulators.ensemble import OUTPUT, side_by_side
from mizzle.emulators.next_runs import most_helpful
from mizzle.emulators.observed import compare, facing
from mizzle.emulators.outputs import STACK
from mizzle.emulators.priors import GivenPriors, Priors
from mizzle.emulators.tables import frame_of
from mizzle.emulators.warping import evening_bends
from mizzle.errors import ConvergenceWarning, DataError, listing
from mizzle.execution.random import Key
from mizzle.execution.tensors import PLACEMENT, Placement, as_tensor
from mizzle.program.prediction import reused
from mizzle.program.primitives import deterministic, sample

SITE = "observations"
# Draws that a fit keeps of what would be observed, and the most numbers in those.
_PREDICTIONS, _MOST_PREDICTED = 256, 2**20
# Misfits this many times their stated size, on top of chance, mean that an error is missing.
_TOLERABLE_MISFIT = 2.0

logger = logging.getLogger(__name__)


class Calibration:
    """A model for `mz.infer` in which `observations` are what the emulated simulator would give.

    - `emulator`: a fitted `GaussianProcess`.
    - `observations`: a mapping, Dataset or Series by the outputs' names, or an array for one
      output. They are matched by label, their units are converted, and NaN is missing.
    - `priors`: by name, a distribution, `(low, high)`, or a number to hold the parameter at. A
      parameter with none is uniform over the range of the runs.
    - `error`, `discrepancy`: the observations' error, and the simulator's distance from the world.
      Each is a standard deviation, a covariance matrix or an `Error`, or a mapping of those.
    - `operators`: an observation operator for each output that needs one. Without it, observations
      on another grid get `to_observations`.
    """

    def __init__(
        self,
        emulator: Any,
        observations: Any,
        priors: GivenPriors | None = None,
        *,
        error: Any = None,
        discrepancy: Any = None,
        operators: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        self.fitted = fitted(emulator)
        self.emulator = facing(self.fitted, observations, operators)
        self.priors = Priors.of(priors, self.emulator.inputs)
        self._given = observations, error, discrepancy
        self._placed: dict[torch.device, tuple[Likelihood, Tensor]] = {}
        self.likelihood, self.observed = self._on(self.emulator.device)
        self.factors = {
            f"{part.output.name.replace(' ', '_')}_error_factor": part.learned.factor
            for part in self.likelihood.parts
            if part.learned and part.learned.factor
        }

    def _on(self, device: torch.device) -> tuple[Likelihood, Tensor]:
        if device not in self._placed:
            emulator, (observations, *errors) = self.emulator.on(device), self._given
            observed = compare(emulator, observations, *errors)
            likelihood = Likelihood(emulator, tuple(observed))
            self._placed[device] = likelihood, torch.cat(list(observed.values()))
        return self._placed[device]

    def __call__(self) -> None:
        likelihood, observed = self._on(PLACEMENT.get().device)
        inputs, priors = likelihood.emulator.inputs, self.priors
        params = {
            name: sample(name, prior, units=inputs.units.get(name))
            for name, prior in priors.unknown.items()
        }
        unit = inputs.unit_of({**priors.fixed, **params})
        if tied := inputs.tied:
            for name, value in zip(inputs.names, inputs.complete(unit).unbind(), strict=True):
                if name in tied:
                    deterministic(name, as_tensor(value), units=inputs.units.get(name))
        factors = [sample(name, prior) for name, prior in self.factors.items()]
        prediction = Emulated(likelihood, unit, factors)
        sample(SITE, prediction, observed.view(prediction.event_shape))

    def infer(self, method: Any = "auto", **options: Any) -> xr.DataTree:
        """`mz.infer` with `method` and `options`, and two further checks on the fit.

        They are that the runs cover the posterior, and that the errors can explain the misfit.
        """
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit: xr.DataTree = mizzle.infer(
                self, method, **{"device": self.emulator.device, **options}
            )
        misfit, doubts = self._check(fit)
        problems = "\n".join([*filter(None, [fit.attrs["problems"]]), *doubts])
        fit.attrs.update(problems=problems, converged=int(not problems), misfit=misfit)
        for group in {"posterior", "prior"} & fit.children.keys():
            draws = fit[group].to_dataset()
            fit[group] = draws[self.emulator.inputs.in_order(map(str, draws))]
        fit["observed_data"] = self._by_output(self.observed, frame_of({}))
        if options.get("predictive", True):
            fit["posterior_predictive"] = self._predictions(fit)
        if problems:
            warnings.warn(f"This fit should not be trusted.\n{problems}", ConvergenceWarning, 2)
        return fit

    def _by_output(self, cells: Tensor, leading: xr.DataArray) -> xr.Dataset:
        """`cells` has those of the observed outputs end to end, on its last axis."""
        arrays: dict[str, xr.DataArray] = {}
        parts = self.likelihood.parts
        for part, own in zip(parts, cells.split(self.likelihood.sizes, -1), strict=True):
            names = (
                part.output.frame[OUTPUT].data if part.output.name == STACK else [part.output.name]
            )
            for name, values in zip(names, own.chunk(len(names), -1), strict=True):
                # A slash would be taken for a group of the fit.
                arrays[name.replace("/", "_")] = self.emulator.output(name).label(values, leading)
        return side_by_side(arrays)

    @torch.no_grad()
    def _predictions(self, fit: xr.DataTree) -> xr.Dataset:
        """What would be observed at some of the draws. Each cell has its own noise."""
        most = max(1, min(_PREDICTIONS, _MOST_PREDICTED // len(self.observed)))
        sizes = fit["posterior"].sizes
        labels, chosen = reused((sizes["chain"], sizes["draw"]), most)
        rows = self._rows(fit)[chosen]
        draws, count = self._named(rows), len(rows)
        factors = [draws[name][:, None] for name in self.factors]
        with Placement(device=rows.device).active():
            at_draws = Emulated(self.likelihood, self.emulator.inputs.unit_of(draws), factors)
            mean, variance = (x.reshape(count, -1) for x in (at_draws.mean, at_draws.variance))
        generator = Key(int(fit.attrs["seed"])).child("predictions").generator(rows.device)
        noise = torch.empty_like(mean).normal_(generator=generator)
        frame = frame_of({dim: len(own) for dim, own in labels.items()}, labels)
        return self._by_output(mean + noise * variance.sqrt(), frame)

    def _rows(self, fit: xr.DataTree) -> Tensor:
        """A row for each draw: the unknown parameters, and then the errors' factors."""
        posterior, names = fit["posterior"], [*self.priors.unknown, *self.factors]
        if lacking := [name for name in names if name not in posterior]:
            raise DataError(f"This fit is of another model: it has no {listing(lacking)}.")
        columns = [self.observed.new_tensor(posterior[name].to_numpy()).flatten() for name in names]
        return torch.stack(columns, 1)

    def _named(self, rows: Tensor) -> dict[str, Tensor]:
        fixed = {name: torch.full_like(rows[:, 0], v) for name, v in self.priors.fixed.items()}
        return dict(zip([*self.priors.unknown, *self.factors], rows.T, strict=True)) | fixed

    def _draws(self, fit: xr.DataTree, most: int) -> tuple[dict[str, Tensor], Reduced]:
        """Some different draws of the parameters, and the observations at the typical errors."""
        rows = self._rows(fit).unique(dim=0)
        draws = self._named(rows[spread_rows(len(rows), most, rows.device)])
        factors = [draws.pop(name).median() for name in self.factors]
        return draws, self.likelihood.reduce(self.observed, self.observed.isfinite(), factors)

    @torch.no_grad()
    def _check(self, fit: xr.DataTree) -> tuple[float, list[str]]:
        """The root mean square of the standardised misfits at the best draws, and any doubts."""
        (draws, reduced), likelihood = self._draws(fit, 256), self.likelihood
        inputs, doubts = self.emulator.inputs, []
        unit = inputs.unit_of(draws)
        outside = inputs.outside(inputs.complete(unit))
        if (share := float(outside.any(1).double().mean())) > 0.2:
            names = [inputs.names[i] for i in torch.nonzero(outside.any(0))[:, 0].tolist()]
            doubts.append(
                f"{share:.0%} of the posterior lies outside the design, in {listing(names, 8)}. "
                "Add runs there, or narrow the priors."
            )
        middle = unit.median(0).values
        pressed = ((middle < 0.03) | (middle > 0.97)) & (unit.std(0, correction=0) < 0.05)
        even = evening_bends(inputs.unit(inputs.design)).abs() < 2
        if (pressed & even).any() and not doubts:
            logger.warning(
                "The posterior is at the edge of the design in %s. Runs past it may fit better.",
                listing(inputs.free_names[i] for i in torch.nonzero(pressed & even)[:, 0].tolist()),
            )
        squares = standardise(reduced, *likelihood.moments(unit), likelihood.root)[0].square()
        pieces = zip(
            likelihood.parts, self.observed.isfinite().split(likelihood.sizes), strict=True
        )
        count = sum(len(part.usable(present)) for part, present in pieces)
        misfit = math.sqrt(float(squares.sum(1).min() + reduced.rest) / max(count, 1))
        if misfit > _TOLERABLE_MISFIT + 2 / math.sqrt(max(count, 1)):
            doubts.append(
                f"Even the best parameters miss the observations by {misfit:.3g} times the errors "
                "that were stated, so the posterior is too narrow. Give a larger `error` or a "
                "`discrepancy`, and check the units."
            )
        return misfit, doubts

    @torch.no_grad()
    def next_runs(self, fit: xr.DataTree, runs: int) -> pd.DataFrame:
        """The `runs` draws of `fit` that would most reduce the emulator's error over all of them.

        Each output counts by how much its error blurs the comparison with the observations.
        """
        require_count(runs)
        draws, reduced = self._draws(fit, max(400, 3 * runs))
        unit = self.emulator.inputs.unit_of(draws)
        if len(unit) < runs:
            raise DataError(f"The fit has {len(unit)} different draws, too few for {runs} runs.")
        chosen = most_helpful(self.likelihood, reduced, unit, runs)
        return self.priors.tabulate({name: values[chosen] for name, values in draws.items()})
