"""A graph's rows, with their missing cells integrated out.

The loss's gradient has mean zero, and so has its expectation given the cells that were seen. That expectation is taken
over draws of the missing cells under a nearly unpenalized graph, which is fitted to them in turn: the expectation and
solving algorithm of Elashoff and Ryan (2004). The draws then stay fixed, so the path is of one convex problem.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.graphs.groups import Nodes
from sm_ppl.estimation.graphs.lasso import ROUGH, Lasso, Solution

LEAST_TOGETHER = 3
"""The rows that must have both of two columns for an edge to join them."""

_COPIES, _COPIED_ROWS = (2, 10), 12_000
"""The fewest and the most completions of an incomplete row, and about how many all rows get between them."""

_MAX_ROUNDS, _SWEEPS = 100, 2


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

    @property
    def inflation(self) -> np.ndarray:
        """How many times more an edge that is only noise gains in completed rows than in complete ones."""
        share = np.maximum(self.together, 1) / len(self.x)
        return 1 / share + (1 - share) / self._copies

    def subset(self, index: np.ndarray) -> "Rows":
        return replace(self, x=self.x[index], seen=self.seen[index])

    def lasso(self, least_penalty: float = np.inf) -> Lasso:
        """For penalties of at least that."""
        nodes, (rows, columns), known = self.nodes, self.x.shape, self.together >= min(LEAST_TOGETHER, len(self.x))
        few = rows <= 2 * nodes.blocks.sizes.sum()
        ridge = few * np.sqrt(np.log(columns) / rows) if self.ridge is None else self.ridge
        # Each pair's penalty follows the noise in its gradient: that of the seen cells, and then of the completed rows.
        noise = np.sqrt(self.together / rows)
        lasso = Lasso(nodes, nodes.loss(self.x), ridge, np.where(known, noise, np.inf))
        if self.seen.all():
            return lasso
        x, count = self._completed(lasso, ridge, min(least_penalty, lasso.default_penalties()[-1]))
        return Lasso(nodes, nodes.loss(x, count), ridge, np.where(known, 1 / np.maximum(noise, 1e-9), np.inf))

    @cached_property
    def _copies(self) -> int:
        return int(np.clip(_COPIED_ROWS // max((~self.seen.all(1)).sum(), 1), *_COPIES))

    def _completed(self, lasso: Lasso, ridge: float, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """The rows, with each incomplete one drawn several times, and what each counts for."""
        copies = np.where(self.seen.all(1), 1, self._copies)
        x, gaps, count = (np.repeat(each, copies, 0) for each in (self.x, ~self.seen, 1 / copies))
        factors, moves = np.where(lasso.allowed, lasso.factors, np.inf), [0 * lasso.loss.centre]
        # A round removes about the share of its error that the seen cells inform on, down to a tenth of the noise.
        informed = 0.7 * self.together[lasso.allowed].min(initial=len(self.x)) / len(self.x)
        needed = np.log(10 * np.sqrt(len(self.x))) / -np.log1p(-informed)
        found = lasso.solve(lasso.loss, lasso.loss.centre, penalty, ROUGH)
        for done in range(_MAX_ROUNDS):
            self._draw(x, gaps, found)
            # Once only noise is left, a move tends to undo the last (Pflug, 1983).
            if done >= needed and np.vdot(lasso.solver.metric * moves[-1], moves[-2]) <= 0:
                break
            loss, before = self.nodes.loss(x, count, found.loss), found.matrix
            found = Lasso(self.nodes, loss, ridge, factors).solve(loss, before, penalty, ROUGH)
            moves = [moves[-1], found.matrix - before]
        return x, count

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
