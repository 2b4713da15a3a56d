"""The abrupt-4xCO2 posterior by NumPyro's NUTS, on a compiled Kalman filter in JAX.

Takes a CSV file of year, tas and rndt, and the log-normal priors as JSON. Prints JSON.
"""

import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer.hmc import hmc

jax.config.update("jax_enable_x64", True)
WARMUP, BATCH, ESS = 300, 100, 1000


def log_likelihood(p, record):
    first, second, third = p["feedback"], p["coupling_2"], p["coupling_3"]
    deep, forcing = p["efficacy"] * third, p["forcing_4xco2"]
    capacities = jnp.array([1, p["capacity_1"], p["capacity_2"], p["capacity_3"]])
    heating = jnp.array(
        [
            [-p["forcing_decay"], 0, 0, 0],
            [1, -first - second, second, 0],
            [0, second, -second - deep, deep],
            [0, 0, third, -third],
        ]
    )
    drift, eye = heating / capacities[:, None], jnp.eye(4)
    rows = jnp.stack([eye[1], heating[1:].sum(0)])
    white = jnp.diag(jnp.array([p["forcing_noise"], p["surface_noise"], 0, 0]) / capacities) ** 2
    lyapunov = jnp.kron(drift, eye) + jnp.kron(eye, drift)
    stationary = jnp.linalg.solve(lyapunov, -white.ravel()).reshape(4, 4)
    step = jax.scipy.linalg.expm(drift)
    noise = stationary - step @ stationary @ step.T
    settled = forcing * jnp.array([0, 1, 1, 1]) / first

    # Sums of products fuse into one loop, where small matrix products would each be a call.
    def times(a, b):
        return (a[:, :, None] * b).sum(1)

    def year(state, seen):
        mean, covariance = state
        shared = times(covariance, rows.T)
        (a, b), (_, c) = times(rows, shared)
        determinant = a * c - b * b
        inverse = jnp.array([[c, -b], [-b, a]]) / determinant
        surprise, gain = seen[:, None] - times(rows, mean), times(shared, inverse)
        mean = times(step, mean + times(gain, surprise))
        covariance = times(times(step, covariance - times(gain, shared.T)), step.T)
        misfit = (surprise * times(inverse, surprise)).sum()
        return (mean, (covariance + covariance.T) / 2 + noise), misfit + jnp.log(determinant)

    start = (-step @ settled[:, None], stationary)
    return -0.5 * jax.lax.scan(year, start, record - jnp.array([forcing / first, 0]))[1].sum()


def main(path, priors):
    record = jnp.asarray(np.loadtxt(path, delimiter=",", skiprows=1)[:, 1:])
    centre, spread = np.array(list(priors.values())).T

    def potential(z):
        params = dict(zip(priors, jnp.exp(centre + spread * z), strict=True))
        return z @ z / 2 - log_likelihood(params, record)

    begin, kernel = hmc(potential)
    state = begin(jnp.zeros(len(priors)), WARMUP, dense_mass=True, rng_key=jax.random.key(0))

    @jax.jit
    def advance(state):
        return jax.lax.scan(lambda s, _: (new := kernel(s), new.z), state, length=BATCH)

    advance = advance.lower(state).compile()
    compiled, draws = time.process_time(), []
    for _ in range(WARMUP // BATCH):
        state, _ = advance(state)
    while len(draws) < ESS or effective_sample_size(np.array(draws)[None]).min() < ESS:
        state, batch = advance(state)
        draws.extend(np.asarray(batch))
    values = dict(zip(priors, np.exp(centre + spread * np.array(draws)).T, strict=True))
    moments = {name: [value.mean(), value.std()] for name, value in values.items()}
    print(json.dumps({"sampling": time.process_time() - compiled, "moments": moments}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
