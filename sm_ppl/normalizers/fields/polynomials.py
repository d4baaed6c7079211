"""A polynomial, fitted to noisy observations of its gradient."""

from itertools import combinations_with_replacement
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from sm_ppl.backends import Array

_DEGREES = {1: 6, 2: 5, 3: 4, 4: 4, 5: 3, 6: 3, 7: 3, 8: 3, 9: 3}
"""By the number of coordinates. More of them get a quadratic, and each its own third and fourth power."""

_SATURATION = 4.0
"""Powers above the second level off around here, so that they cannot run away beyond the points."""

_DECAY = 0.25
"""The prior scale of those powers' coefficients falls by this for each degree, from the size of the gradients."""


def monomials(size: int, quadratic: bool = False) -> np.ndarray:
    """For each term its factors, as places in `_inputs`."""
    degree = 2 if quadratic else _DEGREES.get(size, 2)
    terms = [term for k in range(1, degree + 1) for term in combinations_with_replacement(range(size), k)]
    terms += [] if quadratic or degree > 2 else [(i,) * k for i in range(size) for k in (3, 4)]
    width = max(map(len, terms))
    return np.array([[1 + i + size * (len(term) > 2) for i in term] + [0] * (width - len(term)) for term in terms])


def _inputs(xp: Any, z: Array) -> Array:
    return xp.concat([xp.ones_like(z[..., :1]), z, _SATURATION * xp.tanh(z / _SATURATION)], axis=-1)


class Polynomial(NamedTuple):
    terms: np.ndarray
    coefficients: Array

    @classmethod
    def fitted(
        cls, terms: np.ndarray, z: np.ndarray, gradients: np.ndarray, variances: np.ndarray
    ) -> tuple["Polynomial", np.ndarray]:
        """By weighted least squares. It also gives the residuals."""
        (count, size), inputs = z.shape, _inputs(np, z)
        slopes = np.c_[0 * z[:, :1], np.ones_like(z), 1 - (inputs[:, 1 + size :] / _SATURATION) ** 2]
        design = sparse.csr_array((z.size, len(terms)))
        for place, factor in enumerate(terms.T):
            used = np.flatnonzero(factor)
            entries = slopes[:, factor[used]] * inputs[:, np.delete(terms[used], place, 1)].prod(-1)
            rows = size * np.arange(count)[:, None] + (factor[used] - 1) % size
            design += sparse.csr_array((entries.ravel(), (rows.ravel(), np.tile(used, count))), design.shape)
        weighted = design.T * (1 / variances.ravel())
        normal = (weighted @ design).toarray()
        degrees, typical = (terms > 0).sum(1), max(float(np.median(np.abs(gradients))), 1.0)
        normal[np.diag_indices(len(terms))] += (
            (degrees > 2) / (typical * _DECAY ** (degrees - 2.0)) ** 2 + 1e-10 * np.diag(normal) + 1e-30
        )
        coefficients = linalg.cho_solve(linalg.cho_factor(normal), weighted @ gradients.ravel())
        return cls(terms, coefficients), gradients - (design @ coefficients).reshape(z.shape)

    @property
    def curvature(self) -> float:
        """A bound on how fast its terms of degree two can grow."""
        return float(np.linalg.norm(self.coefficients[(self.terms > 0).sum(1) == 2]))

    def __call__(self, xp: Any, z: Array) -> Array:
        inputs = _inputs(xp, z)
        return prod(inputs[np.ascontiguousarray(factor)] for factor in self.terms.T) @ self.coefficients
