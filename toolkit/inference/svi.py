"""Stochastic variational inference: natural-gradient ascent of the ELBO, with no rate to tune."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import xarray as xr
from pydantic import Field, PositiveInt
from torch import Tensor

from mizzle.errors import ModelError, SettingsError
from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.inference.approximation import approximate_draws, fits_well, probed, reweighted
from mizzle.inference.engine import Method, Outcome
from mizzle.inference.guides import Estimate, GaussianGuide, Guide, Params
from mizzle.inference.search import best_draws, find_start, missed_peaks
from mizzle.inference.written_guide import WrittenGuide
from mizzle.program.density import Density
from mizzle.program.minibatch import Minibatches

MAX_FULL_RANK_SIZE = 2048
_FULL_RANK_BY_DEFAULT = 100
_FIRST_WINDOW = 15
# Gradients are cut off at this many natural units.
_CLIP = 2.0
_MOMENTUM = 0.5
# Draws that are scored on all the data, where a minibatch casts doubt on the fit.
_CONFIRMING_DRAWS = 1000


@dataclass(frozen=True)
class _Window:
    """Running sums over a stretch of steps. The fit is the mean of the last window's iterates."""

    length: int
    steps: int = 0
    # The position, the gradient and its square.
    sums: Tensor | None = None

    def add(self, position: Tensor, gradient: Tensor) -> "_Window":
        terms = torch.stack([position, gradient, gradient**2])
        return _Window(
            self.length, self.steps + 1, terms if self.sums is None else self.sums + terms
        )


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
    # Where the last step began, and the lowest median ELBO that would not count as an overshoot.
    retreat: tuple[Tensor, Tensor, float] | None = None
    # The share of `rate` in use. It halves at an overshoot and recovers slowly.
    caution: float = 1.0
    # Steps for which the gradient has kept its direction. Momentum builds with them.
    streak: int = 0
    converged: bool = False
    done: bool = False

    @property
    def status(self) -> Status:
        return Status("svi", None, f"step {len(self.losses)}, loss {self.losses[-1]:.6g}")


class SVI(Method):
    """Stochastic variational inference: fits a guide by maximising the ELBO, and draws from it.

    It is quick and approximate, and the only method that learns `mz.param` values.
    """

    name: ClassVar[str] = "svi"
    needs_gradient: ClassVar[bool] = True

    # A function like the model, or a Gaussian in the unbounded coordinates. "auto" is full rank up
    # to 100 unknowns, or 512 if nearly Gaussian, and is reweighted where the weights allow.
    guide: Literal["auto", "mean_field", "full_rank"] | Callable[[], Any] = "auto"
    # Draws from the guide at each step.
    particles: int = Field(default=128, ge=2, le=2**20)
    # As in {"time": 500}: each particle scores only so many entries of that dimension.
    minibatch: dict[str, PositiveInt] | None = Field(default=None, min_length=1, max_length=1)
    # Draws in the result.
    draws: int = Field(default=4000, ge=100)
    # The fit stops when its drift and its noise are under this share of the guide's width.
    tolerance: float = Field(default=0.01, gt=0)
    # The most steps before it gives up.
    max_steps: int = Field(default=5000, ge=1)

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        params = Params(density.program)
        density.require_room(self.draws)
        batches = Minibatches(density, self.minibatch, key) if self.minibatch else None
        guide, rate, problems = self._guide(
            batches.typical if batches else density, params, key, progress
        )

        def on_next_batch(state: _Ascent, key: Key) -> Guide:
            if batches is None:
                return guide
            centre = guide.centre(
                state.learned, state.params, key.child("centre").generator(state.learned.device)
            )
            changed = copy.copy(guide)
            changed.density = batches.near(
                {**centre, **params.rows(state.params, 1)}, key.child("batch")
            )
            return changed

        ones = torch.ones_like(torch.cat([guide.initial, params.initial]))
        units = 0.1 * torch.where(params.initial == 0, 1.0, params.initial.abs())
        state = _Ascent(
            guide.initial, params.initial, units, rate, _Window(_FIRST_WINDOW), 0 * ones, ones
        )
        state = drive(
            lambda s, k: self._step(on_next_batch(s, k), s, k), state, key.child("ascent"), progress
        )
        if not state.converged:
            problems.append(
                f"The guide was still moving after {self.max_steps} steps. Raise `max_steps` or "
                "`particles`."
            )
        last = on_next_batch(state, key)
        outcome = self._outcome(last, params, state, problems, self.draws, key)
        if batches and outcome.problems and not problems:
            # A minibatch has a posterior of its own, from which a right guide can be far.
            last.density = density
            check = self._outcome(last, params, state, [], min(self.draws, _CONFIRMING_DRAWS), key)
            outcome.problems, outcome.diagnostics = check.problems, check.diagnostics
        return outcome

    def _outcome(
        self,
        guide: Guide,
        params: Params,
        state: _Ascent,
        problems: list[str],
        draws: int,
        key: Key,
    ) -> Outcome:
        density = guide.density.given(params.rows(state.params, 1))
        draw = partial(guide.draw, state.learned, state.params)
        outcome = approximate_draws(density, draw, draws, key)
        if self.guide == "auto" and isinstance(guide, GaussianGuide) and not self.minibatch:
            own = outcome.diagnostics
            if better := reweighted(density, guide.gaussian(state.learned), draws, key):
                better.diagnostics = own | better.diagnostics | {"guide_pareto_k": own["pareto_k"]}
                outcome = better
        for name in density.layout.shapes if callable(self.guide) else ():
            found = outcome.values[name]
            if (found.std(0) <= 16 * torch.finfo(found.dtype).eps * found.abs().amax(0)).any():
                problems.append(
                    f"The guide has collapsed to a point for {name!r}. Start its params nearer "
                    "the posterior."
                )
        outcome.problems += problems
        outcome.problems += probed(density, outcome, key)
        outcome.diagnostics["steps"] = len(state.losses)
        loss = xr.Dataset({"loss": ("step", np.array(state.losses))})
        outcome.groups = {"guide": guide.report(state.learned), "optimisation": loss}
        if len(params.initial):
            outcome.params = params.values(state.params)
            outcome.groups["parameters"] = params.report(state.params)
        return outcome

    def _guide(
        self, density: Density, params: Params, key: Key, progress: Progress
    ) -> tuple[Guide, float, list[str]]:
        if callable(self.guide):
            written = WrittenGuide(density, params, self.guide, key)
            best_draws(density, key.child("start"))
            return written, 0.5, []
        size = density.size
        full_rank = self.guide == "full_rank"
        if full_rank and size > MAX_FULL_RANK_SIZE:
            raise SettingsError(
                f"A full-rank guide takes at most {MAX_FULL_RANK_SIZE:,} unknowns, and the model "
                f"has {size:,}. Use guide='mean_field'."
            )
        start = find_start(density, key.child("start"), progress)
        if self.guide == "auto":
            # A large factor takes thousands of steps to learn, unless it starts nearly right.
            full_rank = size <= _FULL_RANK_BY_DEFAULT or any(
                fits_well(density, peak.gaussian, key) for peak in start.peaks[:1]
            )
        # A factor with more rows than there are particles is estimated too roughly for long steps.
        rate = min(0.5, self.particles / (4 * size)) if full_rank else 0.5
        return (
            GaussianGuide(density, params, start, full_rank=full_rank),
            rate,
            missed_peaks(len(start.peaks) - 1),
        )

    def _step(self, guide: Guide, state: _Ascent, key: Key) -> _Ascent:
        def estimate_at(params: Tensor) -> Estimate:
            return guide.estimate(
                state.learned, params, self.particles, key.generator(params.device)
            )

        estimate = estimate_at(state.params)
        valid = estimate.elbo.isfinite()
        low, middle, high = estimate.elbo.quantile(
            estimate.elbo.new_tensor([0.25, 0.5, 0.75]), interpolation="higher"
        ).tolist()
        if state.retreat is not None and middle < state.retreat[2]:
            learned, params, _ = state.retreat
            return replace(
                state,
                learned=learned,
                params=params,
                retreat=None,
                caution=state.caution / 3,
                streak=0,
                velocity=0 * state.velocity,
                gain=torch.ones_like(state.gain),
            )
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
        pressing = (gradient.abs() > _CLIP) & (state.caution > 0.5)
        gain = torch.where(pressing, state.gain * torch.where(onward, 1.3, 0.3), 1.0).clamp(min=1)
        carried = torch.where(onward | (state.gain == 1), state.velocity, 0.0)
        streak = state.streak + 1 if gradient @ state.velocity > 0 and (gain == 1).all() else 0
        momentum = max(_MOMENTUM, streak / (streak + 3)) if streak or not state.streak else 0.0
        velocity = momentum * carried + (1 - _MOMENTUM) * gradient.clamp(-_CLIP, _CLIP)
        own, shared = (state.caution * state.rate * gain * velocity).split(
            [len(state.learned), len(state.params)]
        )
        state = replace(
            state,
            learned=estimate.move(own),
            params=state.params + units * shared,
            param_units=units,
            window=state.window.add(torch.cat([state.learned, state.params]), gradient),
            velocity=velocity,
            gain=gain,
            streak=streak,
            caution=min(1.0, 1.05 * state.caution),
            retreat=(state.learned, state.params, middle - 1 - 2 * (high - low)),
            losses=(*state.losses, -float(estimate.elbo[valid].mean())),
        )
        if state.window.steps == state.window.length or len(state.losses) == self.max_steps:
            return self._close_window(state)
        return state

    def _close_window(self, state: _Ascent) -> _Ascent:
        window = state.window
        assert window.sums is not None
        position, drift, squares = window.sums / window.steps
        jitter = (squares - drift.square()).clamp(min=0).sqrt()
        noise = jitter / math.sqrt(window.steps)
        drifting = bool((drift.abs() > self.tolerance + 3 * noise).any())
        # Large jitter biases the mean of the iterates, so the rate must fall until it is small.
        calm = float(jitter.max()) * state.rate * state.caution < 0.15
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
