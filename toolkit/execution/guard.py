"""Making ordinary Python and NumPy habits safe inside a model.

While a `Guard` is active it sees each torch call. It gives new tensors the run's dtype and device,
and stops a draw from leaving torch where that would lose its gradient. It costs a few
microseconds a call, so the executor drops it for models in which it had nothing to change.
"""

import contextlib
import inspect
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mizzle.errors import GradientError
from mizzle.execution import linalg
from mizzle.execution.numpy_bridge import NumpyFriendly
from mizzle.execution.tensors import Placement, as_tensor, holds_tensor, is_batched

_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
_BUFFERS = {torch.zeros, torch.ones, torch.empty, torch.full, torch.eye, torch.tensor}
_FACTORIES = _FROM_DATA | _BUFFERS | {torch.arange, torch.linspace, torch.logspace}
_BUFFERS |= {torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like, Tensor.clone}
_CASTS = {Tensor.to, Tensor.cpu, Tensor.float, Tensor.half, Tensor.type, Tensor.type_as}
_CASTS |= {Tensor.__dlpack__, Tensor.__dlpack_device__}
_NEVER_RAISING: dict[Any, Callable[..., Tensor]] = {
    torch.linalg.cholesky: linalg.cholesky,
    torch.linalg.solve: lambda *args, **kwargs: torch.linalg.solve_ex(*args, **kwargs).result,
    torch.linalg.inv: lambda matrix: torch.linalg.inv_ex(matrix).inverse,
}

_TO_NUMBER = (
    "turns a drawn value into a Python number. Keep it a tensor: write torch.exp(x) for "
    "math.exp(x), and leave out float() and .item()"
)
_TO_NUMPY = (
    "hands a drawn value to NumPy, SciPy or xarray. Use the torch function instead, and bring "
    "arrays in with mz.data(array)"
)
_LOSES_GRADIENT = {
    Tensor.__float__: _TO_NUMBER,
    Tensor.item: _TO_NUMBER,
    Tensor.tolist: _TO_NUMBER,
    Tensor.numpy: _TO_NUMPY,
    Tensor.__array__: _TO_NUMPY,
}
_BRANCHES = "branches on a drawn value. torch.where(condition, a, b) does the same in a batch"
_NEEDS_ONE_DRAW = {Tensor.__bool__: _BRANCHES, Tensor.__int__: _TO_NUMBER, **_LOSES_GRADIENT}


class LeftTorch(GradientError):
    """A drawn value was used in a way that cannot be batched or differentiated."""


class Guard(TorchFunctionMode):
    """With `lenient`, draws mix with NumPy arrays. With `buffered`, they fit into new tensors.

    Given `only`, the names that an earlier guard `mended`, it lets all other calls through.
    """

    def __init__(
        self,
        placement: Placement,
        *,
        lenient: bool,
        buffered: bool = False,
        only: frozenset[str] | None = None,
    ) -> None:
        super().__init__()
        self.placement, self.lenient, self.buffered, self.only = placement, lenient, buffered, only
        self.mended: set[str] = set()
        # A zero for each draw of the batch. Adding it gives a new tensor room for them all.
        self.zero: Tensor | None = None
        self._changed = self.branched = False
        self.operations = self.total_bytes = self.largest_bytes = 0
        # The bytes of each stretch that a gradient recomputes and does not keep.
        self.transient_bytes = [0]

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if self.only is not None and name not in self.only:
            return func(*args, **(kwargs or {}))
        self._changed = False
        if name == "__get__":
            result = func(*args)
        elif func in _NEEDS_ONE_DRAW:
            _check_exit(func, args[0])
            self.branched = True
            if _NEEDS_ONE_DRAW[func] == _TO_NUMPY:
                args = (args[0].cpu(), *args[1:])
            return func(*args, **(kwargs or {}))
        elif func in _FACTORIES:
            result = self._create(func, args, kwargs or {})
        else:
            result = self._call(func, name, args, kwargs or {})
        if self._changed:
            self.mended.add(name)
        if self.buffered and self.zero is not None and func in _BUFFERS:
            result = result + self.zero.to(result.dtype)
        for output in result if isinstance(result, tuple) else (result,):
            if isinstance(output, Tensor) and not any(output is arg for arg in args):
                self._note(output)
        return result

    def _create(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if func in _FROM_DATA and args and holds_tensor(args[0]):
            self._changed = True
            value = args[0]
            copy: Tensor = self._place(value) if isinstance(value, Tensor) else self._stack(value)
            return copy.clone()
        if func is torch.full and len(args) > 1 and isinstance(args[1], Tensor):
            self._changed = True
            return torch.clone(self._place(args[1]).expand(args[0]))
        result: Tensor = func(*args, **kwargs)
        if self._is_misplaced(result):
            self._changed = True
            dtype = self.placement.dtype if result.is_floating_point() else result.dtype
            result = func(*args, **{**kwargs, "dtype": dtype, "device": self.placement.device})
        return result

    def _stack(self, items: Iterable[Any]) -> Tensor:
        """What `torch.tensor([x, y])` means, with the gradient kept."""
        items = list(items)
        if all(isinstance(item, Tensor) and not item.is_floating_point() for item in items):
            return torch.stack(items)
        return as_tensor(items, self.placement)

    def _call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _CASTS:
            return func(*args, **kwargs)
        if func in _NEVER_RAISING:
            self._changed = True
            func = _NEVER_RAISING[func]
        if name in ("__getitem__", "__setitem__"):
            args = (args[0], self._as_index(args[1]), *args[2:])
        elif func is torch.where and isinstance(args[0], Tensor) and args[0].is_floating_point():
            self._changed = True
            args = (args[0] != 0, *args[1:])
        in_place = name == "__setitem__" or (name.startswith("__i") and name != "__invert__")
        kept = int(in_place or (name.endswith("_") and not name.endswith("__")))
        args = (*args[:kept], *map(self._place, args[kept:]))
        result = func(*args, **kwargs)
        if not kept and isinstance(result, Tensor) and self._is_misplaced(result):
            # Whole numbers times a Python float come out in torch's default dtype.
            self._changed = True
            whole = [isinstance(arg, Tensor) and arg.dtype != torch.bool for arg in args]
            promoted = (self._promote(a) if w else a for a, w in zip(args, whole, strict=True))
            result = self._promote(func(*promoted, **kwargs))
        return result

    def _as_index(self, index: Any) -> Any:
        """Whole numbers arrive as floats from `mz.data` and from most discrete sites."""
        if isinstance(index, tuple):
            return tuple(map(self._as_index, index))
        if isinstance(index, xr.DataArray | pd.Series):
            self._changed = True
            index = torch.from_numpy(np.array(index)).to(self.placement.device)
        if isinstance(index, Tensor) and index.is_floating_point():
            self._changed = True
            return index.round().long()
        return index

    def _promote(self, tensor: Tensor) -> Tensor:
        return tensor.to(**self.placement.options)

    def _is_misplaced(self, tensor: Tensor) -> bool:
        too_coarse = tensor.is_floating_point() and tensor.itemsize < self.placement.dtype.itemsize
        return too_coarse or tensor.device != self.placement.device

    def _place(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            self._changed = True
            return as_tensor(value, self.placement)
        if isinstance(value, Tensor) and self._is_misplaced(value):
            self._changed = True
            floating = value.is_floating_point()
            return self._promote(value) if floating else value.to(self.placement.device)
        if type(value) in (list, tuple):
            return type(value)(map(self._place, value))
        return value

    @property
    def graph_bytes(self) -> int:
        """The most that a gradient holds at once. Each stretch's result is one array of many."""
        stretches = self.transient_bytes
        ends = len(stretches) * self.largest_bytes if len(stretches) > 1 else 0
        return self.total_bytes - sum(stretches) + max(stretches) + ends

    def _note(self, output: Tensor) -> None:
        if is_batched(output):
            self.operations += 1
            self.total_bytes += output.nbytes
            self.largest_bytes = max(self.largest_bytes, output.nbytes)
        if self.lenient and type(output) is Tensor:
            output.__class__ = NumpyFriendly


MEASURING: ContextVar[Guard | None] = ContextVar("measuring", default=None)


@contextlib.contextmanager
def transient() -> Iterator[None]:
    """Tell a guard that is sizing blocks that a gradient keeps nothing of what is made here."""
    guard = MEASURING.get()
    before = guard.total_bytes if guard else 0
    yield
    if guard:
        guard.transient_bytes.append(guard.total_bytes - before)


def _check_exit(func: Any, tensor: Tensor) -> None:
    if is_batched(tensor):
        raise LeftTorch(f"{users_line()} {_NEEDS_ONE_DRAW[func]}.")
    if func in _LOSES_GRADIENT and tensor.requires_grad and torch.is_grad_enabled():
        raise LeftTorch(
            f"The model's gradient would be wrong: {users_line()} {_LOSES_GRADIENT[func]}. "
            "Or use method='smc', which needs no gradient."
        )


def users_line(error: BaseException | None = None) -> str:
    """The innermost line of the user's own code: now running, or where `error` was raised."""
    stack = (
        traceback.walk_tb(error.__traceback__)
        if error
        else [*traceback.walk_stack(inspect.currentframe())][::-1]
    )
    libraries = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
    libraries |= {str(Path(module.__file__ or "").parent) for module in (np, torch, xr)}
    frames_outside = traceback.StackSummary.extract(
        place for place in stack if not place[0].f_globals.get("__name__", "").startswith("mizzle.")
    )
    own = [frame for frame in frames_outside if not frame.filename.startswith(tuple(libraries))]
    if not (own or frames_outside):
        return "the model"
    frame = (own or frames_outside)[-1]
    return f"{frame.filename}, line {frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")
