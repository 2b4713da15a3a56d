"""The equations of the barotropic model."""

import math
from collections.abc import Mapping

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle import dist
from mizzle.dynamics.base import Parameter, State, Variable
from mizzle.dynamics.grid import Grid
from mizzle.dynamics.inputs import checked_fields
from mizzle.dynamics.spectral_steppers import SpectralDynamics, longest_step
from mizzle.errors import DataError
from mizzle.execution.tensors import Placement, as_tensor
from mizzle.models.barotropic.fitting import fit_vorticity
from mizzle.models.barotropic.sphere import Sphere, times_i
from mizzle.models.barotropic.winds import find_winds
from mizzle.models.declaring import log_normal
from mizzle.operators.sphere import EARTH_RADIUS as RADIUS
from mizzle.settings import whole_number

MOST_WAVES = 255
_DAY = 86400.0
_POSITIVE = (0.0, math.inf)
PARAMETERS = {
    "rotation": Parameter(
        "angular speed of the planet", "s-1", 7.292e-5, dist.Normal(7.292e-5, 1e-5)
    ),
    "stretching": Parameter(
        "the planet's radius over the deformation radius, squared",
        "1",
        0.0,
        dist.HalfNormal(10.0),
        _POSITIVE,
    ),
    "drag": Parameter(
        "relaxation towards the jets", "s-1", 0.0, dist.HalfNormal(1 / (5 * _DAY)), _POSITIVE
    ),
    "jet_speed": Parameter("peak of the jets", "m s-1", 20.0, dist.Normal(20.0, 10.0)),
    "diffusion": log_normal("damping of the shortest waves", "s-1", 2 / _DAY, 1.0),
}
_MAP = ("lat", "lon")
_VORTICITY = Variable(
    "relative vorticity", "s-1", _MAP, standard_name="atmosphere_upward_relative_vorticity"
)
_DIAGNOSTICS = {
    "u": Variable("eastward wind", "m s-1", _MAP, standard_name="eastward_wind"),
    "v": Variable("northward wind", "m s-1", _MAP, standard_name="northward_wind"),
    "streamfunction": Variable(
        "streamfunction", "m2 s-1", _MAP, standard_name="atmosphere_horizontal_streamfunction"
    ),
}


class BarotropicVorticity(SpectralDynamics):
    """One layer of air on the turning Earth, in spherical harmonics up to degree `truncation`.

        dq/dt + (u, v) . grad(vorticity + f) = -drag * (q - q of the jets) - hyperdiffusion
        q = vorticity - stretching * psi / radius**2

    `dt`, the longest step in seconds, defaults to one that bears winds of 100 m s-1.
    """

    parameters = PARAMETERS
    diagnostics = _DIAGNOSTICS

    def __init__(self, truncation: int = 42, *, dt: float | None = None) -> None:
        truncation = whole_number("truncation", truncation, 5, MOST_WAVES)
        self._sphere = Sphere.unaliased(truncation)
        self.dt = 43200 / (truncation + 6) if dt is None else dt
        axes = {
            "lat": (self._sphere.latitudes, "latitude", "degrees_north"),
            "lon": (self._sphere.longitudes, "longitude", "degrees_east"),
        }
        self.grid = Grid(
            **{
                dim: xr.DataArray(values, dims=dim, attrs={"standard_name": name, "units": unit})
                for dim, (values, name, unit) in axes.items()
            },
            periodic="lon",
        )
        self.variables = {"vorticity": _VORTICITY}

    def state_from(
        self, data: xr.Dataset, background: Mapping[str, xr.DataArray] | xr.Dataset | None = None
    ) -> dict[str, xr.DataArray]:
        """The vorticity in `data` if it is on this grid, or else the flow nearest to its winds.

        They may be on any grid of latitudes and longitudes, and their other axes are kept. Where
        they are missing, the flow blends into the state `background`, or else the default jets.
        """
        if "vorticity" in data and all(
            dim in data.dims
            and data.sizes[dim] == len(axis)
            and np.allclose(np.sort(data[dim]), axis, atol=1e-3)
            for dim, axis in self.grid.coords.items()
        ):
            return super().state_from(data)
        u, v = find_winds(data)
        fields = fit_vorticity(self._sphere, u / RADIUS, v / RADIUS, self._first_guess(background))
        coords = u.isel(lat=0, lon=0, drop=True).coords.assign(self.grid.coords)
        return {"vorticity": xr.DataArray(fields, coords, u.dims, "vorticity", _VORTICITY.attrs)}

    def analyse(self, state: State) -> State:
        return {"vorticity": self._sphere.analyse(state["vorticity"])}

    def synthesise(self, spectra: State) -> State:
        return {"vorticity": self._sphere.synthesise(spectra["vorticity"])}

    def coefficients(self, params: State) -> State:
        p = {name: value[..., None, None, None] for name, value in params.items()}
        tables = self._sphere.harmonics(p["rotation"])
        # The share of a change in q that is vorticity. The mean vorticity is always zero.
        share = (tables.laplacian < 0) / (1 - p["stretching"] * tables.inverse_laplacian)
        return {
            "share": share,
            "rossby": -2 * p["rotation"] * tables.order * tables.inverse_laplacian * share,
            "forcing": p["drag"] * p["jet_speed"] / RADIUS * _jets(self._sphere, share),
        }

    def damping(self, params: State) -> State:
        drag, diffusion = (params[name][..., None, None, None] for name in ("drag", "diffusion"))
        # Viscosity spares solid rotation, which has a laplacian of -2.
        strain = (-self._sphere.harmonics(drag).laplacian - 2).relu()
        return {"vorticity": drag + diffusion * (strain / strain.max()) ** 2}

    def tendency(self, spectra: State, coefficients: State) -> State:
        vorticity = spectra["vorticity"]
        advection = self._sphere.self_advection(*self._sphere.winds(self._invert(vorticity)))
        linear = torch.addcmul(coefficients["forcing"], coefficients["rossby"], times_i(vorticity))
        return {"vorticity": torch.addcmul(linear, coefficients["share"], advection)}

    def diagnose(self, state: State, params: State, time: float) -> State:
        psi = self._invert(self._sphere.analyse(state["vorticity"]))
        u, v = self._sphere.winds(psi * RADIUS)
        return {"u": u, "v": v, "streamfunction": self._sphere.synthesise(psi * RADIUS**2)}

    def initial_state(self, params: State, generator: torch.Generator) -> State:
        """The jets, with random eddies of 10 m s-1 that are about 5000 km long."""
        speed = params["jet_speed"]
        tables = self._sphere.harmonics(speed)
        noise = torch.randn(
            self.shape("vorticity"), generator=generator, dtype=speed.dtype, device=generator.device
        )
        # Dividing by the root of the area makes the noise white, though the poles crowd the grid.
        eddies = self._sphere.analyse(noise.to(speed.device) / tables.area.sqrt())
        eddies = eddies * tables.laplacian * torch.exp(tables.laplacian / 72)
        u, v = self._sphere.winds(self._invert(eddies))
        eddies = eddies * (10 / ((u * u + v * v).mean(-1, keepdim=True) * tables.area).sum().sqrt())
        return self.synthesise(
            {"vorticity": (speed * _jets(self._sphere, speed) + eddies) / RADIUS}
        )

    def stability_limit(self, state: State, params: State, time: float) -> tuple[float, str] | None:
        winds = self.diagnose(state, params, 0.0)
        speed = float(torch.hypot(winds["u"], winds["v"]).max())
        rotation, shortest = abs(float(params["rotation"])), self._sphere.truncation
        # The wind turns the shortest wave fastest, and the planet's rotation the longest.
        degree = max((1, shortest), key=lambda n: speed * n / RADIUS + 2 * rotation / (n + 1))
        frequencies = {
            f"winds of up to {speed:.3g} m s-1 at truncation {shortest}": speed * degree / RADIUS,
            "the longest Rossby wave": 2 * rotation / (degree + 1),
        }
        return longest_step(frequencies, {})

    def _first_guess(self, background: Mapping[str, xr.DataArray] | xr.Dataset | None) -> Tensor:
        if background is None:
            speed = as_tensor(PARAMETERS["jet_speed"].default / RADIUS, Placement())
            return speed * _jets(self._sphere, speed)
        field = checked_fields(self, background, whole=True)["vorticity"]
        if field.dims != _MAP:
            raise DataError(f"The background must be one state, but has dimensions {field.dims}.")
        return self._sphere.analyse(as_tensor(field, Placement()))

    def _invert(self, vorticity: Tensor) -> Tensor:
        """The streamfunction's spectrum, on the unit sphere."""
        return vorticity * self._sphere.harmonics(vorticity).inverse_laplacian


def _jets(sphere: Sphere, like: Tensor) -> Tensor:
    """The vorticity's spectrum for westerly jets that peak at 1, at 39 degrees north and south."""
    latitude = np.radians(sphere.latitudes)
    profile = np.sin(latitude) ** 2 * np.cos(latitude) ** 3 / (0.4 * 0.6**1.5)
    u = torch.from_numpy(profile).to(like.device, like.dtype)[:, None].expand(-1, 2 * sphere.rows)
    return sphere.curl(u, torch.zeros_like(u))
