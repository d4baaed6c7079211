"""Float64 code inside a caller's float32 program.

JAX transposes and batches code after it has been traced, when x64 is off again, and would then narrow it. So each
transformation has a rule here, which applies it to the function itself while x64 is on.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.interpreters.partial_eval import DynamicJaxprTracer

from sm_ppl.backends import Array, Function


def in_float64(function: Function) -> Function:
    """As `Backend.in_float64`."""
    wrapped = jax.custom_jvp(partial(_batchable, function))

    @wrapped.defjvp
    def tangent(primals: Any, tangents: Any) -> tuple[Any, Any]:
        jacobian, value = in_float64(jax.jacrev(lambda x: (function(x),) * 2, has_aux=True))(*primals)

        def push(_: Array, slopes: Any) -> Array:
            products = jax.tree.map(lambda slope, change: jnp.tensordot(slope, change, change.ndim), slopes, *tangents)
            return sum(jax.tree.leaves(products))

        return value, jax.tree.map(push, value, jacobian)

    return wrapped


def _batchable(function: Function, x: Any) -> Any:
    if not any(isinstance(leaf, DynamicJaxprTracer) for leaf in jax.tree.leaves(x)):
        return _widened(function, x)
    call = custom_vmap(partial(_widened, function))

    @call.def_vmap
    def batched(_: int, is_batched: list[Any], x: Any) -> tuple[Any, Any]:
        result = _batchable(jax.vmap(function, jax.tree.map(lambda flag: 0 if flag else None, is_batched)), x)
        return result, jax.tree.map(lambda _: True, result)

    return call(x)


def _widened(function: Function, x: Any) -> Any:
    outer = jnp.result_type(float)
    with jax.enable_x64():
        result = function(jax.tree.map(lambda leaf: jnp.asarray(leaf, float), x))
        return jax.tree.map(lambda leaf: leaf.astype(outer), result)
