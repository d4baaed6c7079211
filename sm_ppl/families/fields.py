"""Ready-made Markov fields."""

from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.densities.field import MarkovFieldBase
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports import Integers


class Autologistic(MarkovFieldBase):
    """``exp(sum_i logits_i x_i + sum_(i, j) coupling_ij (x_i - m_i) (x_j - m_j))`` for x of zeros and ones.

    Parameters
    ----------
    graph
        As for `MarkovField`.
    logits : float or array, shape (..., size)
    coupling : float or array, shape (..., edges)
    centred : bool, optional
        By default m is zero, as in Besag (1974). With True it is ``sigmoid(logits)``, as in Caragea and Kaiser (2009),
        so that the logits stay near those of each node's marginal probability.
    size : int, optional
        As for `MarkovField`. The default is that of `logits`, if they have one for each node.
    """

    def __init__(
        self, graph: Any, logits: Array, coupling: Array, *, centred: bool = False, size: int | None = None
    ) -> None:
        backend, xp = self.backend, self.backend.xp
        logits, coupling = (backend.floating(backend.array(each)) for each in (logits, coupling))

        def edge(a: Array, b: Array) -> Array:
            if not centred:
                return coupling * a * b
            means = xp.broadcast_to((1 + xp.tanh(logits / 2)) / 2, (*logits.shape[:-1], self.graph.size))
            first, second = (backend.take(means, ends, -1) for ends in (self.graph.first, self.graph.second))
            return coupling * (a - first) * (b - second)

        size = size or _length(logits.shape[-1:])
        super().__init__(graph, node=lambda x: logits * x, edge=edge, size=size, support=Integers(0, 1))


class PottsField(MarkovFieldBase):
    """``exp(sum_i logits[i, x_i] + sum_(i, j) coupling_ij [x_i = x_j])`` for categories x from 0 to k - 1.

    Parameters
    ----------
    graph
        As for `MarkovField`.
    logits : array, shape (k - 1,) or (..., size, k - 1)
        For categories 1 to k - 1. That of category 0 is zero.
    coupling : float or array, shape (..., edges)
    size : int, optional
        As for `Autologistic`.
    """

    def __init__(self, graph: Any, logits: Array, coupling: Array, *, size: int | None = None) -> None:
        backend, xp = self.backend, self.backend.xp
        logits, coupling = (backend.floating(backend.array(each)) for each in (logits, coupling))
        if not logits.ndim:
            raise ScoreMatchingError("PottsField needs logits with a last axis, for each category but the first.")
        levels = np.arange(1.0, logits.shape[-1] + 1)
        super().__init__(
            graph,
            node=lambda x: xp.sum(logits * (x[..., None] == backend.array(levels, x)), axis=-1),
            edge=lambda a, b: coupling * (a == b),
            size=size or _length(logits.shape[-2:-1]),
            support=Integers(0, len(levels)),
        )


def _length(axis: tuple[int, ...]) -> int | None:
    """That of an axis which is there, and is not just to broadcast."""
    return axis[0] if axis and axis[0] > 1 else None
