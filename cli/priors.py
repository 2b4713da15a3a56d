"""Distributions that a run file writes as tables."""

import inspect
from typing import Any

from mizzle import dist
from mizzle.errors import SettingsError, choices


def read_priors(tables: dict[str, dict[str, Any]]) -> dict[str, dist.Distribution]:
    """The [priors] of a run file."""
    return {site: read_distribution(f"priors.{site}", table) for site, table in tables.items()}


def read_distribution(title: str, table: dict[str, Any]) -> dist.Distribution:
    arguments = dict(table)
    name = str(arguments.pop("distribution", ""))
    known = [entry for entry in dist.__all__ if entry[0].isupper() and entry != "Distribution"]
    if name not in known:
        raise SettingsError(
            f"[{title}] needs a `distribution`, not {name!r}. {choices(name, known)}"
        )
    kind = getattr(dist, name)
    try:
        return kind(**arguments)  # type: ignore[no-any-return]
    except TypeError:
        raise SettingsError(
            f"[{title}] gives {', '.join(arguments) or 'nothing'}, but {name} takes "
            f"{', '.join(inspect.signature(kind).parameters)}."
        ) from None
