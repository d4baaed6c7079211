"""A normalized distribution of positions that can be drawn from, where tempering starts."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from sm_ppl.backends import Array
from sm_ppl.samplers.adaptation import inverse, multiply
from sm_ppl.samplers.space import Space

BREADTH = 20  # How many of a mode's standard deviations the search for other modes spans.
EXTRA_FREEDOM = 2  # The t's degrees of freedom beyond its width: heavy tails, but draws at a usable distance.


class Reference(NamedTuple):
    """For each row, Student's t in the free coordinates, and uniform or two-sided geometric discrete ones.

    `whitening` undoes a root of the t's scale matrix, and is a vector where that is diagonal.
    """

    centre: Array
    whitening: Array
    middle: Array
    decay: Array
    log_constant: Array

    @classmethod
    def covering(cls, space: Space, positions: np.ndarray) -> "Reference":
        """Far wider than a window of positions, of shape (steps, chains, rows, width)."""
        free, discrete = space.split(positions)
        centre, scale = space.smooth.cover(free.mean((0, 1)), BREADTH * np.median(free.std(0), axis=0))
        scale = np.maximum(scale, 2 * free.std((0, 1))) + 1e-150
        return cls._of(space, centre, 1 / scale, discrete, -np.log(scale).sum(-1))

    @classmethod
    def matching(cls, space: Space, positions: np.ndarray) -> "Reference":
        """With the covariance of draws of shape (draws, rows, width), all of whose coordinates are free."""
        centred = (positions - positions.mean(0)).swapaxes(0, 1)
        whitening = inverse(np.linalg.cholesky(centred.mT @ centred / len(positions)))
        return cls._of(space, positions.mean(0), whitening, positions[None, ..., :0], np.linalg.slogdet(whitening)[1])

    @classmethod
    def _of(cls, space: Space, centre: Array, whitening: Array, discrete: Array, log_determinant: Array) -> "Reference":
        freedom, decay = space.free + EXTRA_FREEDOM, 1 / (2 + 5 * discrete.std((0, 1)))
        student = gammaln((freedom + space.free) / 2) - gammaln(freedom / 2) - space.free / 2 * np.log(freedom * np.pi)
        at_middle = np.where(space.enumerable, 1 / (space.upper - space.lower + 1), np.tanh(decay / 2))
        log_constant = student + log_determinant + np.log(at_middle).sum(-1)
        return cls(centre, whitening, discrete.mean((0, 1)).round(), decay * ~space.enumerable, log_constant)

    def log_density(self, space: Space, free: Array, discrete: Array) -> Array:
        xp, freedom, total = space.backend.xp, space.free + EXTRA_FREEDOM, self.log_constant
        if space.free:
            z = multiply(xp, self.whitening, free - self.centre)
            total = total - (freedom + space.free) / 2 * xp.log1p(xp.sum(z * z, axis=-1) / freedom)
        return total - xp.sum(self.decay * xp.abs(discrete - self.middle), axis=-1) if space.discrete else total

    def draw(self, space: Space, count: int, rng: np.random.Generator) -> np.ndarray:
        freedom, shape = space.free + EXTRA_FREEDOM, (count, *self.middle.shape)
        z = rng.standard_normal((count, *self.centre.shape))
        z *= np.sqrt(freedom / rng.chisquare(freedom, (*shape[:2], 1)))
        uniform = space.lower + np.floor(rng.random(shape) * (space.upper - space.lower + 1))
        up, down = rng.geometric(-np.expm1(-np.where(space.enumerable, 1, self.decay)), (2, *shape))
        discrete = np.where(space.enumerable, uniform, self.middle + up - down)
        return np.concatenate([self.centre + multiply(np, inverse(self.whitening), z), discrete], -1)
