"""Binary, ordinal and categorical nodes, whose loss is that of `PseudoLikelihood`."""

from copy import copy
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import helmert

from sm_ppl.backends import Array, Backend
from sm_ppl.backends.linalg import bucket
from sm_ppl.estimation.graphs.groups import Group
from sm_ppl.estimation.graphs.losses import MAX_GRAMS, NodeLoss
from sm_ppl.objectives.neighbours import log_conditional

_OWN_PRECISION = 1e-3
"""Of a prior on the levels' log odds. It fixes their sum, and keeps that of a level which a fold lacks finite."""

_RARE = 5
"""The rows added to each level before categories are whitened, so that a rare one does not lead the path."""


class Chunk(NamedTuple):
    """Some rows: all nodes' statistics, these nodes' levels as indicators, and each row's share of the total count."""

    values: Array
    levels: Array
    shares: Array


class Discrete(Group):
    """`codes` has their columns, with levels numbered from zero. Nodes that are not `ordered` have as many each."""

    is_discrete = True

    def __init__(self, backend: Backend, nodes: np.ndarray, codes: np.ndarray, ordered: bool, scaled: bool) -> None:
        self.backend, self.nodes, states = backend, nodes, np.arange(int(codes.max()) + 1)
        self.exists = states <= codes.max(0)[:, None]
        shares = np.array([np.bincount(column, minlength=len(states)) for column in codes.T.astype(int)]) / len(codes)
        plain = 1.0 * states[:, None] if ordered else helmert(len(states)).T
        self.means, size = shares @ plain, plain.shape[1]
        centred = plain - self.means[:, None]
        self.units = np.tile(np.eye(size), (len(nodes), 1, 1))
        if scaled:
            # Each node's statistics get a total variance of one: the group lasso of Simon and Tibshirani (2012).
            covariances = centred.mT * shares[:, None] @ centred + (not ordered) * _RARE / len(codes) * self.units
            values, vectors = np.linalg.eigh(covariances)
            self.units = vectors / np.sqrt(size * values)[:, None] @ vectors.mT
        self.table = centred @ self.units
        self.steps = self.units[:, 0] if ordered else np.ptp(self.table, axis=1)
        self._fixed = backend.array(self.table), backend.array(self.exists)
        self.slopes, self.curvatures = (backend.on_numpy(backend.compile(f)) for f in (self._slopes, self._curvatures))

    def statistics(self, x: np.ndarray, place: Any) -> np.ndarray:
        return self.table[place, x.astype(int)]

    def loss(self, x: np.ndarray, values: np.ndarray, count: np.ndarray, near: Any) -> "Expansion":
        rows, states = len(x), np.arange(self.exists.shape[1])
        size, chunks = bucket(-(-rows // -(-rows * self.table.size // self.backend.chunk))), []
        for index in np.arange(-(-rows // size) * size).reshape(-1, size):
            some, shares = index % rows, count[index % rows] * (index < rows) / count.sum()
            chunks.append(Chunk(*map(self.backend.array, (values[some], 1.0 * (x[some, :, None] == states), shares))))
        totals = np.array([np.bincount(column, count, len(states)) for column in x.T.astype(int)])
        return Expansion(self, chunks, values, count, totals, near)

    def draw(
        self, x: np.ndarray, place: int, fields: np.ndarray, own: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        logits = (self.table[place] @ fields.T + own[:, None])[self.exists[place]]
        cumulative = np.exp(logits - logits.max(0)).cumsum(0)
        return (cumulative[:-1] < rng.random(len(x)) * cumulative[-1]).sum(0)

    def _conditionals(self, matrix: Array, own: Array, chunk: Chunk) -> tuple[Array, Array]:
        """Each cell's loss, and the probabilities of its levels."""
        xp, (table, exists) = self.backend.xp, self._fixed
        fields = (chunk.values @ matrix).reshape(len(chunk.values), len(table), 1, -1)
        logits = own + self._inner(fields, table)
        ratios = logits - xp.sum(logits * chunk.levels, axis=-1, keepdims=True)
        log_p = log_conditional(self.backend, ratios, exists & (chunk.levels == 0))
        return -log_p[..., 0], xp.exp(log_p[..., 1:] * (1 - chunk.levels) + log_p[..., :1] * chunk.levels)

    def _inner(self, a: Array, b: Array) -> Array:
        return a[..., 0] * b[..., 0] if a.shape[-1] == 1 else self.backend.xp.sum(a * b, axis=-1)

    def _slopes(self, matrix: Array, own: Array, chunk: Chunk) -> tuple[Array, Array, Array]:
        """Each node's loss, and its gradients in the matrix and in the own coefficients."""
        xp, (losses, p) = self.backend.xp, self._conditionals(matrix, own, chunk)
        residuals = (p - chunk.levels) * chunk.shares[:, None, None]
        by_field = xp.sum(residuals[..., None] * self._fixed[0], axis=2).reshape(len(p), -1)
        return chunk.shares @ losses, chunk.values.T @ by_field, xp.sum(residuals, axis=0)

    def _curvatures(self, matrix: Array, own: Array, chunk: Chunk) -> tuple[Array, Array, Array]:
        """Second derivatives: in each cell's fields, between the matrix and the own coefficients, and in those."""
        xp, table, p = self.backend.xp, self._fixed[0], self._conditionals(matrix, own, chunk)[1]
        deviations = table - xp.sum(p[..., None] * table, axis=2, keepdims=True)
        weighted = p * chunk.shares[:, None, None]
        pulls = weighted[..., None] * deviations
        in_fields = xp.sum(pulls * deviations, axis=2, keepdims=True) if table.shape[2] == 1 else pulls.mT @ deviations
        in_own = xp.sum(weighted, axis=0)[..., None] * self.backend.array(np.eye(table.shape[1]))
        in_own = in_own - xp.permute_dims(weighted, (1, 2, 0)) @ xp.permute_dims(p, (1, 0, 2))
        return in_fields, chunk.values.T @ pulls.reshape(len(p), -1), in_own


class Expansion(NodeLoss):
    """The loss to second order, around a point that `moved` replaces. `totals` counts each node's levels."""

    is_exact = False

    def __init__(
        self, group: Discrete, chunks: list[Chunk], values: np.ndarray, count: np.ndarray, totals: np.ndarray, near: Any
    ) -> None:
        self.group, self.chunks, self.values, self.ridge = group, chunks, values, _OWN_PRECISION / count.sum()
        (self.nodes, _, self.block), shares = group.table.shape, count / count.sum()
        variances = np.einsum("jk,jkc->jc", totals / count.sum(), np.square(group.table)).ravel()
        self.curvature = np.outer(shares @ np.square(values), variances) + 1e-12
        logs = np.log(totals + 1e-2)
        start = (logs - logs.mean(1, keepdims=True, where=group.exists)) * group.exists
        self._expand(*((near.centre, near.coefficients) if near else (0 * self.curvature, start)), True)

    def evaluate(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        change = matrix - self.centre
        flat = change.T.reshape(self.nodes, -1, 1)
        if self.grams is None:
            fields = (self.values @ change).reshape(-1, self.nodes, self.block)
            product = self.values.T @ np.einsum("njab,njb->nja", self.in_fields, fields).reshape(len(fields), -1)
            product -= self._as_columns(self.across.mT @ (self.shifts @ flat))
        else:
            product = self._as_columns(self.grams @ flat)
        gains = (change * (self.gradient + product / 2)).sum(0).reshape(self.nodes, -1).sum(1)
        return self.least + gains, self.gradient + product

    def own(self, matrix: np.ndarray, share: float = 1.0) -> np.ndarray:
        change = (matrix - self.centre).T.reshape(self.nodes, -1, 1)
        return self.coefficients - share * self.step - (self.shifts @ change)[..., 0]

    def held_out(self, matrix: np.ndarray, other: "Expansion") -> float:
        return float(sum(self.group.slopes(matrix, self.own(matrix), chunk)[0].sum() for chunk in other.chunks))

    def temperatures(self, matrix: np.ndarray) -> np.ndarray:
        return np.ones(self.nodes)

    def moved(self, matrix: np.ndarray, share: float, fresh: bool) -> "Expansion":
        other = copy(self)
        other._expand(matrix, self.own(matrix, share), fresh)
        return other

    def level(self, centre: np.ndarray) -> np.ndarray:
        return self._level

    def _expand(self, centre: np.ndarray, own: np.ndarray, fresh: bool) -> None:
        self.centre, self.coefficients = centre, own
        if fresh:
            self._curve()
        found = zip(*(self.group.slopes(centre, own, chunk) for chunk in self.chunks), strict=True)
        level, gradient, slope = (np.sum(each, 0) for each in found)
        self._level, slope = level + self.ridge * np.square(own).sum(1) / 2, slope + self.ridge * own
        self.step = (self.inverse @ slope[..., None])[..., 0]
        decrements = (self.step * slope).sum(1)
        self.least, self.decrement = self._level - decrements / 2, decrements.max()
        self.gradient = gradient - self._as_columns(self.across.mT @ self.step[..., None])

    def _curve(self) -> None:
        found = (self.group.curvatures(self.centre, self.coefficients, chunk) for chunk in self.chunks)
        (in_fields, across, in_own), (rows, size) = zip(*found, strict=True), self.values.shape
        self.in_fields = np.concatenate(in_fields)[:rows]
        self.inverse = np.linalg.inv(np.sum(in_own, 0) + self.ridge * np.eye(in_own[0].shape[1]))
        across = np.sum(across, 0).reshape(size, *self.group.table.shape)
        self.across = across.transpose(1, 2, 3, 0).reshape(*self.inverse.shape[:2], -1)
        self.shifts, self.grams = self.inverse @ self.across, None
        # With many rows, a Gram matrix for each node is cheaper than a pass over them.
        if self.block == 1 and size < rows and size**2 * self.nodes <= MAX_GRAMS:
            columns = np.ascontiguousarray(self.values.T)
            scaled = (columns * root for root in np.sqrt(self.in_fields[..., 0, 0].T, order="C"))
            self.grams = np.stack([each @ each.T for each in scaled]) - self.across.mT @ self.shifts

    def _as_columns(self, by_node: np.ndarray) -> np.ndarray:
        return by_node.reshape(self.nodes * self.block, -1).T
