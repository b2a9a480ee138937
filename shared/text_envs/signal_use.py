"""Noticing code that uses signals on a thread, where they fail, even if it hides the failure."""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

USES: ContextVar[list[str] | None] = ContextVar("uses of signals", default=None)


def watched(function: Callable) -> Callable:
    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        uses = USES.get()
        if uses is not None and threading.current_thread() is not threading.main_thread():
            uses.append(function.__name__)
            raise ValueError("signal only works in main thread of the main interpreter")
        return function(*arguments)

    return call


@contextmanager
def noting_signals() -> Iterator[list[str]]:
    """Yields a list, which stays empty unless the block tries to set a handler or an alarm."""
    uses: list[str] = []
    token = USES.set(uses)
    try:
        yield uses
    finally:
        USES.reset(token)


# signal.signal hands on to the first of these, however it was imported.
for owner, name in ((vars(signal)["_signal"], "signal"), (signal, "alarm"), (signal, "setitimer")):
    setattr(owner, name, watched(getattr(owner, name)))
