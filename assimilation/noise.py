"""Random fields, for initial spread, model error and a static background covariance."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mizzle.assimilation.geometry import Length, Space
from mizzle.assimilation.system import System
from mizzle.dynamics.base import Dynamics
from mizzle.errors import SettingsError, listing
from mizzle.execution.tensors import PLACEMENT
from mizzle.settings import Settings

# The kernel is cut off at this many of its deviations.
_REACH = 4


class Noise(Settings):
    """Normal noise with a `deviation` for every variable, or for each that is named.

    Its correlation is exp(-r^2 / (2 `length`^2)) along each horizontal axis. That too may go by
    name. Without one, points are independent.
    """

    deviation: float | dict[str, float]
    length: Length | dict[str, Length] | None = None


Uncertainty: TypeAlias = Noise | float | Mapping[str, float]


class Colouring:
    """The linear map from independent standard normals to fields of `noise`."""

    def __init__(self, system: System, noise: Uncertainty, what: str) -> None:
        dynamics = system.dynamics
        if not isinstance(noise, Noise):
            named = isinstance(noise, Mapping)
            noise = Noise(deviation=dict(noise) if named else noise)  # type: ignore[arg-type]
        deviations = noise.deviation
        if not isinstance(deviations, dict):
            if len({variable.units for variable in dynamics.variables.values()}) > 1:
                raise SettingsError(
                    f"{listing(dynamics.variables)} differ in their units, so {what} must give "
                    "each its own value, by name."
                )
            deviations = dict.fromkeys(dynamics.variables, deviations)
        dynamics.check_names(deviations, dynamics.variables, "variable")
        if not all(0 <= value < math.inf for value in deviations.values()):
            raise SettingsError(f"{what} is a deviation, so it cannot be {noise.deviation}.")
        self.system, self.deviations = system, deviations
        named = isinstance(noise.length, dict)
        lengths: Any = noise.length if named else dict.fromkeys(deviations, noise.length)
        dynamics.check_names(lengths, deviations, "noisy variable")
        self.smoothers = {
            name: _smoothers(dynamics, name, lengths.get(name)) for name in deviations
        }
        self.shapes = {name: list(system.shapes[name]) for name in deviations}
        for name, smoothers in self.smoothers.items():
            for smoother in smoothers:
                self.shapes[name][smoother.axis - 1] = smoother.padded
        self.size = sum(map(math.prod, self.shapes.values()))

    def __call__(self, normals: Tensor) -> Tensor:
        """A row of the state for each row of `size` numbers."""
        count, parts = len(normals), normals.split([*map(math.prod, self.shapes.values())], 1)
        fields = dict.fromkeys(self.system.carried, normals.new_zeros(()))
        for (name, shape), part in zip(self.shapes.items(), parts, strict=True):
            field = part.reshape(count, *shape)
            for smooth in self.smoothers[name]:
                field = smooth(field)
            fields[name] = self.deviations[name] * field
        return self.system.pack(fields, self.system.carried, count)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        return self(standard_normals((count, self.size), generator))


def standard_normals(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    # Single precision is ample for noise, and four times as fast to draw.
    draws = torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device)
    return draws.to(PLACEMENT.get().dtype)


def _smoothers(dynamics: Dynamics, name: str, length: Length | None) -> list["_Smoother"]:
    if length is None:
        return []
    space, grid = Space(dynamics, length), dynamics.grid
    return [
        _Smoother(axis, grid.sizes[dim], steps, dim in grid.periodic)
        for axis, dim in enumerate(dynamics.variables[name].dims, 1)
        if (steps := space.half_width_in_steps(dim))
    ]


class _Smoother:
    """A Gaussian kernel along one axis, which keeps the variance of white noise."""

    def __init__(self, axis: int, size: int, length: float, wraps: bool) -> None:
        self.axis, self.size = axis, size
        self.padded = size if wraps else size + math.ceil(_REACH * min(length, 4 * size))
        offsets = torch.arange(self.padded, **PLACEMENT.get().options)
        kernel = torch.exp(-(torch.minimum(offsets, self.padded - offsets) / length).square())
        self.spectrum = torch.fft.rfft(kernel / kernel.norm()).real

    def __call__(self, field: Tensor) -> Tensor:
        spectra = torch.fft.rfft(field.movedim(self.axis, -1)) * self.spectrum
        smooth: Tensor = torch.fft.irfft(spectra, self.padded)[..., : self.size]
        return smooth.movedim(-1, self.axis)
