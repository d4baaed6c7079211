"""Fields that are flat in some direction, and so are proper only given a node of each connected component."""

from typing import NamedTuple

import numpy as np

from sm_ppl.backends import Arrays
from sm_ppl.data.edges import Edges
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.samplers.fields.gaussian import Quadratic, factorize, precision
from sm_ppl.samplers.fields.target import FieldTarget, for_each
from sm_ppl.supports import Real

_FLAT = 1e-9
"""What rounding leaves of a change that cancels, as a share of its terms."""


class Anchors(NamedTuple):
    """The nodes that are given.

    Attributes
    ----------
    level : ndarray
        Flags those whose component has a density that a shift leaves as it is.
    later : int or None
        If the edges are the transitions of a series, which of their two ends follows the other.
    """

    nodes: np.ndarray
    level: np.ndarray
    later: int | None = None

    @classmethod
    def find(cls, target: FieldTarget, context: Arrays, gaussian: bool) -> "Anchors":
        """`context` is one generic context."""
        graph, context, none = target.graph, for_each(context, 1), cls(np.zeros(0, int), np.zeros(0, bool))
        if graph is None or np.isfinite(target.support.limits(target.width)).all():
            return none
        labels, gaps, site = graph.components, np.asarray(target.gaps.any(1)), target.run.sites[target.name]
        order = np.argsort(gaps, stable=True)
        firsts = order[np.unique(labels[order], return_index=True)[1]]
        level = _is_level(target, graph, context) if target.support == Real() else np.zeros(len(firsts), bool)
        later = None if level.all() else _later_end(graph)
        if later is None:
            flat = _is_singular(target, graph, context, firsts) if gaussian and not level.all() else level
            return cls(firsts[level | flat], level[level | flat])
        roots = np.setdiff1d(np.arange(graph.size), graph.pairs[:, later])
        roots = roots[~level[labels[roots]]]
        # An autoregression without a term for its first value is flat along a decaying path. If an observed series is
        # proper after all, its likelihood given that value still is one.
        roots = (
            roots[_is_singular(target, graph, context, roots)]
            if gaussian
            else roots[: len(roots) * (site.base.node is None)]
        )
        if len(roots) and site.kind == "latent" and not gaussian:
            raise ScoreMatchingError(
                f"{target.label} is a latent series without a term for its first value, and so may be improper. Give "
                "that value a density with node=."
            )
        given, front = np.zeros(graph.size, bool), roots
        while len(front):  # Up to the first value that was seen.
            given[front] = True
            front = graph.pairs[np.isin(graph.pairs[:, 1 - later], front[gaps[front]]), later]
        nodes = np.r_[firsts[level], np.flatnonzero(given)]
        return cls(nodes, np.arange(len(nodes)) < level.sum(), later if len(roots) else None)


def _later_end(graph: Edges) -> int | None:
    """The end at which no node has two edges, in a forest. A path is taken to run up its nodes' numbers."""
    if not graph.count or graph.count != graph.size - graph.components.max() - 1:
        return None
    ends = (1, 0) if np.mean(graph.first < graph.second) >= 0.5 else (0, 1)
    return next((end for end in ends if np.bincount(graph.pairs[:, end]).max() == 1), None)


def _is_level(target: FieldTarget, graph: Edges, context: Arrays) -> np.ndarray:
    """For each component."""
    x, owners, found = target.data[None], np.r_[graph.components, graph.components[graph.first]], []
    for shift in (1, -3.3):
        terms = np.concatenate(target.tables(context, x, x + shift * target.spread), 1)[0]
        found.append(np.abs(np.bincount(owners, terms)) <= _FLAT * np.bincount(owners, np.abs(terms)))
    return found[0] & found[1]


def _is_singular(target: FieldTarget, graph: Edges, context: Arrays, firsts: np.ndarray) -> np.ndarray:
    """Whether each of these nodes, in a component each, has no precision once the others there are integrated out."""
    matrix = precision(graph, Quadratic.at(target, context)[0].entries)
    others = np.setdiff1d(np.flatnonzero(np.isin(graph.components, graph.components[firsts])), firsts)
    if not (len(others) and (factor := factorize(matrix, others, positive=False))):
        return np.zeros(len(firsts), bool)
    links, own = matrix[others][:, firsts], matrix.diagonal()[firsts]
    return np.abs(own - links.T @ factor.solve(links.sum(1))) <= _FLAT * np.abs(own)
