"""What `mz.infer` asks of a method, and what it gets back."""

from dataclasses import dataclass, field
from typing import ClassVar

import xarray as xr
from torch import Tensor

from mizzle.execution.batching import Rows
from mizzle.execution.progress import Progress
from mizzle.execution.random import Key
from mizzle.program.density import Density
from mizzle.settings import Settings


@dataclass
class Outcome:
    # The latent and deterministic sites, with chain and draw flattened into the first axis.
    values: Rows
    shape: tuple[int, int]
    # One value a chain and draw.
    sample_stats: dict[str, Tensor]
    diagnostics: dict[str, float] = field(default_factory=dict)
    # Reasons not to trust the fit, each with what to try.
    problems: list[str] = field(default_factory=list)
    groups: dict[str, xr.Dataset] = field(default_factory=dict)
    # One row of the values of the params that were learned.
    params: Rows = field(default_factory=dict)
    # The method that ran, where another chose it.
    method: "Method | None" = None


class Method(Settings):
    """The settings of one inference method."""

    name: ClassVar[str]
    needs_gradient: ClassVar[bool] = False
    point_estimate: ClassVar[bool] = False

    def run(self, density: Density, key: Key, progress: Progress) -> Outcome:
        raise NotImplementedError
