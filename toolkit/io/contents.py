"""The variables of one file, on their way to a Dataset."""

import math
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
            if dim in variable.dims and is_lazy(variable):
                own = np.arange(variable.sizes[dim])[indexer]
                self.variables[name] = variable.isel({dim: own})
            elif dim in variable.dims:
                values = _take(variable.data, indexer, variable.dims.index(dim))
                dims = [d for d in variable.dims if d != dim or values.ndim == variable.ndim]
                self.variables[name] = new_variable(dims, values, variable.attrs)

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


def _take(values: NDArray[Any], indexer: Any, axis: int) -> NDArray[Any]:
    if not isinstance(indexer, np.ndarray) or indexer.dtype == bool:
        return values[(*[slice(None)] * axis, indexer, ...)]
    inner = math.prod(values.shape[1:])
    if (
        not axis
        or len(indexer) != values.shape[axis]
        or values.size <= _IN_CACHE
        or not values.flags.writeable
    ):
        return values.take(indexer, axis)
    # A large field is reordered in place, which needs no second copy of it.
    for start in range(0, len(values), step := max(_IN_CACHE // inner, 1)):
        values[start : start + step] = values[start : start + step].take(indexer, axis)
    return values
