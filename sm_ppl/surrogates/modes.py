"""Drawing from several modes with their own weights, by folding them onto one (Wang, Jones and Meng, 2022).

A Gaussian mixture shares each point out among the modes. Each mode's share of the posterior is standardized, and the
shares are added up into one density with a single mode, which chains can explore. A draw from it is then sent back to
a mode in proportion to what that mode added there. The draws are exact, however rough the mixture is.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from sm_ppl.backends import Array
from sm_ppl.backends.linalg import Spectrum, over_points
from sm_ppl.errors import Interrupted
from sm_ppl.estimation.newton import Minimum
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.run import Sampling
from sm_ppl.surrogates.posterior import Laplace, Posterior, sample_potential

MAX_MODES = 16
"""Each step of a chain evaluates the model once for each mode."""


_NOISE = 0.01
"""The rounding in a log likelihood past which its peak means nothing."""

_RUNAWAY = 0.6
"""Over Newton's last step a finite peak keeps all of its curvature, and one at infinity less than this share."""

_LEAST_SHARE = 1e-3
_VALLEY = 2
"""The rise in the potential between two modes that a chain crosses without help."""


def is_sound(posterior: Posterior, minimum: Minimum, stopped: bool) -> bool:
    """Whether a descent ended at a peak or a kink, and not in a funnel's neck or in rounding.

    Far out, a model's differences of huge numbers are noise or exactly zero, which can pass for a high likelihood.
    """
    point = minimum.point
    nearby = [posterior.value(point * (1 + shift)) for shift in (-1e-13, 1e-13, 3e-13)]
    if not np.ptp([minimum.value, *nearby]) < _NOISE:
        return False
    if minimum.converged or not stopped:
        return minimum.converged
    gradient, curvature = posterior.both(point)[1], np.abs(np.diag(posterior.hessian(point)))
    if not (curvature * (1e-7 * point) ** 2 < 1).all():
        return False
    # Beside a kink, the value still rises uphill as the gradient says.
    steep = np.argsort(-np.abs(gradient))[: min(8, np.count_nonzero(np.abs(gradient) > _NOISE))]
    steps = np.diag(_NOISE / np.where(gradient == 0, np.inf, gradient))[steep]
    return all(posterior.value(point + step) > minimum.value + _NOISE / 4 for step in steps)


def running_away(posterior: Posterior, point: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Flags the coordinates whose peak is at infinity, if `step`, Newton's last from `point`, shows any."""
    before, after = (step @ posterior.hessian(each) @ step for each in (point, point + step))
    return (np.abs(step) > 0.01 * np.abs(step).max()) & (after < _RUNAWAY * before)


def distinct_modes(posterior: Posterior, minima: Sequence[Minimum], rng: np.random.Generator) -> list[Laplace]:
    """Those of the minima, which come best first, that hold real mass and that chains would not move between."""
    function, modes = posterior.surrogate.function, [posterior.around(minima[0].point, not minima[0].edge.any(), rng)]
    angular = any(term.block.support.period(term.block.width).any() for term in function.terms)

    def is_apart(minimum: Minimum, mode: Laplace) -> bool:
        gap = minimum.point - mode.centre
        # Whole turns of an angle's location give the same density under another name.
        if angular and np.abs(np.linalg.solve(mode.root, (gap + np.pi) % (2 * np.pi) - np.pi)).max() < 3:
            return False
        return max(posterior.value(mode.centre + t * gap) for t in np.linspace(0.1, 0.9, 7)) > minimum.value + _VALLEY

    for minimum in minima[1:]:
        if minimum.value < minima[0].value + 20 + len(minimum.point) and all(is_apart(minimum, mode) for mode in modes):
            # A descent from a mirrored start can end on a saddle, such as a direction's opposite.
            if (
                minimum.converged
                and not minimum.edge.any()
                and not Spectrum.of(posterior.hessian(minimum.point)).is_positive
            ):
                continue
            modes.append(posterior.around(minimum.point, not minimum.edge.any(), rng))
    shares = mode_shares(posterior, modes) if len(modes) > 1 else np.ones(1)
    return [modes[index] for index in np.argsort(-shares, stable=True) if shares[index] > _LEAST_SHARE]


def mode_shares(posterior: Posterior, modes: Sequence[Laplace]) -> np.ndarray:
    """By Laplace's method."""
    return softmax([np.linalg.slogdet(mode.root)[1] - posterior.value(mode.centre) for mode in modes])


def sample_modes(posterior: Posterior, modes: Sequence[Laplace], settings: Sampling, rng: np.random.Generator) -> Draws:
    backend, xp = posterior.program.backend, posterior.program.backend.xp
    centres, roots = np.array([mode.centre for mode in modes]), np.array([mode.root for mode in modes])
    volumes, masses, size = np.linalg.slogdet(roots)[1], np.log(mode_shares(posterior, modes)), centres.shape[1]
    arrays = list(map(backend.array, (centres, roots, np.linalg.inv(roots), masses - volumes, volumes)))

    def log_shares(z: Array) -> Array:
        centre, root, whiten, height, volume = arrays
        points = centre + root @ z
        standard = xp.sum(whiten * (points[:, None] - centre)[:, :, None], axis=-1)
        own = height - xp.sum(z * z) / 2 - backend.logsumexp(height - xp.sum(standard * standard, axis=-1) / 2)
        return own + volume - backend.vmap(posterior.potential)(points)

    def unfolded(draws: Draws) -> Draws:
        z = draws.positions.reshape(-1, size)
        shares = softmax(over_points(backend, log_shares, len(modes) * posterior.cost)(z), 1)
        chosen = (shares.cumsum(1)[:, :-1] < rng.random((len(z), 1))).sum(1)
        points = np.zeros_like(z)
        for number, mode in enumerate(modes):
            points[chosen == number] = mode.centre + z[chosen == number] @ mode.root.T
        stats = draws.stats and draws.stats | {"lp": -posterior.values(points).reshape(draws.stats["lp"].shape)}
        return draws._replace(positions=points.reshape(draws.positions.shape), stats=stats)

    start = rng.standard_normal((settings.num_chains, size)) / 2
    try:
        draws = sample_potential(
            posterior, lambda z: -backend.logsumexp(log_shares(z)), start, np.eye(size), settings, rng
        )
    except Interrupted as stop:
        raise Interrupted(stop.partial and unfolded(stop.partial)) from None
    return unfolded(draws)
