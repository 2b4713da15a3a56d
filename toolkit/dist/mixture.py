"""Finite mixtures."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
import xarray as xr
from torch import Tensor
from torch.distributions.constraints import Constraint

from mizzle.dist.base import Distribution, Shape
from mizzle.dist.discrete import Categorical
from mizzle.dist.missing import Missing
from mizzle.dist.noise import Noise
from mizzle.errors import ModelError
from mizzle.execution.tensors import as_tensor


class MixtureSameFamily(Distribution):
    """A draw from one of several components, which the Categorical `mixture_distribution` picks.

    The components lie along the last batch axis of `component_distribution`, as in
    `MixtureSameFamily(Categorical([0.3, 0.7]), Normal([-1, 1], [0.5, 2]))`.
    """

    _checks_itself = True

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution
    ) -> None:
        if not isinstance(mixture_distribution, Categorical) or not isinstance(
            component_distribution, Distribution
        ):
            raise ModelError(
                "MixtureSameFamily takes a Categorical, and one distribution with a parameter for "
                "each component, as in (dist.Categorical([0.3, 0.7]), dist.Normal([-1, 1], 0.5))."
            )
        if component_distribution.moving_support:
            raise ModelError("The components of a mixture must all have the same support.")
        super().__init__(mixture=mixture_distribution, components=component_distribution)
        self.event_dim = component_distribution.event_dim

    @cached_property
    def _torch(self) -> torch.distributions.MixtureSameFamily:
        return torch.distributions.MixtureSameFamily(
            self.mixture._torch, self.components._torch, validate_args=False
        )

    @property
    def support(self) -> Constraint:
        return self.components.support  # type: ignore[no-any-return]

    @property
    def event_shape(self) -> Shape:
        return tuple(self.components.event_shape)

    def _batch_shape_of(self, name: str) -> Shape:
        shape = super()._batch_shape_of(name)
        if name == "mixture":
            return shape
        count = self.mixture.logits.shape[-1]
        if shape[-1:] != (count,):
            raise ModelError(f"The mixture has {count} weights, but components of shape {shape}.")
        return shape[:-1]

    def labelled_parameters(self) -> Iterator[tuple[xr.DataArray, int]]:
        yield from self.mixture.labelled_parameters()
        for array, event_dim in self.components.labelled_parameters():
            yield array, min(event_dim + 1, array.ndim)

    def _change_for(
        self, name: str, change: Callable[[Any, int], Any]
    ) -> Callable[[Any, int], Any]:
        if name == "mixture":
            return change

        def keeping_component_axis(parameter: Any, event_dim: int) -> Any:
            axes = parameter.ndim if hasattr(parameter, "ndim") else as_tensor(parameter).ndim
            return change(parameter, min(event_dim + 1, axes))

        return keeping_component_axis

    def _draw(self, noise: Noise) -> Tensor:
        axis = len(noise.shape) - self.event_dim
        batch, event = noise.shape[:axis], noise.shape[axis:]
        count = self.mixture.logits.shape[-1]
        every = self.components.draw((*batch, count, *event), noise.generator)
        chosen = self.mixture.draw(batch, noise.generator)[(..., *[None] * (self.event_dim + 1))]
        return torch.gather(every, axis, chosen.expand(*batch, 1, *event)).squeeze(axis)

    def score(self, value: Tensor, *, in_support: bool = False) -> Tensor:
        each = self.components.score(value.unsqueeze(-1 - self.event_dim), in_support=in_support)
        return torch.logsumexp(each + self.mixture.logits, -1)

    def score_present(self, value: Tensor, missing: Missing) -> Tensor:
        if self.event_dim == 0 or type(self.components).score_present is Distribution.score_present:
            return super().score_present(value, missing)
        axis = -1 - self.event_dim
        gaps = Missing(missing.mask.unsqueeze(axis))
        each = self.components.score_present(value.unsqueeze(axis), gaps)
        return torch.logsumexp(each + self.mixture.logits, -1)
