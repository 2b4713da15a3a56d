"""Where the table lies in a text file: its separator, its header and the kind of each column."""

import csv
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from mizzle.errors import DataError
from mizzle.io.decoding.cells import MISSING, is_date, is_number, tidy
from mizzle.io.tables.lines import SKIPPED, Lines
from mizzle.io.units import parse_units

SAMPLE_LINES = 200
# In order of preference: decimal commas beside semicolons also split every line evenly.
SEPARATORS = ("\t", ";", "|", ",", " ")
_NEARLY_A_NUMBER = re.compile(r"([<>~]=? ?|(about|approx\.?|ca?\.) )-?[\d.,]+", re.IGNORECASE)
_SUMMARY = re.compile(r"(grand )?(total|sum|mean|average)s?:?", re.IGNORECASE)

Kind: TypeAlias = Literal["number", "date", "text"]
Row: TypeAlias = list[str]


@dataclass(frozen=True)
class Layout:
    """The data start at `lines[first]`. Any line after that which is not data is SKIPPED."""

    separator: str
    headings: Row
    units: Row
    kinds: list[Kind | None]
    # The first rows of data.
    sample: list[Row]
    lines: Lines
    first: int
    # Counted from 1, for messages.
    summary_lines: list[int]


def split(line: str, separator: str) -> Row:
    stripped = line.strip().replace("\t", " ") if separator == " " else line
    if '"' in line:
        cells = next(csv.reader([stripped], delimiter=separator, skipinitialspace=True), [])
    else:
        cells = stripped.split(None if separator == " " else separator)
    return list(map(str.strip if line.isascii() else tidy, cells))


def find_layout(lines: Lines, path: Path, missing: frozenset[str]) -> Layout:
    sample = dict(itertools.islice(lines.filled(), SAMPLE_LINES))
    if not sample:
        raise DataError(f"{path} is empty.")
    if stated := re.fullmatch(r'"?sep=(.)"?\W*', sample[min(sample)], re.IGNORECASE):
        del sample[min(sample)]
    # A lone column has no separator, though its decimal commas may look like one.
    for separator in (stated[1],) if stated else (*_likely_separator(list(sample.values())), ";"):
        rows = {n: row for n, line in sample.items() if any(row := split(line, separator))}
        kinds = _column_kinds(list(rows.values()), missing)
        if labels := _header_lines(rows, kinds, missing):
            break
    else:
        raise DataError(
            f"Cannot find a table in {path}. It needs a line of column names, and rows of numbers "
            "below that."
        )
    units: Row = []
    if len(labels) > 1 and _are_units(rows[labels[-1]], rows[labels[-2]], kinds):
        units = [cell.strip("()[] ") for cell in rows[labels[-1]]]
    header = labels[-2 if units else -1]
    first = labels[-1] + 1
    for number in [n for n in lines.replaced if n >= first] if kinds[0] == "text" else ():
        # A name such as "#1" is no comment.
        line = lines.as_written(number)
        if re.match(r"#\w", line) and len(split(line, separator)) >= len(kinds):
            lines[number] = line
    for label in {header, labels[-1]}:
        lines.replaced |= dict.fromkeys(lines.repeats(label), SKIPPED)
    footer = _drop_footer(lines, first, separator, kinds)
    last = lines[len(lines) - 1].strip()
    if last not in ("", SKIPPED) and len(split(lines[len(lines) - 1], separator)) < len(kinds):
        raise DataError(f"{path} stops in the middle of its last row. It may be truncated.")
    data = [row for n, row in rows.items() if n >= first and lines[n] != SKIPPED]
    kinds = _column_kinds(data, missing)
    return Layout(separator, rows[header], units, kinds, data, lines, first, footer)


def _likely_separator(lines: list[str]) -> list[str]:
    """The one that splits the most lines into the same number of cells, if any does."""
    counts: dict[str, int] = {}
    for separator in SEPARATORS:
        if separator == " " and counts:
            break
        if any(separator in line for line in lines):
            widths = Counter(len(split(line, separator)) for line in lines[len(lines) // 8 :][::-1])
            width, count = widths.most_common(1)[0]
            if width > 1:
                counts[separator] = count
    return [max(counts, key=counts.__getitem__)] if counts else []


def _kind(cell: str, missing: frozenset[str] = MISSING) -> Kind | None:
    if cell in missing:
        return None
    return "date" if is_date(cell) else "number" if is_number(cell.rstrip("% ")) else "text"


def _column_kinds(rows: list[Row], missing: frozenset[str]) -> list[Kind | None]:
    """What most cells of each column hold, judged on the last rows, which are not titles."""
    widths = Counter(len(row) for row in reversed(rows))
    width = widths.most_common(1)[0][0] if rows else 0
    full = [row[:width] for row in rows if len(row) >= width]
    kinds: list[Kind | None] = []
    for column in zip(*full[-20:], strict=True):
        found = Counter(_kind(cell, missing) for cell in column)
        typed: Kind = "number" if found["number"] >= found["date"] else "date"
        mostly = found[typed] and found[typed] * 3 >= found["text"]
        kinds.append(typed if mostly else "text" if found["text"] else None)
    return kinds


def _header_lines(
    rows: dict[int, Row], kinds: list[Kind | None], missing: frozenset[str]
) -> list[int]:
    """The lines of labels just above the data: names, perhaps with groups above or units below."""
    typed = [index for index, kind in enumerate(kinds) if kind in ("number", "date")]
    labels: list[int] = []
    for number, row in rows.items() if typed else ():
        cells = [row[index] if index < len(row) else "" for index in typed]
        values = sum(_kind(cell, missing) in ("number", "date") for cell in cells)
        words = sum(_kind(cell, missing) == "text" for cell in cells)
        # pandas leaves its index without a name, and R leaves out the cell as well.
        nameless = len(cells) > 1 and (not row[0] or 1 < len(row) == len(kinds) - 1)
        is_full = sum(map(bool, cells)) + nameless >= len(cells)
        if not labels:
            if is_full and (not values or _names_by_number(row, kinds)):
                labels.append(number)
            elif values == len(cells) > 1:
                break
        elif values > words or (not words and any(cell not in "-" for cell in cells)):
            return labels
        # A row of both is either a detail above the header, or data with a word in them.
        elif values or any(map(_NEARLY_A_NUMBER.fullmatch, cells)):
            continue
        elif number == labels[-1] + 1 and _is_a_named_row(row, rows[labels[-1]], kinds):
            return labels
        elif is_full or _are_units(row, rows[labels[-1]], kinds):
            labels.append(number)
    return []


def _is_a_named_row(row: Row, header: Row, kinds: list[Kind | None]) -> bool:
    """Whether `row` is data like "Oslo,trace", with a word for its number, and not more header."""
    names = [cell for cell, kind in zip(row, kinds, strict=False) if kind == "text"]
    is_whole = len(set(filter(None, header))) >= len(kinds)
    return (
        is_whole and bool(names) and not any(name in MISSING or name[0] in "([" for name in names)
    )


def _names_by_number(row: Row, kinds: list[Kind | None]) -> bool:
    """Whether `row` is a header such as "station,1990,1991" or "0,1,2"."""
    numbers = [cell for cell in row if is_number(cell) or is_date(cell)]
    if row == [str(index) for index in range(len(row))]:
        return len(row) > 1
    whole = all(cell.isdigit() or is_date(cell) for cell in numbers)
    worded = any(
        _kind(cell) != kind != "text" for cell, kind in zip(row, kinds, strict=False) if kind
    )
    years = len(numbers) == 2 and all(re.fullmatch(r"(19|20)\d\d", cell) for cell in numbers)
    counting = (
        whole and len(numbers) > 2 and numbers == sorted(set(numbers), key=lambda n: (len(n), n))
    )
    return len(numbers) < len(row) and (worded or counting or years)


def _are_units(row: Row, above: Row, kinds: list[Kind | None]) -> bool:
    cells = [cell for cell, kind in zip(row, kinds, strict=False) if kind == "number"]
    known = [not cell or cell[0] in "([" or parse_units(cell) is not None for cell in cells]
    names = [cell for cell in above if cell]
    telling = any(re.search("/|%|°|^deg", cell) and parse_units(cell) is not None for cell in cells)
    return len(set(names)) == len(names) and (telling or 2 * sum(known) > len(known))


def _drop_footer(lines: Lines, first: int, separator: str, kinds: list[Kind | None]) -> list[int]:
    """Skip the totals and notes at the end, and give their numbers, counted from 1."""
    dropped = []
    for index in reversed(range(first, len(lines))):
        row = split(lines[index], separator)
        cells = [cell for cell in row if cell]
        if cells in ([], [SKIPPED]):
            continue
        wordy = _kind(cells[0]) == "text" and bool(row[0]) and kinds[0] != "text"
        wordy = wordy or (len(row) == 1 and " " in cells[0])
        if not (_SUMMARY.fullmatch(cells[0]) or (wordy and len(cells) == 1 and len(kinds) > 1)):
            break
        dropped.append(index + 1)
        lines[index] = SKIPPED
    return dropped[::-1]
