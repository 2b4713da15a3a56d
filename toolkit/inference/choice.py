"""From a method's name to its settings, and the choice that "auto" makes."""

from typing import Any

from mizzle.errors import SettingsError, choices
from mizzle.inference.engine import Method
from mizzle.inference.hmc import HMC
from mizzle.inference.smc import SMC
from mizzle.inference.svi import SVI
from mizzle.program.density import Density

METHODS: dict[str, type[Method]] = {method.name: method for method in (HMC, SMC, SVI)}
_LARGEST_FOR_SMC = 12


def parse_method(method: str | Method, settings: dict[str, Any]) -> Method | None:
    """The method's settings, or None where the choice waits for the model."""
    if isinstance(method, Method):
        return type(method)(**{**dict(method), **settings})
    if method == "auto":
        if settings:
            name = next(iter(settings))
            owners = [key for key, kind in METHODS.items() if name in kind.model_fields]
            hint = (
                f"Name a method that has it: {' or '.join(owners)}."
                if owners
                else "No method has it."
            )
            raise SettingsError(f"Method 'auto' has no setting {name!r}. {hint}")
        return None
    if not isinstance(method, str) or method not in METHODS:
        raise SettingsError(
            f"There is no method {method!r}. {choices(str(method), ['auto', *METHODS])}"
        )
    return METHODS[method](**settings)


def choose_method(density: Density) -> tuple[Method, str]:
    """A method that suits the model, and why."""
    if density.program.names("param"):
        return SVI(), "the model has params to learn"
    if density.program.executor.mode == "single":
        return SMC(particles=2048), "the model runs one draw at a time, perhaps with no gradient"
    count = f"{density.size:,} unknown{'s' * (density.size > 1)}"
    if density.size <= _LARGEST_FOR_SMC:
        return SMC(), f"the model has only {count}"
    return HMC(), f"the model has {count}"
