"""Whether a fitted density has its mass where the rows are.

The score sees little of how mass is shared between separated modes, or of a mode without rows. At the likelihood's peak
the log density's derivative in each parameter has the same mean over the rows as under the fit. So that statistic is
compared between each row and draws from its fitted density. A model that is merely wrong passes.
"""

from math import prod

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Columns
from sm_ppl.errors import ScoreMatchingError, Unreachable
from sm_ppl.normalizers.routes import find_route
from sm_ppl.normalizers.rules import Random, Sum
from sm_ppl.planning.routes import MAX_DIMENSION
from sm_ppl.samplers.fields.chains import FieldChains
from sm_ppl.samplers.fields.target import POINT, FieldTarget
from sm_ppl.samplers.tempering import TemperedChains, resample
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.conditional import Conditional, density_of, some_rows
from sm_ppl.tracing.densities import Declared, flattened, unflattened
from sm_ppl.tracing.program import Program, Run

MAX_MISPLACED = 0.2
"""The share of the mass that may lie to one side of where the rows put it."""

_MAX_GAP = 0.25
"""The difference in a statistic's mean that the likelihood would hardly mend, in standard deviations over rows."""

_SIGNIFICANCE = 4
_PAIRS, _ROWS = 2048, 512
_MAX_PARAMETERS = 2000
_COMPONENTS = 3
_RENEWALS = 4
_FIELD_SWEEPS = 100


class Unchecked(Exception):
    """The check cannot be made. The message is the reason, to follow "because"."""


def find_misplaced(run: Run, block: Block, rng: np.random.Generator, draws: np.ndarray | None = None) -> str | None:
    """A sentence on how much mass lies away from the rows, if too much does.

    `draws` are from the density at `run`, of shape (draws, densities, width). They spare running chains.
    """
    backend, shape = run.program.backend, block.row_shape(run)
    if not run.values:
        raise Unchecked("the model has no parameters")
    if sum(prod(value.shape) for value in run.values.values()) > _MAX_PARAMETERS:
        raise Unchecked(f"the model has more than {_MAX_PARAMETERS:,} parameters")
    density = density_of(run, block)
    if density and draws is None and density.batch_shape and shape[0] > _ROWS:
        index = np.sort(rng.choice(shape[0], _ROWS, replace=False)), *map(np.arange, shape[1:])
        density = density_of(some_rows(run, block, index) or run, block)
    if density is None or block.is_partly_masked(run):
        raise Unchecked("single rows have no density")
    count, copies = backend.numpy(block.rows(density.whole).count), -(-_PAIRS // prod(density.batch_shape))
    if density.batch_shape:
        rows, weights = np.repeat(density.points[None], copies, 0), np.tile(count, copies)
    else:
        rows, weights = density.points[resample(count[None, :, None], copies, rng)[0]], np.ones(copies)
    drawn = _from_nodes(density, copies, rng)
    if drawn is None:
        drawn = _from_chains(density, copies, rng) if draws is None else draws[rng.integers(len(draws), size=copies)]
    if getattr(block.support, "has_edge", False):  # This moves a row on the edge just inside it.
        rows = backend.numpy(block.support.from_free(backend, backend.array(block.support.to_free(rows)))[0])
    gaps = _gaps(density, block.support.project(np, rows), drawn)
    usable = np.isfinite(gaps).all(1) & (weights > 0)
    share = _misplaced(gaps[usable], weights[usable] / weights[usable].sum(), min(count.sum(), _PAIRS))
    if not share:
        return None
    return f"{block.label} has a fitted density whose mass lies away from the rows: at least {share:.0%} is misplaced."


def find_misplaced_field(program: Program, name: str, point: np.ndarray, rng: np.random.Generator) -> str | None:
    """The same for a field: whether a chain that starts at the data drifts away from its mean or its spread."""
    target = FieldTarget.of_points(program, name)
    target.chunk = 1
    chains = FieldChains(target, rng)
    if chains.improper({POINT: point[None]})[0]:
        return f"{target.label} has a fitted density that cannot be normalized."
    chains.place({POINT: point[None]})
    chains.burn(_FIELD_SWEEPS)
    ours, drawn = (np.c_[np.cos(x), np.sin(x)] if target.periodic else x for x in (target.data, chains.states[0]))
    # One draw shows nothing of a small field.
    most = _MAX_GAP + 10 * _SIGNIFICANCE / np.sqrt(len(ours))
    gap = (np.hypot(drawn.mean(0) - ours.mean(0), drawn.std(0) - ours.std(0)) / (ours.std(0) + 1e-300)).max()
    if gap < most:
        return None
    return f"{target.label} has a fitted density whose mass lies away from the data, by {gap:.1f} standard deviations."


def _from_nodes(density: Conditional, count: int, rng: np.random.Generator) -> np.ndarray | None:
    """Draws from the nodes of a cheap rule, if there is one."""
    try:
        route = find_route(density, 1, closed_forms=False)
    except Unreachable:
        return None
    if route.kind == "chains" or density.block.support.dimension(density.block.width) > MAX_DIMENSION:
        return None
    rule = route.first_rule({}, rng)
    assert isinstance(rule, Sum)
    for _ in range(_RENEWALS):
        if not isinstance(rule, Random) or (not rule.provisional and rule.is_tame({})):
            return rule.grid.take(resample(rule.shares([{}])[None] + 1e-100, count, rng)[0]).points
        rule = rule.redrawn([{}], rule.count)
    return None


def _from_chains(density: Conditional, count: int, rng: np.random.Generator) -> np.ndarray:
    if prod(density.batch_shape) > 4 * _ROWS:
        raise Unchecked("the model cannot take some of its rows alone, and has too many to draw for")
    try:
        chains = TemperedChains(density, density.backend, rng)
        return chains.space.rows(np.concatenate(chains.draw(1, max(count, 64))))[:count]
    except ScoreMatchingError:
        raise Unchecked("chains on the fitted density did not mix") from None


def _gaps(density: Conditional, rows: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """For each pair of a row and a draw, the difference in each parameter's statistic."""
    backend, like = density.backend, density.whole.values

    def linearized(values: Array, x: Array, y: Array) -> tuple[Function, Array]:
        def contrast(each: Array) -> Array:
            log_density = density.at(unflattened(each, like)).log_density(backend.xp.stack([x, y]))
            return (log_density[0] - log_density[1]).reshape(-1)

        return backend.linearize(contrast, values)[::-1]

    values = backend.numpy(flattened(backend, like))
    if family := Declared.find(density.whole, density.block):
        # The statistics are at hand, and only the natural parameters need derivatives.
        def natural(each: Array) -> Array:
            return family.natural(density.whole.program.run(unflattened(each, like)))

        jacobian = Columns(backend, lambda at: backend.linearize(natural, at)[::-1], family.size)(values)[0]
        change = backend.on_numpy(backend.compile(lambda x, y: family.statistics(x) - family.statistics(y)))
        gaps = change(*(each.reshape(-1, density.block.width) for each in (rows, draws))) @ jacobian.T
    else:
        gaps = Columns(backend, linearized, 2 * rows.size)(values, rows, draws)[0].T
    # Rounding is all that is left of a change that cancels.
    return gaps * ~(np.abs(gaps) < 1e-12)


def _misplaced(gaps: np.ndarray, weights: np.ndarray, rows: float) -> float:
    """The largest imbalance between a statistic's signs, among those that neither chance nor a wrong model explains."""
    scale = np.sqrt(weights @ gaps**2)
    z = gaps[:, scale > 0] / scale[scale > 0]
    if not z.size:
        return 0.0
    # A shift between clusters is spread over many statistics, and stands out along their main axes.
    z = np.c_[z, z @ np.linalg.eigh(z.T * weights @ z)[1][:, -_COMPONENTS:]]
    mean, imbalance = np.abs(weights @ z), np.abs(weights @ np.sign(z))
    spread = np.sqrt(weights @ (z - weights @ z) ** 2 / 2)
    chance = _SIGNIFICANCE * np.sqrt(1 / (3 * rows) + 1 / _PAIRS)
    return float(imbalance[(mean > _MAX_GAP * spread) & (imbalance > max(MAX_MISPLACED, chance))].max(initial=0))
