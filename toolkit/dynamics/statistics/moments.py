"""The quantities whose time averages are compared: products named in text, or a function."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from mizzle.dynamics.base import Dynamics, State
from mizzle.errors import ModelError, SettingsError, choices
from mizzle.execution.tensors import Placement

Statistics: TypeAlias = Sequence[str] | Callable[[State], Mapping[str, Tensor]]

_FACTOR = re.compile(r"(\w+)(?:\[(\w+)([+-]\d+(?:\.\d+)?(?:e[+-]?\d+)?)\])?(?:\^([1-9]))?")


@dataclass(frozen=True)
class Moments:
    names: list[str]
    # The fields that they need, and how many samples ahead they look.
    fields: list[str]
    lag: int
    # From fields with the axes time, run and their own, to the axes time, run and statistic.
    evaluate: Callable[[State], Tensor]

    @classmethod
    def parse(
        cls, statistics: Statistics, dynamics: Dynamics, recorded: Sequence[str], interval: float
    ) -> "Moments":
        if callable(statistics):
            return _from_function(statistics, dynamics, list(recorded))
        names = [statistics] if isinstance(statistics, str) else list(statistics)
        if not names or not all(isinstance(name, str) for name in names):
            raise SettingsError('statistics must be a function, or a list such as ["x", "x^2"].')
        products = [_parse_product(name, dynamics, recorded, interval) for name in names]
        factors = [factor for product in products for factor in product]
        lag = max(factor.lag for factor in factors)

        def evaluate(fields: State) -> Tensor:
            return torch.stack([_mean_of(p, fields, lag, dynamics) for p in products], -1)

        return cls(names, list(dict.fromkeys(factor.field for factor in factors)), lag, evaluate)


class _Factor(NamedTuple):
    field: str
    power: int
    lag: int = 0
    dim: str | None = None
    shift: int = 0


def _parse_product(
    text: str, dynamics: Dynamics, recorded: Sequence[str], interval: float
) -> list[_Factor]:
    factors, owner = [], f"Statistic {text!r}"
    for part in "".join(text.split()).replace("**", "^").split("*"):
        if not (match := _FACTOR.fullmatch(part)):
            raise SettingsError(
                f"{owner} is not a product of fields, such as x, x^2, x*y, x*x[site+1] or "
                "x*x[time+0.5]. For anything else, give a function."
            )
        field, dim, offset, power = match.groups()
        dynamics.check_names([field], dynamics.fields, "variable")
        if field not in recorded:
            raise SettingsError(
                f"{owner} needs {field!r} in the record. {choices(field, recorded)}"
            )
        rings = [d for d in dynamics.fields[field].dims if d in dynamics.grid.periodic]
        if dim not in (None, "time", *rings):
            raise SettingsError(
                f"{owner} can shift {field} only in time or along a periodic axis. "
                + choices(dim, ["time", *rings])
            )
        unit = interval if dim == "time" else 1
        steps = float(offset or 0) / unit
        if not math.isclose(steps, round(steps), abs_tol=0.01):
            raise SettingsError(f"{owner} must shift {dim} by a multiple of {unit:g}.")
        shifted = (round(steps),) if dim == "time" else (0, dim, round(steps))
        factors.append(_Factor(field, int(power or 1), *shifted))
    earliest = min(factor.lag for factor in factors)
    return [factor._replace(lag=factor.lag - earliest) for factor in factors]


def _mean_of(product: list[_Factor], fields: State, lag: int, dynamics: Dynamics) -> Tensor:
    """The product, averaged over the points of the grid."""
    axes = list(dict.fromkeys(d for factor in product for d in dynamics.fields[factor.field].dims))
    terms = []
    for factor in product:
        term, dims = fields[factor.field], dynamics.fields[factor.field].dims
        term = term[factor.lag : len(term) - lag + factor.lag] if lag else term
        if factor.dim:
            term = term.roll(-factor.shift, 2 + dims.index(factor.dim))
        if list(dims) != axes:
            order = [*dims, *(axis for axis in axes if axis not in dims)]
            term = term[(..., *[None] * (len(axes) - len(dims)))]
            term = term.permute(0, 1, *(2 + order.index(axis) for axis in axes))
        terms += [term] * factor.power
    value = math.prod(terms[1:], start=terms[0])
    return value.flatten(2).mean(2) if axes else value


def _from_function(
    function: Callable[[State], Mapping[str, Tensor]], dynamics: Dynamics, fields: list[str]
) -> Moments:
    blank = {name: torch.ones(dynamics.shape(name), **Placement().options) for name in fields}
    example = function(blank)
    if not (
        isinstance(example, Mapping)
        and example
        and all(isinstance(value, Tensor) for value in example.values())
    ):
        raise ModelError("The statistics function must return a dictionary of torch tensors.")
    names = [
        f"{name}[{index}]" if value.ndim else name
        for name, value in example.items()
        for index in range(value.numel())
    ]

    def of_one(snapshot: State) -> Tensor:
        return torch.cat([value.flatten().double() for value in function(snapshot).values()])

    return Moments(names, fields, 0, torch.vmap(torch.vmap(of_one)))
