"""NumPyro's NUTS: a chain on each device, in coordinates whitened by a Laplace approximation."""

import jax
import numpy as np
from numpyro.infer.hmc import hmc
from peers import jax_devices as devices
from peers import jax_start
from peers.jax_target import Target

BATCH = 100
WARMUP = 300
# The whitening is already a dense metric. These are far enough from Gaussian to learn another.
DENSE = {"gp_pois_regr-gp_pois_regr", "one_comp_mm_elim_abs"}
ACCEPTANCE = {"gp_pois_regr-gp_pois_regr": 0.9, "one_comp_mm_elim_abs": 0.9}


def prepare(name, data):
    target = Target(name, data)
    laplace = jax_start.prepare(name, target)
    init_kernel, kernel = hmc(
        potential_fn_gen=lambda mode, root: lambda z: -target.log_density(mode + root @ z)
    )

    def start(key, *frame):
        chain = init_kernel(
            jax.random.uniform(key, (target.size,), minval=-1),
            WARMUP,
            dense_mass=name in DENSE,
            target_accept_prob=ACCEPTANCE.get(name, 0.8),
            model_args=frame,
            rng_key=key,
        )
        return chain, frame

    def advance(_, state):
        chain, (mode, root) = state

        def step(chain, _):
            chain = kernel(chain, model_args=(mode, root))
            return chain, mode + root @ chain.z

        chain, positions = jax.lax.scan(step, chain, length=BATCH)
        return (chain, (mode, root)), target.values(positions[None])

    key = devices.keys(np.random.default_rng(0))
    frame = devices.replicate(np.zeros(target.size), np.eye(target.size))
    start, state = devices.compiled(start, key, *frame)
    advance, _ = devices.compiled(advance, key, devices.blank(state))

    def sample(seed, batches):
        rng = np.random.default_rng(seed)
        state = start(devices.keys(rng), *devices.replicate(*laplace(seed)))
        for _ in range(WARMUP // BATCH):
            state, _ = advance(key, state)
        draws, seconds = devices.collect(advance, state, rng, batches)
        return draws, {"sampling": seconds}

    return sample
