"""The sampling covariance of the minimum, in coordinates where the Gauss-Newton matrix is the identity."""

from dataclasses import dataclass

import numpy as np

from sm_ppl.errors import ScoreMatchingError
from sm_ppl.inference.linalg import Spectrum
from sm_ppl.inference.loss import Loss
from sm_ppl.inference.optimize import Minimum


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
        ``"sandwich"`` or ``"temperature"``.
    """

    anchor: np.ndarray
    spectrum: Spectrum
    centre: np.ndarray
    covariance: np.ndarray
    method: str


def find_sandwich(loss: Loss, minimum: Minimum, method: str) -> Sandwich:
    anchor, labels = minimum.point, ", ".join(term.block.label for term in loss.terms)
    spectrum = Spectrum.of(loss.gram(anchor)[0])
    root = spectrum.inverse_root
    rank = root.shape[1]
    if not rank:
        raise ScoreMatchingError(
            f"{labels}: nothing to estimate. The score does not depend on {loss.program.names()}."
        )
    centre = -loss.value_and_grad(anchor)[1] @ root
    gradients = loss.unit_gradients(anchor, root @ centre) @ root
    if len(gradients) <= rank + 1:
        raise ScoreMatchingError(
            f"{labels}: too few rows or clusters, {len(gradients)}, to judge the error of {rank} parameters."
        )
    bread = np.eye(rank)
    if not minimum.quadratic and not minimum.edge.any():
        bread = root.T @ loss.hessian(anchor) @ root
        if not np.linalg.eigvalsh(bread).min() > 0:
            raise ScoreMatchingError(
                f"{labels}: the optimizer converged to a saddle. Start elsewhere with init=."
            )
    meat = gradients.T @ gradients * len(gradients) / (len(gradients) - rank)
    inverse = np.linalg.inv(bread)
    if method == "auto":
        values = np.linalg.eigvalsh(meat)
        method = "sandwich" if len(gradients) > 4 * rank and values[0] > 1e-14 * values[-1] else "temperature"
    if method == "temperature":
        meat = bread * np.trace(inverse @ meat) / rank
    return Sandwich(anchor, spectrum, centre, inverse @ meat @ inverse, method)
