"""Choosing the parameters of an ensemble's runs, and making those runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

import mizzle
from mizzle.dynamics.base import Dynamics
from mizzle.emulators.priors import GivenPriors, Priors
from mizzle.errors import ModelError, SettingsError
from mizzle.execution.random import Key
from mizzle.execution.simulators import RUN, Design, Simulator, as_table, label_runs

if TYPE_CHECKING:
    from distributed import Client

_MOST_ENTRIES = 2**28
# Past this many numbers in a design, improving its spread takes long and gains little.
_POLISHED_ENTRIES = 20_000


def latin_hypercube(priors: GivenPriors, runs: int, *, seed: int | None = None) -> pd.DataFrame:
    """A design with one run in each of `runs` equally likely slices of every prior.

    A prior is a distribution, `(low, high)`, or a number to hold the parameter at.
    """
    chosen = Priors.of(priors)
    return chosen.table(latin_points(runs, len(chosen), Key.from_seed(seed)))


def sobol_design(priors: GivenPriors, runs: int, *, seed: int | None = None) -> pd.DataFrame:
    """The start of a scrambled Sobol sequence. More `runs` with the same seed extend it."""
    chosen = Priors.of(priors)
    return chosen.table(sobol_points(runs, len(chosen), Key.from_seed(seed)))


def require_count(count: object, size: int, name: str = "runs") -> None:
    if not isinstance(count, int | np.integer) or not 1 <= count <= _MOST_ENTRIES // size:
        raise SettingsError(
            f"{name} must be a whole number from 1 to {_MOST_ENTRIES // size:,}, not {count!r}."
        )


def latin_points(count: int, size: int, key: Key) -> Tensor:
    from scipy.stats import qmc

    require_count(count, size)
    polish: Any = "random-cd" if count > 2 and 1 < size <= _POLISHED_ENTRIES / count else None
    return torch.from_numpy(
        qmc.LatinHypercube(size, optimization=polish, seed=key.number % 2**31).random(count)
    )


def sobol_points(count: int, size: int, key: Key) -> Tensor:
    require_count(count, size)
    with torch.device("cpu"):
        engine = torch.quasirandom.SobolEngine(size, scramble=True, seed=key.number % 2**31)
        return engine.draw(count, dtype=torch.float64)


def farthest_apart(points: Tensor, count: int) -> Tensor:
    """The places of `count` rows, each as far as can be from those before it."""
    points = points / points.std(0).nan_to_num(1.0).clamp(min=1e-300)
    nearest, chosen = torch.full_like(points[:, 0], torch.inf), []
    for _ in range(count):
        chosen.append(nearest.argmax())
        nearest = torch.minimum(nearest, (points - points[chosen[-1]]).square().sum(1))
    return torch.stack(chosen)


@dataclass(frozen=True)
class Simulation:
    """Dynamics as a simulator: each run gives `variables` at `times`.

    `params` holds the parameters that a design leaves out, and `options` go to `mz.simulate`.
    """

    dynamics: Dynamics
    times: ArrayLike
    variables: Sequence[str] | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)

    def run(self, design: Design, *, client: "Client | None" = None) -> xr.Dataset:
        table = as_table(design)
        params = {**self.params, **{str(name): column for name, column in table.items()}}
        runs = mizzle.simulate(
            self.dynamics,
            self.times,
            params=params,
            variables=self.variables,
            client=client,
            **self.options,
        )
        failed = runs["failed"].astype(bool) if "failed" in runs else xr.DataArray(False)
        failed = failed.any([dim for dim in failed.dims if dim != RUN]).broadcast_like(runs[RUN])
        runs = runs.drop_vars("failed", errors="ignore").where(~failed).transpose(RUN, ...)
        return label_runs(runs, table, ["it blew up" if bad else "" for bad in failed.to_numpy()])


def run_design(simulator: Simulator, design: Design, client: "Client | None") -> xr.Dataset:
    """A user's simulator need take a client only if there is one."""
    return simulator.run(design) if client is None else simulator.run(design, client=client)


def require_simulator(simulator: object) -> Simulator:
    if not isinstance(simulator, Simulator):
        raise ModelError(
            f"{simulator!r} is not a simulator: it has no run(design). Wrap a function in "
            "mizzle.models.FunctionSimulator, and dynamics in mizzle.emulators.Simulation."
        )
    return simulator
