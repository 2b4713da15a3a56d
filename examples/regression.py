"""A straight line or a cubic? The evidence decides. Both have a closed form to check against."""

import functools

import numpy as np
from scipy import stats

import mizzle as mz
from mizzle import dist

PRIOR, ERROR = 2.0, 0.5
X = np.linspace(-2, 2, 30)
Y = np.random.default_rng(0).normal(0.5 + X - 0.3 * X**3, ERROR)


def polynomial(degree):
    weights = mz.sample("weights", dist.Normal(0, PRIOR), dims={"power": np.arange(degree + 1)})
    mz.sample("y", dist.Normal(np.vander(X, degree + 1, increasing=True) @ weights, ERROR), obs=Y)


def compare(degree, seed=0):
    """The posterior beside the exact one, the log evidence, and its exact value."""
    fit = mz.infer(functools.partial(polynomial, degree), seed=seed, progress=False)
    design = np.vander(X, degree + 1, increasing=True)
    covariance = np.linalg.inv(design.T @ design / ERROR**2 + np.eye(degree + 1) / PRIOR**2)
    table = mz.summary(fit)[["mean", "sd"]].assign(
        exact_mean=covariance @ design.T @ Y / ERROR**2, exact_sd=np.sqrt(covariance.diagonal())
    )
    marginal = PRIOR**2 * design @ design.T + ERROR**2 * np.eye(len(X))
    return table, fit.attrs["log_evidence"], stats.multivariate_normal(cov=marginal).logpdf(Y)


if __name__ == "__main__":
    for degree in (1, 3):
        table, evidence, exact = compare(degree)
        print(
            f"Degree {degree}: log evidence {evidence:.3f}, exactly {exact:.3f}\n{table.round(3)}"
        )
