"""Covariance functions, and their sums and products."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from mizzle.errors import SettingsError


class Kernel:
    """A sum of products of stationary kernels. Build one with `+` and `*`."""

    @property
    def leaves(self) -> tuple["Stationary", ...]:
        raise NotImplementedError

    @property
    def terms(self) -> tuple[tuple[int, ...], ...]:
        """For each term of the sum, the positions in `leaves` of its factors."""
        raise NotImplementedError

    def __add__(self, other: "Kernel") -> "Kernel":
        return Composite(self.leaves + other.leaves, self.terms + self._after(other))

    def __mul__(self, other: "Kernel") -> "Kernel":
        pairs = itertools.product(self.terms, self._after(other))
        return Composite(self.leaves + other.leaves, tuple(a + b for a, b in pairs))

    def _after(self, other: "Kernel") -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(len(self.leaves) + leaf for leaf in term) for term in other.terms)


@dataclass(frozen=True)
class Composite(Kernel):
    parts: tuple["Stationary", ...]
    products: tuple[tuple[int, ...], ...]

    @property
    def leaves(self) -> tuple["Stationary", ...]:
        return self.parts

    @property
    def terms(self) -> tuple[tuple[int, ...], ...]:
        return self.products

    def __repr__(self) -> str:
        return " + ".join(" * ".join(repr(self.parts[i]) for i in term) for term in self.products)


@dataclass(frozen=True)
class Stationary(Kernel):
    """A correlation that falls with distance. `Matern` says what its fields mean."""

    length_scale: float | Sequence[float] = 1.0
    variance: float = 1.0
    inputs: Sequence[str | int] | None = None

    name: ClassVar[str]

    @property
    def leaves(self) -> tuple["Stationary", ...]:
        return (self,)

    @property
    def terms(self) -> tuple[tuple[int, ...], ...]:
        return ((0,),)

    @property
    def stretch(self) -> float:
        """The methods below take r^2 times this, which saves them a pass over the matrix."""
        raise NotImplementedError

    def correlation(self, squares: Tensor) -> Tensor:
        raise NotImplementedError

    def slope(self, squares: Tensor, correlation: Tensor) -> Tensor:
        """The derivative of `correlation` with respect to `squares`."""
        raise NotImplementedError


@dataclass(frozen=True)
class SquaredExponential(Stationary):
    """exp(-r^2 / 2) with r^2 = sum(((x - x') / length_scale)^2), for very smooth outputs.

    `length_scale`, `variance` and `inputs` are as for `Matern`.
    """

    name: ClassVar[str] = "squared_exponential"

    @property
    def stretch(self) -> float:
        return 0.5

    def correlation(self, squares: Tensor) -> Tensor:
        return squares.neg().exp_()

    def slope(self, squares: Tensor, correlation: Tensor) -> Tensor:
        return -correlation


@dataclass(frozen=True)
class Matern(Stationary):
    """The Matern correlation in r^2 = sum(((x - x') / length_scale)^2).

    - `smoothness`, often written nu: 0.5, 1.5 or 2.5.
    - `inputs`: the names or numbers of the parameters that it sees. By default, all.
    - `length_scale` (one, or one for each input) and `variance`: in the data's own units. Only an
      emulator with `optimize=False` reads them.
    """

    smoothness: float = 2.5

    name: ClassVar[str] = "matern"

    def __post_init__(self) -> None:
        if self.smoothness not in (0.5, 1.5, 2.5):
            raise SettingsError(f"smoothness must be 0.5, 1.5 or 2.5, not {self.smoothness!r}.")

    @property
    def stretch(self) -> float:
        return 2 * self.smoothness

    def correlation(self, squares: Tensor) -> Tensor:
        distance = squares.clamp(min=1e-36).sqrt_()
        decay = distance.neg().exp_()
        if self.smoothness == 0.5:
            return decay
        if self.smoothness == 2.5:
            distance = torch.add(distance, squares, alpha=1 / 3)
        return torch.addcmul(decay, decay, distance)

    def slope(self, squares: Tensor, correlation: Tensor) -> Tensor:
        distance = squares.clamp(min=0).sqrt_()
        if self.smoothness == 0.5:
            return torch.where(distance > 1e-6, -0.5 * correlation / distance, 0.0)
        distance += 1
        if self.smoothness == 1.5:
            return correlation.div(distance).mul_(-0.5)
        return correlation.mul(distance).div_(distance.add_(squares, alpha=1 / 3)).mul_(-1 / 6)


NAMED: dict[str, Kernel] = {
    "matern12": Matern(smoothness=0.5),
    "matern32": Matern(smoothness=1.5),
    "matern52": Matern(),
    "squared_exponential": SquaredExponential(),
}


def to_record(kernel: Kernel) -> dict[str, Any]:
    """`kernel` in a form that JSON can hold, given a way to write arrays."""
    leaves = [{"kind": leaf.name, **vars(leaf)} for leaf in kernel.leaves]
    return {"leaves": leaves, "terms": kernel.terms}


def from_record(record: dict[str, Any]) -> Kernel:
    kinds = {kind.name: kind for kind in (Matern, SquaredExponential)}
    leaves = tuple(
        kinds[leaf["kind"]](**{key: value for key, value in leaf.items() if key != "kind"})
        for leaf in record["leaves"]
    )
    return Composite(leaves, tuple(map(tuple, record["terms"]))) if leaves[1:] else leaves[0]
