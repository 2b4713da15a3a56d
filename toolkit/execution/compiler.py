"""The one seam to torch's tracer and compiler, for functions that a long run calls again and again.

Each step is taken once the work done without it has cost about what the step will. That is
judged by counts and not by the clock, so that a seed still gives one result.
"""

import logging
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

_Rows: TypeAlias = Mapping[str, Tensor]
_Block: TypeAlias = Callable[[_Rows, int], _Rows]

# Seconds, on an ordinary core: for the Python of one call, for an operation, and for a byte.
_CALL, _OPERATION, _BYTE = 1e-3, 5e-6, 2e-10
# Seconds at the start, and for each operation.
_TRACING, _COMPILING = (1.0, 1e-3), (20.0, 3e-2)
# Even when asked for, compiling waits for a size of block that has come up before.
_FEWEST_CALLS = 3
_MOST_OPERATIONS = 30_000
# torch's tracer is shared by the whole process.
_LOCK = threading.Lock()

logger = logging.getLogger(__name__)


class Cost(NamedTuple):
    """What one call of a function does: its operations, and the bytes that they make for a row."""

    operations: int
    row_bytes: int


@dataclass
class _Version:
    """The fastest form so far of one function, for one size of block."""

    calls: int = 0
    # Estimated seconds that tracing would have saved, and that all the calls took.
    overhead: float = 0.0
    spent: float = 0.0
    graph: Any = None
    names: Sequence[str] = ()
    fast: Callable[..., Sequence[Tensor]] | None = None
    checked: bool = False
    final: bool = False


@dataclass
class Compiler:
    """With `at_once`, it compiles whatever is called repeatedly, however short the run."""

    at_once: bool = False
    # Spent on tracing and compiling.
    seconds: float = 0.0
    _versions: dict[tuple[Any, ...], _Version] = field(default_factory=dict)

    def call(self, label: str, function: _Block, cost: Cost, rows: _Rows, count: int) -> _Rows:
        """`function(rows, count)`. One `label` must always stand for the same pure function."""
        version = self._versions.setdefault((label, count, *rows), _Version())
        if version.fast is None:
            result = function(rows, count)
        else:
            outputs = version.fast(*_laid_out(rows))
            result = dict(zip(version.names, outputs, strict=True))
            if not version.checked:
                # On new inputs, since a trace holds whatever left torch as a constant.
                expected, version.checked = function(rows, count), True
                if not _agree(result, expected):
                    logger.info("The compiled model gave other values, so it is not used.")
                    version.fast, version.final = None, True
                return expected
        if not version.final and cost.operations <= _MOST_OPERATIONS:
            self._improve(version, function, cost, rows, count)
        return result

    def _improve(
        self, version: _Version, function: _Block, cost: Cost, rows: _Rows, count: int
    ) -> None:
        version.calls += 1
        version.overhead += _CALL + cost.operations * _OPERATION / 5
        version.spent += _CALL + cost.operations * _OPERATION + count * cost.row_bytes * _BYTE
        asked = self.at_once and version.calls >= _FEWEST_CALLS
        compiling = asked or version.spent > _COMPILING[0] + _COMPILING[1] * cost.operations
        tracing = compiling or version.overhead > _TRACING[0] + _TRACING[1] * cost.operations
        if not (compiling or (tracing and version.graph is None)):
            return
        began, inputs = time.perf_counter(), _laid_out(rows)
        version.final, version.checked = compiling, False
        try:
            with _LOCK, warnings.catch_warnings(action="ignore"):
                if version.graph is None:
                    version.graph, version.names = _trace(function, list(rows), inputs, count)
                    version.fast = version.graph
                if compiling:
                    version.fast = _compile(version.graph, inputs)
        except Exception as error:
            # Without a C++ compiler, or for an operation that torch cannot trace.
            say = logger.warning if self.at_once else logger.info
            say("The model runs uncompiled: %s", str(error).partition("\n")[0])
            version.final = True
        self.seconds += time.perf_counter() - began


def _laid_out(rows: _Rows) -> list[Tensor]:
    """Compiled code takes one layout in memory. Draws innermost is the one that vectorises."""
    return [value.movedim(0, -1).contiguous().movedim(-1, 0) for value in rows.values()]


def _trace(
    function: _Block, keys: list[str], inputs: list[Tensor], count: int
) -> tuple[Any, list[str]]:
    from torch.fx.experimental.proxy_tensor import make_fx

    names: list[str] = []

    def flat(values: list[Tensor]) -> list[Tensor]:
        outputs = function(dict(zip(keys, values, strict=True)), count)
        names.extend(outputs)
        return list(outputs.values())

    # A model may test its data, which are constants. A test of an input is refused below.
    graph = make_fx(lambda *values: flat(list(values)), _error_on_data_dependent_ops=False)(*inputs)
    drawn = set()
    for node in graph.graph.nodes:
        if node.op == "placeholder" or drawn.intersection(node.all_input_nodes):
            drawn.add(node)
            if torch.Tag.data_dependent_output in getattr(node.target, "tags", ()):
                raise ValueError("it branches on a drawn value")
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph, names


def _compile(graph: Any, inputs: list[Tensor]) -> Callable[..., Sequence[Tensor]]:
    from torch._inductor import compile as compile_graph

    with torch.no_grad():
        compiled: Any = compile_graph(graph, inputs, options={"compile_threads": 1})
        compiled(*inputs)
    return _captured(compiled, inputs) if inputs[0].is_cuda else compiled


def _captured(function: Any, inputs: list[Tensor]) -> Callable[..., Sequence[Tensor]]:
    """All of a call's kernels as one CUDA graph, since launching them is most of their time."""
    slots, graph = [value.clone() for value in inputs], torch.cuda.CUDAGraph()
    try:
        with torch.no_grad(), torch.cuda.graph(graph):
            outputs = function(*slots)
    except RuntimeError:
        return function  # type: ignore[no-any-return]

    def replay(*values: Tensor) -> Sequence[Tensor]:
        for slot, value in zip(slots, values, strict=True):
            slot.copy_(value)
        graph.replay()
        return [output.clone() for output in outputs]

    return replay


def _agree(found: _Rows, expected: _Rows) -> bool:
    """Nearly everywhere. A row on the edge of failing may differ by any amount."""
    for name, value in expected.items():
        tolerance = torch.finfo(value.dtype).eps ** 0.33
        typical = float(value.abs().nan_to_num(0.0, 0.0).median())
        close = torch.isclose(found[name], value, tolerance, tolerance * typical, equal_nan=True)
        if close.double().mean() < 0.95:
            return False
    return True
