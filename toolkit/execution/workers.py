"""The one way that work is spread: in this process, or over the workers of a dask client.

A task's result depends on its item alone, never on the worker or on how many there are.
"""

import ctypes
import functools
import platform
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from mizzle.errors import SettingsError

if TYPE_CHECKING:
    from distributed import Client, Future

Item = TypeVar("Item")
Result = TypeVar("Result")

# Tasks that wait at the scheduler: at least, and for each thread of the workers.
_QUEUED, _QUEUED_A_THREAD = 64, 3
_SMALL_PARCEL = 2**16


@dataclass(frozen=True)
class _Parcel:
    payload: bytes = field(compare=False, repr=False)
    token: str = field(default_factory=lambda: secrets.token_hex(12))


class Workers:
    """Without a `client`, everything runs here, and nothing is started or imported."""

    def __init__(self, client: "Client | None" = None) -> None:
        if client is not None and not (hasattr(client, "submit") and hasattr(client, "nthreads")):
            raise SettingsError(
                f"client must be a dask.distributed.Client, as from mz.cluster, not {client!r}."
            )
        self.client = client
        self._shared: list[object] = []
        self._sent: Future[_Parcel] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, ()  # A worker does its own work itself.

    def share(self, *constants: object) -> None:
        """Send these once, as they are at the next `map`, and not with each function or item."""
        if self.client is not None:
            self._shared, self._sent = [*self._shared, *constants], None

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item], *, forgiving: bool = False
    ) -> Iterator[Result]:
        """The results of `as_finished`, in the order of the items."""
        early: dict[int, Any] = {}
        due = 0
        for index, result in self.as_finished(function, items, forgiving=forgiving):
            early[index] = result
            while due in early:
                yield early.pop(due)
                due += 1

    def as_finished(
        self, function: Callable[[Item], Result], items: Iterable[Item], *, forgiving: bool = False
    ) -> Iterator[tuple[int, Any]]:
        """Each item's index and result. With `forgiving`, an error is that item's result.

        Items are taken only as workers have room. A generator that `function` holds gives each
        task a stream of its own.
        """
        jobs = (
            ((index, functools.partial(function, item)) for index, item in enumerate(items))
            if self.client is None
            else self._finished_tasks(self.client, function, items)
        )
        for index, outcome in jobs:
            try:
                result: Any = outcome()
            except Exception as error:
                if not forgiving or (self.client is not None and self.client.status != "running"):
                    raise
                result = error
            yield index, result

    def _finished_tasks(
        self, client: "Client", function: Callable[[Item], Any], items: Iterable[Item]
    ) -> Iterator[tuple[int, Callable[[], Any]]]:
        from distributed import KilledWorker, as_completed

        from mizzle.execution.parcels import pack, unpack, users_code_by_value

        generators: list[torch.Generator] = []
        with users_code_by_value():
            constants = None if self._sent else pack(self._shared)
            payload = pack(function, self._shared, generators)
        if constants is not None:
            self._sent = _send(client, constants)
        work = _Parcel(payload) if len(payload) < _SMALL_PARCEL else _send(client, payload)
        seed = sum(int(torch.randint(2**31, (), generator=g, device=g.device)) for g in generators)

        def submit(index: int, item: _Parcel) -> Any:
            return _submit(client, _run, self._sent, work, item, (seed, index))

        def finished(future: "Future[_Parcel]") -> tuple[int, Callable[[], Any]]:
            index, item = waiting.pop(future.key)

            def fetch() -> Any:
                try:
                    return unpack(future.result().payload)
                except KilledWorker:
                    # dask blames a worker's death on every task that it held, even those waiting.
                    return unpack(submit(index, item).result().payload)

            return index, fetch

        waiting: dict[Any, tuple[int, _Parcel]] = {}
        running, room = as_completed(loop=client.loop), _QUEUED
        for index, item in enumerate(items):
            parcel = _Parcel(pack(item, self._shared))
            future = submit(index, parcel)
            waiting[future.key] = (index, parcel)
            running.add(future)
            if index % _QUEUED == _QUEUED - 1:
                room = max(_QUEUED, _QUEUED_A_THREAD * sum(client.nthreads().values()))
            while len(waiting) >= room:
                yield finished(next(running))
        yield from map(finished, running)


def _submit(client: "Client", function: Callable[..., _Parcel], *arguments: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(function, *arguments, key=f"mizzle-{secrets.token_hex(12)}")


def _send(client: "Client", payload: bytes) -> Any:
    """As a task, which the scheduler can run again. Scattered data die with their worker."""
    return _submit(client, _Parcel, payload)


@functools.lru_cache(maxsize=2)
def _constants(parcel: _Parcel) -> Any:
    from mizzle.execution.parcels import unpack

    return unpack(parcel.payload)


@functools.cache
def _keep_freed_memory() -> None:
    """dask's nanny has glibc hand back large arrays, and paging them in again is slow."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**26)


def _run(shared: _Parcel, work: _Parcel, item: _Parcel, stream: tuple[int, int]) -> _Parcel:
    import dask

    from mizzle.execution.parcels import pack, unpack
    from mizzle.execution.random import Key

    # dask gives each task a core. A fixed count also fixes the rounding.
    torch.set_num_threads(1)
    _keep_freed_memory()
    constants = _constants(shared)
    function = unpack(work.payload, constants, Key(stream[0], stream[1:]).number)
    with dask.config.set(scheduler="synchronous"):
        return _Parcel(pack(function(unpack(item.payload, constants))))
