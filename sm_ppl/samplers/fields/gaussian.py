"""Fields whose log density is proved to be a quadratic, which a sparse factorization draws from exactly."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from sm_ppl.backends import Arrays
from sm_ppl.data.edges import Edges
from sm_ppl.samplers.fields.moves import Move
from sm_ppl.samplers.fields.target import FieldTarget
from sm_ppl.supports import Real

MAX_FACTORED = 300_000
"""The most nodes in one factorization, whose memory grows a little faster than they do."""

LONG_STEP = 4096
"""In standard deviations. Over so long a step a quadratic shows its curvature in full, however far off its mean is."""


def is_gaussian(target: FieldTarget) -> bool:
    if not target.graph or target.support != Real() or target.width > 1 or len(target.data) > MAX_FACTORED:
        return False
    return target.backend.has_degree(lambda x: target.log_density(target.run, x), target.backend.array(target.data), 2)


class Quadratic(NamedTuple):
    """The log density's slope at the data, and the entries of its precision: the diagonal, and then the edges'."""

    slope: np.ndarray
    entries: np.ndarray

    @classmethod
    def at(cls, target: FieldTarget, context: Arrays) -> list["Quadratic"]:
        """For each context."""
        x = np.broadcast_to(target.data, (len(next(iter(context.values()))), *target.data.shape))
        step = LONG_STEP * target.spread[0]
        (above, couplings), (below, _) = (target.tables(context, x, x + sign * step) for sign in (1, -1))
        return list(map(cls, (above - below) / (2 * step), -np.c_[above + below, couplings] / step**2))


def precision(graph: Edges, entries: np.ndarray) -> sparse.csc_array:
    nodes = np.arange(graph.size, dtype=np.int32)
    places = np.r_[nodes, graph.first, graph.second], np.r_[nodes, graph.second, graph.first]
    return sparse.csc_array((np.r_[entries, entries[graph.size :]], places), (graph.size,) * 2)


def factorize(matrix: sparse.csc_array, free: np.ndarray, positive: bool = True) -> Any:
    """L D L' of the `free` rows and columns, as SciPy's LU. None if they are singular, or not `positive` as asked."""
    if not np.isfinite(matrix.data).all():
        return None
    try:
        factor = splu(matrix[free][:, free], "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    except RuntimeError:
        return None
    return (
        factor if not positive or ((factor.U.diagonal() > 0).all() and (factor.perm_r == factor.perm_c).all()) else None
    )


class Exact(Move):
    """Independent draws (Rue, 2001). Chains with the same parameters share a factorization.

    Attributes
    ----------
    proper : ndarray
        Flags the chains whose precision is positive definite.
    """

    name, cost = "a sparse factorization", 60

    def place(self, context: Arrays) -> None:
        graph, self.free = self.target.graph, np.flatnonzero(~self.frozen[:, 0])
        assert graph is not None
        flat = np.concatenate([values.reshape(len(values), -1) for values in context.values()], 1)
        _, firsts, self.owners = np.unique(flat, axis=0, return_index=True, return_inverse=True)
        self.laws = []
        for each in Quadratic.at(self.target, {name: values[firsts] for name, values in context.items()}):
            factor = factorize(precision(graph, each.entries), self.free)
            root = (
                factor and sparse.csr_array(factor.L @ sparse.diags_array(np.sqrt(factor.U.diagonal())))[factor.perm_r]
            )
            self.laws.append((factor, root, each.slope[self.free, None]))
        self.proper = np.array([factor is not None for factor, *_ in self.laws])[self.owners]

    def run(self, positions: np.ndarray, sweeps: int, adapt: bool) -> np.ndarray:
        positions = np.repeat(self.target.data[None], len(positions), 0)
        for number, (factor, root, slope) in enumerate(self.laws):
            chains = np.flatnonzero(self.owners == number)
            noise = root @ self.rng.standard_normal((len(self.free), len(chains)))
            positions[chains[:, None], self.free, 0] += factor.solve(slope + noise).T
        return positions
