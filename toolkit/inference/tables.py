"""`mz.summary`: a fit as a table."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import NDArray

from mizzle.errors import DataError, SettingsError, choices
from mizzle.inference.diagnostics import chain_diagnostics, ess_between_runs
from mizzle.inference.fitting import warn_of_problems
from mizzle.program.results import require_fit

_BLOCK_VALUES = 2**20


def summary(
    fit: xr.DataTree, variables: str | Sequence[str] | None = None, *, interval: float = 0.9
) -> pd.DataFrame:
    """A row for each entry of `fit`'s `variables`: mean, deviation, median and central `interval`.

    The diagnostics suit the method: bulk ESS, tail ESS and R-hat for chains; the ESS from the
    spread between runs for particles; Pareto k for an approximation. A point estimate has no
    spread, and gets the one column `estimate`.
    """
    require_fit(fit, "summary")
    if not 0 < interval < 1:
        raise SettingsError(f"interval must lie between 0 and 1, not {interval!r}.")
    posterior = fit["posterior"].to_dataset()
    names = [variables] if isinstance(variables, str) else variables or list(map(str, posterior))
    for name in names:
        if name not in posterior.data_vars:
            raise DataError(f"The posterior has no variable {name!r}. {choices(name, posterior)}")
    warn_of_problems(fit)
    arrays = [posterior[name].transpose("chain", "draw", ...) for name in names]
    table = pd.concat([_describe(draws, fit, interval) for draws in _blocks(arrays)])
    labels = [_labels(array) for array in arrays]
    table.index = pd.Index(itertools.chain.from_iterable(labels))
    units = [array.attrs.get("units", "") for array in arrays]
    return table.assign(units=np.repeat(units, list(map(len, labels))))


def _blocks(arrays: list[xr.DataArray]) -> Iterator[NDArray[np.float64]]:
    """Draws by chain, draw and entry. Small arrays go together, as each block has a fixed cost."""
    waiting, size = [], 0
    for array in arrays:
        waiting.append(array.to_numpy().reshape(*array.shape[:2], math.prod(array.shape[2:])))
        size += array.size
        if size > _BLOCK_VALUES or array is arrays[-1]:
            yield np.concatenate(waiting, -1, dtype=np.float64)
            waiting, size = [], 0


def _labels(array: xr.DataArray) -> list[str]:
    axes = [array.get_index(dim).astype(str) for dim in array.dims[2:]]
    places = (f"[{', '.join(label)}]" if label else "" for label in itertools.product(*axes))
    return [f"{array.name}{place}" for place in places]


def _describe(draws: NDArray[np.float64], fit: xr.DataTree, interval: float) -> pd.DataFrame:
    pooled = draws.reshape(-1, draws.shape[-1])
    # A site in a branch of the model is NaN in the draws that did not take it.
    present = ~np.isnan(pooled) | np.isnan(pooled).all(0)
    columns = {"mean": pooled.mean(0, where=present), "sd": pooled.std(0, where=present)}
    quantiles = np.quantile if present.all() else np.nanquantile
    levels = (0.5 - interval / 2, 0.5, 0.5 + interval / 2)
    for level, quantile in zip(levels, quantiles(pooled, levels, axis=0), strict=True):
        columns[f"{100 * level:.6g}%"] = quantile

    if fit.attrs.get("point_estimate"):
        columns = {"estimate": pooled[0]}
    elif "r_hat" in fit.attrs:
        found = chain_diagnostics(torch.from_numpy(draws))
        columns |= {name: value.numpy() for name, value in found._asdict().items()}
    elif len(draws) > 1:
        columns["ess"] = ess_between_runs(torch.from_numpy(draws)).numpy()
    if "pareto_k" in fit.attrs:
        columns["pareto_k"] = fit.attrs["pareto_k"]
    return pd.DataFrame(columns)
