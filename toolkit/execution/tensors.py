"""The dtype and device of the current run, and conversion of users' values to them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mizzle.errors import DataError, SettingsError

Value: TypeAlias = Tensor | xr.DataArray | ArrayLike
T = TypeVar("T")
DTYPES = {"float64": torch.float64, "float32": torch.float32}


@dataclass(frozen=True)
class Placement:
    """Where a run keeps its numbers."""

    dtype: torch.dtype = torch.float64
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    @classmethod
    def parse(cls, dtype: str | torch.dtype, device: str | torch.device) -> "Placement":
        chosen = DTYPES.get(str(dtype).removeprefix("torch."))
        if chosen is None:
            raise SettingsError(f"dtype must be 'float64' or 'float32', not {dtype!r}.")
        _keep_freed_memory()
        try:
            return cls(chosen, torch.empty(0, device=device).device)
        except (RuntimeError, AssertionError) as error:
            reason = str(error).splitlines()[0]
            raise SettingsError(f"Device {str(device)!r} is not available: {reason}") from None

    @property
    def options(self) -> dict[str, Any]:
        """Keyword arguments for torch's factory functions."""
        return {"dtype": self.dtype, "device": self.device}

    def active(self) -> contextlib.AbstractContextManager[None]:
        """A block in which `as_tensor` and models put their numbers here."""
        return setting(PLACEMENT, self)


def _keep_freed_memory() -> None:
    """glibc hands freed arrays back to the system, to be paged in again at the next call.

    It stops doing so for sizes up to that of the largest block it has freed, 32 MiB at most.
    """
    np.empty(31 * 2**20, np.uint8)


PLACEMENT: ContextVar[Placement] = ContextVar("placement", default=Placement())  # noqa: B039


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def as_tensor(value: Value, placement: Placement | None = None) -> Tensor:
    """`value` in the run's dtype and on its device. Masked entries become NaN."""
    placement = placement or PLACEMENT.get()
    if isinstance(value, Tensor):
        if value.dtype == placement.dtype and value.device == placement.device:
            return value
        return value.to(**placement.options)
    if isinstance(value, int | float):
        return torch.scalar_tensor(value, dtype=placement.dtype, device=placement.device)
    if isinstance(value, list | tuple) and holds_tensor(value):
        return torch.stack([as_tensor(item, placement) for item in value])
    array = as_floats(value)
    # Or a `Guard` would see the tracer's own work on the host's copy, and move that to the device.
    with torch._C.DisableTorchFunction():
        on_host = torch.from_numpy(array)
    return on_host.to(**placement.options)


def as_floats(value: Any) -> NDArray[np.float64]:
    """A float64 copy of `value`, with NaN where it is masked."""
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(np.float64), np.nan)
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "mM":
            return np.array(array, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise DataError(f"Expected numbers: {str(error).rstrip('.')}.") from None
    raise DataError(
        "Dates and durations are not numbers. Convert them first, as in "
        "(time - time[0]) / numpy.timedelta64(1, 's')."
    )


def holds_tensor(value: object) -> bool:
    """Whether `value` is a tensor, or nested lists with one inside."""
    if isinstance(value, list | tuple):
        return any(holds_tensor(item) for item in value)
    return isinstance(value, Tensor)


def is_batched(tensor: Tensor) -> bool:
    """Whether `tensor` stands for many draws inside `vmap`."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor
