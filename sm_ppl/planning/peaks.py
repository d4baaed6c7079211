"""The likelihood's peaks, with normalizers that are accurate across the posterior."""

from collections.abc import Callable

import numpy as np

from sm_ppl.errors import Unreachable
from sm_ppl.normalizers.rules import Random, Rule
from sm_ppl.planning.ascent import Ascent
from sm_ppl.shortcuts import Failed, Shortcut
from sm_ppl.surrogates.cumulants import Pivoted
from sm_ppl.surrogates.long import LongPosterior
from sm_ppl.surrogates.modes import MAX_MODES, distinct_modes
from sm_ppl.surrogates.posterior import Laplace, Posterior
from sm_ppl.tracing.views import View

MAX_MONTE_CARLO_ERROR = 0.15
"""In posterior standard deviations, for each parameter."""

_AIMED_ERROR = 0.11
_ROUNDS = 24
_CHECKED_DRAWS = 6

NEAR_INFINITE_MASS = "it is highest at the limit of the densities that can be normalized, or at a spike"
CONFINE = "Add a term that confines the tails, or use sample_posterior with priors that keep the density proper."


class Peaks(Ascent):
    """With `jacobian`, the normalizers must hold across the posterior, and not only at its mode.

    Attributes
    ----------
    modes : list of Laplace
        For each mode of real mass, the heaviest first, or else for some point in the bulk.
    error : float
        The Monte Carlo error, as for `MAX_MONTE_CARLO_ERROR`.
    """

    modes: list[Laplace]
    error = 0.0

    def find(self, more_starts: Callable[[], list[np.ndarray]], search: bool) -> None:
        super().find(more_starts, search)
        self.settle()
        if not self.likelihood.is_whole:
            self._over_all_rows()

    def settle(self, points: np.ndarray | None = None) -> bool:
        """Improve the rules until they hold around the modes and at `points`. Say whether they did so already."""
        first = self.likelihood
        for _ in range(_ROUNDS):
            if points is None or self.likelihood is not first:
                self.modes = self._modes()
            spread = _CHECKED_DRAWS if self.jacobian and self._settled and points is None else 0
            near = [np.r_[[mode.centre], self.posterior.spread(mode, spread, 1, self.rng)] for mode in self.modes]
            rules = self._better_rules(np.concatenate(near if points is None else [near[0][:1], points]))
            if rules is None:
                self._give_up_peak(points is None)
            elif rules == self.likelihood.rules:
                return self.likelihood is first
            else:
                self.follow(rules)
        raise self._unreachable("its peak kept moving as its normalizer was made more accurate")

    def describe(self, reason: str, sampled_by: str = "") -> None:
        """Say in the plan where each block's Z came from."""
        for rule in self.likelihood.rules:
            error = f"a Monte Carlo error of {self.error:.2f} standard deviations"
            text = f"{rule.source}, and {error if isinstance(rule, Random) else 'no Monte Carlo error'}"
            lead = "mass" if isinstance(rule.density, View) else f"the likelihood, because {reason}, with Z"
            self.program.backend.plan.note(rule.density.block.label, f"{lead} {text}")
        if sampled_by:
            self.program.backend.plan.note("In the sampler's loop", sampled_by)

    def _modes(self) -> list[Laplace]:
        if not self.minima and not self.jacobian:
            raise self._unreachable(
                "it has no peak: it rose for ever from every start, as when a scale shrinks onto a few rows"
            )
        if not self.jacobian:
            return [self.posterior.at_peak(self.minima[0].point)]
        modes = distinct_modes(self.posterior, self.minima, self.rng) if self.minima else []
        modes = modes or [self.posterior.around(self._starts[0], False, self.rng)]
        # Among several true modes, draws around one that is no Gaussian could stray into another.
        if not self._settled or (len(modes) > 1 and not any(each.edge.any() for each in self.minima)):
            return modes
        return [self._guide(mode).typical(mode, self.rng) for mode in modes]

    def _guide(self, mode: Laplace) -> Posterior:
        """The posterior, or one that is much cheaper and near enough to it for placing chains."""
        parts = self.likelihood.parts if self.likelihood.is_plain and not mode.gaussian else []
        pivoted = Pivoted.find(parts, mode.centre)
        return Posterior(self.structure, pivoted, jacobian=True) if pivoted else self.posterior

    def _better_rules(self, points: np.ndarray) -> list[Rule] | None:
        """The same rules if they will do at `points`, the most central first, and None if none would."""
        values, old = list(map(self.likelihood.values_at, points)), self.likelihood.rules
        if self._settled:
            rules = [rule.suited(values, rows) for rule, rows in zip(old, self.likelihood.counts, strict=True)]
            if rules != old:
                return rules if all(rules) else None  # type: ignore[return-value]
            self.error = max(
                self.likelihood.monte_carlo_error(mode.centre, mode.root) for mode in self.modes[:MAX_MODES]
            )
            if self.error < MAX_MONTE_CARLO_ERROR:
                return old
        growth = float(np.clip((self.error / _AIMED_ERROR) ** 2, 2, 8)) if self._settled else 1
        rules = [rule.renewed(values, growth) if isinstance(rule, Random) else rule for rule in old]
        return rules if all(rules) else None  # type: ignore[return-value]

    def _give_up_peak(self, may: bool) -> None:
        """A peak that no finer rule confirms is a spike between nodes, or lies where the mass becomes infinite."""
        if any(isinstance(rule, Random) for rule in self.likelihood.rules):
            raise self._unreachable("the weights of its importance draws stayed too uneven")
        if not (may and self.minima) or (len(self.minima) == 1 and not self.jacobian):
            raise self._unreachable(NEAR_INFINITE_MASS)
        self.drop_best()

    def _over_all_rows(self) -> None:
        """Go on from the peak of long data's pilot sample."""
        if len(self.modes) > 1 or not self.minima:
            raise Failed(Shortcut.BATCHES, "the posterior has several modes, or none")
        guide, point = self.posterior.hessian(self.minima[0].point), self.minima[0].point
        self.posterior = LongPosterior(self.structure, self.likelihood, jacobian=self.jacobian)
        self.minima = self._descents([self.posterior.approach(point, guide, self.tick)])
        self.settle()

    def _unreachable(self, reason: str) -> Unreachable:
        return Unreachable(self.function.label, reason, CONFINE)
