"""BlackJAX's adaptive tempered SMC: an independent run on each device for each batch.

Moves are fitted to the particles at every stage: Student-t independence proposals where they are
accepted, and HMC with the particles' covariance as its metric elsewhere.
"""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc import hmc, random_walk
from blackjax.smc.resampling import systematic
from peers import jax_devices as devices
from peers.jax_target import Target

PARTICLES = 1024
FEWER_PARTICLES = {"low_dim_gauss_mix": 512}
FREEDOM = 6
MAX_STAGES = 100
# Moves a stage, and leapfrog steps a move: none for independence proposals.
MOVES = {
    "gp_pois_regr-gp_pois_regr": (4, 10),
    "hudson_lynx_hare-lotka_volterra": (12, 0),
    "one_comp_mm_elim_abs": (8, 0),
    "lorenz96": (1, 4),
}


def independence_move(centre, covariance):
    root = jnp.linalg.cholesky(covariance)
    inverse = jnp.linalg.inv(root)

    def propose(key):
        noise = jax.random.normal(key, (len(centre) + FREEDOM,))
        return centre + root @ noise[FREEDOM:] / jnp.sqrt(jnp.mean(noise[:FREEDOM] ** 2))

    def log_proposal(_, state):
        distance = jnp.sum((inverse @ (state.position - centre)) ** 2)
        return -(FREEDOM + len(centre)) / 2 * jnp.log1p(distance / FREEDOM)

    kernel = random_walk.build_irmh()
    return lambda *arguments: kernel(*arguments, propose, log_proposal), random_walk.init


def hamiltonian_move(covariance, step_size, leaps):
    kernel = hmc.build_kernel()
    return lambda *arguments: kernel(*arguments, step_size, covariance, leaps), hmc.init


def prepare(name, data):
    target = Target(name, data)
    population = FEWER_PARTICLES.get(name, PARTICLES)
    moves, leaps = MOVES.get(name, (4, 0))

    def log_likelihood(position):
        # Finite, because tempering multiplies it by zero.
        return jnp.maximum(target.evaluate(position)[1], -1e30)

    def stage(carry):
        key, state, step_size, count = carry
        centre = state.weights @ state.particles
        covariance = jnp.cov(state.particles.T, aweights=state.weights)
        if leaps:
            move = hamiltonian_move(covariance, step_size, leaps)
        else:
            move = independence_move(centre, covariance)
        smc = blackjax.adaptive_tempered_smc(
            lambda position: target.evaluate(position)[0],
            log_likelihood,
            *move,
            mcmc_parameters={},
            resampling_fn=systematic,
            target_ess=0.5,
            num_mcmc_steps=moves,
        )
        finished = state.tempering_param >= 1
        state, info = smc.step(jax.random.fold_in(key, count), state)
        step_size *= jnp.exp(1.5 * (info.update_info.acceptance_rate.mean() - 0.75))
        # A stage moves and then weights, so one more at full heat leaves equal weights.
        return key, state, step_size, jnp.where(finished, MAX_STAGES, count + 1)

    def run(key, _):
        key, prior_key = jax.random.split(key)
        particles = jax.vmap(target.draw_prior)(jax.random.split(prior_key, population))
        first = key, blackjax.smc.tempered.init(particles), 0.3, 0
        state = jax.lax.while_loop(lambda carry: carry[-1] < MAX_STAGES, stage, first)[1]
        return (), target.values(state.particles[None])

    run, _ = devices.compiled(run, devices.keys(np.random.default_rng(0)), ())

    def sample(seed, batches):
        draws, seconds = devices.collect(run, (), np.random.default_rng(seed), batches, axis=0)
        return draws, {"sampling": seconds, "particles": True}

    return sample
