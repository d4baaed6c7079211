"""The minimum of the loss, once the density has passed its checks there."""

from collections.abc import Sequence

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.backends.linalg import Columns, Spectrum
from sm_ppl.errors import Uncalibrated
from sm_ppl.estimation.dependence import Units
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.minimum import best_minimum, local_minima, over_all_rows
from sm_ppl.estimation.newton import Minimum, Tick
from sm_ppl.estimation.terms import ModelTerm
from sm_ppl.planning.checks import Checks
from sm_ppl.planning.edges import require_harmless_zeros
from sm_ppl.tracing.labels import name_entries

_FEW_SCORES = 5
"""The effective number of rows whose scores must move with a parameter that moves many rows' densities."""

_MANY_DENSITIES = 10
"""How many times more rows' densities than scores a parameter moves, if it only weighs separated modes."""


def checked_minimum(function: EstimatingFunction, checks: Sequence[Checks], tick: Tick, search: bool) -> Minimum:
    pilot, program = function.pilot, function.program
    found = local_minima(pilot, tick, search)
    minimum = best_minimum(pilot, found)
    # A parameter that ran off may have taken the evidence with it.
    last = minimum or min(found, key=lambda each: np.nan_to_num(each.value, nan=np.inf))
    gram, start = pilot.gram(last.point).matrix, program.near(program.start, 0)
    lost = last.edge | last.loose | ~(np.diag(gram) > 0)
    point = np.where(lost, start, last.point)
    for each in checks:
        smoothness = each.smoothness
        if not pilot.affine:  # Otherwise no kink can move, and the check at the start has seen them all.
            each.require_local(point)
            smoothness.check(point)
        if minimum is None or lost.any() or not Spectrum.of(gram).nonzero.all():
            smoothness.check_far(start)
        if minimum is not None:
            smoothness.check_reach(point)
            each.require_resolved(point)
    _require_mode_weights(pilot, last.point)
    if minimum is not None:
        require_harmless_zeros(pilot, minimum.point)
        return minimum if pilot is function else over_all_rows(function, minimum.point, tick)
    loose = np.any([each.loose for each in found], axis=0)
    if loose.any():
        raise Uncalibrated(
            f"{function.label}: the loss is unbounded below in {name_entries(program, loose)}. There may be too few "
            "rows, columns that are collinear, or data so far from zero that it needs centring."
        )
    remedy = "sm.Denoising" if function.quadratic else "sm.PseudoLikelihood"
    raise Uncalibrated(
        f"{function.label}: the optimizer did not converge from any start. The loss may be unbounded below, as with "
        f"too few rows, or when a scale shrinks onto a few of them. Give starting values with init=, or use {remedy}."
    )


def _require_mode_weights(function: EstimatingFunction, point: np.ndarray) -> None:
    """Refuse parameters that move the density of many rows, but the score of hardly any."""
    program = function.program
    terms = [term for term in function.terms if term.objective.quadratic and not term.block.summed]
    if not terms:
        return
    # An optimizer may have run far along a direction where the loss is nothing but rounding.
    gram, size = function.gram(point)
    faint = ~(np.diag(gram) > 1e-20 * size)
    point = np.where(faint & (np.abs(point) > 1e3), program.start, point)

    def is_spread(units: Units) -> list[bool]:
        squares = np.square(function.gradients(units, point))
        return [(_FEW_SCORES * squares.max(0) < units.copies @ squares).all()]

    if not faint.any() and function.dependence.fold(is_spread)[0]:
        return
    scores, densities = np.sum([_rows_moved(term, point) for term in terms], axis=0)
    if (blind := (scores < _FEW_SCORES) & (densities > _MANY_DENSITIES * np.maximum(scores, 2))).any():
        raise Uncalibrated(
            f"{function.label}: the score does not identify {program.names(blind)}, which sets the relative "
            "weight of separated modes with almost no data between them. Use the likelihood, as the defaults do, "
            "or hold it with params=."
        )


def _rows_moved(term: ModelTerm, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each parameter, Kish's effective number of the rows whose scores it moves, and whose densities."""
    backend, sample = term.backend, term.sample
    count = backend.numpy(sample.count)
    others = backend.array(np.random.default_rng(0).permutation(backend.numpy(sample.x)))
    copies = np.maximum(count, 1)

    def contrast(point: Array) -> Array:
        log_density = term.block.log_density(term.program.at(point))
        return log_density(sample.x) - log_density(others)

    def effective_rows(sizes: np.ndarray) -> np.ndarray:
        each = count / copies * sizes
        shares = each / np.maximum(each.max(1, keepdims=True), 1e-300)
        return (shares @ copies) ** 2 / np.maximum(np.square(shares) @ copies, 1)

    scores, totals = [], []
    for _, columns, features in term.feature_jacobian.batches(point, sample):
        scores.append(effective_rows(np.square(columns).sum(2)))
        totals.append(np.square(columns).sum((1, 2)) / max(np.square(features).sum(), 1e-300))
    slopes = Columns(backend, lambda p: backend.linearize(contrast, p)[::-1], term.cost)(point)[0]
    # Rounding is all that is left of a change that cancels.
    changes = np.square(np.nan_to_num(slopes) * (np.abs(slopes) > 1e-12))
    return np.concatenate(scores) * (np.concatenate(totals) > 1e-20 * changes.mean(1)), effective_rows(changes)
