"""3D-Var and 4D-Var, with gradients by automatic differentiation."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
import xarray as xr
from pydantic import Field, field_serializer
from torch import Tensor

from mizzle.assimilation.forecasting import Forecaster
from mizzle.assimilation.initial import labelled_members
from mizzle.assimilation.method import Method, Problem, Update
from mizzle.assimilation.noise import Colouring, Noise
from mizzle.assimilation.transform import perturbed_values
from mizzle.errors import ModelError, SettingsError
from mizzle.execution.tensors import PLACEMENT, as_tensor
from mizzle.inference.lbfgs import Descent, descend

# Of the climate's covariance, where none is given.
_USUAL_SCALE = 0.02
_CLIMATE_CYCLES, _CLIMATE_SPIN_UP, _CLIMATE_NUMBERS = 500, 100, 2**25
# Up to this many observations times variables, the whole Jacobian costs about one gradient.
_CHEAP_JACOBIAN = 2**14


class _Root(Protocol):
    """A square root of the background covariance: from `size` controls to an increment."""

    size: int

    def __call__(self, controls: Tensor, /) -> Tensor: ...


# The perturbed observations and their precision, for the cycles that are still in the window.
_Window = tuple[tuple[Tensor, Tensor], ...]


class _Rows:
    def __init__(self, rows: Tensor) -> None:
        self.rows = rows if len(rows) <= rows.shape[1] else torch.linalg.qr(rows, mode="r")[1]
        self.size = len(self.rows)

    def __call__(self, controls: Tensor) -> Tensor:
        return controls @ self.rows


class Var3D(Method):
    """The state that best fits the forecast and the observations, for a static `covariance`.

    That is `scale` times the covariance of: a `Noise`; a Dataset of sample states; a matrix over
    the flattened variables; or by default a free run of the model. The members assimilate
    perturbed observations. They give the spread, and have no effect on the gain.
    """

    name: ClassVar[str] = "3dvar"
    makes_spread: ClassVar[bool] = True
    needs_gradient: ClassVar[bool] = True

    members: int = 8
    covariance: Noise | xr.Dataset | np.ndarray | None = None
    # 1, or 0.02 of the free run's covariance.
    scale: float | None = Field(default=None, gt=0, lt=math.inf)
    # The most gradients in a cycle.
    iterations: int = Field(default=100, ge=1)
    # Iterations stop once the gradient is this share of its first size.
    tolerance: float = Field(default=0.03, ge=0, lt=1)

    @field_serializer("covariance")
    def _described(self, covariance: Any) -> Any:
        plain = covariance is None or isinstance(covariance, Noise)
        return covariance if plain else f"a given {type(covariance).__name__}"

    def prepare(self, forecaster: Forecaster, members: Tensor) -> _Root:
        system, covariance = forecaster.system, self.covariance
        if system.estimated:
            raise SettingsError(f"{type(self).__name__} estimates no parameters. Choose a filter.")
        if isinstance(covariance, Noise):
            return Colouring(system, covariance, "the covariance")
        if isinstance(covariance, np.ndarray):
            return _Rows(_matrix_root(covariance, system.size))
        samples = (
            _climate(forecaster, members)
            if covariance is None
            else labelled_members(system, covariance)
        )
        if len(samples) < 2:
            raise SettingsError("A covariance needs two or more sample states.")
        return _Rows((samples - samples.mean(0)) / math.sqrt(len(samples) - 1))

    def analyse(self, problem: Problem, memory: _Window | None) -> Update:
        scale = math.sqrt(self.scale or (_USUAL_SCALE if self.covariance is None else 1.0))
        root, length = problem.setup, max(self.lag, 1)
        window = (*(memory or ()), (perturbed_values(problem), problem.precision))[-length:]
        targets, precision = (torch.cat(parts, -1) for parts in zip(*window, strict=True))
        precision = precision / math.sqrt(length)

        def predict(start: Tensor, controls: Tensor) -> Tensor:
            predicted = torch.cat(problem.rerun(start + scale * root(controls))[1], 1)
            if not predicted.requires_grad:
                raise ModelError(
                    f"{type(self).__name__} needs gradients, but the model or an operator leaves "
                    "torch. Choose an ensemble method."
                )
            return torch.where(precision > 0, predicted, 0.0) * precision

        def cost(controls: Tensor) -> tuple[Tensor, Tensor]:
            """A column of each member's cost, and its gradient."""
            with torch.enable_grad():
                controls = controls.detach().requires_grad_()
                misfits = targets * precision - predict(problem.start, controls)
                costs = 0.5 * (controls.square().sum(1) + misfits.square().sum(1))
                return costs.detach()[:, None], torch.autograd.grad(costs.sum(), controls)[0]

        def slopes() -> tuple[Tensor, ...]:
            return _slopes(partial(predict, start.mean(0)), (len(precision), root.size))

        start = problem.start
        if not precision.any():
            return Update(problem.forecast, start if self.lag else None, window)
        cheap = len(precision) * max(root.size, start.shape[1]) <= _CHEAP_JACOBIAN
        if cheap and not self.lag and problem.network.is_linear:
            # The minimum has a closed form, with one gain for as long as the errors stay the same.
            last = problem.network.remembered("gain", list[Tensor])
            if not last or not torch.equal(last[0], precision):
                left, values, right = slopes()
                last[:] = precision, (left * values / (1 + values.square())) @ right
            controls = ((targets - problem.predicted) * precision) @ last[1]
        else:
            guess = _inverse_hessian(*slopes()[1:]) if cheap else None
            zero = start.new_zeros(len(start), root.size)
            search = Descent.begin(cost, zero, self.tolerance, self.iterations)
            while not search.done:
                search = descend(cost, search, guess)
            controls = search.points
        start = torch.add(start, root(controls), alpha=scale)
        if not self.lag:
            return Update(start, None, window)
        return Update(problem.rerun(start)[0], start, window)


class Var4D(Var3D):
    """The same fit for the state `window` cycles earlier, through the model and its adjoint.

    The window slides by one cycle at a time. An observation is thus fitted `window` times, and has
    that share of its weight in each (Bocquet and Sakov's multiple assimilation).
    """

    name: ClassVar[str] = "4dvar"
    revisits: ClassVar[bool] = True

    window: int = Field(default=1, ge=1)

    @property
    def lag(self) -> int:
        return self.window


def _slopes(predict: Callable[[Tensor], Tensor], shape: tuple[int, int]) -> tuple[Tensor, ...]:
    """The singular value decomposition of the Jacobian, of that `shape`, at no increment."""
    with torch.enable_grad():
        # One copy of the controls for each observation gives the Jacobian in one backward pass.
        controls = torch.zeros(shape, **PLACEMENT.get().options, requires_grad=True)
        (jacobian,) = torch.autograd.grad(predict(controls).trace(), controls)
    return tuple(torch.linalg.svd(jacobian.nan_to_num(0.0, 0.0, 0.0), False))


def _inverse_hessian(values: Tensor, directions: Tensor) -> Callable[[Tensor], Tensor]:
    """The product with it, for a linear problem with these singular values and directions."""
    shrinkage = 1 / (1 + values.square()) - 1
    return lambda slopes: slopes + (slopes @ directions.T * shrinkage) @ directions


def _matrix_root(covariance: Any, size: int) -> Tensor:
    matrix = as_tensor(covariance)
    if matrix.shape != (size, size) or not (matrix.diagonal() >= 0).all():
        raise SettingsError(
            f"The covariance must be a {size} by {size} matrix with no negative variance, but has "
            f"shape {tuple(matrix.shape)}."
        )
    # As correlations, so that the variables' units do not matter.
    deviations = matrix.diagonal().sqrt()
    correlation = (matrix / torch.outer(deviations, deviations)).nan_to_num(0.0)
    values, vectors = torch.linalg.eigh(correlation)
    if values[0] < -1e-5 or not torch.allclose(correlation, correlation.T, atol=1e-5):
        raise SettingsError("The covariance must be symmetric and positive semi-definite.")
    root: Tensor = (vectors * values.clamp(min=0).sqrt()).T * deviations
    return root


def _climate(forecaster: Forecaster, members: Tensor) -> Tensor:
    """States of a free run of the members, at the spacing of the analyses."""
    interval = forecaster.schedule.interval
    if not interval:
        raise SettingsError("With one analysis there is no climate to run. Give a `covariance`.")
    kept = _CLIMATE_CYCLES - _CLIMATE_SPIN_UP
    stride = math.ceil(kept * members.numel() / _CLIMATE_NUMBERS)
    cycles = [0, *range(_CLIMATE_SPIN_UP, _CLIMATE_CYCLES, stride)]
    times = [forecaster.schedule.start + interval * cycle for cycle in cycles]
    samples = torch.cat([*forecaster.free_run(members, times, "climate")])
    if not samples.isfinite().all():
        raise ModelError("The free run for the climate blew up. Give a `covariance`.")
    return samples
