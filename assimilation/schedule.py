"""Which observations each cycle takes, and where its forecast must stop to compare with them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from mizzle.assimilation.geometry import Floats, Indices, Space
from mizzle.assimilation.instruments import Instrument
from mizzle.assimilation.sources import Source
from mizzle.dynamics.base import State
from mizzle.execution.tensors import PLACEMENT, as_tensor

T = TypeVar("T")

# A forecast stops at each observed time, unless there are more of them than steps, or than this.
_MOST_STOPS = 64
_STOPS_ALWAYS_ALLOWED = 8
# Times closer than this share of the shortest cycle are the same.
_SAME_TIME = 1e-3


class Network:
    """Some sites of each source. Cycles that observe the same ones share what is worked out."""

    def __init__(self, instruments: Sequence[Instrument], sites: Sequence[Indices]) -> None:
        self.instruments, self.sites = instruments, sites
        edges = np.cumsum([0, *map(len, sites)]).tolist()
        self.segments = [slice(*edges[index : index + 2]) for index in range(len(sites))]
        self.size: int = edges[-1]
        present = [pair for pair in zip(instruments, sites, strict=True) if len(pair[1])]
        self.names = {name for instrument, _ in present for name in instrument.names}
        self.is_linear = all(instrument.is_linear for instrument, _ in present)
        self._readers = [instrument.at(own) for instrument, own in present]
        self._remembered: dict[str, Any] = {}

    def predict(self, fields: State) -> Tensor:
        """What each member would be observed to be, from its fields `names`."""
        parts = [read(fields) for read in self._readers]
        return torch.cat(parts, 1) if parts[1:] else parts[0]

    def subset(self, rows: Indices) -> "Network":
        return Network(
            self.instruments,
            [
                sites[rows[(span.start <= rows) & (rows < span.stop)] - span.start]
                for sites, span in zip(self.sites, self.segments, strict=True)
            ],
        )

    def places(self, space: Space) -> Floats:
        return np.concatenate(
            [
                space.places({d: at[own] for d, at in instrument.positions.items()}, len(own))
                for instrument, own in zip(self.instruments, self.sites, strict=True)
            ]
        )

    def remembered(self, key: str, make: Callable[[], T]) -> T:
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]  # type: ignore[no-any-return]


class Stop(NamedTuple):
    """The part that the forecast at one time plays in the prediction of some observations."""

    # How far through the cycle it is.
    share: float
    rows: Tensor
    weights: Tensor
    network: Network


class Batch(NamedTuple):
    """The observations of one cycle."""

    network: Network
    # Empty if all are made at the time of the analysis.
    stops: list[Stop]
    records: list[slice]
    values: Tensor
    # One over the error, or zero where there is no value.
    precision: Tensor
    withheld: Tensor | None


class Schedule:
    """A cycle takes the observations since the last analysis, up to and including its own time."""

    def __init__(
        self,
        sources: Sequence[Source],
        start: float,
        times: Floats,
        dt: float | None,
        kept: int,
        *,
        fresh: bool,
    ) -> None:
        """It remembers the networks of `kept` cycles. If `fresh`, the first includes `start`."""
        self.sources, self.start, self.times, self.dt, self._kept = sources, start, times, dt, kept
        self.edges: list[float] = [start, *times.tolist()]
        gaps = np.diff(self.edges)
        gaps = gaps[gaps > 0]
        # The usual time between analyses.
        self.interval = float(np.median(gaps)) if len(gaps) else 0.0
        self.slack = _SAME_TIME * float(gaps.min()) if len(gaps) else 1e-6 * abs(start) + 1e-9
        self._limits = np.append(
            start - self.slack if fresh else start + self.slack, times + self.slack
        )
        self._firsts = [np.searchsorted(s.stamps, self._limits).tolist() for s in sources]
        # Whether each cycle has observations from before its own time.
        before = [np.searchsorted(source.stamps, times - self.slack) for source in sources]
        self._early: Any = (np.array(self._firsts)[:, :-1] < before).any(0).tolist()
        self._any_withheld = any(source.withholds for source in sources)
        # Apart, so that the same places at other times need no new search for neighbours.
        self._networks: dict[Any, Network] = {}
        self._known_stops: dict[Any, list[Stop]] = {}

    def __len__(self) -> int:
        return len(self.times)

    def tally(self, stamps: Floats, counts: Indices) -> Indices:
        """The sum of `counts` in each cycle, and last that of those in none."""
        cycles = np.searchsorted(self._limits, stamps, side="right") - 1
        return np.bincount(cycles % (len(self) + 1), counts, len(self) + 1).astype(np.intp)

    def batch(self, cycle: int) -> Batch:
        records, patterns, taken = [], [], []
        for source, firsts in zip(self.sources, self._firsts, strict=True):
            own = slice(firsts[cycle] * source.per_stamp, firsts[cycle + 1] * source.per_stamp)
            records.append(own)
            patterns.append(source.pattern(own))
            taken.append(source.take(own))
        if (network := self._networks.pop(key := tuple(patterns), None)) is None:
            sites = [s.sites_of(own) for s, own in zip(self.sources, records, strict=True)]
            network = Network([source.instrument for source in self.sources], sites)
        self._keep(self._networks, key, network)
        stops = self._stops_in(cycle, network, key) if self._early[cycle] else []
        values, precision, withheld = (
            map(torch.cat, zip(*taken, strict=True)) if taken[1:] else taken[0]
        )
        return Batch(
            network, stops, records, values, precision, withheld if self._any_withheld else None
        )

    def _stops_in(self, cycle: int, network: Network, patterns: Any) -> list[Stop]:
        start, end = self.edges[cycle : cycle + 2]
        shares = [
            np.round((source.stamps[firsts[cycle] : firsts[cycle + 1]] - start) / (end - start), 12)
            for source, firsts in zip(self.sources, self._firsts, strict=True)
        ]
        key = (patterns, *(own.tobytes() for own in shares))
        if (stops := self._known_stops.pop(key, None)) is None:
            each = [own.repeat(s.per_stamp) for own, s in zip(shares, self.sources, strict=True)]
            stops = self._stops(network, each, end - start)
        self._keep(self._known_stops, key, stops)
        return stops

    def _keep(self, recent: dict[Any, T], key: Any, value: T) -> None:
        recent[key] = value
        if len(recent) > self._kept:
            del recent[next(iter(recent))]

    def _stops(self, network: Network, each: list[Floats], length: float) -> list[Stop]:
        shares, slack = np.concatenate(each), self.slack / length
        shares = np.where(shares < slack, 0.0, np.where(shares > 1 - slack, 1.0, shares))
        nodes = np.unique(np.append(shares, [0.0, 1.0]))
        nodes = nodes[np.diff(nodes, append=np.inf) > 1e-9]
        steps = min(math.ceil(length / self.dt - 1e-6) if self.dt else _MOST_STOPS, _MOST_STOPS)
        if len(nodes) - 1 > max(steps, _STOPS_ALWAYS_ALLOWED):
            nodes = np.linspace(0, 1, steps + 1)
        stops = []
        for index, node in enumerate(nodes):
            weights = np.interp(shares, nodes, np.arange(len(nodes)) == index)
            if len(rows := np.flatnonzero(weights)):
                on_device = torch.as_tensor(rows, device=PLACEMENT.get().device)
                stops.append(Stop(node, on_device, as_tensor(weights[rows]), network.subset(rows)))
        return stops
