"""Whether the likelihood is within reach, from costs that are known before any of its work is done."""

from math import prod

from sm_ppl.backends import Function
from sm_ppl.errors import Unreachable
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.linear import LinearTerm
from sm_ppl.estimation.terms import ModelTerm
from sm_ppl.normalizers.routes import Route, find_route, require_density
from sm_ppl.tracing.conditional import density_of
from sm_ppl.tracing.regression import Regression

MAX_DIMENSION = 32
"""The most continuous values in a row that importance sampling is trusted with, unless refine=True asks."""

MAX_CHAIN_NUMBERS = 5_000_000
"""The most numbers that Markov chains draw for a normalizer."""

MAX_NEWTON_WORK = 100_000_000
"""The most terms of a normalizer times parameters: the cost of one Hessian."""

MAX_SAMPLER_WORK = 3_000_000
"""The same for each step of a sampler, where the terms are those of the smallest stand-in that is likely to hold."""

_INSIST = "Pass refine=True to pay that cost."


def find_routes(
    function: EstimatingFunction, complete: Function, insist: bool, sampled: bool, **allowed: bool
) -> list[Route]:
    """Where each block's Z is to come from. Without `insist`, one that is too dear is `Unreachable`.

    `complete` normalizes the leaves of a run, and `allowed` is as for `find_route`.
    """
    routes = []
    for term, rows in zip(function.terms, function.rows, strict=True):
        others = [complete(term.program.probe(1)).values]
        density = require_density(density_of(complete(term.run), term.block, others), term.block)
        routes.append(find_route(Regression.find(density) or density, rows, **allowed))
        if routes[-1].terms and prod(density.batch_shape) > 1 and function.pilot is not function:
            raise Unreachable(term.block.label, "the data is long, and each row has a normalizer of its own")
        if not insist and (reason := _too_dear(routes[-1], term, rows, sampled)):
            raise Unreachable(term.block.label, reason, _INSIST)
    return routes


def _too_dear(route: Route, term: ModelTerm, rows: float, sampled: bool) -> str | None:
    block, size = term.block, len(term.program.start)
    dimension, shared = block.support.dimension(block.width), not route.density.batch_shape
    if route.kind == "importance" and dimension > MAX_DIMENSION:
        return f"a row has {dimension} continuous values, past the {MAX_DIMENSION} that importance sampling takes"
    if route.kind == "chains" and route.terms * block.width > MAX_CHAIN_NUMBERS:
        return (
            f"its normalizer needs {route.terms * block.width:,} numbers from Markov chains, past {MAX_CHAIN_NUMBERS:,}"
        )
    if route.terms * size > MAX_NEWTON_WORK and not isinstance(route.density, Regression):
        return (
            f"its normalizer has {route.terms:,} terms for each of {size:,} parameters, past {MAX_NEWTON_WORK:,} in all"
        )
    work = int(min(route.terms, 2 * size**3 / rows) * size * (1 if isinstance(term, LinearTerm) else 8))
    if sampled and shared and work > MAX_SAMPLER_WORK:
        return f"each step of a sampler would sum {work:,} numbers for its normalizer, past {MAX_SAMPLER_WORK:,}"
    return None
