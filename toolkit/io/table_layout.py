"""Where the table lies in a text file: its separator, its header and the kind of each column."""

import csv
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from mizzle.errors import DataError
from mizzle.io.cells import MISSING, is_date, is_number, tidy
from mizzle.io.units import parse_units

SAMPLE_LINES = 200
# In order of preference: decimal commas beside semicolons also split every line evenly.
SEPARATORS = ("\t", ";", "|", ",", " ")
_COMMENT = re.compile(r"\s*(#(?!N/A|NV|[A-Z/0]+[!?])|```)")
_SUMMARY = re.compile(r"(grand )?(total|sum|mean|average)s?:?", re.IGNORECASE)

Kind: TypeAlias = Literal["number", "date", "text"]
Row: TypeAlias = list[str]


@dataclass(frozen=True)
class Layout:
    """`body` has the data's lines by their number in the file, rows of bare separators included."""

    separator: str
    headings: Row
    units: Row
    kinds: list[Kind | None]
    body: dict[int, str]
    summary_lines: list[int]


def split(line: str, separator: str) -> Row:
    stripped = line.strip().replace("\t", " ") if separator == " " else line
    cells = next(csv.reader([stripped], delimiter=separator, skipinitialspace=True), [])
    return [tidy(cell) for cell in cells]


def find_layout(text: str, path: Path, missing: frozenset[str]) -> Layout:
    lines = _useful_lines(text)
    if not lines:
        raise DataError(f"{path} is empty.")
    first = next(iter(lines))
    if stated := re.fullmatch(r'"?sep=(.)"?\W*', lines[first], re.IGNORECASE):
        del lines[first]
    sample = dict(itertools.islice(((n, s) for n, s in lines.items() if s.strip()), SAMPLE_LINES))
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
    repeats = {lines[header], lines[labels[-1]]}
    body = {n: line for n, line in lines.items() if n > labels[-1] and line not in repeats}
    summary_lines = _drop_footer(body, separator, kinds)
    data = [row for n, row in rows.items() if n in body]
    return Layout(separator, rows[header], units, _column_kinds(data, missing), body, summary_lines)


def _useful_lines(text: str) -> dict[int, str]:
    """Lines by number, without comments but the last above the table, which may be its header."""
    lines, start = {}, 0
    for number, line in enumerate(text.split("\n"), 1):
        if start:  # Inside a quoted cell that has several lines.
            lines[start] += " " + line
        elif "#" in line[:8] or line[:1] == "`":
            lines[number] = line if not _COMMENT.match(line) else None
        else:
            lines[number] = line
        if '"' in line and line.count('"') % 2:
            opens = lines.get(number) and re.search(r'(^|[,;\t])"[^"]*$', line)
            start = number if opens and not start else 0
    top = next((n for n, line in lines.items() if line and line.strip()), 0)
    if top > 1 and lines[top - 1] is None:
        lines[top - 1] = text.split("\n", top)[top - 2].strip().lstrip("#` ")
    return {n: line for n, line in lines.items() if line is not None} if top else {}


def _likely_separator(lines: list[str]) -> list[str]:
    """The one that splits the most lines into the same number of cells, if any does."""
    counts = {}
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
    return "date" if is_date(cell) else "number" if is_number(cell) else "text"


def _column_kinds(rows: list[Row], missing: frozenset[str]) -> list[Kind | None]:
    """What most cells of each column hold, judged on the last rows, which are not titles."""
    widths = Counter(len(row) for row in reversed(rows))
    width = widths.most_common(1)[0][0] if rows else 0
    full = [row[:width] for row in rows if len(row) >= width]
    kinds: list[Kind | None] = []
    for column in zip(*full[-20:], strict=True):
        found = Counter(_kind(cell, missing) for cell in column)
        typed = max(("number", "date"), key=lambda kind: found[kind])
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
        named = sum(map(bool, cells)) + (
            len(cells) > 1 and (not row[0] or 1 < len(row) == len(kinds) - 1)
        )
        if labels and values > words:
            return labels
        if not values and labels and not words and any(cell not in "-" for cell in cells):
            return labels
        names = named >= len(cells) and (not values or _names_by_number(row, kinds))
        if names or (labels and not values and _are_units(row, rows[labels[-1]], kinds)):
            labels.append(number)
        elif not labels and values == len(cells) and values > 1:
            break
    return []


def _names_by_number(row: Row, kinds: list[Kind | None]) -> bool:
    """Whether `row` is a header such as "station,1990,1991" or "0,1,2"."""
    numbers = [cell for cell in row if is_number(cell) or is_date(cell)]
    if row == [str(index) for index in range(len(row))]:
        return len(row) > 1
    whole = all(cell.isdigit() or is_date(cell) for cell in numbers)
    worded = any(
        _kind(cell) != kind != "text" for cell, kind in zip(row, kinds, strict=False) if kind
    )
    counting = (
        whole and len(numbers) > 2 and numbers == sorted(set(numbers), key=lambda n: (len(n), n))
    )
    return len(numbers) < len(row) and (worded or counting)


def _are_units(row: Row, above: Row, kinds: list[Kind | None]) -> bool:
    cells = [cell for cell, kind in zip(row, kinds, strict=False) if kind == "number"]
    known = [not cell or cell[0] in "([" or parse_units(cell) is not None for cell in cells]
    names = [cell for cell in above if cell]
    return len(set(names)) == len(names) and 2 * sum(known) > len(known)


def _drop_footer(body: dict[int, str], separator: str, kinds: list[Kind | None]) -> list[int]:
    """Remove totals and notes from the end of `body`, and give their lines."""
    dropped = []
    for number in reversed(body):
        row = split(body[number], separator)
        cells = [cell for cell in row if cell]
        if not cells:
            continue
        wordy = _kind(cells[0]) == "text" and (len(row) < len(kinds) or kinds[0] != "text")
        if not (_SUMMARY.fullmatch(cells[0]) or (wordy and len(cells) == 1 and len(kinds) > 1)):
            break
        dropped.append(number)
    for number in dropped:
        del body[number]
    return dropped[::-1]
