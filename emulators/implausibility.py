"""How far an output is from its observations, in standard deviations."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mizzle.emulators.blocks import in_cache
from mizzle.emulators.comparison import Comparison, Reduced, standardise
from mizzle.emulators.distribution import Likelihood
from mizzle.emulators.emulator import Emulator
from mizzle.emulators.left_out import LeftOutFields

# From points of the emulator's unit cube to one implausibility for each.
Test = Callable[[Tensor], Tensor]


def tests_of(emulator: Emulator, part: Comparison, value: Tensor) -> list[Test]:
    assert emulator.regression is not None
    output, cells = part.output, part.usable(value.isfinite())
    if not output.separate and len(cells) > 1:
        return [_FieldTest.of(Likelihood(emulator, (part,)), value)]
    tests: list[Test] = []
    for cell in cells.tolist():
        if (own := output.basis[cell] != 0).any():
            columns = output.columns[own]
            tests.append(
                _NumberTest(
                    emulator.regression.predictor[columns],
                    output.basis[cell, own],
                    part.widening * emulator.error_root(columns),
                    value[cell] - output.offset[cell],
                    part.variance[cell],
                )
            )
    return tests


@dataclass(frozen=True)
class _NumberTest:
    predictor: Callable[[Tensor], tuple[Tensor, Tensor]]
    loadings: Tensor
    root: Tensor
    target: Tensor
    variance: Tensor

    def __call__(self, unit: Tensor) -> Tensor:
        mean, deviation = self.predictor(unit)
        variance = ((deviation * self.loadings) @ self.root).square().sum(1) + self.variance
        return (self.target - mean @ self.loadings).abs() / variance.sqrt()


@dataclass(frozen=True)
class _FieldTest:
    """In the directions that the parameters can move the field."""

    likelihood: Likelihood
    reduced: Reduced
    # How many times larger than chi-squared allows the worst misfits of left-out runs are.
    excess: float

    @classmethod
    def of(cls, likelihood: Likelihood, value: Tensor) -> "_FieldTest":
        """An emulator's errors have heavy tails, and a run that is off is off in all directions."""
        emulator, output = likelihood.emulator, likelihood.parts[0].output
        regression, present = emulator.regression, (value + output.offset).isfinite()
        assert regression is not None
        _, fields, mean, deviation = LeftOutFields.of(output, regression, emulator.used)
        checked = replace(likelihood, _memory=[None]).reduce(fields, present)
        misfits, _ = standardise(checked, mean, deviation * likelihood.widening, likelihood.root)
        squares = misfits.square().mean(1)
        # Errors grow with how unusual a field is among the runs. The truth is as observed.
        reduced, apart = likelihood.reduce(value, present), torch.diag(torch.ones_like(mean[0]))
        both = checked._replace(value=torch.cat([reduced.value[None], checked.value]))
        novelty = standardise(both, mean.mean(0), mean.std(0), apart)[0].square().sum(1)
        growth = (novelty[0] / novelty[1:].median()).nan_to_num(1.0).clamp(1, 30)
        # The worst of few runs understates the worst of many. The rest is the observations' share.
        worst = squares.amax() * growth * (1 + 60 / len(mean)) + (1 - squares.mean()).clamp(min=0)
        spread = 2 / (9 * checked.value.shape[1])
        excess = float(worst) / (1 - spread + 3 * math.sqrt(spread)) ** 3
        return cls(likelihood, reduced, max(excess, 1.0))

    def __call__(self, unit: Tensor) -> Tensor:
        count, squares = len(self.reduced.value), []
        for rows in in_cache(len(unit), count**2 // 4, unit.device):
            moments = self.likelihood.moments(unit[rows])
            squares.append(standardise(self.reduced, *moments, self.likelihood.root)[0].square())
        # Wilson and Hilferty's map from chi-squared to a standard normal.
        spread = 2 / (9 * count)
        root = torch.cat(squares).mean(1).div(self.excess).pow(1 / 3)
        return root.sub(1 - spread).div(math.sqrt(spread)).clamp(min=0)
