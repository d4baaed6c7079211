"""The covariance of the summed gradient, in coordinates where the Gauss-Newton matrix is the identity."""

from typing import NamedTuple

import numpy as np
from scipy import special

from sm_ppl.errors import Uncalibrated
from sm_ppl.estimation.total import Loss

_PLENTY = 25
"""Rows for each parameter past which their leverage is negligible, unless some direction rests on a few."""


class Meat(NamedTuple):
    """`freedom` is the fewest degrees of freedom behind the variance of any direction."""

    matrix: np.ndarray
    method: str
    freedom: float


def find_meat(loss: Loss, anchor: np.ndarray, root: np.ndarray, centre: np.ndarray, method: str) -> Meat:
    gradients = loss.unit_gradients(anchor, root @ centre + 0.0) @ root
    count, rank = gradients.shape
    method, automatic = "sandwich" if method == "auto" else method, method == "auto"
    few = Uncalibrated(
        f"{loss.label}: too few rows or clusters, {count}, to judge the error of {rank} parameters. Use more "
        "rows, or hold some parameters with params=."
    )
    if count < 3 or (count <= rank + 1 and (loss.clustered or (method == "sandwich" and not automatic))):
        raise few
    values, vectors = np.linalg.eigh(gradients.T @ gradients)
    if (
        count >= _PLENTY * rank
        and values[0] > 1e-14 * values[-1]
        and (np.square(gradients @ vectors) @ (1 / values)).max() < 0.25
    ):
        return Meat(gradients.T @ gradients * count / (count - rank), method, count / rank)

    # Fitting shrinks a unit's gradient by its leverage, as it shrinks a residual.
    lengths = np.linalg.norm(gradients, axis=1, keepdims=True)
    leverage = loss.leverage(anchor, gradients / np.maximum(lengths, 1e-150) @ root.T)
    if leverage.mean() > 0.6 or not values[-1] > 0:
        raise few
    gradients = gradients / np.sqrt(1 - np.minimum(leverage, 0.99))[:, None]
    matrix = gradients.T @ gradients
    values, vectors = np.linalg.eigh(matrix)
    shares = np.square(gradients @ vectors)
    freedom = np.maximum(shares.sum(0) / np.maximum(leverage @ shares, 1e-300) - 1, 0)
    freedom = np.minimum(freedom, count - 1) * (values > 1e-14 * values[-1])
    if not automatic:
        return Meat(matrix, method, freedom.min())
    if count <= 4 * rank and not loss.clustered:
        typical = np.median(freedom[freedom > 0])
        matrix = _towards_identity(gradients) * (1 + 2 / max(typical, 2))
        return Meat(matrix, "shrunk sandwich", freedom.min())
    return Meat(vectors * _moderate(values, freedom) @ vectors.T, "shrunk sandwich", freedom.min())


def _towards_identity(gradients: np.ndarray) -> np.ndarray:
    """Ledoit and Wolf's shrinkage, for a matrix whose eigenvectors are mostly noise."""
    matrix = gradients.T @ gradients
    target = np.eye(len(matrix)) * np.trace(matrix) / len(matrix)
    noise = np.square(np.square(gradients).sum(1)).sum() - np.square(matrix).sum() / len(gradients)
    return matrix + np.clip(noise / max(np.square(matrix - target).sum(), 1e-300), 0, 1) * (target - matrix)


def _moderate(values: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """The posterior means of variances whose logs share a normal prior of unknown centre and width.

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
    mean, variance = (
        weights @ (logs + pooled * (centre - logs)),
        weights @ (pooled * prior + pooled**2 / total),
    )
    moderated = np.exp(mean + np.minimum(variance, 4) / 2)
    return moderated * max(1.0, values.sum() / moderated.sum())
