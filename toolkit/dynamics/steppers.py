"""Explicit Runge-Kutta schemes, as tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from mizzle.dynamics.declarations import State


@dataclass(frozen=True)
class RungeKutta:
    """A Butcher table: for each stage after the first, its weights on the earlier tendencies."""

    order: int
    stages: tuple[tuple[float, ...], ...]
    weights: tuple[float, ...]

    def step(
        self, tendency: Callable[[State, float], State], state: State, time: float, dt: float
    ) -> State:
        slopes = [tendency(state, time)]
        for row in self.stages:
            slopes.append(tendency(_combine(state, slopes, row, dt), time + dt * sum(row)))
        return _combine(state, slopes, self.weights, dt)

    def amplification(self, rates: torch.Tensor) -> torch.Tensor:
        """What one step of length 1 multiplies x by, for dx/dt = rate x."""
        start = {"x": torch.ones_like(rates)}
        return self.step(lambda state, _: {"x": rates * state["x"]}, start, 0.0, 1.0)["x"].abs()


def _combine(state: State, slopes: Sequence[State], weights: Sequence[float], dt: float) -> State:
    result = {}
    for name, value in state.items():
        for slope, weight in zip(slopes, weights, strict=True):
            if weight:
                value = torch.add(value, slope[name], alpha=dt * weight)
        result[name] = value
    return result


SCHEMES = {
    "euler": RungeKutta(1, (), (1.0,)),
    "heun": RungeKutta(2, ((1.0,),), (1 / 2, 1 / 2)),
    # Shu and Osher's, which preserves strong stability.
    "rk3": RungeKutta(3, ((1.0,), (1 / 4, 1 / 4)), (1 / 6, 1 / 6, 2 / 3)),
    "rk4": RungeKutta(4, ((1 / 2,), (0, 1 / 2), (0, 0, 1.0)), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
    # Dormand and Prince's, at a fixed step.
    "rk5": RungeKutta(
        5,
        (
            (1 / 5,),
            (3 / 40, 9 / 40),
            (44 / 45, -56 / 15, 32 / 9),
            (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
            (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        ),
        (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
    ),
}
