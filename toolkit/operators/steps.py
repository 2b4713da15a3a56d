"""The linear steps that operators are made of, and their adjoints."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import xarray as xr
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

from mizzle.operators.frames import simplest

_IN_CACHE = 2**17


class Field(NamedTuple):
    """A tensor with a name for each axis. Steps leave the axes in whatever order is cheapest."""

    values: Tensor
    dims: tuple[str, ...]

    def ordered(self, dims: Sequence[str]) -> Tensor:
        """The values along `dims`, with length one where they lack a dimension."""
        own = self.values.permute([self.dims.index(dim) for dim in dims if dim in self.dims])
        return own[tuple(slice(None) if dim in self.dims else None for dim in dims)]


@dataclass(frozen=True, eq=False)
class Matrix:
    """Sparse weights from the flattened dimensions `inputs` to the flattened `outputs`."""

    weights: sparse.csr_array
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    _kept: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kept": {}}

    @property
    def transposed(self) -> "Matrix":
        if "T" not in self._kept:
            self._kept["T"] = Matrix(self.weights.T.tocsr(), self.outputs, self.inputs)
        matrix: Matrix = self._kept["T"]
        return matrix

    def apply(self, x: Field) -> Field:
        rest = [dim for dim in x.dims if dim not in self.inputs]
        others = [x.values.shape[x.dims.index(dim)] for dim in rest]
        columns = x.ordered([*self.inputs, *rest]).reshape(self.weights.shape[1], math.prod(others))
        used, indices, offsets, weights = self._tensors(columns)
        if used is not None:
            columns = columns[used] if columns.is_contiguous() else columns.T[:, used].T
        if not columns.numel():
            rows = columns.new_zeros(len(offsets), columns.shape[1])
        elif len(offsets) == 1:
            rows = weights[None] @ columns
        else:
            # On a CPU, a transposed copy is several times faster in parts that fit the cache.
            whole = columns.is_contiguous() or columns.device.type != "cpu"
            width = columns.shape[1] if whole else max(_IN_CACHE // len(columns), 16)
            parts = [
                embedding_bag(
                    indices, part.contiguous(), offsets, mode="sum", per_sample_weights=weights
                )
                for part in columns.split(width, 1)
            ]
            rows = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return Field(rows.reshape([*self.outputs.values(), *others]), (*self.outputs, *rest))

    def _tensors(self, like: Tensor) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
        """The columns in use if they are few, and the compressed rows over those columns."""
        key = (like.dtype, like.device)
        if key not in self._kept:
            matrix = self.weights
            if matrix.shape[0] == 1:
                matrix.sum_duplicates()  # One row is applied as a dense vector.
            present = np.zeros(matrix.shape[1], bool)
            present[matrix.indices] = True
            few = present.mean() < (0.5 if matrix.shape[0] > 1 else 1)
            columns, places = np.flatnonzero(present), np.empty(len(present), np.int64)
            places[columns] = np.arange(len(columns))
            parts = (columns, places[matrix.indices] if few else matrix.indices, matrix.indptr[:-1])
            used, *rows = (
                torch.from_numpy(x.astype(np.int64, copy=False)).to(like.device) for x in parts
            )
            self._kept[key] = (used if few else None, *rows, torch.from_numpy(matrix.data).to(like))
        tensors: tuple[Tensor | None, Tensor, Tensor, Tensor] = self._kept[key]
        return tensors


@dataclass(frozen=True, eq=False)
class Constant:
    """A labelled array that is copied to a device once."""

    variable: xr.Variable
    _kept: dict[Any, Field] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kept": {}}

    def beside(self, x: Field) -> Tensor:
        """The array, ready to broadcast against `x`."""
        key = (x.values.dtype, x.values.device)
        if key not in self._kept:
            values = torch.from_numpy(np.array(self.variable.to_numpy(), order="C"))
            values = values.to(key[1], key[0] if values.is_floating_point() else None)
            self._kept[key] = Field(values, tuple(map(str, self.variable.dims)))
        return self._kept[key].ordered(x.dims)


def keep(x: Field, mask: Constant | None, otherwise: float = 0.0) -> Field:
    return x if mask is None else Field(torch.where(mask.beside(x), x.values, otherwise), x.dims)


@dataclass(frozen=True, eq=False)
class Average:
    """Weighted means of the cells that have data.

    A row of `matrix` sums to the part of that output which the source covers. An output with less
    than `least` of it covered by data is not `valid`.
    """

    matrix: Matrix
    least: float
    # Weights for the coverage, where those of `matrix` have signs.
    magnitudes: Matrix | None = None
    mask: Constant | None = None
    scale: Constant | None = None
    valid: Constant | None = None
    # Whether those three have been worked out.
    is_bound: bool = False

    @property
    def inputs(self) -> Mapping[str, int]:
        return self.matrix.inputs

    def under(self, mask: xr.Variable | None) -> "Average":
        """This step for inputs that have data where `mask` is true."""
        matrix = self.magnitudes or self.matrix
        if self.is_bound and mask is (self.mask and self.mask.variable):
            return self
        if mask is None:
            sums = np.asarray(matrix.weights.sum(axis=1)).reshape([*matrix.outputs.values()])
            cover = xr.Variable(tuple(matrix.outputs), sums)
        else:
            present = mask.set_dims({**matrix.inputs, **mask.sizes})
            ones = torch.from_numpy(present.to_numpy().astype(np.float64))
            summed = matrix.apply(Field(ones, tuple(map(str, present.dims))))
            cover = xr.Variable(summed.dims, summed.values.numpy())
        enough = cover >= max(self.least - 1e-9, 1e-9)
        scale = enough / cover.where(enough, 1.0)
        valid = simplest(enough)
        whole = np.abs(scale.to_numpy() - enough.to_numpy()).max(initial=0) < 1e-15
        return replace(
            self,
            mask=None if mask is None else Constant(mask),
            scale=None if whole else Constant(scale),
            valid=None if valid is None else Constant(valid),
            is_bound=True,
        )

    def apply(self, x: Field) -> Field:
        return self._scaled(self.matrix.apply(keep(x, self.mask)))

    def adjoint(self, y: Field) -> Field:
        return keep(self.matrix.transposed.apply(self._scaled(keep(y, self.valid))), self.mask)

    def _scaled(self, y: Field) -> Field:
        return y if self.scale is None else Field(y.values * self.scale.beside(y), y.dims)


@dataclass(frozen=True, eq=False)
class Departure:
    """The input less its `mean`, which `spread` repeats along the input's own dimension."""

    mean: Average
    spread: Average
    valid: Constant | None = None

    @property
    def inputs(self) -> Mapping[str, int]:
        return self.mean.inputs

    def under(self, mask: xr.Variable | None) -> "Departure":
        mean = self.mean.under(mask)
        spread = self.spread.under(valid_of(mean))
        valid = valid_of(spread)
        valid = mask if valid is None else valid if mask is None else valid & mask
        return Departure(mean, spread, None if valid is None else Constant(valid))

    def apply(self, x: Field, room: Tensor | None = None) -> Field:
        """The result goes in `room`, if that is given."""
        (own,), (group,) = self.inputs, self.spread.inputs
        means = self.mean.apply(x).ordered([group if dim == own else dim for dim in x.dims])
        groups = torch.from_numpy(self.spread.matrix.weights.indices).to(means.device)
        baseline = torch.index_select(means, x.dims.index(own), groups, out=room)
        return Field(torch.sub(x.values, baseline, out=baseline), x.dims)

    def adjoint(self, y: Field) -> Field:
        y = keep(y, self.valid)
        baseline = self.mean.adjoint(self.spread.adjoint(y))
        return Field(y.values - baseline.ordered(y.dims), y.dims)


@dataclass(frozen=True, eq=False)
class Masking:
    """The input, without the cells where `mask` is false."""

    mask: xr.Variable
    valid: Constant | None = None

    @property
    def inputs(self) -> Mapping[str, int]:
        return {str(dim): size for dim, size in self.mask.sizes.items()}

    def under(self, mask: xr.Variable | None) -> "Masking":
        return Masking(self.mask, Constant(self.mask if mask is None else self.mask & mask))

    def apply(self, x: Field) -> Field:
        return keep(x, self.valid)

    adjoint = apply


Step: TypeAlias = Average | Departure | Masking


def valid_of(step: Step) -> xr.Variable | None:
    return None if step.valid is None else step.valid.variable


def under(steps: Sequence[Step], mask: xr.Variable | None) -> tuple[Step, ...]:
    """`steps`, each for the cells that the one before leaves with data."""
    bound = []
    for step in steps:
        bound.append(step.under(mask))
        mask = valid_of(bound[-1])
    return tuple(bound)


def sparse_rows(indices: Any, weights: Any, columns: int) -> sparse.csr_array:
    """A matrix from the same number of `indices` and `weights` for each row."""
    rows, width = np.shape(indices)
    starts = np.arange(rows + 1) * width
    matrix = sparse.csr_array((np.ravel(weights), np.ravel(indices), starts), (rows, columns))
    # A weight of zero must not let a neighbour's NaN in.
    matrix.eliminate_zeros()
    return matrix
