"""`mz.open_observations`: one clean Dataset from one netCDF file or many."""

import glob
import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from mizzle.errors import DataError, choices, listing
from mizzle.io.masking import mask_invalid
from mizzle.io.storage import PathLike, reading
from mizzle.io.times import claims_time, holds_dates, is_time

MAX_BYTES = 8 * 2**30

logger = logging.getLogger(__name__)


def open_observations(
    paths: PathLike | Iterable[PathLike],
    variables: str | Sequence[str] | None = None,
    units: Mapping[str, str] | None = None,
) -> xr.Dataset:
    """Read a file, a list of files or a glob pattern into memory, joined and sorted by time.

    `variables` reads only those. `units` states or corrects the units of variables and
    coordinates. Fill values and values outside the valid range become NaN.
    """
    files = find_files(paths)
    wanted = [variables] if isinstance(variables, str) else variables
    masked: Counter[str] = Counter()
    datasets = [_read(file, wanted, units or {}, len(files), masked) for file in files]
    for name, count in (+masked).items():
        logger.warning(
            "%s values of %r are unwritten or outside its valid range, and are left out.",
            f"{count:,}",
            name,
        )
    dataset = datasets[0] if len(files) == 1 else _join(datasets, files)
    for name in [*(wanted or ()), *(units or ())]:
        if name not in dataset.variables:
            raise DataError(
                f"There is no variable {name!r} in {files[0]}. {choices(name, dataset.variables)}"
            )
    time = _time_dimension(dataset)
    if time is not None and not dataset.get_index(time).is_monotonic_increasing:
        dataset = dataset.sortby(time)
    # An input's packing would round whatever is derived from it and saved.
    return dataset.drop_encoding()


def find_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    files: list[Path] = []
    for entry in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(entry).expanduser()
        if path.exists() or glob.escape(str(path)) == str(path):
            files.append(path)
        elif matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
            files.extend(map(Path, matches))
        else:
            raise DataError(f"No file matches {entry}.")
    if not files:
        raise DataError("No observation files were given.")
    return list({file.resolve(): file for file in files}.values())


def _read(
    file: Path,
    wanted: Sequence[str] | None,
    units: Mapping[str, str],
    count: int,
    masked: Counter[str],
) -> xr.Dataset:
    with reading(file), xr.open_dataset(file, engine="netcdf4", decode_cf=False) as raw:
        for name in units.keys() & raw.variables.keys():
            raw[name].attrs["units"] = units[name]
        dataset = xr.decode_cf(raw, decode_coords="all", decode_timedelta=False)
        stamp = _time_stamp(dataset)
        if stamp is not None:
            dataset = dataset.set_coords(stamp)
        if wanted is not None:
            if not set(wanted) & set(dataset.variables):
                raise DataError(
                    f"There is no variable {wanted[0]!r} in {file}. "
                    + choices(wanted[0], dataset.data_vars)
                )
            dataset = dataset[[name for name in wanted if name in dataset.variables]]
        if dataset.nbytes * count > MAX_BYTES:
            raise DataError(
                f"The files hold about {dataset.nbytes * count / 2**30:.0f} GiB, and the limit is "
                f"{MAX_BYTES // 2**30} GiB. Read fewer files, or name the variables that you need."
            )
        dataset = dataset.load()
        for variable, array in dataset.data_vars.items():
            dataset[variable], invalid = mask_invalid(array.variable, raw.variables[variable])
            masked[str(variable)] += invalid
    if stamp is None:
        return dataset
    # A file of one moment gains a time axis, so that one file and many have the same layout.
    if "time" in dataset.variables:
        return dataset.expand_dims(stamp)
    return dataset.rename({stamp: "time"}).expand_dims("time")


def _time_dimension(dataset: xr.Dataset) -> str | None:
    found = [
        str(dim) for dim in dataset.dims if dim in dataset.coords and is_time(dim, dataset[dim])
    ]
    return max(found, key=lambda dim: claims_time(dim, dataset[dim]), default=None)


def _time_stamp(dataset: xr.Dataset) -> str | None:
    """The scalar that gives the time of a file with no time axis."""
    along_an_axis = any(c.ndim == 1 and is_time(name, c) for name, c in dataset.coords.items())
    if along_an_axis or "time" in dataset.dims:
        return None
    scalars = {str(name): v for name, v in dataset.variables.items() if v.ndim == 0}
    dates = [name for name, variable in scalars.items() if holds_dates(variable)]
    # Forecast files call their start "time", and mark the time of the data by its standard name.
    for candidates in (
        [name for name, v in scalars.items() if v.attrs.get("standard_name") == "time"],
        [name for name, v in scalars.items() if claims_time(name, v) and name != "t"],
        dates,
    ):
        if len(candidates) == 1:
            return candidates[0]
    return None


def _join(datasets: list[xr.Dataset], files: list[Path]) -> xr.Dataset:
    """Each variable joined along time, from whichever files hold it."""
    time = _time_dimension(datasets[0])
    groups: dict[frozenset[object], list[int]] = {}
    for index, dataset in enumerate(datasets):
        _check_same_grid(datasets[0], dataset, time, files[0], files[index])
        fields = [n for n, array in dataset.data_vars.items() if time is None or time in array.dims]
        groups.setdefault(frozenset(fields), []).append(index)
    joined = [
        _concatenate([datasets[i] for i in group], [files[i] for i in group], time)
        for group in groups.values()
    ]
    try:
        return xr.merge(joined, join="outer", compat="no_conflicts", combine_attrs="drop_conflicts")
    except ValueError as error:
        raise DataError(
            f"These files disagree: {listing(files, 4)}. {str(error).split('. ')[0]}."
        ) from None


def _concatenate(datasets: list[xr.Dataset], files: list[Path], time: str | None) -> xr.Dataset:
    if len(datasets) == 1:
        return datasets[0]
    if time is None:
        raise DataError(
            f"{files[0]} and {files[1]} hold the same variables, but no time to join them along. "
            "Give each a time variable with standard_name = 'time'."
        )
    seen: dict[object, Path] = {}
    for dataset, file in zip(datasets, files, strict=True):
        for name in (time, *dataset.data_vars):
            first, this = (d[name].attrs.get("units") for d in (datasets[0], dataset))
            if first != this:
                raise DataError(
                    f"{name!r} is in {first!r} in {files[0]}, but in {this!r} in {file}."
                )
        for moment in dataset.get_index(time):
            if seen.setdefault(moment, file) != file:
                raise DataError(f"{seen[moment]} and {file} both hold the time {moment}.")
    varying = [
        name
        for name, array in datasets[0].coords.items()
        if array.ndim == 0 and is_time(name, array)
    ]
    try:
        return xr.concat(
            datasets,
            time,
            data_vars="minimal",
            coords=varying or "minimal",
            compat="override",
            join="override",
            combine_attrs="drop_conflicts",
        )
    except (ValueError, TypeError) as error:
        raise DataError(f"Cannot join {listing(files, 4)} along {time!r}: {error}") from None


def _check_same_grid(first: xr.Dataset, other: xr.Dataset, time: str | None, *files: Path) -> None:
    if _time_dimension(other) != time:
        raise DataError(f"{files[0]} and {files[1]} do not have the same time axis.")
    for dim in (first.sizes.keys() & other.sizes.keys()) - {time}:
        if first.sizes[dim] != other.sizes[dim]:
            raise DataError(
                f"{files[1]} is on another grid than {files[0]}: it has {other.sizes[dim]} points "
                f"along {dim!r}, not {first.sizes[dim]}."
            )
    for name in first.coords.keys() & other.coords.keys():
        ours, theirs = first.variables[name], other.variables[name]
        if time in ours.dims or (ours.ndim == 0 and is_time(name, ours)) or ours.equals(theirs):
            continue
        numbers = ours.dtype.kind == theirs.dtype.kind == "f" and ours.shape == theirs.shape
        if not (numbers and np.allclose(ours, theirs, rtol=2e-7, atol=0, equal_nan=True)):
            raise DataError(f"{files[1]} is on another grid than {files[0]}: {name!r} differs.")
