"""The true likelihood of the scored sites, with their normalizers summed numerically."""

import numpy as np

from sm_ppl.backends import Array, Function, Values
from sm_ppl.densities.base import Context
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.reduction import MAX_TABLE, LinearTerm
from sm_ppl.estimation.terms import ModelTerm
from sm_ppl.normalizers.quadrature import Rule, exact_rule, pointwise
from sm_ppl.normalizers.simulation import LEAST_EFFECTIVE_SHARE, is_tame
from sm_ppl.shortcuts import Failed, Shortcut
from sm_ppl.surrogates.base import Surrogate
from sm_ppl.tracing.conditional import density_of
from sm_ppl.tracing.densities import Shared
from sm_ppl.tracing.program import Run


class Likelihood(Surrogate):
    """The negative log likelihood, with a rule for each block."""

    method = "likelihood"

    def __init__(self, function: EstimatingFunction, rules: list[Rule], start: np.ndarray | None, reason: str) -> None:
        self.function, self.rules, self.reason, self.informed = function, rules, reason, start is not None
        self.start = function.program.start if start is None else start
        self.cost = sum(rule.size for rule in rules)
        self.summary = f"the likelihood, with Z {' and '.join(rule.source for rule in rules)}, because {reason}"
        self._energies = list(map(_energy, function.terms, rules))

    @classmethod
    def by_grid(cls, function: EstimatingFunction, start: np.ndarray | None, reason: str) -> "Likelihood | None":
        """The likelihood, if every block is small enough to sum over."""
        values = values_at(function, function.program.start if start is None else start)
        rules = [exact_rule(density_of(term.run, term.block, [values]), [values], term.rows) for term in function.terms]
        found = [rule for rule in rules if rule]
        return cls(function, found, start, reason) if len(found) == len(rules) else None

    def energy(self, run: Run) -> Array:
        return sum(energy(run) for energy in self._energies)

    def verified(self, points: np.ndarray) -> "Likelihood | None":
        values = [values_at(self.function, point) for point in points]
        rules = []
        for term, rule in zip(self.function.terms, self.rules, strict=True):
            if not rule.density.is_right_at(values):
                raise Failed(Shortcut.SHARED_DENSITY, "the rows' densities differ at the answer")
            if rule.halvings is None:
                finer = rule if all(is_tame(rule.weights(each), LEAST_EFFECTIVE_SHARE) for each in values) else None
            else:
                finer = exact_rule(rule.density, values, term.rows, rule.halvings)
            if finer is None:
                return None
            rules.append(rule if finer.halvings == rule.halvings else finer)
        return self if rules == self.rules else Likelihood(self.function, rules, points.mean(0), self.reason)


def values_at(function: EstimatingFunction, point: np.ndarray) -> Values:
    return function.program.at(function.backend.array(point)).values


def _energy(term: ModelTerm, rule: Rule) -> Function:
    """For an exponential family that rows share, the nodes' statistics are computed once."""
    backend, (x, count, *_), family = term.backend, term.sample, None
    # A linear score leaves the log density free to hold any function of the parameters alone, which cancels.
    if isinstance(term, LinearTerm) and rule.size and rule.rows == 1 and rule.size * term.family.size <= MAX_TABLE:
        family = term.family if term.family.standalone else Shared.find(term.run, term.block)
    if family is None:
        return lambda run: -count @ pointwise(rule, x, run.values)

    def tabulate(points: Array) -> tuple[Array, Array]:
        zeros = 0 * points[:, :1] + backend.array(np.zeros(family.size))
        return backend.value_and_grad(lambda natural: family.log_density(natural, points, Context()))(zeros)

    def prepare() -> tuple[Array, ...]:
        (base, table), own = tabulate(rule.points[:, 0]), tabulate(x)[1]
        rows = backend.xp.sum(count)
        return base + rule.log_weights[:, 0], table - count @ own / rows, rows[None]

    base, table, rows = backend.compile(prepare)()
    return lambda run: rows[0] * backend.logsumexp(table @ family.natural(run) + base)
