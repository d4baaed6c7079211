"""Continuous nodes, whose loss is that of `Exact`."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.backends.linalg import padded
from sm_ppl.densities.base import Layout, Part
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.graphs.groups import Group
from sm_ppl.estimation.graphs.losses import MAX_GRAMS, NodeLoss
from sm_ppl.families.directional import circle_statistics
from sm_ppl.families.pairwise import power_statistics
from sm_ppl.objectives import Exact, Frozen
from sm_ppl.objectives.weights import require_enough_weight
from sm_ppl.supports import Real, Support

_STEPS = 6
"""Metropolis steps in each draw."""

_WALL, _MOST_FAR = 4, 0.02
"""Non-negative draws stay under this multiple of a column's largest value. A proper density's seldom pass half."""


@dataclass(frozen=True)
class Kind:
    """`powers` are a `PairwisePower`'s a and b. Without them it is an angle."""

    support: Support
    powers: tuple[float, float] | None = None

    def layout(self, width: int) -> Layout:
        return Layout((Part("x", (width,), support=self.support),), self.support)

    def paired(self, xp: Any, x: Array) -> list[Array]:
        """The statistics that interact, scaled so that a block's norm is its penalty."""
        if self.powers is None:
            return [2**0.25 * each for each in circle_statistics(xp, x)]
        with np.errstate(divide="ignore"):  # In the other statistic.
            return [2**0.5 * power_statistics(xp, x, *self.powers)[1]]

    def own(self, xp: Any, x: Array) -> list[Array]:
        if self.powers is None:
            return circle_statistics(xp, x)
        single, paired = power_statistics(xp, x, *self.powers)
        return [single, paired * paired]

    def conditional(self, xp: Any, coefficients: Any, x: Array) -> Array:
        """The log density, for coefficients of the paired statistics and then of its own."""
        return sum(a * each for a, each in zip(coefficients, [*self.paired(xp, x), *self.own(xp, x)], strict=True))


class Continuous(Group):
    """`x` is their columns as the objective sees them, which is the data over `scale`."""

    def __init__(
        self, backend: Backend, kind: Kind, objective: Exact, nodes: np.ndarray, x: np.ndarray, scale: np.ndarray
    ) -> None:
        self.kind, self.objective, self.nodes, self.layout = kind, objective, nodes, kind.layout(len(nodes))
        self.block, self.largest = len(kind.paired(np, x[:1])), x.max(0)
        self.units = np.eye(self.block) / scale[:, None, None] ** (kind.powers or (0,))[0]
        self.steps = self.statistics(x, ...).std(0)
        scales = kind.support.scales(backend, x, objective.robust, lambda function: function(x).mean(0))
        self._density = Frozen(backend, self.layout, kind.support, lambda y: y, scales.map(backend.array))
        self._design = backend.on_numpy(backend.compile(self._linearize))

    def statistics(self, x: np.ndarray, place: Any) -> np.ndarray:
        return np.stack(self.kind.paired(np, x), -1)

    def loss(self, x: np.ndarray, values: np.ndarray, count: np.ndarray, near: Any) -> "Quadratic":
        h, slopes, stein = (each[: len(x)] for each in self._design(padded(x)))
        require_enough_weight(self.layout.label, h, self.objective)
        if not (np.isfinite(slopes).all() and np.isfinite(stein).all()):
            raise ScoreMatchingError(
                f"{self.layout.label} has a loss that is not finite. Use a weight that is zero on the edge."
            )
        shares = (count / count.mean())[:, None, None]
        halves = (np.split(each, [self.block], -1) for each in (slopes * np.sqrt(shares), stein * shares))
        return Quadratic(values, Design(*(np.ascontiguousarray(each) for half in halves for each in half)), shares)

    def draw(
        self, x: np.ndarray, place: int, fields: np.ndarray, own: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        if isinstance(self.kind.support, Real):
            variance = -1 / own[1] if own[1] < 0 else np.nan
            return rng.normal((own[0] + fields[:, 0]) * variance, np.sqrt(variance))
        # A random walk of many scales, in the angle or in the logarithm.
        is_angle, coefficients = self.kind.powers is None, [*fields.T, *own]

        def log_density(z: np.ndarray) -> np.ndarray:
            found = self.kind.conditional(np, coefficients, z if is_angle else np.exp(z))
            return found if is_angle else np.where(np.exp(z) < _WALL * self.largest[place], found + z, -np.inf)

        z = x if is_angle else np.log(np.maximum(x, 1e-9 * self.largest[place]))
        level = log_density(z)
        for _ in range(_STEPS):
            moved = z + 10 ** rng.uniform(-1.3, 0.4, len(z)) * rng.standard_normal(len(z))
            new = log_density(moved)
            taken = new - level > -rng.exponential(size=len(z))
            z, level = np.where(taken, moved, z), np.where(taken, new, level)
        return (z + np.pi) % (2 * np.pi) - np.pi if is_angle else np.exp(z)

    def escapes(self, x: np.ndarray, place: int) -> bool:
        if isinstance(self.kind.support, Real):
            return not (np.abs(x) < 1e6 * self.steps[place, 0] + np.abs(self.largest[place])).all()
        far = (x > _WALL / 2 * self.largest[place]) | (x < 1e-12 * self.largest[place])
        return self.kind.powers is not None and far.sum() > 2 + _MOST_FAR * len(x)

    def _linearize(self, x: Array) -> tuple[Array, Array, Array]:
        """The weights, and the objective's features and its slope at zero in each coefficient of the conditionals."""
        backend, xp, size = self._density.backend, self._density.backend.xp, self.block + 2

        def density(coefficients: Any) -> Frozen:
            return replace(self._density, conditionals=lambda _: lambda y: self.kind.conditional(xp, coefficients, y))

        features = [self.objective.features(density(unit), x, None) for unit in np.eye(size).tolist()]
        slopes = backend.grad(lambda a: self.objective.loss(density(list(a)), x, None))(xp.stack([0 * x] * size))
        return self.objective.weights(self._density, x), xp.stack(features, axis=-1), xp.permute_dims(slopes, (1, 2, 0))


class Design(NamedTuple):
    """Each has shape (rows, nodes, statistics). With h the weight, Stein's operator takes f to h f'' + h' f'.

    Attributes
    ----------
    slopes, own_slopes : ndarray
        Root h times the derivatives of the statistics that interact, and of those of one node alone.
    stein, own_stein : ndarray
        The operator on them.
    """

    slopes: np.ndarray
    own_slopes: np.ndarray
    stein: np.ndarray
    own_stein: np.ndarray


class Quadratic(NodeLoss):
    """`shares` are the rows' counts over their mean, which the design has taken in."""

    def __init__(self, values: np.ndarray, design: Design, shares: np.ndarray) -> None:
        self.values, self.design, self.shares = values, design, shares
        (self.rows, self.nodes, self.block), size = design.slopes.shape, values.shape[1]
        basis, triangle = np.linalg.qr(design.own_slopes.swapaxes(0, 1) / np.sqrt(self.rows))
        self.basis, self.solve = np.ascontiguousarray(basis.transpose(2, 1, 0)), np.linalg.pinv(triangle)
        self.offset = np.einsum("jq,jqp->pj", design.own_stein.mean(0), self.solve) * np.sqrt(self.rows)
        slopes = design.slopes.reshape(self.rows, -1)
        along = [values.T @ (slopes * np.repeat(each, self.block, 1)) for each in self.basis]
        whole = np.square(values).T @ np.square(slopes)
        self.curvature = np.maximum(whole - np.square(along).sum(0), 1e-12 * whole + 1e-300) / self.rows
        self.origin = self._gradient(0 * whole)
        # With many rows, a Gram matrix for each node is cheaper than a pass over them.
        worthwhile = size * self.block < self.rows and size**2 * self.nodes * self.block**2 <= MAX_GRAMS
        self.grams = np.stack(list(map(self._gram, range(self.nodes)))) if worthwhile else None

    def evaluate(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.grams is None:
            gradient = self._gradient(matrix)
        else:
            gradient = self.origin + (self.grams @ matrix.T.reshape(self.nodes, -1, 1)).reshape(matrix.T.shape).T
        return ((matrix * (gradient + self.origin)).sum(0) / 2).reshape(self.nodes, -1).sum(1), gradient

    def own(self, matrix: np.ndarray) -> np.ndarray:
        return np.einsum("jpq,qj->jp", self.solve, self._scores(matrix)[1]) / np.sqrt(self.rows)

    def held_out(self, matrix: np.ndarray, other: "Quadratic") -> float:
        design, own, fields = other.design, self.own(matrix), other._fields(matrix)
        scores = (design.slopes * fields).sum(-1) + (design.own_slopes * own).sum(-1)
        total = np.square(scores).sum() / 2 + (design.stein * fields).sum() + (design.own_stein * own).sum()
        return total / other.rows

    def temperatures(self, matrix: np.ndarray) -> np.ndarray:
        return np.square(self.design.slopes).sum((0, 2)) / (self._residuals(matrix) ** 2 / self.shares).sum((0, 2))

    def _fields(self, matrix: np.ndarray) -> np.ndarray:
        return (self.values @ matrix).reshape(self.design.slopes.shape)

    def _scores(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weighted scores without the nodes' own terms, and those terms in the orthonormal basis."""
        scores = np.einsum("njc,njc->nj", self.design.slopes, self._fields(matrix))
        return scores, -np.einsum("qnj,nj->qj", self.basis, scores) - self.offset

    def _residuals(self, matrix: np.ndarray) -> np.ndarray:
        scores, own = self._scores(matrix)
        return self.design.slopes * (scores + np.einsum("qnj,qj->nj", self.basis, own))[..., None] + self.design.stein

    def _gradient(self, matrix: np.ndarray) -> np.ndarray:
        return self.values.T @ self._residuals(matrix).reshape(self.rows, -1) / self.rows

    def _gram(self, node: int) -> np.ndarray:
        columns = (self.design.slopes[:, node, :, None] * self.values[:, None]).reshape(self.rows, -1)
        along = self.basis[:, :, node] @ columns
        return (columns.T @ columns - along.T @ along) / self.rows
