"""The fixed errors between one output and its observations, folded into a few numbers.

A map has thousands of cells, but its emulator moves in only a few directions. So the observations
are whitened and projected onto those once, and each draw then costs nothing that grows with it.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.emulators.blocks import in_cache
from mizzle.emulators.outputs import Output
from mizzle.emulators.uncertainty import Spread
from mizzle.errors import DataError
from mizzle.execution.linalg import cholesky, log_diagonal, solve_lower
from mizzle.execution.tensors import is_batched


class Reduced(NamedTuple):
    """The density of the observations, for known columns c, is

    exp(-(|value - design @ c|^2 + rest) / 2 - log_scale).
    """

    design: Tensor
    value: Tensor
    rest: Tensor
    log_scale: Tensor

    def scaled(self, variance: Tensor) -> "Reduced":
        """With these independent errors in place of standard ones, and compressed."""
        design, weight = self.design, variance.rsqrt()
        log_scale, size = self.log_scale - weight.log().sum(-1), design.shape[1]
        if len(design) <= size or not (is_batched(variance) or variance.requires_grad):
            scaled = Reduced(design * weight[:, None], self.value * weight, self.rest, log_scale)
            return scaled.compressed()
        # For each of many draws the normal equations are far quicker than QR, if less accurate.
        gram = design.new_zeros(size * size)
        for rows in in_cache(len(design), size * size // 8, design.device):
            products = (design[rows, :, None] * design[rows, None]).flatten(1)
            gram = gram + variance[rows].reciprocal() @ products
        gram = gram.view(size, size)
        root = cholesky(gram + torch.diag_embed(1e-12 * gram.diagonal() + 1e-100))
        projected = solve_lower(root, (self.value / variance) @ design)
        solved = torch.linalg.solve_triangular(root.T, projected[..., None], upper=True)[..., 0]
        rest = ((self.value - solved @ design.T) * weight).square().sum(-1)
        return Reduced(root.T, projected, self.rest + rest, log_scale)

    def whitened(self, factor: Tensor) -> "Reduced":
        """With errors whose covariance has this Cholesky factor."""
        design = torch.linalg.solve_triangular(factor, self.design, upper=False)
        log_scale = self.log_scale + log_diagonal(factor)
        return Reduced(design, solve_lower(factor, self.value), self.rest, log_scale)

    def compressed(self) -> "Reduced":
        """The same density from no more rows than there are columns."""
        design, value = self.design, self.value
        if len(design) <= design.shape[1]:
            return self
        if is_batched(design) or design.requires_grad:
            # QR has no gradient where columns depend on one another.
            return self
        directions, short = torch.linalg.qr(design)
        projected = value @ directions
        rest = self.rest + (value - projected @ directions.T).square().sum(-1)
        return Reduced(short, projected, rest, self.log_scale)


@dataclass(frozen=True, eq=False)
class Comparison:
    """An output with the errors that do not depend on the parameters."""

    output: Output
    spreads: tuple[Spread, ...] = ()
    # On the standard deviations of the output's Gaussian processes.
    widening: float = 1.0

    @property
    def learned(self) -> Spread | None:
        return next((spread for spread in self.spreads if spread.factor is not None), None)

    @cached_property
    def variance(self) -> Tensor:
        """Of each cell, without the Gaussian processes' own."""
        factor, diagonal = self.output.truncation
        given = sum(spread.scale.square() for spread in self.spreads)
        return factor.square().sum(1) + diagonal + given

    def usable(self, present: Tensor) -> Tensor:
        """Of the cells that are `present`, those that can say something."""
        output = self.output
        informative = output.basis.any(1) | (output.truncation[1] > 0)
        for spread in self.spreads:
            informative = informative | (is_batched(spread.scale) or spread.scale != 0)
        if present.any() and not (present & output.offset.isfinite()).any():
            raise DataError(f"The runs have no values of {output.name} where it is observed.")
        return torch.nonzero(present & output.offset.isfinite() & informative)[:, 0]

    def _start(self, value: Tensor, cells: Tensor) -> tuple[Reduced, Tensor, Tensor | None]:
        """The truncation's modes are further columns. The rest is a diagonal and a dense part."""
        output, (factor, diagonal) = self.output, self.output.truncation
        design = torch.cat([output.basis[cells], factor[cells]], 1)
        zero = value.new_zeros(())
        start = Reduced(
            design,
            (value - output.offset)[..., cells],
            zero,
            zero + len(cells) * math.log(2 * math.pi) / 2,
        )
        # An output with no error at all is known to a ten-millionth of its spread.
        diagonal = (diagonal + 1e-14 * output.spread.square())[cells]
        dense = None
        for spread in self.spreads:
            if spread.correlation is None:
                diagonal = diagonal + spread.scale[cells].square()
            else:
                diagonal = diagonal + 1e-8 * spread.scale[cells].square()
                dense = spread.matrix(cells) + (0 if dense is None else dense)
        return start, diagonal, dense

    def reduce(self, value: Tensor, cells: Tensor) -> Reduced:
        start, diagonal, dense = self._start(value, cells)
        if dense is None:
            reduced = start.scaled(diagonal)
        else:
            reduced = start.whitened(cholesky(dense + diagonal.diag())).compressed()
        own, modes = reduced.design.tensor_split([len(self.output.columns)], 1)
        if not modes.shape[1]:
            return reduced
        identity = torch.eye(len(modes), dtype=modes.dtype, device=modes.device)
        return (
            reduced._replace(design=own).whitened(cholesky(identity + modes @ modes.T)).compressed()
        )

    def rotate(self, value: Tensor, cells: Tensor) -> tuple[Reduced, Tensor]:
        """Rows whose variances are 1 + share * (factor^2 - 1) for any factor, and those shares."""
        assert self.learned is not None
        part = self.learned.matrix(cells)
        start, diagonal, dense = self._start(value, cells)
        own, modes = start.design.tensor_split([len(self.output.columns)], 1)
        root = cholesky(modes @ modes.T + diagonal.diag() + (0 if dense is None else dense))
        white = start._replace(design=own).whitened(root)
        shares, turn = torch.linalg.eigh(solve_lower(root, solve_lower(root, part).T))
        rotated = white._replace(design=turn.T @ white.design, value=white.value @ turn)
        return rotated, shares.clamp(0, 1 - 1e-12)


def joined(parts: list[Reduced]) -> Reduced:
    """Outputs whose fixed errors are independent, with their columns side by side."""
    if len(parts) == 1:
        return parts[0]
    widths, rows = [part.design.shape[1] for part in parts], []
    for index, part in enumerate(parts):
        margins = sum(widths[:index]), sum(widths[index + 1 :])
        rows.append(torch.nn.functional.pad(part.design, margins))
    rest, log_scale = (torch.stack([part[i] for part in parts]).sum(0) for i in (2, 3))
    return Reduced(torch.cat(rows), torch.cat([part.value for part in parts]), rest, log_scale)


def error_factor(reduced: Reduced, deviation: Tensor, root: Tensor) -> Tensor:
    """The Cholesky factor of the covariance of `reduced.value`, with the emulator's error in it.

    `root` is a factor of the correlation between the columns' errors.
    """
    wobble = (reduced.design * deviation[..., None, :]) @ root
    identity = torch.eye(len(reduced.design), dtype=root.dtype, device=root.device)
    return cholesky(wobble @ wobble.mT + identity)


def standardise(
    reduced: Reduced, mean: Tensor, deviation: Tensor, root: Tensor
) -> tuple[Tensor, Tensor]:
    """Independent standard misfits, and the log of how much the emulator's error widens them."""
    factor = error_factor(reduced, deviation, root)
    return solve_lower(factor, reduced.value - mean @ reduced.design.T), log_diagonal(factor)
