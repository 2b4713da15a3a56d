"""What a design says about the parameters: their ranges, and which of them vary freely."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mizzle.emulators import warping
from mizzle.emulators.blocks import in_cache
from mizzle.emulators.kernels import Kernel
from mizzle.emulators.tables import Table, read_parameters, tensor_of
from mizzle.errors import DataError, SettingsError, choices
from mizzle.execution.tensors import Placement, as_tensor
from mizzle.io.units import convert

# As a share of the range. A table saved to five digits keeps its ties.
_SAME = 1e-4


@dataclass(frozen=True)
class Inputs:
    """`source` is the parameter that each follows: usually itself, or -1 if it is constant."""

    names: tuple[str, ...]
    labelled: bool
    units: Mapping[str, str]
    design: Tensor
    source: Tensor

    @classmethod
    def of(cls, table: Table, device: torch.device, *, simplify: bool) -> "Inputs":
        """With `simplify`, constant and tied parameters are kept from the kernel."""
        design = tensor_of(table.values, device)
        count = design.shape[1]
        names = table.names or tuple(f"x{column}" for column in range(count))
        source = torch.arange(count, device=device)
        inputs = cls(names, table.names is not None, dict(table.units), design, source)
        if not simplify:
            return inputs
        unit = (design - inputs.low) / inputs.span
        source[inputs.high - inputs.low <= 1e-12 * design.abs().amax(0)] = -1
        order = inputs.free
        for position, column in enumerate(order):
            earlier, own = unit[:, order[:position]], unit[:, column, None]
            gaps = torch.minimum((earlier - own).abs().amax(0), (earlier + own - 1).abs().amax(0))
            if (gaps < _SAME).any():
                source[column] = source[order[:position][gaps < _SAME][0]]
        if not (source >= 0).any():
            raise DataError(
                "Every parameter is the same in every run, so there is nothing to learn."
            )
        return cls(names, inputs.labelled, inputs.units, design, source)

    @cached_property
    def low(self) -> Tensor:
        return self.design.amin(0)

    @cached_property
    def high(self) -> Tensor:
        return self.design.amax(0)

    @cached_property
    def span(self) -> Tensor:
        return torch.where(self.high > self.low, self.high - self.low, 1.0)

    @cached_property
    def free(self) -> Tensor:
        """The columns that the kernel sees, in an order that the table's does not affect."""
        own = [column for column, source in enumerate(self.source.tolist()) if source == column]
        own = sorted(own, key=self.names.__getitem__) if self.labelled else own
        return self.source.new_tensor(own)

    @cached_property
    def free_names(self) -> tuple[str, ...]:
        return tuple(self.names[column] for column in self.free.tolist())

    def in_order(self, names: Iterable[str]) -> list[str]:
        """`names` as the design has them, and then any others."""
        places = {name: place for place, name in enumerate(self.names)}
        return sorted(names, key=lambda name: places.get(name, len(places)))

    @property
    def constant(self) -> dict[str, float]:
        return {self.names[i]: float(self.low[i]) for i in torch.nonzero(self.source < 0)[:, 0]}

    @property
    def tied(self) -> dict[str, str]:
        pairs = enumerate(self.source.tolist())
        return {self.names[i]: self.names[source] for i, source in pairs if source not in (i, -1)}

    def read(self, data: Any) -> Table:
        """A table of all the parameters, in our order and units."""
        table = read_parameters(data, self.names if self.labelled else None)
        if table.values.shape[1] != len(self.names):
            raise DataError(
                f"The table has {table.values.shape[1]} parameters, but the emulator has "
                f"{len(self.names)}."
            )
        others = {n: u for n, u in table.units.items() if self.units.get(n, u) != u}
        values = table.values.copy() if others else table.values
        for name, units in others.items():
            column = self.names.index(name)
            values[:, column] = convert(values[:, column], units, self.units[name], name)
        return Table(values, table.names, table.frame, table.index)

    def unit(self, values: Tensor) -> Tensor:
        """Rows of all the parameters as points whose design fills the unit cube."""
        return ((values - self.low) / self.span)[..., self.free]

    def unit_of(self, params: Any) -> Tensor:
        """The same for named tensors, in which those that do not vary freely may be left out."""
        placement = Placement(torch.float64, self.design.device)
        if not hasattr(params, "keys"):
            values = as_tensor(params, placement)
            if values.shape[-1:] != (len(self.names),):
                shape = tuple(values.shape)
                raise DataError(
                    f"The emulator has {len(self.names)} parameters, not shape {shape}."
                )
            return self.unit(values)
        given = list(params.keys())
        for name in self.free_names:
            if name not in given:
                raise DataError(f"No value is given for parameter {name!r}. {choices(name, given)}")
        columns = [as_tensor(params[name], placement) for name in self.free_names]
        values = torch.stack(torch.broadcast_tensors(*columns), -1)
        return (values - self.low[self.free]) / self.span[self.free]

    @cached_property
    def _ties(self) -> Tensor:
        """Each parameter's slope on its source, with both scaled to their ranges."""
        unit = (self.design - self.low) / self.span - 0.5
        return (unit * unit[:, self.source]).sum(0).sign() * (self.source >= 0)

    def complete(self, unit: Tensor) -> Tensor:
        """All the parameters, in their own units, at points of the unit cube."""
        position = (self.source[:, None] == self.free).to(unit.dtype).argmax(1)
        own = 0.5 + self._ties * (unit[..., position] - 0.5)
        return self.low + (self.high - self.low) * own

    @cached_property
    def _limits(self) -> tuple[Tensor, Tensor]:
        """How far a new run from the same source could plausibly lie past the design's ends."""
        bends = warping.evening_bends((self.design - self.low) / self.span)
        margin = torch.full_like(bends, min(max(10 / len(self.design), 0.01), 0.2))
        return warping.unwarp(-margin, bends), warping.unwarp(1 + margin, bends)

    def outside(self, values: Tensor) -> Tensor:
        """For rows of all the parameters, which leave the design's range, or break a tie."""
        (lowest, highest), parts = self._limits, []
        bound = self.source != torch.arange(len(self.names), device=values.device)
        size = torch.where(self.source < 0, self.low.abs(), self.span)
        for rows in in_cache(len(values), len(self.names), values.device):
            unit = (values[rows] - self.low) / self.span
            beyond = (unit < lowest) | (unit > highest)
            if bound.any():
                strayed = (values[rows] - self.complete(unit[:, self.free])).abs()
                beyond = torch.where(bound, strayed > 10 * _SAME * size, beyond)
            parts.append(beyond)
        return torch.cat(parts)

    def seen_by(self, kernel: Kernel) -> tuple[Tensor, Tensor]:
        """For each leaf and free parameter: whether it sees it, and its given length scale."""
        seen = np.zeros((len(kernel.leaves), len(self.names)))
        lengths, source = np.ones_like(seen), self.source.tolist()
        for row, leaf in enumerate(kernel.leaves):
            chosen = self.names if leaf.inputs is None else leaf.inputs
            columns = [self._column(entry) for entry in chosen]
            given = np.asarray(leaf.length_scale, dtype=float)
            if given.size not in (1, len(columns)) or not (given > 0).all() or leaf.variance <= 0:
                raise SettingsError(
                    f"{leaf} needs a positive variance, and one positive length scale or "
                    f"{len(columns)}."
                )
            seen[row, [source[column] for column in columns if source[column] >= 0]] = 1
            lengths[row, columns] = given
        both = self.design.new_tensor(np.stack([seen, lengths]))[..., self.free]
        return both[0], both[1]

    def _column(self, entry: str | int) -> int:
        if entry in self.names:
            return self.names.index(str(entry))
        if isinstance(entry, str) or not 0 <= entry < len(self.names):
            known = choices(str(entry), self.names)
            raise SettingsError(f"The kernel asks for a parameter {entry!r}. {known}")
        return entry
