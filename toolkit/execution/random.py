"""Random streams keyed by seed and stage, so that no run touches torch's global generator."""

import operator
import secrets
import zlib
from dataclasses import dataclass

import numpy as np
import torch

from mizzle.errors import SettingsError


@dataclass(frozen=True)
class Key:
    """A seed and a path below it. Equal keys give equal streams; others are independent."""

    seed: int
    path: tuple[int, ...] = ()

    @classmethod
    def from_seed(cls, seed: int | None) -> "Key":
        """With no seed, one is drawn from the operating system, and can be read back."""
        if seed is None:
            return cls(secrets.randbits(31))
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
            raise SettingsError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}.")
        return cls(operator.index(seed))

    def child(self, *labels: str | int) -> "Key":
        numbers = (zlib.crc32(x.encode()) if isinstance(x, str) else x for x in labels)
        return Key(self.seed, (*self.path, *numbers))

    @property
    def number(self) -> int:
        """A hash of the key, since the CPU generator keeps only the low 32 bits of a seed."""
        return int(
            np.random.SeedSequence(self.seed, spawn_key=self.path).generate_state(1, np.uint64)[0]
        )

    def generator(self, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self.number)
