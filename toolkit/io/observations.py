"""`mz.open_observations`: one clean Dataset from netCDF files or tables."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from mizzle.errors import DataError, listing
from mizzle.io.arranging.coordinates import finish, standardise
from mizzle.io.arranging.joining import join
from mizzle.io.arranging.points import tidy_points
from mizzle.io.arranging.selection import select
from mizzle.io.arranging.time_axes import sort_by_time
from mizzle.io.contents import Contents
from mizzle.io.formats import is_table
from mizzle.io.memory import require_room
from mizzle.io.names import find_name, require_name
from mizzle.io.netcdf.file import open_netcdf
from mizzle.io.options import Options
from mizzle.io.paths import PathLike, find_files, require_file
from mizzle.io.report import Report
from mizzle.io.tables.observations import read_table_contents

Codes = float | str | Sequence[float | str]


def open_observations(
    paths: PathLike | Iterable[PathLike],
    variables: str | Sequence[str] | None = None,
    units: Mapping[str, str] | None = None,
    *,
    select: Mapping[str, Any] | None = None,
    time: str | None = None,
    calendar: str | None = None,
    coordinates: str | Sequence[str] | None = None,
    group: str | None = None,
    missing: Codes | Mapping[str, Codes] | None = None,
    valid_range: Mapping[str, Sequence[float]] | None = None,
    good_flags: Mapping[str, int | Sequence[int]] | None = None,
    ignore: str | Sequence[str] | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    lazy: bool = False,
    memory: int | None = None,
) -> xr.Dataset:
    """Read a file, a list of files or a glob pattern into memory, as one Dataset.

    Files are netCDF or CSV. What is not data becomes NaN, and the log counts it. Time comes first
    and ascends, as do horizontal axes. Most arguments say what a file does not.

    paths: the files. Those that differ in time, variable, station, level or member are joined.
    variables: read only these.
    units: for variables and coordinates, as in {"step": "hours since 1996-01-05"}.
    select: for each coordinate, one label, a list, or a slice that includes both its ends.
    time: the variable that holds the time, or a pattern such as "%Y%m%d" in each file's name.
    calendar: the CF calendar of the dates.
    coordinates: variables that are labels. In a table they become the dimensions.
    group: the netCDF group to read.
    missing: codes for a missing value, for all variables or by name.
    valid_range: [low, high] by name, in place of the file's own.
    good_flags: for each quality flag, the values to keep.
    ignore: checks to leave out, of "valid_range", "flags" and "sentinels".
    decimal, date_format, encoding: how text is written, where that is in doubt.
    lazy: leave netCDF variables on disk, and read only the slices that are used.
    memory: the most bytes that the result may take.
    """
    arguments = dict(locals())
    dataset, report = read_observations(arguments.pop("paths"), Options.parse(**arguments))
    report.log([str(name) for name in dataset.data_vars])
    return dataset


def read_observations(
    paths: PathLike | Iterable[PathLike], options: Options
) -> tuple[xr.Dataset, Report]:
    """The Dataset, and an account of how it was read."""
    files, report = find_files(paths), Report()
    read = _read_all(files, options, report)
    source = listing(files, 1)
    for name in options.mentioned:
        require_name(name, report.names, "variable", source)
    # Files that hold none of the variables, or none of the period, have nothing to add.
    useful = [c for c in read if _holds_wanted(c, options) and 0 not in c.sizes.values()]
    if not useful:
        what = f"within {dict(options.select)}" if options.select else "in it"
        raise DataError(f"{source} has no data {what}.")
    del read
    contents = useful[0] if len(useful) == 1 else join(useful, options.memory)
    sort_by_time(contents, report)
    select(contents, options.select)
    finish(contents)
    for name in options.variables or ():
        if (own := find_name(name, contents.data)) and own != name:
            contents.rename(own, name)
            report.masked[name] = report.masked[own]
    for key in [key for key in contents.attrs if key.startswith("mizzle_") or key == "coordinates"]:
        del contents.attrs[key]
    return contents.to_dataset(), report


def _read_all(files: list[Path], options: Options, report: Report) -> list[Contents]:
    """Each file's contents. Sizes are totalled first if the files so far suggest too much."""
    read: list[Contents] = []
    used, measured = 0, False
    for file in files:
        if is_table(file):
            contents = read_table_contents(file, options, report)
            used += sum(variable.nbytes for variable in contents.variables.values())
            require_room(used, options.memory, f"The files up to {file}")
        else:
            with open_netcdf(file, options, report) as opened:
                used += opened.nbytes
                if not measured and used / (len(read) + 1) * len(files) > options.memory / 2:
                    require_room(_total_bytes(files, options), options.memory, listing(files, 1))
                    measured = True
                contents = opened.read()
            tidy_points(contents, report)
        standardise(contents, options, report)
        read.append(contents)
    return read


def _total_bytes(files: list[Path], options: Options) -> int:
    total = 0
    for file in files:
        if is_table(file):
            total += require_file(file).stat().st_size
        else:
            with open_netcdf(file, options, Report()) as opened:
                total += opened.nbytes
    return total


def _holds_wanted(contents: Contents, options: Options) -> bool:
    return any(
        find_name(name, contents.variables) for name in options.variables or contents.variables
    )
