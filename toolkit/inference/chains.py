"""Running Markov chains until their diagnostics pass, for any kernel.

A wide call of a model costs little more than a narrow one, so each reported chain is made of many
short subchains. They start from one point and are laid end to end, which makes the usual R-hat
the nested R-hat of Margossian et al. (2024).
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch
from pydantic import Field
from torch import Tensor

from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.inference.diagnostics import (
    MAX_R_HAT,
    MIN_ESS,
    chain_diagnostics,
    scale_of,
    split_r_hat,
)
from mizzle.inference.engine import Method, Outcome
from mizzle.program.density import Density

# Subchains have mixed when the plain split R-hat between them is under this.
MIXED_R_HAT = 1.2
_SHORTEST = 12
# A share of the subchains that is less than any one chain has by default.
FEW_CHAINS = 0.04
# About 4.5 deviations, on the scale of `scale_of`.
_APART = 3.0
# Long paths use up `max_transitions` sooner: it allows this many steps for each.
_STEPS_A_TRANSITION = 20
# More draws would not mend these.
_GIVE_UP_AFTER, _HOPELESS_R_HAT, _HOPELESS_DIVERGENCES = 300, 1.3, 0.005

# From the kernel's state to its next one, and what to record: "points" and any statistics.
Kernel: TypeAlias = Callable[[Any, torch.Generator], tuple[Any, Mapping[str, Tensor]]]


@dataclass(frozen=True)
class Verdict:
    """The worst diagnostics of some draws, and the columns where they occur."""

    r_hat: tuple[float, int]
    ess_bulk: tuple[float, int]
    ess_tail: tuple[float, int]
    subchain_r_hat: tuple[float, int]


@dataclass(frozen=True)
class Sampling:
    name: str
    position: Any
    planned: int
    draws: tuple[Mapping[str, Tensor], ...] = ()
    discarded: int = 0
    steps: int = 0
    verdict: Verdict | None = None

    def column(self, name: str) -> Tensor:
        """With axes subchain and draw."""
        return torch.stack([draw[name] for draw in self.draws], 1)

    @property
    def done(self) -> bool:
        return len(self.draws) >= self.planned

    @property
    def status(self) -> Status:
        detail = f"transition {len(self.draws)} of {self.planned}"
        if self.verdict is not None:
            detail += f", R-hat {self.verdict.r_hat[0]:.3f}, ESS {self.verdict.ess_bulk[0]:.0f}"
        return Status(self.name, len(self.draws) / self.planned, detail)


class MarkovChains(Method):
    """Chains run until R-hat is under 1.01 and every bulk ESS reaches `ess`."""

    # Chains in the result. Each has its own start.
    chains: int = Field(default=8, ge=2, le=65_536)
    # In each chain. They run side by side, and are laid end to end. 1 gives ordinary chains.
    subchains: int | None = Field(default=None, ge=1, le=65_536)
    # The bulk effective sample size that every unknown must reach.
    ess: int = Field(default=1000, ge=1)
    # Fixes the length of each chain, in place of `ess`.
    draws: int | None = Field(default=None, ge=_SHORTEST)
    # The longest that a subchain grows before the run gives up.
    max_transitions: int = Field(default=2000, ge=_SHORTEST)

    def width(self, density: Density) -> int:
        """How many subchains run side by side, for an ESS of about 1,000."""
        raise NotImplementedError

    def lanes(self, density: Density) -> int:
        """The number of subchains in each chain."""
        if self.subchains is not None:
            return self.subchains
        wanted = self.chains * (self.draws or 0) or self.ess
        width = min(max(self.width(density), wanted // 100), 2**20 // density.size, 4096)
        lanes = max(1, width // self.chains) if density.batched else 1
        return lanes if self.draws is None else max(1, min(lanes, self.draws // _SHORTEST))

    def sample(
        self,
        density: Density,
        kernel: Kernel,
        position: Any,
        shortest: int,
        key: Key,
        progress: Progress,
        most_divergences: float | None = None,
    ) -> Sampling:
        lanes = self.lanes(density)
        longest = min(self.max_transitions, density.room // (self.chains * lanes))
        if self.draws is not None:
            first = longest = math.ceil(self.draws / lanes)
        else:
            first = min(
                longest, max(_SHORTEST, shortest, math.ceil(1.2 * self.ess / (self.chains * lanes)))
            )
        step = partial(
            self._step, density, kernel, longest, most_divergences or _HOPELESS_DIVERGENCES
        )
        return drive(step, Sampling(self.name, position, first), key, progress)

    def _step(
        self,
        density: Density,
        kernel: Kernel,
        longest: int,
        most_divergences: float,
        state: Sampling,
        key: Key,
    ) -> Sampling:
        position, draw = kernel(state.position, key.generator(density.placement.device))
        steps = state.steps + (int(draw["n_steps"].max()) if "n_steps" in draw else 1)
        state = replace(state, position=position, draws=(*state.draws, draw), steps=steps)
        if self.draws is None and steps > _STEPS_A_TRANSITION * self.max_transitions:
            longest = state.discarded + max(len(state.draws), _SHORTEST)
            state = replace(state, planned=longest - state.discarded)
        if not state.done:
            return state
        verdict = self._judge(density.as_reported(state.column("points")))
        state = replace(state, verdict=verdict)
        disagreement = max(
            (verdict.r_hat[0] - 1) / (MAX_R_HAT - 1),
            (verdict.subchain_r_hat[0] - 1) / (MIXED_R_HAT - 1),
        )
        shortfall = max(
            self.ess / verdict.ess_bulk[0], min(self.ess, MIN_ESS) / verdict.ess_tail[0]
        )
        spent = state.planned + state.discarded
        hopeless = spent >= _GIVE_UP_AFTER and verdict.r_hat[0] > _HOPELESS_R_HAT
        if "diverging" in draw:
            hopeless |= bool(state.column("diverging").double().mean() > most_divergences)
        if max(disagreement, shortfall) < 1 or hopeless or spent >= longest:
            return state
        # Going on would only dilute a slow start, so where chains disagree the start is dropped.
        dropped = state.planned // 3 if disagreement > max(1.5, 2 * shortfall) else 0
        # R-hat is too noisy a guide to how many draws are lacking, so it adds fewer at a time.
        growth = max(min(1.15 * shortfall, 3), min(1.15 * disagreement, 1.4))
        planned = math.ceil(state.planned * growth)
        return replace(
            state,
            draws=state.draws[dropped:],
            discarded=state.discarded + dropped,
            planned=min(planned, longest - state.discarded - dropped),
        )

    def _joined(self, per_subchain: Tensor) -> Tensor:
        return per_subchain.reshape(self.chains, -1, *per_subchain.shape[2:])[:, : self.draws]

    def _judge(self, points: Tensor) -> Verdict:
        found = chain_diagnostics(self._joined(points))
        # A discrete value that the data leave no doubt about has no diagnostics, and needs none.
        certain = (points == points[:1, :1]).flatten(0, 1).all(0) & (
            points == points.floor()
        ).flatten(0, 1).all(0)

        def worst(values: Tensor, sign: int) -> tuple[float, int]:
            signed = torch.where(
                certain,
                -math.inf if sign < 0 else 1.0,
                (sign * values).nan_to_num(math.inf, math.inf),
            )
            value, column = signed.max(0)
            return max(sign * float(value), 1.0), int(column)

        tail = torch.where(found.ess_tail.isnan(), found.ess_bulk, found.ess_tail)
        return Verdict(
            worst(found.r_hat, 1),
            worst(found.ess_bulk, -1),
            worst(tail, -1),
            worst(split_r_hat(points), 1),
        )

    def outcome(self, density: Density, state: Sampling, key: Key, peaks: int = 1) -> Outcome:
        verdict, name_of = state.verdict, density.layout.name_of
        assert verdict is not None
        longer = "Raise `draws`" if self.draws else "Raise `max_transitions`"
        advice = f"The search found {peaks} peaks: use" if peaks > 1 else f"{longer}, or try"
        problems: list[str] = []
        for (value, column), limit, what in (
            (verdict.r_hat, MAX_R_HAT, "chains"),
            (verdict.subchain_r_hat, MIXED_R_HAT, "subchains"),
        ):
            if value >= limit and not problems:
                problems.append(
                    f"The {what} disagree: R-hat is {value:.3f} for {name_of(column)!r}, and "
                    f"should be under {limit}. {advice} method='smc'."
                )
        wanted = min(self.ess, MIN_ESS) if self.draws else self.ess
        for (value, column), needed, kind in (
            (verdict.ess_bulk, wanted, "bulk"),
            (verdict.ess_tail, min(wanted, MIN_ESS), "tail"),
        ):
            if value < needed:
                problems.append(
                    f"The {kind} ESS of {name_of(column)!r} is {value:.0f}, short of {needed}. "
                    f"{longer}."
                )
        stats = {name: self._joined(state.column(name)) for name in state.draws[0]}
        points = stats.pop("points")
        diagnostics = {
            "r_hat": verdict.r_hat[0],
            "ess_bulk": verdict.ess_bulk[0],
            "ess_tail": verdict.ess_tail[0],
            "subchains": self.lanes(density),
        }
        values = density.values(points.flatten(0, 1), key)
        return Outcome(values, (self.chains, points.shape[1]), stats, diagnostics, problems)


def negligible_fall(size: int) -> int:
    """A place this far below the usual log density is taken to hold none of the posterior."""
    return 20 + 3 * size


def trapped_chains(points: Tensor, log_density: Tensor) -> tuple[Tensor, Tensor]:
    """For warm-up: the chains that never moved, or stayed far below or far from the others.

    Takes axes draw and chain. Also returns, for every chain, the one to go on from.
    """
    low = log_density.amax(0) < log_density.amin(0).max() - negligible_fall(points.shape[-1])
    apart = (scale_of(points[-1])(points).mean(0).abs() > _APART).any(-1)
    # Many apart are on another peak, which R-hat must see. A few are left behind in a tail.
    strays = apart & (apart.double().mean() < FEW_CHAINS)
    trapped = low | strays | (points[0] == points[-1]).all(-1)
    trapped = low if trapped.all() else trapped
    free = torch.nonzero(~trapped)[:, 0]
    own = torch.arange(len(trapped), device=trapped.device)
    return trapped, torch.where(trapped, free[own % len(free)], own)
