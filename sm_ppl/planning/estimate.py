"""Point estimates and their standard errors."""

from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Columns, Spectrum
from sm_ppl.errors import ScoreMatchingError, listed, warn
from sm_ppl.estimation.minimum import find_minimum
from sm_ppl.estimation.newton import Tick
from sm_ppl.estimation.sandwich import find_sandwich
from sm_ppl.estimation.total import Loss
from sm_ppl.planning.planner import calibrate
from sm_ppl.surrogates.posterior import Posterior
from sm_ppl.surrogates.refine import refined
from sm_ppl.tracing.linear import InValues


class Estimate(NamedTuple):
    """`point` is unconstrained; `values` and `stderr` are constrained, by site."""

    point: np.ndarray
    values: dict[str, np.ndarray]
    stderr: dict[str, np.ndarray]
    calibration: str


def estimate(loss: Loss, calibration: Any, refine: bool, rng: np.random.Generator, tick: Tick) -> Estimate:
    program = loss.program
    sites = program.probe(0).of_kind("latent", "observed", "factor")
    if refine or any(site.name not in loss.structure.replaced and site.name not in program.held for site in sites):
        energy = refined(loss, rng, tick) if refine else calibrate(loss, calibration, tick)
        posterior = Posterior(loss, energy, jacobian=False)
        return posterior.settle(lambda each: (found := _mode(each, tick), found.point[None]))[0]
    minimum = find_minimum(loss, tick)
    if minimum.edge.any():
        raise ScoreMatchingError(
            f"The estimate of {program.names(minimum.edge)} is on the edge of its constraint, where standard errors "
            "do not hold. Relax the constraint, hold it with params=, or give it a prior and use sample_posterior."
        )
    sandwich = find_sandwich(loss, minimum, calibration if isinstance(calibration, str) else "sandwich")
    root = sandwich.spectrum.inverse_root
    inner, method = sandwich.covariance, sandwich.method
    if not isinstance(calibration, str):
        inner, method = (
            np.linalg.inv(calibration * root.T @ loss.hessian(minimum.point) @ root),
            f"{calibration:g}",
        )
    return _constrain(loss, sandwich.anchor, root @ inner @ root.T, sandwich.spectrum, method)


def _mode(posterior: Posterior, tick: Tick) -> Estimate:
    loss, mode = posterior.loss, posterior.mode(tick, 1e-16, 100)
    spectrum = Spectrum.of(np.nan_to_num(posterior.hessian(mode.point)))
    if not mode.converged or mode.edge.any() or not spectrum.is_positive:
        culprits = loss.program.names(mode.edge if mode.edge.any() else None)
        raise ScoreMatchingError(
            f"The posterior of {culprits} has a degenerate mode: on the edge of a support, at a kink of a prior "
            "or in the neck of a hierarchy. Use sample_posterior."
        )
    covariance = spectrum.inverse_root @ spectrum.inverse_root.T
    return _constrain(loss, mode.point, covariance, spectrum, posterior.calibration.method)


def _constrain(loss: Loss, point: np.ndarray, covariance: np.ndarray, spectrum: Spectrum, method: str) -> Estimate:
    """The delta method. An entry that moves along a direction of zero curvature has an infinite error."""
    program, backend = loss.program, loss.backend
    view = InValues(program.probe(0), loss.terms[0].block)

    def linearized(point: Array) -> tuple[Function, Array]:
        return backend.linearize(lambda p: view.natural(program.at(p)), point)[::-1]

    jacobian, values = Columns(backend, linearized, len(point))(point)
    variance = np.maximum(((covariance @ jacobian) * jacobian).sum(0), 0)
    errors = np.where(spectrum.unseen(jacobian.T), np.inf, np.sqrt(variance))

    stderr = view.split(errors)
    if unseen := [name for name, error in stderr.items() if np.isinf(error).any()]:
        warn(
            f"The score does not identify {listed(unseen)}: an offset, or entries that only matter in "
            "combination. Their standard errors are infinite, and their estimates arbitrary."
        )
    return Estimate(point, view.split(values), stderr, method)
