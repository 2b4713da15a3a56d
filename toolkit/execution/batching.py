"""Running a function of one draw on many draws, in blocks under a memory budget."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from mizzle.execution.compiler import Compiler
from mizzle.execution.cost import Cost
from mizzle.execution.guard import MEASURING, Guard, LeftTorch, users_line
from mizzle.execution.tensors import Placement, setting
from mizzle.execution.workers import Workers

Rows: TypeAlias = Mapping[str, Tensor]
OneDraw: TypeAlias = Callable[[Rows], Rows]
_Block: TypeAlias = Callable[[Rows, int], Rows]
Mode: TypeAlias = Literal["plain", "guarded", "lenient", "buffered", "single"]

_CPU_MEMORY = 512 * 2**20
# On a CPU, arrays past this size leave the cache and are paged in afresh for every operation.
_CPU_ARRAY_BYTES = 2 * 2**20
_WIDE_ENOUGH_BYTES = 2**17
# Without a gradient, few intermediate arrays are alive at once.
_LIVE_ARRAYS = 32
# For workers: the most tasks in one call, and the fewest rows in one where they run one by one.
_MOST_TASKS, _SINGLE_ROWS_A_TASK = 256, 8
_CHEAP_OPERATIONS, _CHEAP_BYTES = 500, 2**15
_LinAlgError: type[Exception] = torch.linalg.LinAlgError  # type: ignore[attr-defined]


def is_blow_up(error: Exception) -> bool:
    """Whether `error` comes from the numbers of one draw, not from a mistake in the model."""
    domain_error = type(error) is ValueError and str(error).startswith(
        ("math domain", "expected a")
    )
    return domain_error or isinstance(error, ArithmeticError | _LinAlgError)


@dataclass(frozen=True)
class Executor:
    """How one model is run on many draws. `plan` finds the fastest mode that works.

    "plain" is bare `vmap` and "single" a Python loop. Between them a `Guard` does ever more: it
    mends dtypes ("guarded"), takes NumPy arrays ("lenient") and allows `out[i] = x` ("buffered").
    """

    placement: Placement
    mode: Mode = "single"
    block: int = 256
    gradient_block: int = 8
    # Why the model cannot be batched, with the line and the fix.
    obstacle: str | None = None
    # Whether a call on a few thousand draws takes only milliseconds.
    cheap: bool = False
    cost: Cost = Cost(0, 0)  # noqa: RUF009
    workers: Workers | None = None
    # In the mode "guarded", the torch functions that need the guard.
    mended: frozenset[str] | None = None

    @classmethod
    def plan(
        cls, function: OneDraw, example: Rows, placement: Placement, memory: int | None = None
    ) -> "Executor":
        """Try `function` on two rows of `example`. It must already work for one draw."""
        executor = cls(placement)
        memory = memory or _default_memory(placement.device)
        zero = torch.zeros(2, **placement.options)
        modes: tuple[Mode, ...] = ("guarded", "lenient", "buffered")
        for mode in modes:
            guard = _guard(mode, placement)
            try:
                with torch.no_grad(), placement.active(), setting(MEASURING, guard):
                    _vectorised(function, example, zero, guard)
            except Exception as error:
                if not is_blow_up(error):
                    executor = replace(executor, obstacle=_describe_obstacle(error))
                    continue
            live = min(guard.total_bytes, _LIVE_ARRAYS * guard.largest_bytes)
            fits_cache = math.inf
            if placement.device.type == "cpu":
                # A model of many small operations gains more from wide calls than from the cache.
                typical = max(guard.total_bytes / max(guard.operations, 1), 1)
                fits_cache = max(
                    _CPU_ARRAY_BYTES / max(guard.largest_bytes, 1), _WIDE_ENOUGH_BYTES / typical
                )
            # The backward pass needs about as much again as the forward pass keeps.
            block, gradient_block = (
                int(max(1, min(fits_cache, memory // max(size, 1))))
                for size in (live, 2 * guard.graph_bytes)
            )
            cheap = guard.operations < _CHEAP_OPERATIONS and guard.total_bytes < _CHEAP_BYTES
            mended = frozenset(guard.mended) if mode == "guarded" else None
            cost = Cost(guard.operations, guard.total_bytes)
            mode = "plain" if mended == frozenset() else mode
            return cls(placement, mode, block, gradient_block, None, cheap, cost, mended=mended)
        return executor

    def once(self, function: OneDraw, row: Rows) -> Rows:
        with self.placement.active(), Guard(self.placement, lenient=True):
            outputs = function(row)
        return {name: value.as_subclass(Tensor) for name, value in outputs.items()}

    def rows(self, function: OneDraw, inputs: Rows, count: int) -> Rows:
        """`function` on each of `count` rows at once. A row that blows up gives NaN.

        The result is empty if every row blew up.
        """
        if self.mode != "single":
            zero = torch.zeros(count, **self.placement.options)
            if self.mode == "buffered":
                # Inside another vmap, new tensors need room for that batch too.
                zero = sum((v.new_zeros(count, dtype=zero.dtype) for v in inputs.values()), zero)
            guard = None if self.mode == "plain" else _guard(self.mode, self.placement, self.mended)
            try:
                with self.placement.active():
                    return _vectorised(function, inputs, zero, guard)
            except _LinAlgError:
                pass  # One bad matrix fails its whole batch; find it by going row by row.
        results: list[Rows] = []
        for index in range(count):
            try:
                results.append(self.once(function, {k: v[index] for k, v in inputs.items()}))
            except Exception as error:
                if not is_blow_up(error):
                    raise
                results.append({})
        return _join([{k: v[None] for k, v in row.items()} for row in results], [1] * count)

    def map(
        self, function: OneDraw, inputs: Rows, count: int, compiler: Compiler | None = None
    ) -> Rows:
        """`function` on any number of rows, without gradients.

        A `compiler` must see no other function, here or in `gradients`, and none that is random.
        """
        return self._spread(partial(self.rows, function), inputs, count, compiler, gradient=False)

    def gradients(
        self, function: OneDraw, inputs: Rows, count: int, compiler: Compiler | None = None
    ) -> tuple[Tensor, Rows]:
        """For each row, the output "objective" and its gradient with respect to each input.

        Rows never mix, so one that fails has a value of minus infinity and spoils no other.
        """

        block = partial(self._differentiate, function)
        results = dict(self._spread(block, inputs, count, compiler, gradient=True))
        return finite_or_rejected(results.pop("/")), results

    @torch.enable_grad()
    def _differentiate(self, function: OneDraw, rows: Rows, count: int) -> Rows:
        leaves = {name: value.detach().requires_grad_() for name, value in rows.items()}
        objective = self.rows(function, leaves, count).get("objective")
        if objective is None:
            objective = torch.full((count,), math.nan, **self.placement.options)
        if not objective.requires_grad:
            return {"/": objective, **{k: torch.zeros_like(v) for k, v in rows.items()}}
        slopes = torch.autograd.grad(objective.sum(), [*leaves.values()], materialize_grads=True)
        return {"/": objective.detach(), **dict(zip(leaves, slopes, strict=True))}

    @torch.no_grad()
    def _spread(
        self, block: _Block, inputs: Rows, count: int, compiler: Compiler | None, *, gradient: bool
    ) -> Rows:
        cost = self.cost.with_gradient if gradient else self.cost
        limit = self.gradient_block if gradient else self.block
        if self.workers is not None and self.workers.client is not None:
            worth = cost.rows_worth_a_task(self.placement.device.type != "cpu")
            worth = _SINGLE_ROWS_A_TASK if self.mode == "single" else min(worth, limit)
            if count > worth:
                parts = _split(inputs, count, max(worth, math.ceil(count / _MOST_TASKS)))
                results = self.workers.map(partial(_task, block, limit), parts)
                return _join(list(results), [size for _, size in parts])
        if compiler is not None and self.mode != "single":
            block = partial(compiler.call, "gradients" if gradient else "values", block, cost)
        return _in_blocks(block, inputs, count, limit)


def _default_memory(device: torch.device) -> int:
    """Never what is free, since the size of a block changes rounding."""
    if device.type != "cuda":
        return _CPU_MEMORY
    return int(torch.cuda.get_device_properties(device).total_memory) // 4


def finite_or_rejected(log_density: Tensor) -> Tensor:
    return log_density.nan_to_num(-math.inf, -math.inf, -math.inf)


def _in_blocks(function: _Block, inputs: Rows, count: int, limit: int) -> Rows:
    if count <= limit:
        return function(inputs, count)
    parts = _split(inputs, count, limit)
    return _join([function(*part) for part in parts], [size for _, size in parts])


def _split(inputs: Rows, count: int, limit: int) -> list[tuple[Rows, int]]:
    size = math.ceil(count / math.ceil(count / limit))
    return [
        (
            {name: value[start : start + size] for name, value in inputs.items()},
            min(size, count - start),
        )
        for start in range(0, count, size)
    ]


def _task(function: _Block, limit: int, part: tuple[Rows, int]) -> Rows:
    with torch.no_grad():
        return _in_blocks(function, *part, limit)


def _guard(mode: Mode, placement: Placement, only: frozenset[str] | None = None) -> Guard:
    return Guard(placement, lenient=mode != "guarded", buffered=mode == "buffered", only=only)


def _vectorised(function: OneDraw, inputs: Rows, zero: Tensor, guard: Guard | None) -> Rows:
    names: list[str] = []

    # Tuples in and out: vmap takes far longer to take dictionaries apart.
    def one_draw(zero: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        row = dict(zip(inputs, values, strict=True))
        if guard is None:
            outputs = function(row)
        else:
            guard.zero = zero
            with guard:
                outputs = function(row)
        names.extend(outputs)
        return (zero, *outputs.values())

    _, *outputs = torch.vmap(one_draw, randomness="different")(zero, *inputs.values())
    return dict(zip(names, outputs, strict=True))


def _join(parts: list[Rows], counts: list[int]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    template = next((part for part in parts if part), {})

    def piece(part: Rows, name: str, count: int) -> Tensor:
        if part:
            return part[name]
        like = template[name]
        return like.new_full((count, *like.shape[1:]), math.nan if like.is_floating_point() else 0)

    return {
        name: torch.cat([piece(part, name, n) for part, n in zip(parts, counts, strict=True)])
        for name in template
    }


def _describe_obstacle(error: Exception) -> str:
    if isinstance(error, LeftTorch):
        return str(error)
    reason = str(error).split(". ")[0].removeprefix("vmap: ")
    return f"{users_line(error)} is not supported by torch.vmap ({reason})."
