"""From rough starts to the peaks of the likelihood, as its first rules give it."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from operator import methodcaller
from typing import TypeGuard

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.estimation.linear import LinearTerm, has_free_naturals
from sm_ppl.estimation.newton import Minimum, Tick
from sm_ppl.estimation.search import Search
from sm_ppl.normalizers.rules import Random, Rule, Sum
from sm_ppl.planning.smoothness import require_gradient
from sm_ppl.shortcuts import Shortcut
from sm_ppl.surrogates.likelihood import Likelihood
from sm_ppl.surrogates.modes import MAX_MODES, is_sound, running_away
from sm_ppl.surrogates.posterior import ROUNDING, Posterior
from sm_ppl.tracing.densities import flattened, unflattened
from sm_ppl.tracing.incomplete import Incomplete
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.regression import Regression
from sm_ppl.tracing.structure import Structure

_ITERATIONS = 100

_TOLERANCE = 1e-11
"""Newton's decrement for each row at a peak. Any lower, and the curvature of a runaway estimate is lost in rounding."""

_ROUGH = 1e-4
"""The decrement, for all the rows, at which a search leaves a descent."""

_RIVAL = 20
"""How far below the best a peak may lie, in log density, and still be followed to finer normalizers."""

_FOLLOWED = 6
"""The most such peaks of a point estimate."""

_DEAR_START = 2_000_000
"""The numbers times parameters past which a regression's other peaks are left to the search alone."""

_TIE = 1e-4

_TRUSTED_SHARE, _SETTLED_SHARE = 0.2, 0.5
"""The effective share of a relative rule's draws that a step must keep, and that it keeps once the peak is near."""

_COLLAPSE_STEPS = 24
"""A log scale in a funnel falls by up to one at each step."""

_REACHES = 2, 16
"""How far beyond the rows a confined start looks, in their ranges."""


class Ascent:
    """The minima of the potential under the likelihood.

    Parameters
    ----------
    starts : list of ndarray
        The most promising first.
    jacobian : bool
        As for `Posterior`.

    Attributes
    ----------
    minima : list of Minimum
        The best first. It is empty if none was found. With `jacobian`, a minimum's `edge` flags scales that it is
        conditional on.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        structure: Structure,
        starts: list[np.ndarray],
        rng: np.random.Generator,
        tick: Tick,
        *,
        jacobian: bool,
    ) -> None:
        self.likelihood, self.structure, self.rng, self.tick, self.jacobian = likelihood, structure, rng, tick, jacobian
        self.function, self.program, self.rows = (
            likelihood.function,
            likelihood.function.program,
            max(sum(likelihood.function.rows), 1),
        )
        self.posterior = Posterior(structure, likelihood, jacobian=jacobian)
        self.minima: list[Minimum] = []
        self._starts, self._settled = sorted(self.posterior.finite(starts), key=self.posterior.value), True

    def find(self, more_starts: Callable[[], list[np.ndarray]], search: bool) -> None:
        """`more_starts` is called only if the first lead to no peak that is proved to be the only one."""
        self._descend_first()
        convex = self._is_convex()
        dear = self.function.pilot.cost * len(self.program.start) > _DEAR_START
        dear = dear and all(isinstance(rule.density, Regression) for rule in self.likelihood.rules)
        # In a linear model only a prior can add peaks, so the data has no other start to offer.
        if not ((convex or self._is_linear or dear) and self.minima and self.minima[0].converged):
            known = [start.tobytes() for start in self._starts]
            if others := [start for start in more_starts() if start.tobytes() not in known]:
                self._starts = sorted(self.posterior.finite([*self._starts, *others]), key=self.posterior.value)
                self._descend_first()
                convex = self._is_convex()
        if convex:
            self.program.backend.plan.note(Shortcut.ONE_START, "the problem is proved to be convex")
        elif search and not self._is_relative:
            self._search([start for start in self._starts[1:] if not self.escapes(start)])

    @property
    def best(self) -> np.ndarray:
        """The highest peak or, failing any, the most promising start."""
        return self.minima[0].point if self.minima else self._starts[0]

    def use(self, rules: Sequence[Rule]) -> None:
        if list(rules) != self.likelihood.rules:
            self.likelihood = self.likelihood.with_rules(rules)
            self.posterior = type(self.posterior)(self.structure, self.likelihood, jacobian=self.jacobian)

    def follow(self, rules: Sequence[Rule]) -> None:
        """Take other rules, and move the peaks that matter to where those put them."""
        self.use(rules)
        rivals = self._rivals(self.minima)
        lower = [each.point for each in self.minima[len(rivals) :][:_FOLLOWED]]
        self.minima = self._descents(rivals or self._starts[:1] * self._is_relative) or self._descents(lower)
        if rivals and not self.minima:
            self._start_confined()

    def drop_best(self) -> None:
        """Go on with the lower peaks or, failing any, with a start whose density is surely proper."""
        lower = [each.point for each in self.minima if each.value > self.minima[0].value + 1]
        self.minima = self._descents(lower[:_FOLLOWED])
        if not self.minima and (start := self._confined_start()) is not None:
            self._starts.insert(0, start)

    def escapes(self, point: np.ndarray) -> bool:
        """Whether some density has infinite mass there, as far as its nodes show."""
        values = self.likelihood.values_at(point)
        return any(
            rule.escapes(values) for rule in self.likelihood.rules if _is_around_rows(rule) and not rule.relative
        )

    @property
    def _is_relative(self) -> bool:
        return any(rule.relative for rule in self.likelihood.rules)

    def _descend_first(self) -> None:
        """From the best start that can be normalized, or failing that from one that is made so."""
        proper = next((start for start in self._starts if not self.escapes(start)), None)
        first = self._confined_start() if proper is None else proper
        if first is not None:
            self._starts = [first, *(start for start in self._starts if start is not first)]
        probes = [self.program.near(start, 0, 0.01) for start in self._starts]
        require_gradient(self.posterior.both, probes, self.function.label)
        self._flag_faint(self._starts[0])
        self.minima = self._descents(self._starts[: first is not None], self.minima)
        if proper is not None and not (self.minima or self.jacobian):
            self._start_confined()

    def _flag_faint(self, point: np.ndarray) -> None:
        """Offsets have a curvature of nothing but rounding. So may a param in tiny units, but that moves the score."""
        params = ~self.program.flags("latent")
        if (
            self.likelihood.is_plain
            and params.any()
            and (params & (np.abs(np.diag(self.posterior.hessian(point))) < ROUNDING * self.rows)).any()
        ):
            gram, size = self.function.pilot.gram(self.program.near(point, 0, 1e-3))
            self.likelihood.faint = params & (np.diag(gram) <= 1e-28 * size)
            self.posterior = Posterior(self.structure, self.likelihood, jacobian=self.jacobian)

    def _search(self, starts: list[np.ndarray]) -> None:
        descend = partial(self._descend, rough=True)
        search = Search(self.function, self.posterior.values, descend, self.posterior.cost, 1, self.rng)
        found = self._ranked(search.run([*self.minima, *filter(None, map(descend, starts))], self._starts[0]))
        self.minima = self._descents(self._rivals(found)) + found[len(self._rivals(found)) :]
        note = f"scans and {1 + len(starts) + search.descents} descents found no higher peak"
        if not self.jacobian and any(abs(each.value - self.minima[0].value) < _TIE for each in self.minima[1:]):
            note += ". Others are exactly as high, as after relabelling, and this one is the nearest to the start"
        self.program.backend.plan.note("The global search", note)

    def _rivals(self, minima: list[Minimum]) -> list[np.ndarray]:
        most = 2 * MAX_MODES if self.jacobian else _FOLLOWED
        return [each.point for each in minima[:most] if each.value < minima[0].value + _RIVAL]

    def _is_convex(self) -> bool:
        """An exponential family's likelihood is, in its natural parameters, and so is a Gaussian prior on those."""
        function, terms = self.function.pilot, self._linear_terms
        if terms is None:
            return False
        sites = self.program.density_sites()
        if all(site.name in self.structure.replaced for site in sites):
            return function.affine or (bool(self.minima) and has_free_naturals(terms, self.minima[0].point))
        return self._is_linear and self._has_degree(2, self.structure.log_rest)

    @property
    def _linear_terms(self) -> list[LinearTerm] | None:
        terms = [term for term in self.function.pilot.terms if isinstance(term, LinearTerm)]
        return terms if len(terms) == len(self.function.terms) and self.likelihood.is_plain else None

    @cached_property
    def _is_linear(self) -> bool:
        """Whether the natural parameters are proved to be linear in the sites' values."""
        terms = self._linear_terms
        return terms is not None and all(self._has_degree(1, term.family.natural) for term in terms)

    def _has_degree(self, degree: int, of_run: Callable[[Run], Array]) -> bool:
        backend, like = self.program.backend, self.program.probe(0).values

        def of_values(values: Array) -> Array:
            return of_run(self.program.run(unflattened(values, like)))

        return backend.has_degree(of_values, flattened(backend, like), degree)

    def _start_confined(self) -> None:
        if (start := self._confined_start()) is not None:
            self._starts, self.minima = [start, *self._starts], self._descents([start])

    def _confined_start(self) -> np.ndarray | None:
        """The peak of a likelihood that any parameters can be normalized for."""
        for reach in _REACHES:
            rules = [rule.confined(reach) if _is_around_rows(rule) else rule for rule in self.likelihood.rules]
            if rules == self.likelihood.rules or self._is_relative:
                break
            rules = [rule for rule in rules if not isinstance(rule.density, Incomplete)]
            confined = Posterior(self.structure, self.likelihood.with_rules(rules), jacobian=self.jacobian)
            start = min(confined.finite([*self._starts, self.program.start]), key=confined.value)
            point = confined.descend(start, self.tick, 0.1, _ITERATIONS).point
            if not self.escapes(point) and self.posterior.value(point) < np.inf:
                return point
        return None

    def _descents(self, starts: Sequence[np.ndarray], known: Sequence[Minimum] = ()) -> list[Minimum]:
        return self._ranked([*known, *filter(None, map(self._descend, starts))])

    def _ranked(self, minima: Sequence[Minimum]) -> list[Minimum]:
        """Of equivalent minima, the nearest to the user's start is first."""
        tie = min((each.value for each in minima), default=0) + _TIE
        return sorted(minima, key=lambda each: (max(each.value, tie), np.abs(each.point - self.program.start).sum()))

    def _descend(self, start: np.ndarray, rough: bool = False) -> Minimum | None:
        """None where it runs on for ever. One that stalls at a kink still counts."""
        posterior, held = self.posterior, np.zeros(len(start), bool)
        if posterior.value(start) == np.inf:
            return None

        def descend(point: np.ndarray, tolerance: float, iterations: int = _ITERATIONS) -> Minimum:
            return posterior.descend(point, self.tick, tolerance, iterations, self.rows, ~held)

        minimum = descend(start, _ROUGH / self.rows, _COLLAPSE_STEPS)
        if self.jacobian and not minimum.converged:
            # A hierarchy's scale may shrink for ever. With it held, the rest has peaks that can be compared.
            home, constrained = self.best, self.program.flags("constrained")
            fallen = minimum.point < np.minimum(start, home) - _COLLAPSE_STEPS / 4
            held = (
                fallen & constrained if (fallen & constrained).any() else fallen & _is_sharp(posterior, minimum.point)
            )
            minimum = descend(np.where(held, home, start), _ROUGH / self.rows) if held.any() else minimum
        if not held.any() and not minimum.converged and minimum.iterations == _COLLAPSE_STEPS:
            minimum = descend(minimum.point, _ROUGH / self.rows)
        if minimum.converged and not rough and not self._is_runaway(minimum.point):
            minimum = descend(minimum.point, _TOLERANCE)
        if self._is_relative:
            return self._trusted(start, minimum)
        if not is_sound(posterior, minimum, minimum.iterations < _ITERATIONS) or self._is_spike(minimum.point):
            return None
        return minimum._replace(edge=held) if self.jacobian else minimum

    def _is_spike(self, point: np.ndarray) -> bool:
        rules = self.likelihood.components.rules
        return bool(rules) and any(map(methodcaller("is_spike", self.likelihood.values_at(point)), rules))

    def _is_runaway(self, point: np.ndarray) -> bool:
        """An estimate that no prior will stop is left early, before rounding hides that it is on its way."""
        if self.program.flags("latent").any():
            return False
        root = self.posterior.at_peak(point).root
        return bool(running_away(self.posterior, point, -root @ root.T @ self.posterior.both(point)[1]).any())

    def _trusted(self, start: np.ndarray, minimum: Minimum) -> Minimum:
        """As much of the way to `minimum` as draws that were made at `start` can speak for."""
        rules, shares = [rule for rule in self.likelihood.rules if isinstance(rule, Random) and rule.relative], []
        for halving in range(40):
            point = start + (minimum.point - start) / 2**halving
            shares.append(min(rule.effective_share(self.likelihood.values_at(point)) for rule in rules))
            if shares[-1] > _TRUSTED_SHARE:
                break
        self._settled = shares[0] > _SETTLED_SHARE
        return minimum._replace(point=point)


def _is_around_rows(rule: Rule) -> TypeGuard[Sum]:
    """Whether it sums over a whole support, on nodes that the data has placed."""
    density = rule.density
    return isinstance(rule, Sum) and not isinstance(density, Incomplete) and not getattr(density, "is_prior", False)


def _is_sharp(posterior: Posterior, point: np.ndarray) -> bool:
    """Whether some coordinate has a tiny scale, as in a funnel's neck."""
    return bool(np.abs(np.diag(posterior.hessian(point))).max() > np.exp(_COLLAPSE_STEPS / 2))
