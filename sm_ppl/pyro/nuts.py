"""NUTS over a torch function, in JAX or by nutpie. Pyro's own is several times slower and records no energy."""

from contextvars import copy_context
from functools import partial
from threading import Lock
from typing import Any

import numpy as np
import nutpie
import torch
from nutpie.compiled_pyfunc import from_pyfunc

from sm_ppl.backends import Backend, Function, Nuts
from sm_ppl.backends.torch_loops import replayed_nuts
from sm_ppl.errors import ScoreMatchingError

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
    backend: Backend, log_density: Function, start: np.ndarray, settings: Nuts, record: Function
) -> tuple[dict[str, np.ndarray], str]:
    """As `Host.nuts`."""
    both = backend.value_and_grad(log_density)
    if stats := replayed_nuts(backend, both, start, settings, record):
        return stats, "jax"
    compiled = backend.compile(both)
    # One chain at a time: Pyro's handlers are global, and threads would only contend for the interpreter.
    chains = [
        _run_chain(backend, compiled, first, settings._replace(seed=settings.seed + chain), partial(record, chain))
        for chain, first in enumerate(start)
    ]
    stats = {name: np.stack([chain[name] for chain in chains]) for name in _STATISTICS}
    return stats | {name: stats[name].astype(int) for name in ("tree_depth", "n_steps")}, backend.route_of(compiled)


class _Visits:
    """Runs nutpie's callbacks, which come from a thread of its own, in the setting of the thread that waits for it.

    nutpie panics at any exception. So the first is kept for the waiting thread, and no callback runs after it.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend, self.context, self.like = backend, copy_context(), torch.empty(0)
        self.error: BaseException | None = None
        self.busy = Lock()

    def run(self, function: Function, *args: Any) -> Any:
        """The result, or None after an error."""
        with self.busy, self.backend.placed(self.like):
            try:
                return None if self.error else self.context.run(function, *args)
            except BaseException as error:
                self.error = error
                return None

    def end(self, error: BaseException) -> None:
        """Let the running callback finish, before the host's state is put back under it."""
        self.error = self.error or error
        with self.busy:
            pass


def _run_chain(
    backend: Backend, compiled: Function, start: np.ndarray, settings: Nuts, record: Function
) -> dict[str, np.ndarray]:
    visits, both = _Visits(backend), backend.on_numpy(compiled)

    def evaluate(position: np.ndarray) -> tuple[float, np.ndarray]:
        """NaN rejects a step, so after an error the chain runs out at once."""
        value, gradient = visits.run(both, position) or (np.nan, np.zeros(len(start)))
        return float(value) if np.isfinite(gradient).all() else np.nan, np.ascontiguousarray(gradient, float)

    def keep(position: np.ndarray) -> dict[str, np.ndarray]:
        visits.run(record, position[None].copy())
        return {"first": np.array(position[0])}

    def first_point(attempt: int) -> np.ndarray:
        return start + 1e-3 * np.random.default_rng(attempt).standard_normal(len(start))

    model = from_pyfunc(
        len(start),
        lambda: evaluate,
        lambda *_: keep,
        [np.dtype(float)],
        [()],
        ["first"],
        make_initial_point_fn=first_point,
    )
    sampler = None
    try:
        # Blocking would swallow Ctrl-C and return a short chain.
        sampler = nutpie.sample(
            model,
            draws=settings.draws,
            tune=settings.warmup,
            target_accept=settings.target_accept,
            chains=1,
            seed=settings.seed,
            progress_bar=False,
            blocking=False,
        )
        stats = sampler.wait()["sample_stats"]
    except KeyboardInterrupt as stop:
        visits.end(stop)
        if sampler:
            sampler.cancel()
        raise
    except RuntimeError as error:
        raise visits.error or ScoreMatchingError(
            f"NUTS could not go on ({error}). Check that the log density and its gradient are finite where the "
            "chains start."
        ) from None
    if visits.error:
        raise visits.error
    return {ours: stats[theirs].to_numpy()[0] for ours, theirs in _STATISTICS.items()}
