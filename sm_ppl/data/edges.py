"""The graph of a Markov field, from the containers that users hold one in."""

from functools import cached_property
from typing import Any
from weakref import WeakSet

import networkx as nx
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sm_ppl.backends import Backend
from sm_ppl.errors import ScoreMatchingError, require_count

_FORMS = "Pass an array of shape (edges, 2), a SciPy sparse matrix or a networkx graph."


class Edges:
    """A graph without self-loops or repeated edges. Edge e joins the nodes ``first[e]`` and ``second[e]``."""

    def __init__(self, pairs: np.ndarray, size: int) -> None:
        self.pairs, self.size, self.count = pairs, size, len(pairs)
        self.first, self.second = (np.ascontiguousarray(ends, np.int32) for ends in pairs.T)

    @classmethod
    def read(cls, backend: Backend, graph: Any, size: int | None) -> "Edges":
        """A model builds its field on every run, so a graph that is in use already is not checked again."""
        if size is not None:
            require_count("size", size)
        pairs, own = _pairs(backend, graph)
        if None not in (own, size) and own != size:
            raise ScoreMatchingError(f"The graph has {own} nodes, but the field has {size}. Give it every node.")
        if not (size or own or len(pairs)):
            raise ScoreMatchingError("The graph has no edges, so its number of nodes is not known. Pass size=.")
        size = int(size or own or pairs.max() + 1)
        for known in list(_IN_USE):
            if known.size == size and np.array_equal(known.pairs, pairs):
                return known
        _require_simple(pairs, size)
        _IN_USE.add(edges := cls(np.array(pairs), size))
        return edges

    def repeated(self, copies: int) -> "Edges":
        """So many copies side by side, as one graph."""
        if copies == 1:
            return self
        return Edges((self.pairs + self.size * np.arange(copies)[:, None, None]).reshape(-1, 2), self.size * copies)

    @cached_property
    def incidence(self) -> sparse.csr_array:
        """Of shape (nodes, edges)."""
        entries = np.r_[self.first, self.second], np.tile(np.arange(self.count, dtype=np.int32), 2)
        return sparse.csr_array((np.ones(2 * self.count, np.float32), entries), (self.size, self.count))

    @cached_property
    def components(self) -> np.ndarray:
        """The number of each node's connected component."""
        links = sparse.coo_array((np.ones(self.count, bool), (self.first, self.second)), (self.size,) * 2)
        return connected_components(links, directed=False)[1]

    @cached_property
    def colours(self) -> list[np.ndarray]:
        """Classes of nodes without an edge inside any. Each is a maximal independent set, found as by Luby (1986)."""
        rank, left, classes = np.random.default_rng(0).permutation(self.size), np.ones(self.size, bool), []
        ascending = rank[self.first] < rank[self.second]
        low, high = np.where(ascending, self.first, self.second), np.where(ascending, self.second, self.first)
        while left.any():
            undecided, chosen, (a, b) = left.copy(), np.zeros(self.size, bool), (low, high)
            while undecided.any():
                winners = undecided.copy()
                winners[a] = False
                chosen |= winners
                undecided &= ~winners
                undecided[a[winners[b]]] = False
                a, b = (ends[undecided[a] & undecided[b]] for ends in (a, b))
            classes.append(np.flatnonzero(chosen))
            left &= ~chosen
            low, high = (ends[left[low] & left[high]] for ends in (low, high))
        return classes


_IN_USE: WeakSet[Edges] = WeakSet()


def _pairs(backend: Backend, graph: Any) -> tuple[np.ndarray, int | None]:
    """The edges, and the number of nodes if the container knows it."""
    if isinstance(graph, nx.Graph):
        number = {node: index for index, node in enumerate(graph)}
        ends = (number[node] for edge in graph.edges() for node in edge)
        return np.fromiter(ends, np.int64).reshape(-1, 2), len(number)
    if sparse.issparse(graph):
        if graph.ndim != 2 or graph.shape[0] != graph.shape[1]:
            raise ScoreMatchingError(f"The graph is a sparse matrix of shape {graph.shape}, but must be square.")
        pattern = sparse.csr_array(graph != 0)
        pattern = pattern if (pattern != pattern.T).nnz else sparse.triu(pattern, format="csr")
        return np.stack(pattern.sorted_indices().nonzero(), 1), graph.shape[0]
    if backend.is_traced(graph):
        raise ScoreMatchingError("The graph is traced. Let the model close over it, in place of taking it under jit.")
    pairs = backend.numpy(list(graph) if isinstance(graph, set | nx.reportviews.OutEdgeView) else graph)
    pairs = pairs.astype(int).reshape(0, 2) if not pairs.size else pairs
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        square = pairs.ndim == 2 and len(pairs) == pairs.shape[1]
        hint = " For an adjacency matrix use scipy.sparse.csr_array(matrix)." * square
        raise ScoreMatchingError(f"The graph has shape {pairs.shape}. {_FORMS}{hint}")
    if pairs.dtype.kind not in "iu" and not (pairs.dtype.kind == "f" and (pairs % 1 == 0).all()):
        raise ScoreMatchingError(f"The graph's edges must be whole numbers, which count the nodes from 0. {_FORMS}")
    return pairs.astype(np.int64, copy=False), None


def _require_simple(pairs: np.ndarray, size: int) -> None:
    def first(flagged: np.ndarray) -> str:
        return f"edge {flagged.argmax()}, {tuple(pairs[flagged.argmax()].tolist())}"

    low, high = np.minimum(*pairs.T), np.maximum(*pairs.T)
    if (outside := (low < 0) | (high >= size)).any():
        raise ScoreMatchingError(
            f"The graph has an index out of range in {first(outside)}. Its nodes are numbered from 0 to {size - 1}."
        )
    if (loops := low == high).any():
        raise ScoreMatchingError(
            f"The graph has a self-loop in {first(loops)}. Remove it: a node's own term belongs in node=."
        )
    keys = low.astype(np.int64) * size + high
    ordered = np.sort(keys)
    if (repeats := ordered[1:] == ordered[:-1]).any():
        raise ScoreMatchingError(
            f"The graph has a repeated {first(keys == ordered[repeats.argmax()])}. List each pair of nodes once, in "
            "one direction."
        )
