"""Results on disk: plain netCDF, replaced atomically."""

import contextlib
import functools
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import xarray as xr

import mizzle
from mizzle.errors import DataError
from mizzle.io.conventions import for_writing, restored
from mizzle.io.formats import NETCDF_LOCK, reading
from mizzle.io.paths import PathLike, check_writable

__all__ = [
    "NETCDF_LOCK",
    "PathLike",
    "check_writable",
    "load",
    "provenance",
    "reading",
    "replacing",
    "save",
]

FORMAT_VERSION = 1


def provenance() -> dict[str, str]:
    """When a result was made, and by which versions."""
    versions = {"mizzle_version": mizzle.__version__, **_library_versions()}
    return {"created_at": datetime.now(UTC).isoformat(timespec="seconds"), **versions}


@functools.cache
def _library_versions() -> dict[str, str]:
    # From the packages' records, since importing torch to ask would take longer than most saves.
    return {f"{name}_version": metadata.version(name) for name in ("torch", "numpy", "xarray")}


def save(result: xr.DataTree | xr.Dataset, path: PathLike) -> None:
    """Write `result` as netCDF. A file already at `path` stays until the new one is whole."""
    if not isinstance(result, xr.DataTree | xr.Dataset):
        raise DataError(f"save takes a DataTree or a Dataset, not a {type(result).__name__}.")
    tree = result if isinstance(result, xr.DataTree) else xr.DataTree(result)
    made = {**provenance(), **tree.attrs}
    described = {
        "title": Path(path).stem,
        "history": f"{made['created_at']}: made by mizzle {made['mizzle_version']}",
    }
    groups, changes = {}, {}
    for node in tree.subtree:
        name, dataset = node.relative_to(tree), node.to_dataset(inherit=node is tree)
        groups[name], changes[name] = for_writing(dataset, described if node is tree else {})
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
        "mizzle_changes": json.dumps(changes, default=str, separators=(",", ":")),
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
    changes = json.loads(tree.attrs.pop("mizzle_changes", "{}"))
    for node in tree.subtree:
        node.dataset = restored(
            node.to_dataset(inherit=False), changes.get(node.relative_to(tree), {})
        )
    return tree.to_dataset() if tree.attrs.pop("mizzle_container", None) == "Dataset" else tree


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
