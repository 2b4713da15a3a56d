"""Lorenz's chaotic models, in their own units of time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mizzle import dist
from mizzle.dynamics.base import Parameter, State, Variable
from mizzle.dynamics.grid import Grid
from mizzle.dynamics.ode import ODE
from mizzle.execution.tensors import PLACEMENT
from mizzle.models.declaring import log_normal
from mizzle.settings import positive_number, whole_number


def _positive(meaning: str, default: float) -> Parameter:
    return log_normal(meaning, "1", default, 0.3)


def _forcing(default: float) -> Parameter:
    return Parameter("forcing", "1", default, dist.Normal(default, default / 4))


class _Lorenz(ODE):
    time_units = "1"
    takes_batches = True

    def __init__(self, dt: float | None = None, scheme: str = "rk4", noise: float = 0.0) -> None:
        super().__init__(dt, scheme)
        self.noise = positive_number("noise", noise, or_zero=True)
        self.noisy = tuple(self.variables) if noise else ()

    def noise_amplitude(self, state: State, params: State) -> State:
        return {name: value.new_full((), self.noise) for name, value in state.items()}

    def initial_state(self, params: State, generator: torch.Generator) -> State:
        """Each variable's `initial`, disturbed by its `_disturbance`. It needs a spin-up."""
        options = PLACEMENT.get().options
        return {
            name: value
            + self._disturbance(name) * torch.randn(value.shape, generator=generator, **options)
            for name, value in super().initial_state(params, generator).items()
        }

    def _disturbance(self, name: str) -> float:
        return 1.0


class Lorenz63(_Lorenz):
    """dx/dt = sigma (y - x),  dy/dt = x (rho - z) - y,  dz/dt = x y - beta z

    dt: the longest step, 0.01 by default.
    scheme: the Runge-Kutta scheme, as for `mz.ODE`.
    noise: the amplitude of white noise on every variable.
    """

    dt = 0.01
    variables: Mapping[str, Variable] = {
        "x": Variable("rate of overturning", "1", initial=-6.0),
        "y": Variable("horizontal contrast of temperature", "1", initial=-6.0),
        "z": Variable("vertical distortion of temperature", "1", initial=24.0),
    }
    parameters: Mapping[str, Parameter] = {
        "sigma": _positive("Prandtl number", 10.0),
        "rho": _positive("Rayleigh number over its critical value", 28.0),
        "beta": _positive("shape of the cell", 8 / 3),
    }

    def tendency(self, state: State, params: State, time: float) -> State:
        x, y, z = state["x"], state["y"], state["z"]
        return {
            "x": params["sigma"] * (y - x),
            "y": x * (params["rho"] - z) - y,
            "z": torch.addcmul(x * y, params["beta"], z, value=-1),
        }


class Lorenz96(_Lorenz):
    """dx[k]/dt = (x[k+1] - x[k-2]) x[k-1] - x[k] + forcing, on a ring of `size` sites.

    `dt` (0.05), `scheme` and `noise` are as for `Lorenz63`.
    """

    dt = 0.05
    parameters: Mapping[str, Parameter] = {"forcing": _forcing(8.0)}

    def __init__(
        self, size: int = 40, dt: float | None = None, scheme: str = "rk4", noise: float = 0.0
    ) -> None:
        self.grid = Grid(site=whole_number("size", size, 4), periodic="site")
        self.variables = {"x": Variable("large-scale flow", "1", ("site",), 2.0)}
        super().__init__(dt, scheme, noise)

    def tendency(self, state: State, params: State, time: float) -> State:
        return {"x": _ring(state["x"], params["forcing"].unsqueeze(-1))}


class ClosedLorenz96(Lorenz96):
    """The large scales of `TwoScaleLorenz96`, with a polynomial in x[k] for the small ones' drag.

    The polynomial is closure_0 + closure_1 x + ... of the given `degree`. `size`, `dt` (0.02),
    `scheme` and `noise` are as for `Lorenz96`.
    """

    dt = 0.02
    # A least-squares cubic through the two-scale model's drag, at its defaults.
    _CUBIC = (0.72, 1.11, -0.0005, -0.0028)

    def __init__(
        self,
        size: int = 8,
        degree: int = 3,
        dt: float | None = None,
        scheme: str = "rk4",
        noise: float = 0.0,
    ) -> None:
        super().__init__(size, dt, scheme, noise)
        self.degree = whole_number("degree", degree, 0)
        self.parameters = {"forcing": _forcing(20.0)}
        for power in range(degree + 1):
            # Other degrees start from a drag equal to x.
            default = self._CUBIC[power] if degree == 3 else float(power == 1)
            # Each term may give a drag of a few units where x is 10.
            prior = dist.Normal(float(power == 1), 4 / 10**power)
            meaning = f"coefficient of x to the power {power} in the drag"
            self.parameters[f"closure_{power}"] = Parameter(meaning, "1", default, prior)

    def tendency(self, state: State, params: State, time: float) -> State:
        x, drag = state["x"], params[f"closure_{self.degree}"].unsqueeze(-1)
        for power in reversed(range(self.degree)):
            drag = torch.addcmul(params[f"closure_{power}"].unsqueeze(-1), drag, x)
        return {"x": _ring(x, params["forcing"].unsqueeze(-1) - drag)}


class TwoScaleLorenz96(_Lorenz):
    """Lorenz-96 whose every site drives `fast_size` small, fast variables, which drag on it.

    With h = `coupling`, b = `amplitude_ratio` and c = `speed_ratio`, and y on one long ring:

        dx[k]/dt = (x[k+1] - x[k-2]) x[k-1] - x[k] + forcing - (h c / b) sum of y[k, j]
        dy[j]/dt = c b (y[j-1] - y[j+2]) y[j+1] - c y[j] + (h c / b) x[k]

    `size`, `dt` (0.0025), `scheme` and `noise` are as for `Lorenz96`.
    """

    dt = 0.0025
    parameters: Mapping[str, Parameter] = {
        "forcing": _forcing(20.0),
        "coupling": _positive("strength of the coupling", 1.0),
        "amplitude_ratio": _positive("size of x over that of y", 10.0),
        "speed_ratio": _positive("speed of y over that of x", 10.0),
    }
    diagnostics: Mapping[str, Variable] = {
        "drag": Variable("drag of the small scales on the large", "1", ("site",))
    }

    def __init__(
        self,
        size: int = 8,
        fast_size: int = 32,
        dt: float | None = None,
        scheme: str = "rk4",
        noise: float = 0.0,
    ) -> None:
        self.grid = Grid(
            site=whole_number("size", size, 4),
            fast=whole_number("fast_size", fast_size, 1),
            periodic="site",
        )
        self.variables = {
            "x": Variable("large-scale flow", "1", ("site",), 2.0),
            "y": Variable("small-scale flow", "1", ("site", "fast")),
        }
        super().__init__(dt, scheme, noise)

    def tendency(self, state: State, params: State, time: float) -> State:
        x, y = state["x"], state["y"]
        forcing, speed, ratio = (
            params[name].unsqueeze(-1) for name in ("forcing", "speed_ratio", "amplitude_ratio")
        )
        exchange = params["coupling"].unsqueeze(-1) * speed / ratio
        ring = y.flatten(-2)
        padded = torch.cat([ring[..., -1:], ring, ring[..., :2]], -1)
        stirring = (padded[..., :-3] - padded[..., 3:]) * padded[..., 2:-1]
        own = torch.addcmul(ring, ratio, stirring, value=-1).unflatten(-1, y.shape[-2:])
        return {
            "x": _ring(x, torch.addcmul(forcing, exchange, y.sum(-1), value=-1)),
            "y": torch.addcmul((exchange * x).unsqueeze(-1), speed.unsqueeze(-1), own, value=-1),
        }

    def diagnose(self, state: State, params: State, time: float) -> State:
        exchange = params["coupling"] * params["speed_ratio"] / params["amplitude_ratio"]
        return {"drag": exchange.unsqueeze(-1) * state["y"].sum(-1)}

    def _disturbance(self, name: str) -> float:
        return 0.1 if name == "y" else 1.0


def _ring(x: Tensor, forcing: Tensor) -> Tensor:
    return torch.addcmul(forcing - x, x.roll(-1, -1) - x.roll(2, -1), x.roll(1, -1))
