"""A smooth function whose gradient is the mean score of chains at points across the posterior.

For observed sites that is the negative log likelihood, and for priors it is log Z. Without a guide or natural
parameters, it costs a sampler nothing that grows with the field.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Spectrum
from sm_ppl.normalizers.fields.bridge import MAX_DIRECTIONS, Bridge
from sm_ppl.normalizers.fields.charts import Chart
from sm_ppl.normalizers.fields.phases import Phase
from sm_ppl.normalizers.fields.polynomials import Polynomial, monomials
from sm_ppl.normalizers.fields.scores import Scores, Simulation
from sm_ppl.tracing.program import Run

MAX_MISFIT = 0.35
"""The root mean square error of the gradient, in posterior standard deviations. What a fit leaves of it is orthogonal
to a shift or a stretch, and moves the end of an interval by about a fifth as much."""

_REACH = 4.5
"""In standard deviations of the points. Beyond it and them, an emulator rises, which leads any sampler back."""

_BRIDGE_MISFIT, _BRIDGE_GAIN = 0.15, 0.7
"""Past the first a polynomial gets a bridge to help it, and keeps one that leaves at most the second share of it."""

_GUIDE_BEND = 0.04
"""The least of a guide's gradient that a quadratic must leave for it to be worth a pass over the field at each step."""

_AIMED_ERROR = 0.05
"""The Monte Carlo error that further records are drawn for, in standard deviations."""

_CHEAP, _DEAR = 1e9, 3e10
"""About the nanoseconds of drawing that are spent in any case, and that are spent at most to reach that error."""

_CHEAP_RECORDS, _MAX_RECORDS = 32, 200
_BATCHES = 4

_NEGLIGIBLE = 9
"""How far the log likelihood of a point lies below the others', if it is past a bend and no longer matters."""

_MAX_SLOPE = 25
"""Of a wall, for each standard deviation. A steeper one would move nothing, and make NUTS diverge."""


def points_for(size: int) -> int:
    """The chains that an emulator in so many coordinates needs."""
    return 64 * -(-max(5 * size, 3 * len(monomials(size)) // size) // 64)


class Guide(NamedTuple):
    """A negative log pseudo-likelihood: its value for a run, and its gradient at a point.

    It flattens out where the likelihood does, as for a parameter that rests on a few nodes.
    """

    value: Function
    gradient: Function


class Fitted(NamedTuple):
    """`misfit` and the Monte Carlo `error` are those of the gradient in each coordinate."""

    polynomial: Polynomial
    residuals: np.ndarray
    misfit: np.ndarray
    error: np.ndarray
    bridge: Bridge | None = None


class Emulator:
    """The simulation gave the `first` scores as it spread over `points`, the most central first.

    Each of the `phases` was found at that one.

    Attributes
    ----------
    draws : int
        How many it rests on.
    reach : float
        In standard deviations of the points, how far it holds.
    """

    def __init__(
        self,
        simulation: Simulation,
        first: Scores,
        chart: Chart,
        points: np.ndarray,
        phases: Sequence[Phase] = (),
        guide: Guide | None = None,
    ) -> None:
        self.chart, self.scores, self.backend = chart, first, simulation.program.backend
        coordinates, jacobians = chart.linearized(points)
        self.centre, self.whiten = coordinates.mean(0), _whitening(coordinates)
        z, spread = (coordinates - self.centre) @ self.whiten, points.std(0)
        # A gradient in the parameters, times this, is the gradient in z.
        self._pull = np.linalg.pinv(self.whiten.T @ jacobians * spread, 1e-9) * spread[:, None]
        scores = self._draw(simulation)
        self.draws, gradients, noise = scores.draws, scores.by_chain, _noise(scores)
        self.guide, self.weight = guide, 0.0
        if guide and z.shape[1] > MAX_DIRECTIONS:
            own = np.einsum("jp,jpr->jr", np.array(list(map(guide.gradient, points))), self._pull)
            self.weight = _weight(z, gradients, own, noise)
            gradients = gradients - self.weight * own if self.weight else gradients
        self.reach = max(_REACH * (2 if self.weight else 1), np.abs(z).max() + 1)
        self.fit = _fit(monomials(z.shape[1]), z, gradients, noise)
        if self.is_strained and not simulation.sites[0].is_prior:
            directions = np.linalg.svd(self.fit.residuals, full_matrices=False)[2][:MAX_DIRECTIONS].T
            bridge = Bridge.fitted(z, scores.free, directions)
            values, slopes = bridge.at(z)
            values = values - z @ np.median(slopes, axis=0)
            kept = values < np.median(values) + _NEGLIGIBLE
            terms = monomials(z.shape[1], quadratic=z.shape[1] <= MAX_DIRECTIONS)
            bridged = _fit(terms, z[kept], (gradients - slopes)[kept], noise[kept])._replace(bridge=bridge)
            self.fit = bridged if bridged.misfit.max() < _BRIDGE_GAIN * self.fit.misfit.max() else self.fit
        self._freeze(z[0], phases)

    def __call__(self, run: Run) -> Array:
        backend, xp = self.backend, self.backend.xp
        centre, whiten, coefficients, guard, reach, weight, levels, slopes = self._arrays
        z = (self.chart.coordinates(run) - centre) @ whiten
        value = self.fit.polynomial._replace(coefficients=coefficients)(xp, z)
        value = value + self._bridge(backend, z) if self._bridge else value
        value = value + weight * self.guide.value(run) if self.guide and self.weight else value
        for level, slope in zip(levels, slopes, strict=True):
            value = value + backend.logsumexp(xp.stack([0 * level, level + slope @ z]))
        past = (xp.sqrt(z @ z + 1e-6) if len(z) <= MAX_DIRECTIONS else xp.abs(z)) - reach
        return value + guard * xp.sum(xp.where(past > 0, past, 0.0) ** 2)

    @property
    def is_strained(self) -> bool:
        """Whether a bridge, or other coordinates, might serve it better."""
        return bool(self.fit.misfit.max() > _BRIDGE_MISFIT)

    @property
    def is_bent(self) -> bool:
        """Whether it has a sharp bend, on which NUTS needs short steps."""
        return bool(self.fit.bridge or self._has_wall)

    def standardized(self, points: np.ndarray) -> np.ndarray:
        """In the coordinates where its own points have mean zero and unit covariance."""
        return (self.chart.linearized(points)[0] - self.centre) @ self.whiten

    def errors(self, z: np.ndarray) -> tuple[float, float]:
        """The Monte Carlo error and the misfit, in the standard deviations of posterior draws `z`."""
        covariance, spread = np.atleast_2d(np.cov(z.T)), z.std(0)
        shifts = np.linalg.norm(covariance * self.fit.error, axis=1) / spread
        return float(shifts.max()), float((self.fit.misfit * spread).max())

    def _draw(self, simulation: Simulation) -> Scores:
        """Scores in z, with the records of a point's second chain after those of its first."""

        def converted() -> Scores:
            pairs = (np.concatenate([each[:, ::2], each[:, 1::2]]) for each in self.scores)
            return Scores(*(np.einsum("tjp,jpr->tjr", each, self._pull) for each in pairs))

        records, variance = len(self.scores.free), np.median(_noise(converted()), axis=0).max() / len(self._pull)
        needed = min(int(records * variance / _AIMED_ERROR**2), simulation.affordable(_DEAR, 0, _MAX_RECORDS))
        if (more := max(needed, simulation.affordable(_CHEAP, 0, _CHEAP_RECORDS)) - records) > records / 4:
            self.scores = self.scores.joined(simulation.draw(more))
        return converted()

    def _freeze(self, z: np.ndarray, phases: Sequence[Phase]) -> None:
        """Put what a call needs on the back end. `z` is the first point."""
        array, slopes = self.backend.array, np.reshape([each.slope @ self._pull[0] for each in phases], (-1, len(z)))
        softening = np.minimum(_MAX_SLOPE / np.linalg.norm(slopes, axis=1), 1)
        levels = softening * (np.array([each.log_odds for each in phases]) - slopes @ z)
        self._has_wall = (np.abs(levels) < _REACH * softening * np.linalg.norm(slopes, axis=1)).any()
        parts = self.centre, self.whiten, self.fit.polynomial.coefficients, 5 + 2 * self.fit.polynomial.curvature
        self._arrays = list(map(array, (*parts, self.reach, self.weight, levels, softening[:, None] * slopes)))
        self._bridge = self.fit.bridge and Bridge(*map(array, self.fit.bridge))


def _weight(z: np.ndarray, gradients: np.ndarray, guide: np.ndarray, noise: np.ndarray) -> float:
    """The multiple of a guide's gradients that explains most of what a quadratic leaves, or zero if that is little."""
    if not np.isfinite(guide).all():
        return 0.0
    ours, its = (_fit(monomials(z.shape[1], quadratic=True), z, each, noise).residuals for each in (gradients, guide))
    weight = float(np.clip((ours * its).sum() / max(np.square(its).sum(), 1e-300), 0, 1.5))
    return weight * (weight * its.std(0).max() > _GUIDE_BEND)


def _fit(terms: np.ndarray, z: np.ndarray, gradients: np.ndarray, noise: np.ndarray) -> Fitted:
    variances = np.maximum(noise, np.median(noise, axis=0) + 1e-6)
    polynomial, residuals = Polynomial.fitted(terms, z, gradients, variances)
    weights, freedom = 1 / variances / (1 / variances).sum(0), max(1 - len(terms) / z.size, 0.2)
    squares, expected = (weights * residuals**2).sum(0) / freedom, (weights * noise).sum(0)
    # Less what noise alone might give, by three standard errors.
    misfit = np.sqrt(np.maximum(squares - expected * (1 + 3 * np.sqrt(3 / (freedom * len(z)))), 0))
    return Fitted(polynomial, residuals, misfit, np.sqrt(expected / len(z)))


def _whitening(coordinates: np.ndarray) -> np.ndarray:
    """If it can, one that keeps each new coordinate near an old one, whose own powers the polynomial has."""
    spectrum = Spectrum.of(np.atleast_2d(np.cov(coordinates.T)))
    root = spectrum.inverse_root
    return root @ (spectrum.vectors.T * spectrum.scale) if spectrum.nonzero.all() else root


def _noise(scores: Scores) -> np.ndarray:
    """The variance of each chain's mean: that of its draws, times a ratio that batch means give for all chains."""
    each = scores.free - scores.seen
    batches = np.array([part.mean(0) for part in np.array_split(each, _BATCHES)]).var(0, ddof=1) / _BATCHES
    within = each.var(0, ddof=1) + 1e-300
    typical = np.median(within, axis=0)
    # Ordinary differences between chains are mostly noise themselves.
    return np.where(within > 3 * typical, within, np.minimum(within, 3 * typical).mean(0)) * (batches / within).mean(0)
