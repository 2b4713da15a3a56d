"""Advection and nowcasts beside pysteps, on one thread, and the hurricane's rotation.

OMP_NUM_THREADS=1 python benchmarks/nowcast.py [DATA_FOLDER]

DATA_FOLDER holds radar_melbourne/ and radar_stageiv/.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import peer, print_header, print_row, timed

import mizzle as mz
from mizzle import models
from mizzle.scores import crps_ensemble

SEEN, STEPS, MEMBERS = 6, 6, 20
# The eye in the rain of the hurricane, about halfway through frames 10 to 22.
EYE = (34.18, -77.55)


def pysteps(job, **inputs):
    """The result, and its CPU seconds."""
    result, cost, _ = peer("general", f"pysteps_jobs:{job}", **inputs)
    return result, cost.cpu


def advection():
    print_header(
        "Pixels", "Run", "pysteps, ms", "Wind field, ms", "Ratio", "Uniform wind, ms", "Ratio"
    )
    for size, steps, members in ((256, 1, 1), (256, 12, 1), (256, 12, 16), (1024, 3, 1)):
        field, uniform = models.WindFieldAdvection(size=size), models.CloudAdvection(size=size)
        start = mz.simulate(field, [0], seed=0).isel(time=0)
        shift = 0.3 * np.stack([start["u"], start["v"]])
        inputs = {"cloud": start["cloud"].values, "shift": shift, "steps": steps}
        theirs = pysteps("advecting", repeats=7, **inputs)[1] / steps
        state = {name: torch.tensor(start[name].values) for name in field.variables}
        if members > 1:
            state["cloud"] = state["cloud"].repeat(members, 1, 1)
        cells = []
        for dynamics, params in ((field, {}), (uniform, {"u": 8.0, "v": 3.0})):
            run = partial(
                dynamics.rollout, state, params, 300.0 * np.arange(steps + 1), names=["cloud"]
            )
            ours = timed(run, 7)[1].cpu / steps / members
            cells += [f"{1e3 * ours:.2f}", f"{theirs / ours:.1f}"]
        label = f"{steps} step{'s' * (steps > 1)}" + f", {members} members" * (members > 1)
        print_row(size, label, f"{1e3 * theirs:.1f}", *cells)


def by_pysteps(rain):
    """As in its own examples: motion from rates in decibels, then extrapolation or STEPS."""
    per_hour, forecasts = 10, {}
    wet = per_hour * rain >= 0.1
    decibels = np.where(wet, 10 * np.log10(np.where(wet, per_hour * rain, 1)), -15.0)
    decibels[np.isnan(rain)] = np.nan
    # It is given both all the frames and its examples' three, and the better counts.
    for count in (SEEN, 3):
        shift, tracking = pysteps("tracking", frames=decibels[-count:])
        carried, seconds = pysteps("advecting", cloud=rain[-1], shift=shift, steps=STEPS)
        forecasts[f"pysteps Lucas-Kanade, {count} frames"] = carried[None], (tracking, seconds)
    settings = {"members": MEMBERS, "threshold": -10.0, "minutes": 6.0, "kilometres": 0.5}
    ensemble, seconds = pysteps(
        "evolving", frames=decibels[-3:], shift=shift, steps=STEPS, **settings
    )
    amounts = np.where(ensemble < -10, 0, 10 ** (ensemble / 10) / per_hour)
    return forecasts | {"pysteps STEPS ensemble": (amounts, (tracking, seconds))}


def melbourne(folder):
    frames = mz.open_observations(folder / "radar_melbourne" / "*.nc")
    seen, rain = frames.isel(time=slice(SEEN)), frames["precipitation"].values
    forecasts = {
        "Persistence": (np.broadcast_to(rain[SEEN - 1], (1, STEPS, *rain.shape[1:])), (0, 0))
    }
    for name, build in (
        ("Uniform wind", models.cloud_advection),
        ("Wind field", models.wind_field),
    ):
        fit, fitting = timed(lambda build=build: mz.infer(build(seen), seed=0, progress=False))
        mean = fit.map_over_datasets(
            lambda d: d.mean(set(d.dims) & {"chain", "draw"}, keepdims=True)
        )
        for label, source, options in (
            ("its mean alone", mean, {"members": 1, "evolve": False}),
            ("ensemble", fit, {"members": MEMBERS}),
        ):
            result, cost = timed(partial(models.nowcast, source, seen, STEPS, seed=0, **options))
            forecasts[f"{name}, {label}"] = result["precipitation"].values, (fitting.cpu, cost.cpu)
    forecasts |= by_pysteps(rain[:SEEN])

    # Scored where every member of every forecast has a value.
    common = np.all([np.isfinite(members).all(0) for members, _ in forecasts.values()], 0)
    print()
    print_header(
        *("Forecast", "RMSE, 6 min", "18 min", "36 min", "Mean RMSE", "Mean CRPS"),
        *("Spread / RMSE", "Motion, s", "Forecast, s"),
    )
    for name, (members, seconds) in forecasts.items():
        rows = []
        for step, where in enumerate(common):
            values, truth = members[:, step][:, where].astype(float), rain[SEEN + step][where]
            crps = crps_ensemble(torch.tensor(values), torch.tensor(truth)).mean()
            rows.append(
                [
                    np.sqrt(np.mean((values.mean(0) - truth) ** 2)),
                    crps,
                    np.sqrt(values.var(0).mean()),
                ]
            )
        rmse, crps, spread = np.transpose(rows)
        cells = [f"{x:.4f}" for x in (*rmse[[0, 2, 5]], rmse.mean(), crps.mean())]
        cells += [f"{spread.mean() / rmse.mean():.2f}", *(f"{x:.1f}" for x in seconds)]
        print_row(name, *cells)


def hurricane(folder):
    frames = mz.open_observations(folder / "radar_stageiv" / "*.nc").isel(time=slice(10, 23))
    fit, cost = timed(lambda: mz.infer(models.wind_field(frames), seed=0, progress=False))
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    ring = (
        fit["posterior"]
        .dataset[["u", "v"]]
        .interp(
            lat=("angle", EYE[0] + 100 / 111.2 * np.sin(angles)),
            lon=("angle", EYE[1] + 100 / 111.2 / np.cos(np.radians(EYE[0])) * np.cos(angles)),
        )
    )
    speeds = (ring["v"] * np.cos(angles) - ring["u"] * np.sin(angles)).mean("angle")
    print(
        f"\nAnticlockwise at 100 km: {speeds.mean():.2f} +- {speeds.std():.2f} m/s, "
        f"in {cost.cpu:.1f} s"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    advection()
    if len(sys.argv) > 1:
        melbourne(Path(sys.argv[1]))
        hurricane(Path(sys.argv[1]))
