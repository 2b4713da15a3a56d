"""`Operator`: a linear map between two frames, for tensors and for DataArrays."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast, overload

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.errors import DataError, ModelError
from mizzle.execution.tensors import as_tensor
from mizzle.io.roles import OBSERVED
from mizzle.operators.frames import Frame, has_gaps, simplest
from mizzle.operators.steps import Departure, Field, Masking, Step, keep, under, valid_of
from mizzle.program.run import CURRENT_RUN

BATCH = "/batch"


class Operator:
    """Takes a tensor whose last axes are `source.dims`, or a DataArray that has those labels.

    Outputs that lie outside the source, or have too little data, are NaN and false in `valid`.
    Make one with `interpolate`, `regrid` and their like, which supply its `steps`, and the `notes`
    that become attributes of the DataArrays that come out.
    """

    def __init__(
        self,
        source: Frame,
        target: Frame,
        steps: Sequence[Step],
        notes: Sequence[Mapping[str, str]] = (),
    ) -> None:
        self.source, self.notes = source, tuple(notes)
        self.steps = under(steps, source.mask)
        self._valid = self.steps[-1].valid if steps else None
        mask = valid_of(self.steps[-1]) if steps else source.mask
        self.target = replace(target, mask=mask)

    def __repr__(self) -> str:
        return f"Operator(from {self.source.sizes} to {self.target.sizes})"

    @property
    def dims(self) -> dict[str, xr.DataArray | int]:
        """The output's dimensions, as `mz.sample` and `mz.deterministic` take them.

        One that has the name of the source's but other labels becomes, say, `observed_time`: a
        model may use both. Observations match it under either name.
        """
        dims: dict[str, xr.DataArray | int] = {}
        for dim, size in self.target.sizes.items():
            ours, theirs = self.target.coords.get(dim), self.source.coords.get(dim)
            same = size == self.source.sizes.get(dim, size)
            same = same and (ours is None or theirs is None or ours.equals(theirs))
            dims[dim if same else OBSERVED + dim] = (
                size if ours is None else xr.DataArray(_without_bounds(ours))
            )
        return dims

    @property
    def valid(self) -> xr.DataArray:
        """Which outputs have a value."""
        mask = xr.Variable((), True) if self.target.mask is None else self.target.mask
        return xr.DataArray(mask.set_dims(self.target.sizes), self.target.labels, name="valid")

    def then(
        self, following: "Operator | Callable[..., Operator]", *args: Any, **kwargs: Any
    ) -> "Operator":
        """This operator and then another, or one to build, as in `.then(time_mean, "year")`."""
        if not isinstance(following, Operator):
            following = following(self.target, *args, **kwargs)
        elif not _same_labels(self.target, following.source):
            raise DataError(
                f"The first operator gives {self.target.sizes}, but the second takes "
                f"{following.source.sizes} with other labels. Build it from the first's `target`."
            )
        mask = following.source.mask
        masking = [] if mask is None or mask is self.target.mask else [Masking(mask)]
        steps = (*self.steps, *masking, *following.steps)
        return Operator(self.source, following.target, steps, (*self.notes, *following.notes))

    @overload
    def __call__(self, values: xr.DataArray) -> xr.DataArray: ...
    @overload
    def __call__(self, values: Tensor) -> Tensor: ...
    def __call__(self, values: Any) -> Any:
        if isinstance(values, xr.DataArray):
            return self._labelled(values)
        if isinstance(values, xr.Dataset):
            raise DataError("An operator takes one variable. For all, use dataset.map(operator).")
        if not isinstance(values, Tensor) or not values.is_floating_point():
            values = as_tensor(values)
        shape = self.source.shape
        if values.shape[values.ndim - len(shape) :] != shape:
            raise ModelError(
                f"The operator takes values whose last axes are {self.source.sizes}, not of shape "
                f"{tuple(values.shape)}."
            )
        gap = math.nan
        if self._valid and (run := CURRENT_RUN.get()) is not None:
            # As for `mz.data`: a gap where nothing is observed must not spoil the gradient.
            run.context.gaps_in_data = True
            gap = 1.0 if run.fill_gaps else gap
        return _linear(values, self, False, gap)

    def _run(self, values: Tensor, adjoint: bool, gap: float) -> Tensor:
        start, end = (self.target, self.source) if adjoint else (self.source, self.target)
        batch = values.shape[: values.ndim - len(start.dims)]
        x = Field(values.reshape(math.prod(batch), *start.shape), (BATCH, *start.dims))
        for step in reversed(self.steps) if adjoint else self.steps:
            x = step.adjoint(x) if adjoint else step.apply(x)
        x = x if adjoint else keep(x, self._valid, gap)
        # A view that is made inside an autograd Function may not be changed in place.
        result = x.ordered((BATCH, *end.dims)).reshape((*batch, *end.shape))
        return result.detach() if self.steps else result.clone()

    def _labelled(self, array: xr.DataArray) -> xr.DataArray:
        used = {d for step in self.steps for d in step.inputs} | set(
            getattr(self.source.mask, "dims", ())
        )
        needed = [dim for dim in self.source.dims if dim in used]
        array = self.source.align(array, "The operator's input", needed)
        dtype = np.float32 if array.dtype == np.float32 else np.float64
        values = np.require(array.to_numpy(), dtype, ["C", "W"])
        dims, steps = tuple(map(str, array.dims)), self.steps
        # In a DataArray NaN is a gap to average around. In a tensor it is a run that failed.
        if has_gaps(values):
            present = xr.Variable(dims, ~np.isnan(values))
            mask = simplest(present if self.source.mask is None else present & self.source.mask)
            steps = under(steps, mask)
        x = Field(torch.from_numpy(values), dims)
        for step in steps:
            if isinstance(step, Departure):
                # NumPy asks for huge pages, which makes a large result far cheaper to fill.
                x = step.apply(x, torch.from_numpy(np.empty(x.values.shape, dtype)))
            else:
                x = step.apply(x)
        x = keep(x, steps[-1].valid if steps else None, math.nan)
        made = [dim for dim in self.target.dims if dim in x.dims]
        order = [*(dim for dim in x.dims if dim not in made), *made]
        passed = set(dims) - {dim for step in steps for dim in step.inputs}
        coords = {n: v for n, v in self.target.labels.items() if set(v.dims) <= set(made) - passed}
        for name, label in array.coords.items():
            is_stale = name in self.source.coords and name not in self.target.coords
            is_replaced = name in order and name not in passed
            is_replaced = is_replaced or (name in coords and coords[str(name)].ndim > 0)
            if set(label.dims) <= passed and not is_stale and not is_replaced:
                coords[str(name)] = label.variable
        coords = {name: _without_bounds(label) for name, label in coords.items()}
        attrs = _noted(array.attrs, self.notes)
        return xr.DataArray(x.ordered(order).numpy(), coords, order, array.name, attrs)


class _Linear(torch.autograd.Function):
    """One node for the whole operator. It stores nothing, and takes a vmap's batch at once."""

    @staticmethod
    def forward(values: Tensor, operator: Operator, adjoint: bool, gap: float) -> Tensor:
        return operator._run(values, adjoint, gap)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.operator, ctx.adjoint, _ = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _linear(gradient, ctx.operator, not ctx.adjoint, 0.0), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _linear(tangent, ctx.operator, ctx.adjoint, 0.0)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int, ...], values: Tensor, *rest: Any) -> tuple[Tensor, int]:
        return _linear(values.movedim(in_dims[0], 0), *rest), 0


def _linear(values: Tensor, *rest: Any) -> Tensor:
    return cast(Tensor, cast(Any, _Linear).apply(values, *rest))


def _same_labels(ours: Frame, theirs: Frame) -> bool:
    if list(ours.sizes.items()) != list(theirs.sizes.items()):
        return False
    shared = [dim for dim in ours.dims if dim in ours.coords and dim in theirs.coords]
    return all(ours.coords[dim].equals(theirs.coords[dim]) for dim in shared)


def _without_bounds(label: xr.Variable) -> xr.Variable:
    attrs = {key: value for key, value in label.attrs.items() if key != "bounds"}
    return xr.Variable(label.dims, label.data, attrs)


def _noted(attrs: Mapping[Any, Any], notes: Sequence[Mapping[str, str]]) -> dict[Any, Any]:
    result = {k: v for k, v in attrs.items() if k not in ("grid_mapping", "cell_measures")}
    for key, text in (item for note in notes for item in note.items()):
        result[key] = f"{result.get(key, '')} {text}".strip() if key == "cell_methods" else text
    return {
        key: value for key, value in result.items() if not (isinstance(value, str) and not value)
    }
