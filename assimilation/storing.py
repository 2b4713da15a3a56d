"""Where the fields of a result go as they are made: into memory, or straight to a file."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from mizzle.errors import SettingsError
from mizzle.io.storage import NETCDF_LOCK, PathLike, replacing, save
from mizzle.program.tracing import MAX_RESULT_BYTES


@dataclass(frozen=True)
class Plan:
    """A group whose variables, each with its dimensions and attributes, are still to be filled."""

    coords: xr.Dataset
    variables: Mapping[str, tuple[tuple[str, ...], Mapping[str, str]]]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.coords.sizes[dim] for dim in self.variables[name][0])


class InMemory:
    def __init__(self, plans: Mapping[str, Plan], dtype: str) -> None:
        size = sum(
            math.prod(plan.shape(name)) for plan in plans.values() for name in plan.variables
        )
        if (size := size * np.dtype(dtype).itemsize) > MAX_RESULT_BYTES:
            raise SettingsError(
                f"This run would keep {size / 2**30:,.1f} GiB in memory; the limit is "
                f"{MAX_RESULT_BYTES // 2**30} GiB. Give `output`, a file to stream it to."
            )
        self.plans = plans
        self.arrays = {
            (group, name): np.full(plan.shape(name), np.nan, dtype)
            for group, plan in plans.items()
            for name in plan.variables
        }

    def write(self, group: str, name: str, first: int, values: Any) -> None:
        self.arrays[group, name][first : first + len(values)] = values

    def finish(self, groups: Mapping[str, xr.Dataset], attrs: dict[str, Any]) -> None:
        filled = {
            group: plan.coords.assign(
                {n: (dims, self.arrays[group, n], own) for n, (dims, own) in plan.variables.items()}
            )
            for group, plan in self.plans.items()
        }
        self.tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **filled, **groups})


class OnDisk:
    """The file is one that `mz.save` could have written."""

    def __init__(self, plans: Mapping[str, Plan], dtype: str, path: Path) -> None:
        import netCDF4

        save(xr.DataTree.from_dict({group: plan.coords for group, plan in plans.items()}), path)
        with NETCDF_LOCK:
            self.path, self.file = path, netCDF4.Dataset(path, "a")
            for group, plan in plans.items():
                for name, (dims, attrs) in plan.variables.items():
                    made = self.file[group].createVariable(name, dtype, dims, fill_value=np.nan)
                    made.setncatts(dict(attrs))

    def write(self, group: str, name: str, first: int, values: Any) -> None:
        with NETCDF_LOCK:
            self.file[group][name][first : first + len(values)] = values

    def finish(self, groups: Mapping[str, xr.Dataset], attrs: dict[str, Any]) -> None:
        with NETCDF_LOCK:
            self.file.setncatts(attrs)
            self.close()
            for group, data in groups.items():
                data.drop_encoding().to_netcdf(self.path, "a", group=group, engine="netcdf4")

    def close(self) -> None:
        with NETCDF_LOCK:
            if self.file.isopen():
                self.file.close()


@contextlib.contextmanager
def opened_store(
    plans: Mapping[str, Plan], dtype: str, output: PathLike | None
) -> Iterator[InMemory | OnDisk]:
    """A file that is already at `output` stays until the new one is whole."""
    if output is None:
        yield InMemory(plans, dtype)
        return
    with replacing(output) as path, contextlib.closing(OnDisk(plans, dtype, path)) as store:
        yield store


def open_lazily(path: PathLike, *, dated: bool) -> xr.DataTree:
    with NETCDF_LOCK:
        tree = xr.open_datatree(Path(path).expanduser(), engine="netcdf4", decode_times=dated)
    for name in ("mizzle_format", "mizzle_container", "mizzle_numbers"):
        del tree.attrs[name]
    return tree
