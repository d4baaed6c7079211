"""Normalizing constants from draws."""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax

from sm_ppl.backends import Array, Values
from sm_ppl.normalizers.quadrature import Rule, find_rule, grid_rule
from sm_ppl.samplers.reference import Reference
from sm_ppl.samplers.tempering import TemperedChains, effective_size
from sm_ppl.supports.grids import Grid
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.tails import require_normalizable

GROUPS = 16

LEAST_EFFECTIVE_SHARE = 0.05
"""The share of its draws that a rule must keep at each point where it is used."""

MAX_PARETO_K = 0.7
"""Past this tail shape an importance estimate is unreliable, by the rule that ArviZ applies too."""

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
    rule = find_rule(density, [{}], 2000, halvings)
    if rule and (finer := grid_rule(density, (rule.halvings or 0) + 1, {})):
        value = finer.over([{}])[0]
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


def effective_share(log_weights: np.ndarray) -> float:
    """Kish's effective sample size, as a share of the draws."""
    return float(np.nan_to_num(effective_size(log_weights) / len(log_weights)))


def is_tame(log_weights: np.ndarray, least: float) -> bool:
    """Whether importance weights keep a share `least` of the draws, and have a Pareto k that is low enough."""
    if not effective_share(log_weights) >= least:
        return False
    tail = np.sort(softmax(log_weights))[-int(3 * len(log_weights) ** 0.5) :] * len(log_weights)
    # A tail that holds almost nothing is harmless whatever its shape, and ties have none.
    if tail[-1] < 0.002 * len(log_weights) or len(np.unique(tail)) < 10:
        return True
    return bool(stats.genpareto.fit(tail[tail > tail[0]] - tail[0], floc=0)[0] < MAX_PARETO_K)


def drawn_rule(density: Conditional, values: Values, count: int, rng: np.random.Generator) -> Rule:
    """Z relative to its value at `values`, from draws of one shared density, in independent groups."""
    here, backend = density.at(values), density.backend
    require_normalizable(here)
    tempered = TemperedChains(here, backend, rng)
    points = tempered.space.rows(np.concatenate(tempered.draw(GROUPS, -(-count // GROUPS))))
    log_densities = backend.on_numpy(backend.compile(here.log_density))(points)
    return Rule(density, Grid(points, -log_densities - np.log(len(points))))


def by_group(rule: Rule, values: Values) -> Array:
    """A drawn rule's log Z from each group alone."""
    return rule.backend.logsumexp(rule.log_terms(values).reshape(GROUPS, -1)) + float(np.log(GROUPS))
