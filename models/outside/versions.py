"""Digests of all that a simulator's results depend on, so that a stale run is never reused."""

import dis
import functools
import hashlib
import importlib.util
import io
import json
import os
import pickle
import re
import secrets
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

# Larger files are known by their size and date.
_LARGEST_TO_READ = 64 * 2**20
_LARGEST_SCRIPT = 2**20
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def digest(parts: Iterable[bytes]) -> str:
    total = hashlib.blake2b(digest_size=10)
    for part in parts:
        total.update(b"%d:" % len(part))
        total.update(part)
    return total.hexdigest()


def file_digest(path: Path) -> bytes:
    """Of a file's contents, or of every name and file in a folder."""
    if path.is_dir():
        entries = sorted(entry for entry in path.iterdir() if entry.name != "__pycache__")
        return digest(os.fsencode(entry.name) + file_digest(entry) for entry in entries).encode()
    if not path.is_file():
        return b"absent"
    status = path.stat()
    if status.st_size > _LARGEST_TO_READ:
        return b"%d %d" % (status.st_size, status.st_mtime_ns)
    return digest([path.read_bytes()]).encode()


def with_what_they_call(programs: Iterable[Path]) -> list[Path]:
    """`programs`, and the programs and Python modules that those which are scripts name."""
    found = list(programs)
    for script in found:
        if not script.is_file() or script.stat().st_size > _LARGEST_SCRIPT:
            continue
        text = script.read_bytes()
        if not (text.startswith(b"#!") or script.suffix in (".py", ".sh")):
            continue
        beside = {entry.name: entry for entry in script.parent.iterdir()}
        for word in dict.fromkeys(re.findall(r"[\w./+-]+", os.fsdecode(text))):
            # "$(dirname $0)/../bin/model" leaves the word "/../bin/model".
            paths = [Path(word), script.parent / word.lstrip("/")] if "/" in word else []
            paths += [beside[name] for name in (word, f"{word}.py") if name in beside]
            module = word.lstrip(".").partition(".")[0]
            if script.suffix == ".py" and re.search(
                rb"(from|import|,)\s+\.*%s" % re.escape(os.fsencode(module)), text
            ):
                paths += [beside[f"{module}.py"]] if f"{module}.py" in beside else []
                paths += sorted(beside[module].rglob("*.py")) if module in beside else []
            found += [path for path in map(_code_at, paths) if path and path not in found]
    return found


def _code_at(path: Path) -> Path | None:
    runnable = path.is_absolute() and (path.suffix == ".py" or os.access(path, os.X_OK))
    return path.resolve() if runnable and os.path.isfile(path) else None  # noqa: PTH113


def paths_in(text: str) -> list[Path]:
    """The absolute paths that stand in `text`, as for data that every run reads."""
    quoted = re.findall(r"""["'](/[^"'\n]+?) *["']""", text)
    return [*map(Path, dict.fromkeys([*quoted, *re.findall(r"(?<![\w.])/[\w./+-]+", text)]))]


class NamedFiles:
    """Files that a command or a template names. Those that runs append to are logs, not inputs."""

    def __init__(self, record: Path) -> None:
        self._record = record
        self._before: dict[Path, bytes] = {}

    def among(self, paths: Iterable[Path]) -> list[Path]:
        logs = self._logs()
        self._before = {path: _start(path) for path in paths if str(path) not in logs}
        return [path for path, start in self._before.items() if start]

    def learn_logs(self) -> None:
        now = {path: _start(path) for path in self._before}
        grown = [str(p) for p, old in self._before.items() if now[p] != old == now[p][: len(old)]]
        if grown:
            self._record.write_text(json.dumps([*self._logs(), *grown]))

    def _logs(self) -> list[str]:
        try:
            return list(json.loads(self._record.read_bytes()))
        except (OSError, ValueError):
            return []


def _start(path: Path) -> bytes:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113
        return b""
    with path.open("rb") as file:
        return file.read(_LARGEST_SCRIPT)


def function_digest(function: Any) -> str:
    """Of its code and the values that it refers to, and likewise of the user's code that it calls.

    It is the same from one process to the next, which a plain pickle's is not.
    """
    total = hashlib.blake2b(digest_size=10)
    _Describer(types.SimpleNamespace(write=total.update)).dump(function)
    return total.hexdigest()


class _Describer(pickle._Pickler):
    """Pickle's walk over objects, to be hashed and never loaded, with code taken by value."""

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, set | frozenset):
            obj = sorted(map(repr, obj))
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
            return tuple, (), (obj.co_code, obj.co_consts, obj.co_names, obj.co_varnames)
        if isinstance(obj, types.ModuleType):
            return tuple, (), _module_parts(obj)
        if isinstance(obj, types.FunctionType | type) and _is_users(obj.__module__):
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
    return not file.startswith(_LIBRARIES)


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
    imported = [*map(file_digest, with_what_they_call(_users_imports(codes)))]
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [function.__code__, defaults, closed, used, imported]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _users_imports(codes: Iterable[types.CodeType]) -> Iterator[Path]:
    """The files and packages of the user's that are imported inside a function."""
    for step in (step for code in codes for step in dis.get_instructions(code)):
        package = step.argval.partition(".")[0] if step.opname == "IMPORT_NAME" else ""
        if package and package not in {*sys.stdlib_module_names, "mizzle", "__main__"}:
            spec = importlib.util.find_spec(package)
            if spec and spec.origin and not spec.origin.startswith(_LIBRARIES):
                yield Path(spec.origin).parent if spec.parent else Path(spec.origin)
