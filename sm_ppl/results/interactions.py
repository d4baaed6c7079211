"""A fitted graph's matrix, as its family's users read it."""

import numpy as np
from scipy import sparse

from sm_ppl.estimation.graphs.discrete import Discrete
from sm_ppl.estimation.graphs.families import KINDS
from sm_ppl.estimation.graphs.gaps import Rows
from sm_ppl.estimation.graphs.lasso import Solution


class Interactions:
    """Tables with an entry for each pair of columns.

    Attributes
    ----------
    signed : ndarray
        Flags the columns that have one statistic. A pair with any other has the norm of its couplings.
    scale : ndarray
        The standard deviation of each such statistic, in the data's units.
    """

    def __init__(self, family: str, rows: Rows) -> None:
        self.family, self.nodes, self.blocks = family, rows.nodes, rows.nodes.blocks
        self.signed, self._units = self.blocks.sizes == 1, sparse.block_diag(self.nodes.units, "csr")
        self._is_precision = family in KINDS and KINDS[family].powers is not None
        by_node = np.split(self.nodes.statistics(rows.x), self.blocks.starts[1:], 1)
        self._covariances = [np.atleast_2d(np.cov(each.T, ddof=0)) for each in by_node]
        spreads = np.sqrt([each[0, 0] for each in self._covariances]) / self._units.diagonal()[self.blocks.starts]
        self.scale = np.where(self.signed & (family != "ising"), spreads, 1)

    def in_units(self, found: Solution) -> np.ndarray:
        matrix, group = found.matrix, self.nodes.groups[0]
        if self._is_precision:
            matrix = 0 - matrix - np.diag(found.loss.parts[0].own(matrix)[:, -1])
        elif self.family == "ising" and isinstance(group, Discrete):
            matrix = matrix + np.diag(found.loss.parts[0].own(matrix) @ [-1, 1] - group.means[:, 0] @ matrix)
        return self._by_pair(self._units @ (self._units @ matrix).T)

    def strengths(self, found: Solution) -> np.ndarray:
        """The couplings of standardized columns. A continuous one's sd is that given the others, as in a Gaussian."""
        if self.family in ("ising", "torus"):
            return self.in_units(found)
        covariances, group = list(self._covariances), self.nodes.groups[0]
        if not group.is_discrete:
            part, matrix = found.loss.split(found.matrix)[0]
            for node, precision in zip(group.nodes, np.abs(part.own(matrix)[:, -1]), strict=True):
                covariances[node] = np.array([[1 / precision]])
        roots = sparse.block_diag([np.linalg.cholesky(each).T for each in covariances], "csr")
        return self._by_pair(roots @ (roots @ found.matrix).T)

    def _by_pair(self, matrix: np.ndarray) -> np.ndarray:
        return np.where(np.outer(self.signed, self.signed), self.blocks.sums(matrix), self.blocks.norms(matrix))
