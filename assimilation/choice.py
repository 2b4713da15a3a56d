"""From a method's name to its settings."""

from typing import Any

from mizzle.assimilation.method import Method
from mizzle.assimilation.particles import ParticleFilter
from mizzle.assimilation.serial import EAKF
from mizzle.assimilation.smoother import IEnKS
from mizzle.assimilation.transform import ETKF, LETKF, DEnKF, EnKF
from mizzle.assimilation.variational import Var3D, Var4D
from mizzle.errors import SettingsError, choices

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (LETKF, ETKF, EnKF, DEnKF, EAKF, ParticleFilter, IEnKS, Var3D, Var4D)
}


def parse_method(method: str | Method, settings: dict[str, Any]) -> Method:
    if isinstance(method, Method):
        given = {name: getattr(method, name) for name in method.model_fields_set}
        return type(method)(**given | settings)
    name = str(getattr(method, "name", method)).lower().replace("-", "")
    if name not in METHODS:
        raise SettingsError(f"There is no method {method!r}. {choices(name, METHODS)}")
    return METHODS[name](**settings)
