"""The sandwich covariance of the minimum, from its bread and meat (Zeileis, 2006)."""

from dataclasses import dataclass, replace

import numpy as np

from sm_ppl.backends.linalg import Spectrum
from sm_ppl.errors import ScoreMatchingError, Uncalibrated
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.newton import Minimum
from sm_ppl.tracing.labels import name_entries

_FLAT = 1e-10
"""The share of its curvature at a flat density below which a discrete loss has none left."""


@dataclass(frozen=True)
class Sandwich:
    """What the data says of the directions that the score can see, in coordinates that whiten Gauss-Newton's matrix.

    Attributes
    ----------
    anchor : ndarray
        The unconstrained minimum of the loss.
    spectrum : Spectrum
        Of the Gauss-Newton matrix there. Its inverse root maps these coordinates to the parameters.
    centre : ndarray
        The minimum of the loss linearized at the anchor: zero, unless a constraint stopped the optimizer.
    covariance : ndarray
        Of `centre`.
    method : str
        ``"temperature"``, or the kind of sandwich.
    """

    anchor: np.ndarray
    spectrum: Spectrum
    centre: np.ndarray
    covariance: np.ndarray
    method: str

    @property
    def temperature(self) -> float:
        """The multiple of the loss whose curvature is the precision, on average over directions."""
        return float(len(self.centre) / np.trace(self.covariance))

    def whitening(self, gram: np.ndarray) -> "Sandwich":
        """The same, in coordinates that whiten another matrix of the same rank."""
        spectrum = Spectrum.of(gram)
        change = spectrum.inverse_root.T @ gram @ self.spectrum.inverse_root
        return replace(
            self, spectrum=spectrum, centre=change @ self.centre, covariance=change @ self.covariance @ change.T
        )


def find_sandwich(function: EstimatingFunction, minimum: Minimum, method: str) -> Sandwich:
    anchor, label = minimum.point, function.label
    if not function.quadratic:
        _require_finite_estimate(function, anchor)
    spectrum = Spectrum.of(function.gram(anchor).matrix)
    root = spectrum.inverse_root
    rank = root.shape[1]
    if not rank:
        raise ScoreMatchingError(
            f"{label}: nothing to estimate. The score does not depend on {function.program.names()}."
        )
    centre = -function.value_and_grad(anchor)[1] @ root if minimum.edge.any() else np.zeros(rank)
    meat, bread = function.meat(anchor, root, centre, method), np.eye(rank)
    if meat is None:
        count = function.dependence.fold(lambda units: [units.copies.sum()])[0]
        raise Uncalibrated(
            f"{label}: too few rows or clusters, {count:.0f}, to judge the error of {rank} parameters. Use more "
            "rows, or hold some parameters with params=."
        )
    if not (function.quadratic and function.pilot.affine) and not minimum.edge.any():
        bread = root.T @ function.hessian(anchor) @ root
        if not np.linalg.eigvalsh(bread).min() > 0:
            raise Uncalibrated(f"{label}: the optimizer converged to a saddle. Start elsewhere with init=.")
    inverse = np.linalg.inv(bread)
    temperature = method == "temperature"
    covariance = inverse * np.trace(inverse @ meat.matrix) / rank if temperature else inverse @ meat.matrix @ inverse
    return Sandwich(anchor, spectrum, centre, covariance, meat.method)


def _require_finite_estimate(function: EstimatingFunction, anchor: np.ndarray) -> None:
    """On discrete data the loss flattens out where some conditional probabilities go to zero: separation."""
    flat = Spectrum.of(function.gram(anchor, flat=True).matrix)
    ratios, vectors = np.linalg.eigh(flat.inverse_root.T @ function.gram(anchor).matrix @ flat.inverse_root)
    lost, directions = ratios < _FLAT, flat.inverse_root @ vectors
    if lost.any():
        [variances] = function.dependence.fold(
            lambda units: [units.copies @ np.square(function.gradients(units, anchor) @ directions[:, ~lost])]
        )
        shares = np.square(directions[:, lost] * flat.scale[:, None]).sum(1)
        entries = name_entries(function.program, shares > 1e-4 * shares.max())
        raise Uncalibrated(
            f"{function.label}: the estimate of {entries} is infinite, "
            "because some combination of states never occurs in the data. Give it a prior.",
            temperature=float(1 / np.mean(variances / ratios[~lost])) if variances.any() else None,
        )
