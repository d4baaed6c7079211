"""Drawing from the likelihood's posterior by the cheapest way that is verified at the draws."""

from collections.abc import Iterator

import numpy as np

from sm_ppl.errors import ScoreMatchingError, Unreachable, warn
from sm_ppl.normalizers.rules import Random
from sm_ppl.planning.peaks import Peaks
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.run import Sampling
from sm_ppl.shortcuts import Failed, Shortcut
from sm_ppl.surrogates.base import Surrogate
from sm_ppl.surrogates.cumulants import FEW_CUMULANTS, Cumulants, Expanded, Pivoted
from sm_ppl.surrogates.modes import MAX_MODES, mode_shares, sample_modes
from sm_ppl.surrogates.posterior import OVERDISPERSION, Posterior
from sm_ppl.surrogates.stand_ins import (
    DRAWS,
    Corrected,
    Enveloped,
    NaturalStandIn,
    StandIn,
    gaussian_draws,
    may_be_gaussian,
    thinned,
)
from sm_ppl.surrogates.tabulated import Tabulated
from sm_ppl.tracing.draws import notable
from sm_ppl.tracing.incomplete import Incomplete
from sm_ppl.tracing.tails import find_impropriety

_DEAR = 4000
"""The numbers in one evaluation past which a sampler's steps take longer than building and verifying a stand-in."""

_MAX_DIVERGING = 0.2
"""Past this share of transitions ending on a wall, chains no longer explore the posterior."""

_ATTEMPTS = 4
_SPREAD_DRAWS, _CHECKED_DRAWS = 16, 8


def sample_peaks(peaks: Peaks, settings: Sampling, reason: str) -> tuple[Draws, np.ndarray]:
    """The draws, and those of them that the likelihood was verified at, the most central first."""
    rng = peaks.rng
    for _ in range(_ATTEMPTS):
        for stand_in in _stand_ins(peaks):
            draws = _sample(peaks, stand_in, settings)
            points = draws.positions.reshape(-1, len(peaks.program.start))
            if stand_in is None or stand_in.holds(points, rng):
                break
        checked = np.concatenate([points[notable({"point": points})], rng.choice(points, _CHECKED_DRAWS)])
        if peaks.settle(checked):
            peaks.describe(reason, stand_in.summary if stand_in else "")
            _report_modes(peaks)
            _explain_divergences(peaks, draws, points)
            _require_proper(peaks, checked[-_CHECKED_DRAWS:])
            return draws, checked
    raise Unreachable(
        peaks.function.label,
        "its normalizer could not be summed accurately across the posterior",
        "Use priors that keep the density normalizable and its scale away from zero.",
    )


def for_host(peaks: Peaks, reason: str) -> Surrogate:
    """What the host's own inference can use from any start."""
    gaussian = _gaussian(peaks)
    stand_in = gaussian if gaussian and gaussian.is_convex else None
    if not stand_in:
        _compact(peaks)
    peaks.describe(reason, stand_in.summary if stand_in else "")
    if len(peaks.modes) > 1:
        warn(
            f"The posterior has {len(peaks.modes)} separated modes of real mass, and the host's own inference will see "
            "only one. Use sample_posterior, which weighs them."
        )
    return Enveloped(stand_in.surrogate if stand_in else peaks.likelihood, peaks.modes[0])


def _stand_ins(peaks: Peaks) -> Iterator[StandIn | None]:
    """Those that hold under the Laplace approximation, cheapest first, and then None for the likelihood itself."""
    regressions = _regressions(peaks)
    few_rows = bool(regressions) and peaks.likelihood.expanded_cost < FEW_CUMULANTS
    if not few_rows and (gaussian := _gaussian(peaks)):
        yield gaussian
    yield from _expansions(peaks, regressions)
    _compact(peaks)
    likelihood, posterior, mode, rng = peaks.likelihood, peaks.posterior, peaks.modes[0], peaks.rng
    tables = [part for part in likelihood.parts if isinstance(part, Tabulated)]
    if _may_stand_in(peaks):
        for rough in thinned(likelihood, posterior.spread(mode, 4, 1, rng), rng, len(mode.centre)):
            stand_in = StandIn(posterior, rough, mode, rng)
            if stand_in.holds(gaussian_draws(mode, rng), rng):
                yield stand_in
    if (
        likelihood.cost > _DEAR
        and len(peaks.modes) == 1
        and tables == likelihood.parts
        and not likelihood.components.rules
    ):
        points = posterior.spread(mode, DRAWS, 1, rng)
        for rough in thinned(
            likelihood, points[:_SPREAD_DRAWS], rng, sum({part.place: part.slopes.shape[2] for part in tables}.values())
        ):
            stand_in = NaturalStandIn(posterior, Corrected(likelihood, rough, mode.centre))
            if stand_in.holds(points, rng):
                yield stand_in
    yield None


def _may_stand_in(peaks: Peaks) -> bool:
    dear = peaks.likelihood.cost > _DEAR or not peaks.likelihood.is_whole
    return dear and len(peaks.modes) == 1 and bool(peaks.minima) and peaks.modes[0].gaussian


def _regressions(peaks: Peaks) -> list[Cumulants]:
    """The likelihood's parts, if all are regressions that are worth expanding."""
    likelihood = peaks.likelihood
    parts = [part for part in likelihood.parts if isinstance(part, Cumulants)]
    worthwhile = likelihood.is_plain and likelihood.cost > _DEAR and len(peaks.modes) == 1
    return parts if worthwhile and parts == likelihood.parts else []


def _expansions(peaks: Peaks, parts: list[Cumulants]) -> Iterator[StandIn]:
    mode, rng = peaks.modes[0], peaks.rng

    def promising(surrogate: Expanded | Pivoted) -> list[StandIn]:
        stand_in = NaturalStandIn(peaks.posterior, surrogate)
        # A hierarchy's Gaussian strays far from its posterior, so there only the draws can tell.
        return [stand_in] if not mode.gaussian or stand_in.holds(gaussian_draws(mode, rng), rng) else []

    if pivoted := Pivoted.find(parts, mode.centre):
        yield from promising(pivoted)
    if parts:
        yield from promising(Expanded(parts, peaks.program, mode.centre))


def _gaussian(peaks: Peaks) -> StandIn | None:
    if not (_may_stand_in(peaks) and may_be_gaussian(peaks.posterior, peaks.modes[0], peaks.rng)):
        return None
    stand_in = StandIn(peaks.posterior, None, peaks.modes[0], peaks.rng)
    return stand_in if stand_in.holds(gaussian_draws(peaks.modes[0], peaks.rng), peaks.rng) else None


def _compact(peaks: Peaks) -> None:
    if not peaks.likelihood.is_whole:
        raise Failed(Shortcut.BATCHES, "the posterior is too far from a Gaussian to sample without all the rows")
    if any(rule.can_compact for rule in peaks.likelihood.rules):
        count = -(-_SPREAD_DRAWS // len(peaks.modes))
        points = np.concatenate(
            [peaks.posterior.spread(mode, count, OVERDISPERSION, peaks.rng) for mode in peaks.modes]
        )
        values = [peaks.likelihood.values_at(point) for point in [peaks.modes[0].centre, *points]]
        each = zip(peaks.likelihood.rules, peaks.likelihood.counts, strict=True)
        peaks.use([rule.compact(values, rows) if rule.can_compact else rule for rule, rows in each])


def _sample(peaks: Peaks, stand_in: StandIn | None, settings: Sampling) -> Draws:
    posterior, modes, rng = peaks.posterior, peaks.modes, peaks.rng
    if 1 < len(modes) <= MAX_MODES:
        return sample_modes(posterior, modes, settings, rng)
    # Modes that are too many to weigh get a chain each, so that R-hat shows them.
    homes = [modes[chain % len(modes)] for chain in range(settings.num_chains)]
    start = np.concatenate([posterior.spread(home, 1, OVERDISPERSION, rng) for home in homes])
    posterior = Posterior(peaks.structure, stand_in.surrogate, jacobian=True) if stand_in else posterior
    return posterior.sample(start, modes[0].root, settings, rng)


def _report_modes(peaks: Peaks) -> None:
    count, plan = len(peaks.modes), peaks.program.backend.plan
    if count > MAX_MODES:
        warn(f"The posterior has {count} separated modes or more, too many to weigh. Each chain stays in its own.")
    elif count > 1:
        shares = ", ".join(f"{share:.2g}" for share in mode_shares(peaks.posterior, peaks.modes))
        plan.note("The posterior's modes", f"the draws carry the weights of all {count}, which are about {shares}")
        warn(
            f"The posterior has {count} separated modes, with weights of about {shares}. The draws carry them, so a "
            "mean lies between modes. If they differ only in labels or a sign, fix that in the priors to leave one."
        )


def _explain_divergences(peaks: Peaks, draws: Draws, points: np.ndarray) -> None:
    """A step past the draws, away from their mean, shows whether they are hemmed in by an infinite mass."""
    moving = [block for block in peaks.structure.blocks if block.moves]
    if moving and (share := draws.stats["diverging"].mean()) > _MAX_DIVERGING:
        raise ScoreMatchingError(
            f"{moving[0].label} has a bound that several parameters set together, and its density does not vanish "
            f"there, so {share:.0%} of the transitions diverged on it. Let one parameter set each bound, or give the "
            "rows a density that falls to zero at it, as added noise does."
        )
    past = 2 * points[notable({"": points})] - points.mean(0)
    if draws.stats["diverging"].any() and any(peaks.escapes(point) and _is_improper(peaks, point) for point in past):
        warn(
            "The posterior reaches the limit of the densities that can be normalized. The draws stay inside it, but a "
            "step across it counts as a divergence. A prior that keeps the tail's coefficient positive avoids that."
        )


def _is_improper(peaks: Peaks, point: np.ndarray) -> bool:
    """A proper density may also have its mass far beyond the rows."""
    values, rules = peaks.likelihood.values_at(point), peaks.likelihood.rules
    return any(find_impropriety(rule.density.at(values)) for rule in rules if not isinstance(rule.density, Incomplete))


def _require_proper(peaks: Peaks, points: np.ndarray) -> None:
    """Draws of a wide row do not reach far enough to turn a chain back from where the mass is infinite."""
    for rule in [
        rule for rule in peaks.likelihood.rules if isinstance(rule, Random) and not isinstance(rule.density, Incomplete)
    ]:
        reasons = [find_impropriety(rule.density.at(peaks.likelihood.values_at(point))) for point in points]
        if sum(map(bool, reasons)) > 1:
            raise ScoreMatchingError(
                f"{rule.density.block.label} has a density that cannot be normalized over much of the posterior: "
                f"{next(filter(None, reasons))}. Give the parameters that govern its tails priors that keep it proper, "
                "or add a term that confines it."
            )
