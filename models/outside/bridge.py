"""A NumPy function of many rows as a torch function of one, so that vmap hands it a whole batch."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mizzle.errors import GradientError

# From (..., inputs) to (..., outputs).
OnRows: TypeAlias = Callable[[NDArray[np.float64]], NDArray[np.float64]]


def call_on_batch(function: OnRows, inputs: Tensor) -> Tensor:
    if inputs.requires_grad and torch.is_grad_enabled():
        raise GradientError(
            "An outside simulator has no gradient. Use method='auto', 'smc', 'mh', 'eki' or "
            "'eks', or calibrate an emulator of it."
        )
    outputs: Tensor = _OnBatch.apply(inputs, function)  # type: ignore[no-untyped-call]
    return outputs


class _OnBatch(torch.autograd.Function):
    @staticmethod
    def forward(inputs: Tensor, function: OnRows) -> Tensor:
        # Not .numpy(), which a guard takes for a branch of the model.
        outputs = function(np.from_dlpack(inputs.detach().cpu()).astype(np.float64))
        return torch.from_numpy(outputs).to(inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is kept, as there is no backward pass."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, inputs: Tensor, function: OnRows) -> tuple[Tensor, int]:
        return call_on_batch(function, inputs.movedim(in_dims[0], 0)), 0
