"""Families of categories with pairwise interactions."""

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.densities.pairwise import Pairwise, places_of
from sm_ppl.families.base import Family, products, upper
from sm_ppl.supports import Integers


class Ising(Family):
    """``exp(field . x + sum_{i<j} J_ij x_i x_j)`` for x of zeros and ones.

    Parameters
    ----------
    field : array, shape (..., d)
    coupling : array, shape (..., d (d - 1) / 2)
        ``Ising.pack(J)``.
    """

    diagonal = False

    def __init__(self, field: Array, coupling: Array) -> None:
        size = self._size(field)
        parameters = {"field": (field, (size,)), "coupling": (coupling, (size * (size - 1) // 2,))}
        self._declare(lambda x: [x, products(x, False)], Integers(0, 1), size, **parameters)
        self._pairwise = Pairwise(lambda x: [x], lambda x: [x], 1.0, places_of(size, 1, False))


class Potts(Family):
    """``exp(sum_i field[i, x_i] + sum_{i<j} J_ij [x_i = x_j])`` for categories x from 0 to k - 1.

    Parameters
    ----------
    field : array, shape (..., d, k - 1)
        For categories 1 to k - 1. That of category 0 is zero.
    coupling : array, shape (..., d (d - 1) / 2)
        ``Potts.pack(J)``.
    """

    diagonal = False

    def __init__(self, field: Array, coupling: Array) -> None:
        size, last, backend = self._size(field, -2), self._size(field), self.backend

        def statistics(x: Array) -> list[Array]:
            rows, columns = upper(size, False)
            levels = (x[..., None] == backend.array(np.arange(1.0, last + 1), x)).reshape((*x.shape[:-1], -1))
            return [backend.xp.astype(each, x.dtype) for each in (levels, x[..., rows] == x[..., columns])]

        parameters = {"field": (field, (size, last)), "coupling": (coupling, (size * (size - 1) // 2,))}
        self._declare(statistics, Integers(0, last), size, **parameters)

        def indicators(x: Array) -> list[Array]:
            return [backend.xp.astype(x == level, x.dtype) for level in range(last + 1)]

        self._pairwise = Pairwise(lambda x: indicators(x)[1:], indicators, 1.0, places_of(size, last, False))
