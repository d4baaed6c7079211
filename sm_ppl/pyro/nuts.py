"""NUTS over a torch function, in JAX or by nutpie. Pyro's own is several times slower and records no energy."""

import numpy as np
import nutpie
from nutpie.compiled_pyfunc import from_pyfunc

from sm_ppl.backends import Backend, Function, Nuts
from sm_ppl.backends.torch_loops import replayed_nuts

_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "lp": "logp",
    "tree_depth": "depth",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "acceptance_rate": "mean_tree_accept",
}


def run_nuts(
    backend: Backend,
    log_density: Function,
    start: np.ndarray,
    settings: Nuts,
    record: Function,
) -> tuple[dict[str, np.ndarray], str]:
    warmup, draws, target_accept, seed = settings
    compiled = backend.compile(backend.value_and_grad(log_density))
    if replayed := replayed_nuts(
        backend.value_and_grad(log_density), np.stack([start[0], start[-1] + 0.1]), backend.engine
    ):
        return replayed(start, settings, record), "jax"
    both = backend.on_numpy(compiled)

    def evaluate(position: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = both(position)
        return (float(value), gradient) if np.isfinite(gradient).all() else (np.nan, gradient)

    def run_chain(chain: int) -> dict[str, np.ndarray]:
        def keep(position: np.ndarray) -> dict[str, np.ndarray]:
            record(chain, position[None].copy())
            return {"first": np.array(position[0])}

        def first_point(attempt: int) -> np.ndarray:
            return start[chain] + 1e-3 * np.random.default_rng(attempt).standard_normal(start.shape[1])

        model = from_pyfunc(
            start.shape[1],
            lambda: evaluate,
            lambda *_: keep,
            [np.dtype(float)],
            [()],
            ["first"],
            make_initial_point_fn=first_point,
        )
        # Blocking would swallow Ctrl-C and return a short chain.
        sampler = nutpie.sample(
            model,
            draws=draws,
            tune=warmup,
            target_accept=target_accept,
            chains=1,
            seed=seed + chain,
            progress_bar=False,
            blocking=False,
        )
        try:
            stats = sampler.wait()["sample_stats"]
        except KeyboardInterrupt:
            sampler.cancel()
            raise
        return {ours: stats[theirs].to_numpy()[0] for ours, theirs in _STATISTICS.items()}

    # One chain at a time: Pyro's handlers are global, and threads would only contend for the interpreter.
    chains = [run_chain(chain) for chain in range(len(start))]
    stats = {name: np.stack([chain[name] for chain in chains]) for name in _STATISTICS}
    route = backend.route_of(compiled)
    return stats | {name: stats[name].astype(int) for name in ("tree_depth", "n_steps")}, route
