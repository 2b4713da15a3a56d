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
_TEXTS = ("method", "problems", "status")
_NUMERIC = "biufmM"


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

    @classmethod
    def failure(cls, error: Exception) -> "Piece":
        return cls(notes={"status": "failed", "problems": f"{type(error).__name__}: {error}"})

    def without(self, labels: list[Any]) -> "Piece":
        """Less the item's own labels, which a job may have passed on."""
        groups = {
            path: data.drop_vars([name for name in labels if name in data.coords])
            for path, data in self.groups.items()
        }
        return Piece(groups, self.notes)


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

    @property
    def statuses(self) -> dict[int, str]:
        """Of the items that are finished. Each is filled in last."""
        return self.texts["status"]

    def worked(self) -> list[int]:
        return [i for i, status in self.statuses.items() if status in ("done", "not converged")]

    def forget_failures(self) -> None:
        for index in [index for index, status in self.statuses.items() if status == "failed"]:
            del self.statuses[index], self.texts["problems"][index]

    def holds(self, index: int, piece: Piece) -> bool:
        """Whether this is the item's result: to rounding or, for draws, to Monte Carlo error."""
        variables = _variables(piece)
        if variables.keys() != self.arrays.keys():
            return False
        for key, variable in variables.items():
            new, old = _as_numbers(variable), self.arrays[key][index]
            if new.shape != old.shape:
                return False
            if variable.sizes.get("draw", 1) > 1:
                # Quartiles, as the tails may be heavy.
                new, old = (np.quantile(x, [0.25, 0.5, 0.75], (0, 1)) for x in (new, old))
                if (np.abs(new - old) > 0.5 * (old[2] - old[0])).mean() > 0.1:
                    return False
            elif not np.allclose(
                new, old, 1e-4, 1e-6 * np.abs(np.nan_to_num(old)).max(initial=0), True
            ):
                return False
        return True

    def make_room(self, template: Piece) -> None:
        variables = _variables(template)
        size = self.count * sum(8 * variable.size for variable in variables.values())
        if size > MAX_RESULT_BYTES:
            raise SettingsError(
                f"The sweep's result would take {size / 2**30:,.1f} GiB; the limit is "
                f"{MAX_RESULT_BYTES // 2**30}. Lower `kept_draws`, or sweep the data in parts."
            )
        for key, variable in variables.items():
            if variable.dtype.kind not in _NUMERIC:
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
                    self.arrays[key][index] = _as_numbers(variable)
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
            variables = dict(first.variables)
            for name in (name for where, name in self.arrays if where == path):
                own, rows = variables[name], self.arrays[path, name]
                if name in first.coords and (rows[self.worked()] == _as_numbers(own)).all():
                    continue
                values = rows.reshape(*shape, *own.shape)
                if own.dtype.kind in "mM":
                    values = values.astype(f"{own.dtype.kind}8[us]")
                joined = xr.Variable((*dims, *own.dims), values, own.attrs)
                variables[name] = joined.transpose("chain", "draw", ..., missing_dims="ignore")
            renamed = {k: f"{k}_of_item" for k in labels.coords if k in variables}
            coords = labels.rename(renamed).variables
            groups[path] = xr.Dataset(variables, coords).set_coords(list(first.coords))
        columns = {name: self.numbers[name] for name in _NUMBERS if name in self.numbers}
        for name, texts in self.texts.items():
            columns[name] = np.array([texts.get(i, "") for i in range(self.count)], object)
        record = {name: (dims, values.reshape(shape)) for name, values in columns.items()}
        groups["/sweep"] = xr.Dataset(record, labels.coords)
        return xr.DataTree.from_dict(groups)


def _variables(piece: Piece) -> dict[tuple[str, str], xr.Variable]:
    """What may differ from item to item: data, and coordinates of numbers that index nothing."""
    return {
        (path, str(name)): variable
        for path, group in piece.groups.items()
        for name, variable in group.variables.items()
        if name in group.data_vars or (name not in group.dims and variable.dtype.kind in _NUMERIC)
    }


def _as_numbers(variable: xr.Variable) -> NDArray[Any]:
    values, kind = variable.to_numpy(), variable.dtype.kind
    if kind not in "mM":
        return values
    return np.where(np.isnat(values), np.nan, values.astype(f"{kind}8[us]").astype(np.float64))


def _difference(piece: Piece, template: Piece) -> str | None:
    ours, theirs = _variables(piece), _variables(template)
    if ours.keys() != theirs.keys():
        return "other variables"
    for key, variable in ours.items():
        if (variable.dims, variable.shape) != (theirs[key].dims, theirs[key].shape):
            return f"another shape for {key[1]!r}"
        if variable.attrs.get("units") != theirs[key].attrs.get("units"):
            return f"other units for {key[1]!r}"
    for path, group in piece.groups.items():
        first = template.groups[path].variables
        for name, labels in group.coords.variables.items():
            if (path, name) not in ours and not (name in first and labels.equals(first[name])):
                return f"other labels along {name!r}"
    return None
