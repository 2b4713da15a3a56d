"""Results on disk: plain netCDF, replaced atomically."""

import contextlib
import functools
import glob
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
from mizzle.io.conventions import CHANGES, for_writing, recorded_changes, restored
from mizzle.io.formats import NETCDF_LOCK, reading
from mizzle.io.paths import PathLike, check_writable

__all__ = [
    "NETCDF_LOCK",
    "PathLike",
    "append_group",
    "check_writable",
    "load",
    "provenance",
    "reading",
    "replacing",
    "save",
]

FORMAT_VERSION = 1
_DECODERS = (
    "mask_and_scale",
    "decode_times",
    "decode_timedelta",
    "concat_characters",
    "decode_coords",
)


def provenance() -> dict[str, str]:
    """When a result was made, and by which versions."""
    versions = {"mizzle_version": mizzle.__version__, **_library_versions()}
    return {"created_at": datetime.now(UTC).isoformat(timespec="seconds"), **versions}


@functools.cache
def _library_versions() -> dict[str, str]:
    # From the packages' records, since importing torch to ask would take longer than most saves.
    return {f"{name}_version": metadata.version(name) for name in ("torch", "numpy", "xarray")}


def save(result: xr.DataTree | xr.Dataset, path: PathLike) -> None:
    """Write a result as plain netCDF that follows CF. `mz.load` gives it back as it was.

    result: a fit, or any other DataTree or Dataset.
    path: the file. One that is already there stays until the new one is whole.
    """
    import netCDF4

    if not isinstance(result, xr.DataTree | xr.Dataset):
        raise DataError(f"save takes a DataTree or a Dataset, not a {type(result).__name__}.")
    made: dict[Any, Any] = {**provenance(), **result.attrs}
    described = {
        "title": Path(path).stem,
        "history": f"{made['created_at']}: made by mizzle {made['mizzle_version']}",
    }
    if isinstance(result, xr.Dataset):
        groups = {".": result}
    else:
        nodes = result.subtree_with_keys
        groups = {name: node.to_dataset(inherit=node is result) for name, node in nodes}
    gridded, changes = not any("chain" in group.dims for group in groups.values()), {}
    for name, dataset in groups.items():
        defaults = described if name == "." else {}
        groups[name], changes[name] = for_writing(dataset, defaults, gridded=gridded)
    groups["."].attrs = {
        **provenance(),
        **groups["."].attrs,
        "mizzle_format": FORMAT_VERSION,
        "mizzle_container": type(result).__name__,
        CHANGES: _as_json(changes),
    }
    # Values that are still on disk are read first, as that may need the lock on another thread.
    groups = {name: dataset.compute() for name, dataset in groups.items()}
    with replacing(path) as temporary, NETCDF_LOCK, netCDF4.Dataset(temporary, "w") as file:
        try:
            for name, dataset in groups.items():
                _write(file if name == "." else file.createGroup(name), dataset)
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise DataError(f"Cannot write {path}: {error}") from error


def _write(group: Any, dataset: xr.Dataset) -> None:
    # Not `to_netcdf`, which imports dask's scheduler only to choose a lock.
    dataset.dump_to_store(xr.backends.NetCDF4DataStore(group, mode="w", lock=False))


def append_group(path: Path, name: str, dataset: xr.Dataset) -> None:
    """Add a group in place to a file that `save` wrote, as within `replacing`."""
    import netCDF4

    dataset, own = for_writing(dataset.compute(), {})
    with NETCDF_LOCK, netCDF4.Dataset(path, "a") as file:
        _write(file.createGroup(name), dataset)
        file.setncattr(CHANGES, _as_json({**recorded_changes(file.__dict__), name: own}))


def load(path: PathLike, *, lazily: bool = False) -> Any:
    """The DataTree or Dataset that `save` wrote, read into memory. The file is not kept open.

    path: the file.
    lazily: keep it open, and read values when they are used.
    """
    with reading(path) as file, contextlib.ExitStack() as opened:
        # One by one, since `open_groups` ignores `decode_cf`.
        raw: Any = dict.fromkeys(_DECODERS, False)
        stored = xr.open_groups(file, engine="netcdf4", **raw)
        for group in stored.values():
            opened.enter_context(group)
        attrs = stored["/"].attrs
        if (version := attrs.pop("mizzle_format", FORMAT_VERSION)) > FORMAT_VERSION:
            raise DataError(
                f"{path} has format version {version}, and this mizzle reads up to "
                f"{FORMAT_VERSION}. Upgrade mizzle."
            )
        changes, groups = recorded_changes(attrs), {}
        attrs.pop(CHANGES, None)
        container = attrs.pop("mizzle_container", None)
        for name, group in stored.items():
            own = changes.get(name[1:] or ".", {})
            # Read by CF's rules, numbers in "years since 1850" would turn into dates, or fail to.
            as_dates: Any = dict.fromkeys(own.get("numbers", ()), False) or True
            decoded = xr.decode_cf(group, decode_times=as_dates)
            groups[name] = restored(decoded if lazily else decoded.load(), own)
        result = groups["/"] if container == "Dataset" else xr.DataTree.from_dict(groups)
        result.set_close(opened.pop_all().close if lazily else None)
    return result


def _as_json(changes: dict[str, Any]) -> str:
    return json.dumps(changes, default=str, separators=(",", ":"), skipkeys=True)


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


def discard_unfinished(target: Path) -> None:
    """Remove the temporary files of `replacing` that a killed run left, which may be large."""
    for stale in target.parent.glob(f".{glob.escape(target.name[:100])}.{'?' * 8}.tmp"):
        stale.unlink(missing_ok=True)
