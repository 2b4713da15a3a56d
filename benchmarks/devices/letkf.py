"""A large LETKF: 60,000 variables of Lorenz-96, 64 members, and 60 observations to each site."""

import numpy as np
import xarray as xr

import mizzle as mz
from mizzle import assimilation as da
from mizzle.models import Lorenz96

SIZE, MEMBERS, CYCLES = 60_000, 64, 30


def prepare(device: str):
    model, rng = Lorenz96(SIZE), np.random.default_rng(0)
    start = {"x": 2 + rng.normal(size=SIZE)}
    truth = mz.simulate(model, 0.05 * np.arange(CYCLES + 1), start, spin_up=3)["x"]
    observed = truth[1:] + rng.normal(size=(CYCLES, SIZE))
    # Drawn here, since each device has random numbers of its own.
    initial = truth[0] + xr.DataArray(
        0.3 * rng.normal(size=(MEMBERS, SIZE)), dims=("member", "site")
    )

    def run():
        result = da.assimilate(
            model,
            observed,
            da.LETKF(half_width=15, inflation=1.02),
            error=1.0,
            initial=initial.to_dataset(name="x"),
            device=device,
            seed=0,
        )
        return result["analysis"]["x"][-1, :: SIZE // 16].to_numpy()

    return run
