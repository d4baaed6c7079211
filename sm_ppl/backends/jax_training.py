"""Flax and Equinox modules, and optax."""

import sys
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sm_ppl.backends import Array, Function
from sm_ppl.backends.jax_trees import named_leaves, with_leaves
from sm_ppl.backends.training import MAX_NORM, Descent, Module, Weights, learning_rate
from sm_ppl.errors import ScoreMatchingError


def open_module(network: Any, inputs: tuple[Array, ...]) -> Module:
    """Each kind is put in inference mode: dropout would make the density random, and BatchNorm tie its rows."""

    def is_from(library: str) -> bool:
        return library in sys.modules and isinstance(network, import_module(library).Module)

    if is_from("flax.linen"):
        variables = network.init(jax.random.key(0), *inputs)
        tree = variables["params"]

        def call(tree: Any, *xs: Array) -> Array:
            def widen(method: Function, args: Any, kwargs: Any, context: Any) -> Any:
                _compute_in(context.module, xs[0].dtype)
                return method(*args, **kwargs)

            with import_module("flax.linen").intercept_methods(widen):
                return network.apply({**variables, "params": tree}, *xs)

    elif is_from("flax.nnx"):
        nnx = import_module("flax.nnx")
        (network := nnx.clone(network)).eval()
        graph, tree, rest = nnx.split(network, nnx.Param, ...)

        def call(tree: Any, *xs: Array) -> Array:
            merged = nnx.merge(graph, tree, rest, copy=True)
            for _, layer in nnx.iter_graph(merged):
                if isinstance(layer, nnx.Module):
                    _compute_in(layer, xs[0].dtype)
            return merged(*xs)

    elif is_from("equinox"):
        equinox = import_module("equinox")
        tree, rest = equinox.partition(equinox.nn.inference_mode(network), equinox.is_inexact_array)
        # Equinox's layers take one row at a time.
        call = lambda tree, *xs: jax.vmap(equinox.combine(tree, rest))(*xs)  # noqa: E731
        try:
            jax.eval_shape(call, tree, *inputs)
        except (TypeError, ValueError, IndexError):
            call = lambda tree, *xs: equinox.combine(tree, rest)(*xs)  # noqa: E731
    else:
        raise ScoreMatchingError(f"The network must be a Flax or Equinox module, not {type(network).__name__}.")

    def apply(weights: Weights, x: Array, *others: Array) -> Array:
        leaves = {name: value.astype(x.dtype) for name, value in weights.items()}
        return call(with_leaves(tree, leaves), x, *others).astype(x.dtype)

    # Half precision is too coarse for an optimizer's small steps.
    weights = {name: w.astype(jnp.promote_types(w.dtype, jnp.float32)) for name, w in named_leaves(tree).items()}
    return Module(weights, apply)


def _compute_in(layer: Any, dtype: Any) -> None:
    """Override the precision that our copy of a Flax layer was told to compute in."""
    if getattr(layer, "dtype", None) is not None and jnp.issubdtype(layer.dtype, jnp.floating):
        object.__setattr__(layer, "dtype", dtype)


class JaxDescent(Descent):
    def __init__(self, backend: Any, loss: Function, weights: Weights, optimizer: Any, pieces: int) -> None:
        if not isinstance(optimizer, optax.GradientTransformation | None):
            raise ScoreMatchingError("optimizer= must be an optax optimizer, such as optax.adamw(1e-3).")
        chain = optax.chain(optax.clip_by_global_norm(MAX_NORM), optimizer or optax.adam(learning_rate(weights)))
        self.backend, self.weights, self.average = backend, dict(weights), dict(weights)
        self.moments = backend.compile(chain.init)(weights)

        def both(weights: Weights, *batch: Any) -> tuple[Array, Weights]:
            if pieces == 1:
                return jax.value_and_grad(loss)(weights, *batch)
            parts = jax.tree.map(lambda x: x.reshape(pieces, len(x) // pieces, *x.shape[1:]), batch)
            found = jax.lax.map(lambda part: jax.value_and_grad(loss)(weights, *part), parts)
            return jax.tree.map(lambda x: x.mean(0), found)

        def step(state: Any, item: Any, _: Any) -> Any:
            (weights, average, moments), (rate, share, *batch) = state, item
            value, gradients = both(weights, *batch)
            updates, moments = chain.update(gradients, moments, weights)
            weights = optax.apply_updates(weights, optax.tree.scale(rate, updates))
            return (weights, optax.incremental_update(weights, average, share), moments), value

        self.both, self.loop = backend.compile(both), backend.scan(step)

    def run(self, rates: np.ndarray, shares: np.ndarray, batches: tuple[Any, ...]) -> np.ndarray:
        like = next(iter(self.weights.values()))
        items = jax.tree.map(lambda x: self.backend.array(x, like), (rates, shares, *batches))
        (self.weights, self.average, self.moments), losses = self.loop(self._all, items, ())
        return np.asarray(losses)

    def state(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(value) for name, value in named_leaves(self._all).items()}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.weights, self.average, self.moments = with_leaves(self._all, jax.device_put(state))

    @property
    def _all(self) -> Any:
        return self.weights, self.average, self.moments
