"""Distributions of one positive variable, with torch's names and arguments."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from mizzle.dist.base import Distribution
from mizzle.dist.continuous import HALF_LOG_2PI, Normal, StudentT
from mizzle.dist.noise import Noise
from mizzle.execution.tensors import Value


class LogNormal(Distribution):
    """A value whose natural logarithm is normal, with mean `loc` and deviation `scale`."""

    _checks_itself = True

    def __init__(self, loc: Value, scale: Value) -> None:
        super().__init__(loc=loc, scale=scale)

    def _draw(self, noise: Noise) -> Tensor:
        return Normal(self.loc, self.scale)._draw(noise).exp()

    def _log_prob(self, value: Tensor) -> Tensor:
        logarithm = value.log()
        return Normal(self.loc, self.scale)._log_prob(logarithm) - logarithm

    def log_tails(self, value: Tensor) -> tuple[Tensor, Tensor]:
        logarithm = value.clamp(min=torch.finfo(value.dtype).tiny).log()
        return Normal(self.loc, self.scale).log_tails(logarithm)


class HalfNormal(Distribution):
    """The size of a normal draw about zero with deviation `scale`."""

    _checks_itself = True

    def __init__(self, scale: Value) -> None:
        super().__init__(scale=scale)

    def _draw(self, noise: Noise) -> Tensor:
        return noise.normal().abs().mul(self.scale)

    def _log_prob(self, value: Tensor) -> Tensor:
        standard = value / self.scale
        peak = math.log(2) - HALF_LOG_2PI - self.scale.log()
        return torch.addcmul(peak, standard, standard, value=-0.5)


class HalfCauchy(Distribution):
    """The size of a Cauchy draw about zero. `scale` is its median."""

    _checks_itself = True

    def __init__(self, scale: Value) -> None:
        super().__init__(scale=scale)

    def _log_prob(self, value: Tensor) -> Tensor:
        peak: Tensor = math.log(2 / math.pi) - self.scale.log()
        return peak - torch.log1p((value / self.scale).square())


class HalfStudentT(Distribution):
    """The size of a Student-t draw about zero, with `df` degrees of freedom and width `scale`."""

    def __init__(self, df: Value, scale: Value = 1.0) -> None:
        super().__init__(df=df, scale=scale)

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return {"df": constraints.positive, "scale": constraints.positive}

    @property
    def support(self) -> Constraint:
        return constraints.nonnegative

    def _draw(self, noise: Noise) -> Tensor:
        return StudentT(self.df, 0.0, self.scale)._draw(noise).abs()

    def _log_prob(self, value: Tensor) -> Tensor:
        return StudentT(self.df, 0.0, self.scale)._log_prob(value) + math.log(2)


class Exponential(Distribution):
    """A waiting time with mean 1 / `rate`."""

    _checks_itself = True

    def __init__(self, rate: Value) -> None:
        super().__init__(rate=rate)


class Gamma(Distribution):
    """With shape `concentration`, and mean `concentration` / `rate`."""

    def __init__(self, concentration: Value, rate: Value) -> None:
        super().__init__(concentration=concentration, rate=rate)

    def _draw(self, noise: Noise) -> Tensor:
        return noise.gamma(self.concentration).div(self.rate)


class Chi2(Distribution):
    """The sum of the squares of `df` standard normal draws."""

    def __init__(self, df: Value) -> None:
        super().__init__(df=df)

    def _draw(self, noise: Noise) -> Tensor:
        return 2 * noise.gamma(self.df / 2)


class InverseGamma(Distribution):
    """One over a draw from Gamma(`concentration`, `rate`)."""

    def __init__(self, concentration: Value, rate: Value) -> None:
        super().__init__(concentration=concentration, rate=rate)

    def _draw(self, noise: Noise) -> Tensor:
        return torch.div(self.rate, noise.gamma(self.concentration))

    def _log_prob(self, value: Tensor) -> Tensor:
        ratio = self.rate / value
        rising = torch.xlogy(self.concentration, ratio) - self.concentration.lgamma()
        return torch.sub(rising, ratio + value.log())


class FisherSnedecor(Distribution):
    """The F distribution: a ratio of variances with `df1` and `df2` degrees of freedom."""

    def __init__(self, df1: Value, df2: Value) -> None:
        super().__init__(df1=df1, df2=df2)

    def _draw(self, noise: Noise) -> Tensor:
        ratio = noise.gamma(self.df1 / 2) / noise.gamma(self.df2 / 2)
        return ratio.mul(self.df2 / self.df1)

    def _log_prob(self, value: Tensor) -> Tensor:
        first, second, odds = self.df1 / 2, self.df2 / 2, self.df1 / self.df2
        log_beta = first.lgamma() + second.lgamma() - (first + second).lgamma()
        rising = first * odds.log() + torch.xlogy(first - 1, value)
        return torch.sub(rising, (first + second) * torch.log1p(odds * value) + log_beta)


class Weibull(Distribution):
    """The chance of passing x is exp(-(x / `scale`) ** `concentration`), as for wind speeds."""

    def __init__(self, scale: Value, concentration: Value) -> None:
        super().__init__(scale=scale, concentration=concentration)

    def _draw(self, noise: Noise) -> Tensor:
        return noise.exponential().pow(1 / self.concentration).mul(self.scale)

    def _log_prob(self, value: Tensor) -> Tensor:
        shape, logarithm = self.concentration, torch.log(value / self.scale)
        return torch.log(shape / self.scale).add(
            (shape - 1) * logarithm - (shape * logarithm).exp()
        )


class Pareto(Distribution):
    """Values above `scale`. The chance of passing x is (`scale` / x) ** `alpha`."""

    moving_support = True

    def __init__(self, scale: Value, alpha: Value) -> None:
        super().__init__(scale=scale, alpha=alpha)

    @property
    def support(self) -> Constraint:
        return constraints.greater_than_eq(self.scale)

    def _draw(self, noise: Noise) -> Tensor:
        return torch.exp(noise.exponential() / self.alpha).mul(self.scale)

    def _log_prob(self, value: Tensor) -> Tensor:
        return torch.log(self.alpha / value).sub(self.alpha * torch.log(value / self.scale))
