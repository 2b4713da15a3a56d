"""Distributions that limit another: truncated, censored and ordered. And the flat prior."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from mizzle.dist.base import Distribution, Shape, require_distribution
from mizzle.dist.continuous import HALF_LOG_2PI, Normal, StudentT
from mizzle.dist.noise import Noise
from mizzle.dist.transforms import Increasing, constrain, unconstrain
from mizzle.errors import ModelError
from mizzle.execution.tensors import Value, as_tensor


class _Limited(Distribution):
    """Has a `low` limit, a `high` one, both or neither. An infinite number is no limit."""

    def __init__(self, low: Value | None, high: Value | None, **others: Distribution) -> None:
        low, high = (None if isinstance(x, float) and math.isinf(x) else x for x in (low, high))
        super().__init__(low=low, high=high, **others)
        self.moving_support = any(isinstance(limit, Tensor) for limit in (low, high))

    def parameter_checks(self) -> Iterator[tuple[str, Tensor]]:
        if "low" in self._given and "high" in self._given:
            yield "high", self.high > self.low

    def _within_limits(self, outer: Constraint) -> Constraint:
        bounds = []
        for name, own, tighter in (
            ("low", "lower_bound", torch.maximum),
            ("high", "upper_bound", torch.minimum),
        ):
            given, natural = self.parameters.get(name), getattr(outer, own, None)
            if given is not None and natural is not None:
                given = tighter(given, as_tensor(natural))
            bounds.append(natural if given is None else given)
        low, high = bounds
        if high is None:
            return constraints.real if low is None else constraints.greater_than_eq(low)
        return constraints.less_than(high) if low is None else constraints.interval(low, high)


class Flat(_Limited):
    """An improper prior: the same density everywhere, or everywhere above `low` or below `high`."""

    proper = False
    # Starting points span many orders of magnitude: their arcsinh is normal with this deviation.
    _WIDTH = 3.0

    def __init__(self, low: Value | None = None, high: Value | None = None) -> None:
        super().__init__(low, high)
        if len(self._given) == 2:
            raise ModelError("A flat prior between two limits is dist.Uniform.")

    @property
    def support(self) -> Constraint:
        return self._within_limits(constraints.real)

    def _log_prob(self, value: Tensor) -> Tensor:
        return torch.zeros_like(value)

    def _draw(self, noise: Noise) -> Tensor:
        spread = self._WIDTH * noise.normal()
        return constrain(spread, self.support)[0] if self._given else spread.sinh()

    def stand_in_log_prob(self, value: Tensor) -> Tensor:
        spread = unconstrain(value, self.support) if self._given else value.asinh()
        log_stretch = spread if self._given else spread.cosh().log()
        return (
            -0.5 * (spread / self._WIDTH) ** 2 - math.log(self._WIDTH) - HALF_LOG_2PI - log_stretch
        )


class _OfScalar(_Limited):
    def __init__(
        self, base: Distribution, low: Value | None = None, high: Value | None = None
    ) -> None:
        require_distribution(base, type(self).__name__)
        if base.event_dim or not base.has_cdf:
            half = " For a positive scale, use HalfStudentT." if isinstance(base, StudentT) else ""
            raise ModelError(
                f"{type(self).__name__} needs a continuous distribution of one variable with a "
                f"known cdf, which {type(base).__name__} is not.{half}"
            )
        super().__init__(low, high, base=base)
        self.moving_support |= base.moving_support

    def _log_tails(self, limit: str) -> tuple[Tensor, Tensor]:
        support, value = self.base.support, self.parameters[limit]
        lowest, highest = (getattr(support, name, None) for name in ("lower_bound", "upper_bound"))
        for bound, tighter in ((lowest, torch.maximum), (highest, torch.minimum)):
            value = value if bound is None else tighter(value, as_tensor(bound))
        return self.base.log_tails(value)  # type: ignore[no-any-return]


class Truncated(_OfScalar):
    """`base` restricted to lie between `low` and `high`, and scaled to integrate to one."""

    @property
    def support(self) -> Constraint:
        return self._within_limits(self.base.support)

    @cached_property
    def _ends(self) -> tuple[Tensor, Tensor, Tensor]:
        """The larger and smaller log tail at the limits, and whether they are upper tails.

        Far out, only the tail on that side keeps its digits.
        """
        nothing, everything = as_tensor(-math.inf), as_tensor(0.0)
        low = self._log_tails("low") if "low" in self._given else (nothing, everything)
        high = self._log_tails("high") if "high" in self._given else (everything, nothing)
        upper = low[1] < high[0]
        return torch.where(upper, low[1], high[0]), torch.where(upper, high[1], low[0]), upper

    def _log_prob(self, value: Tensor) -> Tensor:
        if len(self._given) == 2:
            log_mass = (
                self._log_tails("low")[1] if "low" in self._given else self._log_tails("high")[0]
            )
        else:
            larger, smaller, _ = self._ends
            log_mass = larger + torch.log(-torch.expm1(smaller - larger))
        return self.base.score(value, in_support=True) - log_mass  # type: ignore[no-any-return]

    def _draw(self, noise: Noise) -> Tensor:
        larger, smaller, upper = self._ends
        wanted = larger + torch.log1p(noise.uniform() * torch.expm1(smaller - larger))
        value = self._invert(wanted.detach(), upper)
        # One Newton step from the root leaves it in place, and gives it the right gradient.
        below, above = self.base.log_tails(value)
        tail = torch.where(upper, above, below)
        slope = torch.exp(self.base.score(value) - tail).detach() * torch.where(upper, -1, 1)
        nudge = ((wanted - tail) / slope).nan_to_num(0.0, 0.0, 0.0)
        return value + (nudge - nudge.detach())

    def _invert(self, log_tail: Tensor, upper: Tensor) -> Tensor:
        """Where the base's tail has this size, by bisection: that needs no inverse cdf."""
        info = torch.finfo(log_tail.dtype)
        support = self.support
        # Halving on a log scale about zero finds a root of any size to full relative precision.
        unit, reach = info.tiny**0.4, info.max**0.4
        low, high = (
            (as_tensor(getattr(support, name, default)).detach() / unit).asinh()
            + torch.zeros_like(log_tail)
            for name, default in (("lower_bound", -reach), ("upper_bound", reach))
        )
        with torch.no_grad():
            for _ in range(8 * log_tail.itemsize - 8):
                middle = (low + high) / 2
                below, above = self.base.log_tails(unit * middle.sinh())
                too_far = torch.where(upper, above < log_tail, below > log_tail)
                low, high = torch.where(too_far, low, middle), torch.where(too_far, middle, high)
        return torch.sinh((low + high) / 2).mul(unit)


class TruncatedNormal(Truncated):
    """Normal(`loc`, `scale`) restricted to lie between `low` and `high`. Either may be left out."""

    def __init__(
        self, loc: Value, scale: Value, low: Value | None = None, high: Value | None = None
    ) -> None:
        super().__init__(Normal(loc, scale), low, high)

    def _invert(self, log_tail: Tensor, upper: Tensor) -> Tensor:
        # Past where exp underflows, start from the tail's leading term. Newton steps finish it.
        floor = math.log(torch.finfo(log_tail.dtype).tiny) + 5
        standard = torch.where(
            log_tail > floor, torch.special.ndtri(log_tail.exp()), -torch.sqrt(-2 * log_tail)
        )
        unit = Normal(0.0, 1.0)
        for _ in range(2):
            tail = unit.log_tails(standard)[0]
            standard = standard - (
                (tail - log_tail) * torch.exp(tail - unit.score(standard))
            ).nan_to_num(0.0)
        return (self.base.loc + self.base.scale * torch.where(upper, -standard, standard)).detach()  # type: ignore[no-any-return]


class Censored(_OfScalar):
    """What an instrument with limits reports: `base`, but never below `low` or above `high`.

    An observation at or beyond a limit scores the probability of passing it.
    """

    only_observed = True

    @property
    def support(self) -> Constraint:
        return constraints.real

    def _draw(self, noise: Noise) -> Tensor:
        value: Tensor = self.base.draw(noise.shape, noise.generator)
        for name, tighter in (("low", torch.maximum), ("high", torch.minimum)):
            value = tighter(value, self.parameters[name]) if name in self._given else value
        return value

    def _log_prob(self, value: Tensor) -> Tensor:
        beyond = [
            (compare(value, self.parameters[name]), self._log_tails(name)[side])
            for side, (name, compare) in enumerate((("low", torch.le), ("high", torch.ge)))
            if name in self._given
        ]
        # Where the density is not used, it is taken at 1, so that its gradient is not NaN.
        inner = value
        for censored, _ in beyond:
            inner = torch.where(censored, 1.0, inner)
        log_prob: Tensor = self.base.score(inner)
        for censored, log_mass in beyond:
            log_prob = torch.where(censored, log_mass, log_prob)
        return log_prob


class Ordered(Distribution):
    """`size` independent draws from `base`, sorted. It tells the parts of a mixture apart."""

    event_dim = 1
    _checks_itself = True

    def __init__(self, base: Distribution, size: int) -> None:
        require_distribution(base, "Ordered")
        base = base.for_this_run()
        if base.shape or base.is_discrete or not base.proper:
            raise ModelError("Ordered needs a proper, continuous base with scalar parameters.")
        super().__init__(base=base)
        self.size, self.moving_support = size, base.moving_support

    @property
    def support(self) -> Constraint:
        return Increasing(self.base.support)

    @property
    def event_shape(self) -> Shape:
        return (self.size,)

    def _draw(self, noise: Noise) -> Tensor:
        return self.base.draw(noise.shape, noise.generator).sort(-1).values  # type: ignore[no-any-return]

    def _log_prob(self, value: Tensor) -> Tensor:
        return self.base.score(value, in_support=True).sum(-1) + math.lgamma(self.size + 1)  # type: ignore[no-any-return]
