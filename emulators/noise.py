"""The noise that a user states for the runs, in any of its forms."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from mizzle.emulators.alignment import spread_over
from mizzle.emulators.options import Options
from mizzle.emulators.tables import Table, as_numbers, matching_rows
from mizzle.errors import SettingsError, choices
from mizzle.execution.simulators import RUN


def in_order(noise: Any, table: Table, index: Any, runs: xr.Dataset) -> Any:
    """Noise for each run in the order of `table`: by its own labels, or else the outputs'."""
    if isinstance(noise, pd.Series) and all(str(name) in runs for name in noise.index):
        return noise.rename(str).to_dict()
    if isinstance(noise, Mapping):
        return {name: in_order(entry, table, index, runs) for name, entry in noise.items()}
    count, dim = len(table.values), table.frame.dims[0] if table.frame.ndim else RUN
    if isinstance(noise, xr.DataArray):
        rows = matching_rows(
            table.index, noise.indexes.get(dim), (count, noise.sizes.get(dim, count))
        )
        return noise if rows is None else noise.isel({dim: rows})
    if np.shape(noise)[:1] != (count,):
        return noise
    if isinstance(noise, pd.Series | pd.DataFrame):
        rows = matching_rows(table.index, noise.index, (count, count))
        return noise if rows is None else noise.iloc[rows]
    rows = matching_rows(
        table.index, index if isinstance(index, pd.Index) else None, (count, count)
    )
    return noise if rows is None else np.asarray(noise)[rows]


def given_noise(options: Options, runs: xr.Dataset, name: str) -> Tensor | None:
    """The standard deviation of the noise in one output, by run and cell."""
    noise, array, names = options.noise, runs[name], list(map(str, runs))
    if noise is None:
        return None
    if isinstance(noise, Mapping | pd.DataFrame):
        if name not in noise:
            raise SettingsError(f"noise has no entry for {name!r}. {choices(name, noise.keys())}")
        noise = noise[name]
    if isinstance(noise, xr.DataArray):
        others = [dim for dim in noise.dims if dim not in array.dims]
        noise = noise.rename({others[0]: RUN}) if len(others) == 1 else noise
    else:
        noise = as_numbers(noise, "noise")
        if noise.shape == (len(array), len(names)) and array.ndim == 1:
            noise = noise[:, names.index(name)]
        elif noise.shape == (len(array),):
            noise = xr.DataArray(noise, dims=RUN)
    values = spread_over(noise, array, f"The noise of {name}")
    if not (values[np.isfinite(array.to_numpy())] >= 0).all():
        raise SettingsError(f"noise is a standard deviation, and is not one for {name}.")
    return torch.tensor(values.reshape(len(array), -1), device=options.device)
