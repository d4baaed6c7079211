"""Weights h of the generalized score matching objective."""

from typing import Literal, TypeAlias

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.objectives.base import Density, Objective

Weight: TypeAlias = Literal["auto"] | Function | None


def column_scales(x: np.ndarray) -> np.ndarray:
    """The mean distance from the median, in units that give a Gaussian its standard deviation."""
    return np.sqrt(np.pi / 2) * np.abs(x - np.median(x, axis=0)).mean(0)


class Weighted(Objective):
    """The loss ``sum_j h_j (d_j s_j + s_j^2 / 2) + (d_j h_j) s_j``, up to how the trace is found."""

    def __init__(self, weight: Weight) -> None:
        if not (weight is None or callable(weight) or (isinstance(weight, str) and weight == "auto")):
            raise ScoreMatchingError(
                f"weight={weight!r} is not valid: pass 'auto', None or a function of the data."
            )
        self.weight = weight

    @property
    def uses_scale(self) -> bool:
        return isinstance(self.weight, str)

    def trace(self, density: Density, pull: Function, h: Array, noise: Array) -> Array:
        """``sum_j h_j d_j s_j``, where `pull` multiplies by the score's Jacobian."""
        raise NotImplementedError

    def weights(self, density: Density, x: Array) -> Array:
        xp = density.backend.xp
        if callable(self.weight):
            return density.call(self.weight, x, "weight")
        return xp.ones_like(x) if self.weight is None else density.block.support.weight(xp, x, density.scale)

    def features(self, density: Density, x: Array, noise: Array) -> Array:
        return density.backend.xp.sqrt(self.weights(density, x)) * density.score(x)

    def loss(self, density: Density, x: Array, noise: Array) -> Array:
        backend, xp = density.backend, density.backend.xp
        score, pull = backend.vjp(density.score, x)
        h, pull_weight = backend.vjp(lambda y: self.weights(density, y), x)
        slope = diagonal(density, pull_weight, x) if callable(self.weight) else 0.0
        return self.trace(density, pull, h, noise) + xp.sum((h * score / 2 + slope) * score, axis=-1)


def diagonal(density: Density, pull: Function, like: Array) -> Array:
    """The diagonal of each row's Jacobian. Rows are independent, so one pass serves a whole column."""
    backend, xp = density.backend, density.backend.xp
    if like.shape[-1] == 1:
        return pull(xp.ones_like(like))
    basis = backend.array(np.eye(like.shape[-1]), like)
    return backend.vmap(lambda unit: pull(xp.broadcast_to(unit, like.shape)) @ unit)(basis).T
