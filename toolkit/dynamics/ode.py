"""Models that are given by their tendency."""

import abc
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mizzle.dynamics.base import Dynamics, State
from mizzle.dynamics.steppers import SCHEMES
from mizzle.errors import ModelError, SettingsError, choices, listing
from mizzle.execution.guard import Guard
from mizzle.execution.tensors import Placement, as_tensor

_KRYLOV_SIZE = 24


class ODE(Dynamics):
    """d state / dt = `tendency`, stepped by a Runge-Kutta `scheme` in steps of at most `dt`.

    Either may also be set on the class. The schemes are "euler", "heun", "rk3", "rk4" and "rk5".
    """

    scheme: str = "rk4"

    def __init__(self, dt: float | None = None, scheme: str | None = None) -> None:
        self.dt = self.dt if dt is None else dt
        self.scheme = scheme or self.scheme
        self._check_stepping()

    def check_declarations(self) -> None:
        super().check_declarations()
        self._check_stepping()  # A model's own `__init__` need not call ours.

    def _check_stepping(self) -> None:
        if not isinstance(self.dt, int | float) or not self.dt > 0:
            raise SettingsError(
                f"{type(self).__name__} needs a positive time step `dt`, not {self.dt!r}."
            )
        if self.scheme not in SCHEMES:
            raise SettingsError(
                f"There is no scheme {self.scheme!r}. {choices(self.scheme, SCHEMES)}"
            )

    @abc.abstractmethod
    def tendency(self, state: State, params: State, time: float) -> State:
        """The rate of change of each variable, for each of the model's units of time."""

    def step(self, state: State, params: State, time: float, dt: float) -> State:
        tendency = self.tendency if self.takes_batches else self._checked_tendency
        return SCHEMES[self.scheme].step(lambda s, t: tendency(s, params, t), state, time, dt)

    def _checked_tendency(self, state: State, params: State, time: float) -> State:
        # Copies, so that a boundary value set in place spoils no other stage.
        rates = self.tendency({name: value.clone() for name, value in state.items()}, params, time)
        if not isinstance(rates, Mapping) or rates.keys() != state.keys():
            raise ModelError(
                f"{type(self).__name__}.tendency must return a dictionary of {listing(state)}."
            )
        return {name: as_tensor(rate) for name, rate in rates.items()}

    def stability_limit(self, state: State, params: State, time: float) -> tuple[float, str] | None:
        """From the fastest modes of the equations, linearised about `state`."""
        exact = Placement(device=next(iter(state.values())).device)
        state = {name: as_tensor(value, exact) for name, value in state.items()}
        params = {name: as_tensor(value, exact) for name, value in params.items()}
        # In units of each variable's own size, which leaves the eigenvalues as they are.
        scales = {name: float(value.abs().max()) or 1.0 for name, value in state.items()}
        sizes = [value.numel() for value in state.values()]

        def slope(change: Tensor) -> Tensor:
            moved = {
                name: value + scales[name] * part.view(value.shape)
                for (name, value), part in zip(state.items(), change.split(sizes), strict=True)
            }
            with Guard(exact, lenient=True):
                rates = self._checked_tendency(moved, params, time)
                parts = [(rates[n] / scales[n]).expand(v.shape).flatten() for n, v in state.items()]
            return torch.cat(parts).as_subclass(Tensor)

        with exact.active():
            rates = _fastest_rates(
                lambda vector: (slope(1e-6 * vector) - slope(-1e-6 * vector)) / 2e-6,
                sum(sizes),
                exact,
            )
        fastest = float(rates.abs().max()) if len(rates) else 0.0
        if not fastest:
            return None
        steps = torch.logspace(0, 1, 200, dtype=exact.dtype, device=rates.device) / fastest
        modes = steps[:, None] * rates
        # A mode that grows in the equations too may be off by the scheme's own error.
        allowed = torch.where(modes.real > 1e-3, 1.2 * modes.real.exp(), 1 + 1e-6)
        unstable = (SCHEMES[self.scheme].amplification(modes) > allowed) & (modes.abs() > 1)
        if not unstable.any():
            return None
        cause = f"{self.scheme} amplifies a mode whose time scale is {1 / fastest:.3g}"
        return float(steps[unstable.any(1)][0]), cause


def _fastest_rates(product: Callable[[Tensor], Tensor], size: int, place: Placement) -> Tensor:
    """The outer eigenvalues of a matrix that is known by its `product`, by Arnoldi's iteration."""
    rank = min(size, _KRYLOV_SIZE)
    basis = torch.zeros(rank + 1, size, **place.options)
    projected = torch.zeros(rank + 1, rank, **place.options)
    start = torch.arange(1, size + 1, **place.options).square().sin()
    basis[0] = start / start.norm()
    for index in range(rank):
        vector = product(basis[index])
        projected[:, index] = basis @ vector
        vector = vector - projected[:, index] @ basis
        length = vector.norm()
        if not length > 1e-7 * projected[:, index].norm():
            break
        projected[index + 1, index], basis[index + 1] = length, vector / length
    square = projected[:rank].nan_to_num(0.0, 0.0, 0.0).cpu()
    rates: Tensor = torch.linalg.eigvals(square)
    return rates
