"""Normalizing constants of binary rows too wide to enumerate, by importance sampling that is anchored on the data."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, log_expit

from sm_ppl.backends import Values
from sm_ppl.normalizers.rules import ANCHOR, GROUPS, Random, finite_nodes
from sm_ppl.samplers.tempering import resample
from sm_ppl.supports.grids import Grid
from sm_ppl.tracing.conditional import Conditional

_POINTS = 16_000
"""The most points that a proposal is fitted to."""

_WIDE, _FLATTENING = 0.1, 0.6
"""The share of the draws that are a net for mass which the proposal misses, and the factor on their log odds."""

_NEWTON_STEPS, _CLOSE = 6, 0.005
"""Newton's decrement for each point, after which one more step would gain nothing that the weights show."""


class Sequential(Random):
    """Draws in which each column follows a logistic regression on those before it, and then the rows themselves.

    Parameters
    ----------
    like : ndarray
        The points that the regressions are fitted to.
    """

    def __init__(
        self,
        density: Conditional,
        like: np.ndarray,
        values: Values,
        count: int,
        rng: np.random.Generator,
        provisional: bool,
    ) -> None:
        count, (low, high) = GROUPS * -(-count // GROUPS), density.block.support.limits(density.block.width)
        weights, self.provisional = _regressions(_signs(like[:_POINTS] > low)), provisional
        signs, factor = np.ones((count, len(weights))), np.where(rng.random(count) < _WIDE, _FLATTENING, 1)
        for column, own in enumerate(weights.T, 1):
            signs[:, column] = np.where(rng.random(count) < expit(factor * (signs @ own)), 1, -1)
        signs = np.concatenate([signs, _signs(density.points > low)])
        log_odds = signs @ weights * signs[:, 1:]
        fitted, wide = (log_expit(each * log_odds).sum(1) for each in (1, _FLATTENING))
        log_weights = -np.logaddexp(np.log(1 - _WIDE) + fitted, np.log(_WIDE) + wide) - np.log(count)
        log_weights[count:] += 0 if provisional else np.log(ANCHOR)
        grid = Grid((low + (high - low) * (signs[:, 1:] > 0))[:, None], log_weights[:, None])
        super().__init__(density, finite_nodes(density, grid, values), count, rng)
        self.source = f"by importance sampling, from {count:,} draws"

    @staticmethod
    def applies(density: Conditional) -> bool:
        return bool((density.block.support.counts(density.block.width) == 2).all())

    def redrawn(self, values: Sequence[Values], count: int) -> "Sequential":
        chosen = resample(self.shares(values).mean(1, keepdims=True)[None] + 1e-100, _POINTS, self.rng)[0, :, 0]
        return Sequential(self.density, self.grid.points[chosen, 0], values[0], count, self.rng, False)


def _signs(x: np.ndarray) -> np.ndarray:
    """Booleans as -1 and 1, after a column for the intercept."""
    return np.c_[np.ones(len(x)), 2 * x - 1]


def _regressions(signs: np.ndarray) -> np.ndarray:
    """A column of coefficients for each of the data's, under a standard normal prior."""
    weights = np.zeros((signs.shape[1], signs.shape[1] - 1))
    columns = np.ascontiguousarray(signs.T)
    for column in range(1, len(columns)):
        before, own = columns[:column], weights[:column, column - 1]
        for _ in range(_NEWTON_STEPS):
            chance = expit(own @ before)
            scaled, gradient = before * np.sqrt(chance * (1 - chance)), before @ ((columns[column] > 0) - chance) - own
            own += (change := np.linalg.solve(scaled @ scaled.T + np.eye(column), gradient))
            if gradient @ change < _CLOSE * len(signs):
                break
    return weights
