"""A density as samplers see it: on free coordinates for its continuous columns, and on its discrete ones."""

from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.supports import Real, Support
from sm_ppl.supports.integers import MAX_CATEGORIES


class Space:
    """Converts between rows of data and positions, which hold the free coordinates and then the discrete ones.

    Attributes
    ----------
    free, discrete : int
        How many of each a position has.
    lower, upper, enumerable : ndarray
        Each discrete coordinate's bounds, and whether its states are few enough to try them all.
    """

    def __init__(self, backend: Backend, support: Support, width: int) -> None:
        self.backend, self.support, self._is_discrete = backend, support, support.discrete(width)
        self.discrete = int(self._is_discrete.sum())
        mixed = 0 < self.discrete < width
        self.smooth: Support = support.select(~self._is_discrete) if mixed else Real() if self.discrete else support
        self.free = self.smooth.to_free(np.full((1, width - self.discrete), 0.5)).shape[1]
        integers = support.select(self._is_discrete) if mixed else support
        # Finite, since kernels pick out one coordinate's bounds by multiplying the others by zero.
        limits: np.ndarray = np.clip(integers.limits(self.discrete) if self.discrete else [[], []], -1e18, 1e18)
        # Kernels take unit steps, so states that lie farther apart are counted from the lowest.
        self._steps = support.steps(width)[self._is_discrete]
        self._origin = limits[0] * (self._steps > 1)
        self.lower, self.upper = (limits - self._origin) / self._steps
        self.enumerable = self.upper - self.lower < MAX_CATEGORIES
        self._order = np.argsort(np.argsort(self._is_discrete, stable=True))

    def position(self, x: np.ndarray) -> np.ndarray:
        states = (x[..., self._is_discrete] - self._origin) / self._steps
        return np.concatenate([self.smooth.to_free(x[..., ~self._is_discrete]), states], -1)

    def split(self, positions: np.ndarray) -> list[np.ndarray]:
        return np.split(positions, [self.free], -1)

    def rows(self, positions: np.ndarray) -> np.ndarray:
        if isinstance(self.support, Real):
            return positions
        return self.backend.on_numpy(self.backend.compile(lambda *parts: self.row(*parts)[0]))(*self.split(positions))

    def lift(self, log_density: Function) -> Function:
        """From ``log_density(rows, context)`` to a function of ``(free, discrete, context)``."""

        def lifted(free: Array, discrete: Array, context: Any) -> Array:
            x, log_jacobian = self.row(free, discrete)
            return log_density(x, context) + log_jacobian

        return lifted

    def row(self, free: Array, discrete: Array) -> tuple[Array, Array]:
        """The row at a position, and the log Jacobian."""
        if (self._steps > 1).any():
            discrete = (
                self.backend.array(self._origin, discrete) + self.backend.array(1.0 * self._steps, discrete) * discrete
            )
        if not self.free:
            return discrete, 0.0
        x, log_jacobian = self.smooth.from_free(self.backend, free)
        return (self.backend.xp.concat([x, discrete], axis=-1)[..., self._order] if self.discrete else x), log_jacobian


class Target(NamedTuple):
    """What chains sample. Its functions take ``(free, discrete, context)``, and each row has its own density.

    Attributes
    ----------
    log_density, score : callable or None
        A target needs one. With a score alone, no kernel can accept or reject. With both, the score is that of a
        further factor, which only `ScoredChains` follow.
    like : array or None
        Sets the precision and the device, where they are not the framework's current defaults.
    context : tree of arrays
        What may change with no new compilation, such as parameters, a temperature or a noise level.
    """

    space: Space
    log_density: Any = None
    score: Any = None
    like: Array = None
    context: Any = ()

    def evaluate(self, free: Array, discrete: Array) -> tuple[Array, Array]:
        """The log density, which is zero where there is none, and its gradient in the free coordinates."""
        if self.log_density is None:
            return self.space.backend.xp.zeros_like(free[..., 0]), self.score(free, discrete, self.context)
        if not self.space.free:
            return self.log_density(free, discrete, self.context), free
        return self.space.backend.value_and_grad(self.log_density)(free, discrete, self.context)
