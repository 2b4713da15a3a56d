"""torch's distributions, made safe to batch, for numbers, arrays, tensors and DataArrays."""

from torch.distributions import constraints

from mizzle.dist.base import Distribution
from mizzle.dist.bounded import Censored, Flat, Ordered, Truncated, TruncatedNormal
from mizzle.dist.continuous import (
    Beta,
    Cauchy,
    GeneralizedPareto,
    Gumbel,
    Kumaraswamy,
    Laplace,
    Normal,
    StudentT,
    Uniform,
    VonMises,
)
from mizzle.dist.correlated import CorrelatedNormal
from mizzle.dist.discrete import (
    Bernoulli,
    Binomial,
    Categorical,
    Geometric,
    Multinomial,
    NegativeBinomial,
    OneHotCategorical,
    Poisson,
)
from mizzle.dist.mixture import MixtureSameFamily
from mizzle.dist.multivariate import (
    Dirichlet,
    LKJCholesky,
    LowRankMultivariateNormal,
    MultivariateNormal,
)
from mizzle.dist.positive import (
    Chi2,
    Exponential,
    FisherSnedecor,
    Gamma,
    HalfCauchy,
    HalfNormal,
    HalfStudentT,
    InverseGamma,
    LogNormal,
    Pareto,
    Weibull,
)

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "Chi2",
    "CorrelatedNormal",
    "Dirichlet",
    "Distribution",
    "Exponential",
    "FisherSnedecor",
    "Flat",
    "Gamma",
    "GeneralizedPareto",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "InverseGamma",
    "Kumaraswamy",
    "LKJCholesky",
    "Laplace",
    "LogNormal",
    "LowRankMultivariateNormal",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "OneHotCategorical",
    "Ordered",
    "Pareto",
    "Poisson",
    "StudentT",
    "Truncated",
    "TruncatedNormal",
    "Uniform",
    "VonMises",
    "Weibull",
    "constraints",
]
