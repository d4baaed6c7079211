"""Booleans, categories, bounded integers and counts."""

from dataclasses import dataclass

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.supports.base import Support
from sm_ppl.supports.grids import MAX_NODES, Grid, line, runs, tensor

MAX_CATEGORIES = 32
"""With more states than this, a coordinate is compared only with those near it."""

_WINDOW = 4
"""Pairs lose over 20% in efficiency on counts of a few, and runs of four about 10%."""

_STRIDES, _LEAST_STRIDE = (1 / 2, 1 / 16), 8
"""Longer steps, as shares of a column's spread. Among wide counts, steps of one leave all to the rare smallest rows."""

_MAX_STATES_BY_ROW = 600
"""With a density for each row, a wider window than this is summed by runs."""

_FIRST_RUNS = 6 * 3 ** np.arange(4)
"""Edges of runs above the lowest state, so that the first states are summed in full."""


@dataclass(frozen=True)
class Integers(Support):
    """Whole numbers between two bounds, inclusive, which may be infinite."""

    lower: float = 0
    upper: float = np.inf
    methods = ("gibbs",)
    coordinatewise = True
    step = 1

    def __str__(self) -> str:
        return f"the integers in [{self.lower:g}, {self.upper:g}]"

    @property
    def states(self) -> float:
        return (self.upper - self.lower) / self.step + 1

    def contains(self, backend: Backend, x: np.ndarray) -> np.ndarray:
        return ((x >= self.lower) & (x <= self.upper) & (x == np.round(x))).all(-1)

    def discrete(self, width: int) -> np.ndarray:
        return np.ones(width, bool)

    def limits(self, width: int) -> np.ndarray:
        return np.outer([self.lower, self.upper], np.ones(width))

    def grid(self, backend: Backend, x: np.ndarray, halvings: int, inner: np.ndarray | None) -> Grid | None:
        """Every state in a window around the rows or, where those are too many, a few for each run of states."""

        def states(column: np.ndarray) -> Grid:
            margin, reach = MAX_CATEGORIES + 4 * column.std(), 2.0**halvings
            window = np.ptp(column) + 2 * margin
            many = min(window, self.states) > (MAX_NODES / 8 if inner is None else _MAX_STATES_BY_ROW)
            margin = np.ceil(margin * (reach**4 if many else reach))
            low, high = max(column.min() - margin, self.lower), min(column.max() + margin, self.upper)
            if not many:
                high = min(high, low + MAX_NODES)
                near = Grid.of(np.arange(low, high + 1.0), 0.0)
                # A power law keeps mass far past any window. Runs of growing length sum that.
                edges = np.minimum(low + (high + 1 - low) * 3.0 ** np.arange(min(6 * halvings, 22) + 1), self.upper + 1)
                if x.shape[1] > 1 or edges[-1] == edges[0]:
                    return near
                return Grid(*map(np.concatenate, zip(near, runs(np.unique(edges)[:, None]), strict=True)))
            # On a log scale from the lower end, where a density of counts may change at every step.
            logs = line(np.log(column - low + 1), halvings, None if inner is None else inner / (column - low + 1))
            inside = np.round(low - 1 + np.exp(np.minimum(logs.points[::2, :, 0], np.log(high - low + 2))))
            firsts = np.minimum(low + np.r_[0, _FIRST_RUNS], high)[:, None] + 0 * inside[:1]
            return runs(np.sort(np.r_[firsts, np.maximum(inside, low), high + 1 + 0 * inside[:1]], axis=0))

        return tensor(map(states, x.T))

    def typical(self, backend: Backend, width: int) -> np.ndarray:
        return np.full(width, float(np.clip(1, self.lower, self.upper)))

    def near(self, backend: Backend, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.clip(x + rng.integers(-2, 3, x.shape), self.lower, self.upper)

    def neighbours(self, backend: Backend, x: Array, spread: np.ndarray) -> tuple[Array, Array]:
        """The values that each coordinate is compared with, and whether each exists.

        Both have shape ``(sets, size, *x.shape)``. With a coordinate's own value, each set is one block of a
        partition of the states: all of them where they are few, and otherwise a run of equally spaced ones.
        The spacing is one and, for a column with a wide `spread`, also a share of that.
        """
        if self.states > MAX_CATEGORIES:
            shifts = np.array([[j - i for j in range(_WINDOW) if j != i] for i in range(_WINDOW)], float)
            strides = np.floor(np.outer(_STRIDES, spread))
            strides = np.r_[[np.ones_like(spread)], np.where(strides < _LEAST_STRIDE, 0, strides)]
            steps = np.concatenate([shifts[..., None, None] * each for each in strides if each.any()])
            values, exists = self._existing(backend, x, x + backend.array(steps, x))
            return values, exists & backend.array(steps != 0, x)
        values = backend.xp.stack([self._wrap(backend, x + shift) for shift in range(1, int(self.states))])[None]
        return values, values >= self.lower

    def adjacent(self, backend: Backend, x: Array) -> tuple[Array, Array]:
        """The values one below and one above, cyclically if bounded, and whether each exists."""
        values = backend.xp.stack([x - 1, x + 1])
        return self._existing(backend, x, self._wrap(backend, values) if np.isfinite(self.states) else values)

    def _existing(self, backend: Backend, x: Array, values: Array) -> tuple[Array, Array]:
        exists = (values >= self.lower) & (values <= self.upper)
        return backend.xp.where(exists, values, x), exists

    def _wrap(self, backend: Backend, x: Array) -> Array:
        """For values less than one round away. A remainder of floats is many times slower."""
        return backend.xp.where(x > self.upper, x - self.states, backend.xp.where(x < self.lower, x + self.states, x))


@dataclass(frozen=True)
class Spins(Integers):
    """Minus one and one."""

    lower: float = -1
    upper: float = 1
    step = 2

    def __str__(self) -> str:
        return "the spins -1 and 1"

    def contains(self, backend: Backend, x: np.ndarray) -> np.ndarray:
        return (np.abs(x) == 1).all(-1)

    def grid(self, backend: Backend, x: np.ndarray, halvings: int, inner: np.ndarray | None) -> Grid | None:
        return tensor(Grid.of(np.array([-1.0, 1.0]), 0.0) for _ in x.T)

    def near(self, backend: Backend, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return x * rng.choice([-1, 1], x.shape)

    def neighbours(self, backend: Backend, x: Array, spread: np.ndarray) -> tuple[Array, Array]:
        return -x[None, None], x[None, None] >= self.lower

    def adjacent(self, backend: Backend, x: Array) -> tuple[Array, Array]:
        return self._existing(backend, x, backend.xp.stack([-x, -x]))
