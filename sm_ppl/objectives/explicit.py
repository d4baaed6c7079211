"""Matching a known score."""

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.objectives.base import Frozen, Objective


class Explicit(Objective):
    """``|s(x) - target_score(x)|^2 / 2`` for a row.

    Parameters
    ----------
    target_score : callable
        Maps a batch of rows to their scores under the target, shaped like the rows.
    """

    def __init__(self, target_score: Function) -> None:
        if not callable(target_score):
            raise ScoreMatchingError("target_score must be a function that maps a batch of rows to their scores.")
        self.target_score = target_score

    def __repr__(self) -> str:
        return "Explicit(...)"

    def features(self, density: Frozen, x: Array, noise: Array) -> Array:
        return density.score(x)

    def loss(self, density: Frozen, x: Array, noise: Array) -> Array:
        backend, target = density.backend, density.call(self.target_score, x, "target_score")
        # On a curved support, only the part of the target that lies along it can be matched.
        along = backend.vjp(lambda u: density.support.chart(backend, x, u), backend.xp.zeros_like(x))[1](target)
        return self.outer(density, x, density.score(x) - along)
