"""The peers' environment, and fresh processes for each library."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
DEVICES = min(4, os.cpu_count())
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


def install(folder):
    """Create the peers' environment, unless it already holds these requirements."""
    wanted, installed = HERE / "peers/requirements.txt", folder / "requirements.txt"
    if installed.exists() and installed.read_text() == wanted.read_text():
        return
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/python", "-m", "pip", "install", "--requirement", wanted]
    subprocess.run(pip, check=True, stdout=sys.stderr)
    shutil.copyfile(wanted, installed)


class Launcher:
    def __init__(self, folder, seed, limit):
        self.python, self.seed, self.limit = folder / "bin/python", seed, limit
        self.cache = folder / "benchmark-cache"
        self.cache.mkdir(exist_ok=True)
        self.settings = {
            "JAX_ENABLE_X64": "1",
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(DEVICES),
            # Spare threads: batched Cholesky factors deadlock when devices hold them all.
            "PJRT_NPROC": str(2 * DEVICES),
            "JAX_COMPILATION_CACHE_DIR": str(self.cache / "jax"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            # Compiles a whole scan to one kernel: 25 times faster on Lotka-Volterra.
            "XLA_FLAGS": "--xla_backend_extra_options="
            "xla_cpu_small_while_loop_byte_threshold=1000000",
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
            began = time.perf_counter()
            try:
                done = subprocess.run(
                    command,
                    env=os.environ | settings,
                    capture_output=True,
                    text=True,
                    timeout=limit,
                )
            except subprocess.TimeoutExpired:
                raise NoAnswerError(f"over {limit:.0f}") from None
            seconds = time.perf_counter() - began
            if done.returncode:
                print(f"{library} failed on {problem}:\n{done.stderr[-2000:]}", file=sys.stderr)
                raise NoAnswerError("failed")
            with np.load(out) as saved:
                draws = dict(saved)
        notes = json.loads(str(draws.pop("_notes")))
        return Run(seconds, draws, notes)
