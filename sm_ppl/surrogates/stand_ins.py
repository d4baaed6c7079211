"""What takes the likelihood's place where it is too dear for a sampler's loop, or too wild for a plain start."""

from collections.abc import Iterator

import numpy as np
from scipy.special import softmax

from sm_ppl.backends import Array
from sm_ppl.normalizers.rules import Sum
from sm_ppl.surrogates.base import Surrogate
from sm_ppl.surrogates.cumulants import Expanded, Pivoted
from sm_ppl.surrogates.likelihood import Likelihood
from sm_ppl.surrogates.posterior import Laplace, Posterior
from sm_ppl.tracing.incomplete import Incomplete
from sm_ppl.tracing.program import Program, Run

MAX_SHIFT = 0.1
"""How far a stand-in may move a posterior's mean, its standard deviation or an interval, in standard deviations."""

_MAX_SPREAD, _HARMLESS_SPREAD = 0.5, 0.05
"""The standard deviations of log importance weights past which they show nothing, and below which nothing can move."""

_FIRST_DRAWS, DRAWS = 24, 384
_PAIRS = 24
_WORTH_BATCHING = 300_000
"""The cost past which values without gradients repay a program of their own."""

_LEAST_TERMS = 512
_LEAST_BY_ROW, _SHARED_OVER_OWN = 48, 100
"""The fewest nodes for an incomplete row, and how many times more a shared normalizer gets."""


_FLOOR = 30
"""How far below the peak an envelope lies, in log density, beyond one for each parameter."""


class Flat(Surrogate):
    """No likelihood at all, so that its posterior is the rest of the model."""

    def __init__(self, program: Program) -> None:
        self.program, self.start, self.cost = program, program.start, 0

    def energy(self, run: Run) -> Array:
        return 0 * self.program.backend.xp.sum(next(iter(run.values.values())))


class Quadratic(Surrogate):
    """A quadratic in the unconstrained point, added to a rough likelihood if there is one."""

    method = Likelihood.method

    def __init__(self, like: Surrogate, rough: Surrogate | None, centre: np.ndarray, *terms: np.ndarray) -> None:
        """`terms` are the gradient and the Hessian at `centre`."""
        self.program, self.rough, self.start = like.program, rough, centre
        self.cost = (rough.cost if rough else 0) + len(centre) ** 2 // 8
        self._arrays = list(map(self.program.backend.array, (centre, *terms)))

    def energy(self, run: Run) -> Array:
        offset = run.program.point_of(run) - self._arrays[0]
        energy = offset @ (self._arrays[1] + self._arrays[2] @ offset / 2)
        return energy + self.rough.energy(run) if self.rough else energy


class StandIn:
    """A cheap posterior that has the exact one's Hessian at its mode, and its mean gradient around there.

    Attributes
    ----------
    shift : float
        What `holds` last found, as for `MAX_SHIFT`.
    """

    def __init__(self, exact: Posterior, rough: Likelihood | None, laplace: Laplace, rng: np.random.Generator) -> None:
        self.exact, like, centre, self.shift = exact, exact.surrogate, laplace.centre, np.inf
        self.centre, self._plain = centre, Posterior(exact.structure, rough or Flat(like.program), jacobian=True)
        # The mean over opposite pairs takes in the shift that a skew would give the posterior.
        points = exact.spread(laplace, _PAIRS if like.is_whole else 0, 1, rng)
        gaps = [
            exact.both(point)[1] - self._plain.both(point)[1] for point in [centre, *points, *(2 * centre - points)]
        ]
        self._gradient = np.mean(gaps, 0)
        self._hessian = exact.hessian(centre) - self._plain.hessian(centre)
        self.surrogate: Surrogate = Quadratic(like, rough, centre, self._gradient, self._hessian)
        terms = sum(rule.size for rule in rough.rules) if rough else 0
        self.name = f"a sum of {terms:,} terms, corrected at the mode," if rough else "a Gaussian at the mode"

    @property
    def summary(self) -> str:
        return f"{self.name} stood in for the likelihood, and moved no summary by over {self.shift:.2f} sds"

    @property
    def is_convex(self) -> bool:
        scale = np.sqrt(np.abs(np.diag(self._hessian))) + 1e-150
        return bool(np.linalg.eigvalsh(self._hessian / scale / scale[:, None])[0] > -1e-9)

    def holds(self, points: np.ndarray, rng: np.random.Generator) -> bool:
        """Whether importance weights towards the exact posterior leave the moments of its draws as they are."""
        points = rng.permutation(points)[:DRAWS]
        self.shift = float(np.std(log_weights := self._log_weights(points[:_FIRST_DRAWS])))
        if _HARMLESS_SPREAD < self.shift < _MAX_SPREAD and len(points) > _FIRST_DRAWS:
            self.shift = float(np.std(log_weights := np.r_[log_weights, self._log_weights(points[_FIRST_DRAWS:])]))
        if _HARMLESS_SPREAD < self.shift < _MAX_SPREAD:
            z, weights = (points - points.mean(0)) / points.std(0), softmax(log_weights) - 1 / len(points)
            # The last is what a change in skew does to the ends of a 90% interval.
            changes = [weights @ z, weights @ z**2 / 2, 0.28 * weights @ (z**3 - 3 * z)]
            self.shift = float(np.abs(changes).max())
        return self.shift < MAX_SHIFT

    def _log_weights(self, points: np.ndarray) -> np.ndarray:
        dear = self.exact.cost > _WORTH_BATCHING and self.exact.surrogate.is_whole
        exact = self.exact.values(points) if dear else list(map(self.exact.value, points))
        return np.subtract(list(map(self._value, points)), exact)

    def _value(self, point: np.ndarray) -> float:
        offset = point - self.centre
        return float(self._plain.value(point) + offset @ (self._gradient + self._hessian @ offset / 2))


class Corrected(Surrogate):
    """A rough table of statistics, with the exact one's mean and covariance at a point."""

    method = Likelihood.method

    def __init__(self, exact: Likelihood, rough: Likelihood, centre: np.ndarray) -> None:
        self.function, self.start, self.cost, self.rough = exact.function, centre, rough.cost, rough
        pairs, array = zip(exact.expansion(centre), rough.expansion(centre), strict=True), exact.function.backend.array
        self._gaps = tuple(tuple(map(array, (ours[0], ours[1] - its[1], ours[2] - its[2]))) for ours, its in pairs)
        self.name = f"a sum of {sum(rule.size for rule in rough.rules):,} terms, corrected in the natural parameters,"

    def energy(self, run: Run) -> Array:
        return self.rough.energy(run) + self.rough.expanded(run, self._gaps)


class NaturalStandIn(StandIn):
    """One that is right in the natural parameters, and so as good under a prior that is far from a Gaussian."""

    def __init__(self, exact: Posterior, surrogate: Corrected | Expanded | Pivoted) -> None:
        self.exact, self.surrogate, self.name, self.shift = exact, surrogate, surrogate.name, np.inf
        self._plain = Posterior(exact.structure, surrogate, jacobian=True)

    def _value(self, point: np.ndarray) -> float:
        return self._plain.value(point)


def gaussian_draws(laplace: Laplace, rng: np.random.Generator) -> np.ndarray:
    return laplace.centre + rng.standard_normal((DRAWS, len(laplace.centre))) @ laplace.root.T


def may_be_gaussian(exact: Posterior, laplace: Laplace, rng: np.random.Generator) -> bool:
    """A first look, which needs nothing compiled."""
    z = rng.standard_normal((8, len(laplace.centre)))
    gaps = [exact.value(laplace.centre + laplace.root @ each) - each @ each / 2 for each in z]
    return bool(np.std(gaps) < _MAX_SPREAD) or not exact.surrogate.is_whole


def thinned(likelihood: Likelihood, points: np.ndarray, rng: np.random.Generator, size: int) -> Iterator[Likelihood]:
    """Ever larger samples of the nodes that hold mass around `points`, while they are much cheaper than all of them.

    `size` is the number of parameters that the correction is in.
    """
    function, rules = likelihood.function, likelihood.rules
    values, sums = list(map(likelihood.values_at, points)), [rule for rule in rules if isinstance(rule, Sum)]
    # The noise in a sample's third cumulants is what the correction leaves.
    wholes = [rule for rule in sums if not isinstance(rule.density, Incomplete)]
    terms = max(_LEAST_TERMS, size**3 / max(sum(function.rows), 1), *(4 * rule.rows for rule in wholes))
    while True:
        # An error in one row's own mass counts once, and one in a shared normalizer once for each row.
        nodes = {
            rule: int(terms / rule.rows if rule in wholes else max(_LEAST_BY_ROW, terms / _SHARED_OVER_OWN))
            for rule in sums
        }
        nodes = {rule: count for rule, count in nodes.items() if count < len(rule.points)}
        if 3 * sum(nodes.get(rule, len(rule.points)) * rule.rows for rule in sums) >= sum(rule.size for rule in sums):
            return
        small = {rule: rule.thinned(values, count, rng) for rule, count in nodes.items()}
        yield likelihood.with_rules([small.get(rule, rule) for rule in rules])  # type: ignore[call-overload]
        terms *= 2


class Enveloped(Surrogate):
    """The likelihood, plus a Gaussian around the mode that holds next to no mass.

    A host's inference may start where the density cannot be normalized. The Gaussian leads it back from there.
    """

    method = Likelihood.method

    def __init__(self, inner: Surrogate, laplace: Laplace) -> None:
        self.inner, self.program, self.start, self.cost = inner, inner.program, laplace.centre, inner.cost
        backend, whiten = self.program.backend, np.linalg.inv(laplace.root)
        both = backend.compile(backend.value_and_grad(lambda point: inner.energy(inner.program.at(point))))
        value, gradient = backend.on_numpy(both)(laplace.centre)
        self._bowl = Quadratic(inner, None, laplace.centre, gradient, whiten.T @ whiten)
        self._level = backend.array([value, _FLOOR + len(gradient)])

    def energy(self, run: Run) -> Array:
        # From the peak's level, so that a caller in single precision keeps the digits that matter.
        both = [self.inner.energy(run) - self._level[0], self._bowl.energy(run) + self._level[1]]
        return -self.program.backend.logsumexp(-self.program.backend.xp.stack(both))
