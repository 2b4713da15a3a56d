"""Distributions of one variable on the real line or an interval, with torch's arguments.

Those that torch builds by transforming another have densities of their own, here and among the
positive ones. torch's take several times the operations, and import SymPy.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from mizzle.dist.base import Distribution
from mizzle.dist.noise import Noise
from mizzle.execution.tensors import Value

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Normal(Distribution):
    """The Gaussian with mean `loc` and standard deviation `scale`."""

    _checks_itself = True

    def __init__(self, loc: Value, scale: Value) -> None:
        super().__init__(loc=loc, scale=scale)

    def _draw(self, noise: Noise) -> Tensor:
        return torch.addcmul(self.loc, self.scale, noise.normal())

    def _log_prob(self, value: Tensor) -> Tensor:
        standard = (value - self.loc) / self.scale
        return torch.addcmul(-HALF_LOG_2PI - self.scale.log(), standard, standard, value=-0.5)

    def log_tails(self, value: Tensor) -> tuple[Tensor, Tensor]:
        standard = (value - self.loc) / self.scale
        return _log_normal_cdf(standard), _log_normal_cdf(-standard)


def _log_normal_cdf(standard: Tensor) -> Tensor:
    # torch.special.log_ndtr has no rule for vmap, and would run one row at a time.
    size = torch.where(standard < 0, -standard, standard) * 0.5**0.5
    log_tail = torch.log(torch.special.erfcx(size) / 2) - size.square()
    return torch.where(standard < 0, log_tail, torch.log1p(-log_tail.exp()))


class Cauchy(Distribution):
    """With median `loc`, and quartiles `scale` to each side. It has no mean."""

    _checks_itself = True

    def __init__(self, loc: Value, scale: Value) -> None:
        super().__init__(loc=loc, scale=scale)


class StudentT(Distribution):
    """Like a normal about `loc` of width `scale`, with tails that grow heavier as `df` falls."""

    def __init__(self, df: Value, loc: Value = 0.0, scale: Value = 1.0) -> None:
        super().__init__(df=df, loc=loc, scale=scale)

    def _draw(self, noise: Noise) -> Tensor:
        standard = noise.normal() * torch.rsqrt(2 * noise.gamma(self.df / 2) / self.df)
        return torch.addcmul(self.loc, self.scale, standard)

    # Before 2.13, torch's class validates an inner Chi2, which raises for one bad row.
    def _log_prob(self, value: Tensor) -> Tensor:
        df, power = self.df, (self.df + 1) / 2
        peak = power.lgamma() - (df / 2).lgamma() - torch.log(math.pi * df) / 2 - self.scale.log()
        return torch.addcmul(
            peak, power, torch.log1p(((value - self.loc) / self.scale).square() / df), value=-1
        )


class Laplace(Distribution):
    """The density falls by a factor of e with each `scale` from `loc`."""

    def __init__(self, loc: Value, scale: Value) -> None:
        super().__init__(loc=loc, scale=scale)


class Gumbel(Distribution):
    """For maxima: the chance of staying under x is exp(-exp((`loc` - x) / `scale`))."""

    def __init__(self, loc: Value, scale: Value) -> None:
        super().__init__(loc=loc, scale=scale)

    def _draw(self, noise: Noise) -> Tensor:
        return torch.addcmul(self.loc, self.scale, -noise.exponential().log())

    def _log_prob(self, value: Tensor) -> Tensor:
        below = (self.loc - value) / self.scale
        return torch.sub(below - below.exp(), self.scale.log())


class Uniform(Distribution):
    """The same density everywhere from `low` to `high`."""

    moving_support = True

    def __init__(self, low: Value, high: Value) -> None:
        super().__init__(low=low, high=high)

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return {}

    def parameter_checks(self) -> Iterator[tuple[str, Tensor]]:
        yield "high", self.high > self.low

    @property
    def support(self) -> Constraint:
        return constraints.interval(self.low, self.high)

    def _log_prob(self, value: Tensor) -> Tensor:
        return torch.zeros_like(value) - torch.log(self.high - self.low)


class Beta(Distribution):
    """A share, with mean `concentration1` / (`concentration1` + `concentration0`)."""

    def __init__(self, concentration1: Value, concentration0: Value) -> None:
        super().__init__(concentration1=concentration1, concentration0=concentration0)

    def _draw(self, noise: Noise) -> Tensor:
        successes = noise.gamma(self.concentration1)
        return successes / (successes + noise.gamma(self.concentration0))


class Kumaraswamy(Distribution):
    """A share. The chance of passing x is (1 - x ** `concentration1`) ** `concentration0`."""

    def __init__(self, concentration1: Value, concentration0: Value) -> None:
        super().__init__(concentration1=concentration1, concentration0=concentration0)

    def _draw(self, noise: Noise) -> Tensor:
        power = -torch.expm1(-noise.exponential() / self.concentration0)
        return power.pow(1 / self.concentration1)

    def _log_prob(self, value: Tensor) -> Tensor:
        first, second = self.concentration1, self.concentration0
        ends = torch.xlogy(first - 1, value) + torch.special.xlog1py(second - 1, -(value**first))
        return torch.log(first * second).add(ends)


class GeneralizedPareto(Distribution):
    """Excesses over the threshold `loc`, of size `scale`. `concentration` is the shape."""

    moving_support = True

    def __init__(self, loc: Value, scale: Value, concentration: Value) -> None:
        super().__init__(loc=loc, scale=scale, concentration=concentration)

    @property
    def support(self) -> Constraint:
        """torch's ends at infinity, which no map reaches. Past a true end the density is NaN."""
        return constraints.greater_than_eq(self.loc)

    # Before 2.13, torch's own works only in float32.
    def _log_prob(self, value: Tensor) -> Tensor:
        standard, shape = (value - self.loc) / self.scale, self.concentration
        flat = shape.abs() < torch.finfo(shape.dtype).eps
        safe = torch.where(flat, 1.0, shape)
        tail = torch.where(
            flat, standard - shape * standard**2 / 2, torch.log1p(shape * standard) / safe
        )
        return torch.sub(-self.scale.log(), (1 + shape) * tail)


class VonMises(Distribution):
    """An angle in radians about `loc`, with a variance of about 1 / `concentration`.

    Draws lie in [-pi, pi]; any angle can be observed.
    """

    def __init__(self, loc: Value, concentration: Value) -> None:
        super().__init__(loc=loc, concentration=concentration)

    @property
    def support(self) -> Constraint:
        return constraints.interval(-math.pi, math.pi)

    def score(self, value: Tensor, *, in_support: bool = False) -> Tensor:
        return super().score(value, in_support=True)

    def _log_prob(self, value: Tensor) -> Tensor:
        log_normaliser = torch.log(2 * math.pi * torch.special.i0e(self.concentration))
        return (torch.cos(value - self.loc) - 1).mul(self.concentration) - log_normaliser

    def _draw(self, noise: Noise) -> Tensor:
        # Best and Fisher's rejection sampler accepts at least 65% of the time, so a fixed number
        # of tries, which batches where a loop would not, fails less than once in 1e14.
        tries = Noise((32, *noise.shape), noise.generator)
        kappa = self.concentration
        tau = 1 + torch.sqrt(1 + 4 * kappa**2)
        rho = 2 * kappa / (tau + torch.sqrt(2 * tau))
        radius = (1 + rho**2) / (2 * rho)
        angle = math.pi * (2 * tries.uniform() - 1)
        cosine = (1 + radius * angle.cos()) / (radius + angle.cos())
        excess = kappa * (radius - cosine)
        accepted = torch.log(excess / tries.uniform()) + 1 >= excess
        first = accepted.to(torch.uint8).argmax(0, keepdim=True)
        offset = (angle.sign() * cosine.clamp(-1, 1).acos()).gather(0, first)[0]
        return torch.remainder(offset + self.loc + math.pi, 2 * math.pi) - math.pi
