"""Telling whether a simulator is still the one that made some runs, by making one of them again."""

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
import xarray as xr

from mizzle.execution.simulators import RUN

# As shares of how much the runs differ, and of the way to the middle of the design.
_ROUNDING, _NUDGE = 1e-4, 1e-6
# Gaussian noise in one number passes this many of its deviations about once in 5,000 checks.
_NOISY_REPEATS, _MOST_DEVIATIONS = 4, 15


def still_gives(
    run: Callable[[pd.DataFrame], xr.Dataset], design: pd.DataFrame, runs: xr.Dataset
) -> bool:
    """Whether `run` gives one of `runs` again, to within its own noise."""
    runs = runs.drop_vars(
        [name for name, a in runs.items() if a.dtype.kind not in "biuf" or RUN not in a.dims]
    )
    if not runs:
        return True
    runs = runs.astype(float)
    counts = sum(a.count([d for d in a.dims if d != RUN]) for a in runs.values())
    row = int(np.argmax(np.asarray(counts)))
    again = run(design.iloc[[row]])
    for name, array in runs.items():
        if name not in again or dict(again[name].sizes) != {**array.sizes, RUN: 1}:
            return False
    saved = {name: array.variable[{RUN: row}] for name, array in runs.items()}
    scales = {name: runs[name].variable.std(RUN) + 0.01 * abs(saved[name]) for name in saved}

    def largest(differences: Iterable[xr.Variable]) -> float:
        """The root mean square of the output that differs most."""
        shares = (np.asarray(d / s) for d, s in zip(differences, scales.values(), strict=True))
        with np.errstate(all="ignore"):
            known = [share[np.isfinite(share)] for share in shares]
        return max((float(np.mean(own**2)) ** 0.5 for own in known if own.size), default=0.0)

    if largest(again[name].variable[{RUN: 0}] - saved[name] for name in saved) < _ROUNDING:
        return True
    # Noise or chaos may be the cause. Each is nudged, so that no store of runs can answer for it.
    nudges = _NUDGE * np.arange(1, _NOISY_REPEATS + 1)
    start, middle = design.iloc[row], (design.min() + design.max()) / 2
    nudged = design.iloc[[row] * _NOISY_REPEATS].reset_index(drop=True)
    for name in design.columns[start != middle]:
        nudged[name] = start[name] + nudges * (middle[name] - start[name])
    others = run(nudged)
    repeats = {n: xr.Variable.concat([again[n].variable, others[n].variable], RUN) for n in saved}
    gap = largest(repeats[name].mean(RUN) - saved[name] for name in saved)
    noise = largest(repeats[name].std(RUN, ddof=1) for name in saved)
    return gap < _ROUNDING + _MOST_DEVIATIONS * noise
