"""What each pair of frames says, point by point, about the error of a wind field.

Both frames are carried to the middle of their interval. What is left between them, times their
slope, is the score of a further shift. Bands of wavelength are weighted as for a uniform wind, and
places by the size of their residual.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.models.advection.filters import slopes
from mizzle.models.advection.images import Level
from mizzle.models.advection.motion import Motion, fetch
from mizzle.models.advection.regression import Bands, Problem, Spectra, Sums, weighted

# The bands' weights come from at most this many intervals.
_SAMPLE = 6
# No place counts as having a residual of less than this share of the typical one.
_QUIETEST = 0.3
# Filtered slopes count in full only up to this many times the strength of the plain ones.
_LEAKAGE = 2.0
# The pixels over which a residual's size is averaged.
_NEIGHBOURHOOD = 5.0
# The independent values over which the frames' agreement is. With fewer, places where noise
# happens to agree would gain weight, and hold the wind to its first guess.
_VALUES_TO_AGREE = 300
# The standard errors by which the frames must agree: around a point, and over an interval.
_LOCAL_CHANCE, _INTERVAL_CHANCE = 2.0, 3.0


class Evidence(NamedTuple):
    """For a change of the wind, in m/s east and north, at each point of the lattice."""

    score: Tensor  # interval, point, 2
    information: Tensor  # interval, point, 2, 2
    # Whether each interval's frames have anything in common.
    related: Tensor
    # The log likelihood ratio of the sampled pairs as they are aligned, against unrelated frames.
    support: float


def measure(level: Level, motion: Motion) -> Evidence:
    bands = Bands(level.images, symmetric=True)
    lattice, count = motion.lattice, len(motion.durations)

    def aligned(index: int) -> tuple[Problem, Spectra]:
        problem = _problem(level, motion, index)
        return problem, bands.spectra(problem)

    sample = {index: aligned(index) for index in range(0, count, math.ceil(count / _SAMPLE))}
    sums = [bands.sums(spectra) for _, spectra in sample.values()]
    if not any(s.gram.any() for s in sums):
        sums = [bands.sums(aligned(index)[1]) for index in range(count)]
    total = Sums.total(sums)
    weights = bands.weights(total, len(sums))
    colour, density, support = _spectral_summary(bands, total, weights)

    down, across = (w.to(level.images) for w in lattice.pooling(level.factor))
    pooled = []
    for index in range(count):
        problem, spectra = sample.pop(index) if index in sample else aligned(index)
        residual, first, second = bands.whitened(spectra, weights)
        slope, noise = (first + second) / 2, (first - second) / 2
        fields = [*(slope * residual), *_products(slope), *_products(noise)]
        weight, unfiltered = problem.window.square(), (problem.first + problem.second).square()
        fields += [residual.square(), weight, weight * (unfiltered[0] + unfiltered[1])]
        pooled.append(torch.stack([down @ (field @ across.T) for field in fields]))
    score, gram, apart, squares, area, own = (
        torch.stack(pooled, 1).double().split([2, 3, 3, 1, 1, 1])
    )

    spacing = float(lattice.spacing.mean()) / level.factor
    passes = max(1, round(2 * (_NEIGHBOURHOOD / spacing) ** 2))
    variance = _smooth(squares, passes) / (_smooth(area, passes) + 0.1 * spacing**2)
    strength = gram[0] + gram[2]
    typical = (variance * strength).sum() / strength.sum()
    precision = (
        1 / (variance + _QUIETEST * typical + 1e-9 * strength.sum() / area.sum())
    ).nan_to_num(0.0, 0.0)
    # The filters leak slopes into clear sky and round the edges, where they show no motion.
    own, filtered = (_smooth(x, 2) / x.sum((-2, -1), keepdim=True) for x in (own, strength))
    precision = precision * (_LEAKAGE * own / filtered).nan_to_num(0.0).clamp(max=1)
    score, gram, agreed = precision * score, precision * gram, precision * (gram - apart)

    strength, shared = gram[0] + gram[2], agreed[0] + agreed[2]
    values = density * _effective_area(strength.flatten(1), area[0].flatten(1))
    related = (shared.sum((1, 2)) / strength.sum((1, 2))) * values.sqrt() > _INTERVAL_CHANCE
    each_pass = max(density * spacing**2 * 2 * math.pi * int(related.sum()), 1e-3)
    passes = max(passes, math.ceil(_VALUES_TO_AGREE / each_pass))
    common, whole = (_matrices(_smooth(x[:, related].sum(1), passes)) for x in (agreed, gram))
    gain = _signal_share(common, whole, _LOCAL_CHANCE / math.sqrt(each_pass * passes))
    # From pixels of this level to m/s, with the part of each slope that is only noise left out.
    to_wind = lattice.per_metre.flatten(2).permute(2, 1, 0) @ gain
    scale = (related * motion.durations / level.factor)[:, None, None]
    score = scale * torch.einsum("pcd,dtp->tpc", to_wind, score.flatten(2)) / colour
    information = torch.einsum("pcd,tpde,pfe->tpcf", to_wind, _matrices(gram), to_wind)
    information = scale[..., None] ** 2 * information / colour
    # Frames with nothing in common give no band any weight, and so zero over zero.
    return Evidence(
        score.nan_to_num(0.0), information.nan_to_num(0.0), related, len(sums) * support
    )


def _problem(level: Level, motion: Motion, index: int) -> Problem:
    (earlier, before), (later, after) = (
        fetch(
            level.images[i],
            level.known[i],
            motion.lattice,
            motion.displacement(index, share),
            level.factor,
        )
        for i, share in ((index, -0.5), (index + 1, 0.5))
    )
    return Problem(earlier - later, slopes(earlier), slopes(later), before * after)


def _spectral_summary(bands: Bands, total: Sums, weights: Tensor) -> tuple[float, float, float]:
    """What the spectra say of the weighted images.

    These are: the score's variance over what white residuals would give it; the independent values
    that a pixel is worth; and the support for a pair of frames' being related.
    """
    (signal, power), noise = total.traces(), total.noise
    sizes, pixels = bands.sizes.double(), bands.shape.numel()
    colour = weighted(power * noise, weights**2) / weighted(power, weights)
    colour = colour / (weighted(noise * sizes, weights) / pixels)
    density = weighted(power, weights) ** 2 / weighted(power**2 / sizes, weights**2) / pixels
    correlation = (signal / (2 * power - signal)).nan_to_num(0.0).clamp(0, 0.999)
    support = -0.5 * (sizes * torch.log1p(-(correlation**2))).sum()
    return float(colour.nan_to_num(1.0)), float(density.nan_to_num(0.0)), float(support)


def _products(pair: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return pair[0].square(), pair[0] * pair[1], pair[1].square()


def _matrices(products: Tensor) -> Tensor:
    """From the three `_products` (first axis) on the lattice, to (..., point, 2, 2)."""
    return torch.unflatten(products[[0, 1, 1, 2]].flatten(-2).movedim(0, -1), -1, (2, 2))


def _smooth(fields: Tensor, passes: int) -> Tensor:
    identities = (torch.eye(n, dtype=fields.dtype, device=fields.device) for n in fields.shape[-2:])
    down, across = (torch.linalg.matrix_power(_binomial(eye), passes) for eye in identities)
    smooth: Tensor = down @ fields @ across
    return smooth


def _binomial(identity: Tensor) -> Tensor:
    return identity + torch.diff(identity, 2, 0, identity[:1], identity[-1:]) / 4


def _effective_area(strength: Tensor, area: Tensor) -> Tensor:
    """The pixels over which the strength is spread."""
    return strength.sum(1) ** 2 / (strength**2 / area.clamp(min=1)).sum(1)


def _signal_share(agreed: Tensor, gram: Tensor, chance: float) -> Tensor:
    """The share of the slopes that both frames have, along each direction; none if it is chance.

    Along a stripe, or in clear sky, the slopes are only noise, and would seem to confirm any wind.
    """
    size = gram.diagonal(0, 1, 2).sum(1)
    ridge = (1e-3 * size + 1e-9 * size.mean() + 1e-300)[:, None, None] * torch.eye(
        2, dtype=gram.dtype, device=gram.device
    )
    root = torch.linalg.cholesky_ex(gram + ridge).L
    inverse = torch.linalg.inv_ex(root).inverse
    shares, directions = torch.linalg.eigh((inverse @ agreed @ inverse.mT).nan_to_num(0.0))
    shares = shares.clamp(0, 1) * (shares / chance - 1).clamp(0, 1)
    gain: Tensor = root @ (directions * shares[:, None]) @ directions.mT @ inverse
    return gain
