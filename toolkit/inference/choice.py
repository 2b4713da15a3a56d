"""From a method's name to its settings, and the choice that "auto" makes."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mizzle.errors import GradientError, ModelError, SettingsError, choices, listing
from mizzle.execution.progress import Progress
from mizzle.execution.random import Key
from mizzle.inference.chains import negligible_fall
from mizzle.inference.engine import Method, Outcome
from mizzle.inference.enumeration import Enumerate, state_count
from mizzle.inference.hmc import HMC
from mizzle.inference.kalman import EKI, EKS
from mizzle.inference.metropolis import MH
from mizzle.inference.nuts import NUTS
from mizzle.inference.optimisation import MAP, Laplace
from mizzle.inference.prior_sampling import Importance, Rejection
from mizzle.inference.smc import MAX_SIZE, SMC
from mizzle.inference.svi import SVI
from mizzle.program.density import Density
from mizzle.program.tracing import Program

_LARGEST_FOR_SMC = 12
_LARGEST_COSTLY_FOR_SMC = 32
_MOST_STATES = 2**16
# Up to here, twice the particles cost little more.
_SLIGHT_ROW_BYTES = 2**12
# SMC's moves at the posterior before HMC takes over.
_PATIENCE = 100
_HOW = "A model takes its arguments by functools.partial, and its observations by mz.condition."


class Auto(Method):
    """Picks a method to suit the model, and tries a second if the first does not converge."""

    name: ClassVar[str] = "auto"

    # The effective sample size that every unknown must reach.
    ess: int = Field(default=1000, ge=1)

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        method, reason, fallback = self._choose(density, key)
        progress.say(f"Using {method.name}, as {reason}.")
        try:
            outcome = _run(method, density, key, progress)
        except GradientError as error:
            if fallback is None:
                raise
            progress.say(f"Using {fallback.name} instead. {error}")
            return _run(fallback, density, key, progress)
        if fallback is None or not outcome.problems:
            return outcome
        progress.say(f"{method.name} did not converge, so trying {fallback.name}.")
        try:
            second = _run(fallback, density, key, progress)
        except GradientError:
            return outcome
        if not second.problems and _reaches_as_far(density, second, outcome):
            return second
        fault = second.problems[0] if second.problems else "It explored less."
        outcome.problems.append(f"{fallback.name} was tried too. {fault}")
        return outcome

    def _choose(self, density: Density, key: Key) -> tuple[Method, str, Method | None]:
        """The method to run, why, and the one to try if it fails."""
        size = density.size
        count = f"the model has {size:,} unknown{'s' * (size > 1)}"
        slight = density.executor.cheap and density.executor.cost.row_bytes < _SLIGHT_ROW_BYTES
        fewest = 4096 if slight else 2048
        particles = min(max(fewest, self.ess // 8), 2**14) if density.batched else 1024
        patience = _PATIENCE + 20 * self.ess // particles
        smc = SMC(ess=self.ess, particles=particles, max_moves=patience, shortcut=True)
        if density.program.names("param"):
            return SVI(), "the model has params to learn", None
        if density.rounded:
            few = state_count(density, key) <= _MOST_STATES / (1 if density.batched else 8)
            if few and density.is_rounded.all():
                reason = "every combination of its discrete values can be added up"
                return Enumerate(draws=max(20_000, self.ess)), reason, None
            mh, reason = MH(ess=self.ess), "the model has discrete sites that cannot be summed out"
            return (smc, reason, mh) if size <= _LARGEST_FOR_SMC else (mh, reason, None)
        if density.program.context.costly:
            reason = "each run of the model is costly"
            if size > _LARGEST_COSTLY_FOR_SMC:
                return EKS(), f"{reason} and {count}", None
            return SMC(ess=self.ess, particles=max(512, 64 * size), runs=16), reason, None
        hmc = HMC(ess=self.ess)
        if size > MAX_SIZE // 8:
            return hmc, count, None
        if size > _LARGEST_FOR_SMC or density.nested:
            count += f", and {density.nested[0]!r} has a drawn scale" if density.nested else ""
            return hmc, count, SMC(ess=self.ess, particles=max(particles, 128 * size))
        return smc, count, HMC(ess=self.ess, max_warmup=200, max_transitions=300)


def _reaches_as_far(density: Density, second: Outcome, first: Outcome) -> bool:
    """Whether `second` is about as wide as `first`. If not, it may sit on one peak of several.

    Particles that lag far below the density of the second's draws say nothing of its width.
    """
    kept = torch.ones(first.shape, dtype=torch.bool, device=density.placement.device).flatten()
    if isinstance(first.method, SMC):
        floor = second.sample_stats["lp"].median() - negligible_fall(density.size)
        kept = first.sample_stats["lp"].flatten() > floor

    def width(draws: Tensor) -> Tensor:
        ordered = draws.sort(0).values
        return ordered[-len(draws) // 20] - ordered[len(draws) // 20]

    pairs = ((first.values[name][kept], draws) for name, draws in second.values.items())
    return int(kept.sum()) < 20 or not any((width(a) > 2 * width(b)).any() for a, b in pairs)


def _run(method: Method, density: Density, key: Key, progress: Progress) -> Outcome:
    require_suitable(method, density.program, density.rounded)
    outcome = method.run(density, key.child(method.name), progress)
    outcome.method = method
    return outcome


def require_suitable(method: Method, program: Program, unsummed: Sequence[str] = ()) -> None:
    if method.needs_gradient and program.context.costly:
        raise GradientError(
            f"{method.name} follows gradients, and an outside simulator or an average of a chaotic "
            "run has none. Use method='auto', 'smc', 'mh', 'eki' or 'eks', or an emulator."
        )
    if method.needs_gradient and unsummed:
        raise ModelError(
            f"{method.name} follows gradients, but these discrete sites cannot be summed out of a "
            f"continuous posterior: {listing(unsummed)}. Use method='mh' or 'enumerate'."
        )


METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        Auto,
        Enumerate,
        Rejection,
        Importance,
        MH,
        HMC,
        NUTS,
        SMC,
        SVI,
        Laplace,
        MAP,
        EKI,
        EKS,
    )
}


def parse_method(method: str | Method, settings: dict[str, Any]) -> Method:
    if isinstance(method, Method):
        return type(method)(**{**dict(method), **settings})
    if isinstance(method, type) and issubclass(method, Method):
        method = method.name
    if not isinstance(method, str):
        raise SettingsError(
            f"method is a name such as 'hmc', not a {type(method).__name__}. {_HOW}"
        )
    method = method.lower()
    if method not in METHODS:
        raise SettingsError(f"There is no method {method!r}. {choices(method, METHODS)}")
    own = METHODS[method].model_fields
    for name in settings.keys() - own.keys():
        owners = [key for key, kind in METHODS.items() if name in kind.model_fields]
        hint = (
            f"These have: {', '.join(owners)}. Its own settings are: {listing(own)}."
            if owners
            else f"{choices(name, ['method', 'seed', *own])} {_HOW}"
        )
        raise SettingsError(f"Method {method!r} has no setting {name!r}. {hint}")
    return METHODS[method](**settings)
