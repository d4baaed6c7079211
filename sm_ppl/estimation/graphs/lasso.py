"""The lasso path."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.graphs.groups import Nodes
from sm_ppl.estimation.graphs.losses import GraphLoss

_MAX_ITERATIONS = 20_000
_NEWTON_STEPS, _HALVINGS = 40, 20

_FORCING = 0.01
"""The share of its first move at which the search for one of Newton's steps may end."""

_STALE = 0.15
"""A step of Newton's that is over this share of the last calls for the curvature at the new point."""


class Accuracy(NamedTuple):
    """The last `move` on a quadratic, in units of the data, and the `error` of Newton's method, in standard errors."""

    move: float
    error: float
    iterations: int = _MAX_ITERATIONS


FINE, ROUGH = Accuracy(1e-6, 0.01), Accuracy(1e-4, 0.1)


class Solution(NamedTuple):
    """`loss` is expanded near `matrix`."""

    matrix: np.ndarray
    loss: GraphLoss
    converged: bool = True


class Solver:
    """Minimizes the nodes' losses times `weights`, over the edges that are `allowed`, with a `ridge` on each entry.

    It takes Newton's steps (Lee, Sun and Saunders, 2014), and finds each by proximal gradient steps of Barzilai and
    Borwein's length. A penalty is one number, or one for each pair.
    """

    def __init__(self, loss: GraphLoss, ridge: np.ndarray, weights: np.ndarray, allowed: np.ndarray) -> None:
        self.blocks, self.weights, self.columns = loss.blocks, weights, weights[loss.blocks.owners]
        self.edges = self.blocks.expand(allowed & self.blocks.apart)
        self.ridge, self.length, self.size = ridge * self.edges, 1.0, np.sqrt(np.min(weights / loss.base_temperatures))
        curvature = (loss.curvature * self.columns + (loss.curvature * self.columns).T) / 2
        self.by_pair = self.blocks.sums(curvature) / np.outer(self.blocks.sizes, self.blocks.sizes)
        self.metric = self.blocks.expand(self.by_pair)

    def solve(self, loss: GraphLoss, matrix: np.ndarray, penalty: np.ndarray | float, accuracy: Accuracy) -> Solution:
        if not loss.is_exact and (loss.centre * ~self.edges).any():
            loss = loss.moved(loss.centre * self.edges, fresh=False)
        previous = 0.0
        for _ in range(_NEWTON_STEPS):
            matrix, converged = self._descend(loss, matrix, penalty, accuracy.move, accuracy.iterations)
            if loss.is_exact:
                return Solution(matrix, loss, converged)
            step = matrix - loss.centre
            length = np.sqrt(max((self.metric * step * step).max() / self.size**2, loss.decrement))
            rate = min(length / previous, 1) if previous else 1
            if length * rate < accuracy.error / np.sqrt(loss.rows):
                return Solution(matrix, loss, converged)
            level = self._total(loss.level, loss.centre, penalty)
            for share in 0.5 ** np.arange(_HALVINGS):
                new = loss.moved(loss.centre + share * step, share, share < 1 or (previous > 0 and rate > _STALE))
                if self._total(new.level, new.centre, penalty) <= level + 1e-12:
                    break
            else:
                break
            loss, matrix, previous = new, new.centre, length
        return Solution(loss.centre, loss, False)

    def _total(self, values: np.ndarray, matrix: np.ndarray, penalty: np.ndarray | float) -> float:
        penalties = np.vdot(self.ridge * matrix, matrix) / 2 + (penalty * self.blocks.norms(matrix)).sum()
        return values @ self.weights + penalties

    def _descend(
        self, loss: GraphLoss, matrix: np.ndarray, penalty: np.ndarray | float, tolerance: float, iterations: int
    ) -> tuple[np.ndarray, bool]:
        def both(matrix: np.ndarray) -> tuple[float, np.ndarray]:
            values, gradient = loss.evaluate(matrix)
            gradient = gradient * self.columns
            gradient = ((gradient + gradient.T) / 2 + self.ridge * matrix) * self.edges
            return self._total(values, matrix, penalty), gradient

        matrix, threshold = matrix * self.edges, penalty / self.by_pair
        value, gradient = both(matrix)
        recent = [value]
        for _ in range(iterations):
            new = matrix - self.length / self.metric * gradient
            norms = self.blocks.norms(new)
            new *= self.blocks.expand(np.maximum(norms - self.length * threshold, 0) / (norms + 1e-300))
            move = new - matrix
            squares = self.metric * move * move
            size = np.sqrt(squares.max()) / self.size
            if size <= tolerance * min(self.length, 1):
                return new, True
            if len(recent) == 1 and not loss.is_exact:
                tolerance = max(tolerance, _FORCING * size / self.length)
            value, new_gradient = both(new)
            if not value <= max(recent[-10:]) - 1e-4 * squares.sum() / self.length + 1e-13 * abs(value):
                self.length /= 4
                continue
            self.length = min(max(squares.sum() / max(np.vdot(move, new_gradient - gradient), 1e-300), 1e-8), 1e8)
            matrix, gradient = new, new_gradient
            recent.append(value)
            if size > 1e10:
                break
        return matrix, False


class Lasso:
    """The penalized problem.

    Parameters
    ----------
    ridge : float
        The share by which each entry's curvature is inflated.
    factors : ndarray
        On each pair's penalty. Where it is infinite there is no edge.
    """

    def __init__(self, nodes: Nodes, loss: GraphLoss, ridge: float, factors: np.ndarray) -> None:
        self.nodes, self.loss, self.allowed = nodes, loss, np.isfinite(factors) & loss.blocks.apart
        self.factors = np.where(self.allowed, factors, 1)
        self.solver = Solver(loss, ridge * (loss.curvature + loss.curvature.T) / 2, np.ones(loss.nodes), self.allowed)

    def default_penalties(self) -> np.ndarray:
        """From the least at which there is no edge, to about the noise in the gradient."""
        gradient = self.loss.evaluate(0 * self.loss.centre)[1]
        largest = (self.loss.blocks.norms((gradient + gradient.T) / 2) / self.factors * self.allowed).max()
        return largest * (1 + 1e-6) * np.geomspace(1, np.clip(0.7 / np.sqrt(self.loss.rows), 1e-3, 0.1), 50)

    def path(self, penalties: np.ndarray) -> Iterator[Solution]:
        """For each of the decreasing `penalties`, started from a line through the last two."""
        last, before = Solution(self.loss.centre, self.loss), self.loss.centre
        for index, penalty in enumerate(penalties):
            gaps = -np.diff(penalties[max(index - 2, 0) : index + 1])
            ahead = min(gaps[1] / gaps[0], 1) if len(gaps) == 2 and gaps[0] else 0
            start = last.matrix + ahead * (last.matrix - before) * (last.matrix != 0)
            last, before = self.solve(last.loss, start, penalty), last.matrix
            yield last

    def solve(self, loss: GraphLoss, start: np.ndarray, penalty: float, accuracy: Accuracy = FINE) -> Solution:
        found = self.solver.solve(loss, start, penalty * self.factors, accuracy)
        if not found.converged:
            raise self.runaway(found, f"at penalty {penalty:.3g}")
        return found

    def runaway(self, found: Solution, when: str) -> ScoreMatchingError:
        sizes = self.loss.blocks.norms(found.matrix) * np.sqrt(self.solver.by_pair)
        first, second = (self.nodes.names[i] for i in np.unravel_index(sizes.argmax(), sizes.shape))
        return ScoreMatchingError(
            f"The loss has no minimum that can be reached {when}, where the edge between {first!r} and {second!r} runs "
            "away. That happens where some columns determine another, or outnumber the rows. Drop one of the two, "
            "raise ridge=, or use larger penalties."
        )
