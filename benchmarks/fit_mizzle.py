"""mizzle, called as a user would call it."""

from functools import partial

from problems import MODELS

import mizzle as mz


def prepare(name, data, **options):
    def sample(seed, _):
        fit = mz.infer(partial(MODELS[name], data), seed=seed, progress=False, **options)
        draws = {label: array.to_numpy() for label, array in fit["posterior"].data_vars.items()}
        method = fit.attrs["method"]
        notes = {"method": method, "particles": method in ("smc", "importance")}
        return draws, notes | {"compiling": fit.attrs["compile_seconds"]}

    return sample
