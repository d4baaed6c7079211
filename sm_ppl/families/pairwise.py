"""Families with pairwise interactions on the real line, on boxes and on the simplex."""

from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.densities.pairwise import Pairwise, places_of
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.families.base import Family, quadratic_form
from sm_ppl.supports import Box, Simplex


def power_statistics(xp: Any, x: Array, a: float, b: float) -> tuple[Array, Array]:
    """The statistic of each coordinate alone, and the one whose quadratic form is the interaction."""
    single = x if b == 1 else xp.log(x) if b == 0 else x**b / b
    return single, (x if a == 1 else x**a) / (2 * a) ** 0.5


class PairwisePower(Family):
    """``exp(linear . x^b / b - (x^a)' K x^a / (2 a))``, as in Yu, Drton and Shojaie (2019).

    ``a = b = 1`` is a Gaussian graph, ``a = b = 0.5`` a square-root graph, and ``a = 0.5, b = 0`` a gamma
    graph, in which ``x^b / b`` stands for ``log x``.

    Parameters
    ----------
    linear : array, shape (..., d)
    interaction : array, shape (..., d (d + 1) / 2)
        ``PairwisePower.pack(K)``.
    a, b : float, optional
    support : constraint, optional
        The default is the real line for a Gaussian graph, and otherwise the positive numbers.
    """

    def __init__(
        self, linear: Array, interaction: Array, a: float = 1.0, b: float = 1.0, *, support: Any = None
    ) -> None:
        if not a > 0 or b == 2 * a:
            raise ScoreMatchingError(f"PairwisePower needs a > 0 and b != 2 a to be identified, but got a={a}, b={b}.")

        def statistics(x: Array) -> list[Array]:
            single, paired = power_statistics(self.backend.xp, x, a, b)
            return [single, -quadratic_form(self.backend, paired)]

        size = self._size(linear)
        parameters = {"linear": (linear, (size,)), "interaction": (interaction, (size * (size + 1) // 2,))}
        self._declare(statistics, Box(0.0) if support is None and (a, b) != (1, 1) else support, size, **parameters)

        def single(x: Array) -> list[Array]:
            own, paired = power_statistics(self.backend.xp, x, a, b)
            return [own, -paired * paired]

        self._pairwise = Pairwise(
            single, lambda x: [power_statistics(self.backend.xp, x, a, b)[1]], -2.0, places_of(size, 1, True)
        )


class TruncatedMultivariateNormal(PairwisePower):
    """A Gaussian that is seen only inside a support.

    Parameters
    ----------
    loc : array, shape (..., d)
        The mean before truncation.
    precision : array, shape (..., d, d)
        The inverse covariance before truncation. Give it a positive definite constraint or prior.
    support : constraint, optional
        A half-line, an interval, a list of them or a `region`. The default is the positive numbers.
    """

    def __init__(self, loc: Array, precision: Array, *, support: Any = None) -> None:
        loc, precision = self._array(loc), self._array(precision)
        if np.shape(precision)[-2:] != (self._size(loc),) * 2:
            raise ScoreMatchingError(f"precision has shape {tuple(precision.shape)}, but must be a square matrix.")
        precision = (precision + precision.mT) / 2
        linear = self.backend.xp.sum(precision * loc[..., None, :], axis=-1)
        super().__init__(linear, self.pack(precision), support=Box(0.0) if support is None else support)


class PolynomialInteraction(Family):
    """``exp(u' A u + linear . u) * prod(x ** power)`` on the simplex, as in Scealy and Wood (2023).

    Here u is x without its last part. The data may hold exact zeros.

    Parameters
    ----------
    power : array, shape (..., d)
        Each above -1.
    linear : array, shape (..., d - 1)
    quadratic : array, shape (..., d (d - 1) / 2)
        ``PolynomialInteraction.pack(A)``.
    """

    def __init__(self, power: Array, linear: Array, quadratic: Array) -> None:
        def statistics(x: Array) -> list[Array]:
            return [self.backend.xp.log(x), x[..., :-1], quadratic_form(self.backend, x[..., :-1])]

        size = self._size(power)
        shapes = {"linear": (linear, (size - 1,)), "quadratic": (quadratic, (size * (size - 1) // 2,))}
        self._declare(statistics, Simplex(), size, power=(power, (size,)), **shapes)
