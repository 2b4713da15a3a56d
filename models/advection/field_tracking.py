"""Fitting a wind field to a sequence of frames, from coarse copies of them to fine."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mizzle.models.advection.change import with_change
from mizzle.models.advection.field_fit import (
    LENGTHS,
    Intervals,
    Modes,
    Quadratic,
    posterior_mean,
    prior_covariance,
)
from mizzle.models.advection.first_look import first_look, nothing_to_follow, report_lost
from mizzle.models.advection.frames import Frames
from mizzle.models.advection.images import Level, coarsened
from mizzle.models.advection.lattice import Lattice, Nodes
from mizzle.models.advection.local_shifts import Evidence, measure
from mizzle.models.advection.motion import Motion
from mizzle.models.advection.series import SHIFT_FLOOR, Series, Tracks

_MOST_PIXELS, _COARSEST_SIDE = 600**2, 24
_MAX_SWEEPS = 8
# A level is done when the field moves by less than this many of its pixels.
_SETTLED = 0.1
# The uniform part of an interval is thought unlikely to move further in a sweep, in pixels.
_WIDEST_STEP = 2.0
# How far matching two frames may be wrong at a node in every interval alike, in pixels.
_NODE_FLOOR = 0.02
# Where no one shift stands out, the support that a field needs. Unrelated frames reach about 10.
_LEAST_SUPPORT = 30.0


class FieldTracks(NamedTuple):
    nodes: Nodes
    # The field's departure from its mean, which is weighted to where the frames show motion.
    shape: Modes
    # That mean in each interval, with growth and diffusivity.
    tracks: Tracks


class _Fitter(NamedTuple):
    # Between the nodes, as shares of the frame's length.
    distances: Tensor
    # Metres to a pixel.
    pixel: float
    variability: float

    def intervals(self, evidence: Evidence, motion: Motion, widest: float) -> Intervals:
        return Intervals(evidence, motion.basis, widest * self.pixel / motion.durations)

    def sweep(self, level: Level, motion: Motion, evidence: Evidence) -> tuple[Motion, float]:
        """One Gauss-Newton step, and its typical size in the level's pixels."""
        intervals = self.intervals(evidence, motion, _WIDEST_STEP * level.factor)
        likelihood = _about_zero(intervals.quickly(), motion)
        covariance = prior_covariance(likelihood, self.distances, LENGTHS[2:3], self.variability)
        change = posterior_mean(likelihood, covariance) - motion.field.flatten()
        uniform = intervals.uniform_change(change)
        at_points = (change.view(2, -1) @ motion.basis.T).T + uniform[:, None]
        weights = evidence.information.diagonal(0, 2, 3)
        travel = at_points * motion.durations[:, None, None] / (self.pixel * level.factor)
        size = float(((weights * travel.square()).sum() / weights.sum()).sqrt())
        field = motion.field + change.view(2, -1)
        return replace(motion, field=field, uniform=motion.uniform + uniform), size

    def refine(self, level: Level, motion: Motion) -> tuple[Motion, Motion, Evidence]:
        """The motion once it has settled; and the one before, with the evidence about that."""
        for _ in range(_MAX_SWEEPS):
            before, evidence = motion, measure(level, motion)
            if not evidence.information.any():
                break
            motion, size = self.sweep(level, before, evidence)
            if size < _SETTLED:
                break
        return motion, before, evidence


def _about_zero(likelihood: Quadratic, motion: Motion) -> Quadratic:
    score, information = likelihood
    return Quadratic(score + information @ motion.field.flatten(), information)


def track_field(frames: Frames, count: int, variability: float) -> FieldTracks:
    start = first_look(frames, _MOST_PIXELS)
    levels = coarsened(start.levels, _COARSEST_SIDE)
    lattice = Lattice(frames.images[0])
    nodes = lattice.nodes(count)
    basis = lattice.basis(nodes)
    fitter = _Fitter(lattice.distances(nodes) / lattice.extent, frames.pixel, variability)

    winds = (frames.to_wind @ start.match.shifts[..., None])[..., 0]
    winds = torch.where(winds.isnan(), winds.nanmedian(0).values, winds).nan_to_num(0.0)
    motion = Motion(lattice, basis, frames.durations, basis.new_zeros(2, basis.shape[1]), winds)
    # In a vortex, the one shift that fits best may fit only one side of it.
    starts = (motion, replace(motion, uniform=torch.zeros_like(winds)))
    motion = max((fitter.refine(levels[-1], s) for s in starts), key=lambda r: r[2].support)[0]
    for level in reversed(levels[:-1] or levels):
        motion, before, evidence = fitter.refine(level, motion)
    if not evidence.information.any() or not (
        start.match.found or evidence.support > _LEAST_SUPPORT
    ):
        raise nothing_to_follow(frames)
    report_lost(int((~evidence.related).sum()), frames)

    shape, wind, motion = _conclude(fitter, before, evidence, levels[0].factor)
    return FieldTracks(nodes, shape, with_change(wind, frames, start.uncompressed(), motion.carry))


def _conclude(
    fitter: _Fitter, motion: Motion, evidence: Evidence, factor: int
) -> tuple[Modes, Series, Motion]:
    """The last step from `motion`, with honest errors."""
    speed = fitter.pixel * factor / motion.durations
    intervals = fitter.intervals(evidence, motion, max(motion.lattice.shape))
    likelihood, dispersion = intervals.with_scatter(fitter.distances, fitter.variability)
    score, information = _about_zero(likelihood, motion)
    identity = torch.eye(len(score), dtype=score.dtype, device=score.device)
    blur = torch.linalg.inv(identity + (_NODE_FLOOR * speed.median()) ** 2 * information)
    likelihood = Quadratic(blur @ score, blur @ information)
    modes = Modes.of(
        likelihood, prior_covariance(likelihood, fitter.distances, LENGTHS, fitter.variability)
    )

    weights = evidence.information.diagonal(0, 2, 3).sum((0, 2)) @ motion.basis
    patterns = modes.patterns.unflatten(0, (2, -1))
    patterns = patterns - (weights / weights.sum())[None] @ patterns
    modes = modes._replace(patterns=patterns.flatten(0, 1))
    uniform = motion.uniform + intervals.uniform_change(modes.mean - motion.field.flatten())

    # An error in the shape shifts each interval's uniform part as far as its cloud lies off centre.
    shared = (intervals.response @ modes.root).movedim(1, 0)
    floors = SHIFT_FLOOR * speed
    own = dispersion * intervals.errors.diagonal(0, 1, 2).T + floors.square()
    covariance = shared @ shared.mT + torch.diag_embed(own) + floors[:, None] * floors
    estimates = torch.where(evidence.related, uniform.T, math.nan)
    final = replace(motion, field=modes.mean.view(2, -1), uniform=uniform)
    return modes, Series(estimates, covariance), final
