"""Run a JAX sampler on every host device, a batch at a time, so that no run length recompiles."""

import time

import jax
import numpy as np

COUNT = jax.local_device_count()


def keys(rng):
    return rng.integers(2**32, size=(COUNT, 2), dtype=np.uint32)


def replicate(*arrays):
    return tuple(np.broadcast_to(array, (COUNT, *np.shape(array))) for array in arrays)


def compiled(function, *examples):
    """`function` mapped over the devices and compiled now, and the shapes of what it returns."""
    lowered = jax.pmap(function).lower(*examples)
    return lowered.compile(), lowered.out_info


def blank(shapes):
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def collect(advance, state, rng, batches, axis=1):
    """The draws of `batches` calls of `advance`, joined along `axis`, and the seconds taken."""
    jax.block_until_ready(state)
    began, found = time.perf_counter(), []
    for _ in range(batches):
        state, values = advance(keys(rng), state)
        found.append(values)
    draws = {
        name: np.concatenate([np.concatenate(np.asarray(values[name])) for values in found], axis)
        for name in found[0]
    }
    return draws, time.perf_counter() - began
