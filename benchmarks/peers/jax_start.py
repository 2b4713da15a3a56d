"""A Laplace approximation, which starts the JAX chains and whitens their coordinates.

From their default starts, chains stick in Lotka-Volterra's minor modes and need a longer warm-up.
"""

import jax
import numpy as np
from scipy.optimize import minimize

CANDIDATES = 256
CLIMBS = 4
MORE_CLIMBS = {"hudson_lynx_hare-lotka_volterra": 16}


def prepare(name, target):
    """Compile, and return a function from a seed to the mode and a root of the covariance."""
    draw = target.draw_prior.lower(np.zeros(2, np.uint32)).compile()
    slope = jax.jit(jax.value_and_grad(target.log_density)).lower(np.zeros(target.size)).compile()

    def loss(position):
        value, gradient = (-np.asarray(part) for part in slope(position))
        return (value, gradient) if np.isfinite(value + gradient.sum()) else (1e100, 0 * position)

    def laplace(seed):
        keys = np.random.default_rng(seed).integers(2**32, size=(CANDIDATES, 2), dtype=np.uint32)
        starts = sorted((np.asarray(draw(key)) for key in keys), key=lambda x: loss(x)[0])
        best = starts[: MORE_CLIMBS.get(name, CLIMBS)]
        peaks = [minimize(loss, start, jac=True, method="L-BFGS-B") for start in best]
        mode = min(peaks, key=lambda peak: peak.fun).x
        nudges = 1e-5 * np.eye(target.size)
        hessian = np.array([loss(mode + h)[1] - loss(mode - h)[1] for h in nudges]) / 2e-5
        curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        return mode, np.linalg.cholesky(axes / np.abs(curvatures) @ axes.T)

    return laplace
