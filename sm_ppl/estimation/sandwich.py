"""The sampling covariance of the minimum, in coordinates where the Gauss-Newton matrix is the identity."""

from dataclasses import dataclass

import numpy as np

from sm_ppl.backends.linalg import Spectrum
from sm_ppl.errors import ScoreMatchingError, Uncalibrated
from sm_ppl.estimation.meat import find_meat
from sm_ppl.estimation.newton import Minimum, minimize
from sm_ppl.estimation.streaming import Passes
from sm_ppl.estimation.total import Loss


@dataclass(frozen=True)
class Sandwich:
    """Everything that the data says about the directions that the score can see.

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
        ``"sandwich"``, ``"shrunk sandwich"`` or ``"temperature"``.
    freedom : float
        The fewest degrees of freedom behind any direction's variance.
    """

    anchor: np.ndarray
    spectrum: Spectrum
    centre: np.ndarray
    covariance: np.ndarray
    method: str
    freedom: float


def find_sandwich(loss: Loss, minimum: Minimum, method: str) -> Sandwich:
    anchor = minimum.point
    if not loss.quadratic:
        _require_finite_estimate(loss, anchor)
    spectrum = Spectrum.of(loss.gram(anchor)[0])
    root = spectrum.inverse_root
    rank = root.shape[1]
    if not rank:
        raise ScoreMatchingError(
            f"{loss.label}: nothing to estimate. The score does not depend on {loss.program.names()}."
        )
    if loss.passes:
        return _over_all_rows(loss, loss.passes, minimum, method)
    centre = -loss.value_and_grad(anchor)[1] @ root if minimum.edge.any() else np.zeros(rank)
    meat, bread = find_meat(loss, anchor, root, centre, method), np.eye(rank)
    if not minimum.quadratic and not minimum.edge.any():
        bread = root.T @ loss.hessian(anchor) @ root
        if not np.linalg.eigvalsh(bread).min() > 0:
            raise Uncalibrated(f"{loss.label}: the optimizer converged to a saddle. Start elsewhere with init=.")
    return Sandwich(anchor, spectrum, centre, _covariance(bread, meat.matrix, method), meat.method, meat.freedom)


def _covariance(bread: np.ndarray, meat: np.ndarray, method: str) -> np.ndarray:
    inverse = np.linalg.inv(bread)
    return inverse * np.trace(inverse @ meat) / len(meat) if method == "temperature" else inverse @ meat @ inverse


def _over_all_rows(loss: Loss, passes: Passes, pilot: Minimum, method: str) -> Sandwich:
    """Go on from the minimum for a sample of the rows, whose curvature is close enough to steer by."""
    (gram, features), share = loss.gram(pilot.point), passes.stream.rows / len(loss.units[0])
    root, size = Spectrum.of(gram).inverse_root, share * (features @ features + len(loss.units[0]))
    guide = share * gram @ root @ root.T @ loss.hessian(pilot.point) @ root @ root.T @ gram
    constrained = loss.program.flags("constrained")
    found = minimize(passes.value_and_grad, lambda *_: (guide, size), pilot.point, constrained, lambda _: None)
    spectrum, rows = Spectrum.of(loss.gram(found.point)[0]), passes.stream.rows
    root = spectrum.inverse_root
    if not found.converged or found.edge.any():
        raise ScoreMatchingError(
            f"{loss.label}: a sample of the rows did not lead to the minimum over all of them. The data may have "
            "missing covariates, or a parameter may lie on an edge or rest on very few rows. Pass a part of the "
            "data that fits in memory."
        )
    bread, meat = (root.T @ matrix @ root for matrix in (passes.hessian(found.point), passes.meat(found.point)))
    covariance = _covariance(bread, meat * rows / (rows - len(meat)), method)
    return Sandwich(found.point, spectrum, np.zeros(len(meat)), covariance, method.replace("auto", "sandwich"), rows)


def _require_finite_estimate(loss: Loss, anchor: np.ndarray) -> None:
    """On discrete data the loss flattens out where some conditional probabilities go to zero."""
    flat = Spectrum.of(loss.flat_gram(anchor))
    ratios, vectors = np.linalg.eigh(flat.inverse_root.T @ loss.gram(anchor)[0] @ flat.inverse_root)
    lost, directions = ratios < 1e-10, flat.inverse_root @ vectors
    if lost.any():
        spread = np.square(loss.unit_gradients(anchor, 0 * anchor) @ directions[:, ~lost]).sum(0)
        shares = np.square(directions[:, lost] * flat.scale[:, None]).sum(1)
        raise Uncalibrated(
            f"{loss.label}: the estimate of {loss.program.names(shares > 1e-4 * shares.max())} is infinite, "
            "because some combination of states never occurs in the data. Give it a prior.",
            temperature=float(1 / np.mean(spread / ratios[~lost])) if spread.any() else None,
        )
