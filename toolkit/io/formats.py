"""Telling what kind of file this is, and opening netCDF safely."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mizzle.errors import DataError
from mizzle.io.netcdf.classic import expected_length
from mizzle.io.paths import PathLike, require_file

# The netCDF and HDF5 libraries crash when two threads are inside them at once.
NETCDF_LOCK = threading.RLock()
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat")

_HDF5 = b"\x89HDF"
_OTHER_FORMATS = {
    b"GRIB": "It is GRIB. Convert it first, as with grib_to_netcdf or `cdo -f nc copy`.",
    b"PK\x03\x04": "It is a zip archive or a workbook. Unpack it, or save the sheet as CSV.",
    b"\x1f\x8b": "It is compressed with gzip. Unpack it first.",
    b"<": "It is a web page, which a failed download leaves. Download it again.",
    b"version https://git-lfs": "It is a Git LFS pointer. Run `git lfs pull`.",
}


def is_table(file: Path) -> bool:
    return file.suffix.lower() in TABLE_SUFFIXES


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[Path]:
    """Hold the netCDF lock, and name the file in any error from reading it."""
    file = require_file(path)
    start = b""
    try:
        with file.open("rb") as stream:
            start = stream.read(32)
            if start.startswith(b"CDF"):
                _require_length(file, stream)
        with NETCDF_LOCK:
            yield file
    except DataError:
        raise
    except (OSError, ValueError, RuntimeError, OverflowError) as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        advice = "" if isinstance(error, ValueError | PermissionError) else _advice(start)
        raise DataError(f"Cannot read {path} as netCDF ({reason}). {advice}".strip()) from error


def _require_length(file: Path, stream: BinaryIO) -> None:
    size = file.stat().st_size
    try:
        expected = expected_length(stream)
    except (EOFError, IndexError):
        raise DataError(f"Cannot read {file}: its header is truncated or damaged.") from None
    if size < expected:
        raise DataError(
            f"Cannot read {file}: it is truncated, with {size:,} of its {expected:,} bytes. "
            "Copy or download it again."
        )


def _advice(start: bytes) -> str:
    if start.startswith((b"CDF", _HDF5)):
        return "It may be truncated or damaged, or still being written."
    for signature, advice in _OTHER_FORMATS.items():
        if start.lstrip().startswith(signature):
            return advice
    return (
        f"It is not netCDF. A table's name ends in {', '.join(TABLE_SUFFIXES)}."
        if start
        else "It is empty."
    )
