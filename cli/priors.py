"""Distributions that a run file writes as tables."""

import inspect
from typing import Any

from mizzle import dist
from mizzle.errors import SettingsError, choices


def read_priors(tables: dict[str, dict[str, Any]]) -> dict[str, dist.Distribution]:
    """The [priors] of a run file."""
    return {site: read_distribution(f"priors.{site}", table) for site, table in tables.items()}


def read_distribution(title: str, table: dict[str, Any]) -> dist.Distribution:
    """An argument that is a table is a distribution too, as is the `base` of `Truncated`."""
    arguments = {
        key: read_distribution(f"{title}.{key}", value) if isinstance(value, dict) else value
        for key, value in table.items()
    }
    name = str(arguments.pop("distribution", ""))
    known = [entry for entry in dist.__all__ if entry[0].isupper() and entry != "Distribution"]
    if name not in known:
        raise SettingsError(
            f"[{title}] needs a `distribution`, not {name!r}. {choices(name, known)}"
        )
    kind = getattr(dist, name)
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError:
        raise SettingsError(
            f"[{title}] gives {', '.join(arguments) or 'nothing'}, but {name} takes "
            f"{', '.join(inspect.signature(kind).parameters)}."
        ) from None
    for key, value in arguments.items():
        if isinstance(value, str):
            raise SettingsError(f"[{title}] has the text {value!r} for {key}. Give it a number.")
    return kind(**arguments)  # type: ignore[no-any-return]
