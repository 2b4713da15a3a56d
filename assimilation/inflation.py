"""Making up for the spread that sampling error and model error cost an ensemble."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mizzle.errors import SettingsError, choices
from mizzle.kalman import moments
from mizzle.settings import Settings

if TYPE_CHECKING:
    from mizzle.assimilation.method import Problem

# These were tuned on Lorenz-96, with 7 to 24 members, sparse observations and a wrong forcing.
_SAMPLING, _INERTIA, _FADE, _URGENT_SHARE = 4.5, 150.0, 0.002, 0.05
# The alarm is a running mean of standard scores, with this memory, and sounds past this level.
_ALARM_MEMORY, _ALARM_LEVEL = 0.9, 3.0
_LARGEST_SURPRISE, _MOST_REMOVED = 9.0, 0.9999


class Inflation(Settings):
    """A factor on the anomalies, after each analysis."""

    name: ClassVar[str]
    # Whether it stands for error that the next forecast will add, and is no part of the analysis.
    anticipates: ClassVar[bool] = False

    def factors(
        self, problem: "Problem", analysis: Tensor, memory: Tensor | None, *, local: bool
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
    """Multiplies the anomalies by a constant `factor` after each analysis."""

    name: ClassVar[str] = "multiplicative"

    factor: float = Field(gt=0, lt=math.inf)

    def factors(
        self, problem: "Problem", analysis: Tensor, memory: Tensor | None, *, local: bool
    ) -> tuple[float, None]:
        return self.factor, None


class Relaxation(Inflation):
    """Relaxation to prior spread: each variable gets back this `share` of the spread it lost."""

    name: ClassVar[str] = "relaxation"

    share: float = Field(default=0.5, ge=0, le=1.5)

    def factors(
        self, problem: "Problem", analysis: Tensor, memory: Tensor | None, *, local: bool
    ) -> tuple[Tensor, None]:
        before, after = moments(problem.forecast).variance, moments(analysis).variance
        ratio = (before / after).nan_to_num(1.0, 1.0).sqrt()
        return 1 + self.share * (ratio - 1), None


class FiniteSize(Inflation):
    """Bocquet's prior for an ensemble of few members, inside the smoother's iterations.

    A higher `certainty` trusts the members' covariance as if there were that many times more.
    """

    name: ClassVar[str] = "finite_size"

    certainty: float = Field(default=2.0, gt=0, lt=math.inf)

    def factors(
        self, problem: "Problem", analysis: Tensor, memory: Tensor | None, *, local: bool
    ) -> tuple[float, None]:
        return 1.0, None


class Adaptive(Inflation):
    """Inflation that the observations call for, at each point if the analysis is local.

    For sampling error, the variance grows with the squared increment over the number of members.
    For model error, it gets back a share of what the analysis removed; that share rises while
    innovations exceed what the spread explains, and falls while they do not. Once they exceed it
    beyond doubt, the variance is also raised outright. Nothing acts where observations do not.
    """

    name: ClassVar[str] = "adaptive"
    anticipates: ClassVar[bool] = True

    # How far the share moves in a cycle with ample observations, for each unit of relative error
    # in the forecast's variance.
    rate: float = Field(default=0.2, gt=0, le=1)

    def factors(
        self, problem: "Problem", analysis: Tensor, memory: Tensor | None, *, local: bool
    ) -> tuple[Tensor, Tensor]:
        # The slope and curvature of the innovations' log likelihood, in the log of the variance.
        misfits = moments(problem.misfits(problem.predicted))
        expected = misfits.variance + 1
        leverage = misfits.variance / expected
        slope = leverage @ (misfits.mean.square() / expected - 1)
        curvature = leverage @ leverage
        share, alarm = (0.0, 0.0) if memory is None else memory
        score = (slope * (2 * curvature).rsqrt()).nan_to_num(0.0)
        alarm = _ALARM_MEMORY * alarm + math.sqrt(1 - _ALARM_MEMORY**2) * score
        needed = (self.rate * slope / curvature).nan_to_num(0.0).clamp(0.0, 2 * self.rate)
        urgent = needed * (alarm - _ALARM_LEVEL).clamp(0.0, 1.0)
        step = (slope / (_INERTIA + curvature / self.rate)).clamp(max=self.rate)
        share = ((1 - _FADE) * share + step + _URGENT_SHARE * urgent).clamp(0.0, 1.0)

        before, after = moments(problem.forecast), moments(analysis)
        moved = ((after.mean - before.mean).square() / before.variance).nan_to_num(0.0, 0.0)
        removed = (1 - after.variance / before.variance).nan_to_num(0.0, 0.0, 0.0)
        moved, removed = moved.clamp(max=_LARGEST_SURPRISE), removed.clamp(0.0, _MOST_REMOVED)
        if not local:
            moved, removed = moved.mean(), removed.mean()
        sampling = min(1.0, _SAMPLING / len(analysis))
        reach = (removed / removed.max()).nan_to_num(1.0)
        growth = sampling * moved + share * removed / (1 - removed) + urgent * reach
        return (1 + growth).sqrt(), torch.stack([share, alarm.clamp(max=2 * _ALARM_LEVEL)])
