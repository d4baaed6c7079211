"""The families that `fit_graph` takes, as the kind of node that each column becomes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sm_ppl.backends import Backend
from sm_ppl.data.categories import Column
from sm_ppl.data.gaps import hot_deck
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.graphs.continuous import Continuous, Kind
from sm_ppl.estimation.graphs.discrete import Discrete
from sm_ppl.estimation.graphs.groups import Group, Nodes
from sm_ppl.objectives import Exact, PseudoLikelihood, choose_objective
from sm_ppl.supports import Box, Circular, Integers, Real
from sm_ppl.supports.integers import MAX_CATEGORIES

KINDS = {
    "gaussian": Kind(Real(), (1, 1)),
    "truncated_gaussian": Kind(Box(0.0), (1, 1)),
    "square_root": Kind(Box(0.0), (0.5, 0.5)),
    "gamma": Kind(Box(0.0), (0.5, 0)),
    "torus": Kind(Circular()),
    "ising": Kind(Integers(0, 1)),
}
"""The families whose columns are all of one kind."""

FAMILIES = (*KINDS, "ordinal", "mixed")


def kind_of(family: str) -> Kind:
    """That of the columns that hold plain numbers."""
    return KINDS.get(family, KINDS["gaussian"])


def make_nodes(
    backend: Backend, family: str, columns: Sequence[Column], objective: Any, standardize: bool
) -> tuple[Nodes, np.ndarray]:
    """The nodes, and the table as they take it, with its gaps filled for a start."""
    levels = np.array([_levels(family, column) for column in columns])
    x = np.stack([column.codes if count else column.values for column, count in zip(columns, levels, strict=True)], 1)
    real, kind, seen = np.flatnonzero(levels == 0), kind_of(family), ~np.isnan(x)
    chosen = choose_objective(
        objective, (kind if len(real) else Kind(Integers(0, levels.max() - 1))).layout(len(columns))
    )
    if not isinstance(chosen, Exact | PseudoLikelihood):
        raise ScoreMatchingError(f"fit_graph takes Exact, or PseudoLikelihood for discrete columns, but not {chosen}.")
    scale = np.nanstd(x[:, real], 0) if standardize and kind.powers else np.ones(len(real))
    centre = np.nanmean(x[:, real], 0) if isinstance(kind.support, Real) and objective is None else 0
    x[:, real] = (x[:, real] - centre) / scale
    x, groups = x if seen.all() else hot_deck(x, seen), list[Group]()
    if isinstance(chosen, Exact):
        groups.append(Continuous(backend, kind, chosen, real, x[:, real], scale))
    # Ordinal columns share a group with those of up to twice as many levels.
    unordered = np.array([family == "mixed" and column.kind == "unordered" for column in columns]) & (levels > 2)
    shapes = np.where(unordered, -levels, np.ceil(np.log2(np.maximum(levels, 1))))
    for shape in np.unique(shapes[levels > 0]):
        own = np.flatnonzero(shapes == shape)
        groups.append(Discrete(backend, own, x[:, own], shape > 0, standardize and family != "ising"))
    return Nodes(groups, [column.label for column in columns]), x


def _levels(family: str, column: Column) -> int:
    """How many a column has, or zero if it is continuous."""
    count = column.distinct
    if family in KINDS or (family == "mixed" and column.kind == "number" and count > 2):
        return 2 * (family == "ising")
    if family == "ordinal" and column.kind == "unordered" and count > 2 and not column.is_numeric:
        raise ScoreMatchingError(
            f"Column {column.label!r} has categories with no order. Make it an ordered categorical, or use "
            "family='mixed'."
        )
    if count > MAX_CATEGORIES:
        remedy = "Merge some" if column.kind == "unordered" else "Merge some, pass it as numbers with family='mixed'"
        raise ScoreMatchingError(
            f"Column {column.label!r} has {count:,} distinct values, past the {MAX_CATEGORIES} that a discrete node "
            f"may have. {remedy}, or drop the column."
        )
    return count
