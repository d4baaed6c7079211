"""Markov random fields."""

from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.data.edges import Edges
from sm_ppl.densities.unnormalized import UnnormalizedBase
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports import Circular, parse_support
from sm_ppl.supports.kinds import is_constraint
from sm_ppl.supports.parse import is_interval
from sm_ppl.supports.tiled import Tiled


class MarkovFieldBase(UnnormalizedBase):
    """The density ``exp(node(x).sum() + edge(x[i], x[j]).sum())`` over the edges (i, j), up to a constant.

    One value has shape ``(size, *event_shape)``. It can be the whole data set, one of several in a plate, or, if it
    is continuous, a latent site.

    Parameters
    ----------
    graph : array of shape (edges, 2), SciPy sparse matrix or networkx graph
        Edges keep the order and the direction that an array or ``graph.edges`` has, and a networkx graph's nodes
        keep theirs. A symmetric matrix gives the nonzero entries above its diagonal, row by row, and any other
        matrix all of them. Their values are not read.
    edge : callable
        Maps the values at the first and at the second ends, each of shape ``(*batch, edges, *event_shape)``, to one
        number for each edge. It may close over latent values, and over covariates of the edges.
    node : callable, optional
        Maps values of shape ``(*batch, size, *event_shape)`` to one number for each node. It may close over latent
        values, and over covariates of the nodes.
    size : int, optional
        The number of nodes. For an array of edges the default is one more than its largest entry.
    support : constraint or list of constraints, optional
        That of one node. The default is the real line.
    event_shape : tuple of int, optional
        The shape of one node.
    """

    def __init__(
        self,
        graph: Any,
        *,
        edge: Function,
        node: Function | None = None,
        size: int | None = None,
        support: Any = None,
        event_shape: Any = (),
    ) -> None:
        if not (callable(edge) and (node is None or callable(node))):
            raise ScoreMatchingError("edge and node must be functions, such as lambda a, b: a * b and lambda y: y.")
        self.graph, self.edge, self.node = Edges.read(self.backend, graph, size), edge, node
        self.node_support, self.node_shape = support, tuple(map(int, np.atleast_1d(event_shape)))
        if not (is_interval(support) or isinstance(support, Circular) or is_constraint(support, "circular")):
            whole = parse_support(self.backend, support, self.node_shape)
            support = whole if whole.coordinatewise else Tiled(whole, prod(self.node_shape))
        super().__init__(self._total, support=support, event_shape=(self.graph.size, *self.node_shape))

    def mask(self, mask: Any) -> Any:
        """Leave out whole fields or, with a mask of the data's own shape, mark single values as missing."""
        if tuple(getattr(mask, "shape", ())) != tuple(self.event_shape) or self.batch_shape:
            return super().mask(mask)
        return self._with_cells(mask)

    def node_terms(self, x: Array) -> Array:
        if self.node is None:
            return self.backend.xp.zeros_like(x[(..., *[0] * len(self.node_shape))])
        return self._one_each("node", self.node(x), x)

    def edge_terms(self, x: Array, y: Array) -> Array:
        """With the first ends at `x` and the second at `y`."""
        axis = x.ndim - len(self.node_shape) - 1
        a, b = self.backend.take(x, self.graph.first, axis), self.backend.take(y, self.graph.second, axis)
        return self._one_each("edge", self.edge(a, b), a)

    def conditionals(self, y: Array, x: Array) -> Array:
        """For each node, the terms that hold it, where it is at `y` and its neighbours are at `x`."""
        return self.onto_nodes(self.node_terms(y), self.edge_terms(y, x), self.edge_terms(x, y))

    def onto_nodes(self, nodes: Array, first: Array, second: Array) -> Array:
        """Add values of the edges to those of their first, and of their second, ends."""
        return self.backend.add_at(self.backend.add_at(nodes, self.graph.first, first), self.graph.second, second)

    def _total(self, x: Array) -> Array:
        xp = self.backend.xp
        return xp.sum(self.node_terms(x), axis=-1) + xp.sum(self.edge_terms(x, x), axis=-1)

    def _one_each(self, kind: str, result: Array, given: Array) -> Array:
        wanted, shape = tuple(given.shape[: given.ndim - len(self.node_shape)]), tuple(getattr(result, "shape", ()))
        if shape != wanted:
            raise ScoreMatchingError(
                f"{kind} gave shape {shape} for values of shape {tuple(given.shape)}, but must give one number for "
                f"each {kind}: shape {wanted}. Sum over the axes of event_shape, and over no other."
            )
        return self.backend.floating(result)
