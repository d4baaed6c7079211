"""One call at a time, since torch's default dtype and both hosts' handlers belong to the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock

_lock = Lock()
_held = ContextVar("held", default=False)


@contextmanager
def exclusive() -> Iterator[None]:
    """Wait for other threads' calls to end. A thread that runs in a copy of the holder's context does not wait."""
    if _held.get():
        yield
        return
    with _lock:
        token = _held.set(True)
        try:
            yield
        finally:
            _held.reset(token)
