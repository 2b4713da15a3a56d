"""Hamiltonian Monte Carlo on many chains that share their tuning."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mizzle.execution.driver import drive
from mizzle.execution.progress import Progress, Status
from mizzle.execution.random import Key
from mizzle.inference import warmup
from mizzle.inference.diagnostics import ChainDiagnostics, chain_diagnostics
from mizzle.inference.engine import Method, Outcome
from mizzle.inference.hamiltonian import Chains, Tuning, transition
from mizzle.inference.search import find_start
from mizzle.program.density import Density

MAX_R_HAT = 1.01
MIN_ESS = 400
_FIRST_CHECK = 60
_TOLERATED_DIVERGENCES = 0.001


class HMC(Method):
    """Many-chain HMC. It samples until R-hat is under 1.01 and every bulk ESS reaches `ess`.

    Give `draws` to fix the length of each chain instead.
    """

    name: ClassVar[str] = "hmc"

    chains: int = Field(64, ge=2, le=65_536)
    ess: int = Field(1000, ge=1)
    draws: int | None = Field(None, ge=8)
    max_draws: int = Field(4000, ge=8)
    max_warmup: int = Field(800, ge=20)
    max_steps: int = Field(256, ge=2)
    target_acceptance: float = Field(0.8, gt=0, lt=1)

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        program = density.program
        kept = program.names("latent", "deterministic")
        program.require_room(kept, self.chains * (self.draws or _FIRST_CHECK))
        start = find_start(density, key.child("start"), progress, at_least=self.chains)
        chains, metric = warmup.initial_chains(density, start, self.chains, key.child("chains"))
        tuning = Tuning(metric, density.size**-0.25 * (1.0 if start.peaks else 0.1), 2)
        warm = warmup.Warmup(
            chains,
            tuning,
            self.target_acceptance,
            self.max_warmup,
            self.max_steps,
            window=6 if start.peaks else 3,
        )
        warm = drive(partial(warmup.step, density), warm, key.child("warm-up"), progress)

        longest = self.draws or min(self.max_draws, program.room(kept) // self.chains)
        first = self.draws or min(longest, max(_FIRST_CHECK, math.ceil(self.ess / self.chains)))
        state = _Sampling(warm.chains, first, longest)
        state = drive(
            partial(self._step, density, warm.tuning), state, key.child("draws"), progress
        )
        return self._outcome(density, state, warm, len(start.peaks))

    def _step(self, density: Density, tuning: Tuning, state: "_Sampling", key: Key) -> "_Sampling":
        moved = transition(density, state.chains, tuning, key.generator(density.placement.device))
        chains = moved.chains
        draw = (chains.points, chains.log_density, moved.acceptance, moved.diverged, moved.energy)
        state = replace(state, chains=chains, draws=(*state.draws, draw))
        if len(state.draws) < state.planned:
            return state
        found = chain_diagnostics(state.column(0))
        shortfall = max(
            self.ess / _worst(found.ess_bulk, 0.0, low=True),
            min(self.ess, MIN_ESS) / _worst(found.ess_tail, 0.0, low=True),
            (_worst(found.r_hat, math.inf) - 1) / (MAX_R_HAT - 1),
        )
        # Chains that stay this far apart for this long sit on different peaks.
        hopeless = state.planned >= 500 and _worst(found.r_hat, math.inf) > 1.3
        if shortfall < 1 or hopeless:
            return replace(state, diagnostics=found)
        planned = min(state.longest, math.ceil(state.planned * min(1.15 * shortfall, 3)))
        return replace(state, planned=planned, diagnostics=found)

    def _outcome(
        self, density: Density, state: "_Sampling", warm: warmup.Warmup, peaks: int
    ) -> Outcome:
        points, log_density, acceptance, diverged, energy = map(state.column, range(5))
        found, name_of = state.diagnostics, density.layout.name_of
        assert found is not None
        r_hat = found.r_hat.nan_to_num(math.inf, math.inf)
        bulk, tail = found.ess_bulk.nan_to_num(0.0), found.ess_tail.nan_to_num(0.0)
        longer = "Raise `draws`" if self.draws else "Raise `max_draws`"
        problems = []
        if r_hat.max() >= MAX_R_HAT:
            advice = f"The search found {peaks} peaks: use" if peaks > 1 else f"{longer}, or try"
            problems.append(
                f"The chains disagree: R-hat is {r_hat.max():.3f} for "
                f"{name_of(int(r_hat.argmax()))!r}, and should be under {MAX_R_HAT}. "
                f"{advice} method='smc'."
            )
        wanted = min(self.ess, MIN_ESS) if self.draws else self.ess
        for kind, ess, needed in (("bulk", bulk, wanted), ("tail", tail, min(wanted, MIN_ESS))):
            if ess.min() < needed:
                problems.append(
                    f"The {kind} ESS of {name_of(int(ess.argmin()))!r} is {ess.min():.0f}, short "
                    f"of {needed}. {longer}."
                )
        if diverged.double().mean() > _TOLERATED_DIVERGENCES:
            problems.append(
                f"{int(diverged.sum())} of {diverged.numel()} transitions diverged, so a narrow "
                "part of the posterior may be missed. Write a site whose scale is another site as "
                "scale times a standard draw, or raise `target_acceptance`."
            )
        stats = {
            "lp": log_density,
            "acceptance_rate": acceptance,
            "diverging": diverged,
            "energy": energy,
            "step_size": torch.full_like(energy, warm.tuning.step_size),
            "n_steps": torch.full_like(energy, warm.tuning.steps, dtype=torch.int64),
        }
        diagnostics = {
            "r_hat": float(r_hat.max()),
            "ess_bulk": float(bulk.min()),
            "ess_tail": float(tail.min()),
            "divergences": int(diverged.sum()),
            "warmup": warm.count,
        }
        shape = (self.chains, len(state.draws))
        return Outcome(density.values(points.flatten(0, 1)), shape, stats, diagnostics, problems)


def _worst(values: Tensor, if_nan: float, *, low: bool = False) -> float:
    values = values.nan_to_num(if_nan)
    return max(float(values.min()), 1e-9) if low else float(values.max())


@dataclass(frozen=True)
class _Sampling:
    chains: Chains
    planned: int
    longest: int
    draws: tuple[tuple[Tensor, ...], ...] = ()
    diagnostics: ChainDiagnostics | None = None

    def column(self, index: int) -> Tensor:
        return torch.stack([draw[index] for draw in self.draws], 1)

    @property
    def done(self) -> bool:
        return len(self.draws) >= self.planned

    @property
    def status(self) -> Status:
        detail = f"{len(self.draws)} of {self.planned} draws a chain"
        if self.diagnostics is not None:
            detail += f", R-hat {_worst(self.diagnostics.r_hat, math.inf):.3f}"
        return Status("hmc", len(self.draws) / self.planned, detail)
