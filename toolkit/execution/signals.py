"""A batch queue's signal to stop, as an exception that lets a run save its work."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Let SIGTERM or a hang-up unwind the stack as Ctrl-C does, unless they have handlers."""
    main = threading.current_thread() is threading.main_thread()
    ours = [number for number in _STOPS if main and signal.getsignal(number) is signal.SIG_DFL]

    def stop(number: int, _: object) -> None:
        # Schedulers often send a second, which must not cut the saving short.
        handle_with(signal.SIG_IGN)
        raise SystemExit(128 + number)

    def handle_with(handler: Any) -> None:
        for number in ours:
            signal.signal(number, handler)

    handle_with(stop)
    try:
        yield
    finally:
        handle_with(signal.SIG_DFL)
