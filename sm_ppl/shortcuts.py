"""The one rule for fast routes: each is proved from the program's structure, or verified at the answer."""

from collections.abc import Callable
from enum import StrEnum
from typing import TypeVar

import numpy as np

Result = TypeVar("Result")


class Shortcut(StrEnum):
    """Each value is the name that a plan gives it."""

    BATCHES = "Reading the rows in batches"
    REDUCTION = "Reducing the rows to fixed statistics"
    ONE_START = "Searching from one start"
    SHARED_DENSITY = "One density for all rows"
    WALLS = "Confining a bound's parameter to what the data allows"
    ROWS = "Treating a learned prior's rows one by one"
    SPAN = "Writing a Gaussian field's precision with a few fixed matrices"
    LAPLACIAN = "The forward Laplacian"
    TRACE = "Running a traced graph"
    REPLAY = "Replaying the graph in JAX"


class Failed(Exception):
    """A shortcut that was in use does not hold. `Plan.run` catches this, so users never see it."""

    def __init__(self, shortcut: Shortcut, reason: str) -> None:
        super().__init__(shortcut, reason)
        self.shortcut, self.reason = shortcut, reason


class Plan:
    """The routes of one call, and why each was taken or left. Every layer reaches it as ``backend.plan``.

    Attributes
    ----------
    dropped : dict
        Why each shortcut that failed did so.
    """

    def __init__(self) -> None:
        self.dropped: dict[Shortcut, str] = {}
        self._notes: dict[str, str] = {}

    def run(self, work: Callable[[], Result]) -> Result:
        """Do `work`, and do it again without any shortcut that fails on the way."""
        notes = dict(self._notes)
        while True:
            try:
                return work()
            except Failed as failure:
                if failure.shortcut in self.dropped:
                    raise
                self.dropped[failure.shortcut] = failure.reason
                self._notes = dict(notes)

    def allows(self, shortcut: Shortcut) -> bool:
        return shortcut not in self.dropped

    def note(self, subject: str, text: str) -> None:
        """Record what was done, such as a shortcut with its proof or the reason not to take it."""
        self._notes[subject] = text

    def verify(self, shortcut: Shortcut, fast: np.ndarray, plain: np.ndarray, tolerance: float = 1e-7) -> None:
        """Drop `shortcut` unless what it gives at the answer is what the plain model gives."""
        if not agree(fast, plain, tolerance):
            raise Failed(shortcut, "it differed from the plain model at the answer")
        self.note(shortcut, "verified against the plain model at the answer")

    def __str__(self) -> str:
        dropped = {shortcut: f"dropped, because {reason}" for shortcut, reason in self.dropped.items()}
        return "\n".join(f"{subject}: {text}." for subject, text in (self._notes | dropped).items())


def agree(fast: np.ndarray, plain: np.ndarray, tolerance: float = 1e-7) -> bool:
    """Whether two arrays are equal up to rounding, which is relative to each entry or else to a typical one."""
    if np.array_equal(fast, plain):
        return True
    sizes = np.abs(plain[np.isfinite(plain)])
    floor = tolerance * (np.median(sizes) + 1e-6 * sizes.max()) if sizes.size else 0.0
    return fast.shape == plain.shape and np.allclose(fast, plain, rtol=tolerance, atol=floor, equal_nan=True)
