"""The likelihood of a planner's model: its routes, its starts and its peaks."""

from functools import cache, partial

import numpy as np

from sm_ppl.backends import Function
from sm_ppl.errors import Unreachable
from sm_ppl.estimation.linear import LinearTerm
from sm_ppl.estimation.minimum import rough_starts
from sm_ppl.estimation.newton import Tick
from sm_ppl.normalizers.components import Components, leaves_of
from sm_ppl.normalizers.gaussian import Gaussian
from sm_ppl.normalizers.routes import Route, find_route
from sm_ppl.normalizers.seen import first_rule, incomplete_rows
from sm_ppl.planning.ascent import Ascent
from sm_ppl.planning.peaks import Peaks
from sm_ppl.planning.planner import Planner
from sm_ppl.planning.routes import find_routes
from sm_ppl.shortcuts import Shortcut
from sm_ppl.surrogates.likelihood import Likelihood
from sm_ppl.tracing.fields import is_field
from sm_ppl.tracing.leaves import find_leaves
from sm_ppl.tracing.regression import Regression
from sm_ppl.tracing.validation import require_finite_arguments


def likelihood_peaks(planner: Planner, tick: Tick, *, sampled: bool) -> Peaks:
    """`sampled` says whether the whole posterior is wanted. It raises `Unreachable` where the likelihood is."""
    components = _components(planner)
    insist = planner.options.refine is True or planner.structure.needs_likelihood is not None
    find = partial(find_routes, planner.function, components.complete, insist, sampled)
    routes = find()
    closed = [checks for route, checks in zip(routes, planner.checks, strict=True) if route.kind == "closed form"]
    if not planner.structure.needs_likelihood and any(checks.is_kinked() for checks in closed):
        # Derivatives miss a kink's curvature. In a sum over nodes they miss as much again, which cancels that.
        find = partial(find, closed_forms=False)
        routes = find()
    try:
        return _by_routes(planner, routes, components, tick, sampled)
    except Unreachable:
        if not any(route.is_plane or route.kind == "gaussian" for route in routes):
            raise
    # A Gaussian's closed form needs a start that can be normalized, which a sum over nodes can find.
    other = find(planes=False) if any(route.is_plane for route in routes) else find(closed_forms=False)
    return _by_routes(planner, other, components, tick, sampled)


def _components(planner: Planner) -> Components:
    """Rules for the leaves of mixtures, of independent columns, and of priors with hyperparameters."""
    run, structure = planner.function.reader.run, planner.structure
    fields = [name for name in structure.priors if is_field(run.sites[name])]  # The program normalizes these itself.
    leaves = [leaf for block in structure.blocks for leaf in leaves_of(run, block)]
    leaves += [leaf for name in structure.priors if name not in fields for leaf in find_leaves(run, name) or []]
    if leaves:
        planner.require_all_rows("the model has normalizers inside its sites")
    return Components([first_rule(leaf, run.values, len(leaf.owners), planner.rng) for leaf in leaves])


def _by_routes(planner: Planner, routes: list[Route], components: Components, tick: Tick, sampled: bool) -> Peaks:
    function, program, refit = planner.function, planner.program, planner.kept is not None
    # Without its components' normalizers, a mixture's score would point to nonsense.
    scorable = bool(function.terms) and not any(leaf.run.sites[leaf.name].mixes for leaf in components.leaves)

    def finite(starts: list[np.ndarray]) -> list[np.ndarray]:
        return [start for start in starts if all(checks.is_finite(start) for checks in planner.checks)]

    @cache
    def by_score() -> list[np.ndarray]:
        return finite(rough_starts(planner.reduced, tick)) if scorable and not refit and not program.walls else []

    # Newton's steps on a table of statistics need no better start, and cost less than compiling the loss.
    shared = all(route.kind not in ("chains", "gaussian") and not route.density.batch_shape for route in routes)
    tabulated = shared and not components.rules and all(isinstance(term, LinearTerm) for term in function.terms)
    tabulated |= not components.rules and all(isinstance(route.density, Regression) for route in routes)
    own = finite([program.start, program.near(program.start, 0)][:: 1 if scorable else -1])[:1]
    starts = own if own and tabulated else by_score() or own
    if not starts:
        if planner.structure.needs_likelihood:
            require_finite_arguments(
                program, function.label, [p.argument for t in function.terms for p in t.block.parts]
            )
        raise Unreachable(function.label, "the density is zero or infinite at some rows, as it can be on an edge")
    values = components.values(program.at(planner.backend.array(starts[0])).values)
    rules = [route.first_rule(values, planner.rng) for route in routes]
    if not all(rule.is_finite(values) for rule in rules if isinstance(rule, Gaussian)):
        raise Unreachable(function.label, "its density cannot be normalized at the start")
    likelihood = Likelihood(function, [*rules, *components.rules], starts[0])
    likelihood, starts = _with_incomplete_rows(planner, likelihood, starts, by_score, tick, sampled)
    peaks = Peaks(likelihood, planner.structure, starts, planner.rng, tick, jacobian=sampled)
    peaks.find(by_score, search=not refit)
    return peaks


def _with_incomplete_rows(
    planner: Planner, filled: Likelihood, starts: list[np.ndarray], more_starts: Function, tick: Tick, sampled: bool
) -> tuple[Likelihood, list[np.ndarray]]:
    """From the likelihood that takes every row for complete, the true one and starts for it."""
    backend, wholes = planner.backend, [part.rule for part in filled.parts]
    counted = [backend.numpy(part.term.sample.count) > 0 for part in filled.parts]
    routes = [
        find_route(each, 1)
        for rule, own in zip(wholes, counted, strict=True)
        for each in incomplete_rows(rule.density, own)
    ]
    if not routes:
        return filled, starts
    if any(part.block.marginal for part in filled.parts) and planner.kept is None:
        # Missing cells have a mass only where the density is proper, and can be drawn only near the answer.
        first = Ascent(filled, planner.structure, starts, planner.rng, tick, jacobian=sampled)
        first.find(more_starts, search=any(route.kind == "chains" for route in routes))
        starts = [first.best]
        planner.plan.note(Shortcut.ONE_START, "from the peak with the gaps filled in")
    values = filled.values_at(starts[0])
    rules = [first_rule(route.density, values, 1, planner.rng) for route in routes]
    return filled.with_rules([*wholes, *rules, *filled.components.rules]), starts
