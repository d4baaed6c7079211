"""NumPyro's NUTS, as one compiled loop that all chains share."""

import os
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import jax
import numpy as np
from numpyro.infer.hmc import hmc

from sm_ppl.backends import Arrays, Function, Nuts, Slow
from sm_ppl.backends.jax_cache import Shared, on_cpu, traced_once

_BLOCK = 100
_PATIENCE = {0: 4, _BLOCK: 1}
"""By a block's first step, how many times too long its trajectories may be. The first block shows only a gross case."""

Rounds = Generator[Arrays, None, None]
"""The records of each next block of steps, with the chains on the first axis."""


def run_nuts(
    both: Function, start: np.ndarray, settings: Nuts, record: Function, eager: bool = False
) -> dict[str, np.ndarray]:
    """As `Host.nuts`, where `both` gives the log density and its gradient."""
    both = both if eager else traced_once(both, start[0])
    log_density = jax.custom_vjp(lambda x: both(x)[0])
    log_density.defvjp(lambda x: tuple(both(x)), lambda gradient, seed: (seed * gradient,))
    warmup, draws, target_accept, seed, most_steps = settings
    initialize, transition = hmc(lambda position: -log_density(position), algo="NUTS")

    def first_state(position: Any, seed: Any) -> Any:
        return initialize(
            position,
            warmup,
            step_size=0.5,
            target_accept_prob=target_accept,
            trajectory_length=None,
            rng_key=jax.random.key(seed),
        )

    def step(state: Any, *_: Any) -> Any:
        state = transition(state)
        return state, {
            "position": state.z,
            "diverging": state.diverging,
            "energy": state.energy,
            "lp": -state.potential_energy,
            "n_steps": state.num_steps,
            "step_size": state.adapt_state.step_size,
            "acceptance_rate": state.accept_prob,
        }

    # Weak types in the first state would compile the loop twice.
    def begin(position: Any, seed: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(x.dtype), first_state(position, seed))

    def loop(state: Any) -> Any:
        return jax.lax.scan(step, state, length=_BLOCK)

    blocks, drive = [], _in_turn if eager else _on_threads if on_cpu() else _batched
    with closing(drive(begin, loop, start, seed + np.arange(len(start)))) as rounds:
        for done in range(0, warmup + draws, _BLOCK):
            blocks.append({name: values[:, : warmup + draws - done] for name, values in next(rounds).items()})
            for chain, positions in enumerate(blocks[-1].pop("position")):
                record(chain, positions)
            steps = float(np.median(blocks[-1]["n_steps"]))
            if done + _BLOCK < warmup and steps > most_steps * _PATIENCE.get(done, np.inf):
                raise Slow(steps)
    stats = {name: np.concatenate([block[name] for block in blocks], 1)[:, warmup:] for name in blocks[0]}
    return stats | {"tree_depth": np.log2(stats["n_steps"]).astype(int) + 1}


def _on_threads(begin: Function, loop: Function, start: np.ndarray, seeds: np.ndarray) -> Rounds:
    """A chain on each core. Batched chains would all wait for the longest trajectory of each step."""
    states: Any = list(map(Shared(begin, seldom=True), start, seeds))
    advance = Shared(loop).for_threads(states[0])
    with ThreadPoolExecutor(min(len(start), os.cpu_count() or 1)) as pool:
        while True:
            states, blocks = zip(*pool.map(lambda state: jax.block_until_ready(advance(state)), states), strict=True)
            yield _stacked(blocks)


def _batched(begin: Function, loop: Function, start: np.ndarray, seeds: np.ndarray) -> Rounds:
    """On an accelerator a step of all the chains takes about as long as a step of one."""
    states, advance = Shared(jax.vmap(begin))(start, seeds), Shared(jax.vmap(loop))
    while True:
        states, block = advance(states)
        yield jax.device_get(block)


def _in_turn(begin: Function, loop: Function, start: np.ndarray, seeds: np.ndarray) -> Rounds:
    states: Any = list(map(jax.disable_jit()(begin), start, seeds))
    while True:
        states, blocks = zip(*map(jax.disable_jit()(loop), states), strict=True)
        yield _stacked(blocks)


def _stacked(blocks: Any) -> Arrays:
    return {name: np.stack([block[name] for block in blocks]) for name in blocks[0]}
