"""The contract of a support."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sm_ppl.backends import Array


class Support(ABC):
    """A set of rows. Every method takes rows flat, with the coordinates on the last axis."""

    unbounded = True

    def typical(self, width: int) -> np.ndarray:
        """One point of the set."""
        return np.zeros(width)

    def near(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Other points of the set."""
        return x + rng.uniform(0.1, 0.2, x.shape) * (1 + np.abs(x))

    @abstractmethod
    def contains(self, x: np.ndarray) -> np.ndarray:
        """For each row, whether it lies in the set."""

    @abstractmethod
    def weight(self, xp: Any, x: Array, scale: Array) -> Array:
        """The default weight h of each coordinate, given the columns' scales."""
