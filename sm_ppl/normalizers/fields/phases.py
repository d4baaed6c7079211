"""The empty and the full state of binary values without a graph, whose mass no chain from the data would find.

An exponential random graph model can put nearly all its mass there (Handcock, 2003), behind a valley so deep that draws
near the data look settled. So the mass of each phase is estimated by itself.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from sm_ppl.errors import ScoreMatchingError
from sm_ppl.normalizers.fields.scores import SiteScores
from sm_ppl.samplers.fields.target import POINT, FieldTarget, for_each

_COLLAPSED = 0.25
"""A draw has collapsed if it is this share of the data's distance from an extreme state, or less."""

_MAX_COLLAPSED = 0.2
"""The share of a fitted model's mass that may lie there."""

_RECORDS, _MEAN_FIELD_STEPS = 8, 20


class Degenerate(ScoreMatchingError):
    """A model's draws collapse to the empty or the full state."""

    def __init__(self, label: str, *_: object) -> None:
        super().__init__(label)

    def __str__(self) -> str:
        return (
            f"{self.args[0]} has a degenerate model: near its estimate, the draws collapse to the empty or the full "
            "state, as an empty or a complete graph is. Replace counts of triangles and stars by bounded statistics, "
            "such as geometrically weighted shared partners. Write a pairwise model as a MarkovField."
        )


class Phase(NamedTuple):
    """The log odds of a distant phase against the data's at `point`, and their gradient."""

    point: np.ndarray
    log_odds: float
    slope: np.ndarray

    def at(self, points: np.ndarray) -> np.ndarray:
        return self.log_odds + (points - self.point) @ self.slope


def has_phases(target: FieldTarget) -> bool:
    space = target.space
    return target.graph is None and not space.free and bool((space.upper - space.lower == 1).all())


def collapsed(target: FieldTarget, states: np.ndarray) -> float:
    """The share of the states that have."""
    ones, own = ((each - target.space.lower).mean((-2, -1)) for each in (states, target.data))
    return float(np.mean((ones < _COLLAPSED * own) | (1 - ones < _COLLAPSED * (1 - own))))


def distant_phases(site: SiteScores, point: np.ndarray, rng: np.random.Generator) -> list[Phase]:
    """Those that the chains, which are settled at `point`, do not visit. It refuses a degenerate model."""
    target, backend, lower = site.target, site.target.backend, site.target.space.lower
    drawn = np.concatenate(site.free.record(lambda _, states: states, _RECORDS)) - lower
    if collapsed(target, drawn + lower) > _MAX_COLLAPSED:
        raise Degenerate(target.label)

    def log_densities(z: np.ndarray) -> np.ndarray:
        return target.log_densities(for_each({POINT: point}, len(z)), z + lower)

    def log_weights(z: np.ndarray, chances: np.ndarray) -> np.ndarray:
        return np.nan_to_num(log_densities(z) - np.log(np.where(z, chances, 1 - chances)).sum((1, 2)), nan=-np.inf)

    def independent(chances: np.ndarray) -> tuple[float, np.ndarray]:
        """A stochastic lower bound on the log mass near independent values with these chances, and those values."""
        z = 1.0 * (rng.random(drawn.shape) < chances)
        return float(logsumexp(log_weights(z, chances)) - np.log(len(z))), z

    # The harmonic mean errs upwards by about as much as importance sampling errs downwards.
    chances = (drawn.sum(0) + 4 * drawn.mean() + 0.01) / (len(drawn) + 4.02)
    near = (independent(chances)[0] + np.log(len(drawn)) - logsumexp(-log_weights(drawn, chances))) / 2
    slope = backend.on_numpy(
        backend.compile(backend.grad(lambda x, at: target.log_density(target.run_of({POINT: at}), x)))
    )
    phases, mean_score = [], site.at(point[None], drawn + lower).mean(0)
    for end in (0.0, 1.0):
        distances, states = np.abs(drawn - end).sum((1, 2)), np.full((1, *drawn.shape[1:]), end)
        if not distances.all():
            continue
        mass, chances = log_densities(states)[0], states[0]
        for _ in range(_MEAN_FIELD_STEPS):
            chances = (chances + expit(np.clip(np.nan_to_num(slope(chances + lower, point)), -30, 30))) / 2
        if np.abs(chances - end).sum() < distances.min() / 2 and (basin := independent(chances))[0] > mass:
            mass, states = basin
        if mass > -np.inf:
            phases.append(Phase(point, mass - near, site.at(point[None], states + lower).mean(0) - mean_score))
    if any(expit(phase.log_odds) > _MAX_COLLAPSED for phase in phases):
        raise Degenerate(target.label)
    return phases
