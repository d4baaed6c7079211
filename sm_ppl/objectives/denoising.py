"""Denoising score matching (Vincent, 2011), and its noise-conditional form (Song and Ermon, 2019)."""

from typing import Any

import numpy as np
from scipy.special import ndtri

from sm_ppl.backends import Array
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.objectives.base import Frozen, Objective
from sm_ppl.supports import Support


class Denoising(Objective):
    """``|s(x + sigma e) + e / sigma|^2 / 2`` for a row, averaged over the pair e and -e.

    It needs first derivatives only, and fits the density of the data with Gaussian noise added. The pair
    cancels the part of the gradient that grows as sigma shrinks.

    Parameters
    ----------
    sigma : float or sequence of float
        The standard deviation of the noise, in the data's units. A sequence trains a noise-conditional network:
        each row gets one of them at random and a single e, and its loss is multiplied by sigma squared.
    """

    features_per_column = 2

    def __init__(self, sigma: Any) -> None:
        sigmas = np.atleast_1d(sigma.tolist() if hasattr(sigma, "tolist") else sigma)
        numbers = sigmas.dtype.kind in "iuf" and sigmas.ndim == 1 and len(sigmas)
        if not (numbers and ((sigmas > 0) & (sigmas < np.inf)).all()):
            raise ScoreMatchingError(f"sigma={sigma!r} is not valid: pass positive numbers, in the data's units.")
        self.sigmas = np.unique(sigmas.astype(float))[::-1]
        self.sigma, self.levels = float(self.sigmas[-1]), len(self.sigmas)

    def __repr__(self) -> str:
        ladder = f"{self.levels} sigmas from {self.sigmas[0]:.4g} to " if self.levels > 1 else ""
        return f"Denoising({ladder}{self.sigma:.4g})"

    def objection(self, support: Support) -> str | None:
        return None if getattr(support, "takes_noise", False) else "noise would leave the support. Use Exact or Sliced"

    def noise_shape(self, rows: int, width: int) -> tuple[int, ...]:
        return (rows, width + (self.levels > 1))

    def features(self, density: Frozen, x: Array, noise: Array) -> Array:
        if self.levels > 1:
            if density.at_noise is None:
                raise ScoreMatchingError(
                    f"{self} needs a network with noise_conditional=True. For any other model pass one sigma."
                )
            sigma = self._sigmas(density, noise)
            return sigma[:, None] * density.at_noise(sigma).score(x + sigma[:, None] * noise[:, :-1])
        pair = [x + sign * self.sigma * noise for sign in (1, -1)]
        if density.own_score:  # A network takes any number of rows, and is faster on all at once.
            both = density.own_score(density.backend.xp.concat(pair))
            scores = [both[: len(x)], both[len(x) :]]
        else:
            scores = list(map(density.score, pair))
        return density.backend.xp.concat(scores, axis=-1) / 2**0.5

    def loss(self, density: Frozen, x: Array, noise: Array) -> Array:
        xp = density.backend.xp
        target = -noise[:, :-1] if self.levels > 1 else xp.concat([-noise, noise], axis=-1) / (self.sigma * 2**0.5)
        return xp.sum(xp.square(self.features(density, x, noise) - target), axis=-1) / 2

    def _sigmas(self, density: Frozen, noise: Array) -> Array:
        """Each row's sigma, from the quantile of its last normal value."""
        backend, cuts = density.backend, ndtri(np.arange(1, self.levels) / self.levels)
        index = backend.xp.searchsorted(backend.array(cuts, noise), noise[:, -1] + 0)
        return backend.xp.take(backend.array(self.sigmas, noise), index)
