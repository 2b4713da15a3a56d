"""Where the fields of a result go as they are made: into memory, or straight to a file."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xarray as xr

from mizzle.errors import DataError, SettingsError
from mizzle.io.storage import NETCDF_LOCK, PathLike, append_group, replacing, save
from mizzle.program.tracing import MAX_RESULT_BYTES

Attrs = dict[str, Any]

_REPLAYED_NUMBERS = 2**22


@dataclass(frozen=True)
class Plan:
    """A group whose variables, each with its dimensions and attributes, are still to be filled."""

    coords: xr.Dataset
    variables: Mapping[str, tuple[tuple[str, ...], Mapping[str, str]]]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.coords.sizes[dim] for dim in self.variables[name][0])


class Store(Protocol):
    def write(self, group: str, name: str, first: int, values: Any) -> None:
        """Put `values` at the times from `first` on."""


class InMemory:
    def __init__(self, plans: Mapping[str, Plan], dtype: str, attrs: Attrs) -> None:
        size = sum(
            math.prod(plan.shape(name)) for plan in plans.values() for name in plan.variables
        )
        if (size := size * np.dtype(dtype).itemsize) > MAX_RESULT_BYTES:
            raise SettingsError(
                f"This run would keep {size / 2**30:,.1f} GiB in memory; the limit is "
                f"{MAX_RESULT_BYTES // 2**30} GiB. Give `output`, a file to stream it to."
            )
        self.plans, self.attrs = plans, attrs
        self.arrays = {
            (group, name): np.full(plan.shape(name), np.nan, dtype)
            for group, plan in plans.items()
            for name in plan.variables
        }

    def write(self, group: str, name: str, first: int, values: Any) -> None:
        self.arrays[group, name][first : first + len(values)] = values

    def finish(self, groups: Mapping[str, xr.Dataset], attrs: Attrs) -> None:
        filled = {
            group: plan.coords.assign(
                {n: (dims, self.arrays[group, n], own) for n, (dims, own) in plan.variables.items()}
            )
            for group, plan in self.plans.items()
        }
        self.tree = xr.DataTree.from_dict(
            {"/": xr.Dataset(attrs=self.attrs | attrs), **filled, **groups}
        )


class OnDisk:
    """The file is one that `mz.save` could have written."""

    def __init__(self, plans: Mapping[str, Plan], dtype: str, attrs: Attrs, path: Path) -> None:
        import netCDF4

        outline = {group: plan.coords for group, plan in plans.items()}
        save(xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **outline}), path)
        with NETCDF_LOCK:
            self.path, self.file = path, netCDF4.Dataset(path, "a")
            for group, plan in plans.items():
                for name, (dims, own) in plan.variables.items():
                    made = self.file[group].createVariable(name, dtype, dims, fill_value=np.nan)
                    made.setncatts(dict(own))

    def write(self, group: str, name: str, first: int, values: Any) -> None:
        with NETCDF_LOCK:
            self.file[group][name][first : first + len(values)] = values

    def finish(self, groups: Mapping[str, xr.Dataset], attrs: Attrs) -> None:
        with NETCDF_LOCK:
            self.file.setncatts(attrs)
            self.close()
        for group, data in groups.items():
            append_group(self.path, group, data)

    def close(self) -> None:
        with NETCDF_LOCK:
            if self.file.isopen():
                self.file.close()


class Resumable:
    """Passes fields on to a `store`, and keeps them beside a checkpoint for a run that resumes.

    The file is classic netCDF, whose layout never changes, so that a killed job cannot spoil it.
    """

    def __init__(
        self, store: Store, plans: Mapping[str, Plan], dtype: str, checkpoint: Path
    ) -> None:
        import netCDF4

        self.store, self.path = store, _fields_of(checkpoint)
        self.shapes = {
            (g, name): plan.shape(name) for g, plan in plans.items() for name in plan.variables
        }
        self.labels = {key: f"field_{index}" for index, key in enumerate(self.shapes)}
        self.rows: dict[tuple[str, str], int] = {}
        if checkpoint.exists() and not self.path.exists():
            raise DataError(f"{self.path} is gone. Delete {checkpoint} too, to start again.")
        with NETCDF_LOCK:
            if checkpoint.exists():
                self.file = netCDF4.Dataset(self.path, "a")
                return
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = netCDF4.Dataset(self.path, "w", format="NETCDF3_64BIT_DATA")
            # As records, the variables take no room until they are written.
            self.file.createDimension("time", None)
            for key, label in self.labels.items():
                self.file.createDimension(f"{label}_index", math.prod(self.shapes[key][1:]))
                made = self.file.createVariable(label, dtype, ("time", f"{label}_index"))
                made.long_name = "/".join(key)
            self.file.set_fill_off()

    def write(self, group: str, name: str, first: int, values: Any) -> None:
        self.store.write(group, name, first, values)
        self.rows[group, name] = end = first + len(values)
        with NETCDF_LOCK:
            self.file[self.labels[group, name]][first:end] = values.reshape(len(values), -1)

    def saved(self) -> dict[tuple[str, str], int]:
        with NETCDF_LOCK:
            self.file.sync()
        return dict(self.rows)

    def replay(self, rows: dict[tuple[str, str], int]) -> None:
        self.rows = dict(rows)
        for key, count in rows.items():
            stored, shape = self.file[self.labels[key]], self.shapes[key][1:]
            step = max(1, _REPLAYED_NUMBERS // math.prod(shape))
            for first in range(0, count, step):
                with NETCDF_LOCK:
                    values = np.asarray(stored[first : min(first + step, count)])
                self.store.write(*key, first, values.reshape(len(values), *shape))

    def close(self) -> None:
        with NETCDF_LOCK:
            self.file.close()


def discard_unless_saved(checkpoint: Path) -> None:
    """Remove the fields of a `Resumable`, if there is no checkpoint to resume from."""
    if not checkpoint.exists():
        _fields_of(checkpoint).unlink(missing_ok=True)


def _fields_of(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.fields")


@contextlib.contextmanager
def opened_store(
    plans: Mapping[str, Plan], dtype: str, attrs: Attrs, output: PathLike | None
) -> Iterator[InMemory | OnDisk]:
    """A file that is already at `output` stays until the new one is whole."""
    if output is None:
        yield InMemory(plans, dtype, attrs)
        return
    with replacing(output) as path, contextlib.closing(OnDisk(plans, dtype, attrs, path)) as store:
        yield store
