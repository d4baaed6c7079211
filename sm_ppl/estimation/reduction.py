"""Reducing the data of an exponential family once, so that later steps do not run the model on its rows."""

from collections.abc import Sequence

from sm_ppl.backends import Array, Unsupported
from sm_ppl.backends.linalg import BUDGET
from sm_ppl.estimation.linear import LinearTerm, QuadraticTerm, StandaloneTerm
from sm_ppl.estimation.stored import MergedTerm, Repeats, TabulatedTerm
from sm_ppl.estimation.terms import ModelTerm
from sm_ppl.shortcuts import Shortcut
from sm_ppl.tracing.densities import Declared, InValues, Natural, Shared
from sm_ppl.tracing.fields import Nodes

MAX_TABLE = 60_000_000
"""The most numbers in a stored table of statistics: 480 MB."""


def linear_terms(terms: Sequence[ModelTerm]) -> list[ModelTerm]:
    """Each term, as a `LinearTerm` if it is proved to be one."""
    return [LinearTerm(term, family) if (family := _exponential_family(term)) else term for term in terms]


def reduce_terms(terms: Sequence[ModelTerm], long: bool) -> list[ModelTerm]:
    """The fastest equivalent of each of `linear_terms`. On `long` data a term can absorb its rows only if all do."""
    absorb = not long or all(isinstance(term, LinearTerm) and term.objective.quadratic for term in terms)

    def reduced(term: LinearTerm) -> ModelTerm:
        family = term.family
        # Passes over parameters cost less than setting up passes over rows, until both are many.
        if not family.standalone and term.cost * family.size > BUDGET / 4:
            family = Shared.find(term.run, term.block) or family
        if term.objective.quadratic and absorb:
            quadratic = QuadraticTerm((StandaloneTerm if family.standalone else LinearTerm)(term, family))
            return (
                quadratic
                if quadratic.finite
                else ModelTerm(term.run, term.block, term.objective, term.scales, term.sample)
            )
        linear = LinearTerm(term, family)
        if term.objective.discrete and isinstance(term.block, Nodes) and _is_small(linear):
            return MergedTerm.of_nodes(linear)
        if not (term.objective.discrete and family.standalone):
            return linear
        if long:
            return StandaloneTerm(term, family)
        repeats = Repeats.of(term.backend.numpy(term.sample.x))
        if 2 * len(repeats.examples) > len(repeats.owners):
            return _held(term, family)
        return MergedTerm(StandaloneTerm(term, family), _held(repeats.distinct(term), family), repeats)

    return [reduced(term) if isinstance(term, LinearTerm) else term for term in terms]


def _held(term: ModelTerm, family: Natural) -> LinearTerm:
    standalone = StandaloneTerm(term, family)
    return TabulatedTerm.of(standalone) if _is_small(standalone) and not standalone.by_column else standalone


def _is_small(term: LinearTerm) -> bool:
    return len(term.sample.x) * term.width * term.family.size <= MAX_TABLE


def _exponential_family(term: ModelTerm) -> Natural | None:
    """The term's density in parameters that its features are proved to be linear in, if there are any."""
    backend, run, sample = term.backend, term.run, term.sample
    if not backend.plan.allows(Shortcut.REDUCTION) or term.block.moves:
        return None
    family, subject = InValues(run, term.block), f"{Shortcut.REDUCTION}, for {term.block.label.lower()}"

    def log_density(values: Array) -> Array:
        return term.frozen(values, sample, family).log_density(sample.x)

    def features(values: Array) -> Array:
        return term.objective.features(term.frozen(values, sample, family), sample.x, sample.noise)

    try:
        if declared := Declared.find(run, term.block):
            backend.plan.note(subject, "its statistics are proved to read no parameter")
            return declared
        # The first proof is the cheaper. The second allows for a term in the parameters alone.
        natural = family.natural(run)
        if (
            not (term.density.has_values and backend.has_degree(log_density, natural, 1))
            and backend.degree(features, natural) > 1
        ):
            raise Unsupported("its operations do not show its score to be linear in the parameters")
    except Unsupported as reason:
        backend.plan.note(subject, f"not taken, because {reason}")
        return None
    backend.plan.note(subject, "its score is proved to be linear in the parameters")
    return family
