"""Making up for the spread that sampling error and model error cost an ensemble."""

import math
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mizzle.errors import SettingsError, choices
from mizzle.settings import Settings


class Moments:
    """The mean and variance of an ensemble."""

    def __init__(self, members: Tensor) -> None:
        self.mean = members.mean(0)
        # Several times as fast as torch.var along this axis.
        self.variance = (members - self.mean).square_().sum(0) / (len(members) - 1)


class Inflation(Settings):
    """A factor on the anomalies, after each analysis."""

    name: ClassVar[str]
    # Whether it stands for error that the next forecast will add, and is no part of the analysis.
    anticipates: ClassVar[bool] = False

    def factors(
        self, forecast: Tensor, analysis: Tensor, memory: Tensor | None, *, local: bool
    ) -> tuple[Tensor | float, Tensor | None]:
        """The factor, for all variables or for each; and what to remember for the next cycle."""
        raise NotImplementedError

    @staticmethod
    def named(value: str | dict[str, Any]) -> "Inflation":
        """From a name, or a table with a `name` and settings."""
        settings = {"name": value} if isinstance(value, str) else dict(value)
        name = str(settings.pop("name", ""))
        kinds = {kind.name: kind for kind in (Adaptive, Multiplicative, Relaxation, FiniteSize)}
        if name not in kinds:
            raise SettingsError(f"There is no inflation called {name!r}. {choices(name, kinds)}")
        return kinds[name](**settings)


class Multiplicative(Inflation):
    name: ClassVar[str] = "multiplicative"

    factor: float = Field(gt=0, lt=math.inf)

    def factors(
        self, forecast: Tensor, analysis: Tensor, memory: Tensor | None, *, local: bool
    ) -> tuple[float, None]:
        return self.factor, None


class Relaxation(Inflation):
    """Relaxation to prior spread: each variable gets back this `share` of the spread it lost."""

    name: ClassVar[str] = "relaxation"

    share: float = Field(default=0.5, ge=0, le=1.5)

    def factors(
        self, forecast: Tensor, analysis: Tensor, memory: Tensor | None, *, local: bool
    ) -> tuple[Tensor, None]:
        before, after = Moments(forecast).variance, Moments(analysis).variance
        ratio = (before / after).nan_to_num(1.0, 1.0).sqrt()
        return 1 + self.share * (ratio - 1), None


class FiniteSize(Inflation):
    """Bocquet's prior for an ensemble of few members, inside the smoother's iterations.

    A higher `certainty` trusts the members' covariance as if there were that many times more.
    """

    name: ClassVar[str] = "finite_size"

    certainty: float = Field(default=2.0, gt=0, lt=math.inf)

    def factors(
        self, forecast: Tensor, analysis: Tensor, memory: Tensor | None, *, local: bool
    ) -> tuple[float, None]:
        return 1.0, None


class Adaptive(Inflation):
    """Inflation that the increments call for, at each point if the analysis is local.

    If the spread is right, the squared increment of the mean equals, on average, the variance that
    the analysis removes. The variance is raised at once in proportion to the first, and lastingly,
    at `rate`, by the difference between the two.
    """

    name: ClassVar[str] = "adaptive"
    anticipates: ClassVar[bool] = True

    rate: float = Field(default=0.05, gt=0, le=1)
    prompt: float = 0.25
    fade: float = 0.002
    power: float = 0.5

    def factors(
        self, forecast: Tensor, analysis: Tensor, memory: Tensor | None, *, local: bool
    ) -> tuple[Tensor, Tensor]:
        before, after = Moments(forecast), Moments(analysis)
        # As shares of the forecast's variance. Where it has none, nothing moves.
        changes = torch.stack(
            [(after.mean - before.mean).square(), before.variance - after.variance]
        )
        shares = (changes / before.variance).nan_to_num(0.0, 0.0, 0.0).clamp(0.0, _LARGEST_SURPRISE)
        moved, removed = shares if local else shares.mean(1)
        step = self.rate * (moved - removed) * removed**self.power
        lasting = step if memory is None else torch.add(step, memory, alpha=1 - self.fade)
        lasting = lasting.clamp(*_LASTING_RANGE)
        wanted = lasting.exp() * (1 + self.prompt * moved)
        # Where observations have little effect, spread must not build up from cycle to cycle.
        limit = (1 + moved) / (1 - removed)
        return torch.minimum(wanted, limit).clamp(min=1.0).sqrt(), lasting


_LARGEST_SURPRISE = 9.0
# Of the logarithm of the factor on the variance.
_LASTING_RANGE = (-0.2, math.log(100.0))
