"""Numbers and dates, as people and spreadsheets write them in text."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from mizzle.errors import DataError
from mizzle.io.calendars import STANDARD, dates_from_parts

# Names a cell in an error, given its label in the Series.
Where: TypeAlias = Callable[[Any], str]
Texts: TypeAlias = "pd.Series[Any]"

MISSING = frozenset(
    spelling
    for word in (
        "", "-", "--", "---", "?", ".", "**", "***", "****", "*****",
        "NA", "N/A", "NaN", "-NaN", "NaT", "<NA>", "null", "none",
        "missing", "#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!", "#NV",
        "\N{EN DASH}", "\N{EM DASH}",
    )
    for spelling in (word, word.lower(), word.upper(), word.title())
)  # fmt: skip

_NUMBER = re.compile(
    r"[-+(]?((\d{1,3}([ .,']\d{3})+|\d+)([.,]\d*)?|[.,]\d+)([eEdD][-+]?\d+)?[-)]?"
    r"|[-+]?inf(inity)?|[-+]?\d?\.\d+[-+]\d{3}",
    re.IGNORECASE,
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_FIRST = r"(\d{4})[-/. ](\d\d?)[-/. ](\d\d?)"
_YEAR_LAST = r"(\d\d?)([-/.])(\d\d?)[-/.](\d{4}|\d\d)"
_DATE = re.compile(
    rf"(?:{_YEAR_FIRST}|{_YEAR_LAST}|\d{{4}}[-/](?:0[1-9]|1[0-2])|\d\d?/\d{{4}}|\d{{8}}(?=T)"
    rf"|(?:\d{{1,4}}[-. ]+)?{_MONTH}[-, ]+(?:\d\d?[-, ]+)?\d{{2,4}})(?:[T _,]+\d.*)?",
    re.IGNORECASE,
)
_GROUPED = {
    ".": r"[-+]?[1-9]\d{0,2}(?:[ ,']\d{3})+(?:\.\d*)?",
    ",": r"[-+]?[1-9]\d{0,2}(?:[ .']\d{3})+(?:,\d*)?",
}
_EITHER_WAY = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"


def tidy(cell: str) -> str:
    """`cell` without padding, typographic minus signs and wide digits."""
    if cell.isascii():
        return cell.strip()
    plain = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").strip()
    return plain if _NUMBER.fullmatch(plain) else cell.strip()


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_date(cell: str) -> bool:
    return _DATE.fullmatch(cell) is not None


def without_suffix(cells: Texts, role: str | None) -> tuple[Texts, str | None]:
    """Percentages and positions such as "33.9S" as plain numbers, and the units of the first."""
    if len(cells) and cells.iloc[0].endswith("%") and cells.str.fullmatch(r"[-+\d.,]+ ?%").all():
        return cells.str.rstrip("% "), "%"
    if role in ("latitude", "longitude"):
        signed = cells.str.replace(r"^([\d.,]+)°? ?[SW]$", r"-\1", regex=True)
        return signed.str.replace(r"°? ?[NE]?$", "", regex=True), None
    return cells, None


def decimal_mark(cells: Texts, separator: str, where: Where) -> str:
    """Whether the numbers `cells` have a decimal point or a decimal comma."""
    cells = cells.drop_duplicates()
    unsure = cells.str.fullmatch(_EITHER_WAY)
    sure = cells[~unsure & ~cells.str.fullmatch(r"[-+]?\d{1,3}(?:(?:,\d{3})+|(?:\.\d{3})+)")]
    last_marks = set(sure.str.extract(r"([.,])[^.,]*$")[0].dropna())
    commas = cells[unsure & cells.str.contains(",", regex=False)]
    points = cells[unsure & cells.str.contains(".", regex=False)]
    if "." in last_marks or not ("," in last_marks or len(commas)):
        return "."
    doubtful = commas if "," not in last_marks and separator != ";" else points
    if len(doubtful) and not cells.str.contains(r"\.\d{3},").any():
        raise DataError(
            f"{where(doubtful.index[0])} holds {doubtful.iloc[0]!r}, which may have a decimal mark "
            "or a thousands separator. State decimal = '.' or decimal = ','."
        )
    return ","


def parse_numbers(cells: Texts, decimal: str, where: Where) -> "pd.Series[float]":
    """Tidy `cells` as floats. Anything else is an error."""
    plain = cells.str.replace(r"^\((.*)\)$|^(.*\d)-$", r"-\1\2", regex=True)
    # Fortran leaves out the E when an exponent has three digits.
    plain = plain.str.replace(r"(?<=\d)(?=[-+]\d{3}$)", "e", regex=True)
    grouped = plain.str.fullmatch(_GROUPED[decimal])
    plain = plain.mask(grouped, plain[grouped].str.replace(rf"[^-\d{decimal}]", "", regex=True))
    wrong = ~cells.str.fullmatch(_NUMBER) | plain.str.contains(
        r"[ ',()]" if decimal == "." else r"[ '.()]"
    )
    wrong |= plain.str.count(re.escape(decimal)) > 1
    if wrong.any():
        label: Any = wrong.idxmax()
        raise DataError(
            f"{where(label)} holds {cells[label]!r}, which is not a number like the others. "
            f"Correct it, or state missing = [{cells[label]!r}] if it marks a missing value."
        )
    numbers = [float(cell.replace(",", ".").lower().replace("d", "e")) for cell in plain]
    return pd.Series(numbers, cells.index, dtype=np.float64)


def parse_dates(
    cells: Texts, where: Where, date_format: str | None = None, calendar: str | None = None
) -> "pd.Series[Any]":
    """Tidy `cells` as dates in UTC, or as cftime's dates of another `calendar`."""
    if calendar not in (None, *STANDARD):
        return _calendar_dates(cells, where, date_format, str(calendar))
    if date_format is not None:
        dates = _try_dates(cells, date_format)
    elif match := re.match(_YEAR_LAST + r"(?!\d)", cells.iloc[0]):
        dates = _year_last_dates(cells, where, dotted=match[2] == ".", digits=len(match[4]))
    else:
        dates = _try_dates(cells, "ISO8601")
        if dates.isna().any():
            _require_full_year(cells, where, bool(re.search(r"\d{4}", cells.iloc[0])))
            iso = cells.str.replace(rf"^{_YEAR_FIRST}[ _T]*", r"\1-\2-\3 ", regex=True)
            dates = _try_dates(iso.str.replace(r"\s*(?:UTC|GMT)?$", "", regex=True), "ISO8601")
            named = dates.isna() & cells.str.contains(rf"(?i){_MONTH}|^\d\d?/\d{{4}}$")
            dates = dates.fillna(_try_dates(cells[named], "mixed")) if named.any() else dates
    if dates.isna().any():
        raise _not_a_date(cells, dates.isna().idxmax(), where)
    return dates


def _try_dates(cells: Texts, date_format: str) -> "pd.Series[Any]":
    try:
        dates = pd.to_datetime(cells, format=date_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise DataError(f"Cannot use date_format = {date_format!r}: {error}.") from None
    return dates.dt.tz_localize(None)


def _year_last_dates(cells: Texts, where: Where, *, dotted: bool, digits: int) -> "pd.Series[Any]":
    _require_full_year(cells, where, digits == 4)
    # Days recur, so each is rewritten once, apart from its time of day.
    parts = [cell.partition(" ") for cell in cells.tolist()]
    codes, distinct = pd.factorize(np.array([part[0] for part in parts], object))
    readings = []
    for order in (r"\4-\3-\1", r"\4-\1-\3")[: 1 if dotted else 2]:
        iso = pd.Series(distinct, dtype=str).str.replace(f"^{_YEAR_LAST}", order, regex=True)
        readings.append((_try_dates(iso.str.extract(r"^([\d-]+)")[0], "%Y-%m-%d"), iso))
    readings.sort(key=lambda reading: reading[0].isna().sum())
    days, iso = readings[0]
    if len(readings) == 2 and readings[1][0].notna().all() and not days.equals(readings[1][0]):
        label = cells.index[int((days != readings[1][0]).to_numpy()[codes].argmax())]
        raise DataError(
            f"{where(label)} holds {cells[label]!r}, which may have the day or the month first. "
            "State date_format = '%d/%m/%Y' or '%m/%d/%Y'."
        )
    pairs = zip(iso.to_numpy(object)[codes], parts, strict=True)
    texts = [f"{day}{space}{clock}" for day, (_, space, clock) in pairs]
    twelve_hours = "m" in "".join(texts).lower()
    dates = _try_dates(pd.Series(texts, cells.index), "mixed" if twelve_hours else "ISO8601")
    # Left to guess, pandas would swap a month of 13 with the day.
    return dates.where(days.notna().to_numpy()[codes])


def _require_full_year(cells: Texts, where: Where, has_one: bool) -> None:
    if not has_one:
        raise DataError(
            f"{where(cells.index[0])} holds {cells.iloc[0]!r}, whose year is not written in full. "
            "State how to read it, as in date_format = '%d/%m/%y'."
        )


def _calendar_dates(
    cells: Texts, where: Where, date_format: str | None, calendar: str
) -> "pd.Series[Any]":
    import cftime

    dates = {}
    for label, cell in cells.drop_duplicates().items():
        try:
            if date_format:
                date = cftime.datetime.strptime(cell, date_format, calendar=calendar)
                parts = list(date.timetuple())
            else:
                parts = [int(part) for part in re.findall(r"\d+", cell)]
                parts += [1, 1, 0, 0, 0][len(parts) - 1 :]
            seconds = [3600 * parts[3] + 60 * parts[4] + parts[5]]
            dates[cell] = dates_from_parts(parts[:1], parts[1:2], parts[2:3], seconds, calendar)[0]
        except (ValueError, TypeError):
            raise _not_a_date(cells, label, where) from None
    return cells.astype(object).map(dates)


def _not_a_date(cells: Texts, label: Any, where: Where) -> DataError:
    return DataError(
        f"{where(label)} holds {cells[label]!r}, which is not a date like the others. Correct it, "
        "or state date_format, or a calendar such as '360_day'."
    )
