"""Fields that are flat in some direction, and so are proper only given a node of each connected component."""

from typing import NamedTuple

import numpy as np

from sm_ppl.backends import Arrays
from sm_ppl.samplers.fields.gaussian import Quadratic, factorize, precision
from sm_ppl.samplers.fields.target import FieldTarget, for_each
from sm_ppl.supports import Real

_FLAT = 1e-9
"""What rounding leaves of a change that cancels, as a share of its terms."""


class Anchors(NamedTuple):
    """The nodes that are given. Those that are `level` have a component whose density a shift leaves as it is."""

    nodes: np.ndarray
    level: np.ndarray

    @classmethod
    def find(cls, target: FieldTarget, context: Arrays, gaussian: bool) -> "Anchors":
        """`context` is one generic context."""
        graph, x, context = target.graph, target.data[None], for_each(context, 1)
        if graph is None or target.support != Real():
            return cls(np.zeros(0, int), np.zeros(0, bool))
        # The first node of a series if it was seen, and otherwise the first that was.
        parents, labels = np.bincount(graph.second, minlength=graph.size), graph.components
        order = np.lexsort((parents > 0, target.gaps.any(1)))
        firsts = order[np.unique(labels[order], return_index=True)[1]]
        level = np.ones(len(firsts), bool)
        for shift in (1, -3.3):
            gains, couplings = (each[0] for each in target.tables(context, x, x + shift * target.spread))
            terms, owners = np.r_[gains, couplings], np.r_[labels, labels[graph.first]]
            level &= np.abs(np.bincount(owners, terms)) <= _FLAT * np.bincount(owners, np.abs(terms))
        if level.all():
            return cls(firsts, level)
        if gaussian:
            flat = _is_singular(target, context, firsts)
        else:
            # An autoregression without a term for its first value is flat along a decaying path. If such a series is
            # proper after all, its likelihood given that value still is one.
            site = target.run.sites[target.name]
            series = site.kind == "observed" and site.base.node is None and parents.max() <= 1
            flat = np.isin(labels[firsts], labels[parents == 0]) & series
        return cls(firsts[level | flat], level[level | flat])


def _is_singular(target: FieldTarget, context: Arrays, firsts: np.ndarray) -> np.ndarray:
    """Whether each of these nodes, one in each component, has no precision once the others are integrated out."""
    assert target.graph is not None
    matrix = precision(target.graph, Quadratic.at(target, context)[0].entries)
    others = np.setdiff1d(np.arange(target.graph.size), firsts)
    if not (len(others) and (factor := factorize(matrix, others, positive=False))):
        return np.zeros(len(firsts), bool)
    links, own = matrix[others][:, firsts], matrix.diagonal()[firsts]
    return np.abs(own - links.T @ factor.solve(links.sum(1))) <= _FLAT * np.abs(own)
