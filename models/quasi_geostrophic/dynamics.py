"""The equations of the two-layer model."""

import math
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, view_as_complex, view_as_real

from mizzle.dynamics.base import State, Variable
from mizzle.dynamics.grid import Grid
from mizzle.dynamics.spectral_steppers import SpectralDynamics, longest_step
from mizzle.errors import SettingsError, choices
from mizzle.models.quasi_geostrophic.parameters import CLOUD, SETTINGS
from mizzle.models.quasi_geostrophic.plane import FILTER_START, Plane
from mizzle.settings import positive_number, whole_number

MOST_POINTS = 4096
# The troposphere's depth over the Coriolis parameter, in m s. It only sets the scale of the ascent.
DEPTH_OVER_CORIOLIS = 1e4 / 1e-4
_LAYERS, _MAP = ("layer", "y", "x"), ("y", "x")
_Q = Variable("eddy potential vorticity", "s-1", _LAYERS)
_CLOUD = Variable(
    "cloud water path",
    "kg m-2",
    _MAP,
    bounds=(0.0, math.inf),
    standard_name="atmosphere_mass_content_of_cloud_condensed_water",
)
_FLOW_DIAGNOSTICS = {
    "u": Variable("eastward wind", "m s-1", _LAYERS, standard_name="eastward_wind"),
    "v": Variable("northward wind", "m s-1", _LAYERS, standard_name="northward_wind"),
    "streamfunction": Variable("eddy streamfunction", "m2 s-1", _LAYERS),
}
_CLOUD_DIAGNOSTICS = {
    "ascent": Variable("upward wind", "m s-1", _MAP, standard_name="upward_air_velocity"),
    "rain": Variable("rain", "kg m-2 s-1", _MAP, standard_name="precipitation_flux"),
}


class QuasiGeostrophic(SpectralDynamics):
    """Eddies that grow on the shear between two layers, in a doubly periodic square.

        dq/dt + (U + u) dq/dx + v dq/dy + v dQ/dy = -drag * (the lower layer's vorticity)
        q = laplacian(psi) + F * (the other layer's psi - psi)

    Layer 1 is the upper. With `cloud`, its wind carries cloud water, which ascent condenses:

        dc/dt + (U + u) dc/dx + v dc/dy = condensation * max(w, 0) - rain_rate * c

    `size` counts the points and `length` the metres along a side; each may be a pair (y, x).
    `dt` is the longest step, in seconds. The `setting`, "atmosphere" or "pyqg", gives the defaults
    of `length`, `dt` and the parameters.
    """

    def __init__(
        self,
        size: int | tuple[int, int] = 64,
        length: float | tuple[float, float] | None = None,
        *,
        cloud: bool = False,
        dt: float | None = None,
        setting: str = "atmosphere",
    ) -> None:
        if setting not in SETTINGS:
            raise SettingsError(
                f"There is no setting {setting!r}. {choices(str(setting), SETTINGS)}"
            )
        if not isinstance(cloud, bool | np.bool_):
            raise SettingsError(f"cloud must be true or false, not {cloud!r}.")
        defaults = SETTINGS[setting]
        self._plane = _plane(size, defaults.length if length is None else length)
        self.cloud, self.damps_after_steps = cloud, defaults.filters_steps
        usual = round(min(self._plane.spacing) / defaults.grid_speed, 9)
        self.dt = positive_number("dt", usual if dt is None else dt)
        axes = {
            dim: xr.DataArray((np.arange(points) + 0.5) * step, dims=dim, attrs={"units": "m"})
            for dim, points, step in zip(_MAP, self._plane.shape, self._plane.spacing, strict=True)
        }
        layer = xr.DataArray([1, 2], dims="layer", attrs={"long_name": "layer, from the top"})
        self.grid = Grid(layer=layer, **axes, periodic=_MAP)
        self.variables = {"q": _Q} | ({"cloud": _CLOUD} if cloud else {})
        self.diagnostics = _FLOW_DIAGNOSTICS | (_CLOUD_DIAGNOSTICS if cloud else {})
        self.parameters = defaults.parameters(self.dt) | (CLOUD if cloud else {})

    def analyse(self, state: State) -> State:
        return {name: view_as_real(self._plane.analyse(state[name])) for name in self.variables}

    def synthesise(self, spectra: State) -> State:
        state = {name: self._plane.synthesise(view_as_complex(s)) for name, s in spectra.items()}
        if self.cloud:
            state["cloud"] = state["cloud"].clamp(min=0)
        return state

    def coefficients(self, params: State) -> State:
        # Lengths are in grid spacings and psi is in s-1, or float32's gradients would overflow.
        p = {name: value[..., None, None, None] for name, value in params.items()}
        waves, dx = self._plane.waves(p["beta"]), self._plane.spacing[1]
        stiffness = (dx / p["deformation_radius"]) ** 2
        lower_share = 1 / (1 + p["thickness_ratio"])
        upper, lower = stiffness * lower_share, stiffness * (1 - lower_share)
        shared = waves.inverse_squared / (waves.squared + stiffness)
        shear = (p["upper_wind"] - p["lower_wind"]) / dx
        gradient = p["beta"] * dx + _layers(upper * shear, -lower * shear)
        friction = _layers(torch.zeros_like(p["drag"]), p["drag"]) * waves.squared
        coefficients = {
            "from_upper": _pairs(-shared * _layers(waves.squared + lower, lower)),
            "from_lower": _pairs(-shared * _layers(upper, waves.squared + upper)),
            "linear": view_as_real(friction - gradient * waves.d_dx),
            "wind": _layers(p["upper_wind"], p["lower_wind"]) / dx,
        }
        if self.cloud:
            # The upper layer's depth times its F, over the Coriolis parameter.
            coefficients["lift"] = (DEPTH_OVER_CORIOLIS * lower * lower_share)[..., 0, :, :]
            coefficients["condensation"] = params["condensation"][..., None, None]
        return coefficients

    def damping(self, params: State) -> State:
        rate = params["filter_rate"][..., None, None]
        rate = _pairs(rate * self._plane.waves(rate).filter_shape)
        rates = {"q": rate.unsqueeze(-4)}
        if self.cloud:
            rates["cloud"] = rate + params["rain_rate"][..., None, None, None]
        return rates

    def tendency(self, spectra: State, coefficients: State) -> State:
        psi, u, v = self._flow(spectra["q"], coefficients)
        change = view_as_complex(coefficients["linear"]) * psi
        slopes = {"q": self._carry(spectra["q"], u, v, change)}
        if self.cloud:
            ascent = self._ascent(psi, u, v, slopes["q"], coefficients)
            source = self._plane.analyse(coefficients["condensation"] * ascent.relu())
            slopes["cloud"] = self._carry(
                spectra["cloud"], u[..., 0, :, :], v[..., 0, :, :], source
            )
        return slopes

    def constrain(self, spectra: State) -> State:
        if not self.cloud:
            return spectra
        # Truncated waves dip below zero beside sharp edges. All the cloud pays to fill the dips.
        cloud = self._plane.synthesise(view_as_complex(spectra["cloud"]))
        filled = cloud.relu()
        true, raised = (field.mean(dim=(-2, -1), keepdim=True) for field in (cloud, filled))
        filled = filled * (true.relu() / torch.where(raised > 0, raised, 1.0))
        return {**spectra, "cloud": view_as_real(self._plane.analyse(filled))}

    def diagnose(self, state: State, params: State, time: float) -> State:
        coefficients, dx = self.coefficients(params), self._plane.spacing[1]
        q = view_as_real(self._plane.analyse(state["q"]))
        psi, u, v = self._flow(q, coefficients)
        fields = {"u": u * dx, "v": v * dx, "streamfunction": self._plane.synthesise(psi) * dx**2}
        if self.cloud:
            slope = self._carry(q, u, v, view_as_complex(coefficients["linear"]) * psi)
            fields["ascent"] = self._ascent(psi, u, v, slope, coefficients)
            fields["rain"] = params["rain_rate"][..., None, None] * state["cloud"]
        return fields

    def initial_state(self, params: State, generator: torch.Generator) -> State:
        """Random eddies of about the size that grows fastest, with half the speed of the shear."""
        waves, dx = self._plane.waves(params["beta"]), self._plane.spacing[1]
        noise = torch.randn(
            self.shape("q")[1:],
            generator=generator,
            dtype=waves.squared.dtype,
            device=generator.device,
        ).to(waves.squared.device)
        longest = 2 * math.pi * dx / max(np.multiply(self._plane.shape, self._plane.spacing))
        peak = (0.7 * dx / params["deformation_radius"]).clamp(longest, 0.7)
        ratio = waves.squared / peak**2
        vorticity = self._plane.analyse(noise) * (ratio * torch.exp(-ratio))
        speed = self._plane.synthesise(vorticity * waves.inverse_squared.sqrt()).std()
        scale = 0.5 * (params["upper_wind"] - params["lower_wind"]).abs() / (speed * dx)
        # The same flow in both layers has no stretching, so its potential vorticity is vorticity.
        q = self._plane.synthesise(vorticity) * scale
        state = {"q": torch.stack([q, q])}
        return state | ({"cloud": torch.zeros_like(q)} if self.cloud else {})

    def stability_limit(self, state: State, params: State, time: float) -> tuple[float, str] | None:
        p = {name: float(value) for name, value in params.items()}
        coefficients, dx = self.coefficients(params), self._plane.spacing[1]
        _, u, v = self._flow(view_as_real(self._plane.analyse(state["q"])), coefficients)
        eddies = float(torch.hypot(u - coefficients["wind"], v).max()) * dx
        wind, spacing = max(abs(p["upper_wind"]), abs(p["lower_wind"])), min(self._plane.spacing)
        # A wave soon leaves an eddy's narrow peak, and the filter holds down the shortest waves.
        crossings = (wind + 0.7 * eddies) / spacing
        shortest = FILTER_START + (crossings / max(p["filter_rate"], 1e-30)) ** 0.25
        rossby = p["beta"] * dx * self._plane.shape[1] / (2 * math.pi)
        carried = f"winds of up to {wind + eddies:.3g} m s-1 on a grid of {spacing / 1e3:.3g} km"
        return longest_step(
            {carried: crossings * min(shortest, math.pi), "the longest Rossby wave": rossby},
            {"the drag": p["drag"]},
        )

    def _flow(self, q: Tensor, coefficients: State) -> tuple[Tensor, Tensor, Tensor]:
        """The streamfunction's spectrum, and the whole wind in grid spacings a second."""
        psi, waves = _invert(q, coefficients), self._plane.waves(q)
        u = coefficients["wind"] - self._plane.synthesise(waves.d_dy * psi)
        return psi, u, self._plane.synthesise(waves.d_dx * psi)

    def _carry(self, spectrum: Tensor, u: Tensor, v: Tensor, source: Tensor) -> Tensor:
        """`source` less the divergence of the flux, which conserves both mass and energy."""
        field = self._plane.synthesise(view_as_complex(spectrum))
        return view_as_real(self._plane.less_divergence(source, u * field, v * field))

    def _ascent(
        self, psi: Tensor, u: Tensor, v: Tensor, slope: Tensor, coefficients: State
    ) -> Tensor:
        """The wind through the interface, in m s-1: how fast it rises along either layer's flow."""
        upper, lower = _invert(slope, coefficients).unbind(-3)
        (u1, u2), (v1, v2) = u.unbind(-3), v.unbind(-3)
        rise = self._plane.synthesise(lower - upper) + u1 * v2 - u2 * v1
        return coefficients["lift"] * rise


def _invert(q: Tensor, coefficients: State) -> Tensor:
    psi = coefficients["from_upper"] * q[..., :1, :, :, :]
    return view_as_complex(torch.addcmul(psi, coefficients["from_lower"], q[..., 1:, :, :, :]))


def _layers(upper: Tensor, lower: Tensor) -> Tensor:
    return torch.cat(torch.broadcast_tensors(upper, lower), -3)


def _pairs(table: Tensor) -> Tensor:
    """A real table twice over, for the real and imaginary parts: broadcasting them is slow."""
    return torch.stack([table, table], -1)


def _plane(size: int | tuple[int, int], length: float | tuple[float, float]) -> Plane:
    rows, columns = (whole_number("size", n, 8, MOST_POINTS) for n in _pair("size", size))
    height, width = (positive_number("length", side) for side in _pair("length", length))
    return Plane((rows, columns), (height / rows, width / columns))


def _pair(name: str, value: Any) -> list[Any]:
    pair = list(value) if isinstance(value, tuple | list | np.ndarray) else [value, value]
    if len(pair) != 2:
        raise SettingsError(f"{name} must be one number or a pair (y, x), not {value!r}.")
    return pair
