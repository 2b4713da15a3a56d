"""pysteps' side of benchmarks/nowcast.py: it reads the arrays in one file and writes another.

python pysteps_jobs.py advect|nowcast IN.npz OUT.npz
"""

import sys

import numpy as np
from cpu_time import timed
from pysteps import motion, nowcasts
from pysteps.extrapolation.semilagrangian import extrapolate
from pysteps.utils.transformation import dB_transform


def advect(cloud, shift, steps):
    result, seconds = timed(lambda: extrapolate(cloud, shift, int(steps)), 7)
    return {"last": result[-1], "seconds": seconds}


def nowcast(rain, steps, members, minutes, kilometres):
    """As in pysteps' own examples: motion from rates in decibels, then extrapolation or STEPS."""
    steps, per_hour = int(steps), 60 / minutes
    decibels, _ = dB_transform(rain * per_hour, threshold=0.1, zerovalue=-15.0)
    results = {}
    # It is given both its examples' three frames and all of them, and the better counts.
    for name, frames in (("all", decibels), ("three", decibels[-3:])):
        wind, seconds = timed(lambda frames=frames: motion.get_method("LK")(frames))
        results[name], more = timed(lambda wind=wind: extrapolate(rain[-1], wind, steps)[None])
        results[f"{name}_seconds"] = [seconds, more]
    ensemble, more = timed(
        lambda: nowcasts.get_method("steps")(
            decibels[-3:],
            wind,
            steps,
            n_ens_members=int(members),
            n_cascade_levels=6,
            precip_thr=-10.0,
            kmperpixel=float(kilometres),
            timestep=float(minutes),
            noise_method="nonparametric",
            vel_pert_method="bps",
            mask_method="incremental",
            domain="spectral",
            seed=0,
        )
    )
    rates, _ = dB_transform(ensemble, threshold=-10.0, inverse=True)
    rates[np.isnan(ensemble)] = np.nan
    return {
        **results,
        "steps": (rates / per_hour).astype("float32"),
        "steps_seconds": [seconds, more],
    }


if __name__ == "__main__":
    job, source, target = sys.argv[1:]
    np.savez(target, **{"advect": advect, "nowcast": nowcast}[job](**np.load(source)))
