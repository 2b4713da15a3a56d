"""nutpie on a PyMC model compiled by numba: slow to start, with no Python in the sampling loop."""

import nutpie
import pymc as pm
from peers import nutpie_chains
from peers.pymc_models import MODELS

DIAGONAL = {"eight_schools_noncentered", "gp_pois_regr-gp_regr", "low_dim_gauss_mix"}
# From PyMC's jittered starts, some chains stay in a minor mode of these.
STARTS = {
    "arma-arma11": {"mu": 0, "phi": 0.5, "theta": 0, "sigma": 1},
    "hudson_lynx_hare-lotka_volterra": {"theta": [0.5, 0.03, 0.8, 0.03], "z_init": [30, 4]},
    "low_dim_gauss_mix": {"mu": [-2, 2]},
    "lorenz96": {},
}


def prepare(name, data):
    with pm.Model(check_bounds=False) as model:
        MODELS[name](data)
    starts = {"initial_points": STARTS[name], "jitter_rvs": set()} if name in STARTS else {}
    compiled = nutpie.compile_pymc_model(model, backend="numba", **starts)
    return lambda seed, batches: nutpie_chains.run(
        compiled, name, seed, batches, low_rank=name not in DIAGONAL
    )
