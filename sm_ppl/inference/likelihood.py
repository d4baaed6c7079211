"""The true likelihood of the scored sites, with their normalizers summed numerically."""

from collections.abc import Sequence

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.inference.energies import Calibration
from sm_ppl.inference.loss import Loss
from sm_ppl.inference.normalizer import is_tame
from sm_ppl.inference.quadrature import Known, Rule, Values, find_rule
from sm_ppl.models.blocks import Block
from sm_ppl.models.conditional import Conditional
from sm_ppl.models.program import Run


class Likelihood(Calibration):
    """The negative log likelihood, with a rule for each block."""

    method = "likelihood"

    def __init__(self, loss: Loss, rules: list[Rule], start: np.ndarray | None) -> None:
        self.loss, self.rules, self.informed = loss, rules, start is not None
        self.start = loss.program.start if start is None else start
        self.cost = sum(rule.size for rule in rules)

    @classmethod
    def by_grid(cls, loss: Loss, start: np.ndarray | None) -> "Likelihood | None":
        """The likelihood, if every block is small enough to sum over."""
        program = loss.program
        values = program.at(loss.backend.array(program.start if start is None else start)).values
        rules = [
            exact_rule(each, [values], term.rows)
            for term, each in zip(loss.terms, loss.densities, strict=True)
        ]
        found = [rule for rule in rules if rule]
        return cls(loss, found, start) if len(found) == len(rules) else None

    def energy(self, run: Run) -> Array:
        pairs = zip(self.loss.terms, self.rules, strict=True)
        return -sum(term.count @ pointwise(rule, term.x, run.values) for term, rule in pairs)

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


def pointwise(rule: Rule, x: Array, values: Values) -> Array:
    """The normalized log density of each row."""
    density: Conditional = rule.density.at(values)
    return density.log_density(x) - rule.log_normalizer(values)


def exact_rule(
    density: Conditional | None, values: Sequence[Values], rows: float, level: int = 0
) -> Rule | None:
    """A rule that needs no draws, if there is one."""
    if density is None:
        return None
    return Known(density) if density.normalized else find_rule(density, values, rows, level)


def require_shared(density: Conditional | None, block: Block) -> Conditional:
    if density is None or density.batch_shape:
        raise ScoreMatchingError(
            f"{block.label} has a density for each row, from covariates or masks, whose normalizers are too large to "
            "sum or integrate, or do not exist. That takes rows of one or two continuous values, or few discrete "
            "states. Use the calibrated answer without refine=True, and sm.compare."
        )
    return density
