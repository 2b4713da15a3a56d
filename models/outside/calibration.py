"""A model for `mz.infer` from a simulator, priors and observations; and the same for a run file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle import dist
from mizzle.errors import DataError, SettingsError, choices
from mizzle.execution.tensors import as_tensor
from mizzle.io.storage import PathLike
from mizzle.io.units import in_units_of
from mizzle.models.outside.base import OutsideSimulator
from mizzle.models.outside.batches import Paths
from mizzle.models.outside.outcomes import UNNAMED, RunFailed
from mizzle.models.outside.program import ProgramSimulator
from mizzle.program.labels import Axes
from mizzle.program.primitives import sample
from mizzle.program.run import Model

# The first runs may have stopped early. After this many, the observations are at fault.
_RUNS_TO_BELIEVE = 3


def simulator_model(
    simulator: OutsideSimulator,
    observations: xr.Dataset | Mapping[str, Any],
    priors: Mapping[str, dist.Distribution],
    error: float | Mapping[str, float | str] | None = None,
    *,
    correlation_length: float | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Model:
    """The model in which each observed variable is the simulator's output plus Gaussian error.

    `priors` names the unknown parameters and `fixed` any others. `error` is the standard deviation
    in the observations' units: one number, or for each variable a number or the name of the
    variable that holds it. A prior for "<variable>_error" makes it an unknown. With
    `correlation_length`, the errors of a series are correlated that far along its coordinate. The
    outputs of `simulator` are matched to `observations` by label, and converted to their units.
    """
    observed = {str(name): xr.DataArray(array) for name, array in observations.items()}
    if isinstance(error, Mapping):
        for name in error.keys() - observed.keys():
            raise SettingsError(
                f"`error` names {name!r}, which is not observed. {choices(name, observed)}"
            )
    errors: Mapping[str, Any] = (
        error
        if isinstance(error, Mapping)
        else dict.fromkeys(() if error is None else observed, error)
    )
    errors = {name: _error(name, size, observed) for name, size in errors.items()}
    observed = {n: array for n, array in observed.items() if n in errors or f"{n}_error" in priors}
    if not observed:
        name = str(next(iter(observations), "tas"))
        raise SettingsError(
            f"Say how far the observations may lie from the simulator: give `error`, or a prior "
            f"for '{name}_error'."
        )
    parameters = [name for name in priors if name not in {f"{n}_error" for n in observed}]
    if not parameters:
        raise SettingsError("Give a prior for each of the simulator's unknown parameters.")
    for name in priors.keys() & (fixed or {}).keys():
        raise SettingsError(f"{name!r} has both a prior and a fixed value.")
    matches = {name: _Match(simulator, name, array) for name, array in observed.items()}
    along = {n: _coordinate(n, a) for n, a in observed.items() if correlation_length and a.ndim}

    def model() -> None:
        drawn = {name: sample(name, prior) for name, prior in priors.items()}
        outputs = simulator(**{name: drawn[name] for name in parameters}, **(fixed or {}))
        if isinstance(outputs, Tensor):
            outputs = {UNNAMED: outputs}
        for name, array in observed.items():
            expected = matches[name](outputs, alone=len(observed) == 1)
            scale: Any = drawn[f"{name}_error"] if f"{name}_error" in drawn else errors[name]
            noise: dist.Distribution = dist.Normal(expected, scale)
            if correlation_length and name in along:
                noise = dist.CorrelatedNormal(expected, scale, correlation_length, along[name])
            dims = [str(dim) for dim in array.dims]
            sample(name, noise, obs=array, dims=dims, units=array.attrs.get("units"))

    return model


def outside_program(
    observations: xr.Dataset,
    priors: Mapping[str, dist.Distribution],
    program: PathLike,
    template: Paths,
    output: str,
    error: float | Mapping[str, float | str] | None = None,
    correlation_length: float | None = None,
    fixed: Mapping[str, Any] | None = None,
    launcher: Sequence[str] = (),
    arguments: Sequence[str] = (),
    **settings: Any,
) -> Model:
    """`simulator_model` of a `ProgramSimulator`, which takes `settings`, from a run file's values.

    The command is `launcher`, such as ["mpirun", "-n", "4"], then `program` and its `arguments`.
    `template` and `output` are the simulator's, and the other arguments are the model's.
    """
    known = [*(ProgramSimulator.__init__.__kwdefaults__ or ())]
    for name in settings.keys() - known:
        own = ["error", "correlation_length", "fixed", "launcher", "arguments"]
        raise SettingsError(f"outside_program has no option {name!r}. {choices(name, own + known)}")
    if isinstance(launcher, str) or isinstance(arguments, str):
        raise SettingsError("`launcher` and `arguments` are lists of words, as in ['-n', '4'].")
    if len(observations.dims) == 1:
        settings.setdefault("index", str(next(iter(observations.dims))))
    simulator = ProgramSimulator([*launcher, program, *arguments], template, output, **settings)
    return simulator_model(
        simulator, observations, priors, error, correlation_length=correlation_length, fixed=fixed
    )


def _error(name: str, size: Any, observed: Mapping[str, xr.DataArray]) -> Any:
    if isinstance(size, str) and size in observed:
        given = observed[size].broadcast_like(observed[name]).where(observed[name].notnull(), 1.0)
        if (given > 0).all():
            return given.transpose(*observed[name].dims).to_numpy()
        raise DataError(f"{size!r} must be positive wherever {name!r} is observed.")
    if not isinstance(size, int | float) or not 0 < size < np.inf:
        raise SettingsError(
            f"The error of {name!r} must be a positive number or the name of an observed "
            f"variable, not {size!r}."
        )
    return size


def _coordinate(name: str, array: xr.DataArray) -> xr.DataArray:
    if (
        array.ndim > 1
        or array.dims[0] not in array.coords
        or array[array.dims[0]].dtype.kind not in "fiu"
    ):
        raise SettingsError(
            f"`correlation_length` needs a series along a coordinate of numbers, which "
            f"{name!r} is not."
        )
    return array[array.dims[0]]


@dataclass
class _Match:
    """Takes an output to the labels and units of one observed variable."""

    simulator: OutsideSimulator
    name: str
    observed: xr.DataArray
    # The shape of the output for which the rest were found.
    shape: tuple[int, ...] | None = None
    places: Any = None
    line: tuple[float, float] = (0.0, 1.0)
    refusals: int = 0

    def __call__(self, outputs: Mapping[str, Tensor], *, alone: bool) -> Tensor:
        source = UNNAMED if alone and UNNAMED in outputs else self.name
        if source not in outputs:
            raise DataError(
                f"The simulator has no output {self.name!r}, which is observed. "
                f"{choices(self.name, outputs)}"
            )
        output = outputs[source]
        if output.shape != self.shape:
            try:
                self._find(self.simulator.labels[source])
            except DataError as error:
                if self.refusals == _RUNS_TO_BELIEVE:
                    raise
                self.refusals += 1
                raise RunFailed(str(error)) from None
            self.shape = tuple(output.shape)
        places = torch.from_numpy(self.places).to(output.device)
        return self.line[0] + self.line[1] * as_tensor(output).flatten()[places]

    def _find(self, output: xr.DataArray) -> None:
        observed, owner = self.observed, f"The simulator's {self.name!r}"
        if output.ndim == observed.ndim and not (
            output.xindexes or set(output.dims) & set(observed.dims)
        ):
            output = xr.DataArray(output.data, dims=observed.dims, attrs=output.attrs)
        numbered = output.copy(data=np.arange(output.size).reshape(output.shape))
        numbered = numbered.squeeze(
            [d for d, n in output.sizes.items() if n == 1 and d not in observed.dims]
        )
        axes = Axes()
        axes.declare(
            {str(d): observed[d] if d in observed.coords else n for d, n in observed.sizes.items()},
            owner,
        )
        axes._told.add(owner)  # It is usual for a run to give more than was observed.
        self.places = axes.align(numbered, list(map(str, observed.dims)), owner).astype(np.int64)
        if units := observed.attrs.get("units"):
            ends = xr.DataArray([0.0, 1.0], name=self.name, attrs=output.attrs)
            zero, one = in_units_of(ends, units, owner, like=observed.attrs).to_numpy()
            self.line = (float(zero), float(one - zero))
