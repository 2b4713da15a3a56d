"""DAPPER's CPU seconds for a Lorenz-96 cycle. Reads one request a line, and answers in JSON."""

import json
import sys
import time

import dapper.da_methods as methods
import dapper.mods as modelling
import numpy as np
from dapper import rc, set_seed
from dapper.mods import Lorenz96
from dapper.tools import progressbar
from dapper.tools.localization import nd_Id_localization

progressbar.disable_progbar = True


def experiment(size, cycles):
    """The published setting, in which each local analysis serves two variables."""
    observed = modelling.partial_Id_Obs(size, np.arange(size))
    observed.update(noise=1, localizer=nd_Id_localization((size,), (2,)))
    start = 8 + np.random.default_rng(0).normal(size=size)
    for _ in range(200):
        start = Lorenz96.step(start, 0.0, 0.05)
    return modelling.HiddenMarkovModel(
        {"M": size, "model": Lorenz96.step, "noise": 0},
        observed,
        modelling.Chronology(0.05, dko=1, Ko=cycles - 1, BurnIn=0),
        modelling.GaussRV(mu=start, C=0.1),
    )


def seconds_a_cycle(method, size, members, inflation, cycles, lean, half_width=None):
    # At its fastest, it computes the error of the mean and no other statistic.
    rc.comps["error_only"] = lean
    set_seed(1)
    model = experiment(size, cycles)
    truth, observations = model.simulate()
    if method == "etkf":
        run = methods.EnKF("Sqrt", N=members, infl=inflation, rot=True)
    else:
        # DAPPER multiplies its radius by 1.82 to get the half-width.
        run = methods.LETKF(N=members, infl=inflation, rot=True, loc_rad=half_width / 1.82)
    start = time.process_time()
    run.assimilate(model, truth, observations, liveplots=False)
    return (time.process_time() - start) / cycles


for line in sys.stdin:
    print("result", json.dumps(seconds_a_cycle(**json.loads(line))), flush=True)
