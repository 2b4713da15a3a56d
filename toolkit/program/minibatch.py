"""Estimating a density from a random part of the data along one dimension."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from mizzle.errors import ModelError, SettingsError, choices
from mizzle.execution.batching import Rows
from mizzle.execution.random import Key
from mizzle.program.density import Density
from mizzle.program.labels import Subset
from mizzle.program.tracing import total


class Minibatches:
    """Densities that score `size` entries of one dimension, scaled up to stand for them all."""

    def __init__(self, density: Density, sizes: Mapping[str, int], key: Key) -> None:
        ((self.dim, size),) = sizes.items()
        known = density.program.context.axes.known
        if self.dim not in known:
            raise SettingsError(
                f"The model has no dimension {self.dim!r}. {choices(self.dim, known)}"
            )
        self.whole, self.length = density, known[self.dim].size
        self.size = min(size, self.length)
        self._check_terms_add_up(key)
        self.typical = density.on(self._subset(key), replan=True)

    def _subset(self, key: Key) -> Subset:
        device = self.whole.placement.device
        order = torch.randperm(self.length, generator=key.generator(device), device=device)
        return Subset(self.dim, order[: self.size], self.length / self.size)

    def _check_terms_add_up(self, key: Key) -> None:
        """Two halves of the data, in shuffled order, must average to the whole."""
        whole, device = self.whole, self.whole.placement.device
        points = whole.draw_prior(8, key.child("minibatch check"))
        order = torch.randperm(self.length, generator=key.generator(device), device=device)
        advice = (
            f"Minibatches along {self.dim!r} need independent observations, with {self.dim!r} in "
            "the dims of their site and of every array brought in with mz.data, and no unknown or "
            "mz.factor along it."
        )
        try:
            halves = [
                whole.on(Subset(self.dim, part, 2.0)).log_density(points) for part in order.chunk(2)
            ]
        except (ModelError, RuntimeError, IndexError) as error:
            raise ModelError(f"{advice} With them the model fails: {error}") from error
        tolerance = math.sqrt(torch.finfo(points.dtype).eps)
        if not torch.allclose(
            torch.stack(halves).mean(0), whole.log_density(points), tolerance, tolerance
        ):
            raise ModelError(f"{advice} In this model the parts do not add up to the whole.")

    def near(self, anchor: Rows, key: Key) -> Density:
        """A new minibatch, corrected to have the whole data's value and slope at `anchor`.

        That costs one draw on all the data, where the particles would cost one each, and it
        removes the noise that would otherwise dwarf the posterior's width.
        """
        batch = self.typical.on(self._subset(key))
        exact, slopes = self.whole.slopes(anchor, 1)
        rough, rough_slopes = batch.slopes(anchor, 1)
        if not (exact - rough).isfinite():
            return batch
        gaps = {name: (slopes[name] - rough_slopes[name])[0] for name in anchor}

        def correction(free: Rows) -> Tensor:
            return total(
                [(exact - rough)[0], *(gap * (free[n] - anchor[n][0]) for n, gap in gaps.items())]
            )

        batch.correction = correction
        return batch
