"""Point estimates and their standard errors."""

from typing import NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Columns, Spectrum
from sm_ppl.errors import listed, warn
from sm_ppl.estimation.newton import Tick
from sm_ppl.estimation.sandwich import find_sandwich
from sm_ppl.planning.fields.likelihood import FieldLikelihood
from sm_ppl.planning.fields.priors import with_field_priors
from sm_ppl.planning.likelihood import likelihood_peaks
from sm_ppl.planning.maximum import checked_peak, degenerate, on_the_edge, peak_covariance
from sm_ppl.planning.planner import Planner
from sm_ppl.planning.posteriors import calibrated, confirm, pilot
from sm_ppl.surrogates.base import Given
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
    description: str


def estimate(planner: Planner, tick: Tick) -> Estimate:
    """The likelihood's peak or the loss's minimum or, with priors or other likelihoods, a posterior's mode."""
    by_score = _calibrated_mode if planner.has_priors else _minimum
    planner, verify = with_field_priors(planner, pilot)
    by_likelihood = _field_peak if planner.structure.dependent else _peak
    found = planner.choose(lambda: by_likelihood(planner, tick), lambda: by_score(planner, tick))
    verify(found.point[None])
    return found


def _field_peak(planner: Planner, tick: Tick) -> Estimate:
    """One field has no rows to take a sandwich over, so its errors are from the information."""
    likelihood = FieldLikelihood(planner, tick)
    point, spectrum = likelihood.peak()
    root = spectrum.inverse_root
    return _constrained(planner.program, point, root @ root.T, spectrum, Given.method, likelihood.description)


def _peak(planner: Planner, tick: Tick) -> Estimate:
    peaks = likelihood_peaks(planner, tick, sampled=False)
    point, spectrum = checked_peak(peaks, planner.has_priors, lambda: any(each.is_kinked() for each in planner.checks))
    planner.verify(point[None], peaks)
    covariance, method = peak_covariance(peaks, point, spectrum, planner.has_priors)
    peaks.describe(planner.reason)
    return _constrained(planner.program, point, covariance, spectrum, method, peaks.likelihood.description)


def _minimum(planner: Planner, tick: Tick) -> Estimate:
    program, calibration = planner.program, planner.options.calibration
    function, minimum = planner.scorable, planner.minimum(tick)
    if minimum.edge.any():
        raise on_the_edge(program, minimum.edge)
    sandwich = find_sandwich(function, minimum, calibration if isinstance(calibration, str) else "sandwich")
    root, inner, method = sandwich.spectrum.inverse_root, sandwich.covariance, sandwich.method
    if not isinstance(calibration, str):
        inner, method = np.linalg.inv(calibration * root.T @ function.hessian(minimum.point) @ root), f"{calibration:g}"
    source = f"the {method}" if isinstance(calibration, str) else f"the curvature of {method} times the loss"
    planner.verify(minimum.point[None])
    planner.conclude(f"score matching, with standard errors from {source}", minimum.point)
    return _constrained(program, minimum.point, root @ inner @ root.T, sandwich.spectrum, method, function.description)


def _calibrated_mode(planner: Planner, tick: Tick) -> Estimate:
    surrogate = calibrated(planner, tick)
    posterior = Posterior(planner.structure, surrogate, jacobian=False)
    mode = posterior.mode(tick, 1e-16, 100)
    spectrum = Spectrum.of(np.nan_to_num(posterior.hessian(mode.point)))
    if not mode.converged or mode.edge.any() or not spectrum.is_positive:
        raise degenerate(planner.program, mode.edge)
    confirm(planner, surrogate, mode.point[None])
    root, description = spectrum.inverse_root, planner.function.description
    return _constrained(planner.program, mode.point, root @ root.T, spectrum, surrogate.method, description)


def _constrained(
    program: Program, point: np.ndarray, covariance: np.ndarray, spectrum: Spectrum, method: str, description: str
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
            f"The data does not identify {listed(unseen)}: an offset, or entries that only matter in "
            "combination. Their standard errors are infinite, and their estimates arbitrary."
        )
    return Estimate(point, covariance, unflattened(values, like), stderr, method, description)
