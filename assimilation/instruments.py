"""What a set of observations would read at each of its sites, for a given state."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.assimilation.geometry import Floats, Indices
from mizzle.assimilation.observed import Observed
from mizzle.assimilation.surface import Surface
from mizzle.assimilation.system import System
from mizzle.dynamics.base import State, Variable
from mizzle.dynamics.grid import Grid
from mizzle.errors import DataError, ModelError, choices, listing
from mizzle.execution.batching import Executor, Rows
from mizzle.execution.guard import Guard
from mizzle.execution.tensors import PLACEMENT, as_floats, as_tensor
from mizzle.io.roles import role_of
from mizzle.operators.frames import Frame
from mizzle.operators.stencils import find_positions, stencil


@dataclass(frozen=True)
class Layout:
    """An array as a table: a row for each time, and a column for each site.

    Where the sites move, every value has a site of its own, and there is one row.
    """

    rows: Mapping[Hashable, int]
    columns: Mapping[Hashable, int]

    @property
    def sizes(self) -> dict[Hashable, int]:
        return {**self.rows, **self.columns}

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.rows.values()), math.prod(self.columns.values())

    def table(
        self, variable: xr.Variable, rows: Any = slice(None), *, compact: bool = False
    ) -> Floats:
        """With `compact`, it has one row or column where all are the same."""
        variable = variable.isel(dict.fromkeys(self.rows, rows), missing_dims="ignore")
        across = {} if compact and self.columns.keys().isdisjoint(variable.dims) else self.columns
        down = {dim: variable.sizes.get(dim, 1) for dim in self.rows}
        values = as_floats(variable.set_dims({**down, **across}).to_numpy())
        return values.reshape(math.prod(down.values()), math.prod(across.values()))

    def along_sites(self, variable: xr.Variable) -> NDArray[Any]:
        return np.ravel(variable.set_dims(dict(self.columns)).to_numpy())


@dataclass(frozen=True)
class Instrument:
    """Each site reads a weighted sum of some entries of one field."""

    # The fields that it needs, and from a batch of them the field that it reads.
    names: tuple[str, ...]
    field: Callable[[State], Tensor]
    field_size: int
    # None for an operator, which is taken to give the data's own units.
    variable: Variable | None
    # Whether that field is a part of the state, and not worked out from it.
    is_linear: bool
    entries: Indices
    weights: Floats
    inside: NDArray[np.bool_]
    # Along those of the grid's axes for which the data have a coordinate.
    positions: Mapping[str, NDArray[Any]]

    @classmethod
    def of(
        cls, observed: Observed, time: xr.DataArray, system: System
    ) -> tuple["Instrument", Layout]:
        data, grid = observed.data, system.dynamics.grid
        dims: Sequence[str]
        if observed.operator is None:
            name = observed.variable or observed.name
            system.dynamics.check_names([name], system.declared, "variable")
            names, dims, variable = (name,), system.declared[name].dims, system.declared[name]
            field: Callable[[State], Tensor] = lambda fields: fields[name]  # noqa: E731
            on_grid = True
        else:
            operator = _Operator(observed.operator, system, observed.name)
            dims, on_grid = _output_dims(observed, time, system, operator.shape)
            names, field, variable = operator.names, operator, None  # type: ignore[assignment]

        found = _known_positions(data, grid, dims if on_grid else grid.sizes)
        surface = Surface.of(grid) if on_grid else None
        places = surface.places(data, found) if surface and set(surface.dims) <= set(dims) else []
        if surface and places:
            # Until the cells that hold them are known, these stand for their places on the axes.
            found |= dict(zip(surface.dims, places, strict=True))
        if on_grid and (lacking := [dim for dim in dims if dim not in found]):
            raise DataError(
                f"The observations of {observed.name!r} do not say where they are along "
                f"{listing(lacking)}. Their coordinates are: {listing(data.coords)}."
            )
        for dim in (
            set(data.dims) - {d for at in found.values() for d in at.dims} if on_grid else ()
        ):
            if data.sizes[dim] > 1 and role_of(dim, data[dim].attrs) not in (None, "time"):
                raise DataError(
                    f"The observations of {observed.name!r} run along {dim!r}, and what they "
                    f"measure does not. Select one, as in .sel({dim}=...)."
                )
        moving = any(set(time.dims) & set(position.dims) for position in found.values())
        fixed = not on_grid or (time.ndim < 2 and not moving)
        rows = dict(time.sizes) if fixed else {}
        order = [dim for dim in data.dims if dim not in rows] if on_grid else dims
        layout = Layout(rows, {dim: data.sizes[dim] for dim in order})
        positions = {
            dim: layout.along_sites(position)
            for dim, position in found.items()
            if set(position.dims) <= set(layout.columns)
        }
        count = layout.shape[1]
        if surface and places:
            degrees = [positions[dim] for dim in surface.dims]
            (entries, weights, inside), nearest = surface.stencil(dims, degrees, positions)
            positions |= nearest
        elif on_grid and dims:
            is_wind = observed.operator is None and Frame.of(data.rename(names[0])).is_wind
            entries, weights, inside = stencil(grid, dims, positions, vector=is_wind)
        else:
            entries = np.zeros((count, 1), np.intp) if on_grid else np.arange(count)[:, None]
            weights, inside = np.ones((count, 1)), np.ones(count, bool)
        if (weights.max(1)[inside] > 1 - 1e-12).all():
            entries = np.take_along_axis(entries, weights.argmax(1)[:, None], 1)
            weights = np.ones(entries.shape)
        size = math.prod(grid.shape(dims)) if on_grid else count
        linear = variable is not None and names[0] in system.dynamics.variables
        made = cls(names, field, size, variable, linear, entries, weights, inside, positions)
        return made, layout

    def at(self, sites: Indices) -> Callable[[State], Tensor]:
        """The function from a batch of states to the readings of `sites`, a row for each state."""
        entries, size = self.entries[sites], self.field_size
        if np.array_equal(entries, np.arange(size)[:, None]):
            return lambda fields: self.field(fields).reshape(-1, size)
        corners = torch.as_tensor(entries.T.copy(), device=PLACEMENT.get().device)
        weights = as_tensor(self.weights[sites].T) if len(corners) > 1 else None

        def read(fields: State) -> Tensor:
            flat = self.field(fields).reshape(-1, size)
            if weights is None:
                return flat[:, corners[0]]
            total = flat[:, corners[0]] * weights[0]
            for corner, weight in zip(corners[1:], weights[1:], strict=True):
                total = torch.addcmul(total, flat[:, corner], weight)
            return total

        return read


class _Noting(Mapping[str, Tensor]):
    """Fields that note which of them were asked for."""

    def __init__(self, fields: State, owner: str) -> None:
        self.fields, self.owner, self.asked = fields, owner, dict[str, None]()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.fields:
            raise ModelError(f"{self.owner} asks for {name!r}. {choices(name, self.fields)}")
        self.asked[name] = None
        return self.fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)


class _Operator:
    """A user's function of one state, run on a batch."""

    def __init__(self, function: Callable[[State], Tensor], system: System, name: str) -> None:
        placement, owner = PLACEMENT.get(), f"The operator of {name!r}"
        ones = {n: torch.ones(shape, **placement.options) for n, shape in system.shapes.items()}
        example = _Noting(ones, owner)
        with Guard(placement, lenient=True):
            self.shape = tuple(as_tensor(function(example)).shape)
        if not example.asked:
            raise ModelError(f"{owner} reads nothing of the state.")
        self.function, self.names = function, tuple(example.asked)
        pair = {name: torch.stack([ones[name]] * 2) for name in self.names}
        self.executor = Executor.plan(self._one, pair, placement)

    def _one(self, fields: Rows) -> Rows:
        return {"field": as_tensor(self.function(fields))}

    def __call__(self, fields: State) -> Tensor:
        own = {name: fields[name] for name in self.names}
        first = own[self.names[0]]
        results = self.executor.rows(self._one, own, len(first))
        return results["field"] if results else first.new_full((len(first), *self.shape), math.nan)


def _output_dims(
    observed: Observed, time: xr.DataArray, system: System, shape: tuple[int, ...]
) -> tuple[tuple[str, ...], bool]:
    """The axes of what an operator returns, and whether they are the grid's."""
    data, grid = observed.data, system.dynamics.grid
    own = tuple(str(dim) for dim in data.dims if dim not in time.dims)
    if observed.dims is not None:
        options = {(observed.dims,) if isinstance(observed.dims, str) else tuple(observed.dims)}
    else:
        known = _known_positions(data, grid, grid.sizes).keys()
        spans = {field.dims for field in system.declared.values()}
        options = {dims[first:] for dims in spans for first in range(len(dims))}
        options = {dims for dims in options if set(dims) <= known}
        options |= set() if any(set(own) == set(dims) for dims in options) else {own}
    fitting = [
        (dims, on_grid)
        for dims in options
        for on_grid in [set(dims) <= grid.sizes.keys()]
        if on_grid or set(dims) == set(own)
        if shape == (grid.shape(dims) if on_grid else tuple(data.sizes[dim] for dim in dims))
    ]
    if len(fitting) != 1:
        raise DataError(
            f"The operator of {observed.name!r} returns the shape {shape}, which fits "
            f"{'several' if fitting else 'none'} of these axes: {listing(sorted(options))}. It "
            "must return a field on the grid, or the data at one time; `dims` says which."
        )
    return fitting[0]


def _known_positions(data: xr.DataArray, grid: Grid, dims: Iterable[str]) -> dict[str, xr.Variable]:
    """Where `data` lie along those of `dims` that they have a coordinate for, or need none."""
    found = find_positions(Frame.of(data), Frame.of(grid), list(dims))
    for dim in set(dims) - found.keys():
        axis = grid.coords[dim].variable.to_base_variable()
        if data.sizes.get(dim) == axis.size or axis.size == 1:
            found[dim] = axis if data.sizes.get(dim) == axis.size else axis[0]
    return found
