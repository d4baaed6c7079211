"""Denoising score matching."""

from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.objectives.base import Density, Objective
from sm_ppl.supports import Support


class Denoising(Objective):
    """``|s(x + sigma e) + e / sigma|^2 / 2`` for a row, averaged over the pair e and -e.

    It needs first derivatives only, and fits the density of the data with Gaussian noise added. The pair
    cancels the part of the gradient that grows as sigma shrinks.

    Parameters
    ----------
    sigma : float
        The standard deviation of the noise, in the data's units.
    """

    features_per_column = 2

    def __init__(self, sigma: Any) -> None:
        if np.ndim(sigma) or not 0 < float(sigma) < np.inf:
            raise ScoreMatchingError(
                f"sigma={sigma!r} is not valid: pass one positive number, in the data's units."
            )
        self.sigma = float(sigma)

    def __repr__(self) -> str:
        return f"Denoising({self.sigma:g})"

    def objection(self, support: Support) -> str | None:
        return (
            None
            if getattr(support, "takes_noise", False)
            else "noise would leave the support. Use Exact or Sliced"
        )

    def noise_shape(self, rows: int, width: int) -> tuple[int, ...]:
        return (rows, width)

    def features(self, density: Density, x: Array, noise: Array) -> Array:
        scores = [density.score(x + sign * self.sigma * noise) for sign in (1, -1)]
        return density.backend.xp.concat(scores, axis=-1) / 2**0.5

    def loss(self, density: Density, x: Array, noise: Array) -> Array:
        xp = density.backend.xp
        target = xp.concat([-noise, noise], axis=-1) / (self.sigma * 2**0.5)
        return xp.sum(xp.square(self.features(density, x, noise) - target), axis=-1) / 2
