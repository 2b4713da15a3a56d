"""Inference on physics models of climate and weather."""

import gc
import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Names load on first use, so that `mizzle --help` does not wait for torch.
_HOMES = {
    "dynamics.base": ("Dynamics", "Parameter"),
    "dynamics.grid": ("Grid",),
    "dynamics.simulation": ("simulate",),
    "errors": ("ConvergenceWarning", "DataError", "MizzleError", "ModelError", "SettingsError"),
    "inference.fitting": ("infer",),
    "inference.choice": ("Auto",),
    "inference.enumeration": ("Enumerate",),
    "inference.hmc": ("HMC",),
    "inference.kalman": ("EKI", "EKS"),
    "inference.metropolis": ("MH",),
    "inference.nuts": ("NUTS",),
    "inference.optimisation": ("MAP", "Laplace"),
    "inference.prior_sampling": ("Importance", "Rejection"),
    "inference.smc": ("SMC",),
    "inference.svi": ("SVI",),
    "inference.tables": ("summary",),
    "io.observations": ("open_observations",),
    "io.storage": ("load", "save"),
    "program.handlers": ("condition", "with_priors"),
    "program.prediction": ("predict",),
    "program.primitives": ("data", "deterministic", "factor", "param", "sample"),
    "program.tracing": ("trace",),
}
_SUBPACKAGES = ("dist", "models", "plots")

__all__ = [
    "EKI",
    "EKS",
    "HMC",
    "MAP",
    "MH",
    "NUTS",
    "SMC",
    "SVI",
    "Auto",
    "ConvergenceWarning",
    "DataError",
    "Dynamics",
    "Enumerate",
    "Grid",
    "Importance",
    "Laplace",
    "MizzleError",
    "ModelError",
    "Parameter",
    "Rejection",
    "SettingsError",
    "condition",
    "data",
    "deterministic",
    "dist",
    "factor",
    "infer",
    "load",
    "open_observations",
    "param",
    "predict",
    "sample",
    "save",
    "simulate",
    "summary",
    "trace",
    "with_priors",
]

if TYPE_CHECKING:
    from mizzle import dist
    from mizzle.dynamics.base import Dynamics, Parameter
    from mizzle.dynamics.grid import Grid
    from mizzle.dynamics.simulation import simulate
    from mizzle.errors import ConvergenceWarning, DataError, MizzleError, ModelError, SettingsError
    from mizzle.inference.choice import Auto
    from mizzle.inference.enumeration import Enumerate
    from mizzle.inference.fitting import infer
    from mizzle.inference.hmc import HMC
    from mizzle.inference.kalman import EKI, EKS
    from mizzle.inference.metropolis import MH
    from mizzle.inference.nuts import NUTS
    from mizzle.inference.optimisation import MAP, Laplace
    from mizzle.inference.prior_sampling import Importance, Rejection
    from mizzle.inference.smc import SMC
    from mizzle.inference.svi import SVI
    from mizzle.inference.tables import summary
    from mizzle.io.observations import open_observations
    from mizzle.io.storage import load, save
    from mizzle.program.handlers import condition, with_priors
    from mizzle.program.prediction import predict
    from mizzle.program.primitives import data, deterministic, factor, param, sample
    from mizzle.program.tracing import trace
else:

    def _load(module):
        # Collections in the middle of importing torch free nothing, and add a quarter to the time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            return importlib.import_module(f"mizzle.{module}")
        finally:
            if collecting:
                gc.enable()

    def __getattr__(name):
        if name in _SUBPACKAGES:
            return _load(name)
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(_load(home), name)
                return globals()[name]
        raise AttributeError(f"module 'mizzle' has no attribute {name!r}")

    def __dir__():
        return [*__all__, *_SUBPACKAGES[1:]]
