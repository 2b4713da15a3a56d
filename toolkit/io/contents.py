"""The variables of one file, on their way to a Dataset."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.io.lazy import is_lazy, laid_out
from mizzle.io.roles import Role, role_of
from mizzle.io.times import time_dimension

_IN_CACHE = 2**16


@dataclass
class Contents:
    """A Dataset without its indexes and checks, which would cost more than reading a small file."""

    path: Path
    variables: dict[str, xr.Variable]
    coordinates: set[str]
    attrs: dict[str, Any]

    @property
    def sizes(self) -> dict[str, int]:
        return {
            str(dim): size
            for variable in self.variables.values()
            for dim, size in zip(variable.dims, variable.shape, strict=True)
        }

    @property
    def data(self) -> dict[str, xr.Variable]:
        return {n: v for n, v in self.variables.items() if n not in self.coordinates}

    @property
    def bounds(self) -> dict[str, str]:
        """The name of the cell bounds of each coordinate that has them."""
        named = {
            n: str(v.attrs["bounds"]) for n, v in self.variables.items() if "bounds" in v.attrs
        }
        return {name: bounds for name, bounds in named.items() if bounds in self.variables}

    def is_axis(self, name: str) -> bool:
        return name in self.variables and self.variables[name].dims == (name,)

    def role(self, name: str) -> Role | None:
        return role_of(name, self.variables[name].attrs if name in self.variables else {})

    def with_role(self, role: Role) -> list[str]:
        """The coordinates that have `role`, cell bounds aside."""
        bounds = self.bounds.values()
        found = [name for name in self.variables if name in self.coordinates]
        return [name for name in found if self.role(name) == role and name not in bounds]

    @property
    def time(self) -> str | None:
        return time_dimension(self.variables)

    def rename(self, old: str, new: str) -> None:
        """Rename a variable, a dimension or both."""
        renamed = {}
        for name, variable in self.variables.items():
            if old in variable.dims:
                variable.dims = tuple(new if dim == old else dim for dim in variable.dims)
            renamed[new if name == old else name] = variable
        self.variables = renamed
        if old in self.coordinates:
            self.coordinates = self.coordinates - {old} | {new}

    def take(self, dim: str, indexer: Any) -> None:
        """Keep the entries `indexer` along `dim`. An integer drops the dimension."""
        for name, variable in self.variables.items():
            self.variables[name] = _taken(variable, dim, indexer)

    def reorder(self, orders: Mapping[str, NDArray[np.intp]]) -> None:
        """`take` along several dimensions, in one pass over a large field."""
        for name, variable in self.variables.items():
            own = {dim: order for dim, order in orders.items() if dim in variable.dims}
            if own and not _moved_in_place(variable, own):
                for dim, order in own.items():
                    self.variables[name] = _taken(self.variables[name], dim, order)

    def expand(self, dim: str, names: list[str]) -> None:
        """Give `names` a first dimension of length one."""
        for name in names:
            self.variables[name] = laid_out(self.variables[name], (dim, *self.variables[name].dims))

    def drop(self, name: str) -> None:
        self.variables.pop(name, None)
        self.coordinates.discard(name)

    def to_dataset(self) -> xr.Dataset:
        coordinates = {n: v for n, v in self.variables.items() if n in self.coordinates}
        return xr.Dataset(self.data, coordinates, self.attrs)


def new_variable(dims: Any, values: Any, attrs: Any = None) -> xr.Variable:
    return xr.Variable(tuple(dims), np.asarray(values), attrs, fastpath=np.ndim(values) > 0)


def _taken(variable: xr.Variable, dim: str, indexer: Any) -> xr.Variable:
    if dim not in variable.dims:
        return variable
    if is_lazy(variable):
        return variable.isel({dim: np.arange(variable.sizes[dim])[indexer]})
    axis = variable.dims.index(dim)
    if isinstance(indexer, np.ndarray) and indexer.dtype != bool:
        values = variable.data.take(indexer, axis)
    else:
        values = variable.data[(*[slice(None)] * axis, indexer, ...)]
    dims = [own for own in variable.dims if own != dim or values.ndim == variable.ndim]
    return new_variable(dims, values, variable.attrs)


def _moved_in_place(variable: xr.Variable, orders: Mapping[str, NDArray[np.intp]]) -> bool:
    """Flip and roll a large field by slices, which needs no second copy of it. Says if it could."""
    if variable.size <= _IN_CACHE or is_lazy(variable) or not variable.data.flags.writeable:
        return False
    first = min(variable.dims.index(dim) for dim in orders)
    runs = [
        _runs(orders.get(str(dim), np.arange(size)), size)
        for dim, size in list(variable.sizes.items())[first:]
    ]
    if not all(runs) or not variable.data.flags.c_contiguous:
        return False
    maps = variable.data.reshape(-1, *variable.shape[first:])
    step = max(_IN_CACHE // maps[0].size, 1)
    spare = np.empty_like(maps[:step])
    for start in range(0, len(maps), step):
        part = maps[start : start + step]
        for pieces in itertools.product(*runs):
            sources, targets = zip(*pieces, strict=True)
            spare[: len(part), *targets] = part[:, *sources]
        part[...] = spare[: len(part)]
    return True


def _runs(order: NDArray[np.intp], size: int) -> list[tuple[slice, slice]]:
    """Where each stretch of neighbours comes from and goes, if there are few and none is lost."""
    breaks = np.flatnonzero(np.abs(np.diff(order)) != 1) + 1
    if len(order) != size or len(breaks) > 2:
        return []
    runs = []
    for start, stop in itertools.pairwise([0, *breaks, size]):
        step = -1 if order[stop - 1] < order[start] else 1
        end = order[stop - 1] + step
        runs.append((slice(order[start], None if end < 0 else end, step), slice(start, stop)))
    return runs
