"""pyqg's two-layer model in its default setting, run for another interpreter.

    python pyqg_runs.py time SIZE DT STEPS                     prints CPU seconds a step
    python pyqg_runs.py run START.npy OUT.npy DT STEPS...      saves q after each number of steps

START holds q over (member, layer, y, x).
"""

import sys
import time

import numpy as np
import pyqg


def model_from(q, dt):
    # Averaging never starts, so pyqg spends nothing on its diagnostics.
    never = {"tavestart": np.inf, "twrite": 10**9, "tmax": 0}
    model = pyqg.QGModel(nx=q.shape[-1], dt=dt, log_level=0, ntd=1, **never)
    model.set_q(q)
    return model


def after(model, steps):
    model.tmax = (steps - 0.5) * model.dt
    model.run()
    return model.q.copy()


def seconds_a_step(size, dt, steps):
    model = model_from(1e-7 * np.random.default_rng(0).standard_normal((2, size, size)), dt)
    after(model, 10)
    start = time.process_time()
    after(model, 10 + steps)
    return (time.process_time() - start) / steps


if __name__ == "__main__":
    task, *words = sys.argv[1:]
    if task == "time":
        print(seconds_a_step(int(words[0]), float(words[1]), int(words[2])))
    else:
        models = (model_from(q, float(words[2])) for q in np.load(words[0]))
        np.save(words[1], [[after(model, int(steps)) for steps in words[3:]] for model in models])
