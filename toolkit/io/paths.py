"""Finding the files that the user named."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from mizzle.errors import DataError

PathLike: TypeAlias = str | os.PathLike[str]


def require_file(path: PathLike) -> Path:
    file = Path(path).expanduser()
    if not file.is_file():
        raise DataError(
            f"{path} is a folder, not a file." if file.is_dir() else f"There is no file {path}."
        )
    return file


def find_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """The files that names and glob patterns stand for, each once."""
    files: list[Path] = []
    for entry in paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]:
        if not isinstance(entry, str | os.PathLike):
            raise DataError(f"Expected the name of a file, not a {type(entry).__name__}.")
        path = Path(entry).expanduser()
        if path.exists() or glob.escape(str(path)) == str(path):
            files.append(path)
        elif matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
            files.extend(map(Path, matches))
        else:
            raise DataError(f"No file matches {entry}.")
    if not files:
        raise DataError("No observation files were given.")
    return list({file.resolve(): file for file in files}.values())


def check_writable(path: PathLike) -> Path:
    """The real location of `path`, or an error if a file cannot be put there."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise DataError(f"Cannot write {path}: it is not a regular file.")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise DataError(f"Cannot write {path}: {folder} is not a folder that you can write to.")
    return target
