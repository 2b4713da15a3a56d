"""Choosing the parameters of an ensemble's runs, and making those runs."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mizzle.emulators.priors import GivenPriors, Priors
from mizzle.errors import SettingsError
from mizzle.execution.random import Key

_MOST_ENTRIES = 2**28
# Past this many numbers in a design, improving its spread takes long and gains little.
_POLISHED_ENTRIES = 4000


def latin_hypercube(priors: GivenPriors, runs: int, *, seed: int | None = None) -> pd.DataFrame:
    """A design with one run in each of `runs` equally likely slices of every prior.

    `priors` gives each parameter a distribution, `(low, high)`, or a number to hold it at. The same
    `seed` gives the same design, which is a DataFrame with a row for each run.
    """
    chosen = Priors.of(priors)
    return chosen.table(latin_points(runs, len(chosen), Key.from_seed(seed)))


def sobol_design(priors: GivenPriors, runs: int, *, seed: int | None = None) -> pd.DataFrame:
    """The start of a scrambled Sobol sequence. More `runs` with the same `seed` extend it.

    `priors` and the result are as for `latin_hypercube`.
    """
    chosen = Priors.of(priors)
    return chosen.table(sobol_points(runs, len(chosen), Key.from_seed(seed)))


def require_count(count: object, size: int = 1, name: str = "runs") -> None:
    """Of things with `size` numbers each."""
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
