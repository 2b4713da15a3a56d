"""One library on one problem, in a process of its own: writes draws and timings to a file.

A library's module has `prepare(name, data)`, which compiles and returns `sample(seed, batches)`.
That returns arrays with axes chain and draw first, and notes such as its seconds after warm-up.
"""

import importlib
import json
import sys
import time

import numpy as np
from reference import load

MAX_DRAWS = 400_000


def timed(sample, seed, batches):
    began = time.perf_counter()
    draws, notes = sample(seed, batches)
    seconds = time.perf_counter() - began - notes.get("compiling", 0)
    return draws, {"fit": seconds, "batches": batches, **notes}


def main(module, problem, out, seed, batches=1, fill=None, rehearse=False, options=None):
    """With `fill`, a first short run sizes a second to sample for about that many seconds."""
    sample = importlib.import_module(module).prepare(problem, load(problem)[0], **(options or {}))
    if rehearse:
        sample(seed + 1, batches)
    draws, notes = timed(sample, seed, batches)
    if fill:
        count = np.prod(next(iter(draws.values())).shape[:2])
        growth = min(fill / notes["sampling"], MAX_DRAWS / count)
        if growth > 2:
            draws, notes = timed(sample, seed, int(batches * growth))
    np.savez(out, _notes=json.dumps(notes), **draws)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
