"""DAPPER on Lorenz's models, with every variable observed. Jobs for `harness.peer`."""

import dapper.da_methods as methods
import dapper.mods as modelling
import numpy as np
from dapper import rc, set_seed
from dapper.mods import Lorenz63, Lorenz96, LorenzUV
from dapper.tools import progressbar
from dapper.tools.localization import nd_Id_localization

progressbar.disable_progbar = True
MODELS = {"Lorenz63": Lorenz63, "Lorenz96": Lorenz96}


def running(model, start, dt, steps, every):
    """`model` is a name, or the two sizes of a two-scale Lorenz-96."""
    if model in MODELS:
        step = MODELS[model].step
    else:
        step = modelling.with_rk4(LorenzUV.model_instance(*model).dxdt, autonom=True)

    def run():
        state, kept = start, [start]
        for count in range(1, steps + 1):
            state = step(state, 0.0, dt)
            if count % every == 0:
                kept.append(state)
        return np.array(kept)

    return run


def _method(name, climate, members=0, inflation=1, rotate=False, half_width=0, window=1, scale=1):
    """DAPPER's form of one of mizzle's methods, from mizzle's settings."""
    ensemble = {"N": members, "infl": inflation, "rot": rotate}
    # DAPPER multiplies its radius by 1.82 to get the half-width.
    local = {"loc_rad": half_width / 1.82, **ensemble}
    # It stops iterating at a mean square step, where mizzle's default tolerances are roots.
    return {
        "etkf": lambda: methods.EnKF("Sqrt", **ensemble),
        "enkf": lambda: methods.EnKF("PertObs", **ensemble),
        "denkf": lambda: methods.EnKF("DEnKF", **ensemble),
        "letkf": lambda: methods.LETKF(**local),
        "eakf": lambda: methods.SL_EAKF(**local),
        "ienks": lambda: methods.iEnKS("Sqrt", Lag=window, wtol=0.01**2, **ensemble),
        "3dvar": lambda: methods.Var3D(B=climate(), xB=scale),
        "4dvar": lambda: methods.Var4D(B=climate(), xB=scale, Lag=window, wtol=0.03**2),
        "particle": lambda: methods.PartFilt(N=members, reg=1, NER=0.3),
    }[name]()


def cycling(model, dt, steps, method, settings, truth, observed, error, guess, spread, lean=True):
    """The analyses' means. `truth` is at the start and each observed time, `steps` steps apart."""
    # At its fastest, it computes the error of the mean and no other statistic.
    rc.comps["error_only"] = lean
    size, module = len(guess), MODELS[model]
    seen = modelling.partial_Id_Obs(size, np.arange(size))
    # As in the published setting, each local analysis serves two variables.
    seen.update(noise=error**2, localizer=nd_Id_localization((size,), (2,)))
    experiment = modelling.HiddenMarkovModel(
        {"M": size, "model": module.step, "linear": module.dstep_dx, "noise": 0},
        seen,
        modelling.Chronology(dt, dko=steps, Ko=len(observed) - 1, BurnIn=0),
        modelling.GaussRV(mu=guess, C=spread**2),
    )
    at_each_step = truth.repeat(steps, 0)[steps - 1 :]
    if method == "4dvar":
        # Version 1.7.1 asks for the operator at a time, and then asks that operator again.
        operator = experiment.Obs(0)
        observe = operator.model
        operator.model = lambda x: observe(x) if np.ndim(x) else operator

    def climate():
        return np.cov(running(model, guess, dt, 400 * steps, steps)().T)

    def run():
        set_seed(1)
        analysis = _method(method, climate, **settings)
        analysis.assimilate(experiment, at_each_step, observed, liveplots=False)
        return analysis.stats.mu.a

    return run
