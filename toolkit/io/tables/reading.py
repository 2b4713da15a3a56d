"""`read_table`: the one reader of CSV and other delimited text."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from mizzle.errors import DataError, listing
from mizzle.io.decoding import cells
from mizzle.io.memory import in_bytes
from mizzle.io.names import find_name, split_units
from mizzle.io.options import Options, as_list
from mizzle.io.paths import PathLike, require_file
from mizzle.io.roles import role_of
from mizzle.io.sentinels import find_sentinels
from mizzle.io.tables.body import Body
from mizzle.io.tables.layout import Layout, find_layout
from mizzle.io.tables.lines import SKIPPED, Lines

MAX_TABLE_BYTES = 2**29

logger = logging.getLogger(__name__)


def read_table(
    path: PathLike,
    columns: Sequence[str] | None = None,
    *,
    rows: int | None = None,
    missing: Iterable[float | str] = (),
    decimal: str | None = None,
    date_format: str | None = None,
    calendar: str | None = None,
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    """A table of numbers, dates and text, as a spreadsheet or a script saved it.

    `attrs["units"]` of the result has the units that the header gives.

    path: the file.
    columns: read only these, whatever their letter case in the file.
    rows: how many rows there should be. Rows with nothing in them are left out, unless they are
        needed to make up this number: a failed run looks like that.
    missing: more codes for a missing value, as numbers or text.
    decimal: "." or ",", where the numbers do not show it.
    date_format: as for `strptime`, where the dates could be read two ways.
    calendar: the CF calendar of the dates, if it is not the standard one.
    encoding: that of the text.
    """
    codes = as_list(missing)
    options = Options(
        decimal=decimal, date_format=date_format, calendar=calendar, encoding=encoding
    )
    words = [code for code in codes if isinstance(code, str)]
    table, units = parse_table(path, options, words, columns and as_list(columns), rows)
    _mask_codes(table, [code for code in codes if not isinstance(code, str)], path)
    table.attrs["units"] = units
    return table


def parse_table(
    path: PathLike,
    options: Options,
    missing: Sequence[str],
    columns: Sequence[str] | None = None,
    rows: int | None = None,
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The table with every number as it is written, and the units of its columns."""
    file, words = require_file(path), cells.MISSING | set(missing)
    try:
        layout = find_layout(_read_lines(file, options.encoding), file, words)
        names, units = _column_names(layout, file)
        body = Body(layout, names, words, file)
        table, units = body.parse(columns, options), units | body.units
    except (csv.Error, pd.errors.ParserError) as error:
        raise DataError(f"Cannot read {file} as a table: {error}") from None
    if layout.summary_lines:
        logger.warning(
            "%s ends in totals or notes (line %s), which are left out.",
            file,
            listing(layout.summary_lines, 5),
        )
    spelling = {name: find_name(name, names) for name in map(str, table)}
    stated = {name: units[own] for name, own in spelling.items() if own and own in units}
    return _fit_rows(table, layout, rows, file), stated


def _read_lines(file: Path, encoding: str) -> Lines:
    if (size := file.stat().st_size) > MAX_TABLE_BYTES:
        raise DataError(
            f"{file} has {in_bytes(size)} of text, and the limit for a table is "
            f"{in_bytes(MAX_TABLE_BYTES)}. Split it, or save it as netCDF."
        )
    try:
        with file.open(encoding=encoding) as stream:
            return Lines(stream)
    except UnicodeError:
        raise DataError(
            f"{file} is not text in {encoding.removesuffix('-sig')}. Save it as CSV in UTF-8, or "
            "state its encoding, as in encoding = 'cp1252'."
        ) from None
    except (OSError, LookupError) as error:
        raise DataError(f"Cannot read {file}: {getattr(error, 'strerror', error)}") from None


def _column_names(layout: Layout, file: Path) -> tuple[list[str], dict[str, str]]:
    """A name for each column, empty where it has none, and the units of those that state them."""
    headings = layout.headings
    if len(headings) == len(layout.kinds) - 1 and layout.kinds[-1] is not None:
        # R leaves out the name above its row names, which it quotes.
        first = next((line for n, line in layout.lines.filled() if n >= layout.first), "")
        if not first.startswith('"'):
            raise DataError(f"{file} has {len(headings)} names above {len(layout.kinds)} columns.")
        headings = ["", *headings]
    pairs = [split_units(heading) for heading in headings]
    shared = Counter(re.split(r"\s*[(\[]", heading)[0] for heading in headings)
    names = [
        name if shared[name] <= 1 else full for (name, _), full in zip(pairs, headings, strict=True)
    ]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise DataError(f"{file} has {count} columns called {name!r}. Rename all but one.")
    units = {name: unit for name, unit in pairs if unit and name in names}
    units |= {n: unit for n, unit in zip(names, layout.units, strict=False) if unit.strip("-")}
    return names, units


def _mask_codes(table: pd.DataFrame, codes: list[float], path: PathLike) -> None:
    for name in map(str, table.select_dtypes("number")):
        values = table[name].to_numpy()
        is_position = role_of(name, {}) in ("longitude", "x", "y")
        undeclared = find_sentinels(values, 360 if is_position else 0)
        if (codes or undeclared) and (masked := np.isin(values, [*codes, *undeclared])).any():
            table[name] = np.where(masked, np.nan, values)
        for code in set(undeclared) - set(codes):
            logger.warning(
                "%d values in column %r of %s are left out: %g is a code for a missing value.",
                *((values == code).sum(), name, path, code),
            )


def _fit_rows(table: pd.DataFrame, layout: Layout, rows: int | None, file: Path) -> pd.DataFrame:
    """`table` counted from 0, with its empty rows if that gives it `rows` of them."""
    last = table.index[-1]
    if len(table) == last - layout.first and rows in (None, len(table)):
        return table.reset_index(drop=True)
    nothing = (SKIPPED,) if len(layout.headings) == 1 else (SKIPPED, "")
    others = np.setdiff1d(np.arange(layout.first, len(layout.lines)) + 1, table.index, True)
    blank = [n for n in others.tolist() if layout.lines[n - 1].strip(" ") not in nothing]
    lines = np.sort(np.append(table.index, np.array(blank, np.intp)), kind="stable")
    if rows is not None and len(table) < rows <= len(lines) and lines[rows - 1] >= last:
        table = table.reindex(lines[:rows])
    elif empty := [number for number in blank if number < last]:
        logger.warning(
            "%s has %d rows with no values (line %s), which are left out.",
            *(file, len(empty), listing(empty, 5)),
        )
    return table.reset_index(drop=True)
