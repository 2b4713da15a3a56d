"""Finding the function that a run file names."""

import functools
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from mizzle.errors import SettingsError, choices

SHIPPED_MODELS = ("cloud_advection", "one_cloud")


def find_function(name: str) -> Callable[..., Any]:
    """A shipped model, or `file.py:function`."""
    if name in SHIPPED_MODELS:
        return getattr(importlib.import_module("mizzle.models"), name)  # type: ignore[no-any-return]
    file, colon, function = name.rpartition(".py:")
    if not colon:
        raise SettingsError(
            f"No model called {name!r} ships with mizzle. {choices(name, SHIPPED_MODELS)} "
            "Name one of your own as 'file.py:function'."
        )
    module = _import_file(Path(f"{file}.py").expanduser().resolve())
    found = getattr(module, function, None)
    if not callable(found):
        own = [
            k
            for k, v in vars(module).items()
            if inspect.isfunction(v) and v.__module__ == module.__name__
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
