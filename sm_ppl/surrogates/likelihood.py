"""The true likelihood of the scored sites, with a rule for each one's normalizer."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Function, Values
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.reading import Samples
from sm_ppl.estimation.terms import describe
from sm_ppl.normalizers.components import Components
from sm_ppl.normalizers.rules import GROUPS, Random, Rule, monte_carlo_error
from sm_ppl.shortcuts import Failed, Shortcut, agree
from sm_ppl.surrogates.base import Surrogate
from sm_ppl.surrogates.normalized import Normalized
from sm_ppl.surrogates.tabulated import Statistics, normalized
from sm_ppl.tracing.incomplete import Incomplete
from sm_ppl.tracing.leaves import Leaf
from sm_ppl.tracing.priors import log_priors
from sm_ppl.tracing.program import Run


class Likelihood(Surrogate):
    """The negative log likelihood, and the log normalizers of any priors.

    On long data that no table absorbs, `energy` is the pilot sample's, scaled up.

    Parameters
    ----------
    rules : sequence of Rule
        One for each term's density, then any for its `Incomplete` rows, and then any for each `Leaf`.
    start : ndarray
        A point where the rows' densities are finite.
    """

    method = "likelihood"

    def __init__(self, function: EstimatingFunction, rules: Sequence[Rule], start: np.ndarray) -> None:
        self.function, self.start, values = function, start, function.program.at(function.backend.array(start)).values
        self._statistics = [
            Statistics.find(rule.density, term, function.reader, index, values) if rule.size else None
            for index, (term, rule) in enumerate(zip(function.terms, rules, strict=False))
        ]
        self.parts: list[Normalized] = []
        self.components = Components()
        self._use(rules)

    def with_rules(self, rules: Sequence[Rule]) -> "Likelihood":
        """This one itself, if they are its own."""
        if list(rules) == self.rules:
            return self
        other = copy(self)
        for compiled in ("_group_gradient", "_values"):
            vars(other).pop(compiled, None)
        other._use(rules)
        return other

    @property
    def rules(self) -> list[Rule]:
        return [*(part.rule for part in self.parts), *self.components.rules]

    @property
    def counts(self) -> list[float]:
        """For each rule, about how many times an error in its log mass enters the total."""
        parts = [share * np.abs(part.copies).sum() for part, share in zip(self.parts, self._shares, strict=True)]
        return [*parts, *(prod(leaf.full_shape) for leaf in self.components.leaves)]

    @property
    def is_plain(self) -> bool:
        """Whether each term's normalizer is all that it needs, and the support is fixed."""
        return len(self.rules) == len(self.function.terms) and not any(part.block.moves for part in self.parts)

    @cached_property
    def description(self) -> str:
        counted = zip(self.function.terms, self.function.reader.counted(), strict=True)
        return "; ".join(describe("Likelihood", term.block, rows) for term, rows in counted) or "Likelihood"

    def values_at(self, point: np.ndarray) -> Values:
        """The values of a run there, whose leaves are normalized."""
        point = self.function.backend.array(point)
        return self._values(point) if self.components.rules else self.function.program.at(point).values

    def energy(self, run: Run) -> Array:
        return self._energy(run, self.components.complete(run))

    def expansion(self, point: np.ndarray) -> tuple[Any, ...]:
        return tuple(part.expansion(point) for part in self.parts)

    def expanded(self, run: Run, expansion: tuple[Any, ...]) -> Array:
        complete, each = self.components.complete(run), zip(self.parts, expansion, self._shares, strict=True)
        return self._of_priors(run, complete) + sum(share * part.expanded(complete, own) for part, own, share in each)

    @property
    def expanded_cost(self) -> int:
        return sum(part.expanded_cost for part in self.parts) + self._leaves_cost

    def by_term(self, found: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Add up what each part gives for its term's rows."""
        places = range(len(self.function.terms))
        return [
            np.sum([own for own, part in zip(found, self.parts, strict=True) if part.place == i], 0) for i in places
        ]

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
        values = list(map(self.values_at, points))
        for part in self.parts:
            if part.rule.size and not part.rule.density.is_right_at(values):
                raise Failed(Shortcut.SHARED_DENSITY, "the rows' densities differ at the answer")
            if part.rule.size and self.function.pilot is not self.function:
                self._verify_batches(part.place, points[0])
            for each in values[:3]:
                part.verify(each)

    def _use(self, rules: Sequence[Rule]) -> None:
        function, leaves = self.function, [rule for rule in rules if isinstance(rule.density, Leaf)]
        wholes, blocks = rules[: len(function.terms)], [term.block for term in function.terms]
        same = leaves == list(self.components.rules) and list(wholes) == self.rules[: len(wholes)]
        known = {part.rule: part for part in self.parts if same or part.absorbed}
        self.components, self.parts = Components(leaves), []
        for rule in rules[: len(rules) - len(leaves)]:
            place = blocks.index((rule.density.inner if isinstance(rule.density, Incomplete) else rule.density).block)
            self.parts.append(
                known.get(rule)
                or normalized(
                    function.terms[place], place, rule, wholes[place], self._statistics[place], self.components
                )
            )
        self._leaves_cost = sum((rule.size + rule.rows) * rule.density.block.width for rule in leaves)
        self.cost = sum(part.cost for part in self.parts) + self._leaves_cost
        # One pass over a stored table serves many points.
        self.least_batch = 12 if not leaves and all(part.absorbed for part in self.parts) else 1
        self.is_whole = function.pilot is function or all(part.absorbed for part in self.parts)
        self._shares = [
            1.0 if part.absorbed else float(function.rows[part.place] / part.term.rows) for part in self.parts
        ]

    def _energy(self, run: Run, complete: Run) -> Array:
        each, held = zip(self.parts, self._shares, strict=True), self.function.reader.held
        return self._of_priors(run, complete) + sum(
            share * part.total(complete, held[part.place]) for part, share in each
        )

    def _of_priors(self, run: Run, complete: Run) -> Array:
        """The rest of a posterior takes the priors as they are written."""
        if any(leaf.is_prior for leaf in self.components.leaves):
            return log_priors(run) - log_priors(complete)
        return 0.0 if self.parts else 0 * self.function.backend.xp.sum(next(iter(run.values.values())))

    @cached_property
    def _values(self) -> Function:
        return self.function.backend.compile(
            lambda point: self.components.values(self.function.program.at(point).values)
        )

    @cached_property
    def _group_gradient(self) -> Function:
        """The gradient of the error in the energy, had every rule only the group of draws that `weights` picks."""
        backend, components = self.function.backend, self.components

        def error(point: Array, weights: Array) -> Array:
            run, total = self.function.program.at(point), 0.0
            complete = components.complete(run)
            for part, share in zip(self.parts, self._shares, strict=True):
                if isinstance(part.rule, Random):
                    errors = part.rule.group_errors(part.log_terms(complete), weights)
                    total = total + backend.array(share * part.copies) @ errors
            if not any(isinstance(rule, Random) for rule in components.rules):
                return total
            masses = [rule.log_normalizer(rule.density.at(run.values)) for rule in components.rules]
            for index, rule in enumerate(components.rules):
                if isinstance(rule, Random):
                    masses[index] = masses[index] + rule.group_errors(
                        rule.log_terms(rule.density.at(run.values)), weights
                    )
            rough = run.program.run(components.including(run.values, masses))
            return total + self._energy(run, rough) - self._energy(run, complete)

        return backend.on_numpy(backend.compile(backend.grad(error)))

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
