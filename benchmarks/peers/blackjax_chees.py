"""BlackJAX's ChEES-HMC: an ensemble on each device, in whitened coordinates.

ChEES learns no dense metric, so it adapts twice: whitened by a Laplace approximation, and then by
the covariance of the first round's draws.
"""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from peers import jax_devices as devices
from peers import jax_start
from peers.jax_target import Target

WARMUP = 100
ACCEPTANCE = {"gp_pois_regr-gp_pois_regr": 0.85, "one_comp_mm_elim_abs": 0.85}
# Too many unknowns for the draws to improve on the Laplace covariance.
ONE_ROUND = {"lorenz96"}


def prepare(name, data, width=8, batch=25):
    """Each device runs `width` chains, for `batch` steps a call."""
    target = Target(name, data)
    laplace = jax_start.prepare(name, target)
    rules = {}

    def whitened(centre, root):
        return lambda z: target.log_density(centre + root @ z)

    def adapt(key, z, centre, root):
        adaptation = blackjax.chees_adaptation(
            whitened(centre, root),
            width,
            target_acceptance_rate=ACCEPTANCE.get(name, 0.75),
            max_leapfrog_steps=128,
            adaptation_info_fn=lambda chains, *_: chains,
        )
        (chains, tuned), path = adaptation.run(
            key, z, 0.5, optax.adam(0.1, b1=0, b2=0.95), WARMUP, max_sampling_steps=2**20
        )
        rules.update({k: tuned.pop(k) for k in ("next_random_arg_fn", "integration_steps_fn")})
        return (chains, tuned, centre, root), centre + path.position @ root.T

    def advance(key, state):
        chains, tuned, centre, root = state
        kernel = jax.vmap(blackjax.dynamic_hmc(whitened(centre, root), **tuned, **rules).step)

        def step(chains, keys):
            chains, _ = kernel(keys, chains)
            return chains, centre + chains.position @ root.T

        chains, positions = jax.lax.scan(step, chains, jax.random.split(key, (batch, width)))
        return (chains, tuned, centre, root), target.values(jnp.swapaxes(positions, 0, 1))

    key, shape = devices.keys(np.random.default_rng(0)), (devices.COUNT, width, target.size)
    frame = devices.replicate(np.zeros(target.size), np.eye(target.size))
    adapt, (state, _) = devices.compiled(adapt, key, np.zeros(shape), *frame)
    advance, _ = devices.compiled(advance, key, devices.blank(state))

    def sample(seed, batches):
        rng = np.random.default_rng(seed)
        z = rng.uniform(-1, 1, shape)
        state, path = adapt(devices.keys(rng), z, *devices.replicate(*laplace(seed)))
        if name not in ONE_ROUND:
            path = np.asarray(path)
            settled = path[:, WARMUP // 3 :].reshape(-1, target.size)
            centre, root = settled.mean(0), np.linalg.cholesky(np.cov(settled.T))
            z = (path[:, -1] - centre) @ np.linalg.inv(root).T
            state, _ = adapt(devices.keys(rng), z, *devices.replicate(centre, root))
        draws, seconds = devices.collect(advance, state, rng, batches)
        return draws, {"sampling": seconds}

    return sample
