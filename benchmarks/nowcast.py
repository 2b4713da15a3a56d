"""Advection and nowcasts beside pysteps, on one thread, and the hurricane's rotation.

OMP_NUM_THREADS=1 python benchmarks/nowcast.py PEER_PYTHON [DATA_FOLDER]

DATA_FOLDER holds radar_melbourne/ and radar_stageiv/.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from peers.cpu_time import timed

import mizzle as mz
from mizzle import models
from mizzle.scores import crps_ensemble

SEEN, STEPS, MEMBERS = 6, 6, 20
# The eye in the rain of the hurricane, about halfway through frames 10 to 22.
EYE = (34.18, -77.55)


def peer(job, **arrays):
    script = Path(__file__).parent / "peers" / "pysteps_jobs.py"
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.npz"), Path(folder, "out.npz")
        np.savez(source, **arrays)
        command = [sys.argv[1], script, job, source, target]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return dict(np.load(target))


def advection():
    print("| Pixels | Run | pysteps, ms | Wind field, ms | Ratio | Uniform wind, ms | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for size, steps, members in ((256, 1, 1), (256, 12, 1), (256, 12, 16), (1024, 3, 1)):
        field, uniform = models.WindFieldAdvection(size=size), models.CloudAdvection(size=size)
        start = mz.simulate(field, [0], seed=0).isel(time=0)
        shift = 0.3 * np.stack([start["u"], start["v"]])
        theirs = peer("advect", cloud=start["cloud"], shift=shift, steps=steps)["seconds"] / steps
        state = {name: torch.tensor(start[name].values) for name in field.variables}
        if members > 1:
            state["cloud"] = state["cloud"].repeat(members, 1, 1)
        cells = []
        for dynamics, params in ((field, {}), (uniform, {"u": 8.0, "v": 3.0})):
            run = partial(
                dynamics.rollout, state, params, 300.0 * np.arange(steps + 1), names=["cloud"]
            )
            ours = timed(run, 7)[1] / steps / members
            cells.append(f"{1e3 * ours:.2f} | {theirs / ours:.1f}")
        label = f"{steps} step{'s' * (steps > 1)}" + f", {members} members" * (members > 1)
        print(f"| {size} | {label} | {1e3 * theirs:.1f} | {' | '.join(cells)} |", flush=True)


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
            result, seconds = timed(partial(models.nowcast, source, seen, STEPS, seed=0, **options))
            forecasts[f"{name}, {label}"] = (result["precipitation"].values, (fitting, seconds))
    theirs = peer(
        "nowcast", rain=rain[:SEEN], steps=STEPS, members=MEMBERS, minutes=6.0, kilometres=0.5
    )
    for key, label in (
        ("three", "Lucas-Kanade, 3 frames"),
        ("all", "Lucas-Kanade, 6 frames"),
        ("steps", "STEPS ensemble"),
    ):
        forecasts[f"pysteps {label}"] = (theirs[key], theirs[f"{key}_seconds"])

    # Scored where every member of every forecast has a value.
    common = np.all([np.isfinite(members).all(0) for members, _ in forecasts.values()], 0)
    print(
        "\n| Forecast | RMSE, 6 min | 18 min | 36 min | Mean RMSE | Mean CRPS "
        "| Spread / RMSE | Motion, s | Forecast, s |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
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
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def hurricane(folder):
    frames = mz.open_observations(folder / "radar_stageiv" / "*.nc").isel(time=slice(10, 23))
    fit, seconds = timed(lambda: mz.infer(models.wind_field(frames), seed=0, progress=False))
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
        f"in {seconds:.1f} s"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    advection()
    if len(sys.argv) > 2:
        melbourne(Path(sys.argv[2]))
        hurricane(Path(sys.argv[2]))
