"""Priors as maps from the unit cube, which is where designs and searches work."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mizzle import dist
from mizzle.emulators.inputs import Inputs
from mizzle.errors import SettingsError, choices, listing
from mizzle.execution.random import Key
from mizzle.execution.simulators import RUN
from mizzle.execution.tensors import Placement

# A distribution, the ends of a uniform one, or a number to hold the parameter at.
GivenPriors: TypeAlias = Mapping[str, Any]
_TABLE_DRAWS = 2**18

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Priors:
    unknown: Mapping[str, dist.Distribution]
    fixed: Mapping[str, float]
    # Where given, it supplies the parameters that were constant or tied in its runs.
    inputs: Inputs | None = None

    @classmethod
    def of(cls, given: GivenPriors | None, inputs: Inputs | None = None) -> "Priors":
        """With `inputs`, a parameter with no prior is uniform over the range of the runs."""
        if not isinstance(given, Mapping | None):
            raise SettingsError(
                "priors maps each parameter's name to a distribution, (low, high) or a number, "
                f"and cannot be a {type(given).__name__}."
            )
        entries = dict(given or {})
        if inputs is not None:
            for name in entries.keys() - set(inputs.names):
                raise SettingsError(
                    f"There is no parameter {name!r}. {choices(name, inputs.names)}"
                )
            if unused := [name for name in entries if name not in inputs.free_names]:
                logger.warning(
                    "These parameters are constant or tied in the runs, and stay so whatever their "
                    "priors: %s.",
                    listing(unused),
                )
            ranges = torch.stack([inputs.low, inputs.high], 1)[inputs.free].tolist()
            pairs = zip(inputs.free_names, ranges, strict=True)
            entries = {name: entries.get(name, ends) for name, ends in pairs}
        fixed = {name: float(value) for name, value in entries.items() if _is_number(value)}
        unknown = {k: _distribution(k, v) for k, v in entries.items() if k not in fixed}
        if not unknown:
            raise SettingsError(
                "No parameter has a prior. Give each a distribution or (low, high)."
            )
        return cls(unknown, fixed, inputs)

    def __len__(self) -> int:
        return len(self.unknown)

    @cached_property
    def _tables(self) -> dict[str, Tensor]:
        """Sorted draws stand in for a quantile function that torch lacks."""
        tables, placement = {}, Placement()
        for name, prior in self.unknown.items():
            with placement.active():
                try:
                    prior.for_this_run().icdf(0.5)
                except (NotImplementedError, AttributeError):
                    generator = Key(0).generator(placement.device)
                    draws = prior.for_this_run().sample((_TABLE_DRAWS,), generator)
                    tables[name] = draws.double().sort().values
        return tables

    def values(self, quantiles: Tensor) -> dict[str, Tensor]:
        """The unknown and fixed parameters at rows of `quantiles`."""
        values = {}
        with Placement(quantiles.dtype, quantiles.device).active():
            columns = quantiles.clamp(1e-12, 1 - 1e-12).T
            for (name, prior), column in zip(self.unknown.items(), columns, strict=True):
                if name not in self._tables:
                    values[name] = prior.for_this_run().icdf(column)
                    continue
                table, place = self._tables[name].to(column.device), column * (_TABLE_DRAWS - 1)
                share = 0 * place if prior.is_discrete else place.frac()
                values[name] = torch.lerp(table[place.long()], table[place.long() + 1], share)
        return values | {name: torch.full_like(columns[0], v) for name, v in self.fixed.items()}

    def table(self, quantiles: Tensor) -> pd.DataFrame:
        return self.tabulate(self.values(quantiles))

    def tabulate(self, values: Mapping[str, Tensor]) -> pd.DataFrame:
        """A design, with a row for each run."""
        if (inputs := self.inputs) is not None:
            others = inputs.complete(inputs.unit_of(values)).T
            values = {
                n: values.get(n, other) for n, other in zip(inputs.names, others, strict=True)
            }
        columns = {name: column.cpu().numpy() for name, column in values.items()}
        design = pd.DataFrame(columns).rename_axis(RUN)
        design.attrs = {"units": dict(inputs.units)} if inputs and inputs.units else {}
        return design


def _is_number(given: Any) -> bool:
    return isinstance(given, int | float | np.number) and bool(np.isfinite(given))


def _distribution(name: str, given: Any) -> dist.Distribution:
    if isinstance(given, dist.Distribution):
        if given.shape or not given.proper:
            raise SettingsError(f"The prior of {name!r} must be a proper one of a single number.")
        return given
    ends = list(given) if np.shape(given) == (2,) else []
    if not (ends and all(map(_is_number, ends)) and ends[0] < ends[1]):
        raise SettingsError(
            f"The prior of {name!r} must be a distribution from mizzle.dist, (low, high) with low "
            f"below high, or a number, not {given!r}."
        )
    return dist.Uniform(*map(float, ends))
