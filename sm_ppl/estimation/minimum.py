"""The minimum of the loss, without any prior."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.backends.linalg import Spectrum
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.linear import LinearTerm
from sm_ppl.estimation.newton import Minimum, Tick, minimize
from sm_ppl.estimation.search import Search
from sm_ppl.shortcuts import Failed, Shortcut
from sm_ppl.tracing.validation import require_finite_arguments

_RANDOM_STARTS = 4
_ROUGH_STEPS = 30
_TIE = 1e-7
"""The relative difference below which two minima are the same."""

_MAX_PILOT_RATIO = 4
"""How far the pilot's curvature may be from its share of the whole, as a factor, in any direction."""

_SPIKE_ROWS, _MIN_ROWS_FOR_SPIKE = 10, 50
"""A minimum is a spike if fewer effective rows than the first hold all the gain, among at least the second.
Among under 120 rows the first falls in proportion."""

_PILOT_STEPS = 20
"""Steps on long data that are steered by the pilot's curvature, before that of all the rows takes over."""


def local_minima(function: EstimatingFunction, tick: Tick, search: bool) -> list[Minimum]:
    """Minimize from the model's start and, unless that is proved to be enough, from other starts too.

    With `search` it also scans along each coordinate, as it takes to find a frequency.
    """
    program, found = function.program, list[Minimum]()
    convex = all(term.objective.convex for term in function.terms)
    for start in _starts(function, tick):
        if not all(np.isfinite(part).all() for part in function.value_and_grad(start)):
            continue
        minimum = _descend(function, start, tick)
        if minimum.converged and not minimum.edge.any() and convex and _is_convex(function, minimum.point):
            function.backend.plan.note(Shortcut.ONE_START, "the loss is proved to be convex")
            return [minimum]
        found.append(minimum)
        values = sorted(each.value for each in found if each.converged)
        if len(values) > 1 and _tied(values[0], values[1]) and len(found) > 2:
            break
    if not found:
        function.require_finite(program.start)
        scored = [part.argument for term in function.terms for part in term.block.parts]
        require_finite_arguments(program, f"{function.label} cannot be scored", scored)
        raise ScoreMatchingError(f"{function.label}: the loss is not finite at the start. Set init=.")
    return found + (_scanned(function, best, tick) if search and (best := best_minimum(function, found)) else [])


def rough_starts(function: EstimatingFunction, tick: Tick) -> list[np.ndarray]:
    """For the likelihood: about where the loss is least, where the score is a Gaussian's, and the model's own."""
    program, found = function.program, list(islice(_starts(function, tick), 2))[::-1]
    if all(np.isfinite(part).all() for part in function.value_and_grad(found[0])):
        constrained, curvature = program.flags("constrained"), lambda point, _: _curvature(function, point, False)
        minimum = minimize(function.value_and_grad, curvature, found[0], constrained, tick, 1e-7, _ROUGH_STEPS)
        if minimum.converged:
            found.insert(0, np.where(minimum.edge, program.start, minimum.point))

    def tamed(point: np.ndarray) -> np.ndarray:
        """A coordinate that has run off to where the score no longer depends on it is no guide."""
        gram, size = function.gram(point)
        return np.where(np.diag(gram) * (point - program.start) ** 2 > 1e-20 * size, point, program.start)

    return list({start.tobytes(): start for start in [*map(tamed, found[:-1]), program.start]}.values())


def best_minimum(function: EstimatingFunction, found: list[Minimum]) -> Minimum | None:
    for minimum in sorted((each for each in found if each.converged), key=lambda each: each.value):
        if not _is_spike(function, minimum.point):
            # Of equivalent minima, the first is the nearest to the user's start.
            return next(each for each in found if each.converged and _tied(minimum.value, each.value))
    return None


def over_all_rows(function: EstimatingFunction, start: np.ndarray, tick: Tick) -> Minimum:
    """Go on from the pilot's minimum, to that of long data."""
    if not function.absorbed:
        share, constrained = sum(function.rows) / sum(function.pilot.rows), function.program.flags("constrained")
        matrix, size = _curvature(function.pilot, start, True)
        guide = share * matrix, share * size
        minimum = minimize(function.value_and_grad, lambda *_: guide, start, constrained, tick, iterations=_PILOT_STEPS)
        if minimum.converged and pilot_is_typical(function, minimum.point):
            return minimum
        start = minimum.point
    minimum = _descend(function, start, tick)
    if not minimum.converged:
        raise Failed(Shortcut.BATCHES, "a sample of the rows did not lead to a minimum over all of them")
    return minimum


def pilot_is_typical(function: EstimatingFunction, point: np.ndarray) -> bool:
    """Whether the pilot holds its share of the curvature in every direction."""
    root = Spectrum.of(function.gram(point).matrix).inverse_root
    shares = np.linalg.eigvalsh(root.T @ function.pilot.gram(point).matrix @ root)
    ratios = shares * sum(function.rows) / sum(function.pilot.rows)
    return bool(((ratios > 1 / _MAX_PILOT_RATIO) & (ratios < _MAX_PILOT_RATIO)).all())


def _scanned(function: EstimatingFunction, best: Minimum, tick: Tick) -> list[Minimum]:
    """The minima below `best` that a search finds."""

    def descend(start: np.ndarray) -> Minimum | None:
        minimum = _descend(function, start, tick)
        return minimum if minimum.converged and not _is_spike(function, minimum.point) else None

    # A row adds about a half to the log likelihood's dependence on a scale, and its share of this size to the loss.
    unit = _curvature(function, best.point, False)[1] / sum(function.rows)
    search = Search(function, function.values, descend, function.cost, unit, np.random.default_rng(0), scatter=False)
    return [each for each in search.run([best], best.point) if each.value < best.value]


def _descend(function: EstimatingFunction, start: np.ndarray, tick: Tick) -> Minimum:
    constrained = function.program.flags("constrained")
    return minimize(function.value_and_grad, partial(_curvature, function), start, constrained, tick)


def _curvature(function: EstimatingFunction, point: np.ndarray, full: bool) -> tuple[np.ndarray, float]:
    """The Gauss-Newton matrix or, with `full`, the Hessian where the features see anything and it is positive."""
    gram, squares = function.gram(point)
    size = max(squares, 1e-300) + (not function.quadratic) * sum(function.rows)
    if full and np.isfinite(gram).all():
        root = Spectrum.of(gram).inverse_root
        inner = root.T @ function.hessian(point) @ root
        if np.isfinite(inner).all() and np.linalg.eigvalsh(inner).min(initial=1) > 0.01:
            return gram @ root @ inner @ root.T @ gram, size
    return gram, size


def _tied(a: float, b: float) -> bool:
    return abs(a - b) <= _TIE * abs(a)


def _is_convex(function: EstimatingFunction, point: np.ndarray) -> bool:
    """Whether a loss that is convex in the log density is so in the point, or in natural parameters that are free."""
    terms = [term for term in function.terms if isinstance(term, LinearTerm)]
    if len(terms) < len(function.terms):
        return False
    rank = Spectrum.of(function.gram(point).matrix).nonzero.sum()
    return rank == sum(term.family.size for term in terms) or function.affine


def _starts(function: EstimatingFunction, tick: Tick) -> Iterator[np.ndarray]:
    program, backend, constrained = function.program, function.backend, function.program.flags("constrained")
    yield program.start
    start = program.near(program.start, 0)
    targets = [term.gaussian_features() for term in function.terms]
    if all(target is not None for target in targets):
        # A density far narrower than the data has a spurious minimum at every cluster of rows. Matching
        # the score of a Gaussian has none, and brings the start to the data's location and scale.
        def distance(point: Array) -> Array:
            gap = function.features(point, 0.0, function.reader.held) - backend.xp.concat(targets)
            return gap @ gap / 2

        both = backend.on_numpy(backend.compile(backend.value_and_grad(distance)))
        size = float(sum(target @ target for target in targets))
        start = minimize(
            both, lambda point, _: (function.gram(point).matrix, size), start, constrained, tick, 1e-3, 60
        ).point
    yield start
    for seed in range(1, 1 + _RANDOM_STARTS):
        # Steps of a quarter of the features' size, which do not depend on units.
        gram, squares = function.gram(start)
        with np.errstate(all="ignore"):
            reach = np.nan_to_num(np.sqrt(squares / len(start) / np.diag(gram)), posinf=1) / 2
        yield start + np.where(constrained, np.minimum(reach, 1), reach) * program.near(0 * start, seed, 1)


def _is_spike(function: EstimatingFunction, point: np.ndarray) -> bool:
    """Whether a few of many rows account for all that the loss gains, as when a scale has collapsed on them."""
    for term in function.terms:
        if not isinstance(term, LinearTerm) and term.objective.quadratic and term.rows >= _MIN_ROWS_FOR_SPIKE:
            gain = np.maximum(-term.row_losses(function.program.at(function.backend.array(point))), 0)
            count = function.backend.numpy(term.sample.count)
            if (count @ gain) ** 2 < min(_SPIKE_ROWS, term.rows / 12) * (count * np.minimum(count, 1)) @ gain**2:
                return True
    return False
