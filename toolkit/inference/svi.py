"""Stochastic variational inference: natural-gradient ascent of the ELBO, with no rate to tune."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import xarray as xr
from pydantic import Field
from torch import Tensor

from mizzle.errors import ModelError, SettingsError
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.inference.diagnostics import pareto_k
from mizzle.inference.engine import Method, Outcome
from mizzle.inference.guides import Estimate, GaussianGuide, Guide, Params, WrittenGuide
from mizzle.inference.search import check_model, find_start
from mizzle.program.density import Density

MAX_PARETO_K = 0.7
MAX_FULL_RANK_SIZE = 2048
_FULL_RANK_BY_DEFAULT = 100
_FIRST_WINDOW = 15
# Gradients are cut off at this many natural units.
_CLIP = 2.0
_MOMENTUM = 0.5
_TOLERATED_FAILURES = 0.01


@dataclass(frozen=True)
class _Window:
    """Running sums over a stretch of steps. The fit is the mean of the last window's iterates."""

    length: int
    steps: int = 0
    position: Tensor | float = 0.0
    gradient: Tensor | float = 0.0
    squares: Tensor | float = 0.0

    def add(self, position: Tensor, gradient: Tensor) -> "_Window":
        sums = (position + self.position, gradient + self.gradient, gradient**2 + self.squares)
        return _Window(self.length, self.steps + 1, *sums)


@dataclass(frozen=True)
class _Ascent:
    learned: Tensor
    params: Tensor
    # The change in each of the model's params that costs about half a unit of log density.
    param_units: Tensor
    rate: float
    window: _Window
    velocity: Tensor
    # Grows while a gradient stays at the clip, so that a start far from the answer is soon left.
    gain: Tensor
    losses: tuple[float, ...] = ()
    converged: bool = False
    done: bool = False

    @property
    def status(self) -> Status:
        return Status("svi", None, f"step {len(self.losses)}, loss {self.losses[-1]:.6g}")


class SVI(Method):
    """Fit `guide` by maximising the ELBO, then take `draws` draws from it.

    The guide is a function, or a Gaussian in the unbounded coordinates: "mean_field", "full_rank",
    or "auto" for full rank up to 100 unknowns. The fit stops when both its drift and its noise are
    under `tolerance` of the guide's own width.
    """

    name: ClassVar[str] = "svi"

    guide: Literal["auto", "mean_field", "full_rank"] | Callable[[], Any] = "auto"
    particles: int = Field(128, ge=2, le=2**20)
    draws: int = Field(4000, ge=100)
    tolerance: float = Field(0.01, gt=0)
    max_steps: int = Field(5000, ge=1)

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        program, params = density.program, Params(density.program)
        program.require_room(program.names("latent", "deterministic"), self.draws)
        guide, rate, problems = self._guide(density, params, key, progress)
        ones = torch.ones_like(torch.cat([guide.initial, params.initial]))
        units = 0.1 * torch.where(params.initial == 0, 1.0, params.initial.abs())
        state = _Ascent(
            guide.initial, params.initial, units, rate, _Window(_FIRST_WINDOW), 0 * ones, ones
        )
        state = drive(partial(self._step, guide), state, key.child("ascent"), progress)
        if not state.converged:
            problems.append(
                f"The guide was still moving after {self.max_steps} steps. Raise `max_steps` or "
                "`particles`."
            )
        outcome = self._draw(guide, state, key, problems)
        loss = xr.Dataset({"loss": ("step", np.array(state.losses))})
        outcome.groups = {"guide": guide.report(state.learned), "optimisation": loss}
        if len(params.initial):
            outcome.groups["parameters"] = params.report(state.params)
        return outcome

    def _guide(
        self, density: Density, params: Params, key: Key, progress: Progress
    ) -> tuple[Guide, float, list[str]]:
        if callable(self.guide):
            written = WrittenGuide(density, params, self.guide, key)
            check_model(density, key.child("start"))
            return written, 0.5, []
        size = density.size
        full_rank = self.guide == "full_rank" or (
            self.guide == "auto" and size <= _FULL_RANK_BY_DEFAULT
        )
        if full_rank and size > MAX_FULL_RANK_SIZE:
            raise SettingsError(
                f"A full-rank guide takes at most {MAX_FULL_RANK_SIZE:,} unknowns, and the model "
                f"has {size:,}. Use guide='mean_field'."
            )
        start = find_start(density, key.child("start"), progress)
        problems = []
        if len(start.peaks) > 1:
            problems.append(
                f"The search found {len(start.peaks)} peaks, and the guide covers one. "
                "Use method='smc'."
            )
        # A factor with more rows than there are particles is estimated too roughly for long steps.
        rate = min(0.5, self.particles / (4 * size)) if full_rank else 0.5
        return GaussianGuide(density, params, start, full_rank=full_rank), rate, problems

    def _step(self, guide: Guide, state: _Ascent, key: Key) -> _Ascent:
        def estimate_at(params: Tensor) -> Estimate:
            return guide.estimate(
                state.learned, params, self.particles, key.generator(params.device)
            )

        estimate = estimate_at(state.params)
        valid = estimate.elbo.isfinite()
        if not valid.any():
            raise ModelError(
                f"At step {len(state.losses)} the model or its gradient failed for every draw of "
                "the guide. Start the guide where the model works, with the same support."
            )
        units = (
            _refine_units(state, estimate, estimate_at, key)
            if len(state.params)
            else state.param_units
        )
        gradient = torch.cat([estimate.gradient, estimate.model_gradient * units])

        onward = gradient * state.velocity > 0
        pressing = gradient.abs() > _CLIP
        gain = torch.where(pressing, state.gain * torch.where(onward, 1.3, 0.3), 1.0).clamp(min=1)
        carried = torch.where(onward | (state.gain == 1), state.velocity, 0.0)
        velocity = _MOMENTUM * carried + (1 - _MOMENTUM) * gradient.clamp(-_CLIP, _CLIP)
        own, shared = (state.rate * gain * velocity).split([len(state.learned), len(state.params)])
        state = replace(
            state,
            learned=estimate.move(own),
            params=state.params + units * shared,
            param_units=units,
            window=state.window.add(torch.cat([state.learned, state.params]), gradient),
            velocity=velocity,
            gain=gain,
            losses=(*state.losses, -float(estimate.elbo[valid].mean())),
        )
        if state.window.steps == state.window.length or len(state.losses) == self.max_steps:
            return self._close_window(state)
        return state

    def _close_window(self, state: _Ascent) -> _Ascent:
        window = state.window
        position, drift, squares = (
            torch.as_tensor(part) / window.steps
            for part in (window.position, window.gradient, window.squares)
        )
        jitter = (squares - drift.square()).clamp(min=0).sqrt()
        noise = jitter / math.sqrt(window.steps)
        drifting = bool((drift.abs() > self.tolerance + 2 * noise).any())
        # Large jitter biases the mean of the iterates, so the rate must fall until it is small.
        calm = float(jitter.max()) * state.rate < 0.15
        converged = not drifting and calm and float(noise.square().mean().sqrt()) < self.tolerance
        converged = (
            converged and float(noise.max()) < 3 * self.tolerance and window.steps >= _FIRST_WINDOW
        )
        if converged or len(state.losses) == self.max_steps:
            learned, params = position.split([len(state.learned), len(state.params)])
            return replace(state, learned=learned, params=params, converged=converged, done=True)
        settling = len(state.losses) > 2 * _FIRST_WINDOW
        rate = state.rate / 2 if settling and not calm and not drifting else state.rate
        length = (
            window.length if not settling else math.ceil(window.length * (1.2 if drifting else 2))
        )
        return replace(state, rate=rate, window=_Window(length))

    def _draw(self, guide: Guide, state: _Ascent, key: Key, problems: list[str]) -> Outcome:
        def draw(count: int, label: str) -> tuple[Any, Tensor]:
            generator = key.child(label).generator(state.learned.device)
            return guide.draw(state.learned, state.params, count, generator)

        values, log_weights = draw(self.draws, "draws")
        share = float(log_weights.isfinite().double().mean())
        if share < 0.1:
            raise ModelError(
                "The model fails for most draws of the fitted guide. Use method='smc'."
            )
        if share < 1:
            values, log_weights = draw(math.ceil(1.2 * self.draws / share) + 100, "more draws")
            kept = torch.nonzero(log_weights.isfinite())[: self.draws, 0]
            values, log_weights = {k: v[kept] for k, v in values.items()}, log_weights[kept]
        if share < 1 - _TOLERATED_FAILURES:
            problems.append(
                f"The model fails for {1 - share:.0%} of the guide's draws, which biases the fit. "
                "Give the guide the posterior's support, or use method='smc'."
            )
        shape = pareto_k(log_weights)
        if shape > MAX_PARETO_K:
            problems.append(
                f"Pareto k is {shape:.2f}, above {MAX_PARETO_K}: the guide misses part of the "
                "posterior, and its intervals are probably too narrow. Use method='hmc' or 'smc'."
            )
        diagnostics = {
            "pareto_k": shape,
            "elbo": float(log_weights.mean()),
            "steps": len(state.losses),
        }
        stats = {"log_weight": log_weights}
        return Outcome(values, (1, len(log_weights)), stats, diagnostics, problems)


def _refine_units(
    state: _Ascent, estimate: Estimate, estimate_at: Callable[[Tensor], Estimate], key: Key
) -> Tensor:
    """Move each unit of the model's params towards the inverse root of the ELBO's curvature."""
    units, nudge = state.param_units, 0.01
    generator = key.child("units").generator(units.device)
    signs = torch.randn(
        len(units), generator=generator, dtype=units.dtype, device=units.device
    ).sign()
    nudged = estimate_at(state.params + nudge * units * signs)
    curvature = ((nudged.model_gradient - estimate.model_gradient) * units / nudge).abs()
    return (units * curvature.clamp(0.2, 100.0) ** -0.3).clamp(
        max=torch.finfo(units.dtype).max ** 0.25
    )
