"""Energies that stand in for the negative log likelihood of the scored sites."""

from abc import ABC, abstractmethod

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.backends.linalg import BUDGET, Spectrum
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.sandwich import Sandwich
from sm_ppl.estimation.total import Loss
from sm_ppl.tracing.program import Run

_FEW_ROWS = 30
"""The precision of the score's amplitude, about half the rows, past which a Gaussian takes over."""


class Calibration(ABC):
    """A stand-in for the negative log likelihood.

    Attributes
    ----------
    method : str
        What results record.
    start : ndarray
        An unconstrained point.
    informed : bool
        Whether a search for the posterior's mode from there is likely to find the bulk of its mass.
    cost : int
        About how many numbers one evaluation holds, beyond the loss's.
    """

    loss: Loss
    method: str
    start: np.ndarray
    informed = True
    cost = 0

    @abstractmethod
    def energy(self, run: Run) -> Array:
        """Its value for a run of the program that it was calibrated on."""

    def verified(self, points: np.ndarray) -> "Calibration | None":
        """This energy if it is accurate at `points`, or else a finer one if there is any."""
        return self


class Tempered(Calibration):
    """The loss times a number."""

    def __init__(self, loss: Loss, weight: float, method: str | None = None) -> None:
        self.loss, self.weight, self.start = loss, weight, loss.program.start
        self.method = method or f"{weight:g}"
        if not all(np.isfinite(part).all() for part in loss.value_and_grad(loss.program.near(self.start, 0))):
            loss.explain_not_finite(loss.program.near(self.start, 0))

    def energy(self, run: Run) -> Array:
        return self.weight * self.loss.total(run)


class Adjusted(Calibration):
    """A Gaussian with the sandwich's covariance, in the natural parameters of the family tangent to the model.

    A point's natural parameters are the projection of its features onto the features' Jacobian at the anchor.
    They do not depend on how the model is parameterized, and for an exponential family they are its own.
    """

    def __init__(self, loss: Loss, sandwich: Sandwich) -> None:
        backend, self.loss, self.method, self.start = loss.backend, loss, sandwich.method, sandwich.anchor
        root, covariance = sandwich.spectrum.inverse_root, Spectrum.of(sandwich.covariance)
        if not covariance.nonzero.all():
            raise ScoreMatchingError(
                f"The rows' gradients do not vary in every direction, so {loss.terms[0].block.label.lower()} has no "
                "sandwich. Use more rows for each parameter, or set calibration= to a number."
            )
        self.linear = loss.anchored(sandwich.anchor)
        self.anchor = backend.array(sandwich.anchor)
        self.root, self.centre = backend.array(root), backend.array(sandwich.centre)
        self.whiten = backend.array(covariance.inverse_root)
        self.temperature = float(len(sandwich.centre) / np.trace(sandwich.covariance))
        self.features, self.basis = backend.compile(self._linearize)()
        features = backend.numpy(self.features)
        natural = backend.on_numpy(self._project if self.basis.ndim else backend.compile(self._project))(features)
        fitted = natural + sandwich.centre
        # Only a model that can scale its score reaches the flat density, and it is proper on a bounded set.
        beside = features @ features - natural @ natural
        scales = (
            loss.quadratic and fitted @ fitted > beside / 3 and all(term.block.support.unbounded for term in loss.terms)
        )
        self.amplitude = backend.array(fitted / (fitted @ fitted)) if scales else None
        sharpness = (fitted @ fitted) ** 2 / (fitted @ sandwich.covariance @ fitted) if scales else 1.0
        # In an array, since a compiled function would take them for part of its code.
        self.numbers = backend.array([self.temperature, sharpness, min(1.0, _FEW_ROWS / sharpness) ** 2])

    def energy(self, run: Run) -> Array:
        xp = self.loss.backend.xp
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
        return self.linear(self.loss.program.at(point))

    def _linearize(self) -> tuple[Array, Array]:
        """The features at the anchor and, unless it is too large to store, an orthonormal basis of their changes."""
        backend = self.loss.backend
        features, push = backend.linearize(self._features_at, self.anchor)
        small = len(features) * self.root.shape[1] <= BUDGET / 8
        return features, backend.vmap(push)(self.root.T) if small else features[0]

    def _project(self, change: Array) -> Array:
        if self.basis.ndim:
            return self.basis @ change
        return self.loss.backend.vjp(self._features_at, self.anchor)[1](change) @ self.root
