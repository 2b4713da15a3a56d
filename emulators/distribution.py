"""An emulator's prediction as a distribution, for use inside a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from mizzle.dist.base import Distribution, Shape
from mizzle.dist.missing import Missing
from mizzle.dist.noise import Noise
from mizzle.emulators.comparison import Comparison, Reduced, joined, standardise
from mizzle.emulators.emulator import Emulator
from mizzle.emulators.observed import comparisons, is_number
from mizzle.emulators.outputs import stacked
from mizzle.emulators.posterior import factorise
from mizzle.emulators.regression import Predictor
from mizzle.errors import ModelError, SettingsError, listing
from mizzle.execution.tensors import PLACEMENT, is_batched


@dataclass(frozen=True)
class Likelihood:
    """Some outputs with their fixed errors. Their cells, end to end, make one event."""

    emulator: Emulator
    parts: tuple[Comparison, ...]
    # The last observations that were scored, and what they came to.
    _memory: list[Any] = field(default_factory=lambda: [None])

    @cached_property
    def columns(self) -> Tensor:
        return torch.cat([part.output.columns for part in self.parts])

    @cached_property
    def root(self) -> Tensor:
        return self.emulator.error_root(self.columns)

    @cached_property
    def predictor(self) -> Predictor | None:
        regression = self.emulator.regression
        return None if regression is None else regression.predictor[self.columns]

    @cached_property
    def widening(self) -> Tensor:
        factors = [part.widening for part in self.parts for _ in range(len(part.output.columns))]
        return self.root.new_tensor(factors)

    @property
    def sizes(self) -> list[int]:
        return [len(part.output.offset) for part in self.parts]

    def by_part(self, columns: Tensor) -> list[tuple[Comparison, Tensor]]:
        pieces = columns.split([len(part.output.columns) for part in self.parts], -1)
        return list(zip(self.parts, pieces, strict=True))

    def moments(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """Of our columns, at points with any leading axes."""
        rows, shape = unit.reshape(-1, unit.shape[-1]), (*unit.shape[:-1], len(self.columns))
        mean, deviation = (rows[:, :0],) * 2 if self.predictor is None else self.predictor(rows)
        return mean.reshape(shape), deviation.reshape(shape) * self.widening

    def reduce(self, value: Tensor, present: Tensor, factors: Sequence[Tensor] = ()) -> Reduced:
        """`factors` are the values of the learned ones, in order."""
        drawn = [value, *(spread.scale for part in self.parts for spread in part.spreads)]
        fixed = not any(is_batched(tensor) or tensor.requires_grad for tensor in drawn)
        value, last = value.where(present, 0.0), self._memory[0]
        if not (fixed and last and torch.equal(last[0], value) and torch.equal(last[1], present)):
            pieces = zip(value.split(self.sizes, -1), present.split(self.sizes), strict=True)
            prepared = [
                part.rotate(own, part.usable(mask))
                if part.learned
                else (part.reduce(own, part.usable(mask)), None)
                for part, (own, mask) in zip(self.parts, pieces, strict=True)
            ]
            last = value, present.clone(), prepared
            if fixed:
                self._memory[0] = last
        remaining = iter(factors)
        return joined(
            [
                reduced
                if shares is None
                else reduced.scaled(1 + shares * (next(remaining).square() - 1))
                for reduced, shares in last[2]
            ]
        )


class Emulated(Distribution):
    """A Gaussian with the emulator's error, any truncation error, and the errors that were given.

    Where the simulator fails, its density falls away with the chance that there is no output.
    Missing entries of an observation are marginalised, and masked cells are ignored.
    """

    def __init__(
        self, likelihood: Likelihood, unit: Tensor, factors: Sequence[Tensor] = ()
    ) -> None:
        super().__init__()
        self.likelihood, self.unit = likelihood, unit
        self.factors = [factor.to(unit.dtype) for factor in factors]
        self.columns, self.deviations = likelihood.moments(unit)
        self._event: Shape = (sum(likelihood.sizes),)
        if len(likelihood.parts) == 1:
            frame = likelihood.parts[0].output.frame
            self._event, self.units = frame.shape, frame.attrs.get("units")
            if frame.indexes and unit.ndim == 1:
                self.labels = likelihood.parts[0].output.labels
        self.event_dim = len(self._event)

    @property
    def support(self) -> Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    @property
    def batch_shape(self) -> Shape:
        return tuple(self.unit.shape[:-1])

    @property
    def event_shape(self) -> Shape:
        return self._event

    def _shaped(self, parts: list[Tensor]) -> Tensor:
        cells = torch.cat(parts, -1)
        return cells.reshape((*cells.shape[:-1], *self._event)).to(PLACEMENT.get().dtype)

    def _multipliers(self, part: Comparison) -> list[Tensor | float]:
        place = [other is part for other in self.likelihood.parts if other.learned]
        return [self.factors[place.index(True)] if s.factor else 1.0 for s in part.spreads]

    @property
    def mean(self) -> Tensor:
        return self._shaped([p.output.values(c) for p, c in self.likelihood.by_part(self.columns)])

    @property
    def variance(self) -> Tensor:
        parts = []
        for part, deviations in self.likelihood.by_part(self.deviations):
            root = self.likelihood.emulator.error_root(part.output.columns)
            pairs = zip(self._multipliers(part), part.spreads, strict=True)
            given = sum((multiplier * spread.scale).square() for multiplier, spread in pairs)
            parts.append(part.output.variance(deviations, root) + given)
        return self._shaped(parts)

    def _draw(self, noise: Noise) -> Tensor:
        leading = noise.shape[: len(noise.shape) - self.event_dim]

        def normal(size: int) -> Tensor:
            return Noise((*leading, size), noise.generator).normal().to(self.unit.dtype)

        root, parts = self.likelihood.root, []
        columns = self.columns + self.deviations * (normal(len(root)) @ root.T)
        for part, own in self.likelihood.by_part(columns):
            cells = part.output.draw(own, normal)
            for multiplier, spread in zip(self._multipliers(part), part.spreads, strict=True):
                standard = normal(len(spread.scale))
                if spread.correlation is not None:
                    known = torch.nonzero(part.output.offset.isfinite())[:, 0]
                    unit_spread = replace(spread, scale=torch.ones_like(part.output.offset))
                    mixed = standard[..., known] @ factorise(unit_spread.matrix(known)).T
                    standard = standard.index_add(-1, known, mixed - standard[..., known])
                cells = cells + multiplier * spread.scale * standard
            parts.append(cells)
        return self._shaped(parts)

    def _terms(self, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Reduced]:
        """Standard misfits, the other part of minus the log density that moves, and the rest."""
        likelihood, size = self.likelihood, sum(self.likelihood.sizes)
        leading = value.shape[: value.ndim - self.event_dim]
        if value.shape[len(leading) :] != self._event:
            raise ModelError(f"The emulator gives shape {self._event}, not {tuple(value.shape)}.")
        present = torch.ones(size, dtype=torch.bool, device=value.device)
        present = present if mask is None else ~mask.reshape(size)
        cells = value.reshape(*leading, size).to(self.unit.dtype)
        reduced = likelihood.reduce(cells, present, self.factors)
        misfits, cost = standardise(reduced, self.columns, self.deviations, likelihood.root)
        if (failures := likelihood.emulator.failures) is not None:
            rows = self.unit.reshape(-1, self.unit.shape[-1])
            cost = cost - failures.log_weight(rows).reshape(self.batch_shape)
        return misfits, cost, reduced

    def _score(self, value: Tensor, mask: Tensor | None) -> Tensor:
        misfits, cost, reduced = self._terms(value, mask)
        score = -0.5 * (misfits.square().sum(-1) + reduced.rest) - cost - reduced.log_scale
        return score.to(value.dtype)

    def score(self, value: Tensor, *, in_support: bool = False) -> Tensor:
        if not is_batched(value) and (mask := value.isnan()).any():
            return self.score_present(value, Missing(mask))
        return self._score(value, None)

    def score_present(self, value: Tensor, missing: Missing) -> Tensor:
        leading = value.shape[: value.ndim - self.event_dim]
        masks = missing.mask.reshape(math.prod(leading), -1)
        patterns, pattern_of = (
            masks.unique(dim=0, return_inverse=True) if leading else (masks, None)
        )
        score = self._score(value, patterns[0])
        for index in range(1, len(patterns)):
            assert pattern_of is not None
            other = self._score(value, patterns[index])
            score = torch.where(pattern_of.view(leading) == index, other, score)
        return score

    def misfits(self, value: Tensor, missing: Missing | None) -> Tensor:
        if value.ndim > self.event_dim or self.batch_shape:
            raise ModelError("Kalman methods take one observation of an emulator's output.")
        misfits, cost, reduced = self._terms(value, None if missing is None else missing.mask)
        if is_batched(reduced.log_scale):
            raise ModelError("Kalman methods need errors of known size. Use method='smc'.")
        return torch.cat([misfits, (2 * cost.clamp(min=0)).sqrt()[None]]).to(value.dtype)


def emulated(
    emulator: Emulator, params: Any, names: str | Sequence[str] | None, error: Any, discrepancy: Any
) -> Emulated:
    emulator = emulator.on(PLACEMENT.get().device)
    outputs = emulator.choose(names)
    if len(outputs) > 1 and not all(map(is_number, outputs)):
        raise ModelError(
            "Only outputs that are one number each can share a site. Say which output this is, "
            f"with output=: {listing(output.name for output in outputs)}."
        )
    as_vector = not isinstance(names, str) and (
        len(outputs) > 1 or emulator.container.kind == "DataFrame" or names is not None
    )
    key = (*(output.name for output in outputs), as_vector)
    if key not in emulator.cache:
        emulator.cache[key] = (
            stacked(outputs) if as_vector and is_number(outputs[0]) else outputs[0]
        )
    plain = all(given is None or isinstance(given, int | float) for given in (error, discrepancy))
    last = emulator.cache.get((key, "likelihood"))
    if not plain or last is None or last[0] != (error, discrepancy):
        parts = comparisons(emulator, {emulator.cache[key]: None}, error, discrepancy, {})
        if any(part.learned for part in parts):
            raise SettingsError(
                "To learn an error here, draw it with mz.sample and pass its value."
            )
        last = (error, discrepancy), Likelihood(emulator, parts)
        if plain:
            emulator.cache[key, "likelihood"] = last
    return Emulated(last[1], emulator.inputs.unit_of(params))
