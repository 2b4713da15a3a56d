"""The errors and warnings that mizzle raises on purpose."""

import difflib
from collections.abc import Iterable


class MizzleError(Exception):
    """A problem that the user can fix. The message names the cause."""


class ModelError(MizzleError, ValueError):
    """A model that cannot be run or fitted as it is written."""


class GradientError(ModelError):
    """A model whose gradient cannot be trusted, though its density can."""


class DataError(MizzleError, ValueError):
    """Data or a file that cannot be used as it is."""


class SettingsError(MizzleError, ValueError):
    """An argument or a run file that is not valid."""


class ConvergenceWarning(UserWarning):
    """A fit whose diagnostics say that it should not be trusted."""


def choices(name: str, known: Iterable[object]) -> str:
    """The end of a message about an unknown name: the nearest known one, and all of them."""
    names = [str(option) for option in known]
    if not names:
        return "There are none."
    nearest = difflib.get_close_matches(name, names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}The choices are: {listing(names)}."


def listing(names: Iterable[object], limit: int = 20) -> str:
    """Names joined by commas, cut short after `limit`."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest
