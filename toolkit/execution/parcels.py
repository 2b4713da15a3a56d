"""Functions and tensors as bytes for a worker, which may be unable to import the user's code."""

import contextlib
import functools
import io
import os
import pickle
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from mizzle.errors import ModelError
from mizzle.execution.tensors import is_batched

# cloudpickle's list of modules to send by value is shared by the whole process.
_LOCK = threading.RLock()


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, shared: Sequence[object], generators: list[torch.Generator] | None
    ) -> None:
        super().__init__(file, protocol=5)
        self.places = {id(value): index for index, value in enumerate(shared)}
        self.generators = generators

    def persistent_id(self, value: object) -> tuple[str, Any] | None:
        if id(value) in self.places:
            return "shared", self.places[id(value)]
        if self.generators is not None and isinstance(value, torch.Generator):
            if not any(value is known for known in self.generators):
                self.generators.append(value)
            return "generator", value.device.type
        return None

    def reducer_override(self, value: object) -> Any:
        # torch's own way is slow, and sends all the memory behind a slice.
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.requires_grad:
            if is_batched(value):
                return type(None), ()  # Left over from a run under vmap, and never read again.
            return _tensor, (value.numpy(force=True), value.device.type)
        return super().reducer_override(value)


def _tensor(array: "np.typing.NDArray[Any]", device: str) -> Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy("K")).to(device)


class _Unpacker(pickle.Unpickler):
    def __init__(self, payload: bytes | memoryview, shared: Sequence[object], seed: int) -> None:
        super().__init__(io.BytesIO(payload))
        self.shared, self.seed = shared, seed
        self.generator: torch.Generator | None = None

    def persistent_load(self, reference: Any) -> object:
        kind, which = reference
        if kind == "shared":
            return self.shared[which]
        self.generator = self.generator or torch.Generator(which).manual_seed(self.seed)
        return self.generator


def pack(
    value: object, shared: Sequence[object] = (), generators: list[torch.Generator] | None = None
) -> bytes:
    """`value`, less the `shared` objects. Given a list, it collects the generators left out too."""
    file = io.BytesIO()
    try:
        _Packer(file, shared, generators).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise ModelError(
            f"The work cannot be sent to the workers: {error}. Open files, locks and the like "
            "inside the function that uses them."
        ) from error
    return file.getvalue()


def unpack(payload: bytes | memoryview, shared: Sequence[object] = (), seed: int = 0) -> Any:
    """What was packed. A generator that was left out starts afresh from `seed`."""
    try:
        return _Unpacker(payload, shared, seed).load()
    except ImportError as error:
        raise ModelError(
            f"A worker cannot load the work: {error}. Install that where the workers run."
        ) from error


@functools.cache
def _library_folders(search_path: tuple[str, ...]) -> tuple[str, ...]:
    """Python's own, and any that a cluster's module system or `pip --target` adds to the path."""
    folders = (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *(entry for entry in search_path if entry and any(Path(entry).glob("*.dist-info"))),
    )
    return tuple(f"{Path(folder).absolute()}{os.sep}" for folder in folders)


@contextlib.contextmanager
def users_code_by_value() -> Iterator[None]:
    """While packing here, modules that are not installed travel as code and not as names."""
    libraries = _library_folders(tuple(sys.path))
    with _LOCK:
        known = cloudpickle.list_registry_pickle_by_value()
        own = [
            module
            for name, module in list(sys.modules.items())
            if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
            and not file.startswith(libraries)
            and file.endswith(".py")
            and name.partition(".")[0] not in ("mizzle", "torch")
            and name == module.__name__
            and name not in known
        ]
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in own:
                cloudpickle.unregister_pickle_by_value(module)
