"""Leaving missing observations out of a density."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mizzle.errors import DataError
from mizzle.execution.tensors import as_tensor

if TYPE_CHECKING:
    from mizzle.dist.base import Distribution


class Missing:
    """Which entries of an observed array are NaN."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self._present: dict[int, Tensor] = {}

    def score_whole_events(self, distribution: "Distribution", value: Tensor) -> Tensor:
        """Score only the events that are present.

        Selecting them, where masking the result would not, keeps the gradient finite when a
        parameter is NaN at the same places, as an error bar often is.
        """
        batch_shape = self.mask.shape[: self.mask.ndim - distribution.event_dim]
        present = self._present_events(distribution)

        def select(parameter: Any, event_dim: int) -> Tensor:
            tensor = as_tensor(parameter)
            if tensor.ndim == event_dim:
                return tensor
            event_shape = tensor.shape[tensor.ndim - event_dim :]
            return tensor.expand(*batch_shape, *event_shape).reshape(-1, *event_shape)[present]

        events = value.reshape(-1, *distribution.event_shape)[present]
        scores = distribution.map_parameters(select).score(events)
        filled = scores.new_zeros(math.prod(batch_shape)).index_add(0, present, scores)
        return filled.reshape(batch_shape)

    def _present_events(self, distribution: "Distribution") -> Tensor:
        if distribution.event_dim not in self._present:
            events = self.mask.reshape(-1, math.prod(distribution.event_shape))
            if (events.any(1) != events.all(1)).any():
                raise DataError(
                    f"{type(distribution).__name__} cannot score an observation of which only a "
                    "part is missing. Fill it in, or set all of it to NaN."
                )
            self._present[distribution.event_dim] = torch.nonzero(~events.all(1))[:, 0]
        return self._present[distribution.event_dim]
