"""The one seam to torch's tracer and compiler, for functions that a long run calls again and again.

Each step is taken once the work done without it has cost about what the step will. Which form
a call uses depends only on how many came before it, so a resumed run rounds as an unbroken one.
"""

import logging
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mizzle.execution.cost import CALL, OPERATION, Cost
from mizzle.execution.graphs import Flat, compiled, traced

_Rows: TypeAlias = Mapping[str, Tensor]
_Block: TypeAlias = Callable[[_Rows, int], _Rows]

# Seconds at the start, and for each operation.
_TRACING, _COMPILING = (1.0, 1e-3), (20.0, 3e-2)
# Even when asked for, compiling waits for a size of block that has come up before.
_FEWEST_CALLS = 3
_MOST_OPERATIONS = 30_000
_TRACED, _COMPILED = 1, 2
# torch's tracer is shared by the whole process.
_LOCK = threading.Lock()

logger = logging.getLogger(__name__)


@dataclass
class _Forms:
    """The faster forms so far of one function, for one size of block."""

    stage: int = 0
    graph: Any = None
    names: Sequence[str] = ()
    fastest: Flat | None = None


@dataclass
class Compiler:
    """With `at_once`, it compiles whatever is called repeatedly, however short the run."""

    at_once: bool = False
    # Spent on tracing and compiling.
    seconds: float = 0.0
    calls: dict[tuple[Any, ...], int] = field(default_factory=dict)
    _forms: dict[tuple[Any, ...], _Forms] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A worker's count of calls would depend on the number of workers.

    def call(self, label: str, function: _Block, cost: Cost, rows: _Rows, count: int) -> _Rows:
        """`function(rows, count)`. One `label` must always stand for the same pure function."""
        key = (label, count, *rows)
        self.calls[key] = calls = self.calls.get(key, 0) + 1
        stage = self._stage(calls, cost, count)
        if not stage or not rows:
            return function(rows, count)
        forms = self._forms.setdefault(key, _Forms())
        if forms.stage < stage:
            self._build(forms, stage, function, rows, count)
        if forms.fastest is None:
            return function(rows, count)
        return dict(zip(forms.names, forms.fastest(*_laid_out(rows)), strict=True))

    def _stage(self, calls: int, cost: Cost, count: int) -> int:
        if cost.operations > _MOST_OPERATIONS or calls <= _FEWEST_CALLS:
            return 0
        tracing, compiling = (a + b * cost.operations for a, b in (_TRACING, _COMPILING))
        if self.at_once or calls * cost.seconds(count) > compiling:
            return _COMPILED
        return _TRACED if calls * (CALL + cost.operations * OPERATION / 5) > tracing else 0

    def _build(self, forms: _Forms, stage: int, function: _Block, rows: _Rows, count: int) -> None:
        began, inputs, expected = time.perf_counter(), _laid_out(rows), function(rows, count)

        def flat(*values: Tensor) -> list[Tensor]:
            outputs = function(dict(zip(rows, values, strict=True)), count)
            return [outputs[name] for name in forms.names]

        def adopt(form: Flat) -> None:
            if not _agree(dict(zip(forms.names, form(*inputs), strict=True)), expected):
                raise ValueError("its trace gives other values")
            forms.fastest = form

        forms.stage, forms.names = stage, list(expected)
        try:
            with _LOCK, warnings.catch_warnings(action="ignore"):
                if forms.graph is None:
                    # On other inputs than the check's, as a trace freezes whatever leaves torch.
                    others = _laid_out({name: 0.9 * value + 0.01 for name, value in rows.items()})
                    forms.graph = traced(flat, others)
                    adopt(forms.graph)
                if stage == _COMPILED:
                    adopt(compiled(forms.graph, inputs))
        except Exception as error:
            # Without a C++ compiler, or for an operation that torch cannot trace.
            say = logger.warning if self.at_once else logger.info
            say("The model runs uncompiled: %s", str(error).partition("\n")[0])
            forms.stage = _COMPILED
        self.seconds += time.perf_counter() - began


def _laid_out(rows: _Rows) -> list[Tensor]:
    """Compiled code takes one layout in memory. Draws innermost is the one that vectorises."""
    return [value.movedim(0, -1).contiguous().movedim(-1, 0) for value in rows.values()]


def _agree(found: _Rows, expected: _Rows) -> bool:
    """Nearly everywhere. A row on the edge of failing may differ by any amount."""
    for name, value in expected.items():
        tolerance = torch.finfo(value.dtype).eps ** 0.33
        typical = float(value.abs().nan_to_num(0.0, 0.0).median())
        close = torch.isclose(found[name], value, tolerance, tolerance * typical, equal_nan=True)
        if close.double().mean() < 0.95:
            return False
    return True
