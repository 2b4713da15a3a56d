"""The items of a sweep, and the job that runs on each."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.errors import ConvergenceWarning, DataError, SettingsError, choices
from mizzle.execution.digest import digest
from mizzle.execution.random import Key
from mizzle.inference.gathering import Piece
from mizzle.io.storage import NETCDF_LOCK
from mizzle.program.tracing import total, trace

Data: TypeAlias = xr.Dataset | xr.DataArray

MAX_ITEMS = 10_000_000
# A checkpoint knows data larger than this by their coordinates and a few items.
_HASHED_BYTES, _SAMPLED_ITEMS = 2**28, 8


@dataclass(frozen=True)
class Items:
    data: Data
    sizes: dict[str, int]

    @classmethod
    def of(cls, data: Data, dim: str | Sequence[str]) -> "Items":
        if not isinstance(data, Data):
            raise DataError(f"sweep takes a Dataset or a DataArray, not a {type(data).__name__}.")
        for name in (dims := [dim] if isinstance(dim, str) else list(dim)):
            if name not in data.dims:
                raise DataError(f"The data have no dimension {name!r}. {choices(name, data.dims)}")
        items = cls(data, {name: data.sizes[name] for name in dims})
        if not dims or not 0 < items.count <= MAX_ITEMS:
            raise SettingsError(f"A sweep takes 1 to {MAX_ITEMS:,} items, not {items.sizes}.")
        return items

    @property
    def count(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def labels(self) -> xr.Dataset:
        coords = self.data.coords.variables.items()
        along = {k: v for k, v in coords if v.dims and set(v.dims) <= self.sizes.keys()}
        with NETCDF_LOCK:
            return xr.Dataset(coords=along).compute()

    def place(self, index: int) -> dict[str, int]:
        indices = np.unravel_index(index, tuple(self.sizes.values()))
        return dict(zip(self.sizes, map(int, indices), strict=True))

    def name(self, index: int) -> str:
        return ", ".join(f"{d} = {self.data.get_index(d)[i]}" for d, i in self.place(index).items())

    @property
    def lazy(self) -> bool:
        return any(array.chunks for array in _arrays(self.data))

    @property
    def varying(self) -> list[Any]:
        """The names of the variables that differ from item to item."""
        return [array.name for array in _arrays(self.data) if self.sizes.keys() & set(array.dims)]

    def sampled(self) -> Iterator[Data]:
        for index in np.unique(np.linspace(0, self.count - 1, _SAMPLED_ITEMS).astype(int)):
            yield _loaded(self.data.isel(self.place(index)))

    def digest(self) -> str:
        if self.data.nbytes <= _HASHED_BYTES:
            return digest(_loaded(self.data))
        return digest(self.labels, list(map(digest, self.sampled())))


def _loaded(data: Data) -> Data:
    # The lock is this thread's, so dask must not read from others.
    with NETCDF_LOCK:
        return data.compute(scheduler="synchronous")


def _arrays(data: Data) -> list[xr.DataArray]:
    return [data] if isinstance(data, xr.DataArray) else list(data.data_vars.values())


def _all_missing(arrays: list[xr.DataArray]) -> bool:
    return bool(arrays) and all(array.variable.isnull().all() for array in arrays)


@dataclass(frozen=True)
class Job:
    function: Callable[..., Any]
    fit: Callable[..., xr.DataTree]
    kept_draws: int
    key: Key
    varying: list[Any]

    def __call__(self, item: tuple[int, Data, dict[str, int]]) -> Piece:
        index, data, place = item
        data = _loaded(data.isel(place))
        if _all_missing([array for array in _arrays(data) if array.name in self.varying]):
            return Piece(notes={"status": "no data"})
        # Few enough bits for a float to hold.
        seed = self.key.child(index).number % 2**53
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            result = self._call(data, seed)
            result = self.fit(result, seed=seed) if callable(result) else result
        observed = getattr(result, "children", {}).get("observed_data")
        if observed is not None and _all_missing(_arrays(observed.to_dataset())):
            return Piece(notes={"status": "no data"})
        return Piece.of(result, self.kept_draws)

    def _call(self, data: Data, seed: int) -> Any:
        seeded = "seed" in inspect.signature(self.function).parameters
        return self.function(data, seed=seed) if seeded else self.function(data)

    def densities(self, items: Items) -> NDArray[np.float64] | None:
        """For a job that returns models: that of a few items' models, each at a draw."""
        found = []
        for data in items.sampled():
            try:
                model = self._call(data, 0)
                if not callable(model):
                    return None
                found.append(float(total(site.log_prob for site in trace(model, seed=0).values())))
            except Exception:  # The sweep itself records it.
                found.append(math.nan)
        return np.array(found)
