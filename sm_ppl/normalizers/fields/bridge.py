"""log Z from the draws of chains at many points, pooled by reverse logistic regression (Geyer, 1994)."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from sm_ppl.backends import Array, Backend
from sm_ppl.backends.linalg import Spectrum

MAX_DIRECTIONS = 4
"""In more, the chains' draws no longer overlap."""

_MAX_DRAWS = 6000
_ITERATIONS = 100


class Bridge(NamedTuple):
    """``log sum exp(statistics @ (z @ tilt) + log_weights)``.

    A polynomial cannot follow the sharp bend where another phase takes over. This sum does, in a few directions.
    """

    tilt: Array
    statistics: Array
    log_weights: Array

    @classmethod
    def fitted(cls, z: np.ndarray, scores: np.ndarray, directions: np.ndarray) -> "Bridge":
        """`scores` has the shape (records, points, coordinates), and `directions` has orthonormal columns."""
        scores = scores[:: -(-scores[..., 0].size // _MAX_DRAWS)]
        centred = (scores - scores.mean(0)).reshape(-1, z.shape[1]) / np.sqrt(scores[..., 0].size)
        # A step in any direction moves the statistics' means as this step along `directions` does.
        across = centred.T @ centred @ directions
        root = Spectrum.of(directions.T @ across).inverse_root
        tilt, statistics = across @ root @ root.T, scores.reshape(-1, z.shape[1]) @ directions
        table, means = statistics @ (z @ tilt).T, scores.mean(0) @ directions
        start = ((means + np.median(means, axis=0)) / 2 * (z @ tilt)).sum(1)
        return cls(tilt, statistics, -logsumexp(table - _log_normalizers(table, start), 1))

    def __call__(self, backend: Backend, z: Array) -> Array:
        return backend.logsumexp(self.statistics @ (z @ self.tilt) + self.log_weights)

    def at(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its value and its gradient at each row."""
        table = z @ self.tilt @ self.statistics.T + self.log_weights
        return logsumexp(table, 1), softmax(table, 1) @ self.statistics @ self.tilt.T


def _log_normalizers(table: np.ndarray, found: np.ndarray) -> np.ndarray:
    """At each point, from the log density of every draw at each. Newton's steps minimize a convex function."""
    each, damping = len(table) / len(found), 1e-3

    def value(guess: np.ndarray) -> float:
        return float(logsumexp(table - guess, 1).sum() + each * guess.sum())

    now = value(found)
    for _ in range(_ITERATIONS):
        shares = softmax(table - found, 1)
        gradient, hessian = each - shares.sum(0), np.diag(shares.sum(0)) - shares.T @ shares
        if np.abs(gradient).max() < 1e-3:
            break
        while damping < 1e9:
            new = found - np.linalg.solve(hessian + damping * np.eye(len(found)), gradient)
            if (then := value(new)) < now:
                found, now, damping = new, then, max(damping / 10, 1e-8)
                break
            damping *= 10
    return found
