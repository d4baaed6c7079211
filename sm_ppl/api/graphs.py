"""Learning sparse graphs."""

from numbers import Real
from typing import Any

import numpy as np

from sm_ppl.api.base import Verb
from sm_ppl.data.tables import as_matrix, as_table
from sm_ppl.errors import ScoreMatchingError, require_choice, require_room, warn
from sm_ppl.estimation.graphs.families import FAMILIES, GraphFamily
from sm_ppl.estimation.graphs.lasso import cross_validate, largest_penalty, lasso_path, refits, strengths
from sm_ppl.estimation.graphs.losses import GraphLoss
from sm_ppl.objectives import Objective
from sm_ppl.planning.options import generator
from sm_ppl.progress import progress_bar
from sm_ppl.results.graph import Graph
from sm_ppl.tracing.validation import require_finite, where

_MIN_ROWS = 10


class Graphs(Verb):
    def fit_graph(
        self,
        x: Any,
        *,
        family: str,
        penalties: Any = None,
        objective: Objective | None = None,
        standardize: bool = True,
        ridge: float | None = None,
        select: str = "ebic",
        seed: int | None = 0,
        progress: bool | None = None,
    ) -> Graph:
        """Compute a lasso path of pairwise graphs, and select one.

        The penalty is lambda times the sum of ``|K_ij|`` over i != j, added to the mean loss. On the torus each
        term is the norm of a pair's four couplings.

        Parameters
        ----------
        x : array or table, shape (rows, d)
        family : {"gaussian", "truncated_gaussian", "square_root", "gamma", "torus", "ising"}
            The second to the fourth are for non-negative data, and the last for zeros and ones.
        penalties : sequence of float, optional
            The default is 50 values, down from the least that gives no edge.
        objective : Exact, optional
            For a weight of your own, which sees the columns as standardized.
        standardize : bool, optional
            Whether real columns are penalized as if they had a standard deviation of one.
        ridge : float, optional
            The share by which each interaction's own curvature is inflated, which keeps the loss bounded. The
            default is zero with over twice as many rows as columns, and otherwise ``sqrt(log(d) / rows)``.
        select : {"ebic", "cv"}, optional
            Each judges graphs after refitting them: by the extended BIC, or by five-fold cross-validation.
        seed, progress
            As for `fit`.

        Returns
        -------
        Graph
        """
        require_choice("family", family, tuple(FAMILIES))
        require_choice("select", select, ("ebic", "cv"))
        if ridge is not None and not (isinstance(ridge, Real) and 0 <= float(ridge) < np.inf):
            raise ScoreMatchingError(f"ridge={ridge!r} is not valid: pass a number of at least 0.")
        kind, rng = FAMILIES[family], generator(seed)
        with self._host.isolated():
            data, names = self._table(x, kind)
            require_room(
                (50 if penalties is None else np.size(penalties)) * data.shape[1] ** 2,
                "Use fewer columns or penalties.",
            )
            scale = data.std(0) if kind.powers else np.ones(len(names))
            data = data - data.mean(0) if family == "gaussian" and objective is None else data
            loss = kind.loss(self._host.backend, data / scale if standardize else data, objective)
        rows, scale = len(data), scale ** (kind.powers or (1,))[0]
        if ridge is None:
            ridge = 0.0 if rows > 2 * loss.nodes * loss.block else np.sqrt(np.log(loss.nodes) / rows)
        penalties = _penalties(loss, penalties)
        order = np.argsort(-penalties)

        def in_units(matrix: np.ndarray) -> np.ndarray:
            if loss.block > 1:
                return strengths(matrix, loss.block)
            table = np.where(np.eye(loss.nodes, dtype=bool), loss.diagonal(matrix), matrix)
            return (0 - table) / (np.outer(scale, scale) if standardize else 1) if kind.powers else table

        interactions = np.empty((len(order), loss.nodes, loss.nodes))
        with progress_bar(progress, "path", len(order)) as bar:
            for index, matrix in zip(order, lasso_path(loss, penalties[order], ridge), strict=True):
                interactions[index] = in_units(matrix)
                bar.update()
        found = list(refits(loss, (interactions != 0)[order] & ~np.eye(loss.nodes, dtype=bool)))
        if not found:
            raise ScoreMatchingError(
                "Every graph on the path is too dense to refit on these rows. Use larger penalties."
            )
        scores = (
            cross_validate(loss, penalties[order], ridge, rng) if select == "cv" else [each.criterion for each in found]
        )
        criterion = np.full(len(order), np.inf)
        criterion[order[: len(found)]] = scores[: len(found)]
        best = int(criterion[order].argmin())
        refitted = in_units(found[best].matrix)
        if best == len(found) - 1 < len(order) - 1:
            warn("The selected graph is the densest that these rows can refit, so it may lack edges.")
        own = np.sqrt(np.abs(np.diag(refitted)))
        unitless = -refitted / np.outer(own, own) if kind.powers else refitted
        return Graph(penalties, interactions, criterion, int(order[best]), refitted, names, unitless, scale)

    def _table(self, x: Any, kind: GraphFamily) -> tuple[np.ndarray, list[Any]]:
        backend = self._host.backend
        data, table = as_matrix(x, "x"), as_table(x)
        if data.shape[1] < 2 or len(data) < _MIN_ROWS or (table is None and np.ndim(x) != 2):
            raise ScoreMatchingError(f"x must be a table of numbers, with at least {_MIN_ROWS} rows and 2 columns.")
        names = table.labels if table else list(range(data.shape[1]))
        if len(set(names)) < len(names):
            raise ScoreMatchingError("x has two columns with one name. Rename one.")
        require_finite("x", ~np.isfinite(data).all(1))
        if (outside := ~kind.support.contains(backend, data)).any():
            raise ScoreMatchingError(f"x has data outside this family's support, {kind.support}, in {where(outside)}.")
        if (constant := np.ptp(data, axis=0) == 0).any():
            raise ScoreMatchingError(f"x is constant in column {names[constant.argmax()]!r}. Drop the column.")
        return data, names


def _penalties(loss: GraphLoss, given: Any) -> np.ndarray:
    if given is None:
        return largest_penalty(loss) * np.geomspace(1, np.clip(0.7 / np.sqrt(loss.rows), 1e-3, 0.1), 50)
    values = np.atleast_1d(given.tolist() if hasattr(given, "tolist") else given)
    if (
        values.dtype.kind not in "iuf"
        or values.ndim != 1
        or not len(values)
        or not ((values >= 0) & (values < np.inf)).all()
    ):
        raise ScoreMatchingError("penalties must be a sequence of numbers of at least 0.")
    return values.astype(float)
