"""`read_table`: the one reader of CSV and other delimited text."""

import csv
import io
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mizzle.errors import DataError, listing
from mizzle.io import cells
from mizzle.io.memory import in_bytes
from mizzle.io.names import require_name, split_units
from mizzle.io.options import Options, as_list
from mizzle.io.paths import PathLike, require_file
from mizzle.io.roles import role_of
from mizzle.io.sentinels import find_sentinels
from mizzle.io.table_layout import SKIPPED, Layout, find_layout, split

MAX_TABLE_BYTES = 2**29
IDENTIFIER = re.compile(
    r"((station|site|wmo|buoy|stn)[ _]?)?(id|code|name)|station|site|stn|wmo", re.I
)
_POSITION = re.compile(r"lon|long|longitude|x|y", re.IGNORECASE)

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

    `columns` reads only those, whatever their letter case in the file. Rows with nothing in them
    are left out, unless they are needed to make up `rows`: a failed run looks like that. `missing`
    adds codes for a missing value. `attrs["units"]` has the units that the header gives.
    """
    codes = as_list(missing)
    options = Options(
        decimal=decimal, date_format=date_format, calendar=calendar, encoding=encoding
    )
    words = [code for code in codes if isinstance(code, str)]
    table, units = parse_table(path, options, words, columns, rows)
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
        layout = find_layout(_read_text(file, options.encoding), file, words)
        names, units = _column_names(layout, file)
        body = _Body(layout, names, words, file)
        table, units = body.parse(columns, options.decimal, options), units | body.units
    except (csv.Error, pd.errors.ParserError) as error:
        raise DataError(f"Cannot read {file} as a table: {error}") from None
    if layout.summary_lines:
        logger.warning(
            "%s ends in totals or notes (line %s), which are left out.",
            file,
            listing(layout.summary_lines, 5),
        )
    spelling = {name: require_name(name, names, "column", file) for name in map(str, table)}
    stated = {name: units[own] for name, own in spelling.items() if own in units}
    return _fit_rows(table, layout, rows, file), stated


def _read_text(file: Path, encoding: str) -> str:
    if (size := file.stat().st_size) > MAX_TABLE_BYTES:
        raise DataError(
            f"{file} has {in_bytes(size)} of text, and the limit for a table is "
            f"{in_bytes(MAX_TABLE_BYTES)}. Split it, or save it as netCDF."
        )
    try:
        return file.read_text(encoding=encoding)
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
        first = next(line for line in layout.body if line.strip(f" {SKIPPED}"))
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


class _Body:
    """The rows below the header. pandas parses plain numbers, and `cells` all the rest."""

    def __init__(self, layout: Layout, names: list[str], words: frozenset[str], file: Path) -> None:
        self.layout, self.names, self.words, self.file = layout, names, words, file
        self.units: dict[str, str] = {}
        filler = f'{layout.separator} \t"{SKIPPED}'
        filled = list(map(bool, map(str.strip, layout.body, itertools.repeat(filler))))
        self.lines = list(itertools.compress(layout.body, filled))
        self.numbers = layout.first + np.flatnonzero(filled)
        if not self.lines:
            raise DataError(f"{file} has column names, but no rows below them.")

    def parse(
        self, columns: Sequence[str] | None, decimal: str | None, options: Options
    ) -> pd.DataFrame:
        raw = self._read(decimal or ".")
        wanted = self._wanted(raw, columns)
        # Each distinct text is parsed once, under the line where it first appears.
        words = [index for index in wanted.values() if raw[index].dtype.kind not in "fiub"]
        distinct = {index: raw[index].dropna().drop_duplicates() for index in words}
        texts = {index: self._texts(column, index) for index, column in distinct.items()}
        kinds = {i: self._kind(i, raw[i].dropna(), options.date_format) for i in words}
        numeric = [index for index, kind in kinds.items() if kind == "number"]
        if decimal is None and any(texts[i].str.contains(",", regex=False).any() for i in numeric):
            return self.parse(columns, self._decimal(raw, numeric), options)
        for index, column in texts.items():
            if kinds[index] == "number":
                column = cells.parse_numbers(column, decimal or ".", self._where(index))
            elif kinds[index] == "date":
                column = cells.parse_dates(
                    column, self._where(index), options.date_format, options.calendar
                )
            values = column.reindex(distinct[index].index).set_axis(distinct[index])
            raw[index] = values.reindex(raw[index]).set_axis(raw.index)
        return pd.DataFrame({name: raw[index] for name, index in wanted.items()})

    def _read(self, decimal: str, *, as_text: bool = False) -> pd.DataFrame:
        separator = self.layout.separator
        # A cell beyond the header must be seen, not dropped or taken for an index.
        widest = max(map(str.count, self.lines, itertools.repeat(separator))) + 1
        if separator == " ":
            widths = [len(split(x, " ") if '"' in x else x.split()) for x in self.lines]
            widest = max(widths)
            if min(widths) < len(self.layout.kinds):
                raise DataError(
                    f"Line {self.numbers[np.argmin(widths)]} of {self.file} has too few values, "
                    "and spaces do not show which is missing. Write NA in its place."
                )
        labels = {i: str for i, name in enumerate(self.names) if IDENTIFIER.fullmatch(name)}
        raw = pd.read_csv(
            io.StringIO("\n".join(self.lines)),
            sep=r"\s+" if separator == " " else separator,
            names=range(max(widest, len(self.names))),
            dtype=str if as_text else labels,
            decimal=decimal,
            na_values=[word for word in self.words if not cells.is_number(word)],
            keep_default_na=False,
            skipinitialspace=True,
            low_memory=False,
        )
        if len(raw) != len(self.lines):
            raise DataError(f"{self.file} has a quotation mark that is never closed.")
        return raw.set_axis(self.numbers)

    def _wanted(self, raw: pd.DataFrame, columns: Sequence[str] | None) -> dict[str, int]:
        """The position of each column to read, under the name that it is to have."""
        for index in range(1, raw.shape[1]):
            if not "".join(self.names[index : index + 1]) and raw[index].notna().any():
                stray = self._texts(raw[index], index)
                if len(stray) and (index >= len(self.names) or cells.is_number(stray.iloc[0])):
                    raise DataError(
                        f"Line {stray.index[0]} of {self.file} has {stray.iloc[0]!r} in column "
                        f"{index + 1}, which has no name. Name it, or quote cells that hold "
                        f"{self.layout.separator!r}."
                    )
        positions = {name: index for index, name in enumerate(self.names) if name}
        # A first column with no name is an index, which is worth keeping unless it counts rows.
        if not self.names[0] and raw[0].notna().any():
            counts = raw[0].dtype.kind == "i" and raw[0].iloc[0] in (0, 1)
            if not (counts and raw[0].is_monotonic_increasing):
                self.names[0] = "index"
                positions = {"index": 0, **positions}
        if columns is None:
            return positions
        return {n: positions[require_name(n, positions, "column", self.file)] for n in columns}

    def _texts(self, column: "pd.Series[Any]", index: int) -> cells.Texts:
        """The cells that are not missing, from the column at `index`."""
        tidy = column.dropna().astype(str).map(cells.tidy).astype(str)
        name = "".join(self.names[index : index + 1])
        texts, units = cells.without_suffix(tidy[~tidy.isin(self.words)], role_of(name, {}))
        self.units |= {name: units} if units else {}
        return texts

    def _kind(self, index: int, column: cells.Texts, date_format: str | None) -> str:
        if IDENTIFIER.fullmatch(self.names[index]):
            return "text"
        sample = self._texts(column.iloc[:: max(len(column) // 100, 1)], index)
        stated = date_format and re.search("date|time", self.names[index], re.IGNORECASE)
        if len(sample) and (stated or 2 * sum(map(cells.is_date, sample)) > len(sample)):
            return "date"
        return "number" if 2 * sum(map(cells.is_number, sample)) >= len(sample) else "text"

    def _decimal(self, raw: pd.DataFrame, unparsed: list[int]) -> str:
        text = self._read(".", as_text=True)
        numeric = {*unparsed, *(i for i in range(raw.shape[1]) if raw[i].dtype.kind == "f")}
        numbers = pd.concat(
            {index: self._texts(text[index].head(5000), index) for index in numeric}
        )
        return cells.decimal_mark(
            numbers, self.layout.separator, lambda label: self._where(label[0])(label[1])
        )

    def _where(self, index: int) -> cells.Where:
        return lambda line: f"Column {self.names[index]!r} on line {line} of {self.file}"


def _mask_codes(table: pd.DataFrame, codes: list[float], path: PathLike) -> None:
    for name in map(str, table.select_dtypes("number")):
        values = table[name].to_numpy()
        undeclared = find_sentinels(values, 360 if _POSITION.fullmatch(name) else 0)
        if (masked := np.isin(values, [*codes, *undeclared])).any():
            table[name] = np.where(masked, np.nan, values)
        for code in set(undeclared) - set(codes):
            logger.warning(
                "%d values in column %r of %s are left out: %g is a code for a missing value.",
                *((values == code).sum(), name, path, code),
            )


def _fit_rows(table: pd.DataFrame, layout: Layout, rows: int | None, file: Path) -> pd.DataFrame:
    """`table` counted from 0, with its empty rows if that gives it `rows` of them."""
    last = table.index[-1]
    if len(table) == last + 1 - layout.first and rows in (None, len(table)):
        return table.reset_index(drop=True)
    nothing = (SKIPPED,) if len(layout.headings) == 1 else (SKIPPED, "")
    body = enumerate(layout.body, layout.first)
    lines = [number for number, line in body if line.strip(" ") not in nothing]
    if rows is not None and len(table) < rows <= len(lines) and lines[rows - 1] >= last:
        table = table.reindex(lines[:rows])
    elif empty := [number for number in np.setdiff1d(lines, table.index) if number < last]:
        logger.warning(
            "%s has %d rows with no values (line %s), which are left out.",
            *(file, len(empty), listing(empty, 5)),
        )
    return table.reset_index(drop=True)
