"""The layers as independent modes, each of which relaxes at its own rate.

With `amplitude' = -rate * amplitude + gain * forcing` for each mode, the temperatures and the net
flux are weighted sums of the amplitudes. Leading axes are a batch. All of it is in float64, as the
slowest rate can be a thousandth of the fastest.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Modes:
    rates: Tensor  # mode; fastest first
    gains: Tensor  # mode
    shapes: Tensor  # layer, mode; 1 at the surface
    # The inverse of `shapes`.
    projection: Tensor  # mode, layer
    # The net downward flux less the forcing, and the heat stored, for a unit amplitude.
    fluxes: Tensor  # mode
    heats: Tensor  # mode

    @classmethod
    def of(cls, params: Mapping[str, Tensor], layers: int) -> "Modes":
        names = ["feedback", *(f"coupling_{layer}" for layer in range(2, layers + 1))]
        names += [*(f"capacity_{layer}" for layer in range(1, layers + 1)), "efficacy"]
        *values, efficacy = torch.broadcast_tensors(*(params[n].double() for n in names))
        couplings, capacities = values[:layers], values[layers:]
        # How fast each layer follows the one above it (for the first, space), and the one below.
        up = [coupling / capacity for coupling, capacity in zip(couplings, capacities, strict=True)]
        down = [couplings[layer + 1] / capacities[layer] for layer in range(layers - 1)]
        down[-1] = efficacy * down[-1]
        rates = _rates(up, down)

        rows = [torch.ones_like(rates), ((up[0] + down[0])[..., None] - rates) / down[0][..., None]]
        if layers == 3:
            rows.append(rows[1] * up[2][..., None] / (up[2][..., None] - rates))
        shapes = torch.stack(rows, -2)
        # The modes are orthogonal under the capacities, once the deepest is scaled by the efficacy.
        stored = [capacity[..., None] * row for capacity, row in zip(capacities, rows, strict=True)]
        weighted = torch.stack([*stored[:-1], efficacy[..., None] * stored[-1]], -2)
        gains = (weighted * shapes).sum(-2).reciprocal()
        heats = sum(stored[1:], stored[0])
        return cls(rates, gains, shapes, (weighted * gains[..., None, :]).mT, -rates * heats, heats)

    def respond(self, spans: Tensor, start: Tensor, end: Tensor | None = None) -> Tensor:
        """The amplitudes, from rest, after each of `spans` of a forcing from `start` to `end`.

        The forcing changes linearly, or not at all if it has no `end`. Axes are mode and span.
        """
        exponent = -self.rates[..., None] * spans
        settled = -torch.expm1(exponent)
        response = settled * start[..., None, :]
        if end is not None:
            response = response + (1 - mean_decay(-exponent)) * (end - start)[..., None, :]
        return (self.gains / self.rates)[..., None] * response

    def accumulate(self, nodes: Tensor, forcing: Tensor) -> Tensor:
        """The amplitudes, from rest, at each of `nodes`, for a forcing linear between them."""
        spans = nodes.diff(prepend=nodes[:1])
        before = torch.cat([forcing[..., :1], forcing[..., :-1]], -1)
        amplitudes = self.respond(spans, before, forcing)
        # Each pass doubles the number of earlier spans that an amplitude includes.
        reach = 1
        while reach < len(nodes):
            decay = torch.exp(self.rates[..., None] * (nodes[:-reach] - nodes[reach:]))
            carried = decay * amplitudes[..., :-reach]
            amplitudes = amplitudes + torch.nn.functional.pad(carried, (reach, 0))
            reach *= 2
        return amplitudes


def exactly(array: NDArray[np.float64], beside: Tensor) -> Tensor:
    """`array` on the device of `beside`, in float64 whatever the run's dtype."""
    return torch.as_tensor(array, device=beside.device)


def mean_decay(exponent: Tensor) -> Tensor:
    """(1 - exp(-x)) / x for x >= 0, with its limit at zero."""
    exponent = exponent + 1e-30
    return -torch.expm1(-exponent) / exponent


def _rates(up: list[Tensor], down: list[Tensor]) -> Tensor:
    """The roots of the characteristic polynomial, whose coefficients are sums of positive terms."""
    total, product = up[0] + down[0] + up[1], up[0] * up[1]
    roots = []
    if len(up) == 3:
        deep = down[1] + up[2]
        pairs = product + (up[0] + down[0]) * deep + up[1] * up[2]
        mean, product = (total + deep) / 3, product * up[2]
        radius = (mean.square() - pairs / 3).sqrt()
        cosine = (mean * (mean.square() - pairs / 2) + product / 2) / radius**3
        roots.append(mean + 2 * radius * torch.cos(cosine.clamp(-1 + 1e-15, 1 - 1e-15).acos() / 3))
        product = product / roots[0]
        total = (pairs - product) / roots[0]
    roots.append(total / 2 + (total.square() / 4 - product).sqrt())
    return torch.stack([*roots, product / roots[-1]], -1)
