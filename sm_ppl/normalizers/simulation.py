"""Normalizing constants from draws."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from sm_ppl.backends import Values
from sm_ppl.normalizers.quadrature import grid_rule
from sm_ppl.normalizers.rules import GROUPS, Random, is_tame
from sm_ppl.samplers.reference import Reference
from sm_ppl.samplers.tempering import TemperedChains
from sm_ppl.supports.grids import Grid
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.tails import require_normalizable

_MAX_PROPOSALS = 4_000_000


class LogNormalizer(NamedTuple):
    """The log of a density's normalizing constant. For a batch of densities both numbers are arrays.

    Attributes
    ----------
    value, stderr : float or ndarray
        For a grid, `stderr` is the change on halving its spacing.
    method : str
        ``"grid"``, ``"tempered"`` or ``"importance"``.
    """

    value: Any
    stderr: Any
    method: str


def log_normalizer(density: Conditional, rng: np.random.Generator, wanted: float) -> LogNormalizer:
    """A value for each distinct density, with a standard error of `wanted` if that can be had."""
    require_normalizable(density)
    # A lone example says nothing of where the mass lies, so the grid starts fine.
    halvings = 4 if density.block.width == 1 and not density.batch_shape else 1
    first = grid_rule(density, halvings, {}) or grid_rule(density, 0, {})
    if rule := first and first.suited([{}], 2000):
        value = rule.finer.over([{}])[0]
        return LogNormalizer(value, np.abs(value - rule.over([{}])[0]) + 1e-12, "grid")
    tempered = TemperedChains(density, density.backend, rng)
    population = tempered.smc(GROUPS, max(1000 // tempered.rows, 100))
    found = _average(population.log_normalizers, "tempered")
    if tempered.space.discrete:
        return found
    # One step from a reference that matches the draws is far more precise, where its weights are tame.
    reference = Reference.matching(tempered.space, population.positions.reshape(-1, *population.positions.shape[2:]))
    size, batches = max(1000, 20_000 // tempered.rows), list[np.ndarray]()
    while len(batches) * size * tempered.rows < _MAX_PROPOSALS:
        gaps = tempered.log_weights(reference.draw(tempered.space, size, rng), reference)
        if not batches and not all(is_tame(column, 0.01) for column in gaps.T[:8]):
            return found
        batches.append(logsumexp(gaps, 0) - np.log(size))
        if len(batches) >= GROUPS and _average(np.array(batches), "").stderr.max() < wanted:
            break
    sharp = _average(np.array(batches), "importance")
    agree = np.abs(sharp.value - found.value).mean() < 4 * found.stderr.mean()
    return sharp if agree and sharp.stderr.mean() < found.stderr.mean() else found


def _average(logs: np.ndarray, method: str) -> LogNormalizer:
    """From independent, unbiased estimates of Z."""
    error = np.sqrt(len(logs)) * softmax(logs, 0).std(0, ddof=1)
    return LogNormalizer(logsumexp(logs, 0) - np.log(len(logs)), error, method)


class Drawn(Random):
    """Z relative to its value where the draws were made, for one shared density (Geyer and Thompson, 1992)."""

    relative = True

    def __init__(self, density: Conditional, values: Values, count: int, rng: np.random.Generator) -> None:
        here = density.at(values)
        require_normalizable(here)
        tempered, count = TemperedChains(here, density.backend, rng), GROUPS * -(-count // GROUPS)
        points = tempered.space.rows(np.concatenate(tempered.draw(GROUPS, count // GROUPS)))
        super().__init__(density, Grid(points, -density.tabulate(values, points) - np.log(count)), count, rng)
        self.source = f"from {count:,} draws of the fitted density"

    def redrawn(self, values: Sequence[Values], count: int) -> "Drawn":
        return Drawn(self.density, values[0], count, self.rng)
