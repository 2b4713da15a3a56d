"""The globe as two or three layers that store heat, and a surface that radiates it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from mizzle.dynamics.base import Dynamics, State, Variable
from mizzle.dynamics.grid import Grid
from mizzle.errors import ModelError, SettingsError
from mizzle.execution.tensors import PLACEMENT, Value, as_floats, as_tensor
from mizzle.models.declaring import log_normal
from mizzle.models.energy_balance.forcing import Prescribed, Years
from mizzle.models.energy_balance.modes import Modes, exactly
from mizzle.models.energy_balance.variability import (
    SERIES,
    StochasticResponse,
    Variability,
    scatter,
)
from mizzle.settings import whole_number

# One watt on each square metre of the globe for a year.
ZETTAJOULES = 5.1007e14 * 365.25 * 86400 / 1e21
# By the number of layers, values typical of climate models: the capacities, and the couplings.
_TYPICAL = {2: ((7.5, 100.0), (0.7,)), 3: ((4.5, 15.0, 100.0), (2.0, 0.8))}


_positive = partial(log_normal, least=1e-3)


_NOISE = {
    "forcing_decay": _positive("rate at which the forcing's anomaly decays", "year-1", 2.0, 0.7),
    "forcing_noise": log_normal("white noise that drives that anomaly", "W m-2", 0.6, 0.8),
    "surface_noise": log_normal("white noise that heats the surface layer", "W m-2", 0.5, 0.8),
}


class EnergyBalance(Dynamics):
    """With temperatures T, capacities C, couplings k, and F the forcing:

        C1 T1' = F - feedback T1 - k2 (T1 - T2)
        C2 T2' = k2 (T1 - T2) - efficacy k3 (T2 - T3)
        C3 T3' = k3 (T2 - T3)

    With two `layers` the efficacy multiplies k2 in the first line. `forcing` is "abrupt_4xco2",
    "1pct_co2" (from year 0), or series along years: a DataArray, a Dataset or a file, of which the
    `agents` are added up. A `stochastic` model has internal variability. Steps are exact.
    """

    time_units = "year"
    takes_batches = True
    diagnostics: Mapping[str, Variable] = {
        "tas": Variable("surface warming", "K", standard_name="air_temperature_anomaly"),
        "rndt": Variable("net downward flux at the top of the atmosphere", "W m-2"),
        "heat_content": Variable("heat gained by all layers", "ZJ"),
        "forcing": Variable("effective radiative forcing", "W m-2"),
    }

    def __init__(
        self,
        forcing: str | Path | xr.DataArray | xr.Dataset = "abrupt_4xco2",
        layers: int = 3,
        stochastic: bool = False,
        agents: Sequence[str] | None = None,
    ) -> None:
        layers = whole_number("layers", layers, min(_TYPICAL), max(_TYPICAL))
        if not isinstance(stochastic, bool):
            raise SettingsError(f"stochastic must be true or false, not {stochastic!r}.")
        self.layers, self.forcing = layers, Prescribed.parse(forcing, agents)
        self.grid = Grid(layer=np.arange(1, layers + 1))
        self.variables = {"temperature": Variable("warming of each layer", "K", ("layer",))}
        capacities, couplings = _TYPICAL[layers]
        parameters = {
            "feedback": _positive("flux lost to space for each kelvin", "W m-2 K-1", 1.0, 0.6),
            "efficacy": _positive("efficacy of the deep ocean's heat uptake", "1", 1.2, 0.4),
            **self.forcing.parameters,
        }
        for layer, typical in enumerate(capacities, 1):
            meaning = f"heat capacity of layer {layer}"
            parameters[f"capacity_{layer}"] = _positive(meaning, "W year m-2 K-1", typical, 0.6)
        for layer, typical in enumerate(couplings, 2):
            meaning = f"heat exchange between layers {layer - 1} and {layer}"
            parameters[f"coupling_{layer}"] = _positive(meaning, "W m-2 K-1", typical, 0.8)
        self.parameters = parameters | _NOISE if stochastic else parameters
        if stochastic:
            self.variables["forcing_anomaly"] = Variable("red noise in the forcing", "W m-2")
            self.noisy = ("temperature", "forcing_anomaly")

    def response(
        self, params: Mapping[str, Value], years: ArrayLike, start: float = 0.0
    ) -> dict[str, Tensor]:
        """The `diagnostics` along `years`, without noise, from rest at `start`.

        Parameters that `params` lacks take their defaults. It finds all the years at once, and so
        is far quicker than `rollout`.
        """
        values = self.complete(params)
        modes = Modes.of(values, self.layers)
        return self._respond(modes, values, _years(years, start), start, self.diagnostics)

    def distribution(
        self,
        params: Mapping[str, Value],
        years: ArrayLike,
        start: float = 0.0,
        series: str | Sequence[str] = SERIES,
        error: Value | None = None,
        offset: Value = 0.0,
    ) -> StochasticResponse:
        """The exact distribution of a stochastic model's `series`: "tas", "rndt" or both.

        It starts at `start` from its unforced climate, with `params` as for `response`. The axes
        are `years` and, for a list, series.
        Each series has an `offset`, and independent errors of measurement of deviation `error`.
        """
        if not self.noisy:
            raise ModelError("Only EnergyBalance(stochastic=True) has a distribution.")
        names = [series] if isinstance(series, str) else list(series)
        self.check_names(names, dict.fromkeys(SERIES), "stochastic series")
        if not 0 < len(names) == len(set(names)):
            raise SettingsError(f"series must name tas, rndt or both, once each, not {names}.")
        values, times = self.complete(params), _years(years, start)
        modes = Modes.of(values, self.layers)
        means = list(self._respond(modes, values, times, start, names).values())
        if isinstance(series, str):
            loc = means[0] + as_tensor(offset)[..., None]
        else:
            loc = torch.stack(means, -1) + torch.atleast_1d(as_tensor(offset))[..., None, :]
            if error is not None:
                error = as_tensor(error) * loc.new_ones(len(names))
        return StochasticResponse(loc, error, Variability.of(modes, values), times, series)

    def _respond(
        self,
        modes: Modes,
        params: State,
        times: Years,
        start: float,
        names: Iterable[str],
    ) -> dict[str, Tensor]:
        amplitudes, forcing = self._forced(modes, params, start, times)
        fields = {name: _field(name, modes, amplitudes, forcing) for name in names}
        return {name: as_tensor(field) for name, field in fields.items()}

    def _forced(
        self, modes: Modes, params: State, start: float, times: Years
    ) -> tuple[Tensor, Tensor]:
        """The amplitudes (mode, time) that the forcing builds up from `start`, and the forcing."""
        turns, rates = self.forcing.turns(start, times[-1]), modes.rates
        if len(turns):
            nodes = np.unique(np.concatenate([[start], turns, times]))
            forcing, wanted = self.forcing.at(params, nodes), np.searchsorted(nodes, times).tolist()
            amplitudes = modes.accumulate(exactly(nodes, rates), forcing)
            return amplitudes[..., wanted], forcing[..., wanted]
        first, spans = self.forcing.at(params, np.array([start])), exactly(times - start, rates)
        if len(self.forcing.years) == 1:
            return modes.respond(spans, first), first
        forcing = self.forcing.at(params, times)
        return modes.respond(spans, first, forcing), forcing

    def step(self, state: State, params: State, time: float, dt: float) -> State:
        return self.unpack(self.march(self.pack(state, params, dt), params, time, dt), params)

    def pack(self, state: State, params: State, dt: float) -> State:
        modes = Modes.of(params, self.layers)
        return {**state, **vars(modes), "amplitudes": _amplitudes(modes, state)}

    def march(self, packed: State, params: State, time: float, dt: float) -> State:
        modes = Modes(**{name: packed[name] for name in Modes.__annotations__})
        forced, _ = self._forced(modes, params, time, np.array([time + dt]))
        amplitudes = torch.exp(-dt * modes.rates) * packed["amplitudes"] + forced[..., 0]
        if not self.noisy:
            return {**packed, "amplitudes": amplitudes}
        transition = Variability.of(modes, params).transitions(exactly(np.array([dt]), forced))
        carried = transition[..., 0, :, -1] * packed["forcing_anomaly"][..., None]
        anomaly = as_tensor(carried[..., -1])
        return {**packed, "amplitudes": amplitudes + carried[..., :-1], "forcing_anomaly": anomaly}

    def unpack(self, packed: State, params: State) -> State:
        state = {name: packed[name] for name in self.variables}
        return state | {"temperature": _temperature(packed["shapes"], packed["amplitudes"])}

    def perturb(self, state: State, params: State, dt: float, noise: State) -> State:
        """Adds all that the noise contributes in a step of any length."""
        variability = Variability.of(Modes.of(params, self.layers), params)
        covariance = variability.covariance
        transition = variability.transitions(exactly(np.array([dt]), covariance))[..., 0, :, :]
        normals = torch.cat([noise["temperature"], noise["forcing_anomaly"][..., None]], -1)
        kicks = scatter(covariance - transition @ covariance @ transition.mT, normals)
        return _kicked(state, variability.modes, kicks)

    def initial_state(self, params: State, generator: torch.Generator) -> State:
        """Rest, or for a stochastic model a draw from its unforced climate."""
        state = super().initial_state(params, generator)
        if not self.noisy:
            return state
        variability = Variability.of(Modes.of(params, self.layers), params)
        normals = torch.randn(self.layers + 1, generator=generator, **PLACEMENT.get().options)
        return _kicked(state, variability.modes, scatter(variability.covariance, normals))

    def diagnose(self, state: State, params: State, time: float) -> State:
        modes = Modes.of(params, self.layers)
        amplitudes = _amplitudes(modes, state)[..., None]
        forcing = self.forcing.at(params, np.array([time]))
        forcing = forcing + state["forcing_anomaly"][..., None] if self.noisy else forcing
        fields = {name: _field(name, modes, amplitudes, forcing) for name in self.diagnostics}
        return {name: as_tensor(field[..., 0]) for name, field in fields.items()}


def _field(name: str, modes: Modes, amplitudes: Tensor, forcing: Tensor) -> Tensor:
    if name == "tas":
        return amplitudes.sum(-2)
    if name == "rndt":
        return forcing + (modes.fluxes[..., None] * amplitudes).sum(-2)
    if name == "forcing":
        return forcing + torch.zeros_like(amplitudes[..., 0, :])
    return (ZETTAJOULES * modes.heats[..., None] * amplitudes).sum(-2)


def _amplitudes(modes: Modes, state: State) -> Tensor:
    return (modes.projection * state["temperature"][..., None, :]).sum(-1)


def _temperature(shapes: Tensor, amplitudes: Tensor) -> Tensor:
    return as_tensor((shapes * amplitudes[..., None, :]).sum(-1))


def _kicked(state: State, modes: Modes, kicks: Tensor) -> State:
    return {
        **state,
        "temperature": state["temperature"] + _temperature(modes.shapes, kicks[..., :-1]),
        "forcing_anomaly": state["forcing_anomaly"] + as_tensor(kicks[..., -1]),
    }


def _years(years: ArrayLike, start: float) -> Years:
    times = as_floats(years.cpu() if isinstance(years, Tensor) else years)
    if times.ndim != 1 or not len(times) or not (np.diff(times) > 0).all() or not times[0] >= start:
        raise ModelError(f"years must be a list that increases from start = {start:g} or later.")
    return times
