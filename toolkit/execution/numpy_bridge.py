"""Letting a draw mix with NumPy arrays and functions, without leaving torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from mizzle.execution.tensors import as_tensor


class NumpyFriendly(Tensor):
    """A tensor that pulls NumPy arrays into torch, where a plain one is pulled into NumPy.

    torch refuses `tensor * array` before any mode sees it, so this needs a subclass.
    """

    __torch_function__ = torch.nn.Parameter.__torch_function__

    __pandas_priority__ = 10_000

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = _TORCH_NAMES.get(ufunc.__name__, ufunc.__name__)
        function = getattr(torch, name, None) or getattr(torch.special, name, None)
        labelled = any(isinstance(value, xr.DataArray) for value in inputs)
        if function is None or method != "__call__" or kwargs or labelled:
            arrays = (np.asarray(x) if isinstance(x, Tensor) else x for x in inputs)
            return getattr(ufunc, method)(*arrays, **kwargs)
        return function(*(_from_numpy(value, numbers=True) for value in inputs))


_TORCH_NAMES = {"power": "pow", "equal": "eq", "radians": "deg2rad", "degrees": "rad2deg"}


def _from_numpy(value: Any, *, numbers: bool = False) -> Any:
    value = value.to_numpy() if isinstance(value, pd.Series) else value
    if isinstance(value, np.ndarray) and value.dtype == bool:
        return as_tensor(value).bool()
    convertible = isinstance(value, np.ndarray) or (numbers and not isinstance(value, Tensor))
    return as_tensor(value) if convertible else value


def _taking_arrays(name: str) -> Callable[[Tensor, Any], Any]:
    method = getattr(Tensor, name)
    return lambda self, other: method(self, _from_numpy(other))


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul", "mod", "lt", "le", "gt", "ge"):
    for _method in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        if hasattr(Tensor, _method):
            setattr(NumpyFriendly, _method, _taking_arrays(_method))


def _taking_numpy_keywords(name: str) -> Callable[..., Any]:
    """`np.sum(x)` calls `x.sum(axis=None, out=None)`."""
    method = getattr(Tensor, name)
    return lambda self, *args, **kwargs: method(
        self, *args, **{k: v for k, v in kwargs.items() if v is not None}
    )


for _name in ("sum", "mean", "prod"):
    setattr(NumpyFriendly, _name, _taking_numpy_keywords(_name))
