"""One sum for each group of rows that have the same density, as those of a hierarchy do."""

from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp

from sm_ppl.backends import Array, Values
from sm_ppl.normalizers.rules import Rule, Sum
from sm_ppl.tracing.conditional import Conditional


class Grouped(Rule):
    """A group's nodes are dealt out among its rows, so the model still runs on whole data sets, but on few of them.

    Parameters
    ----------
    groups : ndarray
        The number of each row's group, whose first row lends its nodes in `rule`.
    """

    def __init__(self, rule: Sum, groups: np.ndarray) -> None:
        super().__init__(rule.density)
        sizes, order, (count, _, width) = np.bincount(groups), np.argsort(groups, stable=True), rule.grid.points.shape
        starts, self.depth = sizes.cumsum() - sizes, -(-count // int(sizes.min()))
        layer, member = np.divmod(np.arange(count), sizes[:, None])
        rows, firsts = order[starts[:, None] + member], order[starts]
        nodes = np.broadcast_to(rule.grid.points, (count, self.rows, width))
        self.points = np.repeat(nodes[:1], self.depth, 0)
        self.points[layer, rows] = nodes[:, firsts].swapaxes(0, 1)
        log_weights = np.broadcast_to(rule.grid.log_weights, (count, self.rows))[:, firsts].T
        self._parts = layer * self.rows + rows, log_weights, groups
        self._arrays = list(map(self.backend.array, (self.points, *self._parts)))
        self.size, self.source = self.depth * self.rows, f"{rule.source}, once for each of {len(sizes):,} groups"

    def log_normalizer(self, density: Conditional) -> Array:
        points, index, log_weights, groups = self._arrays
        return self.backend.logsumexp(density.log_density(points).reshape(-1)[index] + log_weights)[groups]

    def over(self, values: Sequence[Values]) -> np.ndarray:
        """As `Sum.over`."""
        index, log_weights, groups = self._parts
        tables = (self.density.tabulate(each, self.points).ravel() for each in values)
        return np.stack([logsumexp(table[index] + log_weights, 1)[groups] for table in tables])


def find_groups(rule: Sum, values: Sequence[Values]) -> np.ndarray:
    """Rows whose log densities are equal at a few nodes, for each of `values`. A grid has to confirm the sums."""
    table = np.concatenate([rule.density.tabulate(each, rule.grid.points[:4, :1]) for each in values])
    # In single precision, since equal rows may have been rounded differently.
    return np.unique(np.nan_to_num(table.T.astype(np.float32)), axis=0, return_inverse=True)[1].ravel()
