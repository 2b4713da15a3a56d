"""Finding the function or class that a run file names, and binding its options."""

import functools
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import xarray as xr

import mizzle.models
from mizzle.cli.runfile import ModelTable
from mizzle.dynamics.base import Dynamics
from mizzle.errors import SettingsError, choices


def build_dynamics(table: ModelTable, observations: xr.Dataset | None = None) -> Dynamics:
    """The dynamics that [model] names: a class, or a function that returns an instance."""
    built = bind(find_function(table.name), table, observations=observations)()
    if not isinstance(built, Dynamics):
        raise SettingsError(
            f"Model {table.name} does not step in time: it is not a mizzle.Dynamics, and does not "
            "return one."
        )
    return built


def bind(function: Callable[..., Any], table: ModelTable, **offered: Any) -> Callable[[], Any]:
    """`function` with the options under [model], and those `offered` values that it asks for."""
    signature, arguments = inspect.signature(function), table.arguments
    parameters = signature.parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in arguments.keys() - parameters.keys():
            known = [option for option in parameters if option not in offered]
            raise SettingsError(
                f"Model {table.name} has no option {name!r}. {choices(name, known)}"
            )
    arguments |= {k: v for k, v in offered.items() if k in parameters and v is not None}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        place = "with --obs FILES" if "'observations'" in str(error) else "under [model.options]"
        raise SettingsError(f"Model {table.name} is {error}. Give it {place}.") from None
    return functools.partial(function, **arguments)


def find_function(name: str) -> Callable[..., Any]:
    """A public name of `mizzle.models`, or `file.py:function`."""
    shipped = dir(mizzle.models)
    if name in shipped:
        return getattr(mizzle.models, name)  # type: ignore[no-any-return]
    file, colon, function = name.rpartition(".py:")
    if not colon:
        raise SettingsError(
            f"No model called {name!r} ships with mizzle. {choices(name, shipped)} "
            "Name one of your own as 'file.py:function'."
        )
    module = _import_file(Path(f"{file}.py").expanduser().resolve())
    found = getattr(module, function, None)
    if not callable(found):
        own = [
            k
            for k, v in vars(module).items()
            if callable(v) and getattr(v, "__module__", None) == module.__name__
        ]
        raise SettingsError(f"{file}.py has no function {function!r}. {choices(function, own)}")
    return found  # type: ignore[no-any-return]


@functools.cache
def _import_file(path: Path) -> ModuleType:
    # A name of its own, so that a file called models.py or random.py shadows nothing.
    name = f"mizzle_user_{zlib.crc32(bytes(path)):08x}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise SettingsError(f"There is no file {path}.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # For the modules beside it.
    spec.loader.exec_module(module)
    return module
