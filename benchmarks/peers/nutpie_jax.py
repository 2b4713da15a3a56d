"""nutpie calling the whitened JAX density: quick to start, with a Python call for each gradient."""

import jax
import numpy as np
from nutpie.compiled_pyfunc import from_pyfunc
from peers import jax_start, nutpie_chains
from peers.jax_target import Target

# The whitening is already a dense metric. These are far enough from Gaussian to learn another.
LOW_RANK = {"gp_pois_regr-gp_pois_regr", "one_comp_mm_elim_abs"}

jax.config.update("jax_cpu_enable_async_dispatch", False)


def prepare(name, data):
    target = Target(name, data)
    laplace = jax_start.prepare(name, target)
    slope = jax.jit(jax.value_and_grad(target.log_density)).lower(np.zeros(target.size)).compile()
    values = jax.jit(target.values).lower(np.zeros((1, nutpie_chains.BATCH, target.size))).compile()

    def sample(seed, batches):
        mode, root = laplace(seed)

        def log_density(z):
            value, gradient = slope(mode + root @ z)
            return float(value), np.asarray(gradient) @ root

        model = from_pyfunc(
            target.size,
            lambda: log_density,
            lambda *_: lambda z: {"position": mode + root @ z},
            [np.dtype("float64")],
            [(target.size,)],
            ["position"],
            make_initial_point_fn=lambda key: np.random.default_rng(key).uniform(
                -1, 1, target.size
            ),
        )
        # One core, as two threads lose more to the interpreter lock than they gain.
        found, notes = nutpie_chains.run(model, name, seed, batches, name in LOW_RANK, cores=1)
        positions = found["position"]
        parts = [values(p) for p in positions.reshape(-1, 1, nutpie_chains.BATCH, target.size)]
        joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        return {k: v.reshape(*positions.shape[:2], *v.shape[2:]) for k, v in joined.items()}, notes

    return sample
