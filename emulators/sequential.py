"""Calibrate, emulate, sample: a posterior from a few hundred runs of any simulator.

After Cleary, Garbuno-Inigo, Lan, Schneider and Stuart (2021). Ensemble Kalman steps bring the runs
near the observations, an emulator is fitted to them, and it is sampled in the simulator's place.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

import mizzle
from mizzle.emulators.calibration import Calibration
from mizzle.emulators.designs import latin_points, require_count, require_simulator, run_design
from mizzle.emulators.gaussian_process import GaussianProcess
from mizzle.emulators.priors import GivenPriors, Priors
from mizzle.errors import ConvergenceWarning, SettingsError
from mizzle.execution.progress import Progress
from mizzle.execution.random import Key
from mizzle.execution.simulators import RUN, Simulator
from mizzle.inference.choice import parse_method

if TYPE_CHECKING:
    from distributed import Client


class Calibrated(NamedTuple):
    fit: xr.DataTree
    emulator: GaussianProcess
    # Every run, with its parameters as coordinates.
    runs: xr.Dataset


def calibrate_emulate_sample(
    simulator: Simulator,
    observations: Any,
    priors: GivenPriors,
    *,
    error: Any = None,
    discrepancy: Any = None,
    operators: Mapping[str, Callable[..., Any]] | None = None,
    runs: int = 300,
    rounds: int = 6,
    emulator: GaussianProcess | None = None,
    method: Any = "auto",
    seed: int | None = None,
    client: "Client | None" = None,
    progress: bool = True,
) -> Calibrated:
    """Spend `runs` of `simulator` in equal `rounds`, and sample the posterior through an emulator.

    The first round is a Latin hypercube over the priors, and up to half way each is a Kalman step
    from the last. Later ones go where the emulator's error most blurs its own posterior. `emulator`
    gives the settings to fit with, and the runs and fits are spread over the workers of any
    `client`. Other arguments are as for `Calibration` and `mz.infer`.
    """
    require_simulator(simulator)
    chosen, key, shown = Priors.of(priors), Key.from_seed(seed), Progress(progress)
    final, template = parse_method(method, {}), emulator or GaussianProcess()
    require_count(runs, len(chosen))
    if not isinstance(rounds, int) or rounds < 1 or runs // rounds < len(chosen) + 5:
        raise SettingsError(
            f"Each round needs at least {len(chosen) + 5} runs, but {runs} are shared among "
            f"{rounds!r}. Give more `runs`, or fewer `rounds`."
        )
    sizes = [runs // rounds + (index < runs % rounds) for index in range(rounds)]
    quantiles = latin_points(sizes[0], len(chosen), key.child("design"))
    design, designs, results = chosen.table(quantiles), [], []
    steps = (rounds - 1) // 2
    for index in range(rounds):
        shown.say(f"Round {index + 1} of {rounds}: {len(design)} runs.")
        designs.append(design[list(chosen.unknown)])
        results.append(run_design(simulator, design, client))
        ensemble = xr.concat(results, RUN, "minimal", "minimal", "override", join="outer")
        ensemble = ensemble.assign_coords({RUN: np.arange(ensemble.sizes[RUN])})
        fitted = type(template)(**template.get_params())
        fitted.fit(pd.concat(designs, ignore_index=True), ensemble, client=client)
        model = Calibration(
            fitted,
            observations,
            chosen.unknown,
            error=error,
            discrepancy=discrepancy,
            operators=operators,
        )
        if index < steps:
            moved = _kalman_step(model, quantiles, steps + 1 - index, key.child("kalman", index))
            quantiles = moved[: sizes[index + 1]]
            design = chosen.table(quantiles)
        elif index < rounds - 1:
            design = _where_it_helps(model, sizes[index + 1], key.child("next", index))
            design = design.assign(**chosen.fixed)
    fit = model.infer(final, seed=key.seed, progress=progress)
    fit.attrs["simulator_runs"] = runs
    return Calibrated(fit, fitted, ensemble)


def _where_it_helps(model: Calibration, runs: int, key: Key) -> pd.DataFrame:
    """A rough posterior is enough to place runs by."""
    rough = mizzle.SMC(particles=max(512, 8 * runs), runs=8, ess=1, max_moves=60)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        seed = key.number % 2**31
        fit = mizzle.infer(model, rough, seed=seed, device=model.emulator.device, progress=False)
    return model.next_runs(fit, runs)


def _kalman_step(model: Calibration, quantiles: Tensor, left: int, key: Key) -> Tensor:
    """Move the last runs, which were at `quantiles` of the priors, by a damped Kalman update."""
    emulator, generator = model.emulator, key.generator(quantiles.device)
    factors = [model.observed.new_ones(()) for _ in model.factors]
    reduced = model.likelihood.reduce(model.observed, model.observed.isfinite(), factors)
    misfits = model.observed.new_full((len(emulator.used), len(reduced.value)), torch.nan)
    columns = emulator.values[:, model.likelihood.columns]
    misfits[emulator.used] = reduced.value - columns @ reduced.design.T
    misfits = misfits[-len(quantiles) :].cpu()
    worked = torch.nonzero(misfits.isfinite().all(1))[:, 0]
    if len(worked) < 3:
        return latin_points(len(quantiles), quantiles.shape[1], key)
    # A run that failed gives way to a copy of one that did not. Their noise then parts them.
    rows = worked[torch.arange(len(quantiles), device=worked.device) % len(worked)]
    members, misfits = torch.special.ndtri(quantiles[rows].clamp(1e-9, 1 - 1e-9)), misfits[rows]
    moves, changes = ((x - x.mean(0)) / len(rows) ** 0.5 for x in (members, misfits))
    # The errors are inflated so that no step narrows the ensemble more than about tenfold.
    damping = max(float(left), 0.01 * float(torch.linalg.matrix_norm(changes, 2)) ** 2)
    noise = torch.empty_like(misfits).normal_(generator=generator)
    total = changes.T @ changes
    total.diagonal().add_(damping)
    gain = torch.linalg.solve(total, changes.T @ moves)
    return torch.special.ndtr(members - (misfits + damping**0.5 * noise) @ gain)  # type: ignore[no-any-return]
