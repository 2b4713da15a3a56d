"""An outside model's members: read as they are laid out, and written back the same way."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from mizzle.assimilation.timing import time_of
from mizzle.errors import DataError, SettingsError, listing
from mizzle.io.paths import PathLike, check_writable
from mizzle.io.roles import role_of
from mizzle.io.storage import NETCDF_LOCK, reading, replacing

_MEMBER_DIMS = ("member", "realization", "number", "ensemble", "ens")


def read_members(files: Sequence[Path], variables: Sequence[str] | None) -> xr.Dataset:
    """One file for each member, or one file with a dimension of members."""
    opened = []
    for path in files:
        with reading(path) as file, xr.open_dataset(file, decode_coords="all") as data:
            if lacking := [name for name in variables or () if name not in data]:
                raise DataError(f"{path} lacks {listing(lacking)}. It has {listing(data)}.")
            places = [n for n in data if role_of(n, data[n].attrs) in ("latitude", "longitude")]
            placed = data.set_coords(places)
            opened.append((placed if variables is None else placed[list(variables)]).load())
    if len(opened) == 1:
        return opened[0]
    for path, data in zip(files, opened, strict=True):
        if difference := _difference(data, opened[0]):
            raise DataError(f"{path} differs from {files[0]} in {difference}.")
    try:
        return xr.concat(
            opened, "member", data_vars="all", coords="different", compat="equals", join="exact"
        )
    except ValueError as error:
        raise DataError(f"The member files differ in their grid or time: {error}") from None


def _difference(data: xr.Dataset, first: xr.Dataset) -> str | None:
    if odd := set(data.variables) ^ set(first.variables):
        return f"its variables: only one has {listing(odd)}"
    for name, variable in data.variables.items():
        units, expected = variable.attrs.get("units"), first[name].attrs.get("units")
        if units != expected:
            return f"the units of {name!r}: {units!r} against {expected!r}"
        is_grid = name in data.indexes and name not in _MEMBER_DIMS
        if variable.sizes != first[name].sizes or (
            is_grid and not variable.equals(first[name].variable)
        ):
            return f"its grid or time, along {name!r}"
    return None


def at_one_time(members: xr.Dataset) -> xr.Dataset:
    """`members` along a dimension called "member", with their time as a scalar."""
    dim = next((name for name in _MEMBER_DIMS if name in members.dims), None)
    if dim is None or members.sizes[dim] < 2:
        raise SettingsError(
            "An ensemble needs at least two members to have a spread: a file for each, or a "
            f"dimension called 'member'. The dimensions are {dict(members.sizes)}."
        )
    members = members.rename({dim: "member"})
    if (time := time_of(members)) is not None and time.size > 1:
        raise DataError(f"The members hold {time.size} times, and an analysis takes one.")
    return members if time is None else members.squeeze(time.dims)


def destinations(files: Sequence[Path], folder: PathLike) -> list[Path]:
    """Where the analysed copies go. Files of one name keep the folders that tell them apart."""
    paths = [file.resolve() for file in files]
    shared = next(p for p in paths[0].parents if all(p in path.parents for path in paths))
    targets = [check_writable(Path(folder) / path.relative_to(shared)) for path in paths]
    if set(targets) & set(paths):
        raise SettingsError(f"Analysed copies in {folder} would replace the members themselves.")
    return targets


def write_members(analysed: xr.Dataset, files: Sequence[Path], targets: Sequence[Path]) -> None:
    """Copies of `files` in which only the analysed variables differ."""
    import netCDF4

    for index, (source, target) in enumerate(zip(files, targets, strict=True)):
        with replacing(target) as copy, NETCDF_LOCK:
            shutil.copyfile(source, copy)
            with netCDF4.Dataset(copy, "a") as file:
                for name, field in analysed.data_vars.items():
                    stored = file[str(name)]
                    own = field.variable if len(files) == 1 else field.variable[index]
                    dims = ["member" if d in _MEMBER_DIMS else d for d in stored.dimensions]
                    values = np.ma.masked_invalid(own.set_dims(dims).to_numpy())
                    stored[...] = values
                    # Packing wraps round, and a valid range masks, without a word.
                    step = abs(getattr(stored, "scale_factor", 1.0)) * (stored.dtype.kind != "f")
                    kept = np.ma.filled(stored[...].astype(np.float64), np.nan)
                    if not np.allclose(kept, values.filled(np.nan), 1e-6, step + 1e-30, True):
                        raise DataError(
                            f"The analysis of {name!r} does not fit the packing or valid range of "
                            f"{source}. Give it `bounds`, or store it unpacked."
                        )
