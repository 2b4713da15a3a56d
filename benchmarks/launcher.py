"""A fresh process for each library, with the peers' best settings."""

import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import ProcessError, peer_python, process

HERE = Path(__file__).parent
DEVICES = min(4, os.cpu_count())
JAX_SETTINGS = {
    "JAX_ENABLE_X64": "1",
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": str(DEVICES),
    # Spare threads: batched Cholesky factors deadlock when devices hold them all.
    "PJRT_NPROC": str(2 * DEVICES),
    # Compiles a whole scan to one kernel: 25 times faster on Lotka-Volterra.
    "XLA_FLAGS": "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000",
}
MODULES = {
    "mizzle": "fit_mizzle",
    "numpyro": "peers.numpyro_nuts",
    "blackjax-smc": "peers.blackjax_smc",
    "blackjax-chees": "peers.blackjax_chees",
    "nutpie-jax": "peers.nutpie_jax",
    "nutpie-numba": "peers.nutpie_numba",
    "pyro": "peers.pyro_svi",
}


class NoAnswerError(Exception):
    """A run crashed or ran out of time. The message is short enough for a table."""


@dataclass
class Run:
    seconds: float
    draws: dict
    notes: dict


class Launcher:
    def __init__(self, seed, limit):
        self.python, self.seed, self.limit = peer_python("general"), seed, limit
        self.cache = self.python.parents[1] / "benchmark-cache"
        self.cache.mkdir(exist_ok=True)
        self.settings = JAX_SETTINGS | {
            "JAX_COMPILATION_CACHE_DIR": str(self.cache / "jax"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "PYTENSOR_FLAGS": f"base_compiledir={self.cache / 'pytensor'}",
            # The chains already fill the cores.
            "OPENBLAS_NUM_THREADS": "1",
        }

    def run(self, library, problem, limit=None, **job):
        """Run `worker.main` with the arguments in `job`, timing it from start to exit."""
        limit = limit or self.limit
        python, settings = (
            (sys.executable, {}) if library == "mizzle" else (self.python, self.settings)
        )
        with tempfile.TemporaryDirectory() as folder:
            out = str(Path(folder, "draws.npz"))
            job = {
                "module": MODULES[library],
                "problem": problem,
                "out": out,
                "seed": self.seed,
            } | job
            command = [python, HERE / "worker.py", json.dumps(job)]
            try:
                _, cost = process(*command, limit=limit, environment=settings)
            except ProcessError as error:
                if str(error).startswith("over"):
                    raise NoAnswerError(f"over {limit:.0f}") from None
                print(f"{library} failed on {problem}: {error}", file=sys.stderr)
                raise NoAnswerError("failed") from None
            with np.load(out) as saved:
                draws = dict(saved)
        notes = json.loads(str(draws.pop("_notes")))
        return Run(cost.wall, draws, notes)
