"""Labelled parameters and initial states, checked and laid out as tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.dynamics.declarations import State
from mizzle.dynamics.grid import Grid
from mizzle.errors import DataError, ModelError, SettingsError, listing
from mizzle.execution.tensors import Value, as_floats, as_tensor
from mizzle.io.matching import with_dimensions
from mizzle.io.options import as_list
from mizzle.io.units import in_units_of
from mizzle.settings import whole_number

if TYPE_CHECKING:
    from mizzle.dynamics.base import Dynamics

Labelled = Mapping[str, Value] | xr.Dataset


@dataclass(frozen=True)
class Batch:
    """The runs that labelled inputs ask for. Tensors have them along one axis, if at all."""

    # Its dimensions and coordinates are those of the runs.
    labels: xr.DataArray
    params: dict[str, xr.DataArray]
    initial: dict[str, xr.DataArray] | None

    @classmethod
    def of(
        cls, dynamics: "Dynamics", initial: Labelled | None, params: Labelled, members: int | None
    ) -> "Batch":
        values = checked_parameters(dynamics, params)
        fields = None if initial is None else checked_fields(dynamics, initial, whole=True)
        outlines = [xr.zeros_like(value, dtype=bool) for value in values.values()]
        for name, field in (fields or {}).items():
            corner = field.isel(dict.fromkeys(dynamics.variables[name].dims, 0), drop=True)
            outlines.append(xr.zeros_like(corner, dtype=bool))
        if members is not None:
            count = whole_number("members", members)
            outlines.append(xr.DataArray(np.zeros(count, bool), dims="member"))
        try:
            outlines = xr.align(xr.DataArray(False), *outlines, join="exact")  # type: ignore[assignment]
        except ValueError as error:
            raise DataError(f"The parameters and initial state do not line up: {error}") from None
        labels = xr.DataArray(False)
        for outline in outlines:
            labels = labels | outline.reset_coords(drop=True)
        if clash := set(labels.dims) & {"time", *dynamics.grid.coords}:
            raise DataError(
                f"A parameter or the initial state runs along {listing(clash)}. Select one value, "
                "as in .isel(time=-1), or rename that dimension to make a run for each."
            )
        return cls(labels, values, fields)

    @property
    def size(self) -> int:
        return self.labels.size

    def parameter_tensors(self) -> State:
        return {name: self._flat(value, ()) for name, value in self.params.items()}

    def initial_tensors(self, dynamics: "Dynamics", generator: torch.Generator) -> State:
        if self.initial is not None:
            return {
                name: self._flat(field, dynamics.variables[name].dims)
                for name, field in self.initial.items()
            }
        params = self.parameter_tensors()
        if not self.labels.dims:
            return dynamics.initial_state(params, generator)
        return own_starts(dynamics, params, self.size, generator)

    def _flat(self, array: xr.DataArray, own: tuple[str, ...]) -> Tensor:
        if array.ndim == len(own):
            return as_tensor(array)
        sizes = dict(self.labels.sizes) | {dim: array.sizes[dim] for dim in own}
        values = array.variable.set_dims(sizes).to_numpy()
        return as_tensor(values.reshape(self.size, *values.shape[self.labels.ndim :]))


def own_starts(
    dynamics: "Dynamics", params: State, count: int, generator: torch.Generator
) -> State:
    """So many of the model's own initial states, along a new first axis."""
    starts = [dynamics.initial_state(row(params, index), generator) for index in range(count)]
    return {n: torch.stack([as_tensor(start[n]) for start in starts]) for n in dynamics.variables}


def row(params: State, index: int | slice) -> State:
    """The parameters of some runs of a flat batch."""
    return {name: value[index] if value.ndim else value for name, value in params.items()}


def checked_parameters(dynamics: "Dynamics", params: Labelled) -> dict[str, xr.DataArray]:
    """Every parameter, in its own units and bounds. A plain list runs along "member"."""
    dynamics.check_names(map(str, params), dynamics.parameters, "parameter")
    values = {}
    for name, parameter in dynamics.parameters.items():
        array = _labelled(params.get(name, parameter.default), (), f"Parameter {name!r}")
        like = {"long_name": f"{name} {parameter.meaning}"}
        array = in_units_of(array, parameter.units, f"Parameter {name!r}", like)
        if not array.size:
            raise DataError(f"Parameter {name!r} has no values.")
        for extreme in (np.min(array.data), np.max(array.data)):
            parameter.check(name, float(extreme))
        values[name] = array
    return values


def split_parameters(
    dynamics: "Dynamics", unknown: Sequence[str] | None, fixed: Mapping[str, float]
) -> tuple[list[str], dict[str, float]]:
    """The parameters to fit, by default all that are not `fixed`; and a value for each of all."""
    checked = checked_parameters(dynamics, fixed)
    if many := [name for name, value in checked.items() if value.size > 1]:
        raise SettingsError(f"A fit takes one value for each fixed parameter: {listing(many)}.")
    free = [name for name in dynamics.parameters if name not in fixed]
    names = free if unknown is None else as_list(unknown)
    dynamics.check_names(names, dynamics.parameters, "parameter")
    if both := [name for name in names if name in fixed]:
        raise SettingsError(f"These parameters are both fixed and unknown: {listing(both)}.")
    return names, {name: float(value.item()) for name, value in checked.items()}


def checked_fields(
    dynamics: "Dynamics", fields: Labelled, *, whole: bool
) -> dict[str, xr.DataArray]:
    """The state's variables in `fields`, on the model's grid and in its units, batch axes first.

    They keep the coordinates that place them, such as a latitude at each point.
    """
    if not isinstance(fields, xr.Dataset):
        dynamics.check_names(fields, dynamics.variables, "variable")
    if whole and (lacking := [name for name in dynamics.variables if name not in fields]):
        raise DataError(f"The initial state lacks {listing(lacking)}. It has {listing(fields)}.")
    checked = {}
    for name in filter(fields.__contains__, dynamics.variables):
        variable, owner = dynamics.variables[name], f"The initial {name!r}"
        value = fields[name]
        if np.ndim(value) == 0 and not isinstance(value, xr.DataArray):
            value = np.full(dynamics.shape(name), float(as_floats(value)))
        array = variable.converted(_labelled(value, variable.dims, owner).rename(name), owner)
        axes = {dim: dynamics.grid.coords[dim].attrs for dim in variable.dims}
        array = with_dimensions(array, axes, squeeze=False)
        batch = [str(dim) for dim in array.dims if dim not in variable.dims]
        values = dynamics.grid.align(array, variable.dims, owner, batch)
        _check_values(values, variable.bounds, dynamics.allows_gaps, owner)
        coords = {dim: array[dim].variable for dim in batch if dim in array.coords}
        for key, label in Grid.of(array, variable.dims).labels.items():
            if label.dtype.kind in "fiu" and label.dims:
                dims = [dim for dim in variable.dims if dim in label.dims]
                label = xr.Variable(dims, dynamics.grid.align(array[key], dims, owner), label.attrs)
            if label.dtype.kind == "f" or not label.dims:
                coords[key] = label
        checked[name] = xr.DataArray(values, coords, (*batch, *variable.dims), attrs=array.attrs)
    return checked


def _check_values(
    values: "np.typing.NDArray[np.float64]", bounds: tuple[float, float], gaps: bool, owner: str
) -> None:
    if bad := int(np.count_nonzero(np.isinf(values) if gaps else ~np.isfinite(values))):
        raise DataError(f"{owner} has {bad:,} missing or infinite values. Fill them first.")
    low, high = bounds
    if (low > -math.inf or high < math.inf) and ((values < low) | (values > high)).any():
        raise ModelError(
            f"{owner} runs from {np.nanmin(values):g} to {np.nanmax(values):g}, outside its "
            f"bounds, {low:g} to {high:g}."
        )


def _labelled(value: Value, dims: tuple[str, ...], owner: str) -> xr.DataArray:
    if isinstance(value, xr.DataArray):
        return value
    try:
        values = as_floats(value.detach().cpu() if isinstance(value, Tensor) else value)
    except DataError as error:
        raise DataError(f"{owner}: {error}") from None
    if values.ndim - len(dims) not in (0, 1):
        raise DataError(
            f"{owner} has shape {values.shape}, but its dims are {dims}, with at most one more in "
            "front. For other batches, give a DataArray."
        )
    return xr.DataArray(values, dims=("member",) * (values.ndim - len(dims)) + dims)
