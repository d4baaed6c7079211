"""Point estimates and their standard errors."""

from typing import NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Columns, Spectrum
from sm_ppl.errors import ScoreMatchingError, listed, warn
from sm_ppl.estimation.newton import Tick
from sm_ppl.estimation.sandwich import find_sandwich
from sm_ppl.planning.planner import Planner
from sm_ppl.surrogates.posterior import Posterior
from sm_ppl.tracing.densities import flattened, unflattened
from sm_ppl.tracing.program import Program


class Estimate(NamedTuple):
    """`point` and `covariance` are unconstrained; `values` and `stderr` are constrained, by site."""

    point: np.ndarray
    covariance: np.ndarray
    values: dict[str, np.ndarray]
    stderr: dict[str, np.ndarray]
    calibration: str


def estimate(planner: Planner, tick: Tick) -> Estimate:
    """The minimum of the loss or, where the model has priors or other likelihoods, the posterior's mode."""
    program, calibration = planner.program, planner.options.calibration
    sites = program.probe(0).of_kind("latent", "observed", "factor")
    others = [site for site in sites if site.name not in planner.structure.replaced and site.name not in program.held]
    if planner.options.refine or others:
        return _posterior_mode(planner, tick)
    function, minimum = planner.function, planner.minimum(tick)
    if minimum.edge.any():
        raise ScoreMatchingError(
            f"The estimate of {program.names(minimum.edge)} is on the edge of its constraint, where standard errors "
            "do not hold. Relax the constraint, hold it with params=, or give it a prior and use sample_posterior."
        )
    sandwich = find_sandwich(function, minimum, calibration if isinstance(calibration, str) else "sandwich")
    root, inner, method = sandwich.spectrum.inverse_root, sandwich.covariance, sandwich.method
    if not isinstance(calibration, str):
        inner, method = np.linalg.inv(calibration * root.T @ function.hessian(minimum.point) @ root), f"{calibration:g}"
    source = f"the {method}" if isinstance(calibration, str) else f"the curvature of {method} times the loss"
    planner.verify(minimum.point[None], f"score matching, with standard errors from {source}")
    return _constrained(program, minimum.point, root @ inner @ root.T, sandwich.spectrum, method)


def _posterior_mode(planner: Planner, tick: Tick) -> Estimate:
    def find(posterior: Posterior) -> tuple[tuple[np.ndarray, Spectrum], np.ndarray]:
        mode = posterior.mode(tick, 1e-16, 100)
        spectrum = Spectrum.of(np.nan_to_num(posterior.hessian(mode.point)))
        if not mode.converged or mode.edge.any() or not spectrum.is_positive:
            raise ScoreMatchingError(
                f"The posterior of {planner.program.names(mode.edge if mode.edge.any() else None)} has a degenerate "
                "mode: on the edge of a support, at a kink of a prior or in the neck of a hierarchy. Use "
                "sample_posterior."
            )
        return (mode.point, spectrum), mode.point[None]

    (point, spectrum), surrogate = Posterior(planner.structure, planner.surrogate(tick), jacobian=False).settle(find)
    planner.verify(point[None], surrogate.summary)
    root = spectrum.inverse_root
    return _constrained(planner.program, point, root @ root.T, spectrum, surrogate.method)


def _constrained(
    program: Program, point: np.ndarray, covariance: np.ndarray, spectrum: Spectrum, method: str
) -> Estimate:
    """The delta method. An entry that moves along a direction of zero curvature has an infinite error."""
    backend, like = program.backend, program.probe(0).values

    def linearized(point: Array) -> tuple[Function, Array]:
        return backend.linearize(lambda p: flattened(backend, program.at(p).values), point)[::-1]

    jacobian, values = Columns(backend, linearized, len(point))(point)
    variance = np.maximum(((covariance @ jacobian) * jacobian).sum(0), 0)
    errors = np.where(spectrum.unseen(jacobian.T), np.inf, np.sqrt(variance))
    stderr = unflattened(errors, like)
    if unseen := [name for name, error in stderr.items() if np.isinf(error).any()]:
        warn(
            f"The score does not identify {listed(unseen)}: an offset, or entries that only matter in "
            "combination. Their standard errors are infinite, and their estimates arbitrary."
        )
    return Estimate(point, covariance, unflattened(values, like), stderr, method)
