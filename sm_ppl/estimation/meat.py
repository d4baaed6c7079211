"""The covariance of the summed gradient, in coordinates where the Gauss-Newton matrix is the identity."""

from typing import NamedTuple

import numpy as np
from scipy import special

from sm_ppl.backends import Function

FEW_ROWS = 4
"""Rows for a parameter at or below which the gradients say little of their own covariance."""

_PLENTY = 25
"""Rows for each parameter past which their leverage is negligible, unless some direction rests on a few."""

_MAX_INFLUENCE = 0.25
"""The largest share of any direction's variance that one unit may hold without a correction."""

_MAX_MEAN_LEVERAGE = 0.6
"""Past this the fit has used up most of what the gradients say of their own spread."""

_MAX_LEVERAGE = 0.99
"""Bounds the correction of a unit that is fitted exactly."""

_RANK_TOLERANCE = 1e-14


class Meat(NamedTuple):
    matrix: np.ndarray
    method: str


def find_meat(fold: Function, method: str, clustered: bool) -> Meat | None:
    """MacKinnon and White's HC1 where units are plenty, and otherwise their HC2, shrunk if `method` is "auto".

    Parameters
    ----------
    fold : callable
        Adds up ``function(copies, gradients, leverages)`` over the independent units, as `Data.fold` does.
        `leverages` is called only where they are needed.

    Returns
    -------
    Meat or None
        None if there are too few units.
    """
    method, automatic = "sandwich" if method == "auto" else method, method == "auto"
    count, matrix, lengths = fold(lambda w, g, _: (w.sum(), _scatter(w, g), [np.vecdot(g, g).max()]))
    rank = len(matrix)
    if count < 3 or (count <= rank + 1 and (clustered or (method == "sandwich" and not automatic))):
        return None
    values, vectors = np.linalg.eigh(matrix)

    def influence(copies: np.ndarray, gradients: np.ndarray, _: Function) -> tuple[list[float]]:
        return ([(np.square(gradients @ vectors) @ (1 / values)).max()],)

    plenty = count >= _PLENTY * rank and values[0] > _RANK_TOLERANCE * values[-1]
    # The first test is a bound, which saves long data a pass.
    if plenty and (max(lengths) < _MAX_INFLUENCE * values[0] or max(fold(influence)[0]) < _MAX_INFLUENCE):
        return Meat(matrix * count / (count - rank), method)
    if not values[-1] > 0:
        return None

    def inflated(gradients: np.ndarray, leverages: Function) -> np.ndarray:
        """Fitting shrinks a unit's gradient by its leverage, as it shrinks a residual."""
        return gradients / np.sqrt(1 - np.minimum(leverages(), _MAX_LEVERAGE))[:, None]

    def moments(copies: np.ndarray, gradients: np.ndarray, leverages: Function) -> tuple[np.ndarray, ...]:
        g = inflated(gradients, leverages)
        return copies @ leverages(), _scatter(copies, g), copies @ np.vecdot(g, g) ** 2

    def leverage_by_direction(copies: np.ndarray, gradients: np.ndarray, leverages: Function) -> tuple[np.ndarray]:
        return ((copies * leverages()) @ np.square(inflated(gradients, leverages) @ vectors),)

    leverage, matrix, fourth = fold(moments)
    if leverage > _MAX_MEAN_LEVERAGE * count:
        return None
    values, vectors = np.linalg.eigh(matrix)
    freedom = np.maximum(values / np.maximum(fold(leverage_by_direction)[0], 1e-300) - 1, 0)
    freedom = np.minimum(freedom, count - 1) * (values > _RANK_TOLERANCE * values[-1])
    if not automatic:
        return Meat(matrix, method)
    if count <= FEW_ROWS * rank and not clustered:
        student = 1 + 2 / max(np.median(freedom[freedom > 0]), 2)
        return Meat(_ledoit_wolf(matrix, fourth, count) * student, "shrunk sandwich")
    return Meat(vectors * _moderate(values, freedom) @ vectors.T, "shrunk sandwich")


def _scatter(copies: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """A matrix times its own transpose takes half the work of any other product."""
    scaled = gradients if (copies == 1).all() else np.sqrt(copies)[:, None] * gradients
    return scaled.T @ scaled


def _ledoit_wolf(matrix: np.ndarray, fourth: float, count: float) -> np.ndarray:
    """Shrink a matrix whose eigenvectors are mostly noise. `fourth` sums the gradients' fourth powers."""
    target = np.eye(len(matrix)) * np.trace(matrix) / len(matrix)
    noise = fourth - np.square(matrix).sum() / count
    return matrix + np.clip(noise / max(np.square(matrix - target).sum(), 1e-300), 0, 1) * (target - matrix)


def _moderate(values: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """The posterior means of variances whose logs share a normal prior of unknown centre and width, after Smyth (2004).

    Comparable variances are pooled, as by one temperature, and very different ones are left alone. The mean,
    unlike the estimate, is as wide as Student's t would make it.
    """
    known = freedom > 0.5
    half = np.where(known, freedom, 1.0) / 2
    logs = np.log(np.where(known, values, 1.0)) - special.digamma(half) + np.log(half)
    noise = np.where(known, special.polygamma(1, half), 1e12)
    prior = np.square(np.geomspace(0.1, 10, 30))[:, None]
    precision = 1 / (prior + noise)
    total = precision.sum(1, keepdims=True)
    centre = (precision * logs).sum(1, keepdims=True) / total
    evidence = (np.log(precision) - precision * (logs - centre) ** 2).sum(1) - np.log(total[:, 0])
    # A half-Cauchy prior on the width.
    weights = special.softmax((evidence + np.log(prior[:, 0])) / 2 - np.log1p(prior[:, 0]))
    pooled = noise * precision
    mean = weights @ (logs + pooled * (centre - logs))
    variance = weights @ (pooled * prior + pooled**2 / total)
    moderated = np.exp(mean + np.minimum(variance, 4) / 2)
    return moderated * max(1.0, values.sum() / moderated.sum())
