"""Updates of binary fields, ``exp(sum_i gains_i z_i + sum_(i, j) couplings_ij z_i z_j)``, one for each chain.

The chains lie on the last axis, where a node's values in all of them are fetched at once.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components

from sm_ppl.data.edges import Edges


class Colour(NamedTuple):
    """A class of nodes, the edges that meet them, those edges' other ends, and the matrix that sums over them."""

    nodes: np.ndarray
    edges: np.ndarray
    others: np.ndarray
    total: sparse.csr_array

    @classmethod
    def all_of(cls, graph: Edges) -> list["Colour"]:
        found = []
        for nodes in graph.colours:
            own = graph.incidence[nodes]
            others = graph.first[own.indices] + graph.second[own.indices] - np.repeat(nodes, np.diff(own.indptr))
            total = sparse.csr_array((own.data, np.arange(own.nnz), own.indptr), (len(nodes), own.nnz))
            found.append(cls(nodes, own.indices, others, total))
        return found


class BinaryFields:
    """`gains` has shape (chains, nodes), and `couplings` (chains, edges). States have shape (nodes, chains)."""

    def __init__(self, graph: Edges, colours: list[Colour], gains: np.ndarray, couplings: np.ndarray) -> None:
        self.graph, self.colours = graph, colours
        self.gains, self.couplings = (each.T.astype(np.float32, order="C") for each in (gains, couplings))

    def sweep(self, z: np.ndarray, rng: np.random.Generator, metropolis: bool = False) -> None:
        """Redraw each colour class given the rest. With `metropolis`, from zeros, propose a one at each node."""
        for colour, (gains, couplings) in zip(self.colours, self._by_colour, strict=True):
            odds = colour.total @ (couplings * z.take(colour.others, 0))
            odds += gains
            against = np.exp(np.negative(odds, out=odds), out=odds)
            against += not metropolis
            z[colour.nodes] = rng.random(odds.shape, np.float32) * against < 1

    def flip_clusters(self, z: np.ndarray, rng: np.random.Generator) -> None:
        """A step of Swendsen and Wang (1987), with couplings of either sign and a field."""
        graph, chains = self.graph, z.shape[1]
        chances, fields = self._in_spins
        satisfied = (z.take(graph.first, 0) == z.take(graph.second, 0)) == (self.couplings > 0)
        bonds = np.flatnonzero(satisfied & (rng.random(chances.shape, np.float32) < chances)).astype(np.int32)
        edge, chain = np.divmod(bonds, np.int32(chains))
        ends = graph.first[edge] * chains + chain, graph.second[edge] * chains + chain
        count, clusters = connected_components(sparse.coo_array((np.ones(len(bonds)), ends), (z.size,) * 2), False)
        gains = np.bincount(clusters, (fields * (1 - 2 * z)).ravel(), count)
        flipped = rng.random(count) < special.expit(gains)
        z[:] = z != flipped[clusters].reshape(z.shape)

    @cached_property
    def _by_colour(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(self.gains.take(each.nodes, 0), self.couplings.take(each.edges, 0)) for each in self.colours]

    @cached_property
    def _in_spins(self) -> tuple[np.ndarray, np.ndarray]:
        """The chance of each bond, and twice the field on spins of -1 and 1."""
        return -np.expm1(-np.abs(self.couplings) / 2), self.gains + self.graph.incidence @ self.couplings / 2
