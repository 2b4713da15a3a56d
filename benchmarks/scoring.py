"""How good a set of draws is, judged by the same code whichever library made it."""

import numpy as np
from arviz_stats.base import array_stats
from reference import errors, moments

TOLERANCE = 0.15


def compared(draws, reference):
    """The variables that the reference covers."""
    return {name: draws[name] for name in {label.split("[")[0] for label in reference}}


def ess(draws, particles):
    """The least effective sample size of any scalar.

    For particles the first axis holds independent runs, and the spread of their means decides.
    """
    sizes = []
    for values in draws.values():
        if particles:
            sizes.append(len(values) * values.var((0, 1)) / values.mean(1).var(0, ddof=1))
        else:
            sizes.append(array_stats.ess(values, chain_axis=0, draw_axis=1, method="bulk"))
    return float(np.nan_to_num(np.concatenate([np.ravel(size) for size in sizes]).min()))


def accuracy(problem, draws, reference):
    """The worst errors in centre and in spread."""
    if not all(np.isfinite(values).all() for values in draws.values()):
        return np.inf, np.inf
    return tuple(float(error) for error in errors(problem, moments(draws), reference))


def is_right(problem, draws, reference):
    return max(accuracy(problem, draws, reference)) <= TOLERANCE
