"""The emulator as a scikit-learn regressor."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from mizzle.dist.base import Distribution
from mizzle.emulators.distribution import emulated
from mizzle.emulators.emulator import Emulator
from mizzle.emulators.fitting import fit_emulator
from mizzle.emulators.kernels import Kernel
from mizzle.emulators.options import Options
from mizzle.emulators.storage import load_emulator, to_tree
from mizzle.emulators.tables import is_labelled
from mizzle.emulators.validation import validate
from mizzle.errors import DataError
from mizzle.execution.checkpoints import CheckpointLike
from mizzle.io.storage import PathLike, save

if TYPE_CHECKING:
    from distributed import Client


class GaussianProcess(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """An emulator of one output or many, each a number, a series or a map. Give it raw units.

    - `kernel`: "matern52", "matern32", "matern12", "squared_exponential", or a `Kernel`.
    - `mean`: "constant", "linear" or "zero".
    - `noise`: the standard deviation of the runs' noise, for all outputs, by name, or shaped like
      the outputs. By default it is learned.
    - `warp`: whether to learn a monotone map, such as a logarithm, of each input and output.
    - `optimize`: if False, the kernel's length scales and variances are used as they are, and
      nothing is warped, compressed or rescaled. That is the textbook Gaussian process.
    - `rank`: how many EOFs a field keeps. By default it is chosen for each, up to 24.
    - `weights`: of a field's cells in its EOFs, or a mapping of those. By default, cos(latitude).
    - `inducing`: a design of more runs than this is summarised at this many of them.
    - `device`: where to fit and predict. The arithmetic is always in float64.
    """

    def __init__(
        self,
        kernel: Kernel | str = "matern52",
        *,
        mean: str = "constant",
        noise: Any = None,
        warp: bool = True,
        optimize: bool = True,
        rank: int | None = None,
        weights: Any = None,
        inducing: int = 2000,
        device: str | torch.device = "cpu",
    ) -> None:
        self.kernel, self.mean, self.noise, self.warp = kernel, mean, noise, warp
        self.optimize, self.rank, self.weights = optimize, rank, weights
        self.inducing, self.device = inducing, device

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        client: "Client | None" = None,
        checkpoint: CheckpointLike = None,
        progress: bool = False,
    ) -> Self:
        """`X` has the parameters of each run, and `y` its outputs, which are NaN if it failed.

        Each is a DataFrame, a Dataset, a DataArray, a mapping or an array. The outputs are shared
        among the workers of any dask `client`. With a `checkpoint`, the same call takes up a fit
        that was stopped. `progress` shows how far it has got.
        """
        if y is None:
            raise DataError("GaussianProcess requires y to be passed, but the target y is None.")
        options = Options(**self.get_params())
        how = {"client": client, "checkpoint": checkpoint, "progress": progress}
        return self._adopt(fit_emulator(self._checked(X, reset=True), y, options, **how))

    def _adopt(self, emulator: Emulator) -> Self:
        self.emulator_, inputs = emulator, emulator.inputs
        self.n_features_in_ = len(inputs.names)
        if inputs.labelled:
            self.feature_names_in_ = np.array(inputs.names, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    @classmethod
    def around(cls, emulator: Emulator) -> Self:
        """The regressor whose fit gave `emulator`."""
        return cls(**dict(emulator.options))._adopt(emulator)

    @property
    def _fitted(self) -> Emulator:
        check_is_fitted(self, "emulator_")
        return self.emulator_

    def _checked(self, X: Any, *, reset: bool = False) -> Any:
        if is_labelled(X) or isinstance(X, pd.DataFrame | Tensor | np.ma.MaskedArray):
            return X
        # A stand-in takes scikit-learn's notes, so that a fit that fails leaves the last one whole.
        stand_in = type(self)() if reset else self
        return validate_data(stand_in, X, reset=reset, dtype=np.float64, ensure_all_finite=False)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean at `X`, in the form that the outputs had; with `return_std`, also the deviation.

        That is of a new run: it includes noise, and for a field what its EOFs leave out.
        """
        results = self._fitted.predict(self._checked(X), spread=return_std)
        return tuple(results) if return_std else results[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R2 on the runs `X` and `y`, averaged over the outputs. `sample_weight` weighs runs."""
        if sample_weight is not None:
            return float(super().score(X, y, sample_weight))
        return float(validate(self._fitted, self._checked(X), y).scores["r2"].mean())

    def sample(self, X: Any, draws: int = 1, *, seed: int | None = None) -> Any:
        """`draws` joint draws over the points `X` and the outputs, along a first axis `sample`."""
        return self._fitted.sample(self._checked(X), draws, seed)

    def distribution(
        self,
        params: Any,
        output: str | Sequence[str] | None = None,
        *,
        error: Any = None,
        discrepancy: Any = None,
    ) -> Distribution:
        """The prediction at `params`, tensors by name, as a distribution for `mz.sample`.

        It is of one `output`, or of several that are a number each. `error` and `discrepancy` add
        to its covariance: standard deviations, which may be drawn values, a matrix, or an `Error`.
        """
        return emulated(self._fitted, params, output, error, discrepancy)

    def outside(self, X: Any) -> NDArray[np.bool_]:
        """Whether each point of `X` lies beyond the runs' range, or breaks a tie that they had."""
        table = self._fitted.inputs.read(self._checked(X))
        return self._fitted.outside(table).any(1).cpu().numpy().reshape(table.frame.shape)

    def failure_probability(self, X: Any) -> NDArray[np.float64]:
        """The chance that a run at each point of `X` fails."""
        emulator = self._fitted
        table = emulator.inputs.read(self._checked(X))
        if emulator.failures is None:
            return np.full(table.frame.shape, float(emulator.failed.double().mean()))
        units = (emulator.inputs.unit(rows.to(emulator.device)) for rows in emulator.blocks(table))
        chances = torch.cat([emulator.failures.log_odds(unit).sigmoid() for unit in units])
        return chances.cpu().numpy().reshape(table.frame.shape)

    def observed_by(self, operators: Mapping[str, Callable[..., Any]]) -> Self:
        """An emulator of what linear `operators` make of the outputs that they are named for."""
        return self.around(self._fitted.observed_by(operators))

    def save(self, path: PathLike) -> None:
        """Write the runs and what was learned from them to `path`, as netCDF."""
        save(to_tree(self._fitted), path)

    @classmethod
    def load(cls, path: PathLike, device: str | torch.device = "cpu") -> Self:
        """The emulator that `save` or `mizzle emulate` wrote to `path`, on `device`."""
        return cls.around(load_emulator(path, device))

    @property
    def failed_(self) -> NDArray[Any]:
        """The labels of the runs that gave no output."""
        return np.compress(self._fitted.failed.cpu().numpy(), self._fitted.labels)

    @property
    def skipped_(self) -> dict[str, str]:
        """The outputs that have no Gaussian process, and why."""
        return self._fitted.skipped

    @property
    def notes_(self) -> list[str]:
        """What `fit` logged about the ensemble."""
        return self._fitted.notes

    @property
    def rank_(self) -> dict[str, int]:
        """How many Gaussian processes each output has."""
        return {output.name: len(output.columns) for output in self._fitted.outputs}

    @property
    def log_marginal_likelihood_value_(self) -> float:
        """Of the outputs in their own units, or of a field's EOF scores, summed."""
        regression = self._fitted.regression
        return 0.0 if regression is None else float(regression.log_likelihood.sum())
