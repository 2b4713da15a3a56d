"""An image carried by the wind, with diffusion and growth or decay."""

import abc
import math

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle import dist
from mizzle.dynamics.base import Dynamics, Parameter, State, Variable
from mizzle.dynamics.grid import Grid
from mizzle.errors import SettingsError
from mizzle.execution.tensors import as_tensor, is_batched
from mizzle.models.advection.filters import diffuse, random_cloud
from mizzle.models.advection.frames import find_image
from mizzle.models.advection.ground import mean_steps
from mizzle.models.advection.resampling import translate
from mizzle.settings import positive_number, whole_number

_WIND = dist.Normal(0.0, 20.0)
PARAMETERS = {
    "u": Parameter("motion towards the east", "m s-1", 0.0, _WIND),
    "v": Parameter("motion towards the north", "m s-1", 0.0, _WIND),
    "diffusivity": Parameter(
        "spreading of the pattern", "m2 s-1", 0.0, dist.LogNormal(math.log(300), 1.5), (0, math.inf)
    ),
    "growth": Parameter("relative growth; decay if negative", "s-1", 0.0, dist.Normal(0.0, 1e-3)),
}


class Advection(Dynamics):
    """What the advection models share: all but where each pixel's cloud comes from."""

    takes_batches = allows_gaps = True

    def __init__(
        self,
        grid: Grid | None = None,
        inflow: float = 0.0,
        *,
        observations: xr.Dataset | xr.DataArray | None = None,
        variable: str | None = None,
        size: int = 128,
        spacing: float = 1000.0,
    ) -> None:
        if not isinstance(inflow, int | float) or math.isinf(inflow):
            raise SettingsError(f"inflow is a number, or NaN for unknown; not {inflow!r}.")
        self.inflow, self._image, self._data = inflow, None, None
        if grid is None and observations is not None:
            image = self._image = find_image(observations, variable)
            self._data = (
                observations if isinstance(observations, xr.Dataset) else image.to_dataset()
            )
            self._dims = tuple(map(str, image.dims))
            self.grid, steps = Grid.of(image, self._dims), mean_steps(image)
        else:
            self.grid, self._dims = grid or square_grid(size, spacing), ("y", "x")
            steps = np.array([[0, self.grid.spacing("x")], [self.grid.spacing("y"), 0]])
        if self.grid.periodic:
            raise SettingsError("Cloud leaves at the edges, so the grid cannot be periodic.")
        # Pixels along rows and columns (rows) for a metre east and north (columns).
        self._per_metre = np.linalg.inv(steps)
        self._areas = np.square(steps).sum(0).tolist()
        units = None if self._image is None else self._image.attrs.get("units")
        self.variables = {"cloud": Variable("cloud or rain", units or "1", self._dims)}

    @abc.abstractmethod
    def _route(self, state: State, params: State, dt: float) -> State:
        """What `_carry` needs, which is the same at every step."""

    @abc.abstractmethod
    def _carry(self, layers: Tensor, packed: State) -> Tensor:
        """`layers` one step on, with zero coming in at the edges."""

    def step(self, state: State, params: State, time: float, dt: float) -> State:
        return self.unpack(self.march(self.pack(state, params, dt), params, time, dt), params)

    def pack(self, state: State, params: State, dt: float) -> State:
        """Gaps and diffusion each cost as much as the rest, so a run without them skips them."""
        packed = {**state, **self._route(state, params, dt)}
        if _matters(params["diffusivity"]):
            packed["spread"] = params["diffusivity"][..., None] * dt
        if _matters(params["growth"]):
            packed["gain"] = torch.exp(params["growth"] * dt)[..., None, None]
        total = torch.stack([value.sum() for value in state.values()])
        if math.isnan(self.inflow) or _may_hold(total.isnan()):
            entering = [0.0, 0.0] if math.isnan(self.inflow) else [self.inflow, 1.0]
            packed["entering"] = as_tensor(entering)[:, None, None]
        return packed

    def march(self, packed: State, params: State, time: float, dt: float) -> State:
        cloud, gaps = packed["cloud"], "entering" in packed
        layers = cloud.unsqueeze(-3)
        if gaps:
            # Moving the share of each pixel that is known, beside its value, divides gaps out.
            known = ~layers.isnan()
            layers = torch.cat([torch.where(known, layers, 0.0), known.to(cloud.dtype)], -3)
        if gaps or self.inflow:
            entering = packed.get("entering", self.inflow)
            layers = self._carry(layers - entering, packed) + entering
            layers = layers.nan_to_num(0.0, math.inf, -math.inf) if gaps else layers
        else:
            layers = self._carry(layers, packed)
        if "spread" in packed:
            layers = diffuse(layers, *(packed["spread"] / area for area in self._areas))
        cloud = layers.select(-3, 0) * packed["gain"] if "gain" in packed else layers.select(-3, 0)
        if gaps:
            share = layers.select(-3, 1)
            cloud = torch.where(share >= 0.5, cloud / share.clamp(min=0.5), math.nan)
        return {**packed, "cloud": cloud}

    def unpack(self, packed: State, params: State) -> State:
        shape = packed["cloud"].shape
        return {name: packed[name].expand(shape) for name in self.variables}

    def initial_state(self, params: State, generator: torch.Generator) -> State:
        """The last image of the observations, or else random cloud."""
        if self._data is None:
            return {"cloud": as_tensor(random_cloud(self.shape("cloud"), generator))}
        state = self.state_from(self._data)
        count = max(field.sizes.get("member", 1) for field in state.values())
        member = int(torch.randint(count, (), generator=generator, device=generator.device))
        return {
            name: as_tensor(field.isel(member=member, missing_dims="ignore").transpose(*self._dims))
            for name, field in state.items()
        }

    def state_from(self, data: xr.Dataset) -> dict[str, xr.DataArray]:
        name = None if self._image is None else self._image.name
        if "cloud" in data and name not in data:
            return super().state_from(data)
        latest = data.isel(time=-1, missing_dims="ignore")
        others = {name: latest[name] for name in self.variables if name in data}
        return {**others, "cloud": find_image(data, None if name is None else str(name))}


class CloudAdvection(Advection):
    """dc/dt = -u dc/dx - v dc/dy + diffusivity (d2c/dx2 + d2c/dy2) + growth c

    A step looks upwind for each pixel, then diffuses and grows exactly, so it is stable for any
    wind and any `dt`. Missing pixels (NaN) travel with the wind, and do not spoil their neighbours.

    grid: has even axes `y` and `x`, in either direction.
    inflow: what comes in at the edges. NaN marks it as unknown.
    observations, variable: images whose grid is taken, and from the last of which runs start.
    size, spacing: with neither, the pixels along the side of a square, and the metres between them.
    """

    parameters = PARAMETERS

    def _route(self, state: State, params: State, dt: float) -> State:
        u, v = params["u"][..., None], params["v"][..., None]
        rows, columns = (east * u + north * v for east, north in (dt * self._per_metre).tolist())
        return {"rows": rows, "columns": columns}

    def _carry(self, layers: Tensor, packed: State) -> Tensor:
        return translate(layers, packed["rows"], packed["columns"], empty_outside=True)


def _matters(rate: Tensor) -> bool:
    """Even at zero, a rate may carry a gradient or give the cloud a batch."""
    return rate.requires_grad or rate.ndim > 0 or _may_hold(rate != 0)


def _may_hold(condition: Tensor) -> bool:
    """Inside vmap there is no telling."""
    return is_batched(condition) or bool(condition.any())


def square_grid(size: int, spacing: float) -> Grid:
    metres = positive_number("spacing", spacing) * np.arange(whole_number("size", size, 2, 2**14))
    y, x = (
        xr.DataArray(metres, attrs={"standard_name": f"projection_{name}_coordinate", "units": "m"})
        for name in "yx"
    )
    return Grid(y=y, x=x)
