"""A normalized distribution of positions that can be drawn from, where tempering starts."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from sm_ppl.backends import Array
from sm_ppl.samplers.langevin import multiply
from sm_ppl.samplers.space import Space

_BREADTH = 20
"""How many of a mode's standard deviations the search for other modes spans."""


class Reference(NamedTuple):
    """For each row, Student's t in the free coordinates, and uniform or two-sided geometric levels.

    `inverse` undoes a root of the t's scale matrix, and is a vector where that is diagonal.
    """

    centre: Array
    inverse: Array
    middle: Array
    decay: Array
    log_constant: Array

    @classmethod
    def covering(cls, space: Space, positions: np.ndarray) -> "Reference":
        """Far wider than a window of positions, of shape (steps, chains, rows, width)."""
        free, levels = np.split(positions, [space.free], -1)
        centre, scale = space.smooth.cover(free.mean((0, 1)), _BREADTH * np.median(free.std(0), axis=0))
        scale = np.maximum(scale, 2 * free.std((0, 1))) + 1e-150
        return cls._of(space, centre, 1 / scale, levels, -np.log(scale).sum(-1))

    @classmethod
    def matching(cls, space: Space, positions: np.ndarray) -> "Reference":
        """With the covariance of draws of shape (draws, rows, width), all of whose coordinates are free."""
        gaps = (positions - positions.mean(0)).swapaxes(0, 1)
        inverse = np.linalg.inv(np.linalg.cholesky(gaps.mT @ gaps / len(positions)))
        return cls._of(space, positions.mean(0), inverse, positions[None, ..., :0], np.linalg.slogdet(inverse)[1])

    @classmethod
    def _of(cls, space: Space, centre: Array, inverse: Array, levels: Array, log_volume: Array) -> "Reference":
        freedom, decay = _freedom(space), 1 / (2 + 5 * levels.std((0, 1)))
        constant = gammaln((freedom + space.free) / 2) - gammaln(freedom / 2)
        constant = constant - space.free / 2 * np.log(freedom * np.pi) + log_volume
        if space.levels:
            lower, upper, few, _ = space.bounds
            constant = constant + np.where(few, -np.log(upper - lower + 1), np.log(np.tanh(decay / 2))).sum(-1)
            decay = decay * ~few
        return cls(centre, inverse, levels.mean((0, 1)).round(), decay, constant)

    def log_density(self, space: Space, free: Array, levels: Array) -> Array:
        xp, freedom, total = space.backend.xp, _freedom(space), self.log_constant
        if space.free:
            z = multiply(xp, self.inverse, free - self.centre)
            total = total - (freedom + space.free) / 2 * xp.log1p(xp.sum(z * z, axis=-1) / freedom)
        return total - xp.sum(self.decay * xp.abs(levels - self.middle), axis=-1) if space.levels else total

    @property
    def root(self) -> np.ndarray:
        return 1 / self.inverse if self.inverse.ndim == 2 else np.linalg.inv(self.inverse)

    def draw(self, space: Space, count: int, rng: np.random.Generator) -> np.ndarray:
        freedom, shape = _freedom(space), (count, *self.middle.shape)
        z = rng.standard_normal((count, *self.centre.shape))
        free = self.centre + multiply(np, self.root, z * np.sqrt(freedom / rng.chisquare(freedom, (*shape[:2], 1))))
        if not space.levels:
            return free
        lower, upper, few, _ = space.bounds
        steps = np.subtract(*rng.geometric(-np.expm1(-np.where(few, 1, self.decay)), (2, *shape)))
        levels = np.where(few, lower + np.floor(rng.random(shape) * (upper - lower + 1)), self.middle + steps)
        return np.concatenate([free, levels], -1)


def _freedom(space: Space) -> int:
    return 2 + space.free
