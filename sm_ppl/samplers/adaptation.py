"""Preconditioners. Each is held as a square root for each row: a matrix, or a vector if it is diagonal."""

from typing import Any

import numpy as np

from sm_ppl.backends import Array

MAX_DENSE_WIDTH = 200  # Beyond it a window has too few draws for a full matrix.
MAX_DENSE_ENTRIES = 10_000_000


def identity(rows: int, width: int) -> np.ndarray:
    dense = 1 < width <= MAX_DENSE_WIDTH and rows * width**2 <= MAX_DENSE_ENTRIES
    return np.tile(np.eye(width), (rows, 1, 1)) if dense else np.ones((rows, width))


def inverse(root: np.ndarray) -> np.ndarray:
    return 1 / root if root.ndim == 2 else np.linalg.inv(root)


def multiply(xp: Any, root: Array, vector: Array, transpose: bool = False) -> Array:
    if root.ndim == 2:
        return root * vector
    if root.shape[0] == 1:
        return vector @ (root[0] if transpose else root[0].T)
    return xp.einsum("rji,crj->cri" if transpose else "rij,crj->cri", root, vector)


@np.errstate(all="ignore")  # A row whose chains are stuck or overflow keeps its root.
def adapt_root(root: np.ndarray, positions: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Improve `root` from a window of shape (steps, chains, rows, width).

    As in nutpie, the preconditioner is the geometric mean of the draws' covariance and the inverse covariance of
    their scores. For a Gaussian that is the target's covariance even if the chains have hardly moved.
    """
    x, s = ((each - each.mean(0)).reshape(-1, *each.shape[2:]).swapaxes(0, 1) for each in (positions, scores))
    if root.ndim == 2:
        return _scales(x, s, root)
    x, s = x @ inverse(root).mT, s @ root
    scale = _scales(x, s, 1.0)[:, None]
    of_draws, of_scores = _covariance(x / scale), _covariance(s * scale)
    usable = np.isfinite(of_draws + of_scores).all((1, 2)) & (np.einsum("rii->ri", of_draws * of_scores) > 0).all(1)
    of_draws[~usable] = of_scores[~usable] = np.eye(root.shape[-1])
    half = _power(of_scores, 0.5)
    return (root * scale) @ _power(of_scores, -0.5) @ _power(half @ of_draws @ half, 0.25)


def _scales(x: np.ndarray, scores: np.ndarray, default: Any) -> np.ndarray:
    scales = ((x * x).sum(1) / (scores * scores).sum(1)) ** 0.25
    return np.where(np.isfinite(scales) & (scales > 0), scales, default)


def _covariance(x: np.ndarray) -> np.ndarray:
    """Shrunk towards its diagonal, more so from few draws."""
    count, width = x.shape[1:]
    return x.mT @ x / count * (1 + np.eye(width) * (width / count) ** 2)


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    values = np.maximum(values, 1e-14 * values[:, -1:])
    return (vectors * values[:, None] ** exponent) @ vectors.mT
