"""Finding where a Fortran namelist gives each variable its value."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_GROUP = re.compile(r"^(?:\ufeff)?[ \t]*[&$](?!end\b)(\w+)", re.IGNORECASE | re.MULTILINE)
_TOKEN = re.compile(
    r"""
      (?P<comment> ![^\n]* )
    | (?P<close> / | [&$]end\b | \$ )
    | (?P<name> [a-z] (?: [\w%] | [ \t]*\([^()\n]*\) )* ) \s* =
    | (?: (?P<repeat> \d+ ) \* )?
      (?P<value> (?: '[^']*' )+ | (?: "[^"]*" )+ | \([^()]*\) | \{\{.*?\}\} | [^\s,;/!&$]+ )
    """,
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Assignment:
    group: str
    # Where its group starts, since groups may share a name.
    group_start: int
    name: str
    # Where its values stand in the text.
    start: int
    end: int
    count: int
    first: str

    @property
    def is_logical(self) -> bool:
        return self.first.lstrip(".")[:1].lower() in ("t", "f")


def plain_name(name: str) -> str:
    """Fortran minds neither case nor blanks."""
    return "".join(name.split()).lower()


def assignments(text: str) -> Iterator[Assignment]:
    position = 0
    while group := _GROUP.search(text, position):
        entries: list[tuple[re.Match[str], list[re.Match[str]]]] = []
        position = len(text)
        for token in _TOKEN.finditer(text, group.end()):
            if token["close"]:
                position = token.end()
                break
            if token["name"]:
                entries.append((token, []))
            elif token["value"] and entries:
                entries[-1][1].append(token)
        for name, values in entries:
            yield Assignment(
                group[1].lower(),
                group.start(),
                plain_name(name["name"]),
                values[0].start() if values else name.end(),
                values[-1].end() if values else name.end(),
                sum(int(value["repeat"] or 1) for value in values),
                values[0]["value"] if values else "",
            )
