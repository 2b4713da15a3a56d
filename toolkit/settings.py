"""Validated settings, with errors in plain words."""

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
            raise SettingsError(self._describe(error.errors()[0])) from None

    @classmethod
    def _describe(cls, problem: Any) -> str:
        owner = cls.model_config.get("title") or cls.__name__
        name = ".".join(map(str, problem["loc"][:1]))
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, SettingsError):
            return str(cause)
        if problem["type"] == "extra_forbidden":
            return f"{owner} has no setting {name!r}. {choices(name, cls.model_fields)}"
        if problem["type"] == "missing":
            return f"{owner} needs the setting {name!r}."
        return f"{owner} cannot take {name} = {problem['input']!r}. {problem['msg']}."
