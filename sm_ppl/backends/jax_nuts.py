"""NumPyro's NUTS, as one compiled loop that all chains share."""

from typing import Any

import jax
import numpy as np
from numpyro.infer.hmc import hmc

from sm_ppl.backends import Function, Nuts
from sm_ppl.backends.jax_cache import Shared

_BLOCK = 100


def run_nuts(
    log_density: Function, start: np.ndarray, settings: Nuts, record: Function, eager: bool = False
) -> dict[str, np.ndarray]:
    """As `Host.nuts`."""
    warmup, draws, target_accept, seed = settings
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
    begin = Shared(lambda *args: jax.tree.map(lambda x: x.astype(x.dtype), first_state(*args)))
    loop, chains = Shared(lambda state: jax.lax.scan(step, state, length=_BLOCK)), []
    if eager:
        begin, loop = (jax.disable_jit()(each.function) for each in (begin, loop))
    for chain, position in enumerate(start):
        state, blocks = begin(position, seed + chain), []
        for done in range(0, warmup + draws, _BLOCK):
            state, block = loop(state)
            blocks.append({name: np.asarray(values)[: warmup + draws - done] for name, values in block.items()})
            record(chain, blocks[-1].pop("position"))
        chains.append({name: np.concatenate([block[name] for block in blocks])[warmup:] for name in blocks[0]})
    stats = {name: np.stack([chain[name] for chain in chains]) for name in chains[0]}
    return stats | {"tree_depth": np.log2(stats["n_steps"]).astype(int) + 1}
