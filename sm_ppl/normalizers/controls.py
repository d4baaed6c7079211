"""Stein's identity as control variates for importance weights (Mira, Solgi and Imparato, 2013).

The score gives functions whose means are zero whatever Z is. Weights that are calibrated to say so have a Gaussian's
first two moments exactly, and those of a density near one with far less noise.
"""

import numpy as np
from scipy.special import softmax

from sm_ppl.normalizers.rules import GROUPS

_DRAWS_PER_CONTROL = 8
"""In each group. With fewer, the noise in the regression's coefficients takes back what it gains."""

_MOST_TILT = 4.0
"""The largest factor on a weight, up or down. A linear calibration alone could make one negative."""

_MOST_SURPRISE = 5
"""In standard deviations of a chi-square, how far from zero the controls' plain means may be."""


def least_draws(width: int) -> int:
    """For points with so many coordinates."""
    return GROUPS * _DRAWS_PER_CONTROL * width * (width + 3) // 2


def calibrate(z: np.ndarray, scores: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Log factors on the weights of all the draws, and those that each group would have had alone.

    This is the regression estimator of Deville and Särndal (1992). None where the draws contradict the identity.
    """
    weights = softmax(log_weights).reshape(GROUPS, -1)
    held = weights > 1e-30
    z, scores = (np.where(held[..., None], each.reshape(*held.shape, -1), 0) for each in (z, scores))
    if not (held.any(1).all() and np.isfinite(scores).all()):
        return None
    moments = np.array([_moments(*group) for group in zip(z, scores, weights, strict=True)])
    whole, own = _slopes(moments.sum(0)), list(map(_slopes, moments))
    # The intercept is one plus the squared Mahalanobis length of the means.
    surprise, size = (whole[0] - 1) / np.square(weights).sum(), len(whole) - 1
    if not surprise < size + _MOST_SURPRISE * np.sqrt(2 * size):
        return None
    factors = np.concatenate([_controls(z[g], scores[g]) @ np.c_[whole, own[g]] for g in range(GROUPS)])
    tilts = np.log(np.clip(factors, 1 / _MOST_TILT, _MOST_TILT))
    return tilts[:, 0], tilts[:, 1]


def _controls(z: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A one, and then Stein's operator on each monomial of degree one or two."""
    i, j = np.triu_indices(z.shape[1])
    return np.c_[np.ones(len(z)), scores, z[:, i] * scores[:, j] + z[:, j] * scores[:, i] + 2 * (i == j)]


def _moments(z: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    scaled = _controls(z, scores) * np.sqrt(weights)[:, None]
    return scaled.T @ scaled


def _slopes(moments: np.ndarray) -> np.ndarray:
    """Of the factor on a weight, in the controls. It keeps the total weight, and takes their means to zero."""
    scale = np.sqrt(np.diag(moments)) + 1e-150
    return np.linalg.pinv(moments / scale / scale[:, None], 1e-10, hermitian=True)[0] * scale[0] / scale
