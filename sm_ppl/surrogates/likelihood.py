"""The true likelihood of the scored sites, with a rule for each one's normalizer."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Function, Values
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.reading import Samples
from sm_ppl.estimation.terms import describe
from sm_ppl.normalizers.rules import GROUPS, Random, Rule, monte_carlo_error
from sm_ppl.shortcuts import Failed, Shortcut, agree
from sm_ppl.surrogates.base import Surrogate
from sm_ppl.surrogates.normalized import Normalized, Statistics, normalized
from sm_ppl.tracing.program import Run


class Likelihood(Surrogate):
    """The negative log likelihood. On long data that no table absorbs, `energy` is the pilot sample's, scaled up.

    Parameters
    ----------
    start : ndarray
        A point where the rows' densities are finite.
    """

    method = "likelihood"

    def __init__(self, function: EstimatingFunction, rules: Sequence[Rule], start: np.ndarray) -> None:
        self.function, self.start, values = function, start, values_at(function, start)
        self._statistics = [
            Statistics.find(rule.density, term, function.reader, index, values) if rule.size else None
            for index, (term, rule) in enumerate(zip(function.terms, rules, strict=True))
        ]
        self.parts: list[Normalized] = []
        self._use(rules)

    def with_rules(self, rules: Sequence[Rule]) -> "Likelihood":
        """This one itself, if they are its own."""
        if list(rules) == self.rules:
            return self
        other = copy(self)
        other.__dict__.pop("_group_gradient", None)
        other._use(rules)
        return other

    @property
    def rules(self) -> list[Rule]:
        return [part.rule for part in self.parts]

    @cached_property
    def description(self) -> str:
        counted = zip(self.function.terms, self.function.reader.counted(), strict=True)
        return "; ".join(describe("Likelihood", term.block, rows) for term, rows in counted)

    def energy(self, run: Run) -> Array:
        each = zip(self.parts, self.function.reader.held, self._shares, strict=True)
        return sum(share * part.total(run, sample) for part, sample, share in each)

    def expansion(self, point: np.ndarray) -> tuple[Any, ...]:
        return tuple(part.expansion(point) for part in self.parts)

    def expanded(self, run: Run, expansion: tuple[Any, ...]) -> Array:
        return sum(
            share * part.expanded(run, own)
            for part, own, share in zip(self.parts, expansion, self._shares, strict=True)
        )

    @property
    def expanded_cost(self) -> int:
        return sum(part.expanded_cost for part in self.parts)

    def of_batch(self, point: Array, batch: Samples) -> Array:
        """What a batch of long data adds to the energy of all the rows."""
        run, xp = self.function.terms[0].at(point, batch[0]), self.function.backend.xp
        return sum(
            part.total(run, sample) * (xp.sum(sample.count) / rows if part.absorbed else 1)
            for part, sample, rows in zip(self.parts, batch, self.function.rows, strict=True)
        )

    def monte_carlo_error(self, point: np.ndarray, root: np.ndarray) -> float:
        """How far other draws would move the peak, in standard deviations, for the parameter that moves most."""
        if not any(isinstance(rule, Random) for rule in self.rules):
            return 0.0
        moves = np.array([self._group_gradient(point, group) for group in np.eye(GROUPS)]) @ root @ root.T
        errors = np.hypot(*monte_carlo_error(moves)) / np.maximum(np.linalg.norm(root, axis=1), 1e-300)
        return float(np.nan_to_num(errors, nan=np.inf).max())

    def verify(self, points: np.ndarray) -> None:
        """Confirm that rows share the densities that they were taken to, and that tables give those."""
        values = [values_at(self.function, point) for point in points]
        for index, part in enumerate(self.parts):
            if part.rule.size and not part.rule.density.is_right_at(values):
                raise Failed(Shortcut.SHARED_DENSITY, "the rows' densities differ at the answer")
            if part.rule.size and self.function.pilot is not self.function:
                self._verify_batches(index, points[0])
            for each in values[:3]:
                part.verify(each)

    def _use(self, rules: Sequence[Rule]) -> None:
        known, function = {part.rule: part for part in self.parts}, self.function
        each = zip(function.terms, rules, self._statistics, strict=True)
        self.parts = [known.get(rule) or normalized(term, rule, statistics) for term, rule, statistics in each]
        self.cost = sum(part.cost for part in self.parts)
        self.is_whole = function.pilot is function or all(part.absorbed for part in self.parts)
        self._shares = [
            1.0 if part.absorbed else float(rows / part.term.rows)
            for part, rows in zip(self.parts, function.rows, strict=True)
        ]

    @cached_property
    def _group_gradient(self) -> Function:
        """The gradient of `Random.by_group`, summed over blocks and weighted over groups."""
        backend, xp = self.function.backend, self.function.backend.xp

        def weighted(point: Array, weights: Array) -> Array:
            run, total = self.function.program.at(point), 0.0
            for part, rows in zip(self.parts, self.function.rows, strict=True):
                if isinstance(rule := part.rule, Random):
                    logs = part.log_terms(run)
                    groups = backend.logsumexp(logs[:, : rule.count].reshape(rule.rows, GROUPS, -1)) @ weights
                    counts = part.term.sample.count if rule.rows > 1 else backend.array([rows])
                    total = total + xp.sum(counts * (groups - backend.logsumexp(logs)))
            return total

        return backend.on_numpy(backend.compile(backend.grad(weighted)))

    def _verify_batches(self, index: int, point: np.ndarray) -> None:
        """The pilot sample may lack the few rows whose covariates give them another density."""
        backend, term, density = self.function.backend, self.function.terms[index], self.parts[index].rule.density

        def both(point: Array, batch: Samples) -> tuple[Array, Array]:
            run, x = term.at(point, batch[index]), batch[index].x
            return density.at(run.values).log_density(x), term.block.log_density(run, masked=False)(x)

        def check(batch: Samples, _: int) -> tuple[()]:
            if not agree(*compiled(point, batch)):
                raise Failed(Shortcut.BATCHES, "a sample of the rows share one density, but not all of them")
            return ()

        compiled = backend.on_numpy(backend.compile(both))
        self.function.reader.fold(check)


def values_at(function: EstimatingFunction, point: np.ndarray) -> Values:
    return function.program.at(function.backend.array(point)).values
