"""A NumPy function of many rows as a torch function of one, so that vmap hands it a whole batch."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mizzle.errors import GradientError
from mizzle.execution.whole_batch import on_whole_batch

# From (..., inputs) to (..., outputs).
OnRows: TypeAlias = Callable[[NDArray[np.float64]], NDArray[np.float64]]


def call_on_batch(function: OnRows, inputs: Tensor) -> Tensor:
    if torch.func.debug_unwrap(inputs).requires_grad and torch.is_grad_enabled():
        raise GradientError(
            "An outside simulator has no gradient. Use method='auto', 'smc', 'mh', 'eki' or "
            "'eks', or calibrate an emulator of it."
        )

    def on_tensor(rows: Tensor) -> Tensor:
        # Not .numpy(), which a guard takes for a branch of the model.
        return torch.from_numpy(function(np.from_dlpack(rows.cpu()).astype(np.float64))).to(rows)

    return on_whole_batch(on_tensor, inputs)
