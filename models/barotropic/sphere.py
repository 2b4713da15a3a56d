"""Spherical harmonics on a Gaussian grid of the unit sphere."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, view_as_real

from mizzle.models.barotropic.products import by_order

_quadrature = functools.cache(np.polynomial.legendre.leggauss)


@dataclass(frozen=True)
class Harmonics:
    """Tables for a sphere. A pair of fields is joined along latitude, to share one transform."""

    # Over (order, degree, latitude).
    value: Tensor
    wind: Tensor
    strain: Tensor
    # Columns over latitude: its share of the area, and 1 then i for a pair's eastward derivative.
    area: Tensor
    turn: Tensor
    turned_area: Tensor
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
        return np.degrees(np.arcsin(_quadrature(self.rows)[0]))

    @property
    def longitudes(self) -> NDArray[np.float64]:
        return np.arange(2 * self.rows, dtype=np.float64) * (180 / self.rows) - 180

    def harmonics(self, like: Tensor) -> Harmonics:
        """The tables, in the dtype of `like` and on its device."""
        return _harmonics(self, like.dtype, like.device)

    def analyse(self, field: Tensor) -> Tensor:
        tables = self.harmonics(field)
        return self._project(field, tables.value, tables.area)

    def synthesise(self, spectrum: Tensor) -> Tensor:
        return self._on_grid(_waves(spectrum, self.harmonics(spectrum).value))

    def winds(self, streamfunction: Tensor) -> tuple[Tensor, Tensor]:
        """The eastward and northward wind on the grid, from a streamfunction's spectrum."""
        tables = self.harmonics(streamfunction)
        u, v = self._on_grid(_waves(streamfunction, tables.wind) * tables.turn).chunk(2, -2)
        return u, v

    def curl(self, u: Tensor, v: Tensor) -> Tensor:
        """The spectrum of a wind's vorticity."""
        tables = self.harmonics(u)
        return self._project(torch.cat([-u, v], -2), tables.wind, tables.turned_area)

    def self_advection(self, u: Tensor, v: Tensor) -> Tensor:
        """The spectrum of -(u, v) . grad(vorticity), for a wind without divergence.

        Integrating twice by parts puts both derivatives on the harmonics. That leaves two products
        of the wind, and saves taking the vorticity to the grid.
        """
        tables = self.harmonics(u)
        stress = torch.cat([u * v, torch.addcmul(v * v, u, u, value=-1)], -2)
        return self._project(stress, tables.strain, tables.turned_area)

    def _project(self, field: Tensor, table: Tensor, weights: Tensor) -> Tensor:
        waves = torch.fft.rfft(field, norm="forward")[..., : self.truncation + 1] * weights
        return by_order(view_as_real(waves).movedim(-3, -1), table.mT).mT.contiguous()

    def _on_grid(self, waves: Tensor) -> Tensor:
        field: Tensor = torch.fft.irfft(waves, 2 * self.rows, norm="forward")
        return field


def _waves(spectrum: Tensor, table: Tensor) -> Tensor:
    """The Fourier coefficients at each latitude."""
    return torch.complex(*by_order(spectrum.mT, table).unbind(-2)).mT


def times_i(spectrum: Tensor) -> Tensor:
    real, imaginary = spectrum.unbind(-1)
    return torch.stack([-imaginary, real], -1)


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def _harmonics(sphere: Sphere, dtype: torch.dtype, device: torch.device) -> Harmonics:
    sine, weights = _quadrature(sphere.rows)
    cosine = np.sqrt(1 - sine**2)
    value, north = _legendre(sphere.truncation, sine, cosine)
    order = np.arange(sphere.truncation + 1.0)[:, None, None]
    degree = order.swapaxes(0, 1)
    laplacian = -degree * (degree + 1) * (degree >= order)
    east, tangent = order * value / cosine, sine / cosine
    east_north = order * north / cosine + tangent * east
    # The second derivative northward, less that eastward.
    stretch = 2 * (order * east / cosine + tangent * north) + laplacian * value
    area, turn = weights[:, None] / 2, np.repeat([1, 1j], sphere.rows)[:, None]

    def placed(*parts: NDArray[Any]) -> Tensor:
        table = torch.from_numpy(np.concatenate(parts, -1))
        return table.to(device, dtype.to_complex() if table.is_complex() else dtype)

    return Harmonics(
        value=placed(value),
        wind=placed(np.negative(north, out=north), east),
        strain=placed(stretch, east_north),
        area=placed(area),
        turn=placed(turn),
        turned_area=placed(turn * np.tile(area, (2, 1))),
        order=placed(order),
        laplacian=placed(laplacian),
        inverse_laplacian=placed((laplacian < 0) / np.minimum(laplacian, -1)),
    )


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
    # High orders all but vanish near the poles, and denormal numbers are slow.
    value[np.abs(value) < 1e-18] = 0
    below = ((degree + 1) * link * np.roll(value, 1, axis=1))[:, :-1]
    above = degree[:, :-1] * (link * value)[:, 1:]
    return value[:, :-1], (below - above) / cosine
