"""What the cycle gives a method of assimilation, and what it gets back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import Field, field_serializer, field_validator
from torch import Tensor

from mizzle.assimilation.forecasting import Forecaster
from mizzle.assimilation.inflation import Adaptive, Inflation, Multiplicative
from mizzle.assimilation.schedule import Network
from mizzle.errors import SettingsError
from mizzle.settings import Settings

MAX_MEMBERS = 1_000_000
# A transform of the members is a square matrix.
MAX_TRANSFORMED = 10_000
# Past this many members, a rotation costs far more than an analysis.
_MOST_ROTATED = 200


@dataclass(slots=True)
class Problem:
    """One analysis. Ensembles have a row for each member."""

    # At the start of the method's window, and at the time of the analysis.
    start: Tensor
    forecast: Tensor
    # What each member of the forecast would have been observed to be.
    predicted: Tensor
    values: Tensor
    # One over each observation's error, and zero for those that are not to be used.
    precision: Tensor
    network: Network
    # From another `start`, with the same model noise: the forecast, and what it predicts of each
    # cycle in the window.
    rerun: Callable[[Tensor], tuple[Tensor, list[Tensor]]]
    generator: torch.Generator
    # From `Method.prepare`.
    setup: Any
    _expected: Tensor | None = field(default=None, init=False)

    @property
    def expected(self) -> Tensor:
        """The mean of `predicted`."""
        if self._expected is None:
            self._expected = self.predicted.mean(0, keepdim=True)
        return self._expected

    def table(self, innovations: Tensor | None = None) -> Tensor:
        """The observed anomalies and the mean's innovation, as `kalman_update` takes them."""
        if innovations is None:
            rows = torch.cat([self.predicted, self.values[None]]) - self.expected
        else:
            rows = torch.cat([self.predicted - self.expected, innovations])
        return rows.mul_(self.precision / math.sqrt(self.predicted.shape[0] - 1)).T

    def misfits(self, predicted: Tensor) -> Tensor:
        return torch.where(self.precision > 0, self.values - predicted, 0.0) * self.precision

    def log_normaliser(self) -> Tensor:
        """The constant of the observations' normal density."""
        density = self.precision / math.sqrt(2 * math.pi)
        return torch.where(density > 0, density, 1.0).log().sum()


class Update(NamedTuple):
    analysis: Tensor
    # What the observations say of the start of the window, if the method has one.
    start: Tensor | None = None
    memory: Any = None


class Method(Settings):
    """The settings of one method of assimilation.

    Its `memory` is the tensors that it carries from one cycle to the next, or None at first.
    """

    name: ClassVar[str]
    most_members: ClassVar[int] = MAX_TRANSFORMED
    # Whether members that start alike come apart through the method's own noise.
    makes_spread: ClassVar[bool] = False
    has_likelihood: ClassVar[bool] = False
    needs_gradient: ClassVar[bool] = False
    # Whether it has work to do in a cycle with no observations.
    revisits: ClassVar[bool] = False

    # The size of the ensemble. Unless it is set, an initial ensemble decides.
    members: int = 40

    @field_validator("members")
    @classmethod
    def _enough(cls, members: int) -> int:
        if members < 2:
            raise SettingsError(
                f"An ensemble needs at least two members to have a spread, not {members}."
            )
        if members > cls.most_members:
            raise SettingsError(f"{cls.__name__} takes up to {cls.most_members:,} members.")
        return members

    @property
    def lag(self) -> int:
        """How many cycles before the analysis its window starts."""
        return 0

    def prepare(self, forecaster: Forecaster, members: Tensor) -> Any:
        """What it works out once, for all its problems."""
        return None

    def analyse(self, problem: Problem, memory: Any) -> Update:
        raise NotImplementedError

    def equally_likely(self, memory: Any) -> Tensor | None:
        """Where members have weights, a choice of them that has none."""
        return None

    def log_likelihood(self, problem: Problem, memory: Any) -> Tensor:
        """Of this cycle's observations, given the earlier ones."""
        raise NotImplementedError


class EnsembleKalman(Method):
    """A method whose gain comes from the members' spread, which therefore needs upkeep."""

    # `Adaptive`, `Relaxation`, or a number to multiply the anomalies by. None is no inflation.
    inflation: Inflation = Field(default_factory=Adaptive)
    # Whether to mix the anomalies at random after each analysis, which evens out the members.
    # By default only under adaptive inflation, with more members than variables.
    rotate: bool | None = None
    # The share of its prior's spread that an estimated parameter keeps. Chance correlations would
    # otherwise take all of it, since nothing in a forecast gives any back.
    least_spread: float = Field(default=0.05, ge=0, le=1)

    def rotates(self, members: int, variables: int) -> bool:
        """By default, only where a few of many spare members could come to hold all the spread."""
        if self.rotate is not None:
            return self.rotate
        return isinstance(self.inflation, Adaptive) and variables + 1 < members <= _MOST_ROTATED

    @field_validator("inflation", mode="before")
    @classmethod
    def _from_plain_values(cls, value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return Multiplicative(factor=1.0 if value is None else value)
        return Inflation.named(value) if isinstance(value, str | dict) else value

    @field_serializer("inflation")
    def _with_its_name(self, inflation: Inflation) -> dict[str, Any]:
        return {"name": inflation.name, **inflation.model_dump()}
