"""Learning sparse graphs."""

from numbers import Real
from typing import Any

import numpy as np

from sm_ppl.api.base import Verb
from sm_ppl.backends import Backend
from sm_ppl.data.categories import Column, read_columns
from sm_ppl.errors import ScoreMatchingError, listed, require_choice, require_missing, require_room, warn
from sm_ppl.estimation.graphs.families import FAMILIES, KINDS, kind_of, make_nodes
from sm_ppl.estimation.graphs.gaps import LEAST_TOGETHER, Rows
from sm_ppl.estimation.graphs.selection import cross_validate, polished, refits
from sm_ppl.objectives import Objective
from sm_ppl.planning.options import generator
from sm_ppl.progress import progress_bar
from sm_ppl.results.graph import Graph
from sm_ppl.results.interactions import Interactions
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
        missing: str = "raise",
        seed: int | None = 0,
        progress: bool | None = None,
    ) -> Graph:
        """Compute a lasso path of pairwise graphs, and select one.

        The penalty is lambda times the sum of ``|K_ij|`` over i != j, added to the mean loss. Where a pair has
        several couplings, as angles and unordered categories do, its term is their norm.

        Parameters
        ----------
        x : array or table, shape (rows, d)
        family : {"gaussian", "truncated_gaussian", "square_root", "gamma", "torus", "ising", "ordinal", "mixed"}
            The second to the fourth are for non-negative data, and ``"ising"`` for zeros and ones. ``"mixed"`` reads
            each column's kind from its dtype: bool, ordered categorical, unordered categorical or text, or real.
        penalties : sequence of float, optional
            The default is 50 values, down from the least that gives no edge.
        objective : Exact, optional
            For a weight of your own, which sees the columns as standardized.
        standardize : bool, optional
            Whether columns are penalized as if they had a standard deviation of one. Angles and the columns of
            ``"ising"`` never are.
        ridge : float, optional
            The share by which each interaction's own curvature is inflated, which keeps the loss bounded. The
            default is zero with over twice as many rows as columns, and otherwise ``sqrt(log(d) / rows)``.
        select : {"ebic", "cv"}, optional
            Each judges graphs after refitting them: by the extended BIC, or by five-fold cross-validation.
        missing, seed, progress
            As for `fit`.

        Returns
        -------
        Graph
        """
        require_choice("family", family, FAMILIES)
        require_choice("select", select, ("ebic", "cv"))
        require_missing(missing)
        if ridge is not None and not (isinstance(ridge, Real) and 0 <= float(ridge) < np.inf):
            raise ScoreMatchingError(f"ridge={ridge!r} is not valid: pass a number of at least 0.")
        given, backend = None if penalties is None else _penalties(penalties), self._host.backend
        with self._host.isolated():
            columns = _read(backend, x, family, missing)
            require_room((50 if given is None else len(given)) * len(columns) ** 2, "Use fewer columns or penalties.")
            nodes, filled = make_nodes(backend, family, columns, objective, standardize)
            seen = ~np.isnan(np.stack([column.values for column in columns], 1))
            rows = Rows(nodes, filled, seen, ridge, generator(seed)).subset(seen.any(1))
            _warn_of_strangers(rows)
            return _select(rows, Interactions(family, rows), given, select, progress)


def _select(rows: Rows, report: Interactions, given: np.ndarray | None, select: str, progress: bool | None) -> Graph:
    lasso = rows.lasso() if given is None else rows.lasso(given.min())
    penalties, blocks = lasso.default_penalties() if given is None else given, rows.nodes.blocks
    order, interactions = np.argsort(-penalties), np.empty((len(penalties), *blocks.apart.shape))
    with progress_bar(progress, "path", len(order)) as bar:
        for index, solution in zip(order, lasso.path(penalties[order]), strict=True):
            interactions[index] = report.in_units(solution)
            bar.update()
    criterion, found = np.full(len(order), np.inf), []
    for index, each in zip(order, refits(lasso, rows, (interactions != 0)[order] & blocks.apart), strict=False):
        criterion[index] = each.criterion
        found.append(each.solution)
    if not found:
        raise ScoreMatchingError("Every graph on the path is too dense to refit on these rows. Use larger penalties.")
    if select == "cv":
        criterion[order[: len(found)]] = cross_validate(rows, penalties[order])[: len(found)]
    best = int(criterion[order].argmin())
    if best == len(found) - 1 < len(order) - 1:
        warn("The selected graph is the densest that these rows can refit, so it may lack edges.")
    refit = polished(lasso, found[best], interactions[order[best]] != 0)
    if not refit.converged:
        raise lasso.runaway(refit, "without a penalty")
    refitted, strengths = report.in_units(refit), report.strengths(refit)
    return Graph(
        penalties,
        interactions,
        criterion,
        int(order[best]),
        refitted,
        rows.nodes.names,
        strengths,
        report.scale,
        report.signed,
    )


def _read(backend: Backend, x: Any, family: str, missing: str) -> list[Column]:
    columns = read_columns(x, "x", family not in KINDS)
    if len(columns) < 2 or len(columns[0].values) < _MIN_ROWS:
        raise ScoreMatchingError(f"x must be a table with at least {_MIN_ROWS} rows and 2 columns.")
    if len({column.label for column in columns}) < len(columns):
        raise ScoreMatchingError("x has two columns with one name. Rename one.")
    for column in columns:
        label, gaps = f"Column {column.label!r}", np.isnan(column.values)
        require_finite(label, gaps & (missing == "raise"), "Drop such rows, or pass missing='marginalize'.")
        require_finite(label, np.isinf(column.values), "Drop such rows.")
        if gaps.all():
            raise ScoreMatchingError(f"x has no value in column {column.label!r}. Drop the column.")
        support = kind_of(family).support
        if (outside := ~support.contains(backend, column.values[:, None]) & ~gaps).any():
            raise ScoreMatchingError(f"{label} has data outside this family's support, {support}, in {where(outside)}.")
        if np.ptp(column.values[~gaps]) == 0:
            raise ScoreMatchingError(f"x is constant in column {column.label!r}. Drop the column.")
    return columns


def _warn_of_strangers(rows: Rows) -> None:
    names = rows.nodes.names
    if pairs := [f"{names[i]} and {names[j]}" for i, j in np.argwhere(np.triu(rows.together < LEAST_TOGETHER, 1))]:
        warn(
            f"Fewer than {LEAST_TOGETHER} rows have both of the columns {listed(pairs)}. The graph has no edge between "
            "them for that reason alone."
        )


def _penalties(given: Any) -> np.ndarray:
    values = np.atleast_1d(given.tolist() if hasattr(given, "tolist") else given)
    if (
        values.dtype.kind not in "iuf"
        or values.ndim != 1
        or not len(values)
        or not ((values >= 0) & (values < np.inf)).all()
    ):
        raise ScoreMatchingError("penalties must be a sequence of numbers of at least 0.")
    return values.astype(float)
