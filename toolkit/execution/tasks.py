"""Items as tasks on a dask client: how they are submitted, and what a worker does with one."""

import ctypes
import functools
import platform
import secrets
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import dask.config
import numpy as np
import torch
from dask.task_spec import Task
from distributed import Client, Future, KilledWorker, as_completed

from mizzle.execution.parcels import pack, unpack
from mizzle.execution.random import Key

# Tasks that wait at the scheduler: at least, and for each thread of the workers.
_QUEUED, _QUEUED_A_THREAD = 16, 3
# Quick items share a task, up to this time and this size with their results.
_TASK_SECONDS, _TASK_BYTES = 1.0, 2**20
_SMALL_PARCEL = 2**16


class Parcel:
    """Packed bytes, as dask moves them most cheaply."""

    def __init__(self, payload: bytes) -> None:
        # An array travels as it lies. Bytes would be copied at each stop on the way.
        self.array, self.token = np.frombuffer(payload, np.uint8), secrets.token_hex(12)

    def __hash__(self) -> int:
        return hash(self.token)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parcel) and other.token == self.token

    def __dask_tokenize__(self) -> str:
        return self.token  # Or dask would hash the payload.

    def __sizeof__(self) -> int:
        return self.array.nbytes

    def opened(self, shared: Sequence[object] = (), seed: int = 0) -> Any:
        return unpack(self.array.data, shared, seed)


def send(client: Client, payload: bytes) -> Any:
    """As a task, which the scheduler can run again. Scattered data die with their worker."""
    return _submit(client, _kept, Parcel(payload))


def _kept(parcel: Parcel) -> Parcel:
    return parcel


class Stream:
    """Keeps the workers supplied with the items of one packed function."""

    def __init__(
        self, client: Client, constants: "Future[Parcel]", function: bytes, seed: int
    ) -> None:
        self.client, self.constants, self.seed = client, constants, seed
        small = len(function) < _SMALL_PARCEL
        self.function = Parcel(function) if small else send(client, function)
        self.running = as_completed(loop=client.loop)
        # Each task's items, and whether this is their second try.
        self.waiting: dict[Any, tuple[dict[int, Parcel], bool]] = {}
        self.again: deque[tuple[int, Parcel]] = deque()
        self.room, self.room_checked = _QUEUED, -_TASK_SECONDS
        self.items_a_task = 1

    def finished(
        self, payloads: Iterable[bytes], count: int
    ) -> Iterator[tuple[int, Callable[[], Any]]]:
        """Each item's index, and a function that returns its result or raises its error."""
        items = enumerate(map(Parcel, payloads))
        while True:
            while self.again:
                self._start(dict([self.again.popleft()]), second_try=True)
            # Tasks shrink towards the end, so that the workers finish together.
            while self._has_room() and (
                group := dict(islice(items, max(1, min(self.items_a_task, count // self.room))))
            ):
                self._start(group, second_try=False)
                count -= len(group)
            if not self.waiting:
                return
            yield from self._outcomes(next(self.running))

    def _has_room(self) -> bool:
        if len(self.waiting) >= self.room and time.monotonic() > self.room_checked + _TASK_SECONDS:
            self.room = max(_QUEUED, _QUEUED_A_THREAD * sum(self.client.nthreads().values()))
            self.room_checked = time.monotonic()
        return len(self.waiting) < self.room

    def _start(self, group: dict[int, Parcel], second_try: bool) -> None:
        future = _submit(self.client, _run, self.constants, self.function, group, self.seed)
        self.waiting[future.key] = group, second_try
        self.running.add(future)

    def _outcomes(self, future: "Future[Any]") -> Iterator[tuple[int, Callable[[], Any]]]:
        group, second_try = self.waiting.pop(future.key)
        try:
            results, seconds = future.result()
        except Exception as error:
            if self.client.status != "running":
                raise
            # dask blames a worker's death on every task that it held, even those waiting.
            if len(group) > 1 or (isinstance(error, KilledWorker) and not second_try):
                self.again.extend(group.items())
                self.items_a_task = 1
            else:
                yield next(iter(group)), functools.partial(_raise, error)
            return
        size = sum(parcel.array.nbytes for parcel in (*group.values(), *results))
        fit = len(group) * min(_TASK_SECONDS / max(seconds, 1e-6), _TASK_BYTES / size)
        # Gradually, as the first items may be quick only because they have no data.
        self.items_a_task = min(int(fit), self.items_a_task + 1)
        for index, result in zip(group, results, strict=True):
            yield index, result.opened


def _raise(error: Exception) -> None:
    raise error


def _submit(client: Client, function: Callable[..., Any], *arguments: Any) -> Any:
    key = f"mizzle-{secrets.token_hex(12)}"
    # A producer waits at the scheduler for the first free worker. Any other task is given at once
    # to one that already holds the constants, and the rest get only what they can steal.
    task = Task(key, function, *arguments, _data_producer=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.get({key: task}, key, sync=False)


@functools.lru_cache(maxsize=2)
def _unpacked(constants: Parcel) -> Any:
    return constants.opened()


@functools.cache
def _undo_trimming() -> None:
    """dask's nanny has glibc hand back large arrays, and paging them in again is slow."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**26)


def _run(
    constants: Parcel, function: Parcel, group: dict[int, Parcel], seed: int
) -> tuple[list[Parcel], float]:
    # dask gives each task a core. A fixed count also fixes the rounding.
    torch.set_num_threads(1)
    _undo_trimming()
    shared, results, began = _unpacked(constants), [], time.perf_counter()
    with dask.config.set(scheduler="synchronous"):
        for index, item in group.items():
            own = function.opened(shared, Key(seed, (index,)).number)
            results.append(Parcel(pack(own(item.opened(shared)))))
    return results, time.perf_counter() - began
