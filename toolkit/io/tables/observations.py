"""A table of observations as labelled arrays."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mizzle.errors import DataError
from mizzle.io.arranging.points import ROW, drop_impossible
from mizzle.io.arranging.rows import arrange
from mizzle.io.contents import Contents
from mizzle.io.decoding.flags import apply_flags, find_flags
from mizzle.io.decoding.variables import Decoder
from mizzle.io.options import Options
from mizzle.io.report import Report
from mizzle.io.roles import STATION_NAME, role_of
from mizzle.io.tables.dates import assemble_time, find_parts, with_month_numbers
from mizzle.io.tables.reading import parse_table
from mizzle.io.times import holds_dates

_COUNTERS = re.compile("member|realization|ensemble|run|layer|step|k|index", re.IGNORECASE)


def read_table_contents(path: Path, options: Options, report: Report) -> Contents:
    """The table at `path`, with a dimension for each column that is needed to tell rows apart."""
    words = [code for codes in options.missing.values() for code in codes if isinstance(code, str)]
    table, units = parse_table(path, options, words)
    table = with_month_numbers(table, options.variables[0] if options.variables else "value")
    report.names |= dict.fromkeys(table.columns)
    options, parts = options.spelt_as(list(table.columns)), find_parts(table)
    wanted = [name for name in options.variables or () if name in table]
    parts = {part: name for part, name in parts.items() if name not in wanted or part == "year"}
    contents, flags = _decoded(table, units, list(parts.values()), Decoder(path, options, report))
    for name in wanted:
        if contents.variables[name].dtype.kind == "U":
            raise DataError(
                f"Column {name!r} of {path} holds text such as {table[name].dropna().iloc[0]!r}, "
                "not numbers. If that marks a missing value, state it in `missing`."
            )
    assemble_time(contents, parts, options.calendar or "standard")
    drop_impossible(contents, ROW, report)
    stated = [name for name in contents.variables if name in options.coordinates]
    spare = [name for name in contents.data if contents.role(name) or _COUNTERS.fullmatch(name)]
    arrange(contents, ROW, stated, [n for n in spare if n not in wanted], report, ignored=flags)
    for name in contents.data.keys() - wanted if options.variables else ():
        contents.drop(name)
    for name in list(contents.coordinates):
        is_known = contents.role(name) or name in parts.values() or STATION_NAME.fullmatch(name)
        if is_known and name.lower() not in contents.variables:
            contents.rename(name, name.lower())
    return contents


def _decoded(
    table: pd.DataFrame, units: dict[str, str], labels: list[str], decoder: Decoder
) -> tuple[Contents, list[str]]:
    """The columns as variables along one dimension, and the names of the quality flags."""
    options, contents = decoder.options, Contents(decoder.source, {}, set(), {})
    attributes = {name: {"units": units[name]} if name in units else {} for name in table.columns}
    flags = find_flags(attributes, options.good_flags)
    first = table.iloc[:, 0]
    # A simulator's "t" is its time, where a station's is a temperature.
    if first.name == "t" and first.is_monotonic_increasing and first.is_unique:
        attributes["t"]["axis"] = "T"
    for name, attrs in attributes.items():
        decoder.state(name, attrs)
        values = _as_array(table[name])
        is_label = name in (*labels, *options.coordinates) or values.dtype.kind not in "fiub"
        if name not in (options.variables or ()):
            is_label = is_label or role_of(name, attrs) in ("time", "latitude", "longitude")
        is_data = not is_label and name not in flags
        contents.variables[name] = decoder.decode(name, (ROW,), values, attrs, is_data=is_data)
        if is_label or holds_dates(contents.variables[name]):
            contents.coordinates.add(name)
    apply_flags(contents, flags, options, decoder.report)
    return contents, list(flags)


def _as_array(column: "pd.Series[Any]") -> Any:
    if isinstance(column.dtype, pd.StringDtype) or pd.api.types.infer_dtype(column) == "string":
        codes, distinct = pd.factorize(column)
        return np.array([*distinct, ""])[codes]
    return column.to_numpy(copy=True)
