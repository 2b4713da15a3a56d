"""A digest of a Python function that is the same from one process to the next."""

import dis
import functools
import hashlib
import io
import os
import pickle
import secrets
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mizzle.models.outside.digests import file_digest
from mizzle.models.outside.surroundings import LIBRARIES, Clues, module_file, words_in

_LONGEST_PATH = 1024


def function_digest(function: Any) -> tuple[str, Clues]:
    """Of its code and the values that it refers to, and likewise of the user's code that it calls.

    The text in all of those gives the clues to the files that it opens.
    """
    total = hashlib.blake2b(digest_size=10)
    walk = _Describer(total)
    walk.dump(function)
    # Its own source is covered already, and holds much that the function has no part in.
    texts = walk.texts - walk.sources - walk.docstrings
    sources = [*map(Path, filter(os.path.isfile, walk.sources))]
    words = words_in("\n".join(texts)) | {text for text in texts if "/" not in text}
    folders = {Path.cwd(), *(source.absolute().parent for source in sources)}
    return total.hexdigest(), Clues(words, folders, {source.name for source in sources})


class _Describer(pickle._Pickler):
    """Pickle's walk over objects, to be hashed and never loaded, with code taken by value."""

    def __init__(self, total: "hashlib.blake2b") -> None:
        super().__init__(types.SimpleNamespace(write=total.update))
        self.texts: set[str] = set()
        self.sources: set[str] = set()
        self.docstrings: set[str | None] = set()

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, set | frozenset):
            obj = sorted(map(repr, obj))
        text = str(obj) if isinstance(obj, str | Path) else ""
        if 1 < len(text) < _LONGEST_PATH and text.isprintable():
            self.texts.add(text)
        try:
            super().save(obj)  # type: ignore[misc]
        except Exception:
            # What cannot be looked into may have changed. A lock or a stream carries no physics.
            inert = isinstance(obj, io.IOBase) or type(obj).__module__ == "_thread"
            super().save("inert" if inert else _unknowable())  # type: ignore[misc]

    def memoize(self, obj: Any) -> None:
        # Whether two equal strings are one object differs between processes.
        if not isinstance(obj, str | bytes):
            super().memoize(obj)  # type: ignore[misc]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            self.sources.add(obj.co_filename)
            return tuple, (), (obj.co_code, obj.co_consts, obj.co_names, obj.co_varnames)
        if isinstance(obj, types.ModuleType):
            return tuple, (), _module_parts(obj)
        if isinstance(obj, types.FunctionType | type) and _is_users(obj.__module__):
            self.docstrings.add(obj.__doc__ if isinstance(obj.__doc__, str) else None)
            return tuple, (), _class_parts(obj) if isinstance(obj, type) else _function_parts(obj)
        if isinstance(obj, staticmethod | classmethod):
            return tuple, (), obj.__func__
        if isinstance(obj, property | functools.cached_property):
            return tuple, (), obj.fget if isinstance(obj, property) else obj.func
        if callable(obj) and not isinstance(obj, type) and hasattr(obj, "__wrapped__"):
            return tuple, (), obj.__wrapped__
        return NotImplemented


@functools.cache
def _unknowable() -> str:
    return secrets.token_hex()


def _is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package in sys.stdlib_module_names or package == "mizzle":
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not file.startswith(LIBRARIES)


def _module_parts(module: types.ModuleType) -> list[Any]:
    package = sys.modules.get(module.__name__.partition(".")[0])
    parts = [module.__name__, str(getattr(package, "__version__", ""))]
    if not _is_users(module.__name__):
        return parts
    file = getattr(module, "__file__", None) or ""
    if file and not file.endswith(".py"):
        return [*parts, file_digest(Path(file))]  # Compiled, as by f2py.
    return [*parts, {k: v for k, v in vars(module).items() if not k.startswith("__")}]


def _class_parts(kind: type) -> list[Any]:
    own = {
        name: value
        for name, value in vars(kind).items()
        if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))
    }
    return [kind.__qualname__, kind.__bases__, own]


def _function_parts(function: types.FunctionType) -> list[Any]:
    codes, scope = list(_nested(function.__code__)), function.__globals__
    used = {name: scope[name] for code in codes for name in code.co_names if name in scope}
    closed = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    imported = list(_imports(codes))
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [function.__code__, defaults, closed, used, imported]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _imports(codes: Iterable[types.CodeType]) -> Iterator[str]:
    """The names of the files that imports inside a function may mean, as clues."""
    for step in (step for code in codes for step in dis.get_instructions(code)):
        if step.opname in ("IMPORT_NAME", "IMPORT_FROM"):
            parts = step.argval.split(".")
            yield from (f"{part}.py" for part in parts)
            if step.opname == "IMPORT_NAME" and parts[0] and (file := module_file(parts[0])):
                yield str(file)
