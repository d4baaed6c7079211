"""Whether the likelihood's peak is one that standard errors can describe, and what they are."""

import warnings
from collections.abc import Callable

import numpy as np
from scipy import optimize

from sm_ppl.backends.linalg import Spectrum, symmetric
from sm_ppl.errors import ScoreMatchingError, Uncalibrated, Unreachable, warn
from sm_ppl.estimation.dependence import Units
from sm_ppl.estimation.reading import Samples
from sm_ppl.normalizers.rules import Sum
from sm_ppl.planning.peaks import CONFINE, NEAR_INFINITE_MASS, Peaks
from sm_ppl.surrogates.likelihood import Likelihood
from sm_ppl.surrogates.modes import running_away
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.incomplete import Incomplete
from sm_ppl.tracing.labels import name_entries
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.tails import find_impropriety

_STALLED = 0.1
"""The squared standard errors from a peak at which Newton's steps may stop, as they do at a kink."""

_FAINT = 1e-6
"""An eigenvalue of the scaled Hessian that is small enough to be what an optimizer's tolerance leaves of zero."""

_RIVAL = 2
"""A second peak within this much log likelihood belongs in a 95% confidence set."""

_LEVERAGE_WORK = 30_000_000
_STEP = 0.01


def checked_peak(peaks: Peaks, has_priors: bool, is_kinked: Callable[[], bool]) -> tuple[np.ndarray, Spectrum]:
    """The best minimum, and the spectrum of the Hessian there."""
    posterior, program, minimum = peaks.posterior, peaks.program, peaks.minima[0]
    if (walled := minimum.edge & program.walled).any():
        raise ScoreMatchingError(
            f"The estimate of {program.names(walled)} puts a bound of the support on the most extreme row, where "
            "standard errors do not hold. Give it a prior and use sample_posterior."
        )
    if minimum.edge.any():
        raise degenerate(program, minimum.edge) if has_priors else on_the_edge(program, minimum.edge)
    point, hessian = minimum.point, np.nan_to_num(posterior.hessian(minimum.point))
    spectrum, gradient = _spectrum(peaks, point, hessian, has_priors), posterior.both(point)[1]
    root, flat = spectrum.inverse_root, np.abs(np.diag(hessian)) < 1e-300
    # An offset is flat everywhere, and an estimate that has run off only where it has come to.
    if flat.any() and posterior.value(np.where(flat, program.start, point)) > minimum.value + 0.01:
        raise _infinite(peaks, flat)
    if not root.size:
        raise ScoreMatchingError(
            f"{peaks.function.label}: nothing to estimate. Its density does not depend on {program.names()}."
        )
    step = -root @ root.T @ gradient
    rough = not minimum.converged or _is_rough(peaks, point, root)
    kinked = rough and not minimum.loose.any() and spectrum.is_positive and is_kinked()
    if kinked and not peaks.escapes(point + step):
        point = _along_kinks(peaks, point, root)
        spectrum = spectrum if has_priors else Spectrum.of(_secant_hessian(peaks, point, hessian))
    elif minimum.loose.any() or not spectrum.is_positive or -step @ gradient > _STALLED:
        if peaks.escapes(point + step):
            raise Unreachable(peaks.function.label, NEAR_INFINITE_MASS, CONFINE)
        if has_priors:
            raise degenerate(program, minimum.loose)
        raise Unreachable(
            peaks.function.label, "the optimizer did not converge to a peak of it", "Start elsewhere with init=."
        )
    elif (away := running_away(posterior, point, step)).any():
        raise _infinite(peaks, away)
    elif minimum.converged:
        finest = peaks.likelihood.with_rules([rule.sharpest for rule in peaks.likelihood.rules])
        if finest is not peaks.likelihood:
            gradient = type(posterior)(peaks.structure, finest, jacobian=False).both(point)[1]
        point = point - root @ root.T @ gradient
        spectrum = _spectrum(peaks, point, np.nan_to_num(posterior.hessian(point)), has_priors)
    values = peaks.likelihood.values_at(point)
    for rule in peaks.likelihood.rules:
        if (
            isinstance(rule, Sum)
            and not isinstance(rule.density, Incomplete)
            and (reason := _impropriety(rule.density.at(values)))
        ):
            raise Unreachable(rule.density.block.label, f"the density at its peak cannot be normalized: {reason}")
    rivals = [other.point - point for other in peaks.minima if 1e-3 < other.value - minimum.value < _RIVAL]
    if any(gap @ hessian @ gap > 4 * _RIVAL for gap in rivals):
        warn("The likelihood has a second peak, almost as high, that the errors leave out. Use sample_posterior.")
    return point, spectrum


def peak_covariance(peaks: Peaks, point: np.ndarray, spectrum: Spectrum, has_priors: bool) -> tuple[np.ndarray, str]:
    """With priors the inverse Hessian, and otherwise the sandwich of the rows' gradients."""
    root, function = spectrum.inverse_root, peaks.function
    if has_priors:
        return root @ root.T, Likelihood.method

    def gradients(units: Units) -> np.ndarray:
        return _gradients(peaks, units, point) @ root

    def leverages(units: Units) -> np.ndarray:
        return units.remembered("own curvature", point, lambda: _leverages(peaks, units, point, root))

    meat = function.dependence.meat(gradients, leverages, "auto")
    if meat is None and function.dependence.clustered:
        raise Uncalibrated(
            f"{function.label}: too few clusters to judge the error of {root.shape[1]} parameters. Use more, or hold "
            "some parameters with params=."
        )
    return (root @ meat.matrix @ root.T, meat.method) if meat else (root @ root.T, Likelihood.method)


def on_the_edge(program: Program, edge: np.ndarray) -> ScoreMatchingError:
    return ScoreMatchingError(
        f"The estimate of {name_entries(program, edge)} is on the edge of its constraint, where standard errors do not "
        "hold. Relax the constraint, hold it with params=, or give it a prior and use sample_posterior."
    )


def degenerate(program: Program, flagged: np.ndarray) -> ScoreMatchingError:
    return ScoreMatchingError(
        f"The posterior of {program.names(flagged if flagged.any() else None)} has a degenerate mode: on the edge of a "
        "support, at a kink of a prior or in the neck of a hierarchy. Use sample_posterior."
    )


def _is_rough(peaks: Peaks, point: np.ndarray, root: np.ndarray) -> bool:
    """Whether the gradient fails to change as the Hessian says, over fractions of a standard error."""
    steps = np.outer([0.03, 0.1, 0.3], root.mean(1) * root.shape[1] ** 0.5)
    secants = [
        (peaks.posterior.both(point + step)[1] - peaks.posterior.both(point - step)[1]) @ step / 2 for step in steps
    ]
    return not np.allclose(secants, np.square([0.03, 0.1, 0.3]), 0.03, 0)


def _along_kinks(peaks: Peaks, point: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Newton's steps stall at the first kink that is nearly level. Quasi-Newton steps learn to follow it."""

    def whitened(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = peaks.posterior.both(point + root @ z)
        return float(value), gradient @ root

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of a line search that meets a kink.
        return point + root @ optimize.minimize(whitened, np.zeros(root.shape[1]), jac=True, options={"maxiter": 50}).x


def _secant_hessian(peaks: Peaks, point: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """At a kink the curvature is the density of the rows there, which derivatives take from the model.

    Differences of the gradient count the rows instead, over a band that narrows as the cube root of their number.
    """
    reach = 1.5 * peaks.rows ** (1 / 6)
    for _ in range(2):
        root = Spectrum.of(hessian).inverse_root
        ahead, behind = (
            np.array([peaks.posterior.both(point + side * step)[1] for step in root.T]) for side in (reach, -reach)
        )
        values, vectors = np.linalg.eigh(symmetric(np.nan_to_num((ahead - behind) @ root / (2 * reach))))
        factor = hessian @ root @ vectors
        hessian = factor * np.clip(values, 0.2, 5) @ factor.T
    return hessian


def _infinite(peaks: Peaks, flagged: np.ndarray) -> ScoreMatchingError:
    discrete = any(term.block.support.discrete(term.block.width).any() for term in peaks.function.terms)
    cause = (
        "some combination of states never occurs in the data, or a limit of the model"
        if discrete
        else "a limit of the model"
    )
    return ScoreMatchingError(
        f"{peaks.function.label}: the estimate of {name_entries(peaks.program, flagged)} is infinite, because "
        f"{cause} fits best. Give it a prior, or hold it with params=."
    )


def _impropriety(density: Conditional) -> str | None:
    """Draws do not reach far enough to show an infinite mass, and nor does a grid along a narrow ridge."""
    return find_impropriety(density) if density.block.width > 1 else None


def _spectrum(peaks: Peaks, point: np.ndarray, hessian: np.ndarray, has_priors: bool) -> Spectrum:
    """Along a curved ridge the Hessian is zero only at the very peak, but the rows' gradients are zero anywhere."""
    spectrum = Spectrum.of(hessian)
    faint = spectrum.nonzero & (np.abs(spectrum.values) < _FAINT)
    if has_priors or not faint.any():
        return spectrum
    [squares] = peaks.function.dependence.fold(
        lambda units: [units.copies @ np.square(_gradients(peaks, units, point) @ spectrum.vectors)]
    )
    return spectrum._replace(values=spectrum.values * ~(faint & (squares < 1e-3 * np.abs(spectrum.values))))


def _gradients(peaks: Peaks, units: Units, point: np.ndarray) -> np.ndarray:
    def per_row(batch: Samples, _: list[np.ndarray]) -> list[np.ndarray]:
        return peaks.likelihood.by_term(
            [part.row_gradients(point, batch[part.place]) for part in peaks.likelihood.parts]
        )

    return units.remembered("likelihood", point, lambda: units.total(per_row, 0.5))


def _leverages(peaks: Peaks, units: Units, point: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Each unit's own share of the curvature along its own gradient.

    Rows with one density have equal shares, and so, nearly, do those of long data.
    """
    parts, rows = peaks.likelihood.parts, peaks.rows
    shares = units.total(lambda batch, _: [np.full((len(sample.x), 1), 1 / rows) for sample in batch], 1)[:, 0]
    if peaks.function.pilot is not peaks.function or not any(
        part.rule.density.batch_shape for part in parts[: len(peaks.function.terms)]
    ):
        return shares

    def losses(at: np.ndarray) -> np.ndarray:
        tables = peaks.likelihood.by_term([part.row_losses(at, part.term.sample)[:, None] for part in parts])
        return units.total(lambda *_: tables, 1)[:, 0]

    own = _gradients(peaks, units, point) @ root
    lengths = np.linalg.norm(own, axis=1)
    # Each takes a few passes over the rows, so past some cost only the most influential units are measured.
    most = int(np.clip(_LEVERAGE_WORK // peaks.likelihood.cost, 20, 200))
    for unit in np.argsort(-lengths)[: min(np.count_nonzero(lengths), most)]:
        step = _STEP * root @ own[unit] / lengths[unit]
        # On each side apart, since the peak may lie on this unit's own kink.
        sides = [np.diff([losses(point + side * k * step)[unit] for k in (1, 2, 3)], 2)[0] for side in (1, -1)]
        shares[unit] = min(sides) / _STEP**2
    return np.clip(np.nan_to_num(shares), 0, 1)
