"""Spherical harmonics on a Gaussian grid of the unit sphere."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, view_as_real


@dataclass(frozen=True)
class Harmonics:
    """Tables over (order, degree, latitude). Those named `east` still lack a factor of i."""

    value: Tensor
    north: Tensor
    east: Tensor
    east_north: Tensor
    stretch: Tensor
    # Each latitude's share of the area, as a column.
    area: Tensor
    # Over (order, degree, 1), like a spectrum.
    order: Tensor
    laplacian: Tensor
    inverse_laplacian: Tensor


@dataclass(frozen=True)
class Sphere:
    """A triangular `truncation`, on `rows` latitudes from the south and twice as many longitudes.

    A spectrum has the axes (order, degree, real and imaginary part). Each harmonic has a mean
    square of one.
    """

    truncation: int
    rows: int

    @classmethod
    def unaliased(cls, truncation: int) -> "Sphere":
        """On the smallest quick grid that holds a product of two fields exactly."""
        from scipy.fft import next_fast_len

        return cls(truncation, 2 * next_fast_len(-(-(3 * truncation + 1) // 4), real=True))

    @property
    def latitudes(self) -> NDArray[np.float64]:
        return np.degrees(np.arcsin(np.polynomial.legendre.leggauss(self.rows)[0]))

    @property
    def longitudes(self) -> NDArray[np.float64]:
        return np.arange(2 * self.rows, dtype=np.float64) * (180 / self.rows)

    def harmonics(self, like: Tensor) -> Harmonics:
        """The tables, in the dtype of `like` and on its device."""
        return _harmonics(self, like.dtype, like.device)

    def analyse(self, field: Tensor) -> Tensor:
        return self._project(field, self.harmonics(field).value)

    def synthesise(self, spectrum: Tensor) -> Tensor:
        return self._sum(spectrum, self.harmonics(spectrum).value)

    def winds(self, streamfunction: Tensor) -> tuple[Tensor, Tensor]:
        """The eastward and northward wind on the grid, from a streamfunction's spectrum."""
        tables = self.harmonics(streamfunction)
        u = self._sum(-streamfunction, tables.north)
        return u, self._sum(times_i(streamfunction), tables.east)

    def curl(self, u: Tensor, v: Tensor) -> Tensor:
        """The spectrum of a wind's vorticity."""
        tables = self.harmonics(u)
        return self._project(u, tables.north) + times_i(self._project(v, tables.east))

    def self_advection(self, u: Tensor, v: Tensor) -> Tensor:
        """The spectrum of -(u, v) . grad(vorticity), for a wind without divergence.

        Integrating twice by parts puts both derivatives on the harmonics. That leaves two products
        of the wind, and saves taking the vorticity to the grid.
        """
        tables = self.harmonics(u)
        shear = self._project(torch.addcmul(v * v, u, u, value=-1), tables.east_north)
        return times_i(shear) - self._project(u * v, tables.stretch)

    def _project(self, field: Tensor, table: Tensor) -> Tensor:
        waves = torch.fft.rfft(field * self.harmonics(field).area, norm="forward")
        kept = view_as_real(waves)[..., : self.truncation + 1, :]
        return torch.einsum("...jmc,mnj->...mnc", kept, table)

    def _sum(self, spectrum: Tensor, table: Tensor) -> Tensor:
        waves = torch.einsum("...mnc,mnj->...jmc", spectrum, table)
        field: Tensor = torch.fft.irfft(
            torch.complex(*waves.unbind(-1)), 2 * self.rows, norm="forward"
        )
        return field


def times_i(spectrum: Tensor) -> Tensor:
    real, imaginary = spectrum.unbind(-1)
    return torch.stack([-imaginary, real], -1)


@functools.lru_cache(maxsize=4)
def _harmonics(sphere: Sphere, dtype: torch.dtype, device: torch.device) -> Harmonics:
    sine, weights = np.polynomial.legendre.leggauss(sphere.rows)
    cosine = np.sqrt(1 - sine**2)
    value, north = _legendre(sphere.truncation, sine, cosine)
    order = np.arange(sphere.truncation + 1.0)[:, None, None]
    degree = order.swapaxes(0, 1)
    laplacian = -degree * (degree + 1) * (degree >= order)
    east, tangent = order * value / cosine, sine / cosine
    tables = {
        "value": value,
        "north": north,
        "east": east,
        "east_north": order * north / cosine + tangent * east,
        # The second derivative eastward, less that northward.
        "stretch": -2 * (order * east / cosine + tangent * north) - laplacian * value,
        "area": weights[:, None] / 2,
        "order": order,
        "laplacian": laplacian,
        "inverse_laplacian": (laplacian < 0) / np.minimum(laplacian, -1),
    }
    # High orders all but vanish near the poles, and denormal numbers are slow.
    flushed = {name: np.where(np.abs(table) < 1e-18, 0.0, table) for name, table in tables.items()}
    return Harmonics(**{k: torch.from_numpy(v).to(device, dtype) for k, v in flushed.items()})


def _legendre(
    truncation: int, sine: NDArray[np.float64], cosine: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Associated Legendre functions over (order, degree, latitude), and their northward slopes."""
    order = np.arange(truncation + 1.0)[:, None, None]
    degree = np.arange(truncation + 2.0)[None, :, None]
    link = np.sqrt((degree**2 - order**2).clip(min=0) / np.abs(4 * degree**2 - 1))
    value = np.zeros((truncation + 1, truncation + 2, len(sine)))
    value[0, 0] = 1
    for n in range(1, truncation + 2):
        # At n = 1 the index -1 meets a link of zero.
        value[:n, n] = (sine * value[:n, n - 1] - link[:n, n - 1] * value[:n, n - 2]) / link[:n, n]
        if n <= truncation:
            value[n, n] = np.sqrt(1 + 0.5 / n) * cosine * value[n - 1, n - 1]
    below = ((degree + 1) * link * np.roll(value, 1, axis=1))[:, :-1]
    above = degree[:, :-1] * (link * value)[:, 1:]
    return value[:, :-1], (below - above) / cosine
