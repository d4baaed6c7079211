"""Draws of a model's data for each draw of its parameters."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
from scipy.special import softmax

from sm_ppl.backends import Array, Arrays, Function
from sm_ppl.errors import ScoreMatchingError, require_room
from sm_ppl.progress import progress_bar
from sm_ppl.samplers.chains import PILOT_SWEEPS, Chains
from sm_ppl.samplers.space import Space, Target
from sm_ppl.samplers.tempering import TemperedChains, effective_size, resample
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.draws import map_draws, notable
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import Structure
from sm_ppl.tracing.tails import require_normalizable

PILOT_DRAWS = 16  # The posterior draws on which the chains are tuned.
MIN_MOVED, MAX_DRIFT, MAX_CORRELATION = 0.998, 0.01, 0.03  # Of mixed chains, beyond three Monte Carlo errors.
MAX_STEPS = 3000
MIN_POOL_ESS, MAX_SHARE_BELOW = 20, 0.02  # One tempered pool serves if nearly every draw's weights keep this ESS.
_CHUNK = 200_000
_BLOCK = 10


def predict(program: Program, structure: Structure, draws: Arrays, rng: np.random.Generator, progress: Any) -> Arrays:
    """Draw all observed data, in the model's order. `draws` has its draws on the first axis."""
    count, run = len(next(iter(draws.values()))), program.run({})
    blocks = {name: block for block in structure.blocks if _needs_chains(run, block) for name in block.terms}
    sites = [site for site in run.of_kind("observed", "factor") if site.kind == "observed" or site.name in blocks]
    require_room(
        count * sum(prod(site.value.shape) for site in sites if site.name not in blocks)
        + count * sum(prod(block.rows(run).x.shape) for block in set(blocks.values())),
        "Thin the posterior first, as in idata.isel(draw=slice(None, None, 10)), or pass fewer rows.",
    )
    known = dict(draws)
    for site in sites:
        if site.name not in blocks:
            known[site.name] = _directly(program, site.name, known, rng)
        elif blocks[site.name].parts[0].name not in known:
            known |= _by_chains(program, blocks[site.name], known, rng, progress)
    for block in set(blocks.values()):
        joined = block.join(np, known)
        known |= block.export(joined, joined.shape[:-1])
    return {name: values for name, values in known.items() if name not in draws}


def _needs_chains(run: Run, block: Block) -> bool:
    return bool(block.factors) or run.sites[block.parts[0].name].unnormalized


def _directly(program: Program, name: str, known: Arrays, rng: np.random.Generator) -> np.ndarray:
    backend, count = program.backend, len(next(iter(known.values())))

    def draw(seed: Any, values: Mapping[str, Array]) -> Array:
        return program.host.draw(program.run(values).sites[name], seed)

    values = {key: backend.array(value) for key, value in known.items()}
    return backend.numpy(program.host.map_random(draw, count, int(rng.integers(2**31)), values))


def _by_chains(program: Program, block: Block, known: Arrays, rng: np.random.Generator, progress: Any) -> Arrays:
    """One chain for each draw and row. A pilot on a few draws tunes them and gives them their starts."""
    backend, run, count = program.backend, program.run({}), len(next(iter(known.values())))
    data = backend.numpy(block.rows(run).x)
    if block.summed:
        raise ScoreMatchingError(
            f"{block.label} has a factor that is summed over rows, so single rows have no density. Give the "
            "factor one value for each row."
        )

    few = [{name: backend.array(values[i]) for name, values in known.items()} for i in notable(known)]
    density = Conditional(program.run(few[0]), block, few[1:])
    for values in few:
        require_normalizable(density.at(values))
    tempered = TemperedChains(density, backend, rng)
    starts = _reweighted_starts(tempered, known, len(data)) if tempered.separated else None

    def log_density(x: Array, values: Mapping[str, Array]) -> Array:
        return backend.vmap(lambda rows, one: block.log_density(program.run(one), masked=False)(rows))(x, values)

    def place(index: np.ndarray, start: np.ndarray) -> None:
        chains.place(start, {name: backend.array(values[index]) for name, values in known.items()})

    space = Space(backend, block.support, block.width)
    chains, data = Chains(Target(space, space.lift(log_density)), rng, _BLOCK), space.position(data)
    pieces = -(-count * data.size // _CHUNK)
    size, found = max(-(-count // pieces), 4), []
    with progress_bar(progress, "predictive", count) as bar:
        pilot = rng.integers(count, size=min(PILOT_DRAWS, size))
        place(pilot, np.broadcast_to(data, (len(pilot), *data.shape)))
        settled = np.concatenate(chains.warm_up(PILOT_SWEEPS)["position"][-_BLOCK * 8 * chains.sweep :])
        for first in range(0, count, size):
            index = np.arange(first, first + size) % count
            if starts:
                # The pool has the right law already, and steps only tell its copies apart.
                place(index, starts(index))
                chains.run(1, 3 * _BLOCK * chains.sweep)
            else:
                place(index, np.take_along_axis(settled, rng.integers(len(settled), size=(size, len(data), 1)), 0))
                _run_until_mixed(chains, block)
            found.append(chains.position)
            bar.update(min(size, count - first))
    return block.split(space.rows(np.concatenate(found)[:count]), (count, *block.row_shape(run)))


def _reweighted_starts(tempered: TemperedChains, known: Arrays, rows: int) -> Function:
    """Starts for any draws, by importance resampling from one tempered pool."""
    density, backend = tempered.density, tempered.backend
    pool = np.concatenate(tempered.smc(4, max(2000 // tempered.rows, 128)).positions)
    points = backend.array(tempered.space.rows(pool))
    base = backend.numpy(density.log_density(points))

    def starts(index: np.ndarray) -> np.ndarray:
        draws = {name: values[index] for name, values in known.items()}
        found = map_draws(backend, lambda values: {"": density.at(values).log_density(points)}, draws, pool.size)[""]
        if np.mean(effective_size(found - base, 1) < MIN_POOL_ESS) > MAX_SHARE_BELOW:
            raise ScoreMatchingError(
                f"{density.block.label} has separated modes that move too far between posterior draws for one tempered "
                "run to weigh them. Use sample on from_model at each draw that you need."
            )
        chosen = resample(softmax(found - base, 1), rows // tempered.rows, tempered.rng)
        return pool[chosen, np.arange(tempered.rows)].reshape(len(index), rows, -1)

    return starts


def _run_until_mixed(chains: Chains, block: Block) -> None:
    """Step until the chains have moved, have forgotten their starts, and have stopped drifting."""
    start, lp = chains.position, chains.backend.numpy(chains.state.log_density)
    error, steps = 3 / np.sqrt(lp.size), _BLOCK * -(-chains.sweep // 3)
    for _ in range(MAX_STEPS // _BLOCK):
        before, lp = lp, chains.run(1, steps)["lp"][0]
        drift = abs(np.mean(np.sign(lp - before) * (np.abs(lp - before) > 1e-9)))
        steady = chains.moved.mean() > MIN_MOVED and drift < MAX_DRIFT + error
        if steady and _correlation(start, chains.position) < MAX_CORRELATION + error:
            return
    raise ScoreMatchingError(
        f"{block.label}: the predictive chains did not mix in {MAX_STEPS} steps. The density has modes that come "
        "and go, or cannot be normalized for some posterior draws. Use priors that keep it normalizable."
    )


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    """The largest correlation of any coordinate between two sets of chains, by which side of its row's centre."""
    centre = np.median(a, axis=0) if len(a) > 100 else a.mean(0)
    a, b = (np.sign(x - centre) for x in (a, b))
    a, b = a - a.mean(0), b - b.mean(0)
    return float(((a * b).sum((0, 1)) / np.maximum(np.sqrt((a * a).sum((0, 1)) * (b * b).sum((0, 1))), 1)).max())
