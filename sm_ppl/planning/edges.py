"""Rows on the edge of a continuous support, where a density has no mass."""

import numpy as np

from sm_ppl.backends import Backend
from sm_ppl.backends.linalg import Spectrum
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.supports import Box, Region, Simplex
from sm_ppl.supports.box import SINGLE_PRECISION
from sm_ppl.supports.product import pieces_of
from sm_ppl.tracing.blocks import Block

_PILE = 4
"""How many times more rows than lie next to an edge make a pile on it. Rounding puts about as many in each place."""

_MIN_PILE = 0.01
_FINE = 1e-3
"""Beside distances this small, as a share of the median one, rows on the edge may be only nearer still."""

_RESAMPLES = 8

MAX_SHIFT = 1.5
"""How far the values that zeros stand for may move an estimate, in standard errors."""


def require_no_pile(backend: Backend, block: Block, x: np.ndarray) -> None:
    for support, columns in pieces_of(block.support, block.width):
        own = x[:, columns]
        if isinstance(support, Region):
            distances = [(columns[0], backend.numpy(support.depth(backend, backend.array(own))))]
        elif isinstance(support, Box):
            ends = [(own - support.lower, support.lower), (support.upper - own, support.upper)]
            gaps = [gap * (gap > SINGLE_PRECISION * abs(bound)) for gap, bound in ends if np.isfinite(bound)]
            distances = [pair for gap in gaps for pair in zip(columns, gap.T, strict=True)]
        else:
            distances = list(zip(columns, own.T, strict=True)) if isinstance(support, Simplex) else []
        for column, distance in distances:
            if _is_pile(distance):
                kind = "exact zeros" if isinstance(support, Simplex) else "censored or rounded values"
                raise ScoreMatchingError(
                    f"{block.label} has {np.mean(distance <= 0):.0%} of its rows on the edge of its support, "
                    f"{support}, in column {column}. A density has no mass there, so it cannot describe {kind}. "
                    "Use sm.Censored for values at a limit, or the host's ZeroInflatedDistribution for true zeros."
                )


def _is_pile(distance: np.ndarray) -> bool:
    """Whether more rows lie on an edge than rounding explains, or than a density that is infinite there."""
    on, inside = np.sum(distance <= 0), np.sort(distance[distance > 0])
    if not len(inside) or on <= max(_PILE * (np.sum(inside < 2.5 * inside[0]) + 1), _MIN_PILE * len(distance)):
        return not len(inside)
    ranks = np.array([0, max(on // 8, 5), min(2 * on, len(inside) // 2)])
    if inside[0] > _FINE * np.median(inside) or ranks[2] < 2 * ranks[1]:
        return True
    # Under such a density the share of rows within a distance is a power of it. A pile flattens that at the edge.
    near, far = np.diff(np.log(on + ranks)) / np.diff(np.log(inside[ranks]))
    return bool(far > 2.5 * near)


def require_harmless_zeros(function: EstimatingFunction, point: np.ndarray) -> None:
    """Zeros show that a composition's parts are not resolved below the least of them. Refuse where that matters.

    The estimate is moved as if the zeros were half that part, and as if the rows were shares of counts that small.
    """
    backend, rng = function.backend, np.random.default_rng(0)
    for term, sample in zip(function.terms, function.reader.held, strict=True):
        x, count = backend.numpy(sample.x), backend.numpy(sample.count)
        for support, columns in pieces_of(term.block.support, term.block.width):
            if not (isinstance(support, Simplex) and term.objective.uses_scales and (x[:, columns] == 0).any()):
                continue
            parts, root = support.project(np, x[:, columns]), Spectrum.of(function.hessian(point)).inverse_root
            least, tables = parts[parts > 0].min(), np.repeat(x[None], 2 + _RESAMPLES, 0)
            counts = rng.multinomial(round(1 / max(least, 1e-12)), parts, (_RESAMPLES, len(x)))
            tables[1:, :, columns] = support.project(np, np.r_[[np.where(parts > 0, parts, least / 2)], counts])
            moved = (term.row_gradients(point, 0 * point, sample._replace(x=backend.array(y))) for y in tables)
            influence = next(moved) @ root @ root.T
            filled, *resampled = (count @ each @ root @ root.T - count @ influence for each in moved)
            shift = (np.abs([filled, np.mean(resampled, 0)]) / np.sqrt(count @ influence**2 + 1e-300)).max()
            if shift > MAX_SHIFT:
                raise ScoreMatchingError(
                    f"{term.block.label} has exact zeros in {(parts == 0).any(1).mean():.1%} of its rows, and no part "
                    f"below {least:.2g}. That coarseness can move the estimate by {shift:.1f} standard errors. Merge "
                    "the rare parts or, for shares of a small count, model the counts themselves."
                )
