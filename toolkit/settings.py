"""Validated settings, with errors in plain words."""

import math
from numbers import Integral, Real
from typing import Any

import pydantic

from mizzle.errors import SettingsError, choices


class Settings(pydantic.BaseModel):
    """A frozen record that refuses unknown names and values of the wrong kind."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            raise SettingsError(self._describe(error.errors()[0], values)) from None

    @classmethod
    def _describe(cls, problem: Any, values: Any) -> str:
        owner = cls.model_config.get("title") or cls.__name__
        name = ".".join(map(str, problem["loc"][:1]))
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, SettingsError):
            return str(cause)
        if problem["type"] == "extra_forbidden":
            return f"{owner} has no setting {name!r}. {choices(name, cls.model_fields)}"
        if problem["type"] == "missing":
            return f"{owner} needs the setting {name!r}."
        # Within a table, the rest of the place is the user's own keys, among pydantic's tags.
        values = values.get(name)
        for key in problem["loc"][1:]:
            if isinstance(values, dict) and key in values:
                name, values = f"{name}.{key}", values[key]
        return f"{owner} cannot take {name} = {problem['input']!r}. {problem['msg']}."


def whole_number(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    span = f"of at least {least}" if math.isinf(most) else f"from {least} to {most:,}"
    raise SettingsError(f"{name} must be a whole number {span}, not {value!r}.")


def positive_number(name: str, value: object, *, or_zero: bool = False) -> float:
    if isinstance(value, Real) and (0 < float(value) < math.inf or (or_zero and value == 0)):
        return float(value)
    raise SettingsError(f"{name} must be a positive number{' or 0' * or_zero}, not {value!r}.")
