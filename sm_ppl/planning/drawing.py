"""Drawing from a density at each draw of its parameters, by the cheapest way that gives its modes their weights."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Arrays, Function, Values
from sm_ppl.errors import THIN, ScoreMatchingError, require_room
from sm_ppl.normalizers.quadrature import find_rule, nodes_of
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.predictive import RowChains
from sm_ppl.samplers.reference import Reference
from sm_ppl.samplers.sweeps import Sweeps
from sm_ppl.samplers.tempering import TemperedChains, effective_size
from sm_ppl.supports import Integers
from sm_ppl.supports.integers import MAX_CATEGORIES
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.draws import count_of, map_draws, notable_values
from sm_ppl.tracing.tails import require_normalizable
from sm_ppl.tracing.views import Stacked, around

MIN_POOL_ESS, MAX_SHARE_BELOW = 20, 0.02  # One tempered pool serves if nearly every draw's weights keep this ESS.

CHEAP_GRID_WORK, MAX_GRID_WORK = 200_000_000, 2_000_000_000
"""The nodes times draws up to which a grid comes before chains, and the most where those fail."""

MAX_PARTICLES = 20_000_000
"""The most particles that tempering at every draw takes, in all."""

_PARTICLES_PER_ROW, _LEAST_PARTICLES = 4, 128
"""With fewer, the error in a mode's weight would add much to the spread of its share of a data set."""

_CHAIN_WORK = 100
"""About the evaluations that a row's chain takes for each column."""

_NO_MASS, _AT_THE_END = 1e-13, 1e-7
"""The share at the extreme draws past which a count's states are cut off, and the most that any draw leaves there."""

_STACKED = 200_000
_GRID_ROWS = 100
"""A grid is made accurate enough for a likelihood of so many rows."""


def draw_rows(
    density: Conditional, every: Conditional, owners: np.ndarray, draws: Arrays, rng: np.random.Generator, progress: Any
) -> np.ndarray:
    """Values of shape (draws, rows, columns).

    `every` has a batch entry for each row, and `density` the distinct ones, of which `owners` gives each row's. Both
    are at the most central of the draws.
    """
    backend, few = density.backend, notable_values(density.backend, draws)
    for values in few:
        require_normalizable(density.at(values))
    if _is_enumerable(density, len(owners)) and (exact := _from_grid(density, few, draws, owners, rng)):
        found = exact(np.arange(count_of(draws)))
    elif (found := _from_counts(density, few, draws, owners, rng)) is None:
        found = _by_chains(density, every, owners, draws, few, rng, progress)
    return map_draws(backend, partial(_to_data, every), {**draws, "": found}, every.points.size)[""]


def _is_enumerable(density: Conditional, rows: int) -> bool:
    """Whether a grid lists every state, and costs less than chains for so many rows."""
    states = density.block.support.counts(width := density.block.width)
    return bool(
        states.max() <= MAX_CATEGORIES and states.prod() * prod(density.batch_shape) <= _CHAIN_WORK * width * rows
    )


def draw_counts(density: Conditional, chains: int, count: int, rng: np.random.Generator) -> Draws | None:
    """Independent draws of a regression's counts, if their states can be listed."""
    rows = prod(density.batch_shape)
    require_room(chains * count * rows, "Ask for fewer draws, or pass fewer rows.")
    if rows == 1 or (points := _count_states(density, [{}], rows)) is None:
        return None
    density.backend.plan.note(density.block.label, "drawn from its states' probabilities")
    table, owners = density.tabulate({}, points), np.arange(rows)
    index = np.stack(
        [_choose(np.arange(len(points))[:, None], table, np.tile(owners, count), rng) for _ in range(chains)]
    )
    index = index.reshape(chains, count, rows)
    return Draws.of(points[index, 0], 1, "numpy", lp=table[index, owners].sum(-1))


def _count_states(density: Conditional, few: list[Values], rows: int) -> np.ndarray | None:
    """Each state of one count that holds any mass, if a grid lists them and that costs less than chains."""
    if not (density.block.width == 1 and isinstance(density.block.support, Integers)):
        return None
    rule = find_rule(density, few, _GRID_ROWS)
    if rule is None or rule.grid.points.shape[1] > 1:
        return None
    points, log_weights = rule.finer.grid
    held = rule.finer.shares(few).max(1) > _NO_MASS
    held = (points[:, 0, 0] >= points[held].min()) & (points[:, 0, 0] <= points[held].max())
    if log_weights[held].any() or held.sum() * prod(density.batch_shape) > _CHAIN_WORK * 4 * rows:
        return None
    return points[held]


def _from_counts(
    density: Conditional, few: list[Values], draws: Arrays, owners: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Exact draws of one count, unless some draw has mass past the states that the extreme ones gave."""
    if (points := _count_states(density, few, len(owners))) is None:
        return None
    ends, found = np.array([points.argmin(), points.argmax()]), []
    cuts = ends[points[ends, 0, 0] != density.block.support.limits(1)[:, 0]]
    for table in map(_log_densities(density, points, draws), range(count_of(draws))):
        if (table[cuts] > table.max(0) + np.log(_AT_THE_END)).any():
            return None
        found.append(_choose(points, table, owners, rng))
    density.backend.plan.note(density.block.label, "drawn from its states' probabilities at each draw")
    return np.stack(found)


def _by_chains(
    density: Conditional,
    every: Conditional,
    owners: np.ndarray,
    draws: Arrays,
    few: list[Values],
    rng: np.random.Generator,
    progress: Any,
) -> np.ndarray:
    if Sweeps.applies(density) and (found := Sweeps(density, draws, rng).forgetting(len(owners), progress)) is not None:
        density.backend.plan.note(density.block.label, "drawn by Gibbs sweeps over the family's own conditionals")
        return found
    tempered = TemperedChains(density, density.backend, rng)
    settled = tempered.space.rows(tempered.settled)
    near = settled[: len(settled) // 2]  # The other chains came from far out, and under heavy tails are still there.
    chains = RowChains(
        density if density.takes_one_row else every, draws, near[rng.integers(len(near), size=len(owners)), owners], rng
    )
    nodes = around(
        density, near[0] if density.centred else (settled if tempered.separated else near).reshape(-1, near.shape[-1])
    )
    starts = _from_grid(nodes, few, draws, owners, rng, CHEAP_GRID_WORK)
    if not (starts or tempered.separated) and (found := chains.forgetting(progress)) is not None:
        return found
    starts = starts or _from_grid(nodes, few, draws, owners, rng) or _from_pool(tempered, few, draws, owners)
    return chains.from_starts(starts or _by_tempering(tempered, draws, owners), progress)


def _to_data(density: Conditional, one: Values) -> Values:
    return {"": density.at({name: value for name, value in one.items() if name}).to_data(one[""])}


def _log_densities(density: Conditional, points: np.ndarray, draws: Arrays) -> Function:
    """From the numbers of some draws to a table of draws, points and densities."""
    backend, x = density.backend, density.backend.array(points)
    compiled = backend.compile(lambda values: density.at(values).at_nodes(x))
    return lambda i: backend.numpy(compiled({name: backend.array(values[i]) for name, values in draws.items()}))


def _choose(points: np.ndarray, log_weights: np.ndarray, owners: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An independent draw for each row, among the points of its density."""
    weights = np.fmax(log_weights, -np.inf)
    cumulative = np.exp(weights - weights.max(0)).cumsum(0)
    marks = rng.random(len(owners)) * cumulative[-1, owners]
    # A bisection for every row at once.
    index, high = np.zeros(len(owners), int), np.full(len(owners), len(weights) - 1)
    for _ in range(len(weights).bit_length()):
        middle = (index + high) // 2
        below = cumulative[middle, owners] < marks
        index, high = np.where(below, middle + 1, index), np.where(below, high, middle)
    return points[index, owners % points.shape[1]]


def _from_grid(
    density: Conditional,
    few: list[Values],
    draws: Arrays,
    owners: np.ndarray,
    rng: np.random.Generator,
    most: int = MAX_GRID_WORK,
) -> Function | None:
    support, width, count = density.block.support, density.block.width, count_of(draws)
    first = nodes_of(density, 0) if support.dimension(width) <= 2 else None
    if first is None or len(first.points) * prod(density.batch_shape) * count > most:
        return None
    rule = find_rule(density, few, _GRID_ROWS)
    if rule is None or rule.size * count > most:
        return None
    density.backend.plan.note(density.block.label, "drawn from a grid at each draw")
    (points, log_weights), table = rule.grid, _log_densities(density, rule.grid.points, draws)
    cells = np.concatenate([points, np.exp(log_weights)[..., None] + 0 * points[..., :1]], -1)

    def starts(index: np.ndarray) -> np.ndarray:
        x, size = np.split(np.stack([_choose(cells, table(i) + log_weights, owners, rng) for i in index]), [width], -1)
        if width > 1:
            return x
        # Far out the nodes are wide apart, and chains too slow to fill the gaps.
        moved = x + size * rng.uniform(-0.5, 0.5, x.shape)
        moved = np.round(moved) if support.discrete(1).all() else moved
        return np.where(support.contains(density.backend, moved)[..., None], moved, x)

    return starts


def _from_pool(tempered: TemperedChains, few: list[Values], draws: Arrays, owners: np.ndarray) -> Function | None:
    """Importance resampling from one tempered run, if the modes stay about where they are."""
    density, count = tempered.density, count_of(draws)
    pool = tempered.space.rows(np.concatenate(tempered.smc(4, max(2000 // tempered.rows, _LEAST_PARTICLES)).positions))
    table, base = _log_densities(density, pool, draws), density.tabulate(few[0], pool)
    least = max(MIN_POOL_ESS, min(_PARTICLES_PER_ROW * len(owners) / tempered.rows, len(pool) / 4))
    if np.mean([effective_size(table(i) - base) < least for i in range(0, count, 1 + count // 500)]) > MAX_SHARE_BELOW:
        return None
    density.backend.plan.note(density.block.label, "modes weighed by one tempered run, reweighted")
    return lambda index: np.stack([_choose(pool, table(i) - base, owners, tempered.rng) for i in index])


def _by_tempering(tempered: TemperedChains, draws: Arrays, owners: np.ndarray) -> Function:
    """A tempered run at each draw, many of them at once."""
    density, backend, rng, rows = tempered.density, tempered.backend, tempered.rng, tempered.rows
    size, count = max(_LEAST_PARTICLES, _PARTICLES_PER_ROW * len(owners) // rows), count_of(draws)
    if size * rows * count > MAX_PARTICLES:
        raise ScoreMatchingError(
            f"{density.block.label} has separated modes that move between draws, and weighing them at each would take "
            f"{size * rows * count:,} particles, past {MAX_PARTICLES:,}. {THIN}, or pass fewer rows."
        )
    backend.plan.note(density.block.label, "modes weighed by a tempered run at each draw")

    def of_some(index: np.ndarray) -> np.ndarray:
        stacked = Stacked(density, {name: backend.array(values[index]) for name, values in draws.items()})
        reference = Reference(*(np.concatenate([each] * len(index)) for each in tempered.reference))
        chains = TemperedChains(stacked, backend, rng, reference)
        pool = chains.space.rows(np.concatenate(chains.smc(2, -(-size // 2)).positions))
        return pool.reshape(len(pool), len(index), rows, -1)[
            rng.integers(len(pool), size=(len(index), len(owners))), np.arange(len(index))[:, None], owners
        ]

    return lambda index: np.concatenate(
        list(map(of_some, np.array_split(index, -(-len(index) * size * rows // _STACKED))))
    )
