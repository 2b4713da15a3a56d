"""Sample a model that nutpie has compiled, with a chain on each core."""

import os
import time

import numpy as np
import nutpie
import pyarrow

BATCH = 100
WARMUP = 300
ACCEPTANCE = {"gp_pois_regr-gp_pois_regr": 0.9, "one_comp_mm_elim_abs": 0.9}


def run(compiled, name, seed, batches, low_rank, cores=None):
    """Each variable with axes chain, draw and element, and the seconds spent after warm-up."""
    began = time.perf_counter()
    trace = nutpie.sample(
        compiled,
        draws=BATCH * batches,
        tune=WARMUP,
        chains=int(os.environ["JAX_NUM_CPU_DEVICES"]),
        cores=cores,
        seed=seed,
        progress_bar=False,
        target_accept=ACCEPTANCE.get(name, 0.8),
        return_raw_trace=True,
        low_rank_modified_mass_matrix=low_rank,
        **({"mass_matrix_eigval_cutoff": 2} if low_rank else {}),
    )
    seconds = time.perf_counter() - began
    chains, stats = (list(map(pyarrow.record_batch, part)) for part in trace.get_arrow_trace())
    leaps = np.array([chain["n_steps"].to_numpy() for chain in stats])
    draws = {
        label: np.stack([_array(chain[label])[WARMUP:] for chain in chains])
        for label in chains[0].column_names
    }
    # nutpie has one clock for both phases, so it is shared out by their gradient calls.
    return draws, {"sampling": seconds * leaps[:, WARMUP:].sum() / leaps.sum()}


def _array(column):
    if pyarrow.types.is_floating(column.type):
        return column.to_numpy()
    return column.flatten().to_numpy().reshape(len(column), -1)
