"""The energy-balance posterior to an ESS of 100,000: SMC with 262,144 particles."""

from functools import partial

import numpy as np
from problems import energy_balance
from reference import energy_balance_data

import mizzle as mz

NAMES = ("feedback", "exchange", "efficacy", "forcing")
CHAINS, WARMUP, DRAWS = 4096, 100, 25


def prepare(device: str):
    model = partial(energy_balance, energy_balance_data())

    def run():
        fit = mz.infer(
            model, "smc", particles=2**18, ess=100_000, seed=0, device=device, progress=False
        )
        return np.array([fit["posterior"][name].mean() for name in NAMES])

    return run


def prepare_peer(device: str):
    """NumPyro's NUTS on many chains at once, whitened by a Laplace fit, and compiled ahead."""
    import jax

    jax.config.update("jax_enable_x64", True)
    from numpyro.infer.hmc import hmc
    from peers import jax_start
    from peers.jax_target import Target

    target = Target("energy_balance", energy_balance_data())
    laplace = jax_start.prepare("energy_balance", target)
    begin, kernel = hmc(
        potential_fn_gen=lambda mode, root: lambda z: -target.log_density(mode + root @ z)
    )

    def chain(key, mode, root):
        def step(state, _):
            state = kernel(state, model_args=(mode, root))
            return state, mode + root @ state.z

        start = jax.random.normal(key, (target.size,))
        options = {"adapt_mass_matrix": False, "max_tree_depth": 5, "rng_key": key}
        state = begin(start, WARMUP, model_args=(mode, root), **options)
        return jax.lax.scan(step, state, length=WARMUP + DRAWS)[1][WARMUP:]

    keys = jax.random.split(jax.random.PRNGKey(0), CHAINS)
    sample = jax.jit(lambda *frame: target.values(jax.vmap(chain, (0, None, None))(keys, *frame)))
    sample = sample.lower(np.zeros(target.size), np.eye(target.size)).compile()

    def run():
        draws = sample(*laplace(0))
        return np.array([draws[name].mean() for name in NAMES])

    return run
