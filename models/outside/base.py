"""What outside simulators offer: running a design, and being called inside a model."""

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mizzle.errors import DataError, GradientError, ModelError, SettingsError, choices
from mizzle.execution.simulators import RUN, Design, as_table, label_runs
from mizzle.execution.tensors import Value, as_tensor
from mizzle.execution.whole_batch import on_whole_batch
from mizzle.execution.workers import Workers
from mizzle.models.outside.batches import Runner
from mizzle.models.outside.outcomes import UNNAMED, Failure, RunFailed
from mizzle.program.run import current_run

if TYPE_CHECKING:
    from distributed import Client

# A draw's last bits depend on its place in a batch, which must not make it a new run.
_DIGITS_OF_A_DRAW = 12

logger = logging.getLogger(__name__)


class OutsideSimulator(Runner):
    """`run` takes a table of parameters. Calling it takes one set, inside a model or out."""

    def run(self, design: Design, *, client: "Client | None" = None) -> xr.Dataset:
        """Each output along "run", with the parameters and `failure` as coordinates.

        `design` is a DataFrame, a Dataset or a mapping of name to column. A failed run is NaN.
        With a dask `client`, its workers make the runs.
        """
        table = as_table(design)
        columns = {str(name): column.to_numpy() for name, column in table.items()}
        for name, column in columns.items():
            if not len(column) or not np.isfinite(column).all():
                raise DataError(f"Parameter {name!r} needs a finite value for each run.")
        outcomes = self._evaluate(columns, Workers(client), job=object())
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        if self._ledger.usual is None:
            raise ModelError(f"All {len(outcomes)} runs failed. {failures[0].with_log()}")
        if failures:
            logger.warning("%d of %d runs failed, and are NaN.", len(failures), len(outcomes))
        labels = self.labels
        variables = {
            name: ((RUN, *labels[name].dims), stacked, labels[name].attrs)
            for name, stacked in self._ledger.stacked(outcomes).items()
        }
        reasons = [outcome.reason if isinstance(outcome, Failure) else "" for outcome in outcomes]
        return label_runs(xr.Dataset(variables, labels.coords), table, reasons)

    def __call__(self, /, **parameters: Value) -> Any:
        """The outputs as tensors by name, or the one tensor if it has no name.

        Inside a model all the draws of a batch are run together, and one that fails is rejected.
        """
        if not parameters:
            raise SettingsError("Give the simulator its parameters by name, as in f(speed=speed).")
        current_run().context.costly = True
        tensors = {name: as_tensor(value) for name, value in parameters.items()}
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        inputs = torch.cat([tensor.reshape(-1) for tensor in tensors.values()])
        if torch.func.debug_unwrap(inputs).requires_grad and torch.is_grad_enabled():
            raise GradientError(
                "An outside simulator has no gradient. Use method='auto', 'smc', 'mh', 'eki' or "
                "'eks', or calibrate an emulator of it."
            )
        flat = on_whole_batch(partial(self._on_rows, shapes), inputs)
        assert self._ledger.usual is not None
        usual = self._ledger.usual.arrays
        pieces = flat.split([array.size for array in usual.values()])
        outputs: dict[str, Tensor] = {
            name: piece.reshape(usual[name].shape)
            for name, piece in zip(usual, pieces, strict=True)
        }
        return outputs[UNNAMED] if list(outputs) == [UNNAMED] else outputs

    @property
    def labels(self) -> xr.Dataset:
        """A run that worked, for its dimensions, coordinates and units."""
        if self._ledger.usual is None:
            raise ModelError("The simulator's outputs are not known until a run has worked.")
        return self._ledger.usual.to_dataset()

    def dims(self, name: str = UNNAMED) -> dict[str, Any]:
        """The labelled dimensions of an output, as `mz.sample` takes them."""
        labels = self.labels
        if name not in labels.data_vars:
            raise ModelError(f"The simulator has no output {name!r}. {choices(name, labels)}")
        sizes = labels.variables[name].sizes
        return {str(d): labels[d] if d in labels.coords else size for d, size in sizes.items()}

    def _on_rows(self, shapes: Mapping[str, tuple[int, ...]], draws: Tensor) -> Tensor:
        """From (..., all the parameters) to (..., all the outputs)."""
        # Not .numpy(), which a guard takes for a branch of the model.
        inputs, context = np.from_dlpack(draws.cpu()).astype(np.float64), current_run().context
        rounded = [x if x.is_integer() else f"{x:.{_DIGITS_OF_A_DRAW}g}" for x in inputs.flat]
        rows = np.array(rounded, dtype=np.float64).reshape(-1, inputs.shape[-1])
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        columns = {
            name: part.reshape(-1, *shape)
            for (name, shape), part in zip(shapes.items(), np.split(rows, ends, 1), strict=False)
        }
        outcomes = self._evaluate(columns, context.workers, job=context)
        if isinstance(outcomes[0], Failure) and (inputs.ndim == 1 or self._ledger.usual is None):
            raise RunFailed(outcomes[0].with_log())
        stacked = self._ledger.stacked(outcomes).values()
        flat = np.concatenate([part.reshape(*inputs.shape[:-1], -1) for part in stacked], -1)
        return torch.from_numpy(flat).to(draws)
