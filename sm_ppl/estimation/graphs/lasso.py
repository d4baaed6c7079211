"""The lasso path, and the choice of one graph along it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.graphs.losses import GraphLoss

_MAX_ITERATIONS = 20_000
_TOLERANCE = 1e-6
_PATIENCE = 10
_FOLDS = 5


def strengths(matrix: np.ndarray, block: int) -> np.ndarray:
    """The norm of each pair's block, with a zero diagonal."""
    nodes = len(matrix) // block
    norms = np.abs(matrix) if block == 1 else np.sqrt(np.square(matrix).reshape(nodes, block, nodes, block).sum((1, 3)))
    return norms * ~np.eye(nodes, dtype=bool)


def _expand(table: np.ndarray, block: int) -> np.ndarray:
    return table if block == 1 else np.kron(table, np.ones((block, block), table.dtype))


class Solver:
    """Proximal gradient steps of Barzilai and Borwein's length, on the nodes' losses times `weights`."""

    def __init__(self, loss: GraphLoss, ridge: float, weights: np.ndarray, allowed: np.ndarray) -> None:
        self.loss, self.weights, self.columns = loss, weights, np.repeat(weights, loss.block)
        curvature = (loss.curvature * self.columns + (loss.curvature * self.columns).T) / 2
        self.edges = _expand(allowed & ~np.eye(loss.nodes, dtype=bool), loss.block)
        self.ridge, self.active, self.length = ridge * curvature * self.edges, self.edges | loss.free, 1.0
        shape, self.size = (loss.nodes, loss.block) * 2, np.sqrt(np.min(weights / loss.base_temperatures))
        self.metric = _expand(curvature.reshape(shape).mean((1, 3)), loss.block)

    def smooth(self, matrix: np.ndarray) -> tuple[float, np.ndarray]:
        values, gradient = self.loss.evaluate(matrix)
        gradient, pull = gradient * self.columns, self.ridge * matrix
        return values @ self.weights + np.vdot(pull, matrix) / 2, ((gradient + gradient.T) / 2 + pull) * self.active

    def solve(self, matrix: np.ndarray, penalty: float, tolerance: float, iterations: int) -> tuple[np.ndarray, bool]:
        block, matrix = self.loss.block, matrix * self.active
        value, gradient = self.smooth(matrix)
        recent, size = [value + penalty * strengths(matrix, block).sum()], self.size
        for _ in range(iterations):
            step = self.length / self.metric
            new = matrix - step * gradient
            norms = _expand(strengths(new, block), block)
            new *= np.where(self.edges, np.maximum(norms - penalty * step, 0) / (norms + 1e-300), 1)
            move = new - matrix
            squares = self.metric * move * move
            if squares.max() <= (tolerance * size * min(self.length, 1)) ** 2:
                return new, True
            value, new_gradient = self.smooth(new)
            value += penalty * strengths(new, block).sum()
            if not value <= max(recent[-10:]) - 1e-4 * squares.sum() / self.length + 1e-13 * abs(value):
                self.length /= 4
                continue
            self.length = np.clip(squares.sum() / max(np.vdot(move, new_gradient - gradient), 1e-300), 1e-8, 1e8)
            matrix, gradient = new, new_gradient
            recent.append(value)
            if squares.max() > 1e20 * size**2:
                break
        return matrix, False


def largest_penalty(loss: GraphLoss) -> float:
    """The least at which there is no edge."""
    gradient = loss.evaluate(loss.start)[1]
    return float(strengths((gradient + gradient.T) / 2, loss.block).max()) * (1 + 1e-9)


def lasso_path(loss: GraphLoss, penalties: np.ndarray, ridge: float) -> Iterator[np.ndarray]:
    """The solution for each of the decreasing `penalties`, each started from a line through the last two."""
    solver = Solver(loss, ridge, np.ones(loss.nodes), np.ones((loss.nodes,) * 2, bool))
    last, before = loss.start, loss.start
    for index, penalty in enumerate(penalties):
        gaps = -np.diff(penalties[max(index - 2, 0) : index + 1])
        ahead = min(gaps[1] / gaps[0], 1) if len(gaps) == 2 and gaps[0] else 0
        found, converged = solver.solve(
            last + ahead * (last - before) * (last != 0), penalty, _TOLERANCE, _MAX_ITERATIONS
        )
        if not converged:
            raise ScoreMatchingError(
                f"The loss has no minimum that can be reached at penalty {penalty:.3g}. It is unbounded below where "
                "columns are collinear or outnumber the rows. Raise ridge=, or use larger penalties."
            )
        last, before = found, last
        yield found


class Refit(NamedTuple):
    """An unpenalized fit to a graph's edges, and the extended BIC's change from the graph with none."""

    matrix: np.ndarray
    criterion: float


def refits(loss: GraphLoss, graphs: np.ndarray) -> Iterator[Refit]:
    """A refit of each graph in turn, until they are too dense for the rows or have long stopped improving."""
    now, edges, least, since = Refit(loss.start, 0.0), 0, 0.0, 0
    price = loss.block**2 * np.log(loss.rows) + 2 * np.log(loss.nodes)
    for previous, graph in zip([graphs[0] & False, *graphs], graphs, strict=False):
        if (graph != previous).any():
            if graph.sum(0).max() * loss.block > loss.rows / 3 or since > _PATIENCE:
                return
            # The weighted losses are like conditional log likelihoods, which count each edge from both its ends.
            weights = loss.temperatures(now.matrix)
            matrix = Solver(loss, 0.0, weights, graph).solve(now.matrix, 0.0, 100 * _TOLERANCE, 300)[0]
            change = loss.rows * weights @ (loss.evaluate(matrix)[0] - loss.evaluate(now.matrix)[0])
            now, edges = (
                Refit(matrix, now.criterion + change + (graph.sum() / 2 - edges) * price),
                graph.sum() / 2,
            )
            least, since = (now.criterion, 0) if now.criterion < least else (least, since + 1)
        yield now


def cross_validate(loss: GraphLoss, penalties: np.ndarray, ridge: float, rng: np.random.Generator) -> np.ndarray:
    """The held-out loss of the refit at each penalty, which is infinite past the last refit."""
    fold, scores = rng.permutation(loss.rows) % _FOLDS, np.full((_FOLDS, len(penalties)), np.inf)
    for left_out in range(_FOLDS):
        train, test = loss.subset(fold != left_out), loss.subset(fold == left_out)
        graphs = np.array([strengths(matrix, loss.block) > 0 for matrix in lasso_path(train, penalties, ridge)])
        found = [train.held_out(refit.matrix, test) for refit in refits(train, graphs)]
        scores[left_out, : len(found)] = found
    return scores.mean(0)
