"""A short mark of some data, by which a checkpoint tells its own run from another."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from torch import Tensor


def digest(*values: object) -> str:
    """Of tensors, arrays, pandas and xarray objects, scalars, text, and mappings and lists."""
    mark = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, xr.DataArray):
            add([value.variable, dict(value.coords.variables)])
        elif isinstance(value, xr.Dataset):
            add(dict(value.variables))
        elif isinstance(value, xr.Variable):
            add([value.dims, value.attrs.get("units"), value.to_numpy()])
        elif isinstance(value, pd.Series | pd.DataFrame):
            add([*map(np.asarray, value.axes), value.to_numpy(), value.attrs])
        elif isinstance(value, Mapping):
            add(sorted(value.items(), key=lambda item: str(item[0])))
        elif isinstance(value, Tensor):
            add(value.numpy(force=True))
        elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
            add(f"{value.dtype}{value.shape}")
            mark.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif isinstance(value, list | tuple | np.ndarray):
            for item in value.flat if isinstance(value, np.ndarray) else value:
                add(item)
        else:
            mark.update(f"{value!r},".encode())

    add(values)
    return mark.hexdigest()[:32]
