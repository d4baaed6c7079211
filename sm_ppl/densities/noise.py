"""The noise level, on its way from an objective to a noise-conditional network inside a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from sm_ppl.backends import Array


@dataclass
class Level:
    """A sigma for each row, and whether any network has read it."""

    sigma: Array
    read: bool = False


_LEVEL: ContextVar[Level | None] = ContextVar("sm_ppl_noise", default=None)


@contextmanager
def at_noise(sigma: Array) -> Iterator[Level]:
    token = _LEVEL.set(level := Level(sigma))
    try:
        yield level
    finally:
        _LEVEL.reset(token)


def current_noise() -> Array:
    """The sigmas that an objective has set, or None."""
    if level := _LEVEL.get():
        level.read = True
    return level and level.sigma
