"""Booleans, categories, bounded integers and counts."""

from dataclasses import dataclass

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.supports.base import Support
from sm_ppl.supports.grids import MAX_NODES, Grid, tensor

MAX_CATEGORIES = 32
"""With more states than this, a coordinate is compared only with those near it."""

_WINDOW = 4
"""Pairs lose over 20% in efficiency on counts of a few, and runs of four about 10%."""


@dataclass(frozen=True)
class Integers(Support):
    """Whole numbers between two bounds, inclusive, which may be infinite."""

    lower: float = 0
    upper: float = np.inf
    methods = ("gibbs",)
    coordinatewise = True

    def __str__(self) -> str:
        return f"the integers in [{self.lower:g}, {self.upper:g}]"

    @property
    def states(self) -> float:
        return self.upper - self.lower + 1

    def contains(self, backend: Backend, x: np.ndarray) -> np.ndarray:
        return ((x >= self.lower) & (x <= self.upper) & (x == np.round(x))).all(-1)

    def discrete(self, width: int) -> np.ndarray:
        return np.ones(width, bool)

    def limits(self, width: int) -> np.ndarray:
        return np.outer([self.lower, self.upper], np.ones(width))

    def grid(self, backend: Backend, x: np.ndarray, halvings: int, local: bool) -> Grid | None:
        def states(column: np.ndarray) -> Grid | None:
            margin = np.ceil((MAX_CATEGORIES + 4 * column.std()) * 2**halvings)
            low, high = max(column.min() - margin, self.lower), min(column.max() + margin, self.upper)
            return Grid.even(np.arange(low, high + 1.0), 1) if high - low < MAX_NODES else None

        return tensor(map(states, x.T))

    def typical(self, backend: Backend, width: int) -> np.ndarray:
        return np.full(width, float(np.clip(1, self.lower, self.upper)))

    def near(self, backend: Backend, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.clip(x + rng.integers(-2, 3, x.shape), self.lower, self.upper)

    def neighbours(self, backend: Backend, x: Array) -> tuple[Array, Array]:
        """The values that each coordinate is compared with, and whether each exists.

        Both have shape ``(sets, size, *x.shape)``. With a coordinate's own value, each set is one block of a
        partition of the states: all of them where they are few, and otherwise a run of consecutive ones.
        """
        if self.states > MAX_CATEGORIES:
            shifts = np.array([[j - i for j in range(_WINDOW) if j != i] for i in range(_WINDOW)], float)
            return self._existing(backend, x, x + backend.array(shifts.reshape(*shifts.shape, *[1] * x.ndim), x))
        values = backend.xp.stack([self._wrap(x + shift) for shift in range(1, int(self.states))])[None]
        return values, values >= self.lower

    def adjacent(self, backend: Backend, x: Array) -> tuple[Array, Array]:
        """The values one below and one above, cyclically if bounded, and whether each exists."""
        values = backend.xp.stack([x - 1, x + 1])
        return self._existing(backend, x, self._wrap(values) if np.isfinite(self.states) else values)

    def _existing(self, backend: Backend, x: Array, values: Array) -> tuple[Array, Array]:
        exists = (values >= self.lower) & (values <= self.upper)
        return backend.xp.where(exists, values, x), exists

    def _wrap(self, x: Array) -> Array:
        return (x - self.lower) % self.states + self.lower
