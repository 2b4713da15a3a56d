"""Variables whose values are made only when they are used, and rearranging them without that."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.core import indexing

# For each axis, the entries to read. A `Read` gives every combination of them.
Entries: TypeAlias = Sequence[NDArray[np.intp]]
Read: TypeAlias = Callable[[Entries], NDArray[Any]]


class _Deferred(xr.backends.BackendArray):
    def __init__(self, shape: Sequence[int], dtype: Any, read: Read) -> None:
        self.shape, self.dtype, self.read = tuple(shape), np.dtype(dtype), read

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._outer)

    def _outer(self, key: tuple[Any, ...]) -> NDArray[Any]:
        entries = [np.arange(size)[own] for own, size in zip(key, self.shape, strict=True)]
        shape = [len(own) for own in entries if np.ndim(own)]
        if 0 in shape:
            return np.empty(shape, self.dtype)
        values = self.read([np.atleast_1d(own) for own in entries])
        return np.asarray(values, self.dtype).reshape(shape)


def deferred(
    dims: Sequence[Hashable], shape: Any, dtype: Any, attrs: Any, read: Read
) -> xr.Variable:
    """A variable that calls `read`, which must pickle, for the entries that are asked of it."""
    array = indexing.LazilyIndexedArray(_Deferred(shape, dtype, read))
    return xr.Variable(tuple(dims), array, attrs, {"deferred": True})


def is_lazy(variable: xr.Variable) -> bool:
    return "deferred" in variable.encoding


def entries_of(variable: xr.Variable, entries: Entries) -> NDArray[Any]:
    return np.asarray(variable[tuple(entries)].values)


def laid_out(variable: xr.Variable, dims: Sequence[Hashable]) -> xr.Variable:
    """`variable` along `dims`, where any that it lacks has length one."""
    if tuple(dims) == variable.dims:
        return variable
    axes = [list(dims).index(dim) for dim in variable.dims]
    shape = [variable.sizes.get(dim, 1) for dim in dims]
    if is_lazy(variable):
        read = partial(_read_laid_out, variable, axes)
        return deferred(dims, shape, variable.dtype, variable.attrs, read)
    values = np.reshape(np.transpose(variable.data, np.argsort(axes)), shape)
    return xr.Variable(tuple(dims), values, variable.attrs, fastpath=True)


def mapped(function: Callable[..., Any], dtype: Any, *variables: xr.Variable) -> xr.Variable:
    """`function` of the values of `variables`, entry by entry, laid out like the first."""
    first = variables[0]
    if is_lazy(first):
        read = partial(_read_mapped, function, variables)
        return deferred(first.dims, first.shape, dtype, first.attrs, read)
    return xr.Variable(first.dims, function(*(each.data for each in variables)), first.attrs)


def _read_laid_out(variable: xr.Variable, axes: list[int], entries: Entries) -> NDArray[Any]:
    values = entries_of(variable, [entries[axis] for axis in axes]).transpose(np.argsort(axes))
    shape = [len(own) if axis in axes else 1 for axis, own in enumerate(entries)]
    return np.broadcast_to(values.reshape(shape), [len(own) for own in entries]).copy()


def _read_mapped(function: Any, variables: Sequence[xr.Variable], entries: Entries) -> Any:
    return function(*(entries_of(variable, entries) for variable in variables))


def read_parts(
    parts: Sequence[xr.Variable],
    places: Sequence[Sequence[NDArray[np.intp]]],
    axes: Sequence[int],
    dtype: Any,
    entries: Entries,
) -> NDArray[Any]:
    """A `Read` for `parts` that lie at `places` along `axes` of one array, with NaN between."""
    result = np.full([len(own) for own in entries], np.nan, dtype)
    wanted = [set(entries[axis].tolist()) for axis in axes]
    for part, place in zip(parts, places, strict=True):
        if any(own.isdisjoint(at.tolist()) for own, at in zip(wanted, place, strict=True)):
            continue
        inner, outer = list(entries), [np.arange(len(own)) for own in entries]
        for axis, at in zip(axes, place, strict=True):
            outer[axis] = np.flatnonzero(np.isin(entries[axis], at))
            order = np.argsort(at)
            inner[axis] = order[np.searchsorted(at[order], entries[axis][outer[axis]])]
        result[np.ix_(*outer)] = entries_of(part, inner)
    return result
