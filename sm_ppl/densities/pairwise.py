"""The structure of a pairwise family, whose work is that of its edges."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function


class Pairwise(NamedTuple):
    """The log density ``sum_j a_j . single(x_j) + weight * sum_{i<j} J_ij paired(x_i) . paired(x_j)``.

    Given the others, a column is an exponential family in its `basis`, with natural parameters `coefficients`.

    Attributes
    ----------
    single, paired : callable
        Each maps rows to a list of arrays of their shape, entry by entry.
    places : ndarray
        Of shape (singles + columns, columns): where each column's a and J lie among the natural parameters. Its
        pair with itself has the place after the last.
    """

    single: Function
    paired: Function
    weight: float
    places: np.ndarray

    @property
    def singles(self) -> int:
        return len(self.places) - self.places.shape[1]

    def basis(self, x: Array) -> list[Array]:
        return [*self.single(x), *self.paired(x)]

    def coefficients(self, xp: Any, natural: Array, x: Array) -> list[Array]:
        """Of the `basis`. `natural` is one vector, or has a row for each row of `x`."""
        local = xp.concat([natural, xp.zeros_like(natural[..., :1])], axis=-1)[..., self.places]
        couplings = self.weight * local[..., self.singles :, :]
        fields = [
            each @ couplings if natural.ndim == 1 else xp.sum(each[..., None] * couplings, axis=-2)
            for each in self.paired(x)
        ]
        return [*(local[..., index, :] for index in range(self.singles)), *fields]

    def conditionals(self, coefficients: Any, values: Array) -> Array:
        """The log density of each entry of `values`, given the other columns that `coefficients` are from."""
        return sum(a * each for a, each in zip(coefficients, self.basis(values), strict=True))

    def log_density(self, xp: Any, natural: Array, x: Array) -> Array:
        found = self.coefficients(xp, natural, x)
        # Each edge is in the conditionals of both its ends.
        halved = [*found[: self.singles], *(each / 2 for each in found[self.singles :])]
        return xp.sum(self.conditionals(halved, x), axis=-1)


@cache
def places_of(columns: int, singles: int, diagonal: bool) -> np.ndarray:
    """For `singles` parameters of each column in turn, and then an upper triangle, whose diagonal is a further one."""
    first, upper = columns * singles, np.triu_indices(columns, int(not diagonal))
    pairs = np.zeros((columns, columns), int)
    pairs[upper] = pairs[upper[::-1]] = first + np.arange(len(upper[0]))
    own = [*np.arange(first).reshape(columns, singles).T, *[np.diag(pairs).copy()] * diagonal]
    np.fill_diagonal(pairs, first + len(upper[0]))
    return np.vstack([*own, pairs])
