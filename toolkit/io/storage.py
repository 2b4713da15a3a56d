"""Results on disk: plain netCDF, replaced atomically."""

import contextlib
import json
import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
import xarray as xr

import mizzle
from mizzle.errors import DataError

FORMAT_VERSION = 1
PathLike: TypeAlias = str | os.PathLike[str]

# The netCDF and HDF5 libraries crash when two threads are inside them at once.
NETCDF_LOCK = threading.RLock()


def provenance() -> dict[str, str]:
    """When a result was made, and by which versions."""
    versions = {
        f"{module.__name__}_version": str(module.__version__) for module in (mizzle, torch, np, xr)
    }
    return {"created_at": datetime.now(UTC).isoformat(timespec="seconds"), **versions}


def save(result: xr.DataTree | xr.Dataset, path: PathLike) -> None:
    """Write `result` as netCDF. A file already at `path` stays until the new one is whole."""
    if not isinstance(result, xr.DataTree | xr.Dataset):
        raise DataError(f"save takes a DataTree or a Dataset, not a {type(result).__name__}.")
    tree = result if isinstance(result, xr.DataTree) else xr.DataTree(result)
    # An input's packing would round the values that were derived from it.
    groups = {
        node.relative_to(tree): node.to_dataset(inherit=node is tree).drop_encoding()
        for node in tree.subtree
    }
    # Read back by CF's rules, numbers in "years since 1850" would turn into dates, or fail to.
    numbers = sorted(
        {
            str(name)
            for group in groups.values()
            for name, variable in group.variables.items()
            if variable.dtype.kind in "fiu" and "since" in str(variable.attrs.get("units"))
        }
    )
    root = groups.pop(".")
    root.attrs = {
        **provenance(),
        **root.attrs,
        "mizzle_format": FORMAT_VERSION,
        "mizzle_container": type(result).__name__,
        "mizzle_numbers": json.dumps(numbers),
    }
    with replacing(path) as temporary, NETCDF_LOCK:
        try:
            xr.DataTree.from_dict({"/": root, **groups}).to_netcdf(temporary, engine="netcdf4")
        except (TypeError, ValueError, RuntimeError) as error:
            raise DataError(f"Cannot write {path}: {error}") from error


def load(path: PathLike) -> Any:
    """The DataTree or Dataset that `save` wrote, read into memory. The file is not kept open."""
    import netCDF4

    with reading(path) as file:
        with netCDF4.Dataset(file) as header:
            as_dates: Any = dict.fromkeys(
                json.loads(getattr(header, "mizzle_numbers", "[]")), False
            )
        with xr.open_datatree(file, engine="netcdf4", decode_times=as_dates or True) as opened:
            tree = opened.load()
    tree.attrs.pop("mizzle_numbers", None)
    version = tree.attrs.pop("mizzle_format", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise DataError(
            f"{path} has format version {version}, and this mizzle reads up to {FORMAT_VERSION}. "
            "Upgrade mizzle."
        )
    return tree.to_dataset() if tree.attrs.pop("mizzle_container", None) == "Dataset" else tree


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[Path]:
    """Hold the netCDF lock, and name the file in any error from reading it."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise DataError(
            f"{path} is a folder, not a file." if file.is_dir() else f"There is no file {path}."
        )
    try:
        with NETCDF_LOCK:
            yield file
    except DataError:
        raise
    except (OSError, ValueError, RuntimeError, OverflowError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"Cannot read {path} as netCDF: {reason}") from error


def check_writable(path: PathLike) -> Path:
    """The real location of `path`, or an error if a file cannot be put there."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise DataError(f"Cannot write {path}: it is not a regular file.")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise DataError(f"Cannot write {path}: {folder} is not a folder that you can write to.")
    return target


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary file that takes the place of `path` if the block ends without an error."""
    target = check_writable(path)
    temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
