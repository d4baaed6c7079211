"""The choice of one graph along a lasso path."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sm_ppl.estimation.graphs.gaps import Rows
from sm_ppl.estimation.graphs.lasso import FINE, ROUGH, Lasso, Solution, Solver

_PATIENCE = 10
_FOLDS = 5
_ITERATIONS = 300


class Refit(NamedTuple):
    """An unpenalized fit to a graph's edges, and the extended BIC's change from the graph with none."""

    solution: Solution
    criterion: float


def refits(lasso: Lasso, rows: Rows, graphs: np.ndarray) -> Iterator[Refit]:
    """A refit of each graph in turn, until they are too dense for the rows or have long stopped improving."""
    loss, sizes, together = lasso.loss, lasso.loss.blocks.sizes, np.maximum(rows.together, 1)
    now, least, since = Refit(Solution(loss.centre, loss), 0.0), 0.0, 0
    prices = (np.outer(sizes, sizes) * np.log(together) + 2 * np.log(loss.nodes)) * rows.inflation
    for previous, graph in zip([graphs[0] & False, *graphs], graphs, strict=False):
        if (graph != previous).any():
            if (graph @ sizes).max() > loss.rows / 3 or since > _PATIENCE:
                return
            # The weighted losses are like conditional log likelihoods, which count each edge from both its ends.
            old, weights = now.solution, loss.temperatures(now.solution.matrix)
            solver = Solver(loss, lasso.nodes.prior / loss.rows, weights, graph)
            new = solver.solve(old.loss, old.matrix, 0.0, ROUGH._replace(iterations=_ITERATIONS))
            change = loss.rows * weights @ (new.loss.evaluate(new.matrix)[0] - old.loss.evaluate(old.matrix)[0])
            now = Refit(new, now.criterion + change + (prices[graph].sum() - prices[previous].sum()) / 2)
            least, since = (now.criterion, 0) if now.criterion < least else (least, since + 1)
        yield now


def polished(lasso: Lasso, rough: Solution, graph: np.ndarray) -> Solution:
    """A refit to full accuracy, which comparing graphs does not need."""
    solver = Solver(lasso.loss, lasso.nodes.prior / lasso.loss.rows, lasso.loss.temperatures(rough.matrix), graph)
    return solver.solve(rough.loss, rough.matrix, 0.0, FINE._replace(move=10 * FINE.move))


def cross_validate(rows: Rows, penalties: np.ndarray) -> np.ndarray:
    """The held-out loss of the refit at each penalty, which is infinite past the last refit.

    Each side of a split completes its own gaps, so that neither learns from the other.
    """
    fold, scores = rows.rng.permutation(len(rows.x)) % _FOLDS, np.full((_FOLDS, len(penalties)), np.inf)
    for left_out in range(_FOLDS):
        train, test = rows.subset(fold != left_out), rows.subset(fold == left_out).lasso().loss
        lasso = train.lasso()
        graphs = np.array([test.blocks.norms(each.matrix) > 0 for each in lasso.path(penalties)])
        found = [each.loss.held_out(each.matrix, test) for each, _ in refits(lasso, train, graphs)]
        scores[left_out, : len(found)] = found
    return scores.mean(0)
