"""Public names that load on first use, so that nobody waits for a library that goes unused."""

import gc
from collections.abc import Callable
from typing import Any

import lazy_loader

_MANY_NEW_OBJECTS = 100_000


def attach(package: str, file: str) -> tuple[Callable[[str], Any], Callable[[], Any], list[str]]:
    """`__getattr__`, `__dir__` and `__all__` for the names in the `.pyi` file beside `file`."""
    load, list_names, names = lazy_loader.attach_stub(package, file)

    def load_quickly(name: str) -> Any:
        # Collections in the middle of importing torch free nothing, and add a quarter to the time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            return load(name)
        finally:
            if collecting:
                # One pass over a large library's objects, in place of one for each generation.
                if gc.get_count()[0] > _MANY_NEW_OBJECTS:
                    gc.collect()
                gc.enable()

    return load_quickly, list_names, names
