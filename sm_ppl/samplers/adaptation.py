"""Preconditioners, from draws and their scores."""

import numpy as np

MAX_DENSE_WIDTH = 200
MAX_DENSE_ENTRIES = 10_000_000


def identity(rows: int, width: int) -> np.ndarray:
    dense = 1 < width <= MAX_DENSE_WIDTH and rows * width**2 <= MAX_DENSE_ENTRIES
    return np.tile(np.eye(width), (rows, 1, 1)) if dense else np.ones((rows, width))


def adapt_root(root: np.ndarray, positions: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Improve `root` from a window of shape (steps, chains, rows, width).

    The preconditioner is the geometric mean of the draws' covariance and the inverse covariance of their
    scores. For a Gaussian that is the target's covariance even if the chains have hardly moved.
    """
    x, s = (values - values.mean(0) for values in (positions, scores))
    if root.ndim == 2:
        with np.errstate(all="ignore"):
            new = ((x * x).sum((0, 1)) / (s * s).sum((0, 1))) ** 0.25
        return np.where(np.isfinite(new) & (new > 0), new, root)
    x, s = (values.reshape(-1, *values.shape[2:]).swapaxes(0, 1) for values in (x, s))
    x, s = x @ np.linalg.inv(root).mT, s @ root
    scale = adapt_root(np.ones(root.shape[:2]), *(values.swapaxes(0, 1)[:, None] for values in (x, s)))
    a, b = _covariance(x / scale[:, None]), _covariance(s * scale[:, None])
    usable = np.isfinite(a + b).all((1, 2)) & (np.einsum("rii->ri", a * b) > 0).all(1)
    a, b = (np.where(usable[:, None, None], matrix, np.eye(root.shape[-1])) for matrix in (a, b))
    half, inverse_half = _power(b, 0.5), _power(b, -0.5)
    return (root * scale[:, None]) @ inverse_half @ _power(half @ a @ half, 0.25)


def _covariance(x: np.ndarray) -> np.ndarray:
    """Shrunk towards its diagonal, more so from few draws."""
    count, width = x.shape[1:]
    matrix = x.mT @ x / count
    return matrix * (1 + np.eye(width) * (width / count) ** 2)


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    values = np.maximum(values, 1e-14 * values[:, -1:])
    return (vectors * values[:, None] ** exponent) @ vectors.mT
