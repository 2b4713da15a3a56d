"""Calibration through an emulator, and the choice of the runs that would sharpen it."""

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
from mizzle.emulators.comparison import Reduced, standardise
from mizzle.emulators.designs import require_count
from mizzle.emulators.distribution import Emulated, Likelihood
from mizzle.emulators.emulator import fitted
from mizzle.emulators.learning import spread_rows
from mizzle.emulators.observed import compare, facing, read_observations
from mizzle.emulators.priors import GivenPriors, Priors
from mizzle.emulators.tables import frame_of
from mizzle.emulators.warping import evening_bends
from mizzle.errors import ConvergenceWarning, DataError, listing
from mizzle.execution.tensors import PLACEMENT, as_tensor
from mizzle.program.primitives import deterministic, sample

SITE = "observations"
# Misfits this many times their stated size, on top of chance, mean that an error is missing.
_TOLERABLE_MISFIT = 2.0

logger = logging.getLogger(__name__)


class Calibration:
    """A model for `mz.infer` in which `observations` are what the emulated simulator would give.

    Observations are matched to outputs by name and by label. A parameter with no entry in `priors`
    is uniform over the range of the runs. `error` and `discrepancy` are each a standard deviation,
    a covariance matrix or an `Error`, or a mapping from outputs' names to those. `operators` maps
    an output's name to an observation operator; without one, observations on another grid get
    `to_observations`.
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
        self.emulator = facing(fitted(emulator), observations, operators)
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
        """`mz.infer`, with checks that the runs cover the answer and that the errors can hold."""
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit: xr.DataTree = mizzle.infer(
                self, method, **{"device": self.emulator.device, **options}
            )
        misfit, doubts = self._check(fit)
        problems = "\n".join([*filter(None, [fit.attrs["problems"]]), *doubts])
        fit.attrs.update(problems=problems, converged=int(not problems), misfit=misfit)
        observed = read_observations(self.emulator, self._given[0])
        arrays = {o.name: o.label(values, frame_of({})) for o, values in observed.items()}
        fit["observed_data"] = xr.Dataset({n.replace("/", "_"): a for n, a in arrays.items()})
        if problems:
            warnings.warn(f"This fit should not be trusted.\n{problems}", ConvergenceWarning, 2)
        return fit

    def _draws(self, fit: xr.DataTree, most: int) -> tuple[dict[str, Tensor], Reduced]:
        """Some different draws of the parameters, and the observations at the typical errors."""
        posterior, names = fit["posterior"], [*self.priors.unknown, *self.factors]
        if lacking := [name for name in names if name not in posterior]:
            raise DataError(f"This fit is of another model: it has no {listing(lacking)}.")
        columns = [self.observed.new_tensor(posterior[name].to_numpy()).flatten() for name in names]
        rows = torch.stack(columns, 1).unique(dim=0)
        draws = dict(zip(names, rows[spread_rows(len(rows), most, rows.device)].T, strict=True))
        factors = [draws.pop(name).median() for name in self.factors]
        first = next(iter(draws.values()))
        draws |= {name: torch.full_like(first, v) for name, v in self.priors.fixed.items()}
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
        require_count(runs, 2**18)
        draws, reduced = self._draws(fit, max(400, 3 * runs))
        likelihood, predictor = self.likelihood, self.likelihood.predictor
        unit = self.emulator.inputs.unit_of(draws)
        if len(unit) < runs or predictor is None:
            raise DataError(f"The fit has {len(unit)} different draws, too few for {runs} runs.")
        points = predictor.points(unit)
        blocks = (predictor.posterior[i : i + 1] for i in range(len(predictor)))
        covariance = torch.cat([block.between(points, points) for block in blocks])
        noise = predictor.noise[:, None]
        deviation = likelihood.moments(unit)[1].square().mean(0).sqrt()
        wobble = reduced.design * deviation
        total = wobble @ wobble.T + torch.eye(len(wobble), dtype=unit.dtype, device=unit.device)
        share = (wobble * torch.linalg.solve(total, wobble)).sum(0)[:, None]
        weight = share / (covariance.diagonal(0, 1, 2).clamp(min=0).mean(1, keepdim=True) + noise)
        free, chosen = torch.ones_like(unit[:, 0], dtype=torch.bool), []
        for _ in range(runs):
            variance = covariance.diagonal(0, 1, 2).clamp(min=0) + noise + 1e-14
            gain = (weight * torch.linalg.vector_norm(covariance, dim=2).square() / variance).sum(0)
            best = gain.nan_to_num(0.0).where(free, -1.0).argmax()
            row = (covariance[:, best] / variance[:, best, None].sqrt())[..., None]
            covariance.baddbmm_(row, row.mT, alpha=-1)
            free[best] = False
            chosen.append(best)
        return self.priors.tabulate({name: v[torch.stack(chosen)] for name, v in draws.items()})
