"""The exact likelihood of a linear Gaussian state-space model, in few and wide operations.

A Kalman filter takes one step for each time. Here neighbouring stretches of time are joined in
pairs instead (Sarkka and Garcia-Fernandez, 2021), so the number of steps is the logarithm of that.
Stretches with the same spacing and gaps are of one kind, and share their matrices.

Inside, every tensor has the axes row, column, kind or stretch, and draw. With the draws last,
products of small matrices are long elementwise loops, and not many short calls of LAPACK.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Draws times steps in one block, which bounds the memory that a gradient needs.
_CPU_BLOCK, _DEVICE_BLOCK = 2**18, 2**21

_Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Schedule:
    """What depends only on the times and the gaps: the kinds of step, and how stretches pair up.

    The series are the first entries of the state. Those that are `known` have no gap or error, so
    only the rest of the state needs filtering.
    """

    # For each kind of step: the time since the last (zero at the start), and the series it sees.
    spans: NDArray[np.float64]
    seen: NDArray[np.float64]  # series, kind
    known: list[int]
    kinds: _Indices
    # For each round: the two kinds that make each new kind, and the new kind of each pair.
    rounds: list[tuple[_Indices, _Indices, _Indices]]

    @classmethod
    def plan(
        cls, times: NDArray[np.float64], present: NDArray[np.bool_], exact: bool
    ) -> "Schedule":
        """`present` has the axes time and series. `exact` says that the series have no error."""
        steps = np.column_stack([np.diff(times, prepend=times[0]).round(10), present])
        unique, kinds = np.unique(steps, axis=0, return_inverse=True)
        rounds, current, count = [], kinds, len(unique)
        while len(current) > 1:
            # An odd stretch is paired with an empty one, whose kind is one past the last.
            padded = np.append(current, [count] * (len(current) % 2)).astype(np.int64)
            pairs, current = np.unique(padded.reshape(-1, 2), axis=0, return_inverse=True)
            rounds.append((pairs[:, 0], pairs[:, 1], current))
            count = len(pairs)
        known = np.flatnonzero(present.all(0) & exact).tolist()
        return cls(unique[:, 0], unique[:, 1:].T, known, kinds, rounds)


def log_likelihood(
    schedule: Schedule, transition: Tensor, noise: Tensor, error: Tensor, series: Tensor
) -> Tensor:
    """The log density of `series` (time, series), which is zero where it is missing.

    At each kind of step the state becomes `transition` (kind, row, column) times the last, plus
    `noise` of that covariance; the first transition is zero. `error` is the variance with which
    each series is observed. Leading axes are a batch.
    """
    parts = (transition, 3), (noise, 3), (error, 1), (series, 2)
    batch = np.broadcast_shapes(*(part.shape[:-own] for part, own in parts))
    whole = (part.expand(*batch, *part.shape[-own:]) for part, own in parts)
    return _in_blocks(schedule, torch.is_grad_enabled(), *whole)[0]


class _InBlocks(torch.autograd.Function):
    """Takes the batch out of `vmap`, which would put it first.

    Each block's gradient is found with its value, so that no graph outlives the block.
    """

    @staticmethod
    def forward(schedule: Schedule, recording: bool, *parts: Tensor) -> tuple[Tensor, ...]:
        batch = parts[-1].shape[:-2]
        rows = [part.reshape(-1, *part.shape[len(batch) :]) for part in parts]
        block = _CPU_BLOCK if parts[0].device.type == "cpu" else _DEVICE_BLOCK
        count = math.ceil(len(rows[0]) * len(schedule.kinds) / block)
        wanted = recording and any(part.requires_grad for part in parts)
        results = []
        for chunk in zip(*(part.chunk(count) for part in rows), strict=True):
            with torch.set_grad_enabled(wanted):
                leaves = [part.detach().requires_grad_(wanted) for part in chunk]
                value = _filter(schedule, *leaves)
                slopes = torch.autograd.grad(value.sum(), leaves) if wanted else ()
            results.append((value.detach(), *slopes))
        joined = (torch.cat(pieces) for pieces in zip(*results, strict=True))
        return tuple(result.view(batch + result.shape[1:]) for result in joined)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*output[1:])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weight: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        slopes = (s * weight[(..., *[None] * (s.ndim - weight.ndim))] for s in ctx.saved_tensors)
        return None, None, *slopes

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> Any:
        whole = (
            part.expand(info.batch_size, *part.shape) if axis is None else part.movedim(axis, 0)
            for part, axis in zip(arguments[2:], in_dims[2:], strict=True)
        )
        outputs = _in_blocks(*arguments[:2], *whole)
        return outputs, (0,) * len(outputs)


_in_blocks: Callable[..., tuple[Tensor, ...]] = _InBlocks.apply


@dataclass(frozen=True)
class _Stretches:
    """Given the hidden state `u` before a stretch, that at its end and the density of its data:

    N(carry u + mean, spread), and exp(slope' u - u' curvature u / 2) times a constant.
    """

    carry: Tensor
    spread: Tensor
    curvature: Tensor
    mean: Tensor
    slope: Tensor
    # For each draw, two parts that add up to -2 times the log of all the constants.
    misfit: Tensor
    normaliser: Tensor


def _filter(
    schedule: Schedule, transition: Tensor, noise: Tensor, error: Tensor, series: Tensor
) -> Tensor:
    stretches = _single_steps(
        schedule,
        transition.permute(2, 3, 1, 0).contiguous(),
        noise.permute(2, 3, 1, 0).contiguous(),
        error.T[:, None, None],
        series.permute(2, 1, 0)[:, None].contiguous(),
    )
    for indices in schedule.rounds:
        stretches = _join(stretches, *(torch.as_tensor(x, device=series.device) for x in indices))
    # Absurd parameters can leave nothing but rounding, which must not pass for a good fit.
    value = -0.5 * (stretches.misfit + stretches.normaliser)
    return torch.where(stretches.misfit >= 0, value, math.nan)


def _product(left: Tensor, right: Tensor) -> Tensor:
    columns, rows = left[:, :, None].unbind(1), right.unbind()
    total = columns[0] * rows[0]
    for column, row in zip(columns[1:], rows[1:], strict=True):
        total = total.addcmul_(column, row)
    return total


def _single_steps(
    schedule: Schedule, transition: Tensor, noise: Tensor, error: Tensor, series: Tensor
) -> _Stretches:
    count, known = len(series), schedule.known
    hidden = [index for index in range(len(noise)) if index not in known]
    kinds = torch.as_tensor(schedule.kinds, device=series.device)
    seen = torch.as_tensor(schedule.seen, device=series.device)[:, None, :, None]
    # A missing value is an independent standard normal, seen to be zero.
    own = (1 - seen + seen * error) * _identity(count, noise)
    innovation = seen * seen.transpose(0, 1) * noise[:count, :count] + own
    precision, log_determinant = _invert(innovation)
    shared, sight = seen * noise[:count, hidden], seen * transition[:count]
    gain = _product(precision, shared).transpose(0, 1)
    weighted = _product(precision, sight[:, hidden]).transpose(0, 1)

    surprise, mean = series, 0 * series[:1]
    if known:
        before = torch.nn.functional.pad(series[known, :, :-1], (0, 0, 1, 0))
        expected = _apply(torch.cat([sight, transition[hidden]])[:, known], kinds, before)
        surprise, mean = series - expected[:count], expected[count:]
    update, slope, whitened = _apply(torch.cat([gain, weighted, precision]), kinds, surprise).split(
        [len(hidden), len(hidden), count]
    )
    normaliser = log_determinant + math.log(2 * math.pi) * seen.sum((0, 1))
    return _Stretches(
        transition[hidden][:, hidden] - _product(gain, sight[:, hidden]),
        noise[hidden][:, hidden] - _product(gain, shared),
        _product(weighted, sight[:, hidden]),
        mean + update,
        slope,
        (surprise * whitened).sum((0, 1, 2)),
        normaliser[kinds].sum(0),
    )


def _join(parts: _Stretches, first: Tensor, second: Tensor, kinds: Tensor) -> _Stretches:
    matrices = torch.stack([parts.carry, parts.spread, parts.curvature])
    mean, slope, identity = parts.mean, parts.slope, _identity(len(parts.carry), parts.carry)
    if mean.shape[2] % 2:
        empty = torch.stack([identity, 0 * identity, 0 * identity])
        matrices = torch.cat([matrices, empty.expand_as(matrices[..., :1, :])], -2)
        mean, slope = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (mean, slope))
    carry, spread, curvature = matrices.index_select(-2, first)
    next_carry, next_spread, next_curvature = matrices.index_select(-2, second)
    (mean, next_mean), (slope, next_slope) = (
        x.unflatten(2, (-1, 2)).unbind(3) for x in (mean, slope)
    )

    # The state between the two stretches, once the second's data are known.
    shrink, log_determinant = _invert(identity + _product(spread, next_curvature))
    between_carry, between_spread = _product(shrink, carry), _product(shrink, spread)
    pull = next_slope - _apply(next_curvature, kinds, mean)
    shift = _apply(between_spread, kinds, pull)
    gained = (mean * (next_slope + pull) + pull * shift).sum((0, 1, 2))
    return _Stretches(
        _product(next_carry, between_carry),
        next_spread + _product(_product(next_carry, between_spread), next_carry.transpose(0, 1)),
        curvature + _product(carry.transpose(0, 1), _product(next_curvature, between_carry)),
        next_mean + _apply(next_carry, kinds, mean + shift),
        slope + _apply(between_carry.transpose(0, 1), kinds, pull),
        parts.misfit - gained,
        parts.normaliser + log_determinant[kinds].sum(0),
    )


def _apply(matrices: Tensor, kinds: Tensor, vectors: Tensor) -> Tensor:
    """Each stretch's vector times the matrix of its kind."""
    return _product(matrices.index_select(2, kinds), vectors)


def _invert(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse and the log determinant, by Gauss-Jordan elimination."""
    identity = _identity(len(matrix), matrix)
    both, pivots = torch.cat([matrix, identity.expand_as(matrix)], 1), []
    for index, is_pivot in enumerate(identity.bool()):
        column, both = both.split([1, both.shape[1] - 1], 1)
        pivots.append(column[index, 0])
        row = both[index] / pivots[-1]
        both = torch.where(is_pivot[:, None], row, both - column * row)
    return both, math.prod(pivots[1:], start=pivots[0]).log()


def _identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)[:, :, None, None]
