"""The likelihood of a planner's model: its routes, its starts and its peaks."""

from functools import cache, partial

import numpy as np

from sm_ppl.errors import Unreachable
from sm_ppl.estimation.minimum import rough_starts
from sm_ppl.estimation.newton import Tick
from sm_ppl.estimation.reduction import LinearTerm
from sm_ppl.normalizers.routes import Route
from sm_ppl.planning.peaks import Peaks
from sm_ppl.planning.planner import Planner
from sm_ppl.planning.routes import find_routes
from sm_ppl.surrogates.likelihood import Likelihood, values_at


def likelihood_peaks(planner: Planner, tick: Tick, *, sampled: bool) -> Peaks:
    """`sampled` says whether the whole posterior is wanted. It raises `Unreachable` where the likelihood is."""
    find = partial(find_routes, planner.function, planner.options.refine is True, sampled)
    routes = find()
    closed = [checks for route, checks in zip(routes, planner.checks, strict=True) if route.kind == "closed form"]
    if any(checks.is_kinked() for checks in closed):
        # Derivatives miss a kink's curvature. In a sum over nodes they miss as much again, which cancels that.
        find = partial(find, closed_forms=False)
        routes = find()
    try:
        return _by_routes(planner, routes, tick, sampled)
    except Unreachable:
        if not any(route.is_plane for route in routes):
            raise
    return _by_routes(planner, find(planes=False), tick, sampled)


def _by_routes(planner: Planner, routes: list[Route], tick: Tick, sampled: bool) -> Peaks:
    function, program, refit = planner.function, planner.program, planner.kept is not None

    def finite(starts: list[np.ndarray]) -> list[np.ndarray]:
        return [start for start in starts if all(checks.is_finite(start) for checks in planner.checks)]

    @cache
    def by_score() -> list[np.ndarray]:
        return [] if refit else finite(rough_starts(planner.reduced, tick))

    # Newton's steps on a table of statistics need no better start, and cost less than compiling the loss.
    shared = all(route.kind != "chains" and not route.density.batch_shape for route in routes)
    tabulated = shared and all(isinstance(term, LinearTerm) for term in function.terms)
    own = finite([program.start, program.near(program.start, 0)])[:1]
    starts = own if own and tabulated else by_score() or own
    if not starts:
        raise Unreachable(function.label, "the density is zero or infinite at some rows, as it can be on an edge")
    rules = [route.first_rule(values_at(function, starts[0]), planner.rng) for route in routes]
    peaks = Peaks(
        Likelihood(function, rules, starts[0]), planner.structure, starts, planner.rng, tick, jacobian=sampled
    )
    peaks.find(by_score, search=not refit)
    return peaks
