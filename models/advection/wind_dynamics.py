"""An image carried by a wind that varies in space."""

import math

import torch
import xarray as xr
from torch import Tensor

from mizzle.dynamics.base import State, Variable
from mizzle.dynamics.grid import Grid
from mizzle.errors import DataError, SettingsError
from mizzle.execution.tensors import as_tensor
from mizzle.io.storage import PathLike, load
from mizzle.models.advection import resampling
from mizzle.models.advection.dynamics import PARAMETERS, Advection
from mizzle.models.advection.filters import random_field
from mizzle.models.advection.lattice import Lattice
from mizzle.models.advection.wind_draws import winds_at_points

# The most that the wind may turn or stretch the cloud in a step. Near 1, trajectories cross.
_LIPSCHITZ_LIMIT = 0.5
# The made wind of `initial_state`, in m/s: its mean, and the deviation of its eddies.
_MEAN_WIND, _EDDIES = (8.0, 3.0), 4.0


class WindFieldAdvection(Advection):
    """dc/dt = -u(x, y) dc/dx - v(x, y) dc/dy + diffusivity (d2c/dx2 + d2c/dy2) + growth c

    The winds `u` and `v` are variables of the state that do not change, so a filter can correct
    them. A step follows each pixel upwind by the midpoint rule; `dt` is limited by the wind's
    shear, not its speed.

    grid, inflow, observations, variable, size, spacing: as for `CloudAdvection`.
    dt: the longest step, in seconds.
    fit: a result of `wind_field`, or its file, for the winds of a run that starts from
        `observations`. Without it they must hold `u` and `v`.
    draws: makes a run for each of this many draws of `fit`, in place of one for its mean.
    """

    parameters = {name: PARAMETERS[name] for name in ("diffusivity", "growth")}  # noqa: RUF012

    def __init__(
        self,
        grid: Grid | None = None,
        inflow: float = 0.0,
        *,
        dt: float = 600.0,
        observations: xr.Dataset | xr.DataArray | None = None,
        variable: str | None = None,
        fit: xr.DataTree | PathLike | None = None,
        draws: int | None = None,
        size: int = 128,
        spacing: float = 1000.0,
    ) -> None:
        super().__init__(
            grid, inflow, observations=observations, variable=variable, size=size, spacing=spacing
        )
        if (fit is not None and self._image is None) or (draws is not None and fit is None):
            raise SettingsError("`draws` needs a `fit`, and that needs `observations` to carry.")
        self.dt, self._draws = dt, draws
        self._fit = fit if fit is None or isinstance(fit, xr.DataTree) else load(fit)
        self._scales: list[list[Tensor | float]] = self._per_metre.tolist()
        if self._image is not None:
            # On a map, a metre is more pixels in some places than in others.
            self._lattice = Lattice(self._image)
            self._scales = [list(row) for row in self._lattice.upsampled(self._lattice.per_metre)]
        winds = {
            name: Variable(PARAMETERS[name].meaning, "m s-1", self._dims) for name in ("u", "v")
        }
        self.variables = {**self.variables, **winds}

    def _shift(self, state: State, dt: float) -> Tensor:
        """How far the wind at each pixel goes in `dt`, in the units of a resampling grid."""
        parts = []
        for scales, size in zip(self._scales[::-1], self.shape("cloud")[::-1], strict=True):
            terms = [
                state[name] * (as_tensor(scale) * (2 * dt / (size - 1)))
                for name, scale in zip("uv", scales, strict=True)
                if isinstance(scale, Tensor) or scale
            ]
            parts.append(sum(terms[1:], terms[0]))
        return torch.stack(torch.broadcast_tensors(*parts), -3)

    def _route(self, state: State, params: State, dt: float) -> State:
        shift = self._shift(state, -dt)
        rest = resampling.resting_grid(shift)
        grid = resampling.look_up_linearly(shift, torch.add(rest, shift, alpha=0.5)).add_(rest)
        return {"grid": grid, "bend": resampling.bends(grid)}

    def _carry(self, layers: Tensor, packed: State) -> Tensor:
        return resampling.look_up(layers, packed["grid"], packed["bend"], empty_outside=True)

    def stability_limit(self, state: State, params: State, time: float) -> tuple[float, str] | None:
        shear = max(
            float(state[name].diff(dim=axis).nan_to_num(0.0).abs().max()) / math.sqrt(area)
            for name in "uv"
            for axis, area in enumerate(self._areas)
        )
        if not shear:
            return None
        cause = f"the wind changes by {1000 * shear:.2g} m/s in a kilometre, so trajectories cross"
        return _LIPSCHITZ_LIMIT / shear, cause

    def initial_state(self, params: State, generator: torch.Generator) -> State:
        """Without observations, the wind has eddies about a third of the grid across."""
        state, shape = super().initial_state(params, generator), self.shape("cloud")
        if "u" in state:
            return state
        stream = random_field(shape, max(shape) / 16, generator, decay=3.0)
        slopes = torch.stack(torch.gradient(stream))
        along_east, along_north = torch.einsum(
            "pc,p...->c...", as_tensor(self._per_metre), as_tensor(slopes)
        )
        eddies = torch.stack([-along_north, along_east])
        # On a small grid, eddies of full strength would shear more than any weather does.
        strength = min(_EDDIES, 2e-5 * math.sqrt(min(self._areas)) * max(shape))
        u, v = as_tensor(_MEAN_WIND)[:, None, None] + strength * eddies / eddies.std()
        return {**state, "u": u, "v": v}

    def state_from(self, data: xr.Dataset) -> dict[str, xr.DataArray]:
        state = super().state_from(data)
        if self._fit is None:
            if "u" not in state or "v" not in state:
                raise DataError(
                    "The data hold no winds called 'u' and 'v'. Add them, or give `fit`: the "
                    "result of calibrating wind_field (under [model.paths] in a run file)."
                )
            return state
        at_points = winds_at_points(self._fit, self._lattice, self._draws)
        winds = self._lattice.upsampled(at_points).cpu().numpy()
        for index, name in enumerate("uv"):
            wind = xr.DataArray(winds[:, index], dims=("member", *self._dims))
            state[name] = wind if self._draws else wind[0]
        return state
