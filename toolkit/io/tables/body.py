"""The rows below a table's header. pandas parses plain numbers, and `cells` all the rest."""

import io
import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mizzle.errors import DataError
from mizzle.io.decoding import cells
from mizzle.io.names import require_name
from mizzle.io.options import Options
from mizzle.io.roles import role_of
from mizzle.io.tables.layout import Kind, Layout, split
from mizzle.io.tables.lines import Numbers

_IDENTIFIER = re.compile(
    r"((station|site|wmo|buoy|stn)[ _]?)?(id|code|name)|station|site|stn|wmo", re.I
)
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?Z?)?")
# pandas is twice as fast on a piece whose tokens stay in the cache.
_CELLS_AT_ONCE = 2**19
_LINES_FOR_THE_DECIMAL_MARK = 500
_CELLS_FOR_THE_KIND = 100


class Body:
    """Its tables have the file's line numbers as their index."""

    def __init__(self, layout: Layout, names: list[str], words: frozenset[str], file: Path) -> None:
        self.layout, self.names, self.words, self.file = layout, names, words, file
        # Those that cells give, as in "45%".
        self.units: dict[str, str] = {}
        self.rows = layout.lines.with_more_than(f'{layout.separator} \t"', layout.first)
        if not len(self.rows):
            raise DataError(f"{file} has column names, but no rows below them.")

    def parse(self, columns: Sequence[str] | None, options: Options) -> pd.DataFrame:
        decimal = options.decimal or self._decimal(columns)
        raw = self._read_all(decimal or ".", options)
        if self.layout.separator == " ":
            self._require_whole_rows(raw)
        parsed = {
            name: self._parse_column(raw[index], index, decimal, options)
            for name, index in self._wanted(raw, columns).items()
        }
        return pd.DataFrame(parsed, raw.index, copy=False)

    def _read_all(self, decimal: str, options: Options) -> pd.DataFrame:
        texts, dates = {}, []
        for index, (name, kind) in enumerate(zip(self.names, self.layout.kinds, strict=False)):
            if _IDENTIFIER.fullmatch(name):
                texts[index] = str
            elif kind == "date" and not (options.date_format or options.calendar):
                seen = (row[index] for row in self.layout.sample[:20] if index < len(row))
                dates += [index] if all(map(_ISO.fullmatch, seen)) else []
        read = partial(self._read, dtype=texts, dates=dates, decimal=decimal)
        count = math.ceil(len(self.rows) * len(self.names) / _CELLS_AT_ONCE)
        if count > 1:
            pieces = [read(rows) for rows in np.array_split(self.rows, count)]
            kinds = {tuple(map(_family, piece.dtypes)) for piece in pieces}
            if len(kinds) == 1:
                return pd.concat(pieces)
        return read(self.rows)

    def _read(
        self, rows: Numbers, dtype: Any, dates: Sequence[int] = (), decimal: str = "."
    ) -> pd.DataFrame:
        lines, separator = self.layout.lines, self.layout.separator
        text = lines.joined(rows)
        # Skipping spaces costs pandas a third more, and `_texts` removes those that it leaves.
        is_padded = b'"' in text or f"{separator} " in lines[int(rows[0])]

        def read(widest: Sequence[int]) -> pd.DataFrame:
            width = max(len(split(lines[number], separator)) for number in widest)
            return pd.read_csv(
                io.BytesIO(text),
                sep=r"\s+" if separator == " " else separator,
                names=range(max(width, len(self.names))),
                dtype=dtype,
                parse_dates=list(dates),
                date_format="ISO8601",
                decimal=decimal,
                na_values=[word for word in self.words if not cells.is_number(word)],
                keep_default_na=False,
                skipinitialspace=is_padded,
                low_memory=False,
            )

        try:
            raw = read(rows[:1].tolist())
        except pd.errors.ParserError:
            # A cell beyond the header must be seen, to tell whether it is data.
            raw = read(rows.tolist())
        if len(raw) != len(rows):
            raise DataError(f"{self.file} has a quotation mark that is never closed.")
        raw.index = pd.Index(rows + 1, copy=False)
        return raw

    def _require_whole_rows(self, raw: pd.DataFrame) -> None:
        width = min(len(self.layout.kinds), raw.shape[1])
        for line in raw.index[raw[width - 1].isna()]:
            if len(split(self.layout.lines[line - 1], " ")) < width:
                raise DataError(
                    f"Line {line} of {self.file} has too few values, and spaces do not show which "
                    "is missing. Write NA in its place."
                )

    def _decimal(self, columns: Sequence[str] | None) -> str | None:
        """Judged on the first rows, and the first that could have a comma. None if none has one."""
        separator, count = self.layout.separator, _LINES_FOR_THE_DECIMAL_MARK
        lines, mark = self.layout.lines, '"' if separator == "," else ","
        if not lines.has(mark) or not len(marked := self.rows[lines.counts(mark)[self.rows] > 0]):
            return None
        raw = self._read(np.union1d(self.rows[:count], marked[:count]), object)
        numeric = [i for i in range(len(self.names)) if self._kind(raw[i], i, None) == "number"]
        texts = {index: self._texts(raw[index].drop_duplicates(), index) for index in numeric}
        wanted = [texts[index] for index in self._wanted(raw, columns).values() if index in texts]
        if not any("," in "".join(column.tolist()) for column in wanted):
            return None
        return cells.decimal_mark(
            pd.concat(texts), separator, lambda label: self._where(label[0])(label[1])
        )

    def _wanted(self, raw: pd.DataFrame, columns: Sequence[str] | None) -> dict[str, int]:
        """The position of each column to read, under the name that it is to have."""
        for index in range(1, raw.shape[1]):
            if not self._name(index) and raw[index].notna().any():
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
                positions = {"index": 0, **positions}
        if columns is None:
            return positions
        return {n: positions[require_name(n, positions, "column", self.file)] for n in columns}

    def _parse_column(
        self, column: cells.Texts, index: int, decimal: str | None, options: Options
    ) -> "pd.Series[Any]":
        """A text that recurs is parsed once, under the line where it first appears."""
        if isinstance(column.dtype, pd.DatetimeTZDtype):
            return column.dt.tz_convert(None)
        if column.dtype.kind in "fiubM":
            return column
        kind, where = self._kind(column, index, options.date_format), self._where(index)
        if kind == "text" and column.dtype == "str":
            labels = pd.Series(list(set(np.asarray(column).tolist())), dtype=str).dropna()
            if self._texts(labels, index).equals(labels):
                return column
        codes = pd.factorize(np.asarray(column, object))[0]
        distinct = column[np.diff(np.maximum.accumulate(codes), prepend=-1) > 0]
        values = self._texts(distinct, index)
        if kind == "number":
            decimal = decimal or cells.decimal_mark(values, self.layout.separator, where)
            values = cells.parse_numbers(values, decimal, where)
        elif kind == "date":
            values = cells.parse_dates(values, where, options.date_format, options.calendar)
        each = values.reindex(distinct.index).array.take(codes, allow_fill=True)
        return pd.Series(each, column.index, copy=False)

    def _texts(self, column: "pd.Series[Any]", index: int) -> cells.Texts:
        """The cells that are not missing, from the column at `index`."""
        texts = column.dropna().astype(str)
        written = texts.tolist()
        # pandas has found the words for a missing value, but for numbers and those that are padded.
        tidy = list(map(str.strip if "".join(written).isascii() else cells.tidy, written))
        if tidy != written or any(map(cells.is_number, self.words - cells.MISSING)):
            texts = pd.Series(tidy, texts.index, dtype=str)
            texts = texts[~texts.isin(self.words)]
        texts, units = cells.without_suffix(texts, role_of(self._name(index), {}))
        self.units |= {self._name(index): units} if units else {}
        return texts

    def _kind(self, column: cells.Texts, index: int, date_format: str | None) -> Kind:
        name = self._name(index)
        if _IDENTIFIER.fullmatch(name):
            return "text"
        spread = column.iloc[:: max(len(column) // _CELLS_FOR_THE_KIND, 1)]
        if spread.count() < len(spread) / 2:
            column = column.dropna()
            spread = column.iloc[:: max(len(column) // _CELLS_FOR_THE_KIND, 1)]
        sample = self._texts(spread, index).tolist()
        stated = date_format and re.search("date|time", name, re.IGNORECASE)
        if sample and (stated or 2 * sum(map(cells.is_date, sample)) > len(sample)):
            return "date"
        return "number" if 2 * sum(map(cells.is_number, sample)) >= len(sample) else "text"

    def _name(self, index: int) -> str:
        return "".join(self.names[index : index + 1]) or "index" * (index == 0)

    def _where(self, index: int) -> cells.Where:
        return lambda line: f"Column {self._name(index)!r} on line {line} of {self.file}"


def _family(dtype: Any) -> str:
    """Pieces of a column in one family can be joined as if they had been read together."""
    return "number" if dtype.kind in "fi" else str(dtype)
