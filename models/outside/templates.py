"""Writing a run's parameters into copies of a program's input files."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from mizzle.errors import SettingsError, choices, listing
from mizzle.models.outside import namelist
from mizzle.models.outside.outcomes import Values

PLACEHOLDER = re.compile(r"\{\{\s*([A-Za-z_][^{}:\s]*)\s*(?::([^{}]*))?\}\}")
# Free-form Fortran promises lines of only 132 characters.
_VALUES_A_LINE = 4


@dataclass(frozen=True)
class _Slot:
    """A stretch of a template's text that a parameter's value replaces."""

    start: int
    end: int
    parameter: str
    format: str = ""
    assignment: namelist.Assignment | None = None

    def text(self, value: NDArray[Any]) -> str:
        numbers = value.ravel("F").tolist()
        if self.assignment is None:
            return ", ".join(_written(number, self.format.strip()) for number in numbers)
        if self.assignment.count not in (0, len(numbers)):
            raise SettingsError(
                f"Parameter {self.parameter!r} has {len(numbers)} values, but the namelist gives "
                f"it {self.assignment.count}. To vary one entry, give it a line of its own, as "
                f"in {self.assignment.name}(2) = 1.0, and use that as its name."
            )
        if self.assignment.is_logical:
            words = [".true." if number else ".false." for number in numbers]
        else:
            words = [_written(number, "") for number in numbers]
        lines = (words[i : i + _VALUES_A_LINE] for i in range(0, len(words), _VALUES_A_LINE))
        return ",\n    ".join(map(", ".join, lines))


def _written(number: float, spec: str) -> str:
    # Without a point, a whole number reads as an integer or as a real.
    whole = number == int(number) and abs(number) < 2**53
    if not spec:
        return str(int(number)) if whole else repr(number)
    try:
        text = format(int(number) if whole and spec.endswith("d") else number, spec)
    except ValueError as error:
        raise SettingsError(f"Cannot write {number} in the format {spec!r}: {error}.") from None
    width = re.match(r"[<>]?[-+ ]?0?(\d+)", spec)
    if width and len(text) > int(width[1]):
        raise SettingsError(
            f"{text} is wider than the format {spec!r}, and would shift the columns after it."
        )
    return text


@dataclass(frozen=True)
class Template:
    name: str
    text: str
    slots: tuple[_Slot, ...]

    def filled(self, values: Values) -> bytes:
        pieces, position = [], 0
        for slot in self.slots:
            pieces += [self.text[position : slot.start], slot.text(values[slot.parameter])]
            position = slot.end
        return "".join([*pieces, self.text[position:]]).encode(errors="surrogateescape")


def name_in_run(template: Path) -> str:
    return template.stem if template.suffix in (".template", ".tmpl") else template.name


def read_templates(paths: Sequence[Path], parameters: Iterable[str]) -> list[Template]:
    """Each file with a slot wherever a parameter goes: a {{name}}, or a namelist's variable."""
    parameters = list(parameters)
    # All but the values reaches the program byte for byte, whatever the encoding.
    texts = {path: path.read_bytes().decode(errors="surrogateescape") for path in paths}
    slots = {
        path: [_Slot(m.start(), m.end(), m[1], m[2] or "") for m in PLACEHOLDER.finditer(text)]
        for path, text in texts.items()
    }
    marked = {slot.parameter: path for path in paths for slot in slots[path]}
    entries = [
        (path, entry)
        for path, text in texts.items()
        for entry in namelist.assignments(text)
        if not PLACEHOLDER.search(text, entry.start, entry.end)
    ]
    taken: dict[tuple[Path, int], str] = {}
    for parameter in parameters:
        for path, entry in () if parameter in marked else _places(parameter, entries, marked):
            if taken.setdefault((path, entry.start), parameter) != parameter:
                raise SettingsError(
                    f"{parameter!r} and {taken[path, entry.start]!r} are the same variable of the "
                    f"namelist in {path}."
                )
            slots[path].append(_Slot(entry.start, entry.end, parameter, assignment=entry))
    for name in marked.keys() - parameters:
        raise SettingsError(
            f"{marked[name]} has a place for {name!r}, which was given no value. The parameters "
            f"are: {listing(parameters)}."
        )
    return [
        Template(name_in_run(path), text, tuple(sorted(slots[path], key=lambda slot: slot.start)))
        for path, text in texts.items()
    ]


def _places(
    parameter: str, entries: list[tuple[Path, namelist.Assignment]], marked: Iterable[str]
) -> list[tuple[Path, namelist.Assignment]]:
    wanted = namelist.plain_name(parameter)
    found = [(path, e) for path, e in entries if wanted in (e.name, f"{e.group}.{e.name}")]
    if not found:
        known = dict.fromkeys([*marked, *(entry.name for _, entry in entries)])
        raise SettingsError(
            f"No template has a place for {parameter!r}: neither {{{{{parameter}}}}} nor a "
            f"namelist variable of that name. {choices(parameter, known)}"
        )
    groups = dict.fromkeys(f"{entry.group}.{entry.name}" for _, entry in found)
    if len(groups) > 1:
        raise SettingsError(
            f"{parameter!r} is in several namelist groups. Name one of: {listing(groups)}."
        )
    if len({(path, e.group_start) for path, e in found}) > len({path for path, _ in found}):
        raise SettingsError(
            f"{parameter!r} is in several &{found[0][1].group} groups. Write {{{{{parameter}}}}} "
            "as its value wherever it is to change."
        )
    return found
