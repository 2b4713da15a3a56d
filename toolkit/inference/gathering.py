"""The results of a sweep's items, each reduced to arrays and then joined along the swept axes."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from mizzle.errors import DataError, SettingsError
from mizzle.program.tracing import MAX_RESULT_BYTES

# A fit's other groups differ in size from item to item, or repeat the data.
_GROUPS_OF_A_FIT = ("posterior", "parameters", "probabilities")
_DIAGNOSTICS = ("r_hat", "ess", "ess_bulk", "ess_tail", "pareto_k", "divergences")
_NUMBERS = ("converged", *_DIAGNOSTICS, "log_evidence", "failed_evaluations", "seed")
_TEXTS = ("status", "problems", "method")


@dataclass(frozen=True)
class Piece:
    """What one item gave."""

    groups: dict[str, xr.Dataset] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, result: object, kept_draws: int) -> "Piece":
        if isinstance(result, xr.DataArray):
            result = result.to_dataset(name=result.name or "value")
        if isinstance(result, xr.Dataset):
            return cls({"/": result.compute()}, {"status": "done"})
        if not isinstance(result, xr.DataTree):
            raise SettingsError(
                f"The job must return a model, a Dataset or a fit, not {type(result).__name__}."
            )
        groups = {node.path: node.to_dataset() for node in result.subtree if node.data_vars}
        if "/posterior" in groups:
            groups = {path: data for path, data in groups.items() if path[1:] in _GROUPS_OF_A_FIT}
            count = 1 if result.attrs.get("point_estimate") else kept_draws
            groups["/posterior"] = _thinned(groups["/posterior"], count)
        status = "done" if result.attrs.get("converged", 1) else "not converged"
        return cls(groups, {str(k): v for k, v in result.attrs.items()} | {"status": status})


def _thinned(posterior: xr.Dataset, count: int) -> xr.Dataset:
    """Evenly through all the chains, as one chain."""
    total = posterior.sizes["chain"] * posterior.sizes["draw"]
    chosen, variables = np.arange(count) * total // count, {}
    for name, array in posterior.data_vars.items():
        ordered = array.variable.transpose("chain", "draw", ...)
        values = ordered.to_numpy().reshape(total, *ordered.shape[2:])[chosen]
        variables[name] = xr.Variable(ordered.dims, values[None], array.attrs)
    coords = {k: v for k, v in posterior.coords.variables.items() if k not in ("chain", "draw")}
    return xr.Dataset(variables, {**coords, "chain": [0], "draw": np.arange(count)})


@dataclass(frozen=True)
class Gathered:
    """A row for each item. Filling one in changes the arrays, and doing it twice does no harm."""

    count: int
    arrays: dict[tuple[str, str], NDArray[Any]] = field(default_factory=dict)
    numbers: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    # Only for the items that have one.
    texts: dict[str, dict[int, str]] = field(default_factory=lambda: {n: {} for n in _TEXTS})

    def make_room(self, template: Piece) -> None:
        variables = _variables(template)
        size = self.count * sum(8 * variable.size for variable in variables.values())
        if size > MAX_RESULT_BYTES:
            raise SettingsError(
                f"The sweep's result would take {size / 2**30:,.1f} GiB; the limit is "
                f"{MAX_RESULT_BYTES // 2**30}. Lower `kept_draws`, or sweep the data in parts."
            )
        for key, variable in variables.items():
            if variable.dtype.kind not in "biuf":
                raise DataError(f"A sweep joins numbers, but {key[1]!r} holds {variable.dtype}.")
            dtype = variable.dtype if variable.dtype.kind == "f" else np.float64
            self.arrays[key] = np.full((self.count, *variable.shape), np.nan, dtype)

    def fill(self, index: int, piece: Piece, template: Piece | None) -> None:
        notes = piece.notes
        if template is not None and piece.groups:
            if difference := _difference(piece, template):
                notes = {
                    "status": "failed",
                    "problems": f"Its result has {difference} than the first's.",
                }
            else:
                for key, variable in _variables(piece).items():
                    self.arrays[key][index] = variable.to_numpy()
        for name in filter(notes.__contains__, _NUMBERS):
            if name not in self.numbers:
                self.numbers[name] = np.full(self.count, math.nan)
            self.numbers[name][index] = notes[name]
        for name in filter(notes.get, _TEXTS):
            self.texts[name][index] = str(notes[name])

    def labelled(self, template: Piece, labels: xr.Dataset, sizes: dict[str, int]) -> xr.DataTree:
        """`labels` holds the coordinates along the swept dimensions, whose `sizes` are given."""
        dims, shape, groups = tuple(sizes), tuple(sizes.values()), {}
        for path, first in template.groups.items():
            variables = {}
            for name, variable in first.data_vars.items():
                values = self.arrays[path, str(name)].reshape(*shape, *variable.shape)
                joined = xr.Variable((*dims, *variable.dims), values, variable.attrs)
                variables[name] = joined.transpose("chain", "draw", ..., missing_dims="ignore")
            groups[path] = xr.Dataset(variables, {**first.coords.variables, **labels.variables})
        columns = {name: self.numbers[name] for name in _NUMBERS if name in self.numbers}
        for name, texts in self.texts.items():
            columns[name] = np.array([texts.get(i, "") for i in range(self.count)], object)
        record = {name: (dims, values.reshape(shape)) for name, values in columns.items()}
        groups["/sweep"] = xr.Dataset(record, labels.coords)
        return xr.DataTree.from_dict(groups)


def _variables(piece: Piece) -> dict[tuple[str, str], xr.Variable]:
    return {
        (path, str(name)): group.variables[name]
        for path, group in piece.groups.items()
        for name in group.data_vars
    }


def _difference(piece: Piece, template: Piece) -> str | None:
    ours, theirs = _variables(piece), _variables(template)
    if ours.keys() != theirs.keys():
        return "other variables"
    for key, variable in ours.items():
        if (variable.dims, variable.shape) != (theirs[key].dims, theirs[key].shape):
            return f"another shape for {key[1]!r}"
    for path, group in piece.groups.items():
        for dim in group.dims:
            if not group[dim].variable.equals(template.groups[path][dim].variable):
                return f"other labels along {dim!r}"
    return None
