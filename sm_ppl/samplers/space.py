"""A support as samplers see it: free coordinates for its continuous columns, and levels for the rest."""

from typing import Any

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.samplers.gibbs import Bounds
from sm_ppl.supports import Real, Support


class Space:
    """Converts between rows of data and positions, which hold the free coordinates and then the levels.

    Attributes
    ----------
    free, levels : int
        How many of each a position has.
    """

    def __init__(self, backend: Backend, support: Support, width: int) -> None:
        self.backend, self.support, self.discrete = backend, support, support.discrete(width)
        self.levels = int(self.discrete.sum())
        mixed = 0 < self.levels < width
        self.smooth: Support = support.select(~self.discrete) if mixed else Real() if self.levels else support
        self.free = self.smooth.to_free(np.full((1, width - self.levels), 0.5)).shape[1]
        self.jumps = self.smooth.jumps
        if self.levels:
            self.bounds = Bounds.of(support.select(self.discrete) if mixed else support, self.levels)
        self._order = np.argsort(np.argsort(self.discrete, stable=True))

    def position(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([self.smooth.to_free(x[..., ~self.discrete]), x[..., self.discrete]], -1)

    def clip(self, levels: np.ndarray) -> np.ndarray:
        return levels.clip(*self.bounds[:2]) if self.levels else levels

    def point(self, free: Array, levels: Array) -> tuple[Array, Array]:
        """The row, and what to add to its log density to get the position's."""
        if not self.free:
            return levels, 0.0
        x, extra = self.smooth.from_free(self.backend, free)
        return (self.backend.xp.concat([x, levels], axis=-1)[..., self._order] if self.levels else x), extra

    def lift(self, log_density: Function) -> Function:
        """From ``log_density(rows, context)`` to a function of ``(free, levels, context)``."""

        def lifted(free: Array, levels: Array, context: Any) -> Array:
            x, extra = self.point(free, levels)
            return log_density(x, context) + extra

        return lifted

    def rows(self, positions: np.ndarray) -> np.ndarray:
        if isinstance(self.support, Real):
            return positions
        convert = self.backend.on_numpy(self.backend.compile(lambda *parts: self.point(*parts)[0]))
        return convert(positions[..., : self.free], positions[..., self.free :])
