"""What one run of an outside simulator gives: named arrays, or the reason why it failed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from mizzle.errors import listing
from mizzle.execution.simulators import own_dims
from mizzle.execution.tensors import as_floats

Values: TypeAlias = Mapping[str, NDArray[Any]]

# The name of an output that was returned as a bare array.
UNNAMED = "output"
_LOG_BYTES, _LOG_LINES = 2000, 8
# No random run lies this many times further from its repeats than they lie apart.
_CHANCE = 5


class RunFailed(ArithmeticError):
    """A single run failed. As an arithmetic error, it makes inference reject that draw."""


@dataclass(frozen=True)
class Failure:
    reason: str
    parameters: Values = field(default_factory=dict)
    # Where its logs are.
    folder: Path | None = None

    def __str__(self) -> str:
        values = listing(f"{name} = {value.tolist()}" for name, value in self.parameters.items())
        where = f" Its logs are in {self.folder}." if self.folder else ""
        return f"The run with {values} {self.reason.rstrip('.')}.{where}"

    def with_log(self) -> str:
        logs = [self.folder / name for name in ("stderr.log", "stdout.log")] if self.folder else []
        for log in logs:
            if log.is_file() and (size := log.stat().st_size):
                with log.open("rb") as file:
                    file.seek(max(0, size - _LOG_BYTES))
                    lines = file.read().decode(errors="replace").strip().splitlines()
                printable = ("".join(filter(str.isprintable, x)) for x in lines[-_LOG_LINES:])
                return f"{self} The end of {log.name}:\n" + "\n".join(printable)
        return str(self)


@dataclass(frozen=True)
class Output:
    """Arrays apart from their labels, since a Dataset costs more than a quick function's run."""

    arrays: dict[str, NDArray[np.float64]]
    labels: xr.Dataset | None = None

    @classmethod
    def of(cls, result: Any) -> "Output | Failure":
        """From an array, a mapping of arrays, or an xarray or pandas object."""
        if isinstance(result, pd.Series | pd.DataFrame):
            result = result.to_xarray()
        if isinstance(result, xr.DataArray):
            result = result.to_dataset(name=result.name or UNNAMED)
        if isinstance(result, tuple) and len({np.shape(item) for item in result}) > 1:
            return Failure("returned a tuple; return a dict, which names each output")
        if isinstance(result, Mapping):
            result = {k: v for k, v in result.items() if not isinstance(v, str | None)}
            if any(isinstance(value, xr.DataArray | pd.Series) for value in result.values()):
                result = xr.Dataset({k: _labelled(str(k), v) for k, v in result.items()})
        labels = None
        if isinstance(result, xr.Dataset):
            others = [name for name, v in result.data_vars.items() if v.dtype.kind not in "fiub"]
            labels = result.drop_vars(others) if others else result
            result = {name: labels.variables[name].values for name in labels.data_vars}
        if result is None:
            return Failure("returned None")
        named = result if isinstance(result, Mapping) else {UNNAMED: result}
        if any(np.iscomplexobj(value) for value in named.values()):
            return Failure("gave complex numbers")
        arrays = {str(name): as_floats(value) for name, value in named.items()}
        if not any(np.isfinite(array).any() for array in arrays.values()):
            return Failure("gave no finite number")
        return cls(arrays, labels)

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays.values())

    def to_dataset(self) -> xr.Dataset:
        if self.labels is not None:
            return self.labels
        return xr.Dataset({n: (own_dims(n, a.ndim + 1)[1:], a) for n, a in self.arrays.items()})

    def _distances(self, other: "Output") -> NDArray[np.float64]:
        """How far each of its arrays is from that of `other`; 0 if it is only by rounding."""
        pairs = ((array, other.arrays[name]) for name, array in self.arrays.items())
        gaps = ((a - b)[~np.isclose(a, b, 1e-9, 0, equal_nan=True)] for a, b in pairs)
        with np.errstate(all="ignore"):
            return np.nan_to_num([np.linalg.norm(gap) for gap in gaps], nan=np.inf)

    def is_like(self, repeats: "list[Output]") -> bool:
        """Whether it differs from these repeats of its run much as they do from one another."""
        if any(self.unlike(repeat) or repeat.unlike(self) for repeat in repeats):
            return False
        ordered = [Output({name: r.arrays[name] for name in self.arrays}) for r in repeats]
        noise = np.max([ordered[0]._distances(repeat) for repeat in ordered], 0)
        near = np.min([self._distances(repeat) for repeat in repeats], 0) / _CHANCE <= noise
        if not noise.all():
            # One number that varies, beside others that do not, is a timing or the like.
            near |= (noise > 0) & [array.size == 1 for array in self.arrays.values()]
        return bool(near.all())

    def unlike(self, usual: "Output") -> str | None:
        """Why this cannot be stacked with `usual`, as when a program stops early."""
        for name, expected in usual.arrays.items():
            if name not in self.arrays:
                return f"gave no {name!r}"
            if self.arrays[name].shape != expected.shape:
                return (
                    f"gave {name!r} the shape {self.arrays[name].shape}, where others gave it "
                    f"{expected.shape}"
                )
        if self.labels is not None and usual.labels is not None:
            ours, theirs = self.labels.variables, usual.labels.variables
            for dim in usual.labels.xindexes:
                if dim not in ours or not ours[dim].equals(theirs[dim]):
                    return f"gave other {dim!r} coordinates than the other runs"
        return None


def _labelled(name: str, value: Any) -> xr.DataArray:
    value = value.to_xarray() if isinstance(value, pd.Series) else value
    if isinstance(value, xr.DataArray):
        return value
    return xr.DataArray(value, dims=own_dims(name, np.ndim(value) + 1)[1:])


Outcome: TypeAlias = Output | Failure
