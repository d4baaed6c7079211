"""NumPyro's NUTS, as one compiled loop that all chains share."""

from typing import Any

import jax
import numpy as np
from numpyro.infer.hmc import hmc

from sm_ppl.backends import Backend, Function
from sm_ppl.models.host import Nuts

_BLOCK = 50


def run_nuts(
    backend: Backend,
    log_density: Function,
    start: np.ndarray,
    settings: Nuts,
    record: Function,
) -> tuple[dict[str, np.ndarray], str]:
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
    begin = backend.compile(lambda *args: jax.tree.map(lambda x: x.astype(x.dtype), first_state(*args)))
    loop, chains = backend.scan(step), []
    for chain, position in enumerate(start):
        state, blocks = begin(position, seed + chain), []
        for done in range(0, warmup + draws, _BLOCK):
            state, block = loop(state, (np.arange(_BLOCK),), ())
            blocks.append(
                {name: np.asarray(values)[: warmup + draws - done] for name, values in block.items()}
            )
            record(chain, blocks[-1].pop("position"))
        chains.append(
            {name: np.concatenate([block[name] for block in blocks])[warmup:] for name in blocks[0]}
        )
    stats = {name: np.stack([chain[name] for chain in chains]) for name in chains[0]}
    return stats | {"tree_depth": np.log2(stats["n_steps"]).astype(int) + 1}, backend.route_of(loop)
