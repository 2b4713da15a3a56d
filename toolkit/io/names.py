"""Finding what the user named, whatever its letter case."""

import re
from collections.abc import Iterable

from mizzle.errors import DataError, choices
from mizzle.io.units import parse_units

_BRACKETED = re.compile(r"(.*?\S)\s*[(\[]([^()\[\]]*[^\W\d_][^()\[\]]*|%)[)\]]")
_WIDE_BRACKETS = str.maketrans(
    "\N{FULLWIDTH LEFT PARENTHESIS}\N{FULLWIDTH RIGHT PARENTHESIS}", "()"
)


def split_units(heading: str) -> tuple[str, str | None]:
    """The name and units in a heading such as "tas (K)"."""
    match = _BRACKETED.fullmatch(heading.translate(_WIDE_BRACKETS))
    if match and not match[2][0].isdigit() and parse_units(match[2]) is not None:
        return match[1], match[2].strip()
    return heading, None


def find_name(name: str, known: Iterable[object]) -> str | None:
    """`name` itself if it is known, or else the only one that differs in case or spacing."""
    names = [str(option) for option in known]
    if name in names:
        return name
    for wanted in (name, split_units(name)[0]):
        similar = [option for option in names if _plain(option) == _plain(wanted)]
        if len(similar) == 1:
            return similar[0]
    return None


def require_name(name: str, known: Iterable[object], what: str, source: object) -> str:
    """As `find_name`, with an error that says that `source` has no such `what`."""
    names = list(known)
    found = find_name(name, names)
    if found is None:
        raise DataError(f"There is no {what} {name!r} in {source}. {choices(name, names)}")
    return found


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name.strip().casefold())
