"""`mz.summary`: a fit as a table."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
import xarray as xr

from mizzle.errors import DataError, SettingsError, choices
from mizzle.inference.diagnostics import chain_diagnostics, ess_between_runs
from mizzle.inference.fitting import warn_of_problems
from mizzle.program.results import require_fit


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
    return pd.concat([_describe(posterior[name], fit, interval) for name in names])


def _describe(array: xr.DataArray, fit: xr.DataTree, interval: float) -> pd.DataFrame:
    array = array.transpose("chain", "draw", ...)
    draws = np.array(array, dtype=np.float64).reshape(*array.shape[:2], -1)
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

    axes = [array.get_index(dim).astype(str) for dim in array.dims[2:]]
    labels = [f"[{', '.join(label)}]" if label else "" for label in itertools.product(*axes)]
    table = pd.DataFrame(columns, index=[f"{array.name}{label}" for label in labels])
    return table.assign(units=array.attrs.get("units", ""))
