"""Posteriors, by the likelihood or else by calibrated score matching."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy import stats

from sm_ppl.errors import ScoreMatchingError, ScoreMatchingWarning, Uncalibrated
from sm_ppl.estimation.minimum import pilot_is_typical
from sm_ppl.estimation.newton import Tick
from sm_ppl.estimation.sandwich import find_sandwich
from sm_ppl.planning.fields.likelihood import PILOT, FieldLikelihood
from sm_ppl.planning.fields.priors import is_ordinary, sample_ordinary, with_field_priors
from sm_ppl.planning.likelihood import likelihood_peaks
from sm_ppl.planning.planner import Planner
from sm_ppl.planning.sampling import for_host, sample_peaks
from sm_ppl.progress import progress_bar
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.run import Sampling
from sm_ppl.surrogates.adjusted import Adjusted
from sm_ppl.surrogates.base import Surrogate, Tempered
from sm_ppl.surrogates.likelihood import Likelihood
from sm_ppl.surrogates.matched import require_hosts_coordinates
from sm_ppl.surrogates.posterior import OVERDISPERSION, Posterior
from sm_ppl.surrogates.stand_ins import Flat
from sm_ppl.tracing.draws import notable

_LAPLACE_DRAWS = 4

_CONFLICT = 1e-4
"""The chance below which a prior is taken to have pulled a posterior away from the score-matching estimate."""


class Sampled(NamedTuple):
    """`method` is what results record as their calibration, and `description` as their objective."""

    draws: Draws
    method: str
    description: str


def sample(planner: Planner, settings: Sampling) -> Sampled:
    planner, verify = with_field_priors(planner, pilot)
    found = _sample(planner, settings)
    verify(found.draws.positions.reshape(-1, len(planner.program.start)))
    return found


def pilot(planner: Planner) -> Draws:
    """A short run, for a planner whose latent fields are normalized. Only the final one warns."""
    with warnings.catch_warnings(action="ignore", category=ScoreMatchingWarning):
        return _sample(planner, PILOT).draws


def _sample(planner: Planner, settings: Sampling) -> Sampled:
    if is_ordinary(planner):
        return Sampled(sample_ordinary(planner, settings), Likelihood.method, "Likelihood")

    def by_likelihood() -> Sampled:
        with progress_bar(settings.progress, "mode") as bar:
            if planner.structure.dependent:
                likelihood = FieldLikelihood(planner, lambda _: bar.update())
                return Sampled(likelihood.sample(settings), Likelihood.method, likelihood.description)
            peaks = likelihood_peaks(planner, lambda _: bar.update(), sampled=True)
        draws, checked = sample_peaks(peaks, settings, planner.reason)
        planner.verify(checked[:7], peaks)
        return Sampled(draws, Likelihood.method, peaks.likelihood.description)

    def by_score() -> Sampled:
        with progress_bar(settings.progress, "calibration") as bar:
            surrogate, rng = calibrated(planner, lambda _: bar.update()), planner.rng
        posterior = Posterior(planner.structure, surrogate, jacobian=True)
        laplace = posterior.laplace(rng)
        start = posterior.spread(laplace, settings.num_chains, OVERDISPERSION, rng)
        draws = posterior.sample(start, laplace.root, settings, rng)
        points = draws.positions.reshape(-1, start.shape[1])
        confirm(planner, surrogate, points[notable({"point": points})])
        return Sampled(draws, surrogate.method, planner.function.description)

    return planner.choose(by_likelihood, by_score)


def settled(planner: Planner, tick: Tick) -> Surrogate:
    """A surrogate that is verified across the Laplace approximation, for inference that the host will run itself."""
    require_hosts_coordinates(planner.program)
    planner, verify = with_field_priors(planner, pilot)
    # Where the host will go is not known, so a closed form has to hold far and wide.
    verify(np.array([planner.program.near(planner.program.start, seed, 3) for seed in range(8)]), False)
    if is_ordinary(planner):
        return Flat(planner.program)

    def by_likelihood() -> Surrogate:
        if planner.structure.dependent:
            return FieldLikelihood(planner, tick).surrogate()
        peaks = likelihood_peaks(planner, tick, sampled=True)
        surrogate, mode = for_host(peaks, planner.reason), peaks.modes[0]
        planner.verify(np.r_[[mode.centre], peaks.posterior.spread(mode, _LAPLACE_DRAWS, 1, planner.rng)], peaks)
        return surrogate

    def by_score() -> Surrogate:
        surrogate = calibrated(planner, tick)
        posterior = Posterior(planner.structure, surrogate, jacobian=True)
        laplace = posterior.laplace(planner.rng)
        confirm(planner, surrogate, np.r_[[laplace.centre], posterior.spread(laplace, _LAPLACE_DRAWS, 1, planner.rng)])
        return surrogate

    return planner.choose(by_likelihood, by_score)


def calibrated(planner: Planner, tick: Tick) -> Surrogate:
    """The score-matching loss, as a stand-in for the scored sites' negative log likelihood."""
    function, calibration = planner.scorable, planner.options.calibration
    if not isinstance(calibration, str):
        return _tempered(planner, float(calibration))
    try:
        sandwich = find_sandwich(function, planner.minimum(tick), calibration)
    except Uncalibrated as error:
        if error.temperature is None:
            raise
        return _tempered(planner, error.temperature, "temperature")
    if function.absorbed or function.pilot is function:
        return Adjusted(function, sandwich)
    if not pilot_is_typical(function, sandwich.anchor):
        planner.require_all_rows("some parameter rests on too few rows for a sample of them to show it")
    return Adjusted(function.pilot, sandwich.whitening(function.pilot.gram(sandwich.anchor).matrix))


def confirm(planner: Planner, surrogate: Surrogate, points: np.ndarray) -> None:
    """Verify a calibrated answer at `points`, the most central first."""
    planner.verify(points)
    if isinstance(surrogate, Adjusted):
        _require_agreement(planner, surrogate, points[0])
    planner.conclude(surrogate.summary, points[0], *[surrogate.start] * isinstance(surrogate, Adjusted))


def _tempered(planner: Planner, weight: float, method: str | None = None) -> Tempered:
    if not planner.scorable.absorbed:
        planner.require_all_rows("a multiple of this loss takes all the rows at each step")
    return Tempered(planner.scorable, weight, method)


def _require_agreement(planner: Planner, surrogate: Adjusted, point: np.ndarray) -> None:
    """At z standard errors from its centre, a Gaussian's slope is off by about z squared over the root of the rows."""
    backend, rank = planner.backend, len(surrogate.centre)
    squared = 2 * float(backend.on_numpy(backend.compile(lambda at: surrogate.energy(planner.program.at(at))))(point))
    if squared > max(stats.chi2.isf(_CONFLICT, rank), rank + sum(planner.function.rows) ** 0.5):
        raise ScoreMatchingError(
            f"{planner.function.label}: the priors pull the posterior {squared**0.5:.1f} standard errors from the "
            "score-matching estimate, where its calibration does not hold. Use the likelihood, as the defaults do, or "
            "priors that allow for what the data says."
        )
