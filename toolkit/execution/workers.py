"""The one way that work is spread: in this process, or over the workers of a dask client.

A task's result depends on its item alone, never on the worker or on how many there are.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from mizzle.errors import SettingsError

if TYPE_CHECKING:
    from distributed import Client, Future

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    """Without a `client`, everything runs here, and nothing is started or imported."""

    def __init__(self, client: "Client | None" = None) -> None:
        if client is not None and not (hasattr(client, "submit") and hasattr(client, "nthreads")):
            raise SettingsError(
                f"client must be a dask.distributed.Client, as from mz.cluster, not {client!r}."
            )
        self.client = client
        self._shared: list[object] = []
        self._sent: Future[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, ()  # A worker does its own work itself.

    def share(self, *constants: object) -> None:
        """Send these once, as they are at the next `map`, and not with each function or item."""
        if self.client is not None:
            self._shared, self._sent = [*self._shared, *constants], None

    def map(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        count: int = 0,
        forgiving: bool = False,
    ) -> Iterator[Result]:
        """The results, in the order of the items. With `forgiving`, an error is its item's result.

        Items are taken only as workers have room. Given their `count`, quick ones share a task.
        A generator that `function` holds gives each item a stream of its own.
        """
        outcomes = (
            enumerate(functools.partial(function, item) for item in items)
            if self.client is None
            else self._on_workers(self.client, function, items, count)
        )
        early: dict[int, Any] = {}
        due = 0
        for index, outcome in outcomes:
            try:
                early[index] = outcome()
            except Exception as error:
                if not forgiving:
                    raise
                early[index] = error
            while due in early:
                yield early.pop(due)
                due += 1

    def _on_workers(
        self, client: "Client", function: Callable[[Item], Any], items: Iterable[Item], count: int
    ) -> Iterator[tuple[int, Callable[[], Any]]]:
        from mizzle.execution.parcels import pack, users_code_by_value
        from mizzle.execution.tasks import Stream, send

        generators: list[torch.Generator] = []
        with users_code_by_value():
            self._sent = self._sent or send(client, pack(self._shared))
            payload = pack(function, self._shared, generators)
        seed = sum(int(torch.randint(2**31, (), generator=g, device=g.device)) for g in generators)
        stream = Stream(client, self._sent, payload, seed)
        return stream.finished((pack(item, self._shared) for item in items), count)
