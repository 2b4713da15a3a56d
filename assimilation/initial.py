"""The first ensemble."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import xarray as xr
from torch import Tensor

from mizzle.assimilation.forecasting import Forecaster
from mizzle.assimilation.noise import Colouring, Uncertainty, standard_normals
from mizzle.assimilation.system import System
from mizzle.dynamics.inputs import Batch, Labelled, row
from mizzle.errors import ModelError, SettingsError, listing
from mizzle.execution.random import Key
from mizzle.execution.tensors import PLACEMENT, as_tensor


def labelled_members(system: System, data: Labelled) -> Tensor:
    """A row of the state for each entry along the dimensions of `data` that are not the grid's."""
    dynamics = system.dynamics
    if isinstance(data, xr.Dataset):
        data = data.rename(time="sample") if "time" in data.dims else data
        whole = all(name in data for name in dynamics.variables)
        data = data if whole else dynamics.state_from(data)
    else:
        data = {name: value for name, value in data.items() if name not in system.estimated}
    batch = Batch.of(dynamics, data, {}, None)
    state = batch.initial_tensors(dynamics, torch.Generator())
    if dynamics.allows_gaps:
        state = {n: torch.where(v.isnan(), v.nanmean(), v) for n, v in state.items()}
    return system.pack(state, dynamics.variables, batch.size)


@dataclass(frozen=True)
class Beginning:
    """What is known of the state `spin_up` before the forecaster's start."""

    initial: Labelled | None
    spread: Uncertainty | None
    spin_up: float
    forecaster: Forecaster

    def __post_init__(self) -> None:
        if not 0 <= self.spin_up < math.inf:
            raise SettingsError(f"spin_up is a length of time, so it cannot be {self.spin_up!r}.")

    def members(self, system: System, count: int, key: Key, *, exactly: bool) -> Tensor:
        """An ensemble at the start. One that is given keeps its size, unless `exactly`."""
        given = None if self.initial is None else labelled_members(system, self.initial)
        if given is not None and len(given) > 1 and not exactly:
            count = len(given)
        if given is not None and 1 < len(given) < count:
            raise SettingsError(
                f"The initial ensemble has {len(given)} members, but the method asks for {count}."
            )
        return self._drawn(system, None if given is None else given[:count], count, key)

    def truths(self, system: System, count: int, key: Key) -> Tensor:
        """Further states that are as likely as the members."""
        given = None if self.initial is None else labelled_members(system, self.initial)
        if given is not None and len(given) > 1:
            generator, mean = key.child("blend").generator(given.device), given.mean(0)
            mixing = standard_normals((count, len(given)), generator) / math.sqrt(len(given) - 1)
            given = mean + mixing @ (given - mean)
        return self._drawn(system, given, count, key, centred=False)

    def _drawn(
        self, system: System, given: Tensor | None, count: int, key: Key, *, centred: bool = True
    ) -> Tensor:
        dynamics, generator = system.dynamics, key.generator(PLACEMENT.get().device)
        params = {**system.params, **self._parameters(system, count, generator)}
        if given is None:
            starts = [dynamics.initial_state(row(params, i), generator) for i in range(count)]
            state = {n: torch.stack([as_tensor(s[n]) for s in starts]) for n in dynamics.variables}
        else:
            state = system.unpack(given, dynamics.variables)
        members = system.members_of(state, params, count)
        if not members[:, system.state_size :].isfinite().all():
            raise SettingsError(
                f"The first values of {listing(system.estimated)} must lie within their priors."
            )
        if self.spread is not None:
            noise = Colouring(system, self.spread, "spread").draw(count, generator)
            members = (noise.sub_(noise.mean(0)) if centred else noise).add_(members)
        members = system.bounded(members.contiguous())
        start, forecaster = self.forecaster.schedule.start, replace(self.forecaster, system=system)
        members = forecaster.advance(members, start - self.spin_up, start, key.child("spin-up"))
        if self.spin_up and 2 * int(members.sum(1).isfinite().sum()) < count:
            raise ModelError(
                f"{type(dynamics).__name__} blew up in its spin-up. mz.simulate will say why."
            )
        return members

    def _parameters(
        self, system: System, count: int, generator: torch.Generator
    ) -> Mapping[str, Tensor]:
        """The estimated parameters of the initial ensemble, or else draws from their priors."""
        values = {}
        for name, prior in system.estimated.items():
            own = self.initial[name] if self.initial is not None and name in self.initial else ()
            given = as_tensor(own).flatten()
            values[name] = (
                given[:count] if len(given) >= count else prior.sample((count,), generator)
            )
        return values
