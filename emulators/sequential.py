"""Calibrate, emulate, sample: a posterior from a few hundred runs of any simulator.

After Cleary, Garbuno-Inigo, Lan, Schneider and Stuart (2021). Ensemble Kalman steps bring the runs
near the observations, an emulator is fitted to them, and it is sampled in the simulator's place.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

import mizzle
from mizzle.emulators.calibration import Calibration
from mizzle.emulators.designs import latin_points, require_count
from mizzle.emulators.gaussian_process import GaussianProcess
from mizzle.emulators.priors import GivenPriors, Priors
from mizzle.emulators.repeats import still_gives
from mizzle.emulators.simulators import Simulation, joined, make_runs, require_simulator
from mizzle.emulators.tasks import Tasks, beside, running
from mizzle.emulators.uncertainty import Error
from mizzle.errors import ConvergenceWarning, SettingsError
from mizzle.execution.checkpoints import Checkpoint, CheckpointLike
from mizzle.execution.digest import digest
from mizzle.execution.progress import Progress
from mizzle.execution.random import Key
from mizzle.execution.simulators import Simulator
from mizzle.execution.workers import Workers
from mizzle.inference.choice import parse_method
from mizzle.kalman import kalman_update

if TYPE_CHECKING:
    from distributed import Client


class Calibrated(NamedTuple):
    fit: xr.DataTree
    emulator: GaussianProcess
    # Every run, with its parameters as coordinates.
    runs: xr.Dataset


class _Plan(NamedTuple):
    """The next round's design, and a digest of what it was chosen for."""

    aim: str
    # Of the priors, for the runs of the last Kalman step.
    quantiles: Tensor
    values: NDArray[np.float64]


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
    checkpoint: CheckpointLike = None,
    progress: bool = True,
) -> Calibrated:
    """Spend `runs` of `simulator` in equal `rounds`, and sample the posterior through an emulator.

    The first round is a Latin hypercube over the priors, and up to half way each is a Kalman step
    from the last. Later ones go where the emulator's error most blurs its own posterior. It returns
    the `fit`, the `emulator` and the `runs`.

    - `simulator`: anything with `run(design)`, such as a `Simulation` or a `FunctionSimulator`.
    - `priors`: by name, a distribution, `(low, high)`, or a number to hold the parameter at.
    - `observations`, `error`, `discrepancy`, `operators`: as for `Calibration`.
    - `emulator`: an unfitted `GaussianProcess`, for its settings.
    - `method`, `seed`, `progress`: as for `mz.infer`.
    - `client`: a dask client, whose workers make the runs and fit the emulators.
    - `checkpoint`: a file that keeps each round's runs, and from which the same call resumes.
      One run is then made again, to see that the simulator has not changed.
    """
    require_simulator(simulator)
    chosen, final = Priors.of(priors), parse_method(method, {})
    template, sizes = emulator or GaussianProcess(), _sizes(runs, rounds, len(chosen))
    # The first round does not depend on these, so its runs outlive a mistake in them.
    errors = [_fields(error), _fields(discrepancy), sorted(operators or ())]
    aim = digest(observations, errors, template.get_params() | {"device": None})
    designs: list[pd.DataFrame] = []
    results: list[xr.Dataset] = []

    def identify() -> dict[str, Any]:
        spread = chosen.table(latin_points(8, len(chosen), Key(0)))
        names = digest(sizes, list(spread), type(simulator).__name__)
        if isinstance(simulator, Simulation):
            names = digest(
                names, np.asarray(simulator.times), simulator.variables, simulator.params
            )
        return {"settings": names, "priors": spread.to_numpy(np.float64)}

    def calibration() -> Calibration:
        unknown = pd.concat(designs, ignore_index=True)[list(chosen.unknown)]
        fitted = type(template)(**template.get_params())
        fitted.fit(unknown, joined(results), client=client)
        stated = {"error": error, "discrepancy": discrepancy, "operators": operators}
        return Calibration(fitted, observations, chosen.unknown, **stated)

    def plan(quantiles: Tensor) -> _Plan:
        index, steps = len(results) - 1, (rounds - 1) // 2
        if index < steps:
            left, own = steps + 1 - index, key.child("kalman", index)
            quantiles = _kalman_step(calibration(), quantiles, left, own)[: sizes[index + 1]]
            design = chosen.table(quantiles)
        else:
            design = _where_it_helps(calibration(), sizes[index + 1], key.child("next", index))
        return _Plan(aim, quantiles, design[list(chosen.unknown)].to_numpy(np.float64))

    with running(identify, client, _at_every_step(checkpoint), progress, seed) as tasks:
        key, quiet = tasks.journal.key, replace(tasks, progress=Progress(False, tasks.journal))
        # Each design is chosen in this process, in a step of its own that the checkpoint keeps.
        here = replace(quiet, workers=Workers())
        quantiles = latin_points(sizes[0], len(chosen), key.child("design"))
        design = chosen.table(quantiles)
        for index, size in enumerate(sizes):
            if index:
                ((planned_for, quantiles, values),) = here.gather("design", plan, [quantiles])
                if planned_for != aim:
                    raise tasks.journal.refusal("observations, errors or emulator")
                design = pd.DataFrame(values, columns=list(chosen.unknown)).assign(**chosen.fixed)
            tasks.progress.say(f"Round {index + 1} of {rounds}: {size} runs.")
            designs.append(design)
            saved, stream = tasks.journal.next_state(), key.child("runs", index)
            results.append(make_runs(simulator, design, quiet, stream))
            if not index and saved and saved.done:
                repeat = partial(make_runs, simulator, tasks=Tasks(tasks.workers), key=stream)
                if not still_gives(repeat, design, results[0]):
                    raise tasks.journal.refusal("outputs from its simulator")
        model = calibration()
        with beside(tasks.journal.checkpoint, "sampling") as own:
            fit = model.infer(final, seed=key.seed, checkpoint=own, progress=progress)
    fit.attrs["simulator_runs"] = runs
    return Calibrated(fit, GaussianProcess.around(model.fitted), joined(results))


def _at_every_step(checkpoint: CheckpointLike) -> Checkpoint | None:
    """The steps are few, and no round's runs should wait for the timer."""
    if not isinstance(checkpoint, Checkpoint | None):
        checkpoint = Checkpoint(path=Path(checkpoint))
    return checkpoint and checkpoint.model_copy(update={"every": 0.0})


def _sizes(runs: int, rounds: int, unknowns: int) -> list[int]:
    require_count(runs, unknowns)
    if not isinstance(rounds, int) or rounds < 1 or runs // rounds < unknowns + 5:
        raise SettingsError(
            f"Each round needs at least {unknowns + 5} runs, but {runs} are shared among "
            f"{rounds!r}. Give more `runs`, or fewer `rounds`."
        )
    return [runs // rounds + (index < runs % rounds) for index in range(rounds)]


def _fields(error: Any) -> Any:
    """`error` with each `Error` as a mapping, in which `digest` sees every value."""
    if isinstance(error, Mapping):
        return {name: _fields(entry) for name, entry in error.items()}
    return vars(error) if isinstance(error, Error) else error


def _where_it_helps(model: Calibration, runs: int, key: Key) -> pd.DataFrame:
    """A rough posterior is enough to place runs by."""
    rough = mizzle.SMC(particles=max(512, 8 * runs), runs=8, ess=1, max_moves=60)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        seed = key.number % 2**31
        quiet: dict[str, Any] = {"progress": False, "predictive": False}
        fit = mizzle.infer(model, rough, seed=seed, device=model.emulator.device, **quiet)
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
    moves, changes = ((x - x.mean(0)).T / len(rows) ** 0.5 for x in (members, misfits))
    # The errors are inflated so that no step narrows the ensemble more than about tenfold.
    error = max(left**0.5, 0.1 * float(torch.linalg.matrix_norm(changes, 2)))
    perturbed = misfits / error + torch.empty_like(misfits).normal_(generator=generator)
    table = torch.cat([changes / error, perturbed.T], 1)
    shift, _ = kalman_update(table[None], moves[None], shrink=False)
    return torch.special.ndtr(members - shift[0].T)  # type: ignore[no-any-return]
