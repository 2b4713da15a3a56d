"""torch's distributions, made safe to batch, for numbers, arrays, tensors and DataArrays."""

from torch.distributions import constraints

from mizzle.dist.base import Distribution
from mizzle.dist.bounded import Censored, Flat, Ordered, Truncated, TruncatedNormal
from mizzle.dist.continuous import (
    Beta, Cauchy, Chi2, Exponential, FisherSnedecor, Gamma, GeneralizedPareto, Gumbel, HalfCauchy,
    HalfNormal, InverseGamma, Kumaraswamy, Laplace, LogNormal, Normal, Pareto, StudentT, Uniform,
    VonMises, Weibull,
)
from mizzle.dist.correlated import CorrelatedNormal
from mizzle.dist.discrete import (
    Bernoulli, Binomial, Categorical, Geometric, Multinomial, NegativeBinomial, OneHotCategorical,
    Poisson,
)
from mizzle.dist.mixture import MixtureSameFamily
from mizzle.dist.multivariate import (
    Dirichlet, LKJCholesky, LowRankMultivariateNormal, MultivariateNormal,
)

__all__ = ["CorrelatedNormal","Censored", "Flat", "Ordered", "Truncated", "TruncatedNormal",
    "Bernoulli", "Beta", "Binomial", "Categorical", "Cauchy", "Chi2", "Dirichlet", "Distribution",
    "Exponential", "FisherSnedecor", "Gamma", "GeneralizedPareto", "Geometric", "Gumbel",
    "HalfCauchy", "HalfNormal", "InverseGamma", "Kumaraswamy", "LKJCholesky", "Laplace",
    "LogNormal", "LowRankMultivariateNormal", "MixtureSameFamily", "Multinomial",
    "MultivariateNormal", "NegativeBinomial", "Normal", "OneHotCategorical", "Pareto", "Poisson",
    "StudentT", "Uniform", "VonMises", "Weibull", "constraints",
]
