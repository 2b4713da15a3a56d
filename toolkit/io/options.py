"""What the user can tell the reader that a file does not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mizzle.errors import SettingsError, choices
from mizzle.io.memory import default_memory
from mizzle.io.names import find_name

CHECKS = ("valid_range", "flags", "sentinels")


@dataclass(frozen=True)
class Options:
    """The arguments of `open_observations`, which describes them."""

    variables: Sequence[str] | None = None
    units: Mapping[str, str] = field(default_factory=dict)
    select: Mapping[str, Any] = field(default_factory=dict)
    time: str | None = None
    calendar: str | None = None
    coordinates: Sequence[str] = ()
    group: str | None = None
    missing: Mapping[str, Sequence[float | str]] = field(default_factory=dict)
    valid_range: Mapping[str, Sequence[float]] = field(default_factory=dict)
    good_flags: Mapping[str, Sequence[int]] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    decimal: str | None = None
    date_format: str | None = None
    encoding: str = "utf-8-sig"
    lazy: bool = False
    memory: int = field(default_factory=default_memory)

    @classmethod
    def parse(cls, **given: Any) -> "Options":
        """Options from arguments that may be None, or one value where a list is meant."""
        values = {name: value for name, value in given.items() if value is not None}
        for name in values.keys() & {"variables", "coordinates", "ignore"}:
            values[name] = as_list(values[name])
        if not isinstance(values.get("missing", {}), Mapping):
            values["missing"] = {"": values["missing"]}
        for name in values.keys() & {"units", "select", "valid_range", "good_flags"}:
            if not isinstance(values[name], Mapping):
                raise SettingsError(f"{name} maps names to values, but is {values[name]!r}.")
        for name in values.keys() & {"missing", "valid_range", "good_flags"}:
            values[name] = {key: as_list(value) for key, value in values[name].items()}
        return cls(**values)

    def __post_init__(self) -> None:
        for check in set(self.ignore) - set(CHECKS):
            raise SettingsError(f"ignore cannot take {check!r}. {choices(check, CHECKS)}")
        for name, limits in self.valid_range.items():
            if len(limits) != 2 or any(isinstance(x, str) for x in limits) or limits[0] > limits[1]:
                raise SettingsError(f"The valid_range of {name!r} is [low, high], not {limits}.")
        if not isinstance(self.memory, int | float) or not self.memory > 0:
            raise SettingsError(f"memory is a number of bytes, not {self.memory!r}.")
        if self.decimal not in (None, ".", ","):
            raise SettingsError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.variables is not None and not self.variables:
            raise SettingsError("variables is empty. Name some, or leave it out to read them all.")

    def spelt_as(self, names: Sequence[str]) -> "Options":
        """These options with each name as it is among a file's `names`, whatever its case."""
        spelling = {name: find_name(name, names) or name for name in self.mentioned}
        if all(name == own for name, own in spelling.items()):
            return self
        changes: dict[str, Any] = {"time": spelling.get(self.time or "", self.time)}
        for key in ("variables", "coordinates"):
            changes[key] = getattr(self, key) and [spelling[name] for name in getattr(self, key)]
        for key in ("units", "missing", "valid_range", "good_flags"):
            changes[key] = {spelling.get(n, n): value for n, value in getattr(self, key).items()}
        return replace(self, **changes)

    @property
    def mentioned(self) -> list[str]:
        """The names that must be in one of the files."""
        named = [*(self.variables or ()), *self.units, *self.coordinates, *self.missing]
        named += [*self.valid_range, *self.good_flags]
        return [name for name in (*named, self.time_variable) if name]

    @property
    def time_variable(self) -> str | None:
        return None if "%" in (self.time or "%") else self.time


def as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) or not hasattr(value, "__iter__") else list(value)
