"""The sandwich-adjusted surrogate, after Chandler and Bate (2007)."""

from sm_ppl.backends import Array
from sm_ppl.backends.linalg import BUDGET, Spectrum
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.sandwich import Sandwich
from sm_ppl.surrogates.base import Surrogate
from sm_ppl.tracing.program import Run

_GAUSSIAN_PRECISION = 30
"""The precision of the score's amplitude, about half the rows, past which a Gaussian takes over."""


class Adjusted(Surrogate):
    """A Gaussian with the sandwich's covariance, in the natural parameters of the family tangent to the model.

    A point's natural parameters are the projection of its features onto the features' Jacobian at the anchor.
    They do not depend on how the model is parameterized, and for an exponential family they are its own.
    """

    def __init__(self, function: EstimatingFunction, sandwich: Sandwich) -> None:
        backend, self.function, self.method, self.start = function.backend, function, sandwich.method, sandwich.anchor
        self.summary, self.cost = f"score matching, calibrated by the {self.method}", function.cost
        root, covariance = sandwich.spectrum.inverse_root, Spectrum.of(sandwich.covariance)
        if not covariance.nonzero.all():
            raise ScoreMatchingError(
                f"The rows' gradients do not vary in every direction, so {function.label.lower()} has no sandwich. "
                "Use more rows for each parameter, or set calibration= to a number."
            )
        self.linear = function.anchored(sandwich.anchor)
        self.anchor = backend.array(sandwich.anchor)
        self.root, self.centre = backend.array(root), backend.array(sandwich.centre)
        self.whiten = backend.array(covariance.inverse_root)
        self.features, self.basis = backend.compile(self._linearize)()
        features = backend.numpy(self.features)
        natural = backend.on_numpy(self._project if self.basis.ndim else backend.compile(self._project))(features)
        fitted = natural + sandwich.centre
        # Only a model that can scale its score reaches the flat density, and it is proper on a bounded set.
        beside = features @ features - natural @ natural
        scales = (
            function.quadratic
            and fitted @ fitted > beside / 3
            and all(term.block.support.unbounded for term in function.terms)
        )
        self.amplitude = backend.array(fitted / (fitted @ fitted)) if scales else None
        sharpness = (fitted @ fitted) ** 2 / (fitted @ sandwich.covariance @ fitted) if scales else 1.0
        # In an array, since a compiled function would take them for part of its code.
        self.numbers = backend.array([sandwich.temperature, sharpness, min(1.0, _GAUSSIAN_PRECISION / sharpness) ** 2])

    def energy(self, run: Run) -> Array:
        xp = self.function.backend.xp
        temperature, sharpness, blend = (self.numbers[i] for i in range(3))
        change = self.linear(run) - self.features
        natural = self._project(change)
        error = natural - self.centre
        standardized = error @ self.whiten
        # What the projection misses is of fourth order near the anchor, and rules out distant look-alikes.
        energy = (standardized @ standardized + temperature * (change @ change - natural @ natural)) / 2
        if self.amplitude is None:
            return energy
        # A Gaussian stays finite as the density flattens out, so with few rows a vague prior would leak there.
        # Where a multiplies the log density, the true likelihood has the form below, which does not.
        a = 1 + error @ self.amplitude
        across = energy - sharpness * (a - 1) ** 2 / 2
        a = xp.where(a < 1e-12, 1e-12, a)
        homogeneous = sharpness * (a - 1 - xp.log(a)) + across / a
        return energy + blend * (homogeneous - energy)

    def _features_at(self, point: Array) -> Array:
        return self.linear(self.function.program.at(point))

    def _linearize(self) -> tuple[Array, Array]:
        """The features at the anchor and, unless it is too large to store, an orthonormal basis of their changes."""
        backend = self.function.backend
        features, push = backend.linearize(self._features_at, self.anchor)
        small = len(features) * self.root.shape[1] <= BUDGET / 8
        return features, backend.vmap(push)(self.root.T) if small else features[0]

    def _project(self, change: Array) -> Array:
        if self.basis.ndim:
            return self.basis @ change
        return self.function.backend.vjp(self._features_at, self.anchor)[1](change) @ self.root
