"""Short marks of files, by which a change shows."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from mizzle.execution.digest import digest

T = TypeVar("T")

# Larger files are known by their size and date.
LARGEST_TO_READ = 64 * 2**20
# A file's dates are coarse, so one that was changed this lately may change again and keep them.
_SETTLING_SECONDS = 2.0


def kept_until_changed(read: Callable[[Path], T]) -> Callable[[Path], T]:
    """`read`, which then reads a file again only if it has changed."""
    remembered: dict[Path, tuple[object, T]] = {}

    def recall(path: Path) -> T:
        status = path.stat()
        if time.time() - status.st_ctime < _SETTLING_SECONDS:
            return read(path)
        state = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if path not in remembered or remembered[path][0] != state:
            remembered[path] = state, read(path)
        return remembered[path][1]

    return recall


def size_and_date(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def file_digest(path: Path) -> str:
    """Of a file's contents, or of every name and file in a folder."""
    if path.is_dir():
        entries = sorted(entry for entry in path.iterdir() if entry.name != "__pycache__")
        return digest([(entry.name, file_digest(entry)) for entry in entries])
    if not path.is_file():
        return "absent"
    return size_and_date(path) if path.stat().st_size > LARGEST_TO_READ else _contents(path)


def only_grew(path: Path, earlier: str) -> bool:
    """Whether the file whose `file_digest` was `earlier` has since been appended to."""
    with path.open("rb") as file:
        return _marked(file.read(min(int(earlier.split()[0]), LARGEST_TO_READ))) == earlier


@kept_until_changed
def _contents(path: Path) -> str:
    return _marked(path.read_bytes())


def _marked(contents: bytes) -> str:
    return f"{len(contents)} {digest(np.frombuffer(contents, np.uint8))}"
