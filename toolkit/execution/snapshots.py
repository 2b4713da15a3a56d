"""An algorithm's state as plain netCDF: its numbers in one flat variable a type, and an outline.

A state is built of mizzle's own dataclasses and named tuples, tuples, lists, dictionaries, tensors,
NumPy arrays of numbers, and scalars. Tensors keep their layout in memory, which rounding can see.
"""

import dataclasses
import importlib
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mizzle.errors import DataError
from mizzle.io.storage import NETCDF_LOCK, provenance, reading, replacing

FORMAT_VERSION = 1
_ALIGNMENT = 16
# netCDF has neither truth values nor complex numbers.
_STORED_AS = {"bool": "uint8", "complex64": "float32", "complex128": "float64"}


def write_snapshot(state: object, path: Path) -> None:
    import netCDF4

    encoder = _Encoder()
    outline = json.dumps(encoder.encode(state))
    with replacing(path) as temporary, NETCDF_LOCK:
        try:
            with netCDF4.Dataset(temporary, "w") as file:
                file.set_fill_off()
                file.setncatts({"mizzle_checkpoint_format": FORMAT_VERSION, **provenance()})
                file.createVariable("outline", str)[...] = np.array(outline, object)
                for name, parts in encoder.parts.items():
                    values = np.concatenate(parts).view(_STORED_AS.get(name, name))
                    file.createDimension(f"{name}_index", len(values))
                    file.createVariable(f"{name}_values", values.dtype, f"{name}_index")[:] = values
        except RuntimeError as error:
            raise DataError(f"Cannot write {path}; the disk may be full: {error}") from error


def require_snapshot(path: Path) -> None:
    import netCDF4

    with reading(path) as found, netCDF4.Dataset(found) as file:
        version = getattr(file, "mizzle_checkpoint_format", None)
    if version is None:
        raise DataError(f"{path} is not a checkpoint. Give the checkpoint another name.")
    if version > FORMAT_VERSION:
        raise DataError(f"{path} is a checkpoint from a later mizzle. Upgrade mizzle.")


def read_snapshot(path: Path) -> Any:
    import netCDF4

    require_snapshot(path)
    with reading(path) as found, netCDF4.Dataset(found) as file:
        file.set_auto_maskandscale(False)
        outline = json.loads(str(file["outline"][...]))
        names = [name.removesuffix("_values") for name in file.variables if name != "outline"]
        values = {name: np.asarray(file[f"{name}_values"][:]).view(name) for name in names}
    return _Decoder(values).decode(outline)


class _Encoder:
    def __init__(self) -> None:
        self.parts: dict[str, list[NDArray[Any]]] = defaultdict(list)
        self._sizes: dict[str, int] = defaultdict(int)
        self._seen: dict[int, Any] = {}

    def encode(self, value: object) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Tensor | np.ndarray):
            if id(value) not in self._seen:
                self._seen[id(value)] = self._array(value)
            return self._seen[id(value)]
        if isinstance(value, Mapping):
            return {"dict": [[self.encode(k), self.encode(v)] for k, v in value.items()]}
        if type(value) in (list, tuple):
            return {type(value).__name__: list(map(self.encode, value))}  # type: ignore[call-overload]
        kind = type(value)
        if (names := _fields(kind)) is None:
            raise TypeError(f"A checkpoint cannot hold a {kind.__name__}.")
        fields = {name: self.encode(getattr(value, name)) for name in names}
        return {"record": f"{kind.__module__}:{kind.__name__}", "fields": fields}

    def _array(self, value: Tensor | NDArray[Any]) -> Any:
        if isinstance(value, np.ndarray):
            return {"array": self._store(value.ravel()), "shape": value.shape}
        lead = int(value.storage_offset()) % _ALIGNMENT
        last = sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
        start, length = int(value.storage_offset()) - lead, lead + last + 1
        span = value.detach().as_strided([length], [1], start) if value.numel() else value.flatten()
        layout = [value.shape, value.stride(), lead if value.numel() else 0]
        stored = self._store(span.numpy(force=True))
        return {"tensor": stored, "layout": layout, "device": str(value.device)}

    def _store(self, flat: NDArray[Any]) -> list[Any]:
        if flat.dtype.kind not in "biufc":
            raise TypeError(f"A checkpoint cannot hold an array of {flat.dtype}.")
        name = flat.dtype.name
        self.parts[name].append(flat)
        self._sizes[name] += len(flat)
        return [name, self._sizes[name] - len(flat), self._sizes[name]]


@dataclasses.dataclass
class _Decoder:
    values: dict[str, NDArray[Any]]

    def decode(self, outline: Any) -> Any:
        match outline:
            case {"dict": pairs}:
                return {self.decode(key): self.decode(value) for key, value in pairs}
            case {"list": items}:
                return list(map(self.decode, items))
            case {"tuple": items}:
                return tuple(map(self.decode, items))
            case {"array": [name, start, stop], "shape": shape}:
                return self.values[name][start:stop].reshape(shape)
            case {"tensor": [name, start, stop], "layout": layout, "device": device}:
                span = torch.from_numpy(self.values[name][start:stop]).to(device, copy=True)
                return span.as_strided(*layout)
            case {"record": name, "fields": fields}:
                return _record_class(name)(**{k: self.decode(v) for k, v in fields.items()})
        return outline


def _fields(kind: Any) -> list[str] | None:
    if not getattr(kind, "__module__", "").startswith("mizzle."):
        return None
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.init]
    return list(kind._fields) if hasattr(kind, "_fields") else None


def _record_class(name: str) -> Any:
    module, _, own = name.partition(":")
    kind = getattr(importlib.import_module(module), own) if module.startswith("mizzle.") else None
    if _fields(kind) is None:
        raise DataError(f"The checkpoint holds a {name}, which is not a record of mizzle's.")
    return kind
