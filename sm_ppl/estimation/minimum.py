"""The minimum of the loss, without any prior."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.backends.linalg import Spectrum
from sm_ppl.errors import ScoreMatchingError, Uncalibrated
from sm_ppl.estimation.newton import Minimum, Tick, minimize
from sm_ppl.estimation.reduction import LinearTerm
from sm_ppl.estimation.total import Loss


def find_minimum(loss: Loss, tick: Tick) -> Minimum:
    """The minimum, once the density has passed its checks there."""
    program, found = loss.program, _search(loss, tick)
    minimum = _best(loss, found)
    # A parameter that ran off may have taken the evidence with it.
    last = minimum or min(found, key=lambda each: np.nan_to_num(each.value, nan=np.inf))
    lost = last.edge | last.loose | ~(np.diag(loss.gram(last.point)[0]) > 0)
    point = np.where(lost, program.near(program.start, 0), last.point)
    for smoothness in loss.smoothness:
        if not last.quadratic:
            smoothness.check(point)
        if minimum is None or lost.any() or not Spectrum.of(loss.gram(last.point)[0]).nonzero.all():
            smoothness.check_far(program.near(program.start, 0))
        if minimum is not None:
            smoothness.check_reach(point)
    _require_sight(loss, last.point)
    if minimum is not None:
        return minimum
    loose = np.any([each.loose for each in found], axis=0)
    if loose.any():
        raise Uncalibrated(
            f"{loss.label}: the loss is unbounded below in {program.names(loose)}. There may be too few rows, "
            "columns that are collinear, or data so far from zero that it needs centring."
        )
    remedy = "sm.Denoising" if loss.quadratic else "sm.PseudoLikelihood"
    raise Uncalibrated(
        f"{loss.label}: the optimizer did not converge from any start. The loss may be unbounded below, as with "
        f"too few rows, or when a scale shrinks onto a few of them. Give starting values with init=, or use {remedy}."
    )


def _require_sight(loss: Loss, point: np.ndarray) -> None:
    """Refuse parameters that move the density of many rows, but the score of hardly any."""
    terms = [term for term in loss.terms if term.objective.quadratic and not term.block.summed]
    if not terms:
        return
    # An optimizer may have run far along a direction where the loss is nothing but rounding.
    gram, features = loss.gram(point)
    faint = ~(np.diag(gram) > 1e-20 * features @ features)
    point = np.where(faint & (np.abs(point) > 1e3), loss.program.start, point)
    if not faint.any():
        squares = np.square(loss.unit_gradients(point, np.zeros(len(point))))
        if (squares.max(0) < 0.2 * squares.sum(0)).all():
            return
    scores, levels = np.sum([term.reach(point) for term in terms], axis=0)
    if (blind := (scores < 5) & (levels > 10 * np.maximum(scores, 2))).any():
        raise Uncalibrated(
            f"{loss.label}: the score does not identify {loss.program.names(blind)}, which sets the relative "
            "weight of separated modes with almost no data between them. Pass refine=True, or hold it with "
            "params=.",
            start=np.where(blind, loss.program.start, point),
        )


def _search(loss: Loss, tick: Tick) -> list[Minimum]:
    """Minimize from the model's start and, unless the loss proves quadratic, from other starts too."""
    program, rows = loss.program, sum(map(len, loss.units))

    def curvature(point: np.ndarray, full: bool) -> tuple[np.ndarray, float]:
        gram, features = loss.gram(point)
        size = max(features @ features, 1e-300) + (not loss.quadratic) * rows
        if full and np.isfinite(gram).all():
            # The Hessian, where the features see anything and it is positive.
            root, hessian = Spectrum.of(gram).inverse_root, loss.hessian(point)
            inner = root.T @ hessian @ root
            if np.isfinite(inner).all() and np.linalg.eigvalsh(inner).min(initial=1) > 0.01:
                return gram @ root @ inner @ root.T @ gram, size
        return gram, size

    found: list[Minimum] = []
    for start in _starts(loss, curvature, tick):
        if not all(np.isfinite(part).all() for part in loss.value_and_grad(start)):
            continue
        minimum = minimize(loss.value_and_grad, curvature, start, program.flags("constrained"), tick)
        if minimum.converged and minimum.iterations <= 4 and _is_quadratic(loss, minimum):
            return [minimum._replace(quadratic=True)]
        if minimum.converged and not minimum.edge.any() and _is_convex(loss, minimum.point):
            return [minimum]
        found.append(minimum)
        values = sorted(each.value for each in found if each.converged)
        if len(values) > 1 and _tied(values[0], values[1]) and len(found) > 2:
            break
    if not found:
        loss.explain_not_finite(program.start)
        raise ScoreMatchingError(f"{loss.label}: the loss is not finite at the start. Set init=.")
    return found


def _tied(a: float, b: float) -> bool:
    return abs(a - b) <= 1e-7 * abs(a)


def _is_convex(loss: Loss, point: np.ndarray) -> bool:
    """Whether the loss is convex in natural parameters that are all free at `point`, so that no start is better."""
    term = loss.terms[0]
    convex = len(loss.terms) == 1 and isinstance(term, LinearTerm) and term.objective.convex
    return convex and Spectrum.of(loss.gram(point)[0]).nonzero.sum() == term.view.size  # type: ignore[attr-defined]


def _is_quadratic(loss: Loss, minimum: Minimum) -> bool:
    other = loss.program.near(minimum.point, 0, 1.0)
    expected = loss.gram(minimum.point)[0] @ (other - minimum.point)
    return np.allclose(loss.value_and_grad(other)[1], expected, rtol=1e-5, atol=1e-9 * np.abs(expected).max())


def _starts(loss: Loss, curvature: Any, tick: Tick) -> Iterator[np.ndarray]:
    program, backend = loss.program, loss.backend
    yield program.start
    start = program.near(program.start, 0)
    targets = [term.gaussian_features() for term in loss.terms]
    if all(target is not None for target in targets):
        # A density far narrower than the data has a spurious minimum at every cluster of rows. Matching
        # the score of a Gaussian has none, and brings the start to the data's location and scale.
        def distance(point: Array) -> Array:
            gap = loss.features_at(point) - backend.xp.concat(targets)
            return gap @ gap / 2

        both = backend.on_numpy(backend.compile(backend.value_and_grad(distance)))
        size = float(sum(target @ target for target in targets))
        start = minimize(
            both,
            lambda point, _: (curvature(point, False)[0], size),
            start,
            program.flags("constrained"),
            tick,
            1e-3,
            60,
        ).point
    yield start
    for seed in range(1, 5):
        # Steps of a quarter of the features' size, which do not depend on units.
        gram, features = loss.gram(start)
        with np.errstate(all="ignore"):
            reach = np.nan_to_num(np.sqrt(features @ features / len(start) / np.diag(gram)), posinf=1) / 2
        yield start + np.where(program.flags("constrained"), np.minimum(reach, 1), reach) * program.near(
            0 * start, seed, 1
        )


def _best(loss: Loss, found: list[Minimum]) -> Minimum | None:
    converged = sorted((each for each in found if each.converged), key=lambda each: each.value)
    for minimum in converged:
        if not _is_spike(loss, minimum.point):
            # Of equivalent minima, the first is the nearest to the user's start.
            return next(each for each in found if each.converged and _tied(minimum.value, each.value))
    return None


def _is_spike(loss: Loss, point: np.ndarray) -> bool:
    """Whether a few of many rows account for all that the loss gains, as when a scale has collapsed on them."""
    run = loss.program.at(loss.backend.array(point))
    for term in loss.terms:
        if not isinstance(term, LinearTerm) and term.objective.quadratic and len(term.x) >= 50:
            gain = np.maximum(-loss.backend.numpy(term.count) * term.row_losses(run), 0)
            if gain.sum() ** 2 < 4 * (gain @ gain):
                return True
    return False
