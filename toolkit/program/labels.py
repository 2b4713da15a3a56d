"""Named dimensions, and matching DataArrays to them by label."""

import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mizzle.errors import DataError, ModelError, listing
from mizzle.execution.tensors import as_floats
from mizzle.io.matching import are_means, match_labels, with_dimensions

Dims: TypeAlias = str | Sequence[str] | Mapping[str, Any]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Axis:
    """One named dimension. `declared` says that the model, not some data, gave its labels."""

    size: int
    index: "pd.Index[Any] | None" = None
    attrs: Mapping[Any, Any] = field(default_factory=dict)
    declared: bool = False


@dataclass(frozen=True)
class Subset:
    """Some entries of one dimension, each of which stands for `weight` entries."""

    dim: str
    indices: Tensor
    weight: float

    def take(self, tensor: Tensor, dims: Sequence[str] | None) -> Tensor:
        """The entries of `tensor`, whose last axes are the last of `dims`."""
        if not dims or self.dim not in dims:
            return tensor
        axis = dims.index(self.dim) - len(dims)
        repeated = tensor.ndim < -axis or tensor.shape[axis] == 1
        return tensor if repeated else tensor.index_select(axis, self.indices)


class Axes:
    """The dimensions of one model. The first labels that it sees for a name define it."""

    def __init__(self) -> None:
        self.known: dict[str, Axis] = {}
        self._orders: dict[frozenset[str], tuple[str, ...]] = {}
        self._told: set[str] = set()

    def usual_order(self, dims: Sequence[Hashable]) -> tuple[str, ...]:
        """`dims` in the order in which the model first used them together."""
        names = tuple(map(str, dims))
        return self._orders.setdefault(frozenset(names), names)

    def labelled(self, array: Any, dims: Sequence[str] | None) -> Any:
        """A pandas object with labels of its own as a DataArray along `dims`; else `array`."""
        if not isinstance(array, pd.Series | pd.DataFrame) or not dims or len(dims) != array.ndim:
            return array
        indexes = zip(dims, array.axes, strict=True)
        own = {
            dim: np.asarray(index) for dim, index in indexes if not isinstance(index, pd.RangeIndex)
        }
        return xr.DataArray(array.to_numpy(), own, dims)

    def within(self, subset: Subset | None) -> "Axes":
        """These axes, as long as they are in `subset`."""
        if subset is None:
            return self
        shorter = Axes()
        shorter.known = {**self.known, subset.dim: Axis(len(subset.indices))}
        return shorter

    def declare(self, dims: Dims, owner: str) -> tuple[str, ...]:
        """Record the sizes and coordinates in a site's `dims`, and return their names."""
        names = tuple(dims) if isinstance(dims, Iterable) and not isinstance(dims, str) else (dims,)
        for name in names:
            if not isinstance(name, str):
                raise ModelError(
                    f"{owner} has dims without names. Give each axis a name and its size or "
                    "coordinates, as in dims={'station': 8}."
                )
            check_name(name, f"A dimension of {owner}")
        self.usual_order(names)
        if len(set(names)) < len(names):
            raise ModelError(f"{owner} names a dimension twice: {names}.")
        if isinstance(dims, Mapping):
            for name, labels in dims.items():
                self._declare(name, labels, owner)
        return names

    def _declare(self, name: str, labels: Any, owner: str) -> None:
        if isinstance(labels, int | np.integer) and labels >= 0:
            self.require_size(name, int(labels), owner)
            return
        values = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
        if values.ndim != 1:
            raise ModelError(
                f"{owner} must give dimension {name!r} a size, as a whole number, or 1-D "
                "coordinates."
            )
        self.require_size(name, len(values), owner)
        index, known = pd.Index(values), self.known[name].index
        if known is None:
            attrs = labels.attrs if isinstance(labels, xr.DataArray) else {}
            self.known[name] = Axis(len(index), index, attrs, declared=True)
        elif not known.equals(index):
            raise ModelError(
                f"{owner} gives dimension {name!r} other coordinates than it had earlier in the "
                "model. Use the same ones, or another name."
            )

    def require_shape(self, dims: Sequence[str], shape: tuple[int, ...], owner: str) -> None:
        if len(dims) != len(shape):
            raise ModelError(f"{owner} has shape {shape}, which does not fit its dims {dims}.")
        for name, size in zip(dims, shape, strict=True):
            self.require_size(name, size, owner)

    def require_size(self, name: str, size: int, owner: str) -> None:
        known = self.known.setdefault(name, Axis(size))
        if known.size != size:
            raise ModelError(
                f"{owner} has {size} entries along {name!r}, but that dimension has {known.size} "
                "in this model."
            )

    def align(
        self,
        array: xr.DataArray,
        dims: Sequence[str],
        owner: str,
        *,
        gaps: bool = False,
        leading: Sequence[str] = (),
    ) -> NDArray[np.float64]:
        """The values of `array` with its axes in the order of `dims` and its labels in ours.

        With `gaps`, labels that it lacks become NaN; without, they are an error. The dimensions
        `leading` are not the model's, and come first as they are.
        """
        attrs = {name: self.known[name].attrs if name in self.known else {} for name in dims}
        array = with_dimensions(array, {name: {} for name in leading} | attrs)
        if set(array.dims) != {*leading, *dims}:
            raise DataError(
                f"{owner} has dimensions {array.dims}, but the model expects {tuple(dims)}."
            )
        self.usual_order(dims)
        values = as_floats(array.variable.transpose(*leading, *dims).values)
        for axis, name in enumerate(dims, len(leading)):
            positions = self._positions(array, name, owner)
            if positions is None:
                continue
            if not gaps and (positions < 0).any():
                lacking = np.asarray(self.known[name].index)[positions < 0]
                raise DataError(f"{owner} has no value at {name} = {listing(lacking, 3)}.")
            values = values.take(positions, axis)
            values[(slice(None),) * axis + (positions < 0,)] = np.nan
        return values

    def _positions(self, array: xr.DataArray, name: str, owner: str) -> NDArray[np.intp] | None:
        """Where each of our labels lies in `array` (-1 for nowhere); None if they are in order."""
        check_name(name, f"A dimension of {owner}")
        theirs, known = array.indexes.get(name), self.known.get(name)
        if theirs is None or known is None or known.index is None:
            self.require_size(name, array.sizes[name], owner)
            if theirs is not None:
                self.known[name] = Axis(len(theirs), theirs, array[name].attrs)
            return None
        units = (attrs.get("units") for attrs in (known.attrs, array[name].attrs))
        if len(set(filter(None, units))) < 2 and known.index.equals(theirs):
            return None
        means = are_means(array.attrs, (name, "time"))
        positions = match_labels(name, known.index, known.attrs, array[name], owner, means=means)
        unused = len(theirs) - len(np.unique(positions[positions >= 0]))
        if unused == len(theirs):
            raise DataError(
                f"The {name!r} coordinates of {owner} ({listing(theirs, 3)}) do not overlap the "
                f"model's ({listing(known.index, 3)})."
            )
        if unused and not known.declared:
            raise DataError(
                f"{owner} has {unused} labels along {name!r} that the model's earlier data lack. "
                "Select the labels that they share, or rename one of the two dimensions."
            )
        if unused and owner not in self._told:
            self._told.add(owner)
            logger.warning(
                "%s has %d labels along %r outside the model's coordinates. They are left out.",
                owner,
                unused,
                name,
            )
        return positions

    def coordinates(self, dims: Sequence[str]) -> dict[str, Any]:
        """The coordinates of `dims`, as xarray's constructors take them."""
        axes = {name: self.known[name] for name in dims if name in self.known}
        return {
            name: (
                name,
                _storable(axis.index),
                {k: _storable_attribute(v) for k, v in axis.attrs.items()},
            )
            for name, axis in axes.items()
            if axis.index is not None
        }


def _storable(index: "pd.Index[Any]") -> NDArray[Any]:
    """Labels that netCDF can hold: numbers, dates without a zone, or else text."""
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        index = index.tz_convert(None)
    values = np.asarray(index)
    if values.dtype.kind != "O" or all(
        isinstance(v, str) or hasattr(v, "calendar") for v in values
    ):
        return values
    return np.array([str(label) for label in values])


def _storable_attribute(value: object) -> object:
    return value if isinstance(value, str) or np.asarray(value).dtype.kind in "fiu" else str(value)


def check_name(name: str, what: str) -> None:
    """Refuse now a name that a result file could not hold after the fit."""
    if (
        not name.isprintable()
        or not (name[:1].isalnum() or name[:1] == "_")
        or name.endswith(" ")
        or "/" in name
        or name in ("chain", "draw")
    ):
        raise ModelError(
            f"{what} is called {name!r}. A name is text that starts with a letter, a digit or '_', "
            "has no '/', and is neither 'chain' nor 'draw'."
        )
