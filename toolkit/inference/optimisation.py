"""The posterior's highest point, and the Gaussian that matches its curvature there."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mizzle.dist.continuous import HALF_LOG_2PI
from mizzle.errors import SettingsError
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress
from mizzle.execution.random import Key
from mizzle.inference.approximation import approximate_draws, gaussian_draws, probed
from mizzle.inference.engine import Method, Outcome
from mizzle.inference.lbfgs import Descent, descend
from mizzle.inference.newton import resolution
from mizzle.inference.search import MAX_NEWTON_SIZE, Peak, best_draws, climb, missed_peaks, weighty
from mizzle.program.density import Density

MAX_LAPLACE_SIZE = 4096


class _Optimising(Method):
    needs_gradient: ClassVar[bool] = True

    # The most Newton steps. Past 512 unknowns, L-BFGS may take 50 times as many.
    max_steps: int = Field(default=200, ge=1)

    def peaks(self, density: Density, key: Key, progress: Progress) -> list[Peak]:
        if density.size > MAX_NEWTON_SIZE:
            return _newton(density, self.quasi_newton(density, key, progress).points, key, progress)
        return _newton(density, best_draws(density, key), key, progress, self.max_steps)

    def quasi_newton(self, density: Density, key: Key, progress: Progress) -> Descent:
        """For more unknowns than Hessians can serve. It goes on until the digits run out.

        Unknowns of very unequal widths slow it or stall it, so it then starts again in their units.
        """

        def search(start: Tensor, units: Tensor, steps: int) -> Descent:
            def cost(moves: Tensor) -> tuple[Tensor, Tensor]:
                log_density, gradient = density.gradient(start + units * moves)
                return -log_density[:, None], -gradient * units

            state = Descent.begin(cost, torch.zeros_like(start), 0.0, steps)
            state = drive(lambda now, _: descend(cost, now), state, key, progress)
            return replace(state, points=start + units * state.points, slopes=state.slopes / units)

        start = best_draws(density, key)[:1]
        found = search(start, torch.ones_like(start), 5 * self.max_steps)
        if found.arrived and _is_level(found):
            return found
        return search(found.points, _widths(density, found.points, key), 45 * self.max_steps)

    def unfinished(self) -> str:
        return (
            f"The search was still climbing after `max_steps` = {self.max_steps}. The density may "
            "have no highest point, as when a scale can shrink to zero; use method='hmc' then."
        )


def _newton(
    density: Density, starts: Tensor, key: Key, progress: Progress, steps: int = 5
) -> list[Peak]:
    return climb(density, starts, key, progress, torch.finfo(starts.dtype).eps ** 0.6, steps)


def _is_level(found: Descent) -> bool:
    """Whether the slope would leave little to gain even if only the prior curved the density."""
    return bool(found.slopes.square().sum() < 0.01)


def _widths(density: Density, point: Tensor, key: Key) -> Tensor:
    """Roughly, along each coordinate, from how its slope answers a few random nudges."""
    generator = key.child("widths").generator(point.device)
    noise = torch.randn(16, density.size, generator=generator, **density.placement.options)
    step = resolution(density, point).max().clamp(min=torch.finfo(point.dtype).eps ** 0.45)
    log_density, slopes = density.uncounted().gradient(torch.cat([point, point + step * noise]))
    changes = (slopes[1:] - slopes[0])[log_density[1:].isfinite()] / step
    return changes.square().mean(0).nan_to_num(1.0).clamp(min=1.0) ** -0.25


class MAP(_Optimising):
    """The values of highest posterior density: a point estimate, with no uncertainty.

    With flat priors it is the maximum of the likelihood.
    """

    name: ClassVar[str] = "map"
    point_estimate: ClassVar[bool] = True

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        density = density.in_own_units()
        if density.size > MAX_NEWTON_SIZE:
            found = self.quasi_newton(density, key, progress)
            point, reached = found.points[0], found.arrived
            # A search this long has cost a Hessian already, and may have stalled in a thin valley.
            if density.size < min(found.steps, MAX_LAPLACE_SIZE) and not _is_level(found):
                peak = _newton(density, found.points, key, progress)[0]
                promised = (density.gradient(peak.point[None])[1] @ peak.factor).square().sum() / 2
                point, reached = peak.point, peak.reached and bool(promised < 1)
        else:
            peak = max(self.peaks(density, key, progress), key=lambda peak: peak.log_density)
            point, reached = peak.point, peak.reached
        log_density, gradient = density.gradient(point[None])
        # A density that grows without end stops the search only when the numbers run out.
        problems = [self.unfinished()] if not reached or _ran_away(density, point, gradient) else []
        return Outcome(
            density.values(point[None], key),
            (1, 1),
            {"lp": log_density},
            {"log_density": float(log_density)},
            problems,
        )


def _ran_away(density: Density, point: Tensor, gradient: Tensor) -> bool:
    """Whether a bounded site has been driven to within rounding of its bound, still climbing."""
    free = density.free(point)
    far = free.abs().minimum(point.abs() * density.spread) > 12
    return bool((~free.isfinite() | (far & ((gradient / density.spread).abs() > 0.1))).any())


class Laplace(_Optimising):
    """A Gaussian at the peak, in the unbounded coordinates. It says so where that will not do."""

    name: ClassVar[str] = "laplace"

    # Draws in the result.
    draws: int = Field(default=4000, ge=100)

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        if density.size > MAX_LAPLACE_SIZE:
            raise SettingsError(
                f"Laplace takes at most {MAX_LAPLACE_SIZE:,} unknowns, and the model has "
                f"{density.size:,}. Use method='svi'."
            )
        density.require_room(self.draws)
        peak, *others = weighty(self.peaks(density, key, progress))
        draw = partial(gaussian_draws, density, peak.gaussian)
        outcome = approximate_draws(density, draw, self.draws, key)
        if density.proper:
            outcome.diagnostics["log_evidence"] = peak.log_mass + density.size * HALF_LOG_2PI
        outcome.problems += [] if peak.reached else [self.unfinished()]
        outcome.problems += missed_peaks(len(others))
        outcome.problems += probed(density, outcome, key)
        return outcome
