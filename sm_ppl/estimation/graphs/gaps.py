"""A graph's rows, with their missing cells integrated out.

The loss's gradient has mean zero, and so has its expectation given the cells that were seen. That expectation is taken
over draws of the missing cells under a nearly unpenalized graph, which is fitted to them in turn: the expectation and
solving algorithm of Elashoff and Ryan (2004). The draws then stay fixed, so the path is of one convex problem.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sm_ppl.errors import ScoreMatchingError, warn
from sm_ppl.estimation.graphs.groups import Nodes
from sm_ppl.estimation.graphs.lasso import ROUGH, Lasso, Solution

LEAST_TOGETHER = 3
"""The rows that must have both of two columns for an edge to join them."""

_COPIES, _COPIED_ROWS = (2, 10), 12_000
"""The fewest and the most completions of an incomplete row, and about how many all rows get between them."""

_MAX_ROUNDS, _SWEEPS = 500, 2

_ROWS_PER_STATISTIC, _LIGHTEST, _HEAVIEST = 6, 0.2, 5
"""Draws come from a graph at the path's last penalty where a pair has so many rows, and from a lighter or a heavier
one in proportion. Gaps compound the bias of a heavy one, and a light one makes a rare column a copy of others."""

_CLEAR = 3
"""The standard errors past which an edge is more than noise."""


@dataclass(frozen=True)
class Rows:
    """`x` holds some plausible value where a cell was not `seen`.

    Attributes
    ----------
    ridge : float or None
        As for `Lasso`. None chooses it by the number of rows.
    """

    nodes: Nodes
    x: np.ndarray
    seen: np.ndarray
    ridge: float | None
    rng: np.random.Generator

    @cached_property
    def together(self) -> np.ndarray:
        """How many rows have each pair of columns."""
        return (1.0 * self.seen).T @ self.seen

    @cached_property
    def information(self) -> tuple[np.ndarray, np.ndarray]:
        """For each pair, the share of the information on its edge that was seen, and about the least on any contrast.

        They are those of a regression of one column on the other, over the rows that have both. Where gaps depend on a
        column those rows spread less, and say less than their number suggests.
        """
        blocks, (rows, columns) = self.nodes.blocks, self.x.shape
        if self.seen.all():
            return np.ones((columns, columns)), np.ones((columns, columns))
        z = self.nodes.statistics(self.x)
        z, own = (z - z.mean(0)) / (z.std(0) + 1e-300), self.seen[:, blocks.owners]
        share, first, second = ((own * z**power).T @ self.seen / rows for power in range(3))
        determinant = share * second - first**2
        found = (determinant / (each + 1e-300) for each in (share, share + second))
        slope, least = (np.add.reduceat(each, blocks.starts) / blocks.sizes[:, None] for each in found)
        return np.clip(np.minimum(slope, slope.T), 1 / rows, 1), np.clip(np.minimum(least, least.T), 1 / rows, 0.5)

    @property
    def inflation(self) -> np.ndarray:
        """How many times more an edge that is only noise gains in completed rows than in complete ones."""
        share = self.information[0]
        return 1 / share + (1 - share) / self._copies

    def subset(self, index: np.ndarray) -> "Rows":
        return replace(self, x=self.x[index], seen=self.seen[index])

    def lasso(self, least_penalty: float = np.inf) -> Lasso:
        """For penalties of at least that."""
        nodes, (rows, columns), known = self.nodes, self.x.shape, self.together >= min(LEAST_TOGETHER, len(self.x))
        few = rows <= 2 * nodes.blocks.sizes.sum()
        ridge = few * np.sqrt(np.log(columns) / rows) if self.ridge is None else self.ridge
        # Each pair's penalty follows the noise in its gradient: that of the seen cells, and then of the completed rows.
        noise = np.sqrt(self.information[0])
        lasso = Lasso(nodes, nodes.loss(self.x), ridge, np.where(known, noise, np.inf))
        if self.seen.all():
            return lasso
        scarcity = _ROWS_PER_STATISTIC * nodes.blocks.sizes.sum() / np.maximum(self.together, 1)
        factors = np.where(known, noise * np.clip(scarcity, _LIGHTEST, 1 if few else _HEAVIEST), np.inf)
        penalty = min(least_penalty, lasso.default_penalties()[-1])
        x, count, found = self._completed(Lasso(nodes, lasso.loss, ridge, factors), ridge, penalty)
        # A clear edge that came late would leave its neighbours to stand in for it.
        factors = np.where(self._scores(lasso, found) * noise > _CLEAR, 1, 1 / noise)
        return Lasso(nodes, nodes.loss(x, count), ridge, np.where(known, factors, np.inf))

    @cached_property
    def _copies(self) -> int:
        return int(np.clip(_COPIED_ROWS // max((~self.seen.all(1)).sum(), 1), *_COPIES))

    def _completed(self, lasso: Lasso, ridge: float, penalty: float) -> tuple[np.ndarray, np.ndarray, Solution]:
        """The rows with several draws of each incomplete one, what each counts for, and the graph that drew them."""
        copies = np.where(self.seen.all(1), 1, self._copies)
        x, gaps, count = (np.repeat(each, copies, 0) for each in (self.x, ~self.seen, 1 / copies))
        factors, moves = np.where(lasso.allowed, lasso.factors, np.inf), [0 * lasso.loss.centre]
        found = lasso.solve(lasso.loss, lasso.loss.centre, penalty, ROUGH)
        for done in range(_MAX_ROUNDS):
            self._draw(x, gaps, found)
            # Once only noise is left, a move tends to undo the last (Pflug, 1983).
            if done >= self._rounds(lasso, found).max() and np.vdot(lasso.solver.metric * moves[-1], moves[-2]) <= 0:
                break
            loss, before = self.nodes.loss(x, count, found.loss), found.matrix
            found = Lasso(self.nodes, loss, ridge, factors).solve(loss, before, penalty, ROUGH)
            moves = [moves[-1], found.matrix - before]
        else:
            rounds = self._rounds(lasso, found)
            first, second = (self.nodes.names[i] for i in np.unravel_index(rounds.argmax(), rounds.shape))
            warn(
                f"The rows that have both {first!r} and {second!r} say so little of the others that their missing "
                "cells did not settle, and edges near them may be wrong. Drop the column with more gaps."
            )
        return x, count, found

    def _rounds(self, lasso: Lasso, found: Solution) -> np.ndarray:
        """What each clear edge takes to reach a tenth of its noise, as a round removes the share that was seen."""
        seen = np.where(self._scores(lasso, found) > _CLEAR, self.information[1], 0.5)
        return np.log(10 * np.sqrt(len(self.x))) / -np.log1p(-seen)

    def _scores(self, lasso: Lasso, found: Solution) -> np.ndarray:
        """About each edge's size in standard errors, had the rows been complete."""
        return self.nodes.blocks.norms(found.matrix) * np.sqrt(lasso.solver.by_pair * len(self.x))

    def _draw(self, x: np.ndarray, gaps: np.ndarray, found: Solution) -> None:
        """Gibbs sweeps over the gaps, in place."""
        nodes, values = self.nodes, self.nodes.statistics(x)
        own = {
            group: part.own(its)
            for group, (part, its) in zip(nodes.groups, found.loss.split(found.matrix), strict=True)
        }
        for node in np.tile(np.flatnonzero(gaps.any(0)), _SWEEPS):
            (group, place), index = nodes.homes[node], np.flatnonzero(gaps[:, node])
            columns = slice(nodes.blocks.starts[node], nodes.blocks.starts[node] + nodes.blocks.sizes[node])
            fields = values.take(index, 0) @ found.matrix[:, columns]
            x[index, node] = drawn = group.draw(x[index, node], place, fields, own[group][place], self.rng)
            if group.escapes(drawn, place):
                raise ScoreMatchingError(
                    f"The missing cells of column {nodes.names[node]!r} cannot be integrated out, since its fitted "
                    "density given the others has infinite mass. Choose a family that suits it, such as 'gaussian' "
                    "for the logarithms of skewed data, or drop the incomplete rows."
                )
            values[index, columns] = group.statistics(drawn, place)
