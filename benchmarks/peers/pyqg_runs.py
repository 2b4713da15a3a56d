"""pyqg's two-layer model in its default setting. Jobs for `harness.peer`."""

import numpy as np
import pyqg


def _model(size, dt):
    # Averaging never starts, so pyqg spends nothing on its diagnostics.
    never = {"tavestart": np.inf, "twrite": 10**9, "tmax": 0}
    return pyqg.QGModel(nx=size, dt=dt, log_level=0, ntd=1, **never)


def _run(q, dt, counts):
    model = _model(q.shape[-1], dt)
    model.set_q(q)
    for steps in counts:
        model.tmax = (steps - 0.5) * model.dt
        model.run()
        yield model.q.copy()


def running(q, dt, steps):
    """From q over (member, layer, y, x), q after each of the numbers of `steps`, as second axis."""
    _model(q.shape[-1], dt)  # FFTW keeps its plans, so they are not timed.
    return lambda: np.array([[*_run(start, dt, steps)] for start in q])
