"""Families of categories with pairwise interactions."""

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.densities.pairwise import Pairwise, places_of
from sm_ppl.families.base import Family, products, upper
from sm_ppl.supports import Integers, Spins


class Ising(Family):
    """``exp(field . x + sum_{i<j} J_ij x_i x_j)`` for x of zeros and ones.

    Parameters
    ----------
    field : array, shape (..., d)
    coupling : array, shape (..., d (d - 1) / 2)
        ``Ising.pack(J)``.
    spins : bool, optional
        Whether x holds -1 and 1 instead. The same rows then have a quarter of the couplings.
    """

    diagonal = False

    def __init__(self, field: Array, coupling: Array, *, spins: bool = False) -> None:
        size = self._size(field)
        parameters = {"field": (field, (size,)), "coupling": (coupling, (size * (size - 1) // 2,))}
        self._declare(lambda x: [x, products(x, False)], Spins() if spins else Integers(0, 1), size, **parameters)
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


class OrdinalMRF(Family):
    """``exp(sum_i thresholds[i, s_i] + sum_{i<j} J_ij s_i s_j)`` for ordered answers with scores s from 0 to k - 1.

    It is the ordinal Markov random field of Marsman, van den Bergh and Haslbeck (2025). Given the others, each item
    follows an adjacent-categories regression on their scores.

    Parameters
    ----------
    thresholds : array, shape (..., d, k - 1)
        For scores 1 to k - 1. That of score 0 is zero.
    coupling : array, shape (..., d (d - 1) / 2)
        ``OrdinalMRF.pack(J)``.
    lowest : int, optional
        The answer that has score 0, such as 1 for items that run from 1 to 6.
    """

    diagonal = False

    def __init__(self, thresholds: Array, coupling: Array, *, lowest: int = 0) -> None:
        size, last, xp = self._size(thresholds, -2), self._size(thresholds), self.backend.xp

        def indicators(x: Array) -> list[Array]:
            return [xp.astype(x == lowest + score, x.dtype) for score in range(1, last + 1)]

        def statistics(x: Array) -> list[Array]:
            return [xp.stack(indicators(x), axis=-1).reshape((*x.shape[:-1], -1)), products(x - lowest, False)]

        parameters = {"thresholds": (thresholds, (size, last)), "coupling": (coupling, (size * (size - 1) // 2,))}
        self._declare(statistics, Integers(lowest, lowest + last), size, **parameters)
        self._pairwise = Pairwise(indicators, lambda x: [x - lowest], 1.0, places_of(size, last, False))
