"""A smooth function whose gradient is the mean score of chains at points across the posterior.

For observed sites that is the negative log likelihood, and for priors it is log Z. It costs a sampler nothing that
grows with the field.
"""

from collections.abc import Sequence

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.backends.linalg import Spectrum
from sm_ppl.normalizers.fields.bridge import MAX_DIRECTIONS, Bridge
from sm_ppl.normalizers.fields.charts import Chart
from sm_ppl.normalizers.fields.phases import Phase
from sm_ppl.normalizers.fields.polynomials import Polynomial, monomials
from sm_ppl.normalizers.fields.scores import Scores, Simulation
from sm_ppl.tracing.program import Run

MAX_MISFIT = 0.3
"""The root mean square error of the gradient, in posterior standard deviations. What a fit leaves of it is orthogonal
to a shift or a stretch, and moves the end of an interval by about a fifth as much."""

REACH = 4.5
"""In standard deviations of the points. Beyond, it rises, which leads any sampler back."""

_BRIDGE_MISFIT = 0.2
"""Past this a polynomial gets a bridge to help it."""

_AIMED_ERROR = 0.05
"""The Monte Carlo error that further records are drawn for, in standard deviations."""

_CHEAP, _DEAR = 1e9, 3e10
"""About the nanoseconds of drawing that are spent in any case, and that are spent at most to reach that error."""

_LEAST_RECORDS, _CHEAP_RECORDS, _MAX_RECORDS = 12, 48, 400
_BATCHES = 4

_NEGLIGIBLE = 9
"""How far the log likelihood of a point lies below the others', if it is past a bend and no longer matters."""

_MAX_SLOPE = 25
"""Of a wall, for each standard deviation. A steeper one would move nothing, and make NUTS diverge."""


def points_for(size: int) -> int:
    """The chains that an emulator in so many coordinates needs."""
    return 64 * -(-max(4 * size, 3 * len(monomials(size)) // size) // 64)


class Emulator:
    """It draws at `points`, the most central first. Each of the `phases` was found at that one.

    Attributes
    ----------
    draws : int
        How many it rests on.
    """

    def __init__(self, simulation: Simulation, chart: Chart, points: np.ndarray, phases: Sequence[Phase] = ()) -> None:
        self.chart, self.backend = chart, simulation.program.backend
        coordinates, jacobians = chart.linearized(points)
        self.centre, self.whiten = coordinates.mean(0), _whitening(coordinates)
        z, spread = (coordinates - self.centre) @ self.whiten, points.std(0)
        # A gradient in the parameters, times this, is the gradient in z.
        self._pull = np.linalg.pinv(self.whiten.T @ jacobians * spread, 1e-9) * spread[:, None]
        scores = self._draw(simulation, points)
        self.draws, self.bridge = scores.free[..., 0].size, None
        gradients, noise = scores.by_chain, _noise(scores)
        self._fit(monomials(z.shape[1]), z, gradients, noise)
        if self._misfit.max() > _BRIDGE_MISFIT and not simulation.sites[0].is_prior:
            directions = np.linalg.svd(self._residuals, full_matrices=False)[2][:MAX_DIRECTIONS].T
            self.bridge = Bridge.fitted(z, scores.free, directions)
            values, slopes = self.bridge.at(z)
            values = values - z @ np.median(slopes, axis=0)
            kept = values < np.median(values) + _NEGLIGIBLE
            terms = monomials(z.shape[1], quadratic=z.shape[1] <= MAX_DIRECTIONS)
            self._fit(terms, z[kept], (gradients - slopes)[kept], noise[kept])
        self._freeze(z[0], phases)

    def __call__(self, run: Run) -> Array:
        backend, xp = self.backend, self.backend.xp
        centre, whiten, coefficients, guard, levels, slopes = self._arrays
        z = (self.chart.coordinates(run) - centre) @ whiten
        value = self.polynomial._replace(coefficients=coefficients)(xp, z)
        value = value + self._bridge(backend, z) if self._bridge else value
        for level, slope in zip(levels, slopes, strict=True):
            value = value + backend.logsumexp(xp.stack([0 * level, level + slope @ z]))
        past = xp.abs(z) - REACH
        return value + guard * xp.sum(xp.where(past > 0, past, 0.0) ** 2)

    def standardized(self, points: np.ndarray) -> np.ndarray:
        """In the coordinates where its own points have mean zero and unit covariance."""
        return (self.chart.linearized(points)[0] - self.centre) @ self.whiten

    def errors(self, z: np.ndarray) -> tuple[float, float]:
        """The Monte Carlo error and the misfit, in the standard deviations of posterior draws `z`."""
        covariance, spread = np.atleast_2d(np.cov(z.T)), z.std(0)
        shifts = np.linalg.norm(covariance * self._error, axis=1) / spread
        return float(shifts.max()), float((self._misfit * spread).max())

    def _draw(self, simulation: Simulation, points: np.ndarray) -> Scores:
        """Scores in z."""

        def draw(records: int) -> Scores:
            return Scores(*(np.einsum("tjp,jpr->tjr", each, self._pull) for each in simulation.draw(records)))

        simulation.spread(points)
        scores = draw(simulation.affordable(_CHEAP, _LEAST_RECORDS, _CHEAP_RECORDS))
        records, variance = len(scores.free), np.median(_noise(scores), axis=0).max() / len(points)
        more = min(int(records * variance / _AIMED_ERROR**2), simulation.affordable(_DEAR, 0, _MAX_RECORDS)) - records
        return scores.joined(draw(more)) if more > records / 4 else scores

    def _fit(self, terms: np.ndarray, z: np.ndarray, gradients: np.ndarray, noise: np.ndarray) -> None:
        variances = np.maximum(noise, np.median(noise, axis=0) + 1e-6)
        self.polynomial, self._residuals = Polynomial.fitted(terms, z, gradients, variances)
        weights, freedom = 1 / variances / (1 / variances).sum(0), max(1 - len(terms) / z.size, 0.2)
        squares, expected = (weights * self._residuals**2).sum(0) / freedom, (weights * noise).sum(0)
        # Less what noise alone might give, by three standard errors.
        self._misfit = np.sqrt(np.maximum(squares - expected * (1 + 3 * np.sqrt(3 / (freedom * len(z)))), 0))
        self._error = np.sqrt(expected / len(z))

    def _freeze(self, z: np.ndarray, phases: Sequence[Phase]) -> None:
        """Put what a call needs on the back end. `z` is the first point."""
        array, slopes = self.backend.array, np.reshape([each.slope @ self._pull[0] for each in phases], (-1, len(z)))
        softening = np.minimum(_MAX_SLOPE / np.linalg.norm(slopes, axis=1), 1)
        levels = softening * (np.array([each.log_odds for each in phases]) - slopes @ z)
        parts = self.centre, self.whiten, self.polynomial.coefficients, 5 + 2 * self.polynomial.curvature
        self._arrays = list(map(array, (*parts, levels, softening[:, None] * slopes)))
        self._bridge = self.bridge and Bridge(*map(array, self.bridge))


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
