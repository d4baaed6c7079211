"""JAX: jit and scan."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.extend.core import Literal

from sm_ppl.backends import Array, Backend, Function, Values, jax_constants
from sm_ppl.backends.degree import DegreeRule, degree_of
from sm_ppl.backends.jax_cache import Shared, on_cpu
from sm_ppl.backends.jax_degree import degrees
from sm_ppl.backends.jax_float64 import in_float64
from sm_ppl.backends.jax_laplacian import laplacian
from sm_ppl.backends.jax_training import JaxDescent, open_module

jax_constants.mend()


class Jax(Backend):
    xp = jnp
    routes = ("jit",)

    @property
    def on_cpu(self) -> bool:
        return on_cpu()

    def is_array(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def array(self, value: Any, like: Array = None) -> Array:
        value = value if self.is_array(value) else np.asarray(value)
        dtype = value.dtype
        if jnp.issubdtype(dtype, jnp.floating):
            dtype = jnp.result_type(float if like is None else like)
        # Casting before the transfer spares a compilation for each new shape.
        return value.astype(dtype) if self.is_array(value) else jax.device_put(value.astype(dtype))

    def feed(self, value: Any) -> Array:
        plain = type(value) is np.ndarray and value.dtype == float and self.engine != "eager"
        return value if plain else self.array(value)

    def argument(self, value: Any) -> Any:
        # NumPy data stays concrete under jit, so a model can still compute shapes from it.
        value = self.local(value)
        narrow = self.is_array(value) and not self.is_traced(value) and value.dtype != jnp.result_type(float)
        return self.array(np.asarray(value)) if narrow and jnp.issubdtype(value.dtype, jnp.floating) else value

    def floating(self, value: Array) -> Array:
        return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float)

    def numpy(self, value: Any) -> np.ndarray:
        return np.asarray(value)

    def export(self, value: np.ndarray) -> Array:
        return jax.device_put(value) if jax.config.jax_enable_x64 else np.asarray(value)

    def like_input(self, value: Array, given: Any) -> Array:
        return value.astype(given.dtype) if self.is_array(given) and given.dtype.kind == "f" else np.asarray(value)

    def is_traced(self, value: object) -> bool:
        return isinstance(value, jax.core.Tracer)

    def require(self, condition: Array, message: str) -> Array:
        if not self.is_traced(condition):
            return super().require(condition, message)

        def refuse(holds: Array) -> np.int8:
            return np.int8(Backend.require(self, holds, message))

        # Under vmap both branches run, so the callback has to look at the condition too.
        one = np.int8(1)
        return jax.lax.cond(
            condition,
            lambda _: one,
            lambda holds: jax.pure_callback(refuse, one, holds, vmap_method="sequential"),
            condition,
        )

    @contextmanager
    def float64(self) -> Iterator[None]:
        # SVI calls a loss from inside a trace, where even concrete inputs would give tracers.
        # A user's mesh is set aside, since `spread` makes its own of this process's devices.
        with jax.enable_x64(), jax.core.eval_context(), jax.set_mesh(None):
            yield

    def in_float64(self, function: Function) -> Function:
        return in_float64(function)

    def vjp(self, function: Function, x: Array) -> tuple[Any, Function]:
        value, pull = jax.vjp(function, x)
        return value, lambda cotangent: pull(cotangent)[0]

    def linearize(self, function: Function, x: Array) -> tuple[Any, Function]:
        return jax.linearize(function, x)

    def vmap(self, function: Function) -> Function:
        return jax.vmap(function)

    def degree(self, function: Function, x: Array, rule: DegreeRule = degree_of) -> float:
        return max(degrees(jax.make_jaxpr(function)(x).jaxpr, [1], rule))

    def makes_rows(self, function: Function, arrays: Values, rows: int) -> bool:
        jaxpr = jax.make_jaxpr(function)(arrays).jaxpr
        made = {*jaxpr.constvars, *(step.outvars[0] for step in jaxpr.eqns if step.primitive.name == "iota")}
        used = (each for step in jaxpr.eqns for each in step.invars if not isinstance(each, Literal))
        return any(each in made and rows in each.aval.shape for each in used)

    def take(self, x: Array, index: np.ndarray, axis: int) -> Array:
        return jnp.take(x, index, axis, mode="clip")

    def add_at(self, x: Array, index: np.ndarray, values: Array) -> Array:
        return x.at[..., index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)

    def logsumexp(self, x: Array) -> Array:
        return jax.nn.logsumexp(x, -1)

    def lgamma(self, x: Array) -> Array:
        return jax.lax.lgamma(x)

    def erfc(self, x: Array) -> Array:
        return jax.lax.erfc(x)

    def whiten(self, matrix: Array, vector: Array) -> tuple[Array, Array]:
        factor = jnp.linalg.cholesky(matrix)
        return factor, jax.scipy.linalg.solve_triangular(factor, vector[..., None], lower=True)[..., 0]

    def silu(self, x: Array) -> Array:
        return jax.nn.silu(x)

    def dense(self, x: Array, weight: Array, bias: Array) -> Array:
        return x @ weight.T + bias

    def laplacian(self, function: Function, x: Array, roots: Array) -> tuple[Array, Array]:
        return laplacian(function, x, roots)

    def open_module(self, network: Any, inputs: tuple[Array, ...]) -> Any:
        return open_module(network, inputs)

    def descent(self, loss: Function, weights: Any, optimizer: Any, pieces: int) -> Any:
        return JaxDescent(self, loss, weights, optimizer, pieces)

    def gather(self, value: Any) -> list[Any]:
        if jax.process_count() == 1:
            return [value]
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        padded = np.pad(data, (0, process_allgather(len(data)).max() - len(data)))
        return [pickle.loads(each.tobytes()) for each in process_allgather(padded)]

    def local(self, value: Any) -> Any:
        if not self.is_array(value) or self.is_traced(value) or len(value.devices()) == 1:
            return value
        if value.is_fully_addressable:
            return np.asarray(value)
        return np.concatenate([shard.data for shard in value.addressable_shards if not shard.replica_id])

    def spread(self, chunk: np.ndarray, like: Any) -> Array:
        devices = sorted(like.sharding.addressable_devices, key=lambda each: each.id) if self.is_array(like) else []
        if len(devices) < 2 or len(chunk) % len(devices) or not chunk.size:
            return self.feed(chunk)
        return jax.device_put(chunk, jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "rows"), jax.P("rows")))

    def noise(self, law: str, shape: tuple[int, ...], seed: int) -> Array:
        return getattr(jax.random, law)(jax.random.key(seed), shape)

    def once(self, function: Function, *fixed: Any) -> Any:
        # One program, where an eager call would compile one for each operation.
        return function(*fixed) if self.engine == "eager" else Shared(lambda: function(*fixed), seldom=True)()

    def try_out(self, function: Function, x: Array) -> None:
        (function if self.engine == "eager" else jax.make_jaxpr(function))(x)

    def stop_gradient(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def compile(self, function: Function) -> Function:
        return function if self.engine == "eager" else Shared(function)

    def scan(self, step: Function) -> Function:
        def loop(state: Any, items: Any, fixed: Any) -> Any:
            with jax.disable_jit(self.engine == "eager"):
                return jax.lax.scan(lambda now, item: step(now, item, fixed), state, items)

        return self.compile(loop)

    def route_of(self, compiled: Function) -> str:
        return "eager" if self.engine == "eager" else "jit"
