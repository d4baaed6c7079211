"""The true likelihood of the scored sites, with their normalizers summed numerically."""

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.estimation.reduction import MAX_TABLE
from sm_ppl.estimation.terms import Term
from sm_ppl.estimation.total import Loss
from sm_ppl.normalizers.quadrature import Rule, exact_rule, pointwise
from sm_ppl.normalizers.simulation import is_tame
from sm_ppl.surrogates.adjusted import Calibration
from sm_ppl.tracing.linear import Shared
from sm_ppl.tracing.program import Run


class Likelihood(Calibration):
    """The negative log likelihood, with a rule for each block."""

    method = "likelihood"

    def __init__(self, loss: Loss, rules: list[Rule], start: np.ndarray | None) -> None:
        self.loss, self.rules, self.informed = loss, rules, start is not None
        self.start = loss.program.start if start is None else start
        self.cost = sum(rule.size for rule in rules)
        self._energies = list(map(_energy, loss.terms, rules))

    @classmethod
    def by_grid(cls, loss: Loss, start: np.ndarray | None) -> "Likelihood | None":
        """The likelihood, if every block is small enough to sum over."""
        program = loss.program
        values = program.at(loss.backend.array(program.start if start is None else start)).values
        rules = [exact_rule(each, [values], term.rows) for term, each in zip(loss.terms, loss.densities, strict=True)]
        found = [rule for rule in rules if rule]
        return cls(loss, found, start) if len(found) == len(rules) else None

    def energy(self, run: Run) -> Array:
        return sum(energy(run) for energy in self._energies)

    def verified(self, points: np.ndarray) -> "Likelihood | None":
        values = [self.loss.program.at(self.loss.backend.array(point)).values for point in points]
        rules = []
        for term, rule in zip(self.loss.terms, self.rules, strict=True):
            if rule.level is None:
                finer = rule if all(is_tame(rule.weights(each), 0.05) for each in values) else None
            else:
                finer = exact_rule(rule.density, values, term.rows, rule.level)
            if finer is None:
                return None
            rules.append(rule if finer.level == rule.level else finer)
        return self if rules == self.rules else Likelihood(self.loss, rules, points.mean(0))


def _energy(term: Term, rule: Rule) -> Function:
    """For an exponential family that rows share, the nodes' statistics are computed once."""
    backend, view = term.backend, getattr(term, "view", None)
    if view and rule.size and rule.rows == 1 and rule.size * view.size <= MAX_TABLE:
        view = view if view.portable else Shared.find(view.run, term.block)
    else:
        view = None
    if view is None:
        return lambda run: -term.count @ pointwise(rule, term.x, run.values)

    def tabulate(x: Array) -> tuple[Array, Array]:
        zeros = 0 * x[:, :1] + backend.array(np.zeros(view.size))
        return backend.value_and_grad(lambda natural: view.log_density(natural)(x))(zeros)

    def prepare() -> tuple[Array, ...]:
        (base, table), own = tabulate(rule.points[:, 0]), tabulate(term.x)[1]
        rows = backend.xp.sum(term.count)
        return base + rule.log_weights[:, 0], table - term.count @ own / rows, rows[None]

    base, table, rows = backend.compile(prepare)()
    return lambda run: rows[0] * backend.logsumexp(table @ view.natural(run) + base)
