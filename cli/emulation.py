"""What `mizzle emulate` does with a run file."""

import functools
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, StrictInt

import mizzle as mz
from mizzle.cli import ensembles
from mizzle.cli.ensembles import EmulatorTable, EnsembleTable, require_unused
from mizzle.cli.observations import ObservationsTable
from mizzle.cli.priors import read_priors
from mizzle.cli.runfile import BaseRunFile, ModelTable
from mizzle.cli.simulation import SimulationTable
from mizzle.cli.statistics import StatisticsTable
from mizzle.cli.user_code import bind, find_function
from mizzle.dynamics.base import Dynamics
from mizzle.emulators.designs import latin_hypercube, sobol_design
from mizzle.emulators.emulator import Emulator
from mizzle.emulators.fitting import fit_emulator, fit_runs, read_ensemble
from mizzle.emulators.simulators import Simulation, make_runs, require_simulator
from mizzle.emulators.storage import to_tree
from mizzle.emulators.tasks import beside, running
from mizzle.emulators.validation import validate
from mizzle.errors import SettingsError
from mizzle.execution.digest import digest
from mizzle.execution.random import Key
from mizzle.execution.simulators import Simulator
from mizzle.models.outside.function_digest import function_digest
from mizzle.settings import Settings

# A function's runs are made in this many batches, each of which a checkpoint can keep.
_BATCHES, _RUNS_A_THREAD = 10, 4


class DesignTable(Settings):
    model_config = ConfigDict(title="[design]")

    runs: StrictInt = 100
    method: Literal["latin_hypercube", "sobol"] = "latin_hypercube"
    # Fixed, so that the same command finds the runs that it has already made.
    seed: StrictInt = 0


class ValidationTable(Settings):
    model_config = ConfigDict(title="[validation]")

    folds: StrictInt | None = Field(default=None, ge=2)
    plot: str | None = None


class RunFile(BaseRunFile):
    path_keys: ClassVar[tuple[str, ...]] = (
        *BaseRunFile.path_keys,
        *ensembles.PATH_KEYS,
        "validation.plot",
    )
    seed_key: ClassVar[str] = "design.seed"
    method_key: ClassVar[str] = "design.method"
    output_suffix: ClassVar[str] = "emulator"

    emulator: EmulatorTable = Field(default_factory=EmulatorTable)
    validation: ValidationTable = Field(default_factory=ValidationTable)
    # Either runs that were already made,
    ensemble: EnsembleTable | None = None
    # or a simulator to run on a design.
    model: ModelTable | None = None
    design: DesignTable = Field(default_factory=DesignTable)
    priors: dict[str, dict[str, Any]] = Field(default_factory=dict)
    parameters: dict[str, float] = Field(default_factory=dict)
    simulation: SimulationTable | None = None
    statistics: StatisticsTable | None = None
    observations: ObservationsTable = Field(default_factory=ObservationsTable)

    @property
    def device(self) -> str:
        return self.emulator.device


def run(run_file: RunFile, output: Path, **how: Any) -> None:
    options, checks = run_file.emulator.options(), run_file.validation
    if (run_file.ensemble is None) == (run_file.model is None) or run_file.emulator.file:
        raise SettingsError(
            "Give either [ensemble], for runs that you have, or [model], to make some. "
            "`file` under [emulator] is for mizzle calibrate."
        )
    run_file.observations.check_output(output)
    if checks.plot:
        require_unused(Path(checks.plot), [output])
        if Path(checks.plot).suffix not in (".png", ".pdf", ".svg"):
            raise SettingsError(f"The plot must be a .png, .pdf or .svg, not {checks.plot}.")
    if run_file.ensemble is not None:
        files = run_file.observations.files or run_file.ensemble.files
        ensemble = run_file.ensemble.model_copy(update={"files": files})
        require_unused(output, ensemble.paths)
        emulator = fit_emulator(*ensemble.read(), options, **how)
    else:
        emulator = _of_new_runs(run_file, output.with_name(f"{output.stem}_runs.nc"), how)
    tree = to_tree(emulator)
    tree.attrs["run_file"] = run_file.model_dump_json()
    mz.save(tree, output)
    if emulator.regression is not None:
        with beside(how.get("checkpoint"), "folds") as checkpoint:
            validation = validate(emulator, folds=checks.folds, **how | {"checkpoint": checkpoint})
        way = f"in {checks.folds} folds" if checks.folds else "one at a time"
        print(f"Runs left out {way}; coverage is of 95% intervals.\n{validation}")
        if checks.plot:
            Path(checks.plot).parent.mkdir(parents=True, exist_ok=True)
            figure: Any = mz.plots.validation(validation)
            figure.savefig(checks.plot, dpi=150)
    print(
        f"Wrote {output} ({len(emulator.values)} runs of {len(emulator.inputs.names)} parameters)."
    )


def _of_new_runs(run_file: RunFile, path: Path, how: dict[str, Any]) -> Emulator:
    """The runs are saved at `path` before the fit, since they may have taken days."""
    run_file.observations.check_output(path)
    assert run_file.model is not None
    code, settings = find_function(run_file.model.name), run_file.design
    simulator, priors = _simulator(run_file, run_file.model, code)
    make = sobol_design if settings.method == "sobol" else latin_hypercube
    design, batch = make(priors, settings.runs, seed=settings.seed), None
    if isinstance(simulator, mz.models.FunctionSimulator) and simulator.folder is None:
        client = how.get("client")
        threads = simulator.workers if client is None else sum(client.nthreads().values())
        batch = max(math.ceil(len(design) / _BATCHES), _RUNS_A_THREAD * threads)

    def identify() -> dict[str, str]:
        given = run_file.model_dump(exclude={"output", "validation"})
        data = run_file.observations.open() if run_file.observations.files else None
        return {"settings": digest(given), "data": digest(data), "code": function_digest(code)[0]}

    with running(identify, **how) as tasks:
        every = design.assign(**run_file.parameters)
        runs = make_runs(simulator, every, tasks, Key(settings.seed), batch)
        mz.save(runs.assign_attrs(run_file=run_file.model_dump_json()), path)
        print(f"Wrote {path}.", flush=True)
        return fit_runs(*read_ensemble(design, runs, run_file.emulator.options()), tasks)


def _simulator(
    run_file: RunFile, table: ModelTable, code: Callable[..., Any]
) -> tuple[Simulator, dict[str, Any]]:
    """Also the priors."""
    priors = read_priors(run_file.priors)
    for name in priors.keys() & run_file.parameters.keys():
        raise SettingsError(f"{name!r} has both a prior and a value under [parameters].")
    if inspect.isfunction(code) and priors.keys() & inspect.signature(code).parameters.keys():
        return mz.models.FunctionSimulator(functools.partial(code, **table.arguments)), priors
    observations = run_file.observations.open() if run_file.observations.files else None
    built = bind(code, table, observations=observations)()
    if not isinstance(built, Dynamics):
        return require_simulator(built), priors
    if run_file.statistics is not None:
        model = run_file.statistics.model(built, run_file.observations.open(), run_file.parameters)
        return model, {**model.priors, **priors}
    if (settings := run_file.simulation) is None:
        raise SettingsError(
            f"{table.name} steps in time, so it needs [simulation] or [statistics]."
        )
    options = settings.model_dump(exclude={"start", "duration", "every", "variables"})
    options["seed"] = run_file.design.seed if settings.seed is None else settings.seed
    declared = {n: p.prior for n, p in built.parameters.items() if n not in run_file.parameters}
    return Simulation(built, settings.times, settings.variables, options=options), declared | priors
