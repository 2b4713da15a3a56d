"""Pyro's SVI with a full-rank Gaussian guide, photographed as it converges.

The best length of a decaying learning rate depends on the accuracy wanted, so fits of doubling
length are made afresh. A snapshot is charged only the seconds of its own fit.
"""

import time
from functools import partial

import numpy as np
import pyro
import torch
from peers.pyro_models import MODELS
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, init_to_median, init_to_value

SHORTEST = 50
SNAPSHOTS = 10
DRAWS = 4000
# Particles, and the first and last learning rates.
SETTINGS = {
    "arma-arma11": (256, 0.2, 0.0002),
    "gp_pois_regr-gp_regr": (256, 0.2, 0.001),
    "low_dim_gauss_mix": (64, 0.2, 0.0002),
}
# Where the prior has no median, or one that makes the recursion unstable.
STARTS = {
    "arma-arma11": {"mu": 0.0, "phi": 0.0, "theta": 0.0},
    "low_dim_gauss_mix": {"mu": [-1.0, 1.0]},
}


def fit(name, model, steps):
    """Yield the seconds spent so far, and draws from the guide."""
    particles, first, last = SETTINGS[name]
    pyro.clear_param_store()
    began, seconds = time.perf_counter(), 0.0
    starts = {label: torch.tensor(value) for label, value in STARTS.get(name, {}).items()}
    guide = AutoMultivariateNormal(model, init_to_value(values=starts, fallback=init_to_median))
    optimiser = pyro.optim.ClippedAdam(
        {"lr": first, "lrd": (last / first) ** (1 / steps), "betas": (0.8, 0.9)}
    )
    loss = Trace_ELBO(particles, vectorize_particles=True, max_plate_nesting=0)
    svi = SVI(model, guide, optimiser, loss)
    for _ in range(SNAPSHOTS):
        for _ in range(steps // SNAPSHOTS):
            svi.step()
        seconds += time.perf_counter() - began
        with torch.no_grad(), pyro.plate("draws", DRAWS):
            draws = guide()
        yield seconds, draws
        began = time.perf_counter()


def prepare(name, data, seconds):
    torch.set_default_dtype(torch.float64)
    # The tensors are too small to repay a second thread.
    torch.set_num_threads(1)
    pyro.enable_validation(False)
    tensors = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in data.items()}
    model = partial(MODELS[name], tensors)
    # The first fit finishes torch's lazy imports.
    list(fit(name, model, SNAPSHOTS))

    def sample(seed, _):
        pyro.set_rng_seed(seed)
        snapshots, steps = [], SHORTEST
        while not snapshots or 2 * snapshots[-1][0] < seconds:
            snapshots += fit(name, model, steps)
            steps *= 2
        clock, draws = zip(*snapshots, strict=True)
        return {k: np.stack([found[k] for found in draws]) for k in draws[0]}, {"clock": clock}

    return sample
